"""Bringing the quantized weights of model-local functions into the graph, where each call can have its own."""

from onnx import ModelProto

from faqonnx.graph.functions import inline, local_functions
from faqonnx.graph.raw_model import RawModel
from faqonnx.graph.scope import Scope
from faqonnx.graph.search import reachable
from faqonnx.graph.weights.finding import FoundLayers, find_layers
from faqonnx.graph.weights.layer import Layer


def with_weights_inlined(model: RawModel) -> ModelProto | None:
    """Inline the functions that store, carry or multiply by quantized weights. Return None if none does."""
    if not model.proto.functions:
        return None
    flat = RawModel.over(model)
    origins = inline(flat, local_functions(model))
    found = find_layers(Scope(flat))
    if found.refusals:
        return flat.proto
    if not found.layers:
        return None
    chosen = {key for layer in found.layers for name in _tensors_of(layer) for key in origins.get(name, ())}
    sparing = RawModel.over(model)
    inline(sparing, chosen)
    if _outline(find_layers(Scope(sparing))) != _outline(found):  # such as a function that scales an embedding's rows
        return flat.proto
    return sparing.proto if chosen else None


def _tensors_of(layer: Layer) -> list[str]:
    """Name the layer's output, the tensors on the way from its stored weights, and the constants used there."""
    chain, params, scope = layer.storage.chain, layer.storage.quant_params, layer.scope
    used = [params.scale, params.zero_point, *(name for entry in chain for name in entry.node.input)]
    constants = reachable(
        filter(scope.is_constant, used), lambda name: node.input if (node := scope.producer(name)) else ()
    )
    return [*layer.node.output, *(entry.source for entry in chain), *filter(None, constants)]


def _outline(found: FoundLayers) -> tuple[int, list[tuple[int, bool, bool]]]:
    """Sum up the layers in a way that does not depend on names, so that two inlinings can be compared."""
    sized = [(layer.weight.size, layer.storage.quant_params) for layer in found.layers]
    return len(found.refusals), [(size, bool(params.scale), bool(params.zero_point)) for size, params in sized]
