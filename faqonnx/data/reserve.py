"""The data of `harden` and `bottleneck`: samples to fit on, and others that are kept to test the result."""

import math
from dataclasses import dataclass
from pathlib import Path

from faqonnx.base.errors import InputError
from faqonnx.data.dataset import Batch, Dataset
from faqonnx.data.fingerprints import require_unfitted
from faqonnx.data.passages import passages
from faqonnx.data.set_aside import SamplePool
from faqonnx.data.signature import Signature
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import fitted_samples

_VALIDATE_ONE_IN, _MOST_VALIDATION_SAMPLES = 16, 512


@dataclass(frozen=True)
class Reserve:
    """Data that is divided by its use. Commands that follow each other on one file test on the same samples."""

    fitting: list[Batch]  # shuffled, so that any of the batches stands for the rest
    validation: list[Batch]  # to choose the best epoch of a training by; empty unless it was asked for
    fingerprints: list[str]  # of both, since both have a say in the result
    passages: list[str]  # likewise, if the samples are text
    test: Dataset | None  # None if no sample is left that the model has not been fitted on
    sources: list[Dataset]

    @classmethod
    def draw(
        cls,
        model: Model,
        dataset: Dataset,
        test: Dataset | None,
        most: int,
        most_values: int,
        *,
        validate: bool = False,
    ) -> "Reserve":
        """Draw up to `most` samples. Unless `test` data is given, a tenth of them is set aside to test on."""
        signature, fitted = Signature.of(model), fitted_samples(model)
        pool = SamplePool.draw(dataset, signature, most=most, most_values=most_values)
        sources = [dataset, test] if test else [dataset]
        tenth = None if test else pool.set_aside_tenth()
        if not pool.fills_several_batches:
            raise InputError(f"{dataset.name} has too few samples. Give more, ideally a few hundred.")
        fingerprints, own_passages = list(pool.fingerprints), passages(pool.samples, signature.tokens)
        if test:
            require_unfitted(
                test.batches(signature), {*fitted, *fingerprints, *own_passages}, test.name, signature.tokens
            )
        elif tenth:
            tenth.discard(fitted)
            test = dataset.holding(tenth.into_batches()) if tenth.count else None
        count = min(math.ceil(pool.count / _VALIDATE_ONE_IN), _MOST_VALIDATION_SAMPLES)
        validation = pool.set_aside(count).into_batches() if validate else []
        return cls(
            fitting=pool.into_batches(shuffle=True),
            validation=validation,
            fingerprints=fingerprints,
            passages=own_passages,
            test=test,
            sources=sources,
        )

    @property
    def files(self) -> list[Path | None]:
        return [file for source in self.sources for file in source.files]

    @property
    def notes(self) -> list[str]:
        """The notes of both datasets. Reading may add some, so ask for them after the test."""
        return list(dict.fromkeys(note for source in self.sources for note in source.notes))
