"""Regression: the outputs are the answer as they are, such as a measurement, a denoised picture or a waveform."""

import math
from dataclasses import replace

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch
from faqonnx.data.labels import are_whole_numbers
from faqonnx.evaluation import estimates
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.tasks.likeness import (
    RUINED_NOISE,
    excerpt,
    likeness_figures,
    measure_likeness,
    numeric_closeness,
    padded_alike,
    variation_kept,
    vector_outputs,
)
from faqonnx.evaluation.tasks.task import Closeness, Example, Measurements, Outputs, Task

_CRITICAL_ERROR = 0.1  # of the size of a sample's outputs, which is an SQNR of 20 dB


class Regression(Task):
    """A label is the value that the first output should have."""

    name = "regress"
    headlines = ("explained", "cosine", "rmse")

    def __init__(self, example: Example) -> None:
        super().__init__(example)
        self._vectors = vector_outputs(example.outputs)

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
        measured = {} if reference is None else measure_likeness(*padded_alike(ours, reference))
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
        if likeness := likeness_figures(measurements, self.judged_outputs, self._vectors):
            cosine, sqnr = likeness
            figures += [cosine, sqnr] if self._vectors else [sqnr]
        if kept := variation_kept(measurements):
            meaning = (
                "The share of the variation of the original's outputs between samples that the model keeps."
                " A constant keeps 0%."
            )
            figures.append(Figure("explained", "Variation kept", "share of variation kept", meaning, kept, constant=0))
        return figures

    def closeness(self, measurements: Measurements) -> Closeness:
        closeness, kept = numeric_closeness(measurements), variation_kept(measurements)
        return replace(closeness, far=closeness.score < 6 or kept.value < 0.75, telling=True) if kept else closeness

    def changed(self, outputs: Outputs, fault_free: Outputs) -> Array:
        measured = measure_likeness(*padded_alike(list(outputs.values()), list(fault_free.values())))
        energies = [column for name, column in measured.items() if name.startswith("likeness ")]
        too_far = [~(column[:, 2] <= _CRITICAL_ERROR**2 * column[:, 1]) for column in energies]
        return np.asarray(np.any(np.broadcast_arrays(*too_far), 0))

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


def _rmse(errors: Array, labels: Array) -> tuple[estimates.Estimate, float]:
    """The RMSE, and that of the best constant. `labels` are excerpts. An unseen failure gives another sample's answer."""
    squares, values = errors.T
    variance = float(labels.var(0, np.float64).sum() / min(values.mean(), labels.shape[1]))
    mean_square = estimates.ratio(squares, values, ends=(0, math.inf), ruined=(0, RUINED_NOISE * variance))
    return mean_square.mapped(math.sqrt), math.sqrt(variance)
