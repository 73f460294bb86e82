"""The values, other than its weights' codes, that a compiler may take from a model and put into the image."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

import numpy as np
from onnx import TensorProto

from faqonnx.base.weight import Array
from faqonnx.chip.mapping.image_keys import Form, StoredValues
from faqonnx.graph.model import Model
from faqonnx.graph.records.contents import contents_digest
from faqonnx.graph.scope import input_name, operator
from faqonnx.graph.weights.affine import Affine
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network, find_network


def _folded_bias(layer: Layer, codes: Array) -> Array:
    """Integer kernels take the input's zero point out of their sums beforehand: bias - zero point x sum of weights."""
    scope, source = layer.scope, layer.scope.producer(layer.activation)
    name = input_name(layer.node, layer.operand.activation_zero_point)
    if source is not None and operator(source) == "DequantizeLinear":
        name = input_name(source, 2)
    zero, bias = scope.constant(name) if name else None, Affine.of(layer).bias
    offsets = _centred(layer, codes).sum(1, dtype=np.int64) * (0 if zero is None else int(zero.flat[0]))
    return np.asarray((0 if bias is None else scope.model.read(bias).ravel()) - offsets)


def _centred(layer: Layer, codes: Array) -> Array:
    return np.asarray(codes - layer.zero_points())


_INTEGERS, _FLOATS = ("<i8", "<i4", ">i4", "<i2"), ("<f4", "<f2", ">f4", ">f2", "bfloat16")
# How each form is computed from a layer and its codes [filters, inputs], and the types that it is looked for in.
FILTER_FORMS: dict[Form, tuple[Callable[[Layer, Array], Array], tuple[str, ...]]] = {
    "sums": (lambda layer, codes: codes.sum(1, dtype=np.int64), _INTEGERS),
    "folded_bias": (_folded_bias, _INTEGERS),
}
FLOAT_FORMS: dict[Form, tuple[Callable[[Layer, Array], Array], tuple[str, ...]]] = {
    "real": (lambda layer, codes: _centred(layer, codes) * layer.scales(), _FLOATS),
    "centred": (_centred, _FLOATS),
    "codes": (lambda layer, codes: codes, _FLOATS),
}


def types_of_constant(values: Array) -> tuple[str, ...]:
    """Return the types in which a compiler may store these values. A wider one comes before those that it contains."""
    others = _FLOATS if values.dtype.kind == "f" else ("<i4", ">i4", "<i2")
    return tuple(sorted(dict.fromkeys([values.dtype.str, *others]), key=lambda dtype: -np.dtype(dtype).itemsize))


def as_bytes(values: Array, dtype: str) -> Array:
    """Return [values, bytes of a value] in this type."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.ascontiguousarray(values.reshape(-1, 1), dtype).view(np.uint8)


def expected_bytes(network: Network, values: Iterable[StoredValues]) -> dict[StoredValues, Array]:
    """Return [values, bytes of a value] for each of these entries of a mapping that the model has values for."""
    layers, constants, expected = {layer.name: layer for layer in network.layers}, constants_of(network), {}
    for stored in values:
        if stored.form == "constant" and stored.of in constants and 0 not in constants[stored.of].dims:
            expected[stored] = as_bytes(network.model.read(constants[stored.of]), stored.dtype)
        elif stored.form != "constant" and (layer := layers.get(stored.of)):
            compute, _ = (FILTER_FORMS | FLOAT_FORMS)[stored.form]
            expected[stored] = as_bytes(compute(layer, layer.codes()), stored.dtype)
    return expected


def constants_of(network: Network) -> dict[str, TensorProto]:
    """Return the stored tensors that are no layer's weights. Subgraphs may repeat a name, which then gets a number."""
    weights, seen, constants = {id(layer.storage.tensor) for layer in network.layers}, Counter[str](), {}
    for scope in network.scope.scopes():
        for name, tensor in scope.tensors.items():
            if id(tensor) not in weights:
                seen[name] += 1
                constants[name if seen[name] == 1 else f"{name}#{seen[name]}"] = tensor
    return constants


def unvaried_digest(model: Model, varied: Collection[str]) -> str:
    """Return a digest of the model's nodes, and of its constants but for these. The weights do not count."""
    network = find_network(Model.load(model))
    constants = [tensor for name, tensor in constants_of(network).items() if name in varied]
    for tensor in [*constants, *(layer.storage.tensor for layer in network.layers)]:
        # An empty tensor, whose shape still tells the type and the shape of the real one.
        shape = [0, tensor.data_type, *tensor.dims]
        tensor.CopyFrom(TensorProto(name=tensor.name, data_type=TensorProto.UINT8, dims=shape))
    return contents_digest(network.model)
