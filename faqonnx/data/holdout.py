"""The one way to set samples aside: those with the lowest hashes are left out of the fitting.

A hash does not depend on the sample's place, on its label or on the other samples. So those set aside come from all over
the data, and commands that draw different parts of one file agree on every sample that they share.
"""

import base64
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from faqonnx.base.errors import InputError
from faqonnx.data.batches import Batch, drained, rebatched, samples_at, shuffled, spread, thinned
from faqonnx.data.dataset import Dataset
from faqonnx.data.digest import data_digest
from faqonnx.data.fingerprints import fingerprints, require_unfitted
from faqonnx.data.passages import passages
from faqonnx.data.signature import Signature
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import fitted_samples

_MAX_SAMPLES = 1024  # of a calibration
_MAX_VALUES = 40_000_000  # in all of its samples together: 265 pictures of 224 x 224
_MAX_TOKENS = 12288  # of text; every layer's input is held for each token
_MAX_LOGITS = 1 << 25  # of a decoder, in all samples that are compared
_LARGEST_BATCH = 64
_HOLD_ONE_IN = 8
_VALIDATE_ONE_IN, _MOST_VALIDATION_SAMPLES = 16, 512  # fewer, where a test set is taken as well


@dataclass(frozen=True)
class Holdout:
    """Samples to fit on, and others that are held back from the fitting."""

    dataset: Dataset
    signature: Signature
    fitting: list[Batch]
    held: list[Batch]  # to choose between results by, such as methods or epochs
    fingerprints: list[str]  # of both, since both have a say in the result
    test: Dataset | None = None  # has no say in the result, and so can judge it

    @classmethod
    def for_calibration(cls, dataset: Dataset, model: Model) -> "Holdout":
        """Draw as many samples as calibration takes, without their labels, and hold one in eight back."""
        signature, dataset, most_values = Signature.of(model), dataset.without_labels(), _MAX_VALUES
        if (tokens := signature.tokens) and (tokens.scores_tokens or dataset.source.is_text):
            first = next(dataset.batches(signature, 1))
            most_values = min(most_values, _MAX_TOKENS * first.values // first.rows(first.inputs[tokens.ids]).size)
        return cls.for_training(dataset, model, _MAX_SAMPLES, most_values)

    @classmethod
    def for_training(cls, dataset: Dataset, model: Model, most: int, most_values: int) -> "Holdout":
        """Draw up to `most` samples, with up to `most_values` input values together, and hold one in eight back."""
        pool = _Pool(dataset, Signature.of(model), most, most_values)
        order = pool.lowest_hash_first
        if len(order) <= pool.batch_size:
            raise InputError(
                f"{dataset.name} fills only one run of the model, and some samples must be held back to check the"
                " result. Give more, ideally a few hundred samples, or for text some thousand words or a shorter --context."
            )
        count = max(min(len(order) // _HOLD_ONE_IN, most_compared(pool.signature, pool.samples[0]) or len(order)), 1)
        held = pool.take(order[:count], shuffle=True)
        return cls(dataset, pool.signature, pool.take(order[count:]), held, pool.fingerprints)

    @classmethod
    def with_test(
        cls,
        dataset: Dataset,
        model: Model,
        most: int,
        most_values: int,
        test: Dataset | None,
        *,
        validate: bool = False,
    ) -> "Holdout":
        """Unless `test` data is given, set a tenth aside to test on, less the samples that the model was fitted on.

        Commands that follow each other on one file set the same tenth aside. No more are held back unless to `validate`.
        The samples to fit on are shuffled, so that any of their batches stands for the rest.
        """
        pool, fitted = _Pool(dataset, Signature.of(model), most, most_values), fitted_samples(model)
        signature, prints = pool.signature, pool.fingerprints
        tenth = 0 if test else sum(_hash(each)[0] == 0 for each in prints)
        aside, order = pool.lowest_hash_first[:tenth], pool.lowest_hash_first[tenth:]
        if len(order) <= pool.batch_size:
            raise InputError(f"{dataset.name} has too few samples. Give more, ideally a few hundred.")
        count = min(math.ceil(len(order) / _VALIDATE_ONE_IN), _MOST_VALIDATION_SAMPLES) if validate else 0
        fitting, held = pool.take(order[count:], shuffle=True), pool.take(order[:count])
        holdout = cls(dataset, signature, fitting, held, [prints[place] for place in sorted(order)])
        if test:
            seen = {*fitted, *holdout.fingerprints, *holdout.passages}
            require_unfitted(test.batches(signature), seen, test.name, signature.tokens)
        elif unseen := [place for place in aside if prints[place] not in fitted]:
            test = dataset.holding(pool.take(unseen))
        return replace(holdout, test=test)

    @property
    def passages(self) -> list[str]:
        """If the samples are text, the marks by which that is recognised under another context."""
        return passages(self.fitting + self.held, self.signature.tokens)

    @property
    def digest(self) -> str:
        """The data digest of the samples to fit on, followed by those held back."""
        return data_digest(self.fitting + self.held)

    @property
    def distinct_samples(self) -> int:
        """About how many different samples are fitted on."""
        prints = self.fingerprints
        return max(sum(batch.samples for batch in self.fitting) * len(set(prints)) // len(prints), 1)

    @property
    def files(self) -> list[Path | None]:
        return [*self.dataset.files, *(self.test.files if self.test else [])]

    @property
    def notes(self) -> list[str]:
        """The notes of both datasets. Reading may add some, so ask for them after the test."""
        return list(dict.fromkeys([*self.dataset.notes, *(self.test.notes if self.test else [])]))

    def thinned_for_calibration(self) -> "Holdout":
        """Return as many of the samples as calibration takes, on the same sides of the split."""
        values = sum(array.size for batch in self.fitting for array in batch.inputs.values())
        step = max(math.ceil(len(self.fingerprints) / _MAX_SAMPLES), math.ceil(values / _MAX_VALUES))
        if step == 1:
            return self
        held = [self.held[place] for place in spread(len(self.held), math.ceil(len(self.held) / step))]
        fitting = thinned(self.fitting, self.signature, math.ceil(sum(batch.samples for batch in self.fitting) / step))
        prints = [fingerprint for batch in fitting + held for fingerprint in fingerprints(batch)]
        return replace(self, fitting=fitting, held=held, fingerprints=prints)


def most_compared(signature: Signature, batch: Batch) -> int | None:
    """How many samples like these may have their logits held. None unless the model scores a whole vocabulary."""
    if not (tokens := signature.tokens) or not tokens.scores_tokens or not tokens.vocabulary:
        return None
    return max(_MAX_LOGITS // (batch.inputs[tokens.ids].shape[1] * tokens.vocabulary), 1)


class _Pool:
    """Single samples from all over the data, known by their places among them."""

    def __init__(self, dataset: Dataset, signature: Signature, most: int, most_values: int) -> None:
        batches = deque(dataset.sample(signature, most, most_values, _LARGEST_BATCH))
        self.signature, self.batch_size = signature, signature.batch_size(max(batch.samples for batch in batches))
        self.fingerprints = [fingerprint for batch in batches for fingerprint in fingerprints(batch)]
        self.samples = dict(enumerate(samples_at(drained(batches), range(len(self.fingerprints)))))
        self.lowest_hash_first = sorted(self.samples, key=lambda place: _hash(self.fingerprints[place]))

    def take(self, places: Iterable[int], *, shuffle: bool = False) -> list[Batch]:
        """Join these samples into batches. That uses them up, so that none is in memory twice."""
        join = shuffled if shuffle else rebatched
        return list(join(map(self.samples.pop, sorted(places)), self.signature, self.batch_size))


def _hash(fingerprint: str) -> tuple[int, int]:
    """Return the tenth that a sample belongs to, from 0 to 9, and its rank within that tenth."""
    rank, tenth = divmod(int.from_bytes(base64.b64decode(fingerprint)), 10)
    return tenth, rank
