"""The forms in which data comes: arrays, pictures, text, ONNX test folders and scripts."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from faqonnx.base.arrays import StoredArray, open_npy, open_npz
from faqonnx.base.errors import InputError, blame
from faqonnx.base.scripts import ScriptFunction, users_code
from faqonnx.base.unused import require_unused
from faqonnx.base.weight import Array
from faqonnx.data.labels import label_array
from faqonnx.data.options import DataOptions
from faqonnx.data.pictures.preprocess import Note, Preprocess
from faqonnx.data.pictures.source import open_pictures
from faqonnx.data.signature import Signature
from faqonnx.data.source import Chunk, Notes, Request, Source
from faqonnx.data.text import TEXT_SUFFIXES, Cutter, open_text

_FORMS = "Give an .npz, an .npy, a .txt, a folder of pictures or of test_data_set_N folders, or script.py:function."
_TEXT_OPTIONS = {"tokenizer": "no text file", "context": "neither text nor a flat array of token ids"}
_READ_VALUES = 1 << 20  # at a time, when passing over a file for some of its rows
_READ_IDS = 1 << 16


def open_source(data: Any, options: DataOptions) -> Source:
    source = _open(data, options)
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
    arrays = _named(data) if isinstance(data, np.ndarray | Mapping) else {}
    if isinstance(data, str | os.PathLike) and (path := Path(data)).is_file():
        if (suffix := path.suffix.lower()) in TEXT_SUFFIXES:
            return set()
        arrays = dict(open_npz(path)) if suffix == ".npz" else {"": open_npy(path)} if suffix == ".npy" else {}
    is_script = callable(data) or (isinstance(data, str | os.PathLike) and ScriptFunction.parse(os.fspath(data)))
    has_stream = any(_is_flat_ids(array) for key, array in arrays.items() if not _is_labels(key))
    return {"tokenizer"} if is_script or has_stream else set(_TEXT_OPTIONS)


def _is_flat_ids(array: Array | StoredArray) -> bool:
    return len(array.shape) == 1 and array.dtype.kind in "iu"


def _open(data: Any, options: DataOptions) -> Source:
    recipe = Preprocess.load(options.preprocess) if options.preprocess else None
    if (options.classes or options.labels) and not (isinstance(data, str | os.PathLike) and Path(data).is_dir()):
        raise InputError("--classes and --labels describe a folder of pictures. Leave them out for other data.")
    if isinstance(data, np.ndarray | Mapping):
        return _arrays("The data", _named(data), recipe, options.context)
    if callable(data):
        return _function("The data", data, recipe, options.context)
    if not isinstance(data, str | os.PathLike):
        raise InputError(
            f"A {type(data).__name__} is no form of data. Give a path, a numpy array, a dict of them, or a function."
        )
    path = Path(data)
    if script := ScriptFunction.parse(os.fspath(data)):
        return _function(str(path), lambda: script.load()(), recipe, options.context, script.path)
    if path.is_dir():
        sets = (
            [path]
            if _test_set_number(path) >= 0
            else [entry for entry in path.iterdir() if _test_set_number(entry) >= 0]
        )
        return _test_sets(path, sorted(sets, key=_test_set_number)) if sets else open_pictures(path, recipe, options)
    if not path.exists():
        raise InputError(f"There is no data at {path}. {_FORMS}")
    if path.suffix.lower() == ".npz":
        return _arrays(str(path), open_npz(path), recipe, options.context, path)
    if path.suffix.lower() == ".npy":
        return _arrays(str(path), {"": open_npy(path)}, recipe, options.context, path)
    if path.suffix.lower() in TEXT_SUFFIXES:
        if recipe:
            raise InputError(f"--preprocess describes pictures, and {path} is text. Leave it out.")
        return open_text(path, options)
    raise InputError(f"{path} is no known form of data. {_FORMS}")


def _is_labels(key: str) -> bool:
    return key.lower() in ("labels", "label")


def _named(given: Any) -> dict[str, Any]:
    """Turn an array, or a dict of them, into named arrays. Labels stay as they are, since they may never be needed."""
    if not isinstance(given, Mapping):
        return {"": np.asarray(given)}
    return {key: given[key] if _is_labels(key) else np.asarray(given[key]) for key in given}


def _token_stream(arrays: Mapping[str, Any], signature: Signature, name: str, context: int | None, notes: Notes) -> Any:
    """Return the one array if it is a flat stream of token ids, and otherwise None."""
    if signature.tokens:
        first, *others = signature.name_arrays(arrays, name).values()
        if not others and _is_flat_ids(first):
            return first
    if context:
        notes.add(f"--context is not used for {name}, which is neither text nor a flat array of token ids.")
    return None


def _cut(stream: Iterable[Array], request: Request, name: str, context: int | None, notes: Notes) -> Iterator[Chunk]:
    assert request.signature.tokens
    cutter = Cutter(request.signature.tokens, context, name, notes)
    notes.add(f"{name} is taken as one stream of token ids, and cut into samples of {cutter.length}.")
    return cutter.chunks(stream, request.size)


def _arrays(
    name: str, given: Mapping[str, Any], recipe: Preprocess | None, context: int | None, *files: Path
) -> Source:
    arrays = {key: array for key, array in given.items() if not _is_labels(key)}
    if recipe and (images := [key for key in arrays if key.lower() == "images"]):
        arrays = {images[0]: arrays[images[0]]}

    notes = Notes()

    def length(signature: Signature) -> int | None:
        if _token_stream(arrays, signature, name, context, notes) is not None:
            return None
        return _common_length(signature.name_arrays(arrays, name), name)

    def chunks(request: Request) -> Iterator[Chunk]:
        if (ids := _token_stream(arrays, request.signature, name, context, notes)) is not None:
            yield from _cut(_pieces(ids, Request(request.signature, _READ_IDS)), request, name, context, notes)
            return
        used = request.signature.name_arrays(arrays, name)
        labels = {
            key: array if isinstance(array, StoredArray) else label_array(array, name)
            for key, array in given.items()
            if request.labelled and _is_labels(key)
        }
        if not _common_length(used | labels, name):
            return
        for pieces in zip(*(_pieces(array, request) for array in (used | labels).values()), strict=True):
            chunk = Chunk(dict(zip(used, pieces, strict=False)), pieces[-1] if labels else None)
            yield _prepared(chunk, recipe, request.signature, name, notes.add)

    samples = max((array.shape[0] for array in arrays.values() if array.shape), default=None)
    return Source(name, chunks, samples, files, length=length, notes=notes)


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


def _prepared(chunk: Chunk, recipe: Preprocess | None, signature: Signature, name: str, note: Note) -> Chunk:
    if recipe is None:
        return chunk
    pictures = np.asarray(next(iter(signature.name_arrays(chunk.arrays, name).values())))
    labels = (
        list(map(recipe.label, chunk.labels)) if recipe.reduce_labels and np.iterable(chunk.labels) else chunk.labels
    )
    return Chunk({"": recipe.from_array(pictures, signature, name, note)}, labels)


def _test_set_number(path: Path) -> int:
    match = re.fullmatch(r"test_data_set_(\d+)", path.name)
    return int(match[1]) if match and path.is_dir() else -1


def _test_sets(path: Path, folders: list[Path]) -> Source:
    def chunks(request: Request) -> Iterator[Chunk]:
        names = [input.name for input in request.signature.inputs]
        for folder in folders:
            arrays = {}
            for place, name in enumerate(names):
                file = folder / f"input_{place}.pb"
                with blame(
                    f"Cannot read {file}",
                    "Give one TensorProto per input.",
                    OSError,
                    DecodeError,
                    ValueError,
                    TypeError,
                ):
                    tensor = onnx.load_tensor(file)
                    arrays[tensor.name if tensor.name in names else name] = onnx.numpy_helper.to_array(
                        tensor, str(folder)
                    )
            yield Chunk(arrays, whole=len({array.shape[:1] for array in arrays.values()}) > 1)

    return Source(str(path), chunks, None, [file for folder in folders for file in folder.glob("*.pb")])


def _function(
    name: str, function: Callable[[], Iterable[Any]], recipe: Preprocess | None, context: int | None, *files: Path
) -> Source:
    notes = Notes()

    def items() -> Iterator[Chunk]:
        given = function()
        for item in [given] if isinstance(given, tuple | Mapping | np.ndarray) else given:  # returned, not yielded
            inputs, labels = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
            arrays = _named(inputs)
            for key in list(filter(_is_labels, arrays)):
                labels = arrays.pop(key)
            yield Chunk(arrays, labels)

    def prepared(request: Request) -> Iterator[Chunk]:
        stream = items()
        while True:
            with users_code(name, "It should yield arrays, dicts of arrays, or (inputs, labels) pairs."):
                chunk = next(stream, None)
            if chunk is None:
                return
            yield _prepared(
                chunk if request.labelled else Chunk(chunk.arrays), recipe, request.signature, name, notes.add
            )

    def chunks(request: Request) -> Iterator[Chunk]:
        def ids_of(chunk: Chunk) -> Any:
            return _token_stream(chunk.arrays, request.signature, name, context, notes)

        for is_flat, alike in groupby(prepared(request), lambda chunk: ids_of(chunk) is not None):
            if is_flat:
                yield from _cut(map(ids_of, alike), request, name, context, notes)
            else:
                yield from alike

    return Source(name, chunks, None, files, may_be_endless=True, notes=notes)
