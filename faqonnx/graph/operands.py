"""Biases, scales and other per-channel operands, which must move with the channels that they meet."""

from collections.abc import Collection
from functools import cached_property

import numpy as np
from onnx import NodeProto

from faqonnx.graph.ledger import Ledger, Pinned
from faqonnx.graph.scope import Scope, attribute, operator
from faqonnx.graph.shapes import infer_shapes
from faqonnx.weight import Array

ELEMENTWISE = {
    "Identity", "Cast", "Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid", "HardSwish",
    "Swish", "Mish", "Tanh", "Softplus", "Softsign", "Gelu", "FastGelu", "QuickGelu", "BiasGelu", "Erf", "Exp", "Log",
    "Sqrt", "Abs", "Neg", "Reciprocal", "Round", "Floor", "Ceil", "Clip", "Add", "Sub", "Mul", "Div", "Pow", "Min",
    "Max", "Sum", "QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu",
}  # fmt: skip
QUANTIZERS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_MAX_DEPTH = 32


class Operands:
    def __init__(self, scope: Scope, ledger: Ledger, activations: Collection[str]) -> None:
        self.scope, self.ledger, self.activations = scope, ledger, activations
        self.uniform: set[str] = set()  # computed tensors that are the same for every channel
        self.constants: dict[str, tuple[int, Array]] = {}
        self.carried: dict[str, tuple[Array, set[int]]] = {}  # with the nodes that are known to use them

    @cached_property
    def shapes(self) -> dict[str, tuple[int | None, ...]]:
        return infer_shapes(self.scope.model)

    def pin_shared(self) -> None:
        """An operand that some other node reads too must stay as it is."""
        for name, (numbers, known) in self.carried.items():
            if any(id(use.node) not in known for use in self.scope.users(name)):
                self.ledger.pin(numbers)

    def carry(self, name: str, user: NodeProto, axis: int, numbers: Array, depth: int = 0) -> None:
        """Make an operand that is no activation, such as a bias, follow the channels that it meets on `axis`."""
        if self.is_uniform(name):
            return
        tensor, node = self.scope.tensor(name), self.scope.producer(name)
        if tensor is not None and (len(tensor.dims) < -axis or tensor.dims[axis] == 1):
            return
        if name in self.activations or depth > _MAX_DEPTH:
            raise Pinned
        if tensor is not None:
            if tensor.dims[axis] != len(numbers) or self.constants.setdefault(name, (axis, numbers))[0] != axis:
                raise Pinned
        elif node is None:
            raise Pinned
        elif operator(node) in ELEMENTWISE:
            for source in node.input:
                self.carry(source, node, axis, numbers, depth + 1)
        elif operator(node) in QUANTIZERS:
            self.carry(node.input[0], node, axis, numbers, depth + 1)
            self.carry_quantizer(node, axis, numbers, self.rank(name), depth + 1)
        elif operator(node) in RESHAPES and (after := self.scope.constant(name)) is not None:
            before = np.asarray(self.scope.constant(node.input[0])).shape
            if after.ndim < -axis or after.shape[axis] != after.size or after.size not in before:
                raise Pinned
            self.carry(node.input[0], node, before.index(after.size) - len(before), numbers, depth + 1)
        else:
            raise Pinned
        first, known = self.carried.setdefault(name, (numbers, set()))
        self.ledger.ties.append((first, numbers))
        known.add(id(user))

    def carry_quantizer(self, node: NodeProto, axis: int, numbers: Array, rank: int | None, depth: int) -> None:
        for name in node.input[1:]:
            if not self.is_uniform(name):
                if attribute(node, "block_size", 0) or not rank:
                    raise Pinned
                if rank == 1 or attribute(node, "axis", 1) % rank == axis % rank:
                    self.carry(name, node, -1, numbers, depth)

    def is_uniform(self, name: str) -> bool:
        """Whether every value of the tensor is the same, so that no order matters."""
        if not name or name in self.uniform:
            return True
        if (tensor := self.scope.tensor(name)) is not None:
            values = self.scope.model.read(tensor) if np.prod(tensor.dims) > 1 else np.zeros(1)
            return bool((values == values.flat[0]).all())
        node = self.scope.producer(name)
        return node is not None and node.op_type == "Constant" and np.asarray(self.scope.constant(name)).size == 1

    def is_scalar(self, name: str) -> bool:
        return not name or (self.scope.is_constant(name) and np.asarray(self.scope.constant(name)).size == 1)

    def rank(self, name: str) -> int | None:
        if (tensor := self.scope.tensor(name)) is not None:
            return len(tensor.dims)
        if (node := self.scope.producer(name)) is not None and operator(node) in QUANTIZERS - {"DynamicQuantizeLinear"}:
            return self.rank(node.input[0])
        return len(self.shapes[name]) if name in self.shapes else None
