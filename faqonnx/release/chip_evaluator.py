"""What a worker needs to convert and judge one model for chip after chip."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from faqonnx.base.errors import listing
from faqonnx.chip.chip import Chip
from faqonnx.chip.unknown import UnknownFaults
from faqonnx.conversion.options import ConversionOptions, Method
from faqonnx.conversion.original import Original, convertible_network
from faqonnx.conversion.pipeline import convert_for
from faqonnx.data.dataset import Dataset, DataSource
from faqonnx.data.fingerprints import require_unfitted
from faqonnx.data.holdout import Holdout
from faqonnx.data.options import DataOptions
from faqonnx.data.signature import Signature
from faqonnx.evaluation.evaluator import Evaluator
from faqonnx.evaluation.on_chip import score_draws
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.scores import Scores
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.weights.network import find_network
from faqonnx.runtime.session import Session

Treatment = Literal["none"] | Method


class ChipEvaluator:
    """A model, its data and its options. It travels to each worker once, with the original's outputs.

    `keywords` are those of a public function, among which it finds its groups of options.
    """

    def __init__(
        self,
        model: ModelSource,
        data: DataSource | None,
        calibration_data: DataSource | None,
        keywords: dict[str, Any],
        *,
        remote: bool,
    ) -> None:
        reading, judging = DataOptions.among(keywords), TaskOptions.among(keywords)
        self.options, self.unknown = ConversionOptions.among(keywords), UnknownFaults.among(keywords)
        self.judging = replace(judging, metric=None)  # the evaluator carries the metric, in a form that can travel
        self.holdout: Holdout | None = None
        self.evaluator: Evaluator | None = None  # None if there is no data to judge by
        self.fault_free: Scores | None = None  # the original's scores, against the labels and against itself
        self.model, datasets = Model.load(model), []
        signature = Signature.of(convertible_network(self.model).model)
        if calibration_data is not None:
            datasets.append(calibration := Dataset.open(calibration_data, reading.without_labels(), beside=data))
            # A worker needs the samples that were drawn, and not the files that they came from.
            self.holdout = replace(Holdout.for_calibration(calibration, self.model), dataset=calibration.holding([]))
            _ = self.original.reference  # refuses a model that does not run on them
        if data is not None:
            datasets.insert(0, Dataset.open(data, reading, beside=calibration_data))
            samples = datasets[0].portable(signature, remote)
            if self.holdout:
                fitted = {*self.holdout.fingerprints, *self.holdout.passages}
                require_unfitted(samples.batches(signature), fitted, samples.name, signature.tokens)
            self.evaluator = Evaluator(self.model, samples, Session.exact(self.model), judging)
            self.fault_free = self.evaluator.score_reference()
        self.data_name = "" if data is None else datasets[0].name
        self.data_files = [path for each in datasets for path in each.files]
        self.notes = [note for each in (*datasets, self.fault_free) if each for note in each.notes]

    @cached_property
    def original(self) -> Original:
        return Original(convertible_network(self.model), self.options, self.judging, self.holdout, for_many_chips=True)

    def treat(self, chip: Chip, treatment: Treatment) -> Model:
        return self.model if treatment == "none" else convert_for(self.original, chip, treatment).model

    def score(self, model: Model, chip: Chip, most_wrong: int | None = None) -> list[Scores]:
        """Return the model's scores with the weights that the chip reads, for each draw of unknown faults, the worst first."""
        assert self.evaluator
        return score_draws(self.evaluator, find_network(model), chip, self.unknown, most_wrong=most_wrong)

    def unsimulated_contents(self, chip: Chip) -> str:
        """If the faulty memory holds more than the weights whose faults `score` simulates, return a clause that says so."""
        mapping = chip.mapping
        if mapping.is_whole_image:
            return f"the mapping {mapping.name} puts a whole image into the faulty memory, with its scales and biases"
        if floats := list(mapping.float_spans(self.original.network.weights, chip.protect)):
            return f"the compiler stores {listing(floats)} as floats in the faulty memory"
        return ""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "original"}
