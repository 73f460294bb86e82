"""Which channels may swap places without changing what a model computes.

Every channel of every activation gets a number, and operators that tie channels together (a residual Add, a depthwise
convolution) merge their numbers. Two channels may swap if they run through the very same tensors. A channel that meets
an operator with no rule here, a subgraph, or the model's inputs or outputs is pinned.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto

from faqonnx.graph.layer import Layer
from faqonnx.graph.ledger import Ledger, Pinned
from faqonnx.graph.network import Network
from faqonnx.graph.operands import ELEMENTWISE, QUANTIZERS, RESHAPES, Operands
from faqonnx.graph.scope import attribute, input_name, operator
from faqonnx.graph.storage import slices
from faqonnx.weight import Array

_POOLS = {"MaxPool", "AveragePool", "LpPool", "QLinearAveragePool"}
_GLOBAL_POOLS = {"GlobalAveragePool", "GlobalMaxPool", "QLinearGlobalAveragePool"}
_NORMS = {"BatchNormalization", "InstanceNormalization"}
_CONVOLUTIONS = {"Conv", "ConvTranspose", "QLinearConv", "ConvInteger"}
_PRODUCTS = {
    "MatMul",
    "Gemm",
    "QGemm",
    "QLinearMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
}


@dataclass(frozen=True)
class Channels:
    """Channel numbers, by position, wherever a renumbering must be carried out."""

    filters: dict[str, Array]
    inputs: dict[str, Array]  # absent for depthwise layers, whose filters move with their inputs
    constants: list[tuple[str, int, Array]]  # a bias, scale or the like, and its axis
    groups: list[Array]  # within each, any two channels may swap
    count: int

    def holding(self, constants: Collection[str]) -> "Channels":
        """With the channels of these tensors pinned."""
        held = np.zeros(self.count, bool)
        for name, _, numbers in self.constants:
            held[numbers] |= name in constants
        return replace(self, groups=[free for group in self.groups if len(free := group[~held[group]]) > 1])


@dataclass(frozen=True)
class _Lanes:
    """An activation's channels."""

    numbers: Array
    axis: int  # from the end, as in broadcasting
    rank: int | None
    flat: bool = False  # the axes after the channels' were merged into it


def find_channels(network: Network) -> Channels:
    flow = _Flow(network)
    for node in network.scope.ordered:
        try:
            flow.follow(node)
        except (Pinned, TypeError, ValueError):  # the last two: an argument that is not constant
            flow.pin_inputs(node)
    return flow.finish()


class _Flow:
    def __init__(self, network: Network) -> None:
        self.scope = network.scope
        self.layers: dict[int, list[Layer]] = defaultdict(list)
        for layer in network.layers:
            self.layers[id(layer.node)].append(layer)
        self.lanes: dict[str, _Lanes] = {}
        self.ledger = Ledger()
        self.operands = Operands(self.scope, self.ledger, self.lanes)
        self.filters: dict[Layer, Array] = {}
        self.inputs: dict[Layer, Array] = {}

    def follow(self, node: NodeProto) -> None:
        kind, layers = operator(node), self.layers.get(id(node), [])
        tracked = [self.lanes[name] for name in self.scope.needs(node) if name in self.lanes]
        if kind == "DynamicQuantizeLinear":
            self.operands.uniform.update(node.output[1:])
        elif sum(map(bool, node.output)) > 1:
            raise Pinned
        if len(layers) == 1:
            result = self._layer(node, layers[0])
        elif kind in ELEMENTWISE and not tracked and all(self.operands.is_uniform(name) for name in node.input):
            self.operands.uniform.add(node.output[0])
            return
        elif not tracked or kind in ("Shape", "Size"):
            return
        elif kind in ELEMENTWISE:
            result = self._elementwise(node, tracked)
        elif kind in ("Concat", "QLinearConcat"):
            result = self._concat(node, tracked[0])
        elif len(tracked) > 1 or node.input[0] not in self.lanes or (tracked[0].flat and kind not in QUANTIZERS):
            raise Pinned
        else:
            result = self._one_input(node, kind, tracked[0])
        if not any(result.numbers is lanes.numbers for lanes in tracked):
            self.ledger.places.append(result.numbers)
        self.lanes[node.output[0]] = result

    def pin_inputs(self, node: NodeProto) -> None:
        for name in self.scope.needs(node):
            if name in self.lanes:
                self.ledger.pin(self.lanes[name].numbers)
        for layer in self.layers.get(id(node), []):
            for numbers in (self.filters.pop(layer, None), self.inputs.pop(layer, None)):
                if numbers is not None:
                    self.ledger.pin(numbers)

    def finish(self) -> Channels:
        for output in self.scope.graph.output:
            if output.name in self.lanes:
                self.ledger.pin(self.lanes[output.name].numbers)
        self.operands.pin_shared()
        merged, groups = self.ledger.resolve()
        return Channels(
            {layer.name: merged[numbers] for layer, numbers in self.filters.items()},
            {layer.name: merged[numbers] for layer, numbers in self.inputs.items()},
            [(name, axis, merged[numbers]) for name, (axis, numbers) in self.operands.constants.items()],
            groups,
            int(merged.max()) + 1,
        )

    def _layer(self, node: NodeProto, layer: Layer) -> _Lanes:
        kind, weight, grid = operator(node), layer.weight, layer.storage.grid
        plain = kind in _CONVOLUTIONS or kind == "Gather" or (kind in _PRODUCTS and layer.view.axis < 2)
        if not plain or layer.storage.is_shared or grid.block or layer.operand.on_left:
            raise Pinned
        if attribute(node, "transA", 0) or attribute(node, "channels_last", 0) or attribute(node, "axis", 0):
            raise Pinned
        if kind not in _CONVOLUTIONS and (len(grid.shape) != 2 or weight.size != np.prod(grid.shape)):
            raise Pinned
        axis, source = -1 - len(weight.kernel), self.lanes.get(layer.activation)
        if source and (
            source.axis != axis or not (source.flat or weight.channels * weight.groups == len(source.numbers))
        ):
            self.ledger.pin(source.numbers)
            source = None
        filters = self.ledger.fresh(weight.filters)
        if weight.groups > 1:
            if source and weight.channels == 1 and weight.filters == weight.groups:
                filters = source.numbers
            else:  # filters may move within their group; its inputs stay
                self.ledger.places += np.split(filters, weight.groups)
                if source:
                    self.ledger.pin(source.numbers)
                    source = None
        elif source:
            self.inputs[layer] = source.numbers
        self.filters[layer] = filters
        self._carry_grid(layer, filters)
        for slot, name in enumerate(node.input):
            if slot == layer.operand.bias:
                self.operands.carry(name, node, -1, filters)
            elif slot not in (layer.operand.slot, layer.operand.activation) and name not in (
                grid.scale,
                grid.zero_point,
            ):
                if name in self.lanes:
                    self.ledger.pin(self.lanes[name].numbers)
                if not self.operands.is_uniform(name) and kind != "Gather":
                    raise Pinned
        rank = len(weight.kernel) + 2 if kind in _CONVOLUTIONS else 2 if "Gemm" in kind else source and source.rank
        return _Lanes(filters, axis, rank or self.operands.rank(node.output[0]))

    def _carry_grid(self, layer: Layer, filters: Array) -> None:
        """Scales and zero points per filter move with the filters. Any others hold the layer in place."""
        grid = layer.storage.grid
        operands = [
            (name, link.node)
            for link in layer.storage.chain
            for name in link.node.input
            if name and name in (grid.scale, grid.zero_point)
        ]
        for link in layer.storage.chain[:-1]:
            if operator(link.node) in QUANTIZERS:
                operands += [(name, link.node) for name in link.node.input[1:] if name]
        for name, node in operands:
            if self.operands.is_uniform(name):
                continue
            if (values := self.scope.constant(name)) is None or values.size != len(filters):
                raise Pinned
            positions = layer.as_matrix(grid.expand(np.arange(values.size).reshape(values.shape)))
            if not (positions == np.arange(len(filters))[:, None]).all():
                raise Pinned
            self.operands.carry(name, node, int(np.argmax(values.shape)) - values.ndim, filters)

    def _elementwise(self, node: NodeProto, tracked: list[_Lanes]) -> _Lanes:
        widest = max(tracked, key=lambda lanes: len(lanes.numbers))
        if len(widest.numbers) == 1 and not all(
            name in self.lanes or self.operands.is_scalar(name) for name in node.input
        ):
            raise Pinned  # the other operand may widen the one channel into several
        ranks = [
            self.lanes[name].rank if name in self.lanes else self.operands.rank(name) for name in node.input if name
        ]
        for name in node.input:
            if (lanes := self.lanes.get(name)) is None:
                if widest.flat and not self.operands.is_uniform(name):
                    raise Pinned
                self.operands.carry(name, node, widest.axis, widest.numbers)
            elif (lanes.axis, lanes.flat) != (widest.axis, widest.flat) or len(lanes.numbers) not in (
                1,
                len(widest.numbers),
            ):
                raise Pinned
            elif len(lanes.numbers) > 1 and lanes.numbers is not widest.numbers:
                self.ledger.ties.append((lanes.numbers, widest.numbers))
        return replace(widest, rank=widest.rank and max(rank or 0 for rank in ranks))

    def _concat(self, node: NodeProto, like: _Lanes) -> _Lanes:
        names = node.input[2::3] if node.op_type == "QLinearConcat" else node.input
        parts = [self.lanes.get(name) for name in names]
        if any(part is None or part.flat or part.axis != like.axis for part in parts):
            raise Pinned
        numbers = [part.numbers for part in parts if part]
        if self._from_end(attribute(node, "axis"), like) == like.axis:
            return replace(like, numbers=np.concatenate(numbers))
        self.ledger.ties += [(like.numbers, other) for other in numbers]
        return like

    def _one_input(self, node: NodeProto, kind: str, lanes: _Lanes) -> _Lanes:
        channels_first = lanes.rank == 1 - lanes.axis and not attribute(node, "channels_last", 0)
        if kind in QUANTIZERS:
            self.operands.carry_quantizer(node, lanes.axis, lanes.numbers, None if lanes.flat else lanes.rank, 0)
            return lanes
        if kind in _POOLS | _GLOBAL_POOLS | _NORMS and channels_first:
            for name in node.input[1:]:
                self.operands.carry(name, node, -1, lanes.numbers)
            return lanes
        if kind in ("LayerNormalization", "RMSNormalization") and lanes.axis == -1 == self._from_end(
            attribute(node, "axis", -1), lanes
        ):
            for name in node.input[1:]:
                self.operands.carry(name, node, -1, lanes.numbers)
            return lanes
        if kind in ("ReduceMean", "ReduceMax", "ReduceSum"):
            axes = {self._from_end(axis, lanes) for axis in self.scope.argument(node, 1, "axes")}
            keep = attribute(node, "keepdims", 1)
            if lanes.axis in axes and keep:
                return replace(lanes, numbers=self.ledger.fresh(1))
            if axes and lanes.axis not in axes:
                later = 0 if keep else sum(axis > lanes.axis for axis in axes)
                return replace(
                    lanes, axis=lanes.axis + later, rank=lanes.rank and lanes.rank - (0 if keep else len(axes))
                )
        if kind == "Transpose" and (order := attribute(node, "perm")):
            return replace(lanes, axis=order.index(len(order) + lanes.axis) - len(order), rank=len(order))
        if kind == "Slice":
            parts = {self._from_end(axis, lanes): part for axis, part in slices(self.scope, node).items()}
            return replace(lanes, numbers=lanes.numbers[parts[lanes.axis]]) if lanes.axis in parts else lanes
        if kind == "Pad" and not input_name(node, 3):
            before, after = np.reshape(self.scope.argument(node, 1, "pads"), (2, -1))[:, lanes.axis]
            if before == after == 0:
                return lanes
            if min(before, after) >= 0 and attribute(node, "mode", b"constant") == b"constant":
                return replace(
                    lanes, numbers=np.concatenate([self.ledger.fresh(before), lanes.numbers, self.ledger.fresh(after)])
                )
        if kind == "Flatten" and attribute(node, "axis", 1) == 1 and channels_first:
            return _Lanes(lanes.numbers, -1, 2, flat=lanes.axis != -1)
        if kind in RESHAPES:
            return self._reshape(node, lanes)
        if kind in ("Resize", "Upsample") and self._keeps_channels(node, lanes):
            return lanes
        raise Pinned

    def _reshape(self, node: NodeProto, lanes: _Lanes) -> _Lanes:
        """The channels keep their order if as many values follow each of them as before."""
        before, after = (
            self.operands.shapes.get(node.input[0], ()),
            self.operands.shapes.get(node.output[0]),
        )
        if len(before) < -lanes.axis or after is None:
            raise Pinned
        trailing = np.prod(np.array(before[len(before) + lanes.axis + 1 :], int))
        for axis in range(-1, -len(after) - 1, -1):
            if after[axis] is None:
                break
            if after[axis] == len(lanes.numbers) and np.prod(after[len(after) + axis + 1 :]) == trailing:  # type: ignore[arg-type]
                return _Lanes(lanes.numbers, axis, len(after))
        if after and after[-1] == len(lanes.numbers) * trailing:
            return _Lanes(lanes.numbers, -1, len(after), flat=True)
        raise Pinned

    def _keeps_channels(self, node: NodeProto, lanes: _Lanes) -> bool:
        before, after = (self.operands.shapes.get(name, ()) for name in (node.input[0], node.output[0]))
        cropped = attribute(node, "coordinate_transformation_mode") == b"tf_crop_and_resize"
        return (
            not cropped
            and min(len(before), len(after)) >= -lanes.axis
            and before[lanes.axis] == after[lanes.axis] == len(lanes.numbers)
        )

    def _from_end(self, axis: int, lanes: _Lanes) -> int:
        if axis >= 0 and lanes.rank is None:
            raise Pinned
        return axis - (lanes.rank or 0) if axis >= 0 else axis
