"""What a fault did to each sample."""

from dataclasses import dataclass

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.campaign.engine.engine import Effect, Engine
from faqonnx.data.dataset import Batch
from faqonnx.data.labels import class_numbers
from faqonnx.evaluation.tasks.task import Outputs, Task

MASKED, SAFE, CRITICAL, NAN = range(4)  # NaN counts as critical too


@dataclass(frozen=True)
class Outcomes:
    """What one fault did to each of some samples."""

    codes: Array  # MASKED, SAFE, CRITICAL or NAN
    predictions: Array  # the class, or -1 for NaN or for a model that has no one class per sample
    correct_change: int  # against the labels, or without them against the fault-free predictions

    @classmethod
    def of(cls, effect: Effect, engine: Engine, task: Task) -> "Outcomes":
        """Classify a fault's effect on a batch."""
        batch, fault_free = effect.golden.batch, engine.named(effect.golden.batch, effect.golden.outputs)
        known = task.classes(fault_free)
        expected = np.broadcast_to(-1 if known is None else known, batch.samples)
        codes, classes = np.zeros(batch.samples, np.uint8), expected.astype(np.int32)
        if len(ran := np.flatnonzero(effect.suspects & (effect.rows < batch.samples))):
            rows, run = effect.rows[ran], Batch({}, None, len(effect.rows))
            outputs = _picked(engine.named(run, effect.outputs), ran, run.samples)
            changed = task.changed(outputs, _picked(fault_free, rows, batch.samples))
            codes[rows] = np.where(
                changed is not None and changed, CRITICAL, np.where(effect.differs[ran], SAFE, MASKED)
            )
            if (found := task.classes(outputs)) is not None:
                classes[rows] = found
            for each in outputs.values():
                has_nan = np.isnan(each).any(tuple(range(1, each.ndim)))
                codes[rows[has_nan & (codes[rows] != MASKED)]] = NAN
            classes[codes == NAN] = -1
        if batch.labels is None or not task.takes_labels or known is None:  # then labels have no say in MRAD
            return cls(codes, classes, -int((codes >= CRITICAL).sum()))
        labels = class_numbers(batch.labels, "The data")
        return cls(codes, classes, int((classes == labels).sum() - (expected == labels).sum()))

    def counts(self) -> dict[str, int]:
        counts = np.bincount(self.codes, minlength=4).tolist()
        return {
            "masked": counts[MASKED],
            "sdc_safe": counts[SAFE],
            "sdc_critical": counts[CRITICAL] + counts[NAN],
            "nan": counts[NAN],
        }

    @classmethod
    def joined(cls, parts: list["Outcomes"]) -> "Outcomes":
        codes, classes = (np.concatenate([getattr(part, name) for part in parts]) for name in ("codes", "predictions"))
        return cls(codes, classes, sum(part.correct_change for part in parts))


def _picked(outputs: Outputs, rows: Array, count: int) -> Outputs:
    """Return these rows of each output that has one for each of `count` samples, and the other outputs whole."""
    return {name: each[rows] if len(each) == count else each for name, each in outputs.items()}
