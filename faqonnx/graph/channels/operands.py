"""Biases, scales and other per-channel operands, which must move with the channels that they meet."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from faqonnx.base.weight import Array
from faqonnx.graph.channels.constraints import INTERFACE, ChannelConstraints, Pinned, describe
from faqonnx.graph.channels.facts import MAX_DEPTH, TensorFacts
from faqonnx.graph.operators import data_inputs, traits
from faqonnx.graph.scope import Scope, attribute, clamped, input_name, operator, slices
from faqonnx.graph.shapes import same_axis


class _Carried(NamedTuple):
    """An operand that moves with some channels, along one of its axes."""

    axis: int
    numbers: Array
    readers: set[tuple[int, int]]  # the id and the slot of each node that expects the new order


class ChannelOperands:
    """Follows each operand that meets tracked channels back to the stored tensors that must be reordered with them.

    Axes are counted from the end.
    """

    def __init__(
        self, scope: Scope, facts: TensorFacts, constraints: ChannelConstraints, activations: Collection[str]
    ) -> None:
        self.scope, self.facts, self.constraints, self.activations = scope, facts, constraints, activations
        self.constants: dict[str, tuple[int, Array]] = {}  # the stored tensors to renumber, with their axes
        # For tensors that are computed at run time in a fixed order, why a channel that meets them is pinned.
        self.origins = dict.fromkeys(scope.inputs, INTERFACE)
        self.stopped: set[str] = set()  # those of them that come from pinned channels, and are not followed back
        self._carried: dict[str, _Carried] = {}

    def pin_shared(self) -> None:
        """An operand that some other node reads too must stay as it is."""
        for name, carried in self._carried.items():
            for use in self.scope.users(name):
                if (id(use.node), use.slot) not in carried.readers and not traits(use.node).reads_only_shape:
                    other = describe(use.node) if use.node else "the model's outputs"
                    self.constraints.pin(carried.numbers, f"its channels share the tensor {name} with {other}")

    def require_fixed(self, *names: str) -> None:
        """Raise Pinned if a caller of the model could replace one of these constants."""
        for name in names:
            if name in self.facts.fed:
                raise Pinned(
                    f"its channels depend on {self.facts.fed[name]}, an initializer that is also an input of the model"
                    " and so may be fed (export it as an initializer only to let them move)"
                )

    def carry(self, user: NodeProto, slot: int, axis: int, numbers: Array, depth: int = 0) -> bool:
        """Make the node's input follow the channels that it meets on `axis`. Returns whether it has to change."""
        name = input_name(user, slot)
        if self.facts.is_uniform(name) or self.facts.broadcasts(name, axis):
            return False
        if name in self.activations or name in self.stopped or depth > MAX_DEPTH:
            raise Pinned(self.origins.get(name))
        if name in self._carried and self._carried[name].axis != axis:
            raise Pinned(f"its channels share the tensor {name} with channels on another of its axes")
        if not self._carry_sources(name, axis, numbers, depth + 1):
            return False
        carried = self._carried.setdefault(name, _Carried(axis=axis, numbers=numbers, readers=set()))
        self.constraints.tie(carried.numbers, numbers)
        carried.readers.add((id(user), slot))
        return True

    def carry_quantizer(self, node: NodeProto, axis: int, numbers: Array, rank: int | None, depth: int = 0) -> bool:
        """Carry the node's scale and zero point, if they run along the channels."""
        slots = [slot for slot in range(1, len(node.input)) if not self.facts.is_uniform(node.input[slot])]
        slots = [slot for slot in slots if self.facts.shape(node.input[slot]) not in ((), (1,))]
        if slots and (attribute(node, "block_size", 0) or not rank or rank < -axis):
            raise Pinned
        if not slots or not rank or (attribute(node, "axis", 1) - axis) % rank:
            return False
        return self._carry_all(node, slots, -1, numbers, depth)

    def _carry_all(self, node: NodeProto, slots: Iterable[int], axis: int, numbers: Array, depth: int) -> bool:
        changes = [self.carry(node, slot, axis, numbers, depth) for slot in slots]
        return any(changes)

    def _gathers_before(self, node: NodeProto, axis: int) -> bool:
        rank = self.facts.rank(node.input[0]) or 0
        return bool(rank and attribute(node, "axis", 0) % rank - rank < axis)

    def _carry_sources(self, name: str, axis: int, numbers: Array, depth: int) -> bool:
        """Follow the tensor back, through the nodes that compute it, to the stored tensors that have to change."""
        node, shape = self.scope.producer(name), self.facts.shape(name)
        kind, row = operator(node), traits(node)
        if node is None or kind == "Constant":
            self.require_fixed(name)
            if not is_stored(self.scope, name) or shape is None or shape[axis] != len(numbers):
                raise Pinned(self.origins.get(name))
            self.constants.setdefault(name, (axis, numbers))
            return True
        if row.channels == "elementwise":
            return self._carry_all(node, [slot for slot, _ in data_inputs(node)], axis, numbers, depth)
        if kind == "Expand" or (kind == "Gather" and self._gathers_before(node, axis)):
            return self.carry(node, 0, axis, numbers, depth)
        if shape is not None and shape[axis] == len(numbers):
            if row.channels == "quantizer":
                moves = self.carry(node, 0, axis, numbers, depth)
                return self.carry_quantizer(node, axis, numbers, len(shape), depth) or moves
            if kind == "Transpose":
                order = attribute(node, "perm", range(len(shape))[::-1])
                return self.carry(node, 0, order[axis] - len(shape), numbers, depth)
            if kind == "Concat":
                return self._carry_joined(node, axis, numbers, len(shape), depth)
            before = self.facts.shape(node.input[0]) if node.input else None
            if before is not None:
                if row.is_reshape and (source_axis := same_axis(shape, axis, before)):
                    return self.carry(node, 0, source_axis, numbers, depth)
                if kind == "Tile" and before[axis] in (1, len(numbers)):
                    return self.carry(node, 0, axis, numbers, depth)
                if kind == "Slice" and (length := before[axis]):
                    self.require_fixed(*node.input[1:])
                    parts = {place % len(shape) - len(shape): part for place, part in slices(self.scope, node).items()}
                    whole = self.constraints.fresh(length)
                    self.constraints.enclose(whole, node)
                    self.constraints.tie(whole[clamped(parts.get(axis, slice(0, None)), length)], numbers)
                    return self.carry(node, 0, axis, whole, depth)
        if (values := self.facts.value(name)) is not None and (values == values.take([0], axis)).all():
            return False
        raise Pinned(self.origins.get(name, f"its channels meet a constant that {describe(node)} computes"))

    def _carry_joined(self, node: NodeProto, axis: int, numbers: Array, rank: int, depth: int) -> bool:
        if (attribute(node, "axis") - axis) % rank:
            return self._carry_all(node, range(len(node.input)), axis, numbers, depth)
        ends = np.cumsum([self.length(name, axis) for name in node.input])
        for slot, part in enumerate(np.split(numbers, ends[:-1])):
            self.constraints.enclose(part, node)
            self.carry(node, slot, axis, part, depth)
        return True

    def length(self, name: str, axis: int) -> int:
        """Return the length of the tensor's axis, or raise Pinned if it is not known."""
        shape = self.facts.shape(name)
        if shape is None or (length := shape[axis]) is None:
            raise Pinned
        return length


def is_stored(scope: Scope, name: str) -> bool:
    """Tell whether the file holds the tensor's values, as a tensor or as a Constant node's list of numbers."""
    if (node := scope.producer(name)) is not None and node.attribute[0].name in ("value_floats", "value_ints"):
        return True
    return scope.tensor(name) is not None
