"""Setting samples aside to judge a model by."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from faqonnx.errors import InputError
from faqonnx.graph.model import Model
from faqonnx.graph.provenance import fitted_samples
from faqonnx.runtime.dataset import Batch, Dataset
from faqonnx.runtime.fingerprints import fingerprints, require_unfitted
from faqonnx.runtime.signature import Signature

_ONE_IN = 10


@dataclass(frozen=True)
class Reserve:
    """A sample's own content decides its side. So commands that follow each other on one file set the same ones aside."""

    fitting: list[Batch]
    fingerprints: list[str]  # of those
    judging: Dataset | None  # None if no sample is left that the model has not been fitted on
    files: list[Path | None]

    @classmethod
    def draw(cls, model: Model, dataset: Dataset, test: Dataset | None, most: int, most_values: int) -> "Reserve":
        """With `test` data to judge by, nothing is set aside."""
        signature, fitted = Signature.of(model), fitted_samples(model)
        fitting, judging, prints = list[Batch](), list[Batch](), list[str]()
        for batch in dataset.sample(signature, most, most_values, 64):
            own = fingerprints(batch)
            kept = [test is not None or int.from_bytes(base64.b64decode(each)) % _ONE_IN > 0 for each in own]
            fitting += _some(batch, kept, signature)
            judging += _some(
                batch, [not keep and each not in fitted for keep, each in zip(kept, own, strict=True)], signature
            )
            prints += compress(own, kept)
        if len(fitting) < 2:
            raise InputError(f"{dataset.name} has too few samples. Give more, ideally a few hundred.")
        if test:
            require_unfitted(test.batches(signature), fitted | set(prints), test.name)
        files = [*dataset.files, *(test.files if test else [])]
        return cls(fitting, prints, test or (dataset.holding(judging) if judging else None), files)


def _some(batch: Batch, wanted: Sequence[bool], signature: Signature) -> Iterator[Batch]:
    rows = np.flatnonzero(wanted)
    if len(rows) == batch.samples:
        yield batch
    elif len(rows):
        filled = np.resize(rows, signature.fixed_batch or len(rows))
        inputs = {name: array[filled] for name, array in batch.inputs.items()}
        yield Batch(inputs, None if batch.labels is None else batch.labels[rows], len(rows), len(filled) - len(rows))
