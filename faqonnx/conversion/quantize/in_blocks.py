"""Quantizing a transformer's weights in blocks: MatMulNBits for products, and GatherBlockQuantized for embeddings."""

from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array, blocks
from faqonnx.graph.cut import prune
from faqonnx.graph.model import Model
from faqonnx.graph.scope import Scope, attribute, input_name, operator
from faqonnx.graph.weights.rewrite import add_initializer
from faqonnx.graph.weights.steps import unpack

BLOCK_SIZES = (16, 32, 64, 128, 256)  # that onnxruntime takes
_DOMAIN = "com.microsoft"


def quantized_in_blocks(model: Model, bits: int, block: int) -> Model:
    """Return a copy whose activations have the same names. An embedding that is tied to a product stays tied."""
    copy = Model.load(model)
    copy.proto.ir_version = max(copy.proto.ir_version, 4)
    writer = _Writer(bits, block)
    for scope, node in list(Scope(copy).walk()):
        kind = operator(node)
        is_plain_gemm = kind == "Gemm" and _is_plain(scope, node)
        if kind == "MatMul" or is_plain_gemm:
            writer.product(scope, node)
        elif kind == "Gather" and attribute(node, "axis", 0) == 0 and not scope.is_constant(node.input[1]):
            writer.lookup(scope, node)
    if _DOMAIN not in {each.domain for each in copy.proto.opset_import}:
        copy.proto.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    prune(copy)
    return copy


class _Writer:
    def __init__(self, bits: int, block: int) -> None:
        self._bits, self._block = bits, block
        self._stored: dict[tuple[int, bool], tuple[str, str]] = {}  # the codes and scales of each tensor

    def product(self, scope: Scope, node: NodeProto) -> None:
        if matrix := _matrix(scope, node.input[1], transposed=not attribute(node, "transB", 0)):
            (filters, inputs), bias = matrix.shape, input_name(node, 2)
            arguments = [node.input[0], *self._store(matrix), *(["", "", bias] if bias else [])]
            self._become(node, "MatMulNBits", arguments, K=inputs, N=filters)

    def lookup(self, scope: Scope, node: NodeProto) -> None:
        """A table whose rows are no whole blocks stays in float."""
        matrix = _matrix(scope, node.input[0], transposed=False)
        if matrix is None or matrix.shape[1] % self._block or self._bits == 2:
            return
        (codes, scales), rows = self._store(matrix), scope.unused_name(f"{node.name}/rows")
        shape = add_initializer(
            scope, TensorProto(data_type=TensorProto.INT64), f"{rows}_shape", np.array([matrix.shape[0], -1])
        )
        place = next(place for place, other in enumerate(scope.graph.node) if other is node)
        scope.graph.node.insert(place, helper.make_node("Reshape", [codes, shape], [rows], f"{rows}/Reshape"))
        self._become(node, "GatherBlockQuantized", [rows, node.input[1], scales], gather_axis=0, quantize_axis=1)

    def _become(self, node: NodeProto, kind: str, inputs: list[str], **attributes: int) -> None:
        sizes = {"bits": self._bits, "block_size": self._block}
        node.CopyFrom(
            helper.make_node(kind, inputs, list(node.output), node.name, None, _DOMAIN, None, **sizes, **attributes)
        )

    def _store(self, matrix: "_Matrix") -> tuple[str, str]:
        scope, tensor = matrix.home, matrix.tensor
        if (key := (id(tensor), matrix.transposed)) not in self._stored:
            values = scope.model.read(tensor)
            if not np.isfinite(values).all():
                raise InputError(f"{scope.model.name}: the weights {tensor.name} are not all finite. Export it again.")
            codes, scales = _rounded(values.T if matrix.transposed else values, self._bits, self._block)
            codes_like = TensorProto(data_type=TensorProto.UINT8, data_location=tensor.data_location)
            self._stored[key] = (
                add_initializer(scope, codes_like, f"{tensor.name}_Q{self._bits}", codes),
                add_initializer(scope, tensor, f"{tensor.name}_scales", scales),
            )
        return self._stored[key]


class _Matrix(NamedTuple):
    """A stored float matrix, which has a row for each filter or token once it is `transposed`."""

    home: Scope
    tensor: TensorProto
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.dims)[:: -1 if self.transposed else 1]


def _matrix(scope: Scope, name: str, *, transposed: bool) -> _Matrix | None:
    while operator(node := scope.producer(name)) in ("Transpose", "Identity") and node is not None:
        name, transposed = (
            node.input[0],
            transposed ^ (node.op_type == "Transpose" and attribute(node, "perm") != [0, 1]),
        )
    tensor = scope.tensor(name)
    fits = tensor is not None and len(tensor.dims) == 2 and tensor.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
    return _Matrix(scope.home(name), tensor, transposed) if tensor is not None and fits else None


def _is_plain(scope: Scope, gemm: NodeProto) -> bool:
    """Whether the Gemm is a product with at most a vector added."""
    bias = scope.tensor(input_name(gemm, 2))
    has_vector = not input_name(gemm, 2) or (bias is not None and len(bias.dims) == 1 and bias.dims[0] > 1)
    return (
        has_vector and attribute(gemm, "alpha", 1) == attribute(gemm, "beta", 1) == 1 and not attribute(gemm, "transA")
    )


def _rounded(matrix: Array, bits: int, block: int) -> tuple[Array, Array]:
    """Return packed codes [rows, blocks, bytes] and scales [rows, blocks].

    There is one more code below the middle than above it, so each block's largest weight gets the lowest, by the scale's sign.
    """
    middle, codes, scales = 1 << bits - 1, [], []
    for rows in blocks(len(matrix), matrix.shape[1], 1 << 20):
        part = np.pad(matrix[rows].astype(np.float32), [(0, 0), (0, -matrix.shape[1] % block)])
        part = part.reshape(len(part), -1, block)
        largest = np.take_along_axis(part, np.abs(part).argmax(-1, keepdims=True), -1)
        scale = (largest / -middle).astype(matrix.dtype)
        rounded = (np.rint(part / np.where(scale, scale, 1)) + middle).clip(0, 2 * middle - 1).astype(np.uint8)
        codes.append(unpack(bits).backward(rounded, rounded))
        scales.append(scale[..., 0])
    return np.concatenate(codes), np.concatenate(scales)
