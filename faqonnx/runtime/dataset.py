"""Data in any of its forms, streamed as batches that fit a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from faqonnx.errors import InputError
from faqonnx.files import PathLike
from faqonnx.runtime.signature import Signature
from faqonnx.runtime.sources import Chunk, Source, open_source
from faqonnx.weight import Array

MAX_HELD_BYTES = 1 << 30


@dataclass(frozen=True)
class Batch:
    """One run's inputs. A model with a fixed batch size gets its last batch filled up with repeats."""

    inputs: dict[str, Array]
    labels: Array | None
    samples: int
    padding: int = 0

    def rows(self, array: Array) -> Array:
        """An input or output with one row per sample, or as a single row if its first axis is not the batch."""
        return array[: self.samples] if array.ndim and len(array) == self.samples + self.padding else array[None]


@dataclass(frozen=True)
class _Held:
    """Batches that fit their model already."""

    batches: list[Batch]

    def __call__(self, *_: Any) -> Iterator[Chunk]:
        return (Chunk(batch.inputs, batch.labels) for batch in self.batches)


@dataclass(frozen=True)
class Dataset:
    source: Source
    origin: tuple[Any, ...] | None = None  # the arguments that loaded it, if they name files

    @classmethod
    def load(cls, data: "DataSource", preprocess: PathLike | None = None, classes: PathLike | None = None) -> "Dataset":
        """docs/data.md lists the forms. From Python, also an array, a dict of arrays, or a function yielding batches."""
        if not isinstance(data, Dataset):
            return cls(
                open_source(data, preprocess, classes),
                (data, preprocess, classes) if isinstance(data, str | Path) else None,
            )
        if preprocess or classes:
            raise InputError("This Dataset is loaded already. Give preprocess and classes to Dataset.load instead.")
        return data

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def files(self) -> list[Path | None]:
        return list(self.source.files)

    def batches(self, signature: Signature, size: int | None = None, stride: int = 1) -> Iterator[Batch]:
        size, empty = signature.batch_size(size), True
        if isinstance(self.source.chunks, _Held):
            yield from self.source.chunks.batches
            return
        for chunk in self.source.chunks(signature, size, stride):
            for batch in self._split(chunk, signature, size):
                empty = False
                yield batch
        if empty:
            raise InputError(f"{self.name} has no samples. Give data with at least one.")

    def sample(self, signature: Signature, most: int, most_values: int, size: int) -> list[Batch]:
        """Samples from all over the data if its length is known, else the first, up to a number and a total size."""
        first = next(self.batches(signature, 1))
        most = min(most, max(most_values * first.samples // sum(array.size for array in first.inputs.values()), 16))
        count = min(self.source.samples or most, most)
        size = min(signature.batch_size(), size, max(count // 16, 1)) if self.source.samples else 1
        batches: list[Batch] = []
        for batch in self.batches(signature, size, max((self.source.samples or 0) // most, 1)):
            batches.append(batch)
            if (count := count - batch.samples) <= 0:
                break
        return batches

    def portable(self, signature: Signature, remote: bool) -> "Dataset":
        """For one model, to be sent to workers: held in memory if it fits, and otherwise read again by each."""
        batches, size = [], 0
        for batch in self.batches(signature):
            batches.append(batch)
            if (size := size + sum(array.nbytes for array in batch.inputs.values())) > MAX_HELD_BYTES:
                if self.origin and not remote:
                    return self
                raise InputError(
                    f"{self.name} is over {MAX_HELD_BYTES >> 20} MiB, too much to send to workers. Give fewer samples."
                )
        return self.holding(batches)

    def holding(self, batches: list[Batch]) -> "Dataset":
        """Some of its own batches, in memory."""
        samples = sum(batch.samples for batch in batches)
        return Dataset(replace(self.source, chunks=_Held(batches), files=(), samples=samples))

    def __reduce__(self) -> tuple[Any, ...]:
        return (Dataset.load, self.origin) if self.origin else (Dataset, (self.source,))

    def _split(self, chunk: Chunk, signature: Signature, size: int) -> Iterator[Batch]:
        named = signature.name_arrays(chunk.arrays, self.name)
        arrays = {input.name: input.cast(np.asarray(named[input.name]), self.name) for input in signature.inputs}
        # With one axis more than the model takes, each entry is all that one run needs.
        nested = all(
            input.shape is not None and arrays[input.name].ndim == len(input.shape) + 1 for input in signature.inputs
        )
        lengths = {len(array) if array.ndim else -1 for array in arrays.values()}
        whole = chunk.whole or len(lengths) != 1 or -1 in lengths
        for input in signature.inputs:
            input.check_shape(arrays[input.name].shape[nested:], self.name, first=0 if nested or whole else 1)
        count = 1 if whole else lengths.pop()
        labels = None if chunk.labels is None else _labels(np.asarray(chunk.labels), count, self.name)
        if whole:
            yield Batch(arrays, labels, 1)
            return
        for start in range(0, count, 1 if nested else size):
            samples = 1 if nested else min(size, count - start)
            padding = size - samples if signature.fixed_batch and not nested else 0
            rows: Any = np.arange(size) % samples + start if padding else slice(start, start + samples)
            inputs = {name: array[(start, ...) if nested else rows] for name, array in arrays.items()}
            yield Batch(inputs, None if labels is None else labels[start : start + samples], samples, padding)


DataSource = Dataset | PathLike | Array | Mapping[str, Array] | Callable[[], Iterable[Any]]


def prefetched(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Read each batch while the one before it is in use."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield batch


def _labels(labels: Array, count: int, source: str) -> Array:
    if labels.size != count or labels.dtype.kind not in "iubf" or not np.isfinite(labels).all() or (labels % 1).any():
        raise InputError(
            f"{source} has labels of {labels.dtype} {list(labels.shape)} for {count} samples."
            " Give one whole class number for each sample."
        )
    return labels.reshape(-1).astype(np.int64)
