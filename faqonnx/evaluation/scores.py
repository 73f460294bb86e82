"""One model's measurements on some data, gathered batch by batch."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.tasks.task import Measurements, Outputs, Task

# A task that judges only part of the outputs measures this for each sample, in place of a check of them all.
NOT_FINITE = "not finite"


class Scores:
    """What a task measured for each sample. Ask for the figures once all batches have been added."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.samples = self.nan_samples = self.wrong = self._labelled = 0
        self.distinct: int | None = None  # how many of the samples differ, if that was counted
        self.branch = ""  # of a merged decoder, such as "with a cache"
        self._parts: dict[str, list[Array]] = defaultdict(list)

    def add(self, batch: Batch, outputs: Outputs, reference: Any | None = None) -> None:
        """`reference` is what the task read from the reference model's outputs for this batch."""
        batch = batch if self.task.takes_labels else replace(batch, labels=None)
        measured = self.task.measure(batch, self.task.read(batch, outputs), reference)
        if (broken := measured.get(NOT_FINITE)) is None:
            broken = np.zeros(batch.samples, bool)
            for output in outputs.values():
                broken |= ~np.isfinite(output).all(tuple(range(1, output.ndim)))
        for name, column in measured.items():
            self._parts[name].append(column)
        self.samples += batch.samples
        self.nan_samples += int(broken.sum())
        self.wrong += self.task.wrong_answers(measured)
        self._labelled += 0 if batch.labels is None else batch.samples

    @cached_property
    def measurements(self) -> Measurements:
        if self._labelled not in (0, self.samples):
            raise InputError(f"{self.task.data_name} has labels for only some samples. Label all of them, or none.")
        return {name: np.concatenate(parts) for name, parts in self._parts.items()}

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """A sample that is repeated is no new evidence, so the bounds go by the distinct ones."""
        figures = self.task.figures(self.measurements)
        if self.distinct is not None and self.distinct < self.samples:
            figures = [replace(figure, estimate=figure.estimate.with_at_most(self.distinct)) for figure in figures]
        return {figure.name: figure for figure in figures}

    @property
    def headline(self) -> Figure:
        """The figure that says most about the model."""
        figures = self.figures
        return next(figures[name] for name in (*self.task.headlines, *figures) if name in figures)

    @property
    def notes(self) -> list[str]:
        notes = list(self.task.notes)
        if self.distinct not in (None, self.samples):
            notes.append(f"Only {self.distinct:,} of the {self.samples:,} samples differ, and the bounds count those.")
        if self.branch:
            notes.append(f"Both branches of the decoder ran. The figures are of the worse one, that {self.branch}.")
        return notes

    @property
    def values(self) -> dict[str, float]:
        return {name: figure.value for name, figure in self.figures.items()}

    def __getstate__(self) -> dict[str, Any]:
        """The figures hold functions, so a worker makes them again."""
        return {name: value for name, value in vars(self).items() if name not in ("figures", "measurements")}
