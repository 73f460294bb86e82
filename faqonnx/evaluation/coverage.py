"""The proof that a layer was judged: it ran on the data, and it had a say in an output that a figure reads.

For most layers the graph shows that. A layer behind a branch or another choice at run time is put to a trial: its
weights are mirrored, and the judged outputs must change.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.data.signature import Signature
from faqonnx.graph.flow import downstream
from faqonnx.graph.influence import Influence, Tensor
from faqonnx.graph.model import Model
from faqonnx.graph.scope import Scope
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import find_network
from faqonnx.runtime.session import Session

_SAMPLE_RANK = 3  # an input with so many axes, such as pictures, is data and no switch


@dataclass(frozen=True)
class Coverage:
    """The names of the layers that were shown to be judged, and of those that the graph alone rules out."""

    judged: set[str]
    unread: set[str]  # some or all of their filters feed only other outputs, or none


def find_coverage(model: Model, outputs: Collection[str], differ: Callable[[Session, Session], bool]) -> Coverage:
    """`differ` tells whether two sessions give other values in the judged `outputs`, for any sample of the data."""
    network, signature = find_network(model), Signature.of(model)
    influence, layers = _influence(network.scope, signature), network.layers
    caches = signature.tokens.cache_outputs if signature.tokens else ()
    others = [output.name for output in model.proto.graph.output if output.name not in (*outputs, *caches)]
    results = {tensor for layer in layers for tensor in _results(layer)}

    reaching = influence.sources(influence.outputs([*outputs, *caches]))  # a cache may come back in the next step
    cut_off = influence.partly_read(outputs, others, results)
    unread = {layer.name for layer in layers if not _results(layer) & reaching or _results(layer) & cut_off}

    # A state that is fed from outside may be zeros throughout, and the weights that it meets then do nothing.
    may_take_a_state = len(signature.inputs) > 1 and not signature.tokens
    after_layers = downstream(network.scope, [name for _, name in results])
    may_idle = {
        layer.name
        for layer in layers
        if layer.operand.is_recurrent or (may_take_a_state and layer.activation not in after_layers)
    }

    def shown_by(tensors: Iterable[Tensor]) -> set[str]:
        sure = influence.sources(tensors, sure=True)
        return {layer.name for layer in layers if _results(layer) & sure} - may_idle - unread

    judged = shown_by(influence.outputs(outputs))
    unproven = {layer.name for layer in layers} - judged - unread
    waiting = [layer for layer in layers if layer.name in unproven]
    unchanged = _mirrored(model, unproven, []) if waiting else None
    while unchanged and waiting:
        last = waiting.pop()  # whatever surely feeds it needs no trial of its own
        if differ(unchanged, _mirrored(model, unproven, [last])):
            judged |= {last.name, *shown_by(_results(last))}
            waiting = [layer for layer in waiting if layer.name not in judged]
        elif waiting and not differ(unchanged, _mirrored(model, unproven, waiting)):
            break
    return Coverage(judged=judged, unread=unread)


def _influence(root: Scope, signature: Signature) -> Influence:
    tokens = signature.tokens
    fixed = [name for name, each in tokens.companions.items() if each.role != "has past"] if tokens else []
    samples = [each.name for each in signature.inputs if len(each.shape or ()) >= _SAMPLE_RANK]
    samples += [tokens.ids] if tokens else root.inputs if len(root.inputs) == 1 else []
    return Influence(root, samples=samples, fixed=fixed)


def _results(layer: Layer) -> set[Tensor]:
    return {(layer.scope, name) for name in layer.node.output if name}


def _mirrored(model: Model, rewritten: set[str], mirrored: list[Layer]) -> Session:
    """All sessions of the trials rewrite the same layers, so that onnxruntime runs them by the same kernels."""
    names = {layer.name for layer in mirrored}

    def change(layer: Layer) -> Array | None:
        if layer.name not in names:
            return layer.codes() if layer.name in rewritten else None
        codes, format = layer.codes(), layer.weight.format
        return np.asarray(format.low + format.high - codes.astype(np.int64), codes.dtype)

    return Session.exact(model, change)
