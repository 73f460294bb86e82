"""The forms in which data comes: arrays, pictures, text, ONNX test folders and scripts."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.numpy_helper import to_array

from faqonnx.base.arrays import StoredArray, open_npy, open_npz
from faqonnx.base.errors import InputError, blame
from faqonnx.base.options import require_unused
from faqonnx.base.scripts import ScriptFunction, users_code
from faqonnx.base.weight import Array
from faqonnx.data.labels import label_array
from faqonnx.data.options import DataOptions
from faqonnx.data.pictures.configs import load_preprocess
from faqonnx.data.pictures.preprocess import Preprocess
from faqonnx.data.pictures.source import open_pictures
from faqonnx.data.signature import Signature
from faqonnx.data.source import Chunk, Notes, Request, Source
from faqonnx.data.text import TEXT_SUFFIXES, cut, open_text, sample_length

_FORMS = "Give an .npz, an .npy, a .txt, a folder of pictures or of test_data_set_N folders, or script.py:function."
_TEXT_OPTIONS = {"tokenizer": "no text file", "context": "neither text nor a flat array of token ids"}
_READ_VALUES = 1 << 20  # at a time, when passing over a file for some of its rows
_READ_IDS = 1 << 16
_BAD_TENSOR = (OSError, DecodeError, ValueError, TypeError)


def open_source(data: Any, options: DataOptions) -> Source:
    steps = load_preprocess(options.preprocess) if options.preprocess else None
    source = replace(_open(data, steps, options), bgr=bool(steps and steps.bgr))
    for name in sorted(unused_options(data)) if options.tokenizer or options.context else ():
        require_unused(options, only=[name], because=f"{source.name} is {_TEXT_OPTIONS[name]}")
    return source


def options_beside(other: Any, data: Any, options: DataOptions) -> DataOptions:
    """Return the options for one of a command's two sets of data, less those that only the `other` has use for."""
    if other is None or not (options.tokenizer or options.context):
        return options
    return replace(options, **dict.fromkeys(unused_options(data) - unused_options(other)))


def unused_options(data: Any) -> set[str]:
    """Return the names of the options for text that can have no effect on this data."""
    if _suffix(data) in TEXT_SUFFIXES:
        return set()
    arrays = _arrays_in(data) or {}
    is_script = callable(data) or (isinstance(data, str | os.PathLike) and ScriptFunction.parse(os.fspath(data)))
    has_stream = any(_is_flat_ids(array) for key, array in arrays.items() if not _is_labels(key))
    return {"tokenizer"} if is_script or has_stream else set(_TEXT_OPTIONS)


def _is_flat_ids(array: Array | StoredArray) -> bool:
    return len(array.shape) == 1 and array.dtype.kind in "iu"


def _open(data: Any, steps: Preprocess | None, options: DataOptions) -> Source:
    if (options.classes or options.labels) and not (isinstance(data, str | os.PathLike) and Path(data).is_dir()):
        raise InputError("--classes and --labels describe a folder of pictures. Leave them out for other data.")
    path = Path(data) if isinstance(data, str | os.PathLike) else None
    preparation = _Preparation(str(path or "The data"), steps, options.context)
    if (arrays := _arrays_in(data)) is not None:
        return _arrays(arrays, preparation, [path] if path else [])
    if callable(data):
        return _function(data, preparation, [])
    if path is None:
        raise InputError(
            f"A {type(data).__name__} is no form of data. Give a path, a numpy array, a dict of them, or a function."
        )
    if script := ScriptFunction.parse(os.fspath(data)):
        return _function(lambda: script.load()(), preparation, [script.path])
    if path.is_dir():
        sets = [path] if _is_test_set(path) else list(filter(_is_test_set, path.iterdir()))
        return _test_sets(path, sets) if sets else open_pictures(path, steps, options)
    if not path.exists():
        raise InputError(f"There is no data at {path}. {_FORMS}")
    if _suffix(path) not in TEXT_SUFFIXES:
        raise InputError(f"{path} is no known form of data. {_FORMS}")
    if steps:
        raise InputError(f"--preprocess describes pictures, and {path} is text. Leave it out.")
    return open_text(path, options)


def _suffix(data: Any) -> str:
    """Return the suffix in lower case if the data is a file, and otherwise nothing."""
    return Path(data).suffix.lower() if isinstance(data, str | os.PathLike) and Path(data).is_file() else ""


def _arrays_in(data: Any) -> Mapping[str, Any] | None:
    """Return the data's arrays by name, be they in memory or in a file, or None if it has another form."""
    if isinstance(data, np.ndarray | Mapping):
        return _named(data)
    suffix = _suffix(data)
    return open_npz(Path(data)) if suffix == ".npz" else {"": open_npy(Path(data))} if suffix == ".npy" else None


def _is_labels(key: str) -> bool:
    return key.lower() in ("labels", "label")


def _named(given: Any) -> dict[str, Any]:
    """Turn an array, or a dict of them, into named arrays. Labels stay as they are, since they may never be needed."""
    if not isinstance(given, Mapping):
        return {"": np.asarray(given)}
    return {key: given[key] if _is_labels(key) else np.asarray(given[key]) for key in given}


@dataclass(frozen=True)
class _Preparation:
    """What is done to the arrays of a file or a script: pictures are preprocessed, and flat token ids are cut."""

    name: str
    steps: Preprocess | None
    context: int | None
    notes: Notes = field(default_factory=Notes)

    def flat_ids(self, arrays: Mapping[str, Any], signature: Signature) -> Any:
        """Return the one array if it is a flat stream of token ids, and otherwise None."""
        if signature.tokens:
            first, *others = signature.name_arrays(arrays, self.name).values()
            if not others and _is_flat_ids(first):
                return first
        if self.context:
            self.notes.add(
                f"--context is not used for {self.name}, which is neither text nor a flat array of token ids."
            )
        return None

    def source(self, read: Callable[[Request], Iterator[Chunk]], **facts: Any) -> Source:
        """Return the source of what `read` yields, once that is prepared."""
        return Source(self.name, lambda request: self._prepared(read(request), request), notes=self.notes, **facts)

    def _prepared(self, chunks: Iterable[Chunk], request: Request) -> Iterator[Chunk]:
        signature = request.signature
        chunks = (self._preprocessed(chunk, self.steps, signature) if self.steps else chunk for chunk in chunks)
        for is_flat, alike in groupby(chunks, lambda chunk: self.flat_ids(chunk.arrays, signature) is not None):
            if is_flat and signature.tokens:
                length = sample_length(signature.tokens, self.context)
                self.notes.add(f"{self.name} is taken as one stream of token ids, and cut into samples of {length}.")
                stream = (self.flat_ids(chunk.arrays, signature) for chunk in alike)
                yield from cut(stream, request, length, self.name, self.notes)
            else:
                yield from alike

    def _preprocessed(self, chunk: Chunk, steps: Preprocess, signature: Signature) -> Chunk:
        pictures = np.asarray(next(iter(signature.name_arrays(chunk.arrays, self.name).values())))
        has_masks = steps.reduce_labels and np.iterable(chunk.labels)
        labels = list(map(steps.label, chunk.labels)) if has_masks else chunk.labels
        return Chunk({"": steps.from_array(pictures, signature, self.name, self.notes.add)}, labels)


def _arrays(given: Mapping[str, Any], preparation: _Preparation, files: list[Path]) -> Source:
    name, arrays = preparation.name, {key: array for key, array in given.items() if not _is_labels(key)}
    if preparation.steps and (images := [key for key in arrays if key.lower() == "images"]):
        arrays = {images[0]: arrays[images[0]]}

    def length(signature: Signature) -> int | None:
        is_flat = preparation.flat_ids(arrays, signature) is not None
        return None if is_flat else _common_length(signature.name_arrays(arrays, name), name)

    def read(request: Request) -> Iterator[Chunk]:
        if length(request.signature) is None:
            request = replace(request, size=_READ_IDS, labelled=False)
        used = request.signature.name_arrays(arrays, name)
        labels = {
            key: array if isinstance(array, StoredArray) else label_array(array, name)
            for key, array in given.items()
            if request.labelled and _is_labels(key)
        }
        if _common_length(used | labels, name):
            for pieces in zip(*(_pieces(array, request) for array in (used | labels).values()), strict=True):
                yield Chunk(dict(zip(used, pieces, strict=False)), pieces[-1] if labels else None)

    samples = max((array.shape[0] for array in arrays.values() if array.shape), default=None)
    return preparation.source(read, samples=samples, files=files, length=length)


def _common_length(arrays: Mapping[str, Array | StoredArray], source: str) -> int:
    lengths = {key: array.shape[0] if array.shape else 0 for key, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{length} in {key}" for key, length in lengths.items())
        raise InputError(f"{source} has arrays of different lengths: {counts}. Give each one entry per sample.")
    return max(lengths.values(), default=0)


def _pieces(array: Array | StoredArray, request: Request) -> Iterator[Array]:
    """Yield the wanted rows, `request.size` at a time."""
    size, places = request.size, request.places
    if not isinstance(array, StoredArray):
        for start in range(0, len(array if places is None else places), size):
            yield array[start : start + size] if places is None else array[list(places[start : start + size])]
    elif places is None:
        yield from array.chunks(size)
    else:
        rows = _stored_rows(array, places)
        while some := list(islice(rows, size)):
            yield np.stack(some)


def _stored_rows(array: StoredArray, places: Sequence[int]) -> Iterator[Array]:
    size = max(_READ_VALUES * array.shape[0] // max(array.size, 1), 1)
    for number, piece in enumerate(array.chunks(size)):
        start = number * size
        wanted = places[bisect_left(places, start) : bisect_left(places, start + size)]
        yield from piece[[place - start for place in wanted]]


def _is_test_set(path: Path) -> bool:
    return re.fullmatch(r"test_data_set_\d+", path.name) is not None and path.is_dir()


def _test_sets(path: Path, folders: list[Path]) -> Source:
    def chunks(request: Request) -> Iterator[Chunk]:
        names = [input.name for input in request.signature.inputs]
        for folder in sorted(folders, key=lambda folder: int(folder.name.rpartition("_")[2])):
            arrays = {}
            for place, name in enumerate(names):
                file = folder / f"input_{place}.pb"
                with blame(f"Cannot read {file}", "Give one TensorProto per input.", *_BAD_TENSOR):
                    tensor = onnx.load_tensor(file)
                    arrays[tensor.name if tensor.name in names else name] = to_array(tensor, str(folder))
            yield Chunk(arrays, whole=len({array.shape[:1] for array in arrays.values()}) > 1)

    return Source(str(path), chunks, None, [file for folder in sorted(folders) for file in folder.glob("*.pb")])


def _function(function: Callable[[], Iterable[Any]], preparation: _Preparation, files: list[Path]) -> Source:
    def items(labelled: bool) -> Iterator[Chunk]:
        given = function()
        for item in [given] if isinstance(given, tuple | Mapping | np.ndarray) else given:  # returned, not yielded
            inputs, labels = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
            arrays = _named(inputs)
            for key in list(filter(_is_labels, arrays)):
                labels = arrays.pop(key)
            yield Chunk(arrays, labels if labelled else None)

    def read(request: Request) -> Iterator[Chunk]:
        # Each step is guarded by itself, since what we print between two steps must not be diverted.
        guard = users_code(preparation.name, "It should yield arrays, dicts of arrays, or (inputs, labels) pairs.")
        return iter(partial(guard(next), items(request.labelled), None), None)

    return preparation.source(read, files=files, may_be_endless=True)
