"""Other values for a model's biases, scales and zero points, by which they can be found in its image."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from faqonnx.base.weight import Array
from faqonnx.compiler.values import constants_of
from faqonnx.graph.scope import operator
from faqonnx.graph.weights.affine import Affine
from faqonnx.graph.weights.network import Network

_NUMBERS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32)
# Their constants give shapes or positions, so a model with other values may not compile.
_SHAPING = {"Resize", "Upsample", "Range", "OneHot", "Reshape", "Slice", "Gather", "Pad", "Expand", "Tile"}


@dataclass(frozen=True)
class Variation:
    """The real values of the constants to vary.

    With `in_step`, floats of one size get the same factors, so that a bias's scale stays the product that it was.
    """

    constants: dict[str, Array]
    in_step: bool = False

    def draw(self, trial: int) -> dict[str, Array]:
        """Return each constant's values in this trial."""
        random, drawn = np.random.default_rng(trial), {}
        for name, real in self.constants.items():
            if real.dtype.kind == "f":
                factors = np.random.default_rng([trial, real.size]) if self.in_step else random
                with np.errstate(over="ignore"):
                    new = (real * 2 ** factors.uniform(-1, 1, real.shape)).astype(real.dtype)
                new = np.where(np.isfinite(new) & (new != 0), new, random.uniform(0.01, 1, real.shape))
            elif real.itemsize == 1:
                new = random.integers(np.iinfo(real.dtype).min, np.iinfo(real.dtype).max + 1, real.shape)
            else:
                new = real + random.integers(-(1 << 12), 1 << 12, real.shape)
            drawn[name] = np.asarray(new).astype(real.dtype)
        return drawn


def variations(network: Network) -> Iterator[Variation]:
    """Yield ever more careful ways to vary the constants, since many compilers change their layout with them.

    The first varies all. The second varies those that a conversion may change. The third also keeps equal tensors
    equal, which compilers merge, and keeps the products of scales, without which they do not fuse operators.
    """
    shaping = {
        id(scope.tensor(name))
        for scope, node in network.scope.walk()
        if operator(node) in _SHAPING
        for name in node.input[operator(node) != "Range" :]
    }
    tensors = {
        name: tensor
        for name, tensor in constants_of(network).items()
        if tensor.data_type in _NUMBERS and id(tensor) not in shaping and 0 not in tensor.dims
    }
    every = {name: network.model.read(tensor) for name, tensor in tensors.items()}
    yield Variation(every)
    affines = [Affine.of(layer) for layer in network.layers]
    refitted = {id(tensor) for affine in affines for tensor in (affine.bias, affine.scale, affine.bias_scale)}
    changing = {name: real for name, real in every.items() if id(tensors[name]) in refitted or real.min() != real.max()}
    yield Variation(changing)
    counts = Counter(real.tobytes() for real in every.values())
    yield Variation({name: real for name, real in changing.items() if counts[real.tobytes()] == 1}, in_step=True)
