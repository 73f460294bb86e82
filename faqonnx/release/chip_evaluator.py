"""What a worker needs to convert and judge one model for chip after chip."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from faqonnx.base.errors import listing
from faqonnx.chip.chip import Chip
from faqonnx.chip.unknown import UnknownFaults
from faqonnx.conversion.holdout import Holdout
from faqonnx.conversion.options import ConversionOptions, Method
from faqonnx.conversion.original import Original
from faqonnx.conversion.pipeline import convert_for
from faqonnx.data.dataset import Dataset
from faqonnx.data.fingerprints import require_unfitted
from faqonnx.data.signature import Signature
from faqonnx.evaluation.evaluator import Evaluator
from faqonnx.evaluation.on_chip import score_draws
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.scores import Scores
from faqonnx.graph.model import Model
from faqonnx.graph.weights.network import find_network
from faqonnx.runtime.session import Session

Treatment = Literal["none"] | Method


@dataclass
class ChipEvaluator:
    """A model, its data and its options. It travels to each worker once, with the original's outputs."""

    model: Model
    options: ConversionOptions
    judging: TaskOptions  # without the user's metric, which the evaluator carries
    holdout: Holdout | None = None
    evaluator: Evaluator | None = None  # None if there is no data to judge by
    fault_free: Scores | None = None  # the original's scores, against the labels and against itself

    @classmethod
    def prepare(
        cls,
        model: Model,
        data: Dataset | None,
        calibration: Dataset | None,
        options: ConversionOptions,
        judging: TaskOptions,
        *,
        remote: bool,
    ) -> "ChipEvaluator":
        prepared, signature = cls(model, options, replace(judging, metric=None)), Signature.of(model)
        original = prepared.original  # refuses a model that cannot be converted
        if calibration:  # a worker needs the samples that were drawn, and not the files that they came from
            prepared.holdout = original.holdout = replace(
                Holdout.draw(calibration, model), dataset=calibration.holding([])
            )
        if data:
            data = data.portable(signature, remote)
            if prepared.holdout:
                fitted = {*prepared.holdout.fingerprints, *prepared.holdout.passages}
                require_unfitted(data.batches(signature), fitted, data.name, signature.tokens)
            prepared.evaluator = Evaluator(model, data, Session.exact(model), judging)
            prepared.fault_free = prepared.evaluator.score_reference()
        return prepared

    @cached_property
    def original(self) -> Original:
        original = Original(self.model, self.options, self.judging, self.holdout)
        original.for_many_chips = True
        return original

    def treat(self, chip: Chip, treatment: Treatment) -> Model:
        return self.model if treatment == "none" else convert_for(self.original, chip, treatment).model

    def score(self, model: Model, chip: Chip, unknown: UnknownFaults, most_wrong: int | None = None) -> list[Scores]:
        """The model's scores with the weights that the chip reads, for each draw of unknown faults, the worst first."""
        assert self.evaluator
        return score_draws(self.evaluator, find_network(model), chip, unknown, most_wrong=most_wrong)

    def why_weights_do_not_tell(self, chip: Chip) -> str:
        """If the faulty memory holds more than the weights whose faults `score` simulates, a clause that says so."""
        mapping = chip.mapping
        if mapping.is_whole_image:
            return f"the mapping {mapping.name} puts a whole image into the faulty memory, with its scales and biases"
        if floats := list(mapping.float_spans(self.original.network.weights, chip.protect)):
            return f"the compiler stores {listing(floats)} as floats in the faulty memory"
        return ""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "original"}
