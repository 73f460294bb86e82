"""A model together with its layers."""

from dataclasses import dataclass

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Weight
from faqonnx.graph.model import Model
from faqonnx.graph.scope import Scope
from faqonnx.graph.weights.finding import find_layers
from faqonnx.graph.weights.layer import Layer


@dataclass(frozen=True)
class Network:
    """A model's layers, in graph order. It goes stale when nodes are added to the model."""

    model: Model
    scope: Scope
    layers: list[Layer]
    float_layers: list[str]
    refusals: list[InputError]

    @property
    def weights(self) -> list[Weight]:
        return [layer.weight for layer in self.layers]

    def require_weights(self) -> None:
        """Raise InputError unless the model has quantized weights, and all of them can be handled."""
        if self.refusals:
            raise self.refusals[0]
        if self.layers:
            return
        if self.float_layers:
            raise InputError(
                f"{self.model.name} is a float model: none of its {len(self.float_layers)} layers is quantized."
                " Quantize it first, with `faqonnx quantize`."
            )
        raise InputError(
            f"{self.model.name} stores no weights: it has no layer with one, or they are inputs of the graph."
            " Export it with its weights."
        )


def find_network(model: Model) -> Network:
    """Find the model's quantized layers, its float layers, and the weights that cannot be handled."""
    root = Scope(model)
    return Network(model=model, scope=root, **find_layers(root)._asdict())
