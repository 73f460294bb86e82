"""The scales and zero points of a layer whose weights are quantized in blocks."""

import math
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper

from faqonnx.base.weight import Array
from faqonnx.graph.cut import prune
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import Scope
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.rewrite import add_initializer
from faqonnx.graph.weights.steps import unpack


@dataclass(frozen=True, eq=False)
class Blocks:
    """A layer as rows that are cut into blocks, each with a scale and a zero point [rows, blocks].

    The rows are the filters. If the layer is `transposed`, as an embedding is, they are the inputs.
    """

    transposed: bool
    block_of: Array  # for each place in a row
    index: Array  # [rows, blocks]: where each scale lies in the flattened tensor of scales
    scales: Array
    zero_points: Array

    @classmethod
    def of(cls, layer: Layer) -> "Blocks | None":
        """Return None unless the layer has blocks, and each lies within one row."""
        params, shape = layer.storage.quant_params, (layer.weight.filters, layer.weight.inputs)
        stored = params.scope.constant(params.scale) if params.block and params.scale else None
        if stored is None or stored.size == 1:
            return None
        numbers = np.arange(stored.size, dtype=np.int32).reshape(stored.shape)
        index = np.broadcast_to(layer.as_matrix(params.expand(numbers)), shape)
        transposed = len(np.unique(index[0])) == shape[1] and len(np.unique(index[:, 0])) < shape[0]
        index = index.T if transposed else index
        _, first, block_of = np.unique(index[0], return_index=True, return_inverse=True)
        compact = index[:, first]
        if np.bincount(compact.ravel()).max() > 1 or not np.array_equal(compact[-1, block_of], index[-1]):
            return None
        zero_points = np.broadcast_to(params.stored_zero_points().ravel(), stored.size)
        return cls(transposed, block_of, compact, stored.astype(np.float32).ravel()[compact], zero_points[compact])

    def rows(self, matrix: Array) -> Array:
        """Turn [filters, inputs] into rows, or rows back into that."""
        return matrix.T if self.transposed else matrix

    def real(self, codes: Array, rows: slice = slice(None)) -> Array:
        """Return the real values of these rows, of codes that are given as [filters, inputs]."""
        values = self.rows(codes)[rows] - self.zero_points[rows].take(self.block_of, 1)
        values *= self.scales[rows].take(self.block_of, 1)
        return np.asarray(values)

    def with_values(self, scales: Array, zero_points: Array) -> "Blocks":
        return replace(self, scales=scales, zero_points=zero_points)

    def write(self, layer: Layer, *, for_all: bool = False) -> bool:
        """Store the scales and zero points, and return whether that changed the graph.

        A tensor that another layer reads is copied first, unless that layer is to change as well (`for_all`).
        """
        params, changed = layer.storage.quant_params, False
        old_scales = params.scope.constant(params.scale)
        assert old_scales is not None
        parts = [(params.scale, old_scales.astype(np.float32), self.scales)]
        if (old_zero_points := params.stored_zero_points()).size > 1:
            parts.append((params.zero_point, old_zero_points, self.zero_points))
        for name, old, new in parts:
            values = old.ravel().copy()
            values[self.index] = new
            if not np.array_equal(values, old.ravel()):
                changed |= _store(layer, name, values.reshape(old.shape), for_all)
        return changed


def has_free_scales(layer: Layer) -> bool:
    """Whether new scales can be written for the layer's blocks without touching any other weights."""
    storage, params = layer.storage, layer.storage.quant_params
    if params.block_index and params.zero_point and params.packed_bits:
        return False  # onnxruntime ignores packed zero points beside g_idx, so what a block stands for is in doubt
    whole = layer.weight.size == math.prod(storage.quant_params.shape) or not storage.is_shared
    return storage.tensor.data_type == storage.code_type and (whole or layer.operand.packed)


def stored_source(scope: Scope, name: str) -> tuple[TensorProto | None, bool]:
    """Return the stored tensor of which this one is only another shape, and whether nothing else reads it."""
    home, source, passed = scope.behind(name, lambda node: traits(node).is_reshape or node.op_type == "Identity")
    return home.tensor(source), all(len(scope.users(each)) == 1 for each in (name, *(node.input[0] for node in passed)))


def _store(layer: Layer, name: str, values: Array, for_all: bool) -> bool:
    params = layer.storage.quant_params
    scope, old = params.scope, params.scope.constant(name)
    assert old is not None
    if name == params.zero_point and params.packed_bits and old.dtype == np.uint8:
        step, packed = unpack(params.packed_bits), old.reshape(*values.shape[:-1], -1)
        padded = step.forward(packed)
        padded[..., : values.shape[-1]] = values
        values = step.backward(padded, packed)
    tensor, private = stored_source(scope, name)
    if tensor is not None and (private or for_all):
        scope.model.write(tensor, values.reshape(tensor.dims))
        return False
    like = tensor or TensorProto(data_type=helper.np_dtype_to_tensor_dtype(old.dtype))
    reader = layer.storage.reader
    slot = list(reader.node.input).index(name)
    reader.node.input[slot] = add_initializer(reader.scope, like, f"{name}_copy", values.reshape(old.shape))
    if scope.tensor(name) is None:  # the nodes that computed it would still count as its readers
        prune(scope.model)
    return True
