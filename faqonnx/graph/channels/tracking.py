"""Which channels may swap places without changing what a model computes.

Every channel of every activation gets a number, and operators that tie channels together (a residual Add, a depthwise
convolution) merge their numbers. Two channels may swap if they run through the very same tensors. A channel that meets
an operator with no rule in `rules.py`, a subgraph, or the model's inputs or outputs is pinned.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import NodeProto

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.graph.channels.constraints import INTERFACE, Pinned, describe, meets
from faqonnx.graph.channels.heads import plain_heads, through_fused_heads
from faqonnx.graph.channels.layers import through_layer
from faqonnx.graph.channels.movable import Immovable
from faqonnx.graph.channels.rules import RULES, tracked_inputs
from faqonnx.graph.channels.state import Tracked, TrackingState
from faqonnx.graph.operators import traits
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network


@dataclass(frozen=True)
class Channels:
    """A model's channels: the number at each position of each tensor that they run through, and which may swap."""

    filters: dict[str, Array]
    inputs: dict[str, Array]  # absent for depthwise layers, whose filters move with their inputs
    constants: list[tuple[str, int, Array]]  # a bias, scale or the like, and its axis
    groups: list[Array]  # within each, any two channels may swap
    count: int
    # By layer, why some or all of its filters cannot move, unless only because they are the model's inputs or outputs.
    pinned: dict[str, str] = field(default_factory=dict)

    def holding(self, constants: Collection[str]) -> "Channels":
        """Return a copy in which the channels of these tensors are pinned."""
        channels = self
        for name, _, numbers in self.constants:
            if name in constants:
                channels = channels.pinning(numbers, "--keep holds its channels' biases or scales in their place")
        return channels

    def pinning(self, numbers: Array, reason: str) -> "Channels":
        """Return a copy with these channels pinned. The reason goes to each layer that loses by it and has none yet."""
        held, lost = np.zeros(self.count, bool), np.zeros(self.count, bool)
        held[numbers] = True
        groups = []
        for group in self.groups:
            free = group[~held[group]]
            lost[group] = held[group] | (len(free) == 1)
            groups += [free] if len(free) > 1 else []
        losers = [name for name, own in self.filters.items() if lost[own].any()]
        return replace(self, groups=groups, pinned=dict.fromkeys(losers, reason) | self.pinned)


def find_channels(network: Network) -> Channels:
    """Follow the channels through the whole main graph."""
    tracker = _Tracker(network)
    for node in network.scope.ordered:
        try:
            tracker.follow(node)
        except Pinned as pinned:
            tracker.stop_at(node, pinned.reason)
        except Immovable as clause:
            tracker.stop_at(node, f"its channels meet {describe(node)}, whose {clause}", own=f"its {clause}")
        except (TypeError, ValueError, IndexError, InputError):  # an argument that is not constant, or does not fit
            tracker.stop_at(node)
    return tracker.finish()


class _Tracker(TrackingState):
    """Applies each node's rule in graph order, and pins the channels at a node where no rule holds."""

    def __init__(self, network: Network) -> None:
        super().__init__(network.scope)
        self.network = network
        self.layers: dict[int, list[Layer]] = defaultdict(list)  # by the id of their node
        for layer in network.layers:
            self.layers[id(layer.node)].append(layer)
        self.stopped: dict[Layer, str] = {}  # the reasons of the layers whose filters have no numbers
        self.ahead: dict[str, Tracked] = {}  # the channels of tensors whose nodes are still to come
        self.first = 0  # the first number that the node in hand gave out

    def follow(self, node: NodeProto) -> None:
        """Work out the channels of the node's output, or raise `Pinned` or `Immovable`."""
        row, layers, self.first = traits(node), self.layers.get(id(node), []), self.constraints.count
        entering = tracked_inputs(self, node)
        if len(layers) > 1:
            raise Immovable("weights come in several tensors")
        if node.output and node.output[0] in self.ahead:
            result = self.ahead[node.output[0]]
        elif layers:
            result = through_layer(self, layers[0])
        elif row.channels == "heads":
            result = through_fused_heads(self, node)
        elif entering and (passage := plain_heads(self, node)):
            self.ahead[passage[0]] = passage[1]
            self.operands.stopped.update(node.output)
            return
        elif row.reads_only_shape or self._makes_constants(node):
            return
        elif row.channels not in RULES or (sum(map(bool, node.output)) > 1 and row.channels != "quantizer"):
            raise Pinned  # a rule covers the first output only, and a quantizer's others are single numbers
        elif not entering:
            self._pass_origin(node)
            return
        else:
            result = RULES[row.channels](self, node)
        if not any(result.numbers is channels.numbers for channels in entering):
            self.constraints.enclose(np.unique(result.numbers) if row.channels == "heads" else result.numbers, node)
        self.tracked[node.output[0]] = result

    def stop_at(self, node: NodeProto, reason: str | None = None, own: str | None = None) -> None:
        """Pin all channels that enter the node, and all that later meet what it gives. `own` is for its layers."""
        reason = meets(node) if reason is None else reason
        entering = [self.tracked[name] for name in self.scope.needs(node) if name in self.tracked]
        for channels in entering:
            self.constraints.pin(channels.numbers, reason)
        self.constraints.pin_since(self.first, reason)
        self.operands.origins |= dict.fromkeys(node.output, reason)
        if entering or id(node) in self.layers:
            self.operands.stopped.update(node.output)
        for layer in self.layers.get(id(node), []):
            self.stopped[layer] = own or reason
            self.inputs.pop(layer, None)
            self.filters.pop(layer, None)

    def finish(self) -> Channels:
        for output in self.scope.graph.output:
            if output.name in self.tracked:
                self.constraints.pin(self.tracked[output.name].numbers, INTERFACE)
        self.operands.pin_shared()
        merged, groups, reasons, causes = self.constraints.resolve()
        pinned = {}
        for layer in self.network.layers:
            if layer in self.filters:
                reason = [*reasons, INTERFACE][causes[self.filters[layer]].min()]
            else:
                reason = self.stopped.get(layer, "it is inside a subgraph")
            if reason != INTERFACE and layer.weight.filters > 1:
                pinned[layer.name] = reason
        return Channels(
            filters={layer.name: merged[numbers] for layer, numbers in self.filters.items()},
            inputs={layer.name: merged[numbers] for layer, numbers in self.inputs.items()},
            constants=[(name, axis, merged[numbers]) for name, (axis, numbers) in self.operands.constants.items()],
            groups=groups,
            count=int(merged.max()) + 1,
            pinned=pinned,
        )

    def _makes_constants(self, node: NodeProto) -> bool:
        """A layer may work on a constant, such as fixed positions. What it gives is an activation all the same."""
        is_constant = all(map(self.scope.is_constant, filter(None, node.output)))
        return is_constant and not any(name in self.tracked for name in self.scope.needs(node))

    def _pass_origin(self, node: NodeProto) -> None:
        """A node that has a rule is not to blame for the fixed order of what it is given."""
        origins = self.operands.origins
        if found := [origins[name] for name in node.input if name in origins]:
            origins |= dict.fromkeys(node.output, next(filter(None, found), INTERFACE))
