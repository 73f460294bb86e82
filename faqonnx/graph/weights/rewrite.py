"""Writing new codes into a model, and setting apart layers that shared them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy

import numpy as np
from onnx import NodeProto, TensorProto, helper

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.graph.scope import Scope, insert_before
from faqonnx.graph.weights.layer import ChainEntry, Layer, Storage, users
from faqonnx.graph.weights.steps import apply, restore


def by_tensor(layers: Iterable[Layer]) -> list[list[Layer]]:
    """Group the layers by the tensor that stores their weights."""
    groups: dict[int, list[Layer]] = defaultdict(list)
    for layer in layers:
        groups[id(layer.storage.tensor)].append(layer)
    return list(groups.values())


def write_codes(codes: Mapping[Layer, Array]) -> None:
    """Give new codes to layers that one tensor stores. The tensor is copied only for those that now need other values.

    If it is shared, those layers go stale, so write them all at once.
    """
    first = next(iter(codes)).storage
    model, old = first.home.model, first.read()
    merged = old
    for layer, new in codes.items():
        merged = stored_with(layer, merged, new)
    storages = list(dict.fromkeys(layer.storage for layer in codes))
    if not has_other_users(storages) and (
        len(codes) == 1 or all(np.array_equal(apply(layer.steps, merged), new) for layer, new in codes.items())
    ):
        model.write(first.tensor, merged)
        return
    versions = [] if not has_other_users(storages) else [(old, first.chain[0].source)]
    for storage in storages:
        wanted = old
        for layer in (layer for layer in codes if layer.storage is storage):
            wanted = stored_with(layer, wanted, codes[layer])
        name = next((name for values, name in versions if np.array_equal(values, wanted)), None)
        if not versions:
            model.write(first.tensor, wanted)
            versions.append((wanted, first.chain[0].source))
        elif name != first.chain[0].source:
            if name is None:
                name = add_initializer(storage.home, first.tensor, f"{first.chain[0].source}_copy", wanted)
                versions.append((wanted, name))
            reroute(storage.chain, name)


def overwrite_codes(layer: Layer, codes: Array) -> None:
    """Give a layer new codes where they are stored, so that any layer that shares them changes too."""
    storage = layer.storage
    storage.home.model.write(storage.tensor, stored_with(layer, storage.read(), codes))


def add_initializer(scope: Scope, like: TensorProto, stem: str, values: Array) -> str:
    """Store values with the type and the kind of storage that `like` has, and return their new name."""
    if scope.model.proto.ir_version < 4:  # there an initializer must be an input too, which a subgraph's cannot
        while scope.parent:
            scope = scope.parent
    name = scope.unused_name(stem)
    tensor = scope.tensors[name] = scope.graph.initializer.add(name=name, data_type=like.data_type, dims=values.shape)
    if like.data_location == TensorProto.EXTERNAL:
        tensor.data_location = TensorProto.EXTERNAL
    scope.model.write(tensor, values)
    if scope.model.proto.ir_version < 4:
        scope.graph.input.append(helper.make_tensor_value_info(name, like.data_type, values.shape))
    return name


def reroute(chain: Sequence[ChainEntry], source: str) -> NodeProto:
    """Feed a chain from another tensor, copying the nodes that others use too. Return the node that now reads it."""
    shared = [
        index
        for index, entry in enumerate(chain)
        if len(users(entry)) > 1 or (index and len(chain[index - 1].node.output) > 1)
    ]
    nodes = []
    for index, entry in enumerate(chain):
        uses = entry.scope.users(entry.source)
        if index >= max(shared, default=0):
            uses[:] = [use for use in uses if use.node is not entry.node or use.slot != entry.slot]
            entry.node.input[entry.slot] = source
            nodes.append(entry.node)
            break
        twin = deepcopy(entry.node)
        twin.name = entry.scope.unused_name(f"{entry.node.name or entry.node.op_type}_copy")
        twin.input[entry.slot] = source
        twin.output[:] = [entry.scope.unused_name(f"{name}_copy") for name in entry.node.output]
        source = twin.output[list(entry.node.output).index(chain[index + 1].source)]
        nodes.append(insert_before(entry.scope, entry.node, twin))
    return nodes[0]


def has_other_users(storages: list[Storage]) -> bool:
    ours = {(entry.source, id(entry.node), entry.slot) for storage in storages for entry in storage.chain}
    names = {name for storage in storages for entry in storage.chain[:-1] for name in entry.node.output}
    entries = [entry for storage in storages for entry in storage.chain]
    expected = {entry.source: sum(source == entry.source for source, *_ in ours) for entry in entries}
    return bool(names - expected.keys()) or any(len(users(entry)) > expected[entry.source] for entry in entries)


def stored_with(layer: Layer, old: Array, codes: Array) -> Array:
    """Return the stored values under which the layer has these codes."""
    new = restore(layer.steps, old, codes)
    if old.dtype.kind not in "iu" and not np.array_equal(apply(layer.steps, new), codes):
        raise InputError(
            f"Layer {layer.name}: its {old.dtype} weights are too coarse to stand for every code."
            " Export them as integers, or as float32."
        )
    return new
