"""The model before conversion, and all that is learned from it without knowing the chip."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from onnx import NodeProto

from faqonnx.base.errors import InputError
from faqonnx.conversion.floats import FloatTwin
from faqonnx.conversion.options import ConversionOptions, Method
from faqonnx.conversion.recipe import Recipe
from faqonnx.data.tokens import TokenInputs
from faqonnx.evaluation.options import TaskOptions
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.scope import Scope
from faqonnx.graph.weights.network import Network, find_network
from faqonnx.graph.weights.widen import Spread, widened

if TYPE_CHECKING:  # imported where they are used, so that `nearest` starts without scipy and onnxruntime
    from faqonnx.conversion.statistics.sources import Statistics
    from faqonnx.data.holdout import Holdout
    from faqonnx.evaluation.reference_outputs import ReferenceOutputs


def convertible_network(model: Model) -> Network:
    """Find the model's layers. Raise InputError if it has none, or if it is converted already."""
    if record := Provenance.read(model):
        raise InputError(
            f"{model.name} is already converted, for the chip {record.chip}, and the errors of a second"
            " conversion would add up. Convert the original model instead."
        )
    network = find_network(model)
    network.require_weights()
    return network


@dataclass(frozen=True, eq=False)
class Original:
    """One model, to be converted for any number of chips. Each property is worked out once, when it is first needed."""

    network: Network
    options: ConversionOptions = field(default_factory=ConversionOptions)
    judging: TaskOptions = field(default_factory=TaskOptions)  # how outputs are compared
    holdout: "Holdout | None" = None  # the calibration data
    floats: FloatTwin | None = None  # if they are given, the conversion aims at them
    source: Model | None = None  # the user's model, which the record names, if the network is not in it
    for_many_chips: bool = False  # if so, it pays to keep what calibration sees of it
    narrow: "Original | None" = None  # the original that this one was widened from
    spreads: dict[str, Spread] = field(default_factory=dict)  # of the layers that became int16 then
    _last_widened: list["Original"] = field(default_factory=list, init=False)

    def recipe(self, method: Method) -> Recipe:
        return Recipe(self.digest, method, self.options, self.judging, self.holdout)

    def widened(self, spreads: dict[str, Spread]) -> "Original":
        """Return the same original with some layers as int16. The last one is kept, since most chips of a lot need the same."""
        if not spreads:
            return self
        if not any(last.spreads == spreads for last in self._last_widened):
            network = find_network(widened(self.network.model, spreads))
            self._last_widened[:] = [replace(self, network=network, narrow=self, spreads=spreads)]
        return self._last_widened[0]

    def copy_network(self) -> Network:
        return find_network(Model.load(self.network.model))

    @property
    def teacher(self) -> Model:
        """The model whose outputs a conversion tries to keep."""
        return self.floats.model if self.floats else self.network.model

    @property
    def source_bytes(self) -> int:
        """The size of the weights before any widening."""
        return sum(weight.bytes for weight in (self.narrow or self).network.weights)

    @cached_property
    def digest(self) -> str:
        return self.narrow.digest if self.narrow else (self.source or self.network.model).file_digest()

    @cached_property
    def is_transformer(self) -> bool:
        """Whether most of the weights are in matrix products that see many positions of each sample."""
        scope, layers = self.network.scope, [each for each in self.network.layers if each.weight.kind != "embedding"]
        in_products = sum(layer.weight.size for layer in layers if layer.weight.kind == "matmul")
        if 2 * in_products <= sum(layer.weight.size for layer in layers):
            return False
        return TokenInputs.find(scope) is not None or any(_is_attention(scope, node) for node in scope.nodes)

    @cached_property
    def reference(self) -> "ReferenceOutputs | None":
        """The outputs on the held-back samples, or else on probes. None if the model does not run on those."""
        from faqonnx.conversion.probed import outputs_on_probes
        from faqonnx.evaluation.reference_outputs import ReferenceOutputs

        if not self.holdout:
            return outputs_on_probes(self.network)
        return self.narrow.reference if self.narrow else ReferenceOutputs.of(self.teacher, self.holdout.held)

    @cached_property
    def made_up_statistics(self) -> "Statistics":
        from faqonnx.conversion.statistics.sources import from_made_up_samples

        return from_made_up_samples(self.network, is_transformer=self.is_transformer)

    @cached_property
    def data_statistics(self) -> "Statistics":
        from faqonnx.conversion.statistics.sources import from_data

        assert self.holdout
        return from_data(self.network, self.holdout, is_transformer=self.is_transformer, keep_seen=self.for_many_chips)


def _is_attention(scope: Scope, node: NodeProto) -> bool:
    """Whether the node is a fused attention, or multiplies two activations."""
    is_product = node.op_type in ("MatMul", "QLinearMatMul", "Einsum") and not any(
        map(scope.is_constant, node.input[:4:3] if node.op_type == "QLinearMatMul" else node.input)
    )
    return is_product or node.op_type.endswith("Attention")
