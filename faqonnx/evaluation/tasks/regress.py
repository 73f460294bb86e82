"""Regression: the outputs are the answer as they are, such as a measurement, a denoised picture or a waveform."""

import math
from dataclasses import replace

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch
from faqonnx.data.labels import are_whole_numbers
from faqonnx.evaluation import estimates
from faqonnx.evaluation.comparison import Comparison
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.tasks.numeric import (
    FAR_DB,
    RUINED_NOISE,
    NumericTask,
    best_constant,
    excerpt,
    output_sums,
    sqnr,
)
from faqonnx.evaluation.tasks.task import Example, Measurements, Outputs

_CRITICAL_ERROR = 0.1  # of the size of a sample's outputs, which is an SQNR of 20 dB
_FAR_KEPT = 0.75  # of the variation, at which the error is half as large as that


class Regression(NumericTask):
    """A label is the value that the first output should have."""

    name = "regress"
    headlines = ("explained", "cosine", "rmse")

    @classmethod
    def recognises(cls, example: Example) -> bool:
        """One real number for each sample, or real labels of the output's size. Whole numbers may be classes."""
        labels, first = example.batch.labels, example.first_output
        has_classes = labels is not None and labels.dtype.kind != "f"
        if first.dtype.kind != "f" or has_classes:
            return False
        return first[0].size == 1 or (
            labels is not None and labels.size == first.size and not are_whole_numbers(labels)
        )

    def measure(self, batch: Batch, ours: list[Array], reference: list[Array] | None) -> dict[str, Array]:
        measured = {} if reference is None else super().measure(batch, *_padded_alike(ours, reference))
        if batch.labels is not None:
            measured["error"] = self._errors(ours[0], batch.labels)
            measured["labels"] = np.concatenate([excerpt(np.reshape(label, (1, -1))) for label in batch.labels])
            if reference is not None:
                measured["reference error"] = self._errors(reference[0], batch.labels)
        return measured

    def figures(self, measurements: Measurements) -> list[Figure]:
        figures = []
        for key, name, label in (("error", "rmse", "RMSE"), ("reference error", "reference_rmse", "Reference RMSE")):
            if (errors := measurements.get(key)) is not None:
                rmse, constant = _rmse(errors, measurements["labels"])
                meaning, first = f"The root of the mean squared {key} against the labels.", self.judged_outputs[0]
                figures.append(
                    Figure(name, label, label, meaning, rmse, "{:.5g}", constant, "higher", outputs=(first,))
                )
        figures += [each for each in super().figures(measurements) if not each.blind_spot]
        if kept := self._variation_kept(measurements):
            meaning = (
                "The share of the variation of the original's outputs between samples that the model keeps."
                " A constant keeps 0%."
            )
            figures.append(Figure("explained", "Variation kept", "share of variation kept", meaning, kept, constant=0))
        return figures

    def compare(self, measurements: Measurements) -> Comparison:
        comparison = super().compare(measurements)
        if not (kept := self._variation_kept(measurements)):
            return comparison
        return replace(comparison, is_far=comparison.score < FAR_DB or kept.value < _FAR_KEPT, is_conclusive=True)

    def changed(self, outputs: Outputs, fault_free: Outputs) -> Array:
        sums = output_sums(*_padded_alike(list(outputs.values()), list(fault_free.values())))
        too_far = [~(each.noise <= _CRITICAL_ERROR**2 * each.signal) for each in sums]
        return np.asarray(np.any(np.broadcast_arrays(*too_far), 0))

    def _variation_kept(self, measurements: Measurements) -> estimates.Estimate | None:
        """One less the error's power over that of the original's variation between samples, for the worst output.

        No offset inflates it. An output that never varies is held against its power instead. None if no output varies.
        """
        outputs = self._sums(measurements)
        constants = [best_constant(each.excerpts)[1] for each in outputs]
        if not np.isfinite(constants).any():
            return None
        ratios = [
            sqnr(each.signal * (10 ** (-constant / 10) if math.isfinite(constant) else 1), each.noise)
            for each, constant in zip(outputs, constants, strict=True)
        ]
        return estimates.lowest(ratios).mapped(lambda decibels: 1 - 10 ** min(-decibels / 10, 30))

    def _errors(self, output: Array, labels: Array) -> Array:
        """For each sample, the sum of its squared errors and the number of its values."""
        errors = []
        for values, label in zip(output, labels, strict=False):
            target = np.asarray(label)
            if (
                len(output) != len(labels)
                or target.dtype.kind not in "fiub"
                or target.squeeze().shape != values.squeeze().shape
            ):
                raise InputError(
                    f"{self.data_name} has labels of {list(target.shape)} a sample, but the model's first output is"
                    f" {list(values.shape)}. Give the values that it should have, or leave the labels out."
                )
            errors.append((np.square(values.ravel() - target.ravel().astype(np.float64)).sum(), values.size))
        return np.array(errors)


def _padded_alike(outputs: list[Array], reference: list[Array]) -> tuple[list[Array], list[Array]]:
    """Fill up outputs whose length varies with zeros, so that whatever one side lacks counts as error."""
    if [(each.ndim, len(each)) for each in outputs] != [(each.ndim, len(each)) for each in reference]:
        return outputs, reference

    def padded(array: Array, other: Array) -> Array:
        missing = [(0, max(theirs - own, 0)) for own, theirs in zip(array.shape, other.shape, strict=True)]
        return array if array.shape == other.shape else np.pad(array, missing)

    return list(map(padded, outputs, reference)), list(map(padded, reference, outputs))


def _rmse(errors: Array, labels: Array) -> tuple[estimates.Estimate, float]:
    """The RMSE, and that of the best constant. `labels` are excerpts. An unseen failure gives another sample's answer."""
    squares, values = errors.T
    variance = float(labels.var(0, np.float64).sum() / min(values.mean(), labels.shape[1]))
    mean_square = estimates.ratio(squares, values, ends=(0, math.inf), ruined=(0, RUINED_NOISE * variance))
    return mean_square.mapped(math.sqrt), math.sqrt(variance)
