"""Samples to fit on, and samples held back to choose between results."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property

from faqonnx.conversion.result import Likeness
from faqonnx.errors import InputError
from faqonnx.graph.model import Model
from faqonnx.runtime.dataset import Batch, Dataset
from faqonnx.runtime.fingerprints import fingerprints
from faqonnx.runtime.metrics import Scores
from faqonnx.runtime.session import Session
from faqonnx.runtime.signature import Signature
from faqonnx.weight import Array

MAX_SAMPLES = 1024
MAX_VALUES = 40_000_000  # in all samples together: 265 pictures of 224 x 224
_HELD_BACK = 8  # one batch in so many


@dataclass(frozen=True)
class Holdout:
    dataset: Dataset
    fitting: list[Batch]
    held: list[Batch]
    expected: list[list[Array]]  # the original's outputs for `held`

    @classmethod
    def draw(
        cls, dataset: Dataset, original: Model, most: int = MAX_SAMPLES, most_values: int = MAX_VALUES
    ) -> "Holdout":
        batches = dataset.sample(Signature.of(original), most, most_values, 64)
        if len(batches) < 2:
            raise InputError(
                f"{dataset.name} fills only one run of the model, and some samples must be held back to check the"
                " result. Give more, ideally a few hundred."
            )
        held, session = batches[min(_HELD_BACK, len(batches)) - 1 :: _HELD_BACK], Session.exact(original)
        fitting = [batch for batch in batches if not any(batch is other for other in held)]
        return cls(dataset, fitting, held, [session.run(batch.inputs) for batch in held])

    @cached_property
    def fingerprints(self) -> list[str]:
        """Those held back count too, since they had a say in the result."""
        return [fingerprint for batch in self.fitting + self.held for fingerprint in fingerprints(batch)]

    @property
    def digest(self) -> str:
        labels = [batch.labels.tolist() for batch in self.fitting + self.held if batch.labels is not None]
        return hashlib.sha256(repr((self.fingerprints, labels)).encode()).hexdigest()

    def smaller(self) -> "Holdout":
        """As many of the samples as calibration takes, on the same sides of the split."""
        values = sum(array.size for batch in self.fitting for array in batch.inputs.values())
        step = max(math.ceil(len(self.fingerprints) / MAX_SAMPLES), math.ceil(values / MAX_VALUES))
        return Holdout(self.dataset, self.fitting[::step], self.held[::step], self.expected[::step])

    def likeness(self, model: Model) -> Likeness:
        session, scores = Session.exact(model), Scores(self.dataset)
        for batch, expected in zip(self.held, self.expected, strict=True):
            scores.add(replace(batch, labels=None), session.run(batch.inputs), expected)
        assert scores.cosine is not None and scores.sqnr_db is not None
        return Likeness(scores.samples, scores.agreement, scores.cosine, scores.sqnr_db)
