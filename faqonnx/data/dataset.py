"""Data in any of its forms, streamed as batches that fit a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch as Batch
from faqonnx.data.batches import rebatched, samples_at, spread
from faqonnx.data.labels import one_per_sample
from faqonnx.data.options import DataOptions
from faqonnx.data.signature import Signature
from faqonnx.data.source import Chunk, Request, Source
from faqonnx.data.sources import open_source, options_beside

MAX_HELD_BYTES = 1 << 30
# A script may never end. Counting stops here, which is past ImageNet's 50,000 test pictures of 224 x 224.
MAX_COUNTED_SAMPLES, MAX_COUNTED_VALUES = 1_000_000, 1 << 33
_LEAST_SAMPLED = 16  # samples, however large they are; and batches, if there are that many samples


@dataclass(frozen=True)
class DataSize:
    """How much data there is."""

    samples: int
    values_each: int  # in a sample's inputs, on average
    largest_batch: int  # a script's model may run no larger batches than the script yields


@dataclass(frozen=True)
class Dataset:
    """Samples in any form that `load` takes. They are read only when asked for, as batches that fit a model."""

    source: Source
    origin: tuple[PathLike, DataOptions] | None = None  # the arguments that loaded it, if they name files
    labelled: bool = True  # if not, any labels in the data are neither read nor checked

    @classmethod
    @public(DataOptions)
    def load(
        cls, data: "DataSource", preprocess: PathLike | None = None, classes: PathLike | None = None, **options: Any
    ) -> "Dataset":
        """Open data in any form of docs/data.md, or an array, a dict of arrays, or a function that yields batches."""
        return cls.open(data, DataOptions.among(options | {"preprocess": preprocess, "classes": classes}))

    @classmethod
    def open(cls, data: "DataSource", options: DataOptions, *, beside: "DataSource | None" = None) -> "Dataset":
        """`beside` is the command's other set of data, if it has one. An option need have an effect on only one."""
        options = options_beside(beside, data, options)
        if not isinstance(data, Dataset):
            return cls(open_source(data, options), (data, options) if isinstance(data, str | Path) else None)
        if options != DataOptions():
            raise InputError("This Dataset is loaded already. Give preprocess and the like to Dataset.load instead.")
        return data

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def files(self) -> list[Path | None]:
        return list(self.source.files)

    @property
    def notes(self) -> list[str]:
        """Sentences on what was skipped or assumed. Reading may add some, so ask for them afterwards."""
        return list(self.source.notes)

    def without_labels(self) -> "Dataset":
        """Return the same samples, for work that needs no labels. Whatever labels the data has are ignored."""
        source = replace(self.source, class_folders=None, listed_classes=None)
        return replace(self, source=source, labelled=False)

    def tokenized_for(self, signature: Signature) -> "Dataset":
        """Return the same data, with any text read by this model's tokenizer, for copies of it that lie elsewhere."""
        read = self.source.chunks
        if not self.source.is_text or isinstance(read, list):
            return self
        source = replace(self.source, chunks=lambda request: read(replace(request, signature=signature)))
        return replace(self, source=source)

    def batches(self, signature: Signature, size: int | None = None) -> Iterator[Batch]:
        """Yield all of the data, in its order."""
        return self._read(Request(signature, signature.batch_size(size), labelled=self.labelled))

    def measure(self, signature: Signature) -> DataSize:
        """Count the samples. Data that does not know its own length is read through for that, and not kept."""
        if self.source.length and (length := self.source.length(signature)) is not None:
            first = next(self.batches(signature, 1))
            return DataSize(samples=length, values_each=first.values // first.samples, largest_batch=length)
        samples = values = largest = 0
        for batch in self.batches(signature):
            if self.source.may_be_endless and (samples >= MAX_COUNTED_SAMPLES or values >= MAX_COUNTED_VALUES):
                self.source.notes.add(
                    f"{self.name} had not ended after {samples:,} samples, and only those were drawn from."
                )
                break
            samples, values, largest = samples + batch.samples, values + batch.values, max(largest, batch.samples)
        return DataSize(samples=samples, values_each=values // samples, largest_batch=largest)

    def spread_batches(
        self, signature: Signature, data_size: DataSize, count: int, size: int | None
    ) -> Iterator[Batch]:
        """Stream `count` samples from all over the data. They are the same ones whatever its form or the batch size."""
        places, size = spread(data_size.samples, count), signature.batch_size(size)
        if self.source.length and self.source.length(signature) is not None:
            return self._read(Request(signature, size, places, self.labelled))
        return rebatched(samples_at(self.batches(signature), places), signature, min(size, data_size.largest_batch))

    def sample(self, signature: Signature, most: int, most_values: int, size: int) -> list[Batch]:
        """Hold samples from all over the data, up to a number and a total size, in batches of at most `size`."""
        data_size = self.measure(signature)
        count = min(data_size.samples, most, max(most_values // max(data_size.values_each, 1), _LEAST_SAMPLED))
        size = min(signature.batch_size(), size, max(count // _LEAST_SAMPLED, 1))
        return list(self.spread_batches(signature, data_size, count, size))

    def portable(self, signature: Signature, remote: bool) -> "Dataset":
        """Return the data in a form to send to workers: in memory if it fits, and otherwise to be read by each."""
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
        """Return a dataset of some of this one's batches, which keeps its name, its classes and its notes."""
        samples = sum(batch.samples for batch in batches)
        source = replace(self.source, chunks=batches, files=(), samples=samples, length=None, may_be_endless=False)
        return Dataset(source, labelled=self.labelled)

    def __reduce__(self) -> tuple[Any, ...]:
        return (_reload, (self.origin, self.labelled)) if self.origin else (Dataset, (self.source, None, self.labelled))

    def _read(self, request: Request) -> Iterator[Batch]:
        if isinstance(self.source.chunks, list):
            for batch in self.source.chunks:
                yield batch if self.labelled else replace(batch, labels=None)
            return
        empty = True
        for chunk in self.source.chunks(request):
            for batch in self._split(chunk, request.signature, request.size):
                empty = False
                yield self._completed(batch, request.signature)
        if empty:
            again = " A function must yield them anew each time it is called." if self.source.may_be_endless else ""
            raise InputError(f"{self.name} has no samples. Give data with at least one.{again}")

    def _completed(self, batch: Batch, signature: Signature) -> Batch:
        """Fill in the inputs that follow from the token ids, or from the pictures' size."""
        if (tokens := signature.tokens) is None:
            return replace(batch, inputs=signature.with_sizes(batch.inputs))
        tokens.require_known(batch.inputs[tokens.ids], self.name)
        if len(batch.inputs) == len(signature.inputs):
            return batch
        return replace(batch, inputs=tokens.completed(batch.inputs), whole=batch.whole or not tokens.has_rows)

    def _split(self, chunk: Chunk, signature: Signature, size: int) -> Iterator[Batch]:
        named = signature.name_arrays(chunk.arrays, self.name)
        given = [input for input in signature.inputs if input.name in named]
        arrays = {input.name: input.cast(np.asarray(named[input.name]), self.name) for input in given}
        # With one axis more than the model takes, each entry is all that one run needs.
        nested = all(input.shape is not None and arrays[input.name].ndim == len(input.shape) + 1 for input in given)
        lengths = {len(array) if array.ndim else -1 for array in arrays.values()}
        whole = chunk.whole or len(lengths) != 1 or -1 in lengths
        for input in given:
            input.check_shape(arrays[input.name].shape[nested:], self.name, first=0 if nested or whole else 1)
        count = 1 if whole else lengths.pop()
        labels = None if chunk.labels is None else one_per_sample(chunk.labels, count, self.name)
        if whole:
            yield Batch(arrays, labels, 1, whole=True)
            return
        for start in range(0, count, 1 if nested else size):
            samples = 1 if nested else min(size, count - start)
            padding = size - samples if signature.fixed_batch and not nested else 0
            rows: Any = np.arange(size) % samples + start if padding else slice(start, start + samples)
            inputs = {name: array[(start, ...) if nested else rows] for name, array in arrays.items()}
            own_labels = None if labels is None else labels[start : start + samples]
            yield Batch(inputs, own_labels, samples, padding, whole=nested)


DataSource = Dataset | PathLike | Array | Mapping[str, Array] | Callable[[], Iterable[Any]]


def prefetched(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Read each batch while the one before it is in use."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield batch


def _reload(origin: tuple[PathLike, DataOptions], labelled: bool) -> Dataset:
    dataset = Dataset.open(*origin)
    return dataset if labelled else dataset.without_labels()
