"""Copies of a model with other weights, and the images that the compiler makes of them."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from faqonnx.base.errors import blame
from faqonnx.base.progress import Progress
from faqonnx.base.weight import Array, NumberFormat, Weight
from faqonnx.chip.compiled import CompiledImage
from faqonnx.chip.mapping.image_keys import ImageKeys, RegionKeys
from faqonnx.chip.mapping.layout import Layout
from faqonnx.compiler.command import Compiler
from faqonnx.compiler.values import constants_of
from faqonnx.graph.model import Model
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network, find_network
from faqonnx.graph.weights.rewrite import overwrite_codes

# The first eight trials have random weights, but for three that expose a compiler whose layout would not last.
REAL, HALF_SIZE, WITH_METADATA = 0, 1, 2
FIRST_TRIALS = range(8)
PLAIN_TRIALS = FIRST_TRIALS[3:]
_RECORD = '{"as": "long as a real record"}'


@dataclass
class Trials:
    """The compilations so far. Their images wait in `folder`, since together they may be too large for memory."""

    model: Model
    compiler: Compiler
    bits: int | None  # the width at which the compiler stores weights, if it is not the tensors' own
    folder: Path
    progress: Progress
    planned: int = len(FIRST_TRIALS)
    compilations: int = 0
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    sizes: list[int] = field(default_factory=list)
    codes: list[dict[str, Array]] = field(default_factory=list)  # of each layer, in the first trials

    def format(self, weight: Weight) -> NumberFormat:
        return Layout(bits=self.bits).number_format(weight)

    @cached_property
    def real(self) -> CompiledImage:
        return self.compile_real()

    @cached_property
    def keys(self) -> ImageKeys:
        """The regions of the real image. Of several memories, the faulty one is that with the most weights."""
        regions = self.real.regions
        if len(regions) > 1 and not self.real.section:
            other = self._compile(self._with_codes(partial(self._random_codes, PLAIN_TRIALS[0])).model)
            changed = {
                each: other.read(each.address or 0, len(each.content)).content != each.content for each in regions
            }
            regions = sorted(regions, key=lambda each: -np.count_nonzero(changed[each]))
        main, *others = (RegionKeys(region.address, len(region.content)) for region in regions)
        return ImageKeys(main.address, main.length, others=tuple(others))

    def add(self, codes_for: Callable[[Weight], Array | None], record_length: int = 0) -> list[Layer]:
        """Compile the model with these codes, where None keeps a layer's own. Return the layers as they were compiled."""
        network = self._with_codes(codes_for)
        self._keep(self._compile(network.model, record_length) if self.sizes else self.real)
        return network.layers

    def add_constants(self, constants: dict[str, Array]) -> tuple[int, Network]:
        """Compile the real codes with these constants. Return the trial's number, and its model."""
        network = find_network(Model.load(self.model))
        for name, tensor in constants_of(network).items():
            if name in constants:
                network.model.write(tensor, constants[name])
        network = find_network(network.model)
        for layer in network.layers:  # the codes of weights that the graph itself quantizes follow their scales
            if not np.array_equal(layer.codes().ravel(), real := self.codes[REAL][layer.name]):
                overwrite_codes(layer, real.reshape(layer.weight.filters, layer.weight.inputs))
        self._keep(self._compile(network.model))
        return len(self.sizes) - 1, network

    def compile_real(self, record_length: int = 0) -> CompiledImage:
        """Compile the real model, with a record of this length if any. It does not count among the numbered trials."""
        return self._compile(Model.load(self.model), record_length)

    def _with_codes(self, codes_for: Callable[[Weight], Array | None]) -> Network:
        network = find_network(Model.load(self.model))
        for layer in network.layers:
            if (codes := codes_for(layer.weight)) is not None:
                overwrite_codes(layer, codes.reshape(layer.weight.filters, layer.weight.inputs))
        return network

    def _compile(self, model: Model, record_length: int = 0) -> CompiledImage:
        if record_length:
            model.proto.metadata_props.add(key="faqonnx.trial", value=(_RECORD * record_length)[:record_length])
        self.progress("Compiling", self.compilations, max(self.planned, self.compilations + 1))
        if self.sizes and self.sizes[0] > 1 << 20:
            gc.collect()  # frees the last trial's model, whose scopes refer to one another
        self.compilations += 1
        return self.compiler.compile(model)

    def _keep(self, image: CompiledImage) -> None:
        """Store the bytes of all regions. A single one keeps its length, by which a compressing compiler is known."""
        content = (self.keys.align(image) if self.keys.others else self.keys.main_region(image)).content
        with blame(f"Cannot keep an image in {self.folder}", "Set TMPDIR to a folder with more room.", OSError):
            content.tofile(self.folder / str(len(self.sizes)))
        self.sizes.append(len(content))

    def add_first(self) -> None:
        for number in FIRST_TRIALS:
            layers = self.add(partial(self._random_codes, number), 36 * len(_RECORD) if number == WITH_METADATA else 0)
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

    def varying_bits(self, numbers: Sequence[int]) -> Array:
        """Return the bits of the first of these trials' images in which any other differs, or which it lacks."""
        first = self.read(numbers[0], slice(0, self.sizes[numbers[0]]))
        varying = np.zeros_like(first)
        for number in numbers[1:]:
            length = min(self.sizes[number], len(first))
            varying[:length] |= self.read(number, slice(0, length)) ^ first[:length]
            varying[length:] = 255
        return varying
