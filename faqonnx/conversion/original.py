"""The model before conversion, and all that is learned from it without knowing the chip."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from onnx import NodeProto

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.chip.cells.protocol import Cells
from faqonnx.chip.chip import Chip
from faqonnx.conversion.options import ConversionOptions, Method
from faqonnx.data.tokens import TokenInputs
from faqonnx.evaluation.options import TaskOptions
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.scope import Scope
from faqonnx.graph.weights.affine import Affine
from faqonnx.graph.weights.blocks import Blocks, has_free_scales
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import find_network
from faqonnx.graph.weights.widen import Spread, widened

if TYPE_CHECKING:  # imported where they are used, so that `nearest` starts without scipy and onnxruntime
    from faqonnx.conversion.fidelity import Baseline
    from faqonnx.conversion.holdout import Holdout
    from faqonnx.conversion.statistics.positions import SeenBefore
    from faqonnx.conversion.statistics.prior import Prior

_AMPLE_SAMPLES = 50
_PRIOR_SAMPLES = 24  # on which the channels' sizes are measured
_SEEN_BYTES = 1 << 29


class Floats(Protocol):
    """The float weights that a model was quantized from."""

    @property
    def model(self) -> Model:
        """A model that computes with them, whose activations have the quantized model's names."""

    def weights(self, layer: Layer) -> Array | None:
        """Return one layer's as [filters, inputs], if it has any."""


class Original:
    """One model, to be converted for any number of chips. Each property is worked out once, when it is first needed."""

    def __init__(
        self, model: Model, options: ConversionOptions, judging: TaskOptions, holdout: "Holdout | None" = None
    ) -> None:
        if record := Provenance.read(model):
            raise InputError(
                f"{model.name} is already converted, for the chip {record.chip}, and the errors of a second"
                " conversion would add up. Convert the original model instead."
            )
        self.network, self.options, self.holdout = find_network(model), options, holdout
        self.judging = replace(judging, metric=None)  # the user's figures do not say which way is better
        self.network.require_weights()
        self.source_bytes = sum(weight.bytes for weight in self.network.weights)
        self.floats: Floats | None = None  # if they are given, the conversion aims at them
        self.widened_layers: set[str] = set()  # whose scales may shrink further, to spread their codes out
        self.for_many_chips = False  # if so, it pays to keep what calibration sees of it
        self._widened: tuple[dict[str, Spread], Original] | None = None

    @property
    def teacher(self) -> Model:
        """The model whose outputs a conversion tries to keep."""
        return self.floats.model if self.floats else self.network.model

    @cached_property
    def is_transformer(self) -> bool:
        """Whether most of the weights are in matrix products that see many positions of each sample."""
        scope, layers = self.network.scope, [each for each in self.network.layers if each.weight.kind != "embedding"]
        in_products = sum(layer.weight.size for layer in layers if layer.weight.kind == "matmul")
        if 2 * in_products <= sum(layer.weight.size for layer in layers):
            return False
        return TokenInputs.find(scope) is not None or any(_is_attention(scope, node) for node in scope.nodes)

    def widened(self, plan: dict[str, Spread]) -> "Original":
        """Return the same original with some layers as int16. The last one is kept, since most chips of a lot need the same."""
        if not plan:
            return self
        if self._widened is None or self._widened[0] != plan:
            wide = Original(widened(self.network.model, plan), self.options, self.judging, self.holdout)
            wide.floats, wide.digest, wide.widened_layers = self.floats, self.digest, set(plan)
            wide.source_bytes, wide.for_many_chips = self.source_bytes, self.for_many_chips
            self._widened = plan, wide
        return self._widened[1]

    def noise(self, layer: Layer, cells: Cells) -> float | None:
        """If the layer's codes are to be spread out, return the squared error that unknown faults add to each."""
        rate = self.options.unknown_rate
        return cells.noise(rate) if rate or layer.name in self.widened_layers else None

    def require_free_scales(self, chip: Chip) -> None:
        """Raise InputError if there are unknown faults to allow for, but no scale that could do so."""
        if not self.options.unknown_rate:
            return
        placed, kept = chip.place(self.network.weights), self.options.kept

        def is_free(layer: Layer) -> bool:
            if Blocks.of(layer):
                return has_free_scales(layer)
            return layer.weight.kind != "embedding" and Affine.of(layer, keep_bias="bias" in kept).scale is not None

        if "scales" in kept or not any(is_free(layer) for layer in self.network.layers if layer.name in placed):
            raise InputError(
                "--unknown-rate would have no effect: it acts on the scales of single filters or blocks, and no layer in"
                " the faulty memory has such scales that may change. Quantize per channel and give no --keep, or leave it out."
            )

    def is_fitted(self, method: Method) -> bool:
        """Whether the method fits the layers in turn, on `samples`."""
        return method == "calibrated" or (method == "balanced" and self.is_transformer and self._probed.runs)

    def samples(self, method: Method) -> list[dict[str, Array]]:
        """The batches to fit on: the user's for `calibrated`, and otherwise made-up ones."""
        if method != "calibrated":
            return self._made_up
        assert self.holdout
        return [batch.inputs for batch in self.holdout.fitting]

    @cached_property
    def seen(self) -> "SeenBefore":
        """What calibration has seen of this model's layers, if it is converted `for_many_chips`."""
        from faqonnx.conversion.statistics.positions import SeenBefore

        return SeenBefore(room=_SEEN_BYTES if self.for_many_chips else 0)

    @cached_property
    def sample_count(self) -> int:
        """About how many different samples are fitted on."""
        if not self.holdout:
            return 0
        prints = self.holdout.fingerprints
        return max(sum(batch.samples for batch in self.holdout.fitting) * len(set(prints)) // len(prints), 1)

    @property
    def has_ample_data(self) -> bool:
        """Whether there is so much data that a conversion without it cannot be expected to do better."""
        from faqonnx.conversion.statistics.made_up import POSITIONS

        if not self.is_transformer:
            return self.sample_count >= _AMPLE_SAMPLES
        tokens = self.holdout.signature.tokens if self.holdout else None
        return bool(tokens and 2 * sum(each[tokens.ids].size for each in self.samples("calibrated")) >= POSITIONS)

    @cached_property
    def digest(self) -> str:
        return self.network.model.file_digest()

    def prior(self, method: Method) -> "Prior":
        """What each layer's input looks like: on the user's samples for `calibrated`, and otherwise on probes."""
        return self._observed if method == "calibrated" else self._probed

    @cached_property
    def baseline(self) -> "Baseline | None":
        """The outputs on the held-back samples, or else on probes. None if the model does not run on those."""
        from faqonnx.conversion.fidelity import Baseline

        return self.holdout.baseline if self.holdout else Baseline.made_up(self.network)

    @cached_property
    def _made_up(self) -> list[dict[str, Array]]:
        from faqonnx.conversion.statistics.made_up import made_up

        return made_up(self.network, for_fitting=self.is_transformer)

    @cached_property
    def _probed(self) -> "Prior":
        from faqonnx.conversion.statistics.prior import Prior

        with suppress(InputError):  # the model does not run here, or not on made-up inputs
            if batches := self._made_up:
                return Prior.measure(self.network, batches[:1] if self.is_transformer else batches, synthetic=True)
        return Prior(self.network, {}, runs=False)

    @cached_property
    def _observed(self) -> "Prior":
        from faqonnx.conversion.statistics.prior import Prior

        assert self.holdout
        fitting = self.holdout.fitting
        count = 2 if self.is_transformer else min(-(-_PRIOR_SAMPLES // fitting[0].samples), 8)
        some = fitting[:: max(len(fitting) // count, 1)][:count]
        return Prior.measure(self.network, [batch.inputs for batch in some], synthetic=False)


def _is_attention(scope: Scope, node: NodeProto) -> bool:
    """Whether the node is a fused attention, or multiplies two activations."""
    is_product = node.op_type in ("MatMul", "QLinearMatMul", "Einsum") and not any(
        map(scope.is_constant, node.input[:4:3] if node.op_type == "QLinearMatMul" else node.input)
    )
    return is_product or node.op_type.endswith("Attention")
