"""Copies of a model with other weights, and the images that the compiler makes of them."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from faqonnx.base.errors import blame
from faqonnx.base.progress import Progress
from faqonnx.base.weight import Array, NumberFormat, Weight
from faqonnx.chip.mapping.layout import Layout
from faqonnx.compiler.command import Compiler
from faqonnx.graph.model import Model
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import find_network
from faqonnx.graph.weights.rewrite import overwrite_codes

# The first eight trials have random weights, but for three that expose a compiler whose layout would not last.
REAL, HALF_SIZE, WITH_METADATA = 0, 1, 2
FIRST_TRIALS = range(8)
PLAIN_TRIALS = FIRST_TRIALS[3:]


@dataclass
class Trials:
    """The compilations so far. Their images wait in `folder`, since together they may be too large for memory."""

    model: Model
    compiler: Compiler
    bits: int | None  # the width at which the compiler stores weights, if it is not the tensors' own
    folder: Path
    progress: Progress
    planned: int = len(FIRST_TRIALS)
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    sizes: list[int] = field(default_factory=list)
    codes: list[dict[str, Array]] = field(default_factory=list)  # of each layer, in the first trials

    def format(self, weight: Weight) -> NumberFormat:
        return Layout(bits=self.bits).number_format(weight)

    def add(self, codes_for: Callable[[Weight], Array | None], *, metadata: bool = False) -> list[Layer]:
        """Compile the model with these codes, where None keeps a layer's own. Return the layers as they were compiled."""
        self.progress("Compiling", len(self.sizes), self.planned)
        if self.sizes and self.sizes[0] > 1 << 20:
            gc.collect()  # frees the last trial's model, whose scopes refer to one another
        network = find_network(Model.load(self.model))
        for layer in network.layers:
            if (codes := codes_for(layer.weight)) is not None:
                overwrite_codes(layer, codes.reshape(layer.weight.filters, layer.weight.inputs))
        if metadata:
            network.model.proto.metadata_props.add(key="faqonnx.trial", value="As long as a real record. " * 41)
        image = self.compiler.compile(network.model).content
        with blame(f"Cannot keep an image in {self.folder}", "Set TMPDIR to a folder with more room.", OSError):
            image.tofile(self.folder / str(len(self.sizes)))
        self.sizes.append(len(image))
        return network.layers

    def add_first(self) -> None:
        for number in FIRST_TRIALS:
            layers = self.add(partial(self._random_codes, number), metadata=number == WITH_METADATA)
            self.codes.append({layer.name: layer.codes().ravel() for layer in layers})

    def _random_codes(self, trial: int, weight: Weight) -> Array | None:
        """Weights of half the size get another scale from a compiler that requantizes."""
        if trial == REAL:
            return None
        format = self.format(weight)
        reach = max((format.sign_bit - 1) >> (trial == HALF_SIZE), 1)  # the lowest code has no sign and magnitude
        low, high = max(format.middle - reach, format.low), min(format.middle + reach, format.high)
        return self.random.integers(low, high + 1, weight.size, weight.format.dtype)

    @property
    def image_size(self) -> int:
        """The bytes that all images have. Nothing after them has a fixed place."""
        return min(self.sizes)

    def read(self, trial: int, part: slice) -> Array:
        return np.fromfile(self.folder / str(trial), np.uint8, part.stop - part.start, offset=part.start)

    def image_signatures(self, trials: Sequence[int], part: slice) -> Array:
        """Return the signature of each byte in a part of the image, over up to eight trials."""
        return signatures([self.read(trial, part) for trial in trials])

    def weight_signatures(self, weight: Weight, stored: Callable[[Array], Array], count: int | None = None) -> Array:
        """Return the signature of the byte that `stored` makes of each of a layer's first `count` codes."""
        return signatures([stored(codes[weight.name][:count]) for codes in self.codes])


def signatures(values: Sequence[Array]) -> Array:
    """A byte's signature is its values in up to eight trials, as one integer whose lowest byte is the first trial's."""
    joined = np.zeros((len(values[0]), 8), np.uint8)
    for place, value in enumerate(values):
        joined[:, place] = value
    return joined.view("<u8").ravel()
