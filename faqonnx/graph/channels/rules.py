"""How channels pass through a node that has no weights. An operator's row in the table names its rule.

A rule takes a node with at least one tracked input, and returns the channels of the node's output. On the way it ties
together the channels that must move alike. It raises `Pinned` if the node needs its channels in their present order.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from faqonnx.base.weight import Array
from faqonnx.graph.channels.constraints import Pinned, meets
from faqonnx.graph.channels.state import Tracked, TrackingState
from faqonnx.graph.operators import ChannelRule, data_inputs, traits
from faqonnx.graph.scope import attribute, clamped, input_name, slices
from faqonnx.graph.shapes import same_axis, span


def tracked_inputs(state: TrackingState, node: NodeProto) -> list[Tracked]:
    return [state.tracked[name] for _, name in data_inputs(node) if name in state.tracked]


def _elementwise(state: TrackingState, node: NodeProto) -> Tracked:
    """Channels that meet at one position move together, and so do the entries of a constant that they meet."""
    widest = max(tracked_inputs(state, node), key=lambda channels: len(channels.numbers))
    if attribute(node, "broadcast", 0):  # before opset 7, operands were lined up in another way
        raise Pinned
    ranks = []
    for slot, name in data_inputs(node):
        channels = state.tracked.get(name)
        ranks.append(channels.rank if channels else state.facts.rank(name))
        if channels is None:
            if len(widest.numbers) > 1 and (not widest.flat or state.facts.is_uniform(name)):
                state.operands.carry(node, slot, widest.axis, widest.numbers)
            elif not state.facts.broadcasts(name, widest.axis):
                raise Pinned  # the operand may widen one channel into several, or vary within a flattened one
        elif (channels.axis, channels.flat) != (widest.axis, widest.flat):
            raise Pinned
        elif channels.numbers is not widest.numbers and (len(channels.numbers) != 1 or channels.flat):
            state.constraints.tie(channels.numbers, widest.numbers)
    return replace(widest, rank=None if None in ranks else max(rank or 0 for rank in ranks))


def _concat(state: TrackingState, node: NodeProto) -> Tracked:
    """Along the channels' axis the inputs' channels are lined up, and along any other they are tied together."""
    first, slots = tracked_inputs(state, node)[0], traits(node).slots_of_values(node)
    joins_channels, parts = first.from_end(attribute(node, "axis")) == first.axis, []
    if any(name in state.tracked for slot, name in data_inputs(node) if slot not in slots):
        raise Pinned
    for slot in slots:
        if channels := state.tracked.get(node.input[slot]):
            if channels.flat or channels.axis != first.axis:
                raise Pinned
            parts.append(channels.numbers)
        else:
            parts.append(_untracked_part(state, node, slot, first.axis))
    if joins_channels:
        return replace(first, numbers=np.concatenate(parts))
    for numbers in parts:
        state.constraints.tie(first.numbers, numbers)
    return first


def _quantizer(state: TrackingState, node: NodeProto) -> Tracked:
    """The channels stay as they are, and take along any scales and zero points that they have of their own."""
    channels = _only_input(state, node, may_be_flat=True)
    state.operands.carry_quantizer(node, channels.axis, channels.numbers, None if channels.flat else channels.rank)
    return channels


def _per_channel(state: TrackingState, node: NodeProto) -> Tracked:
    """A pool or a normalisation treats each channel of [samples, channels, ...] alone."""
    channels = _only_input(state, node)
    fits = _are_channels_first(node, channels) and attribute(node, "spatial", 1)
    return _with_parameters(state, node, channels, fits=bool(fits))


def _layer_norm(state: TrackingState, node: NodeProto) -> Tracked:
    """A normalisation over the channels alone does not depend on their order."""
    channels = _only_input(state, node)
    fits = channels.axis == -1 == channels.from_end(attribute(node, "axis", -1))
    return _with_parameters(state, node, channels, fits=fits)


def _reduce(state: TrackingState, node: NodeProto) -> Tracked:
    """Reducing other axes keeps the channels, and reducing theirs gives a single new one."""
    channels = _input_with_fixed_arguments(state, node)
    axes = {channels.from_end(axis) for axis in state.scope.argument(node, 1, "axes")}
    keep = attribute(node, "keepdims", 1)
    if not axes or (channels.axis in axes and not keep):
        raise Pinned
    if keep:
        return replace(channels, numbers=state.constraints.fresh(1)) if channels.axis in axes else channels
    later = sum(axis > channels.axis for axis in axes)
    return replace(channels, axis=channels.axis + later, rank=channels.rank and channels.rank - len(axes))


def _transpose(state: TrackingState, node: NodeProto) -> Tracked:
    """The channels go to another axis."""
    channels = _input_with_fixed_arguments(state, node)
    order = attribute(node, "perm") or list(range(channels.rank or 0))[::-1]
    if not order:
        raise Pinned
    return replace(channels, axis=order.index(len(order) + channels.axis) - len(order), rank=len(order))


def _slice(state: TrackingState, node: NodeProto) -> Tracked:
    """A slice along the channels' axis keeps some of them."""
    channels = _input_with_fixed_arguments(state, node)
    parts = {channels.from_end(axis): part for axis, part in slices(state.scope, node).items()}
    if channels.axis not in parts:
        return channels
    return replace(channels, numbers=channels.numbers[clamped(parts[channels.axis], len(channels.numbers))])


def _pad(state: TrackingState, node: NodeProto) -> Tracked:
    """Constant padding along the channels' axis adds new channels."""
    channels = _input_with_fixed_arguments(state, node)
    pads = np.reshape(state.scope.argument(node, 1, "pads"), (2, -1)).T
    axes = state.scope.argument(node, 3, "axes", range(-len(pads), 0))
    before, after = dict(zip(map(channels.from_end, axes), pads, strict=True)).get(channels.axis, (0, 0))
    if before == after == 0:
        return channels
    if min(before, after) < 0 or attribute(node, "mode", b"constant") != b"constant":
        raise Pinned
    fresh = state.constraints.fresh
    return replace(channels, numbers=np.concatenate([fresh(int(before)), channels.numbers, fresh(int(after))]))


def _flatten(state: TrackingState, node: NodeProto) -> Tracked:
    """The usual Flatten, of [samples, channels, ...], can be followed without knowing any shape."""
    channels = _input_with_fixed_arguments(state, node)
    if attribute(node, "axis", 1) == 1 and _are_channels_first(node, channels):
        return Tracked(numbers=channels.numbers, axis=-1, rank=2, flat=channels.axis != -1)
    return _reshape(state, node)


def _reshape(state: TrackingState, node: NodeProto) -> Tracked:
    """The channels' axis must stay whole, or be merged with all the axes after it."""
    channels = _input_with_fixed_arguments(state, node)
    keeps_last = node.op_type == "Reshape" and state.facts.entries(node.input[1])[-1:] == [len(channels.numbers)]
    if keeps_last and channels.axis == -1 and not channels.flat:  # whatever the other axes are
        return replace(channels, rank=state.facts.rank(node.output[0]))
    before, after = state.facts.shape(node.input[0]), state.facts.shape(node.output[0])
    if not before or not after or before[channels.axis] != len(channels.numbers):
        raise Pinned
    if axis := same_axis(before, channels.axis, after):
        return Tracked(numbers=channels.numbers, axis=axis, rank=len(after))
    if after[-1] and after[-1] == span(before, channels.axis):
        return Tracked(numbers=channels.numbers, axis=-1, rank=len(after), flat=True)
    raise Pinned


def _resize(state: TrackingState, node: NodeProto) -> Tracked:
    """Only other axes may be resized. An equal length is no proof: a scale of 1.1 makes eight new channels of eight."""
    channels = _input_with_fixed_arguments(state, node)
    if attribute(node, "coordinate_transformation_mode") in (b"tf_crop_and_resize", b"tf_half_pixel_for_nn"):
        raise Pinned
    if input_name(node, 3):  # the sizes are given
        stretches = attribute(node, "keep_aspect_ratio_policy", b"stretch") == b"stretch"
        kept = stretches and state.operands.length(node.output[0], channels.axis) == len(channels.numbers)
    else:
        slot = 1 if node.op_type == "Upsample" or state.scope.model.opset() < 11 else 2
        scales = state.scope.argument(node, slot, "scales")
        axes = map(channels.from_end, attribute(node, "axes", range(-len(scales), 0)))
        kept = dict(zip(axes, scales, strict=True)).get(channels.axis, 1) == 1
    if not kept:
        raise Pinned
    return channels


RULES: dict[ChannelRule | None, Callable[[TrackingState, NodeProto], Tracked]] = {
    "elementwise": _elementwise,
    "concat": _concat,
    "quantizer": _quantizer,
    "per_channel": _per_channel,
    "layer_norm": _layer_norm,
    "reduce": _reduce,
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "flatten": _flatten,
    "reshape": _reshape,
    "resize": _resize,
}


def _only_input(state: TrackingState, node: NodeProto, *, may_be_flat: bool = False) -> Tracked:
    """Return the channels of the node's first input, which must be the only tracked one."""
    channels = state.tracked.get(node.input[0])
    if channels is None or len(tracked_inputs(state, node)) > 1 or (channels.flat and not may_be_flat):
        raise Pinned
    return channels


def _input_with_fixed_arguments(state: TrackingState, node: NodeProto) -> Tracked:
    """Do as `_only_input` does, for a node whose other inputs are axes or sizes that no caller may replace."""
    channels = _only_input(state, node)
    state.operands.require_fixed(*node.input[1:])
    return channels


def _with_parameters(state: TrackingState, node: NodeProto, channels: Tracked, *, fits: bool) -> Tracked:
    """Make the node's other inputs, which have an entry for each channel, move with the channels."""
    if not fits:
        state.operands.require_fixed(*node.input[1:])
        raise Pinned
    for slot in range(1, len(node.input)):
        state.operands.carry(node, slot, -1, channels.numbers)
    return channels


def _are_channels_first(node: NodeProto, channels: Tracked) -> bool:
    return channels.rank == 1 - channels.axis and not attribute(node, "channels_last", 0)


def _untracked_part(state: TrackingState, node: NodeProto, slot: int, axis: int) -> Array:
    """Number the channels of a Concat's input that is a constant, or whose channels stay in their order."""
    first = state.constraints.count
    numbers = state.constraints.fresh(state.operands.length(node.input[slot], axis))
    state.constraints.enclose(numbers, node)
    try:
        state.operands.carry(node, slot, axis, numbers)
    except Pinned as pinned:
        state.constraints.pin_since(first, meets(node) if pinned.reason is None else pinned.reason)
    return numbers
