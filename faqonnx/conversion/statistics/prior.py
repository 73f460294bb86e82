"""The prior: what each layer's input looks like in the original model. It holds for every chip."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from faqonnx.base.threads import one_blas_thread
from faqonnx.base.weight import Array
from faqonnx.conversion.statistics.moments import Moments
from faqonnx.graph.flow import downstream
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import input_name
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network
from faqonnx.runtime.branches import batches_for
from faqonnx.runtime.layer_runner import LayerRunner, reads_state

_MAX_ROWS = 2048  # positions that one layer's moments are measured on


@dataclass(frozen=True, eq=False)
class Prior:
    """The moments of each layer's input, as far as they could be measured."""

    network: Network
    measured: dict[str, Moments]
    synthetic: bool = True  # measured on probes, and not on the user's data
    runs: bool = True  # whether the model ran on them

    @classmethod
    @one_blas_thread()
    def measure(cls, network: Network, batches: Sequence[dict[str, Array]], *, synthetic: bool) -> "Prior":
        taking = {scope: batches_for(scope, batches) for scope in {layer.scope for layer in network.layers}}
        runners = {scope: LayerRunner(scope, own) for scope, own in taking.items() if own}
        moments, random = {}, np.random.default_rng(0)
        for layer in (layer for layer in network.layers if layer.scope in runners):
            rows = []
            for values in runners[layer.scope].seen_by(layer):
                total = math.prod(values.shape[:-1])
                chosen = random.choice(total, min(-(-_MAX_ROWS // len(taking[layer.scope])), total), replace=False)
                rows.append(values.at(np.unravel_index(np.sort(chosen), values.shape[:-1])).real())
            if sum(map(len, rows)):
                moments[layer.name] = Moments.measure(np.concatenate(rows))
        return cls(network, moments, synthetic)

    def moments(self, layer: Layer) -> Moments:
        """The measured moments, or else flat ones. A convolution's input is then taken to be rectified, with a positive mean."""
        weight = layer.weight
        rectified = bool(weight.kernel) and layer.name != self.network.layers[0].name
        return self.measured.get(layer.name) or Moments.flat(weight.channels * weight.groups, 1.0 if rectified else 0.3)

    @cached_property
    def on_raw_input(self) -> set[str]:
        """The layers with no weights of any kind between them and the model's inputs."""
        scope = self.network.scope
        weighted = [
            name
            for node in scope.nodes
            if any(scope.is_constant(input_name(node, each.slot)) for each in traits(node).weights)
            or id(node) in scope.children
            for name in node.output
            if name and not scope.is_constant(name)
        ]
        learned = downstream(scope, weighted)
        return {
            layer.name
            for layer in self.network.layers
            if layer.scope is scope
            and not reads_state(layer)
            and learned.isdisjoint(layer.node.input[:1] if layer.operand.is_recurrent else layer.node.input)
        }
