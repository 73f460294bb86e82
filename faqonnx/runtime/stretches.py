"""Running a model on a few batches, with memory that follows its largest layer and not its whole size."""

from collections.abc import Mapping, Sequence

from faqonnx.base.weight import Array
from faqonnx.graph.model import Model
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network, find_network
from faqonnx.runtime.exact import Change
from faqonnx.runtime.layer_runner import LayerRunner, activation_tensors
from faqonnx.runtime.outputs import LEFT_OUT
from faqonnx.runtime.session import Session

STRETCH_WEIGHTS = 1 << 25  # the weights that one session holds, unless a single layer has more
STRETCH_LAYERS = 1024  # onnxruntime starts a session in a time that grows with the square of its nodes


def run_model(
    model: Model, batches: Sequence[Mapping[str, Array]], change: Change | None = None, *, caches: bool = True
) -> list[list[Array]]:
    """Return the model's outputs for each batch, as `Session.exact(model, change)` gives them.

    A large model with external data, or one with thousands of layers, runs one stretch of layers at a time.
    Without `caches`, those of a decoder are `LEFT_OUT`.
    """
    may_be_deep = len(model.proto.graph.node) > 2 * STRETCH_LAYERS
    network = find_network(model) if model.has_external_data or may_be_deep else None
    if network is None or not _needs_stretches(network):
        session = Session.exact(model, change)
        return [session.run(batch) if caches else session.run_without_caches(batch) for batch in batches]

    # A stretch is a model of its own, in which a layer may get another name.
    whole = {_identity(layer): layer for layer in network.layers}
    runner = LayerRunner(
        network.scope, batches, (lambda layer: change(whole[_identity(layer)])) if change else None, caches=caches
    )
    held = layers = 0
    for layer in network.layers:
        is_full = held + layer.weight.size > STRETCH_WEIGHTS or layers >= STRETCH_LAYERS
        if held and is_full and layer.scope is network.scope and (names := activation_tensors(layer)):
            runner.values(names)
            held = layers = 0
        held, layers = held + layer.weight.size, layers + 1
    outputs = [output.name for output in network.scope.graph.output]
    wanted = [name for name in outputs if name not in runner.left_out]
    return [[values.get(name, LEFT_OUT) for name in outputs] for values in runner.values(wanted)]


def _needs_stretches(network: Network) -> bool:
    is_large = network.model.has_external_data and sum(weight.size for weight in network.weights) > 2 * STRETCH_WEIGHTS
    return is_large or len(network.layers) > 2 * STRETCH_LAYERS


def _identity(layer: Layer) -> tuple[str, ...]:
    return *layer.node.output, layer.operand.suffix, layer.view.suffix
