"""The forms in which data comes: arrays, pictures, ONNX test folders and scripts."""

import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from faqonnx.arrays import StoredArray, open_npy, open_npz
from faqonnx.errors import InputError, blame
from faqonnx.files import PathLike
from faqonnx.runtime.folders import list_pictures
from faqonnx.runtime.pictures import Preprocess
from faqonnx.runtime.signature import Signature
from faqonnx.weight import Array

_FORMS = "Give an .npz, an .npy, a folder of pictures or of test_data_set_N folders, or script.py:function."


@dataclass(frozen=True)
class Chunk:
    arrays: Mapping[str, Any]
    labels: Any = None
    whole: bool = False  # the inputs of one run, never split


@dataclass(frozen=True)
class Source:
    name: str
    chunks: Callable[[Signature, int, int], Iterator[Chunk]]  # given the samples wanted at a time, and their spacing
    samples: int | None = None
    files: Sequence[Path] = ()
    class_folders: int | None = None  # set if labels are the places of that many subfolders, with no class list
    listed_classes: int | None = None


def open_source(data: Any, preprocess: PathLike | None, classes: PathLike | None) -> Source:
    recipe = Preprocess.load(preprocess) if preprocess else None
    if classes and not (isinstance(data, str | os.PathLike) and Path(data).is_dir()):
        raise InputError("--classes names the classes of a folder of pictures. Leave it out for other data.")
    if isinstance(data, np.ndarray | Mapping):
        arrays = {"": data} if isinstance(data, np.ndarray) else {name: np.asarray(data[name]) for name in data}
        return _arrays("The data", arrays, recipe)
    if callable(data):
        return _function("The data", data, recipe)
    if not isinstance(data, str | os.PathLike):
        raise InputError(
            f"A {type(data).__name__} is no form of data. Give a path, a numpy array, a dict of them, or a function."
        )
    path = Path(data)
    if match := re.fullmatch(r"(.+\.py):(\w+)", os.fspath(data)):
        return _function(str(path), lambda: _script_function(Path(match[1]), match[2])(), recipe, Path(match[1]))
    if path.is_dir():
        sets = (
            [path]
            if _test_set_number(path) >= 0
            else [entry for entry in path.iterdir() if _test_set_number(entry) >= 0]
        )
        return _test_sets(path, sorted(sets, key=_test_set_number)) if sets else _pictures(path, recipe, classes)
    if not path.exists():
        raise InputError(f"There is no data at {path}. {_FORMS}")
    if path.suffix.lower() == ".npz":
        return _arrays(str(path), open_npz(path), recipe, path)
    if path.suffix.lower() == ".npy":
        return _arrays(str(path), {"": open_npy(path)}, recipe, path)
    raise InputError(f"{path} is no known form of data. {_FORMS}")


def _arrays(name: str, arrays: Mapping[str, Array | StoredArray], recipe: Preprocess | None, *files: Path) -> Source:
    labels = {key: array for key, array in arrays.items() if key.lower() in ("labels", "label")}
    arrays = {key: array for key, array in arrays.items() if key not in labels}
    if recipe and (images := [key for key in arrays if key.lower() == "images"]):
        arrays = {images[0]: arrays[images[0]]}

    def chunks(signature: Signature, size: int, stride: int) -> Iterator[Chunk]:
        used = signature.name_arrays(arrays, name)
        lengths = {key: array.shape[0] if array.shape else 0 for key, array in (used | labels).items()}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{length} in {key}" for key, length in lengths.items())
            raise InputError(f"{name} has arrays of different lengths: {counts}. Give each one entry per sample.")
        streams = [_pieces(array, size * stride) for array in (used | labels).values() if array.shape]
        for dense in zip(*streams, strict=True):
            pieces = [piece[::stride] for piece in dense]
            yield _prepared(
                Chunk(dict(zip(used, pieces, strict=False)), pieces[-1] if labels else None), recipe, signature, name
            )

    return Source(name, chunks, next((array.shape[0] for array in arrays.values() if array.shape), None), files)


def _pieces(array: Array | StoredArray, size: int) -> Iterator[Array]:
    if isinstance(array, StoredArray):
        return array.chunks(size)
    return (array[start : start + size] for start in range(0, len(array), size))


def _prepared(chunk: Chunk, recipe: Preprocess | None, signature: Signature, name: str) -> Chunk:
    if recipe is None:
        return chunk
    pictures = np.asarray(next(iter(signature.name_arrays(chunk.arrays, name).values())))
    return Chunk({"": recipe.from_array(pictures, signature, name)}, chunk.labels)


def _pictures(folder: Path, recipe: Preprocess | None, classes: PathLike | None) -> Source:
    listing = list_pictures(folder, Path(classes) if classes else None)
    files, labels = listing.files, listing.labels
    if recipe is None:
        raise InputError(
            f"{folder} holds pictures. Say how the model wants them: --preprocess imagenet, unit or CONFIG.json."
        )

    def chunks(signature: Signature, size: int, stride: int) -> Iterator[Chunk]:
        for start in range(0, len(files), size * stride):
            part = slice(start, start + size * stride, stride)
            yield Chunk({"": recipe.from_files(files[part], signature)}, None if labels is None else labels[part])

    return Source(str(folder), chunks, len(files), files, listing.class_folders, listing.listed_classes)


def _test_set_number(path: Path) -> int:
    match = re.fullmatch(r"test_data_set_(\d+)", path.name)
    return int(match[1]) if match and path.is_dir() else -1


def _test_sets(path: Path, folders: list[Path]) -> Source:
    def chunks(signature: Signature, size: int, stride: int) -> Iterator[Chunk]:
        names = [input.name for input in signature.inputs]
        for folder in folders[::stride]:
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


def _function(name: str, function: Callable[[], Iterable[Any]], recipe: Preprocess | None, *files: Path) -> Source:
    def items() -> Iterator[Chunk]:
        given = function()
        for item in [given] if isinstance(given, tuple | Mapping | np.ndarray) else given:  # returned, not yielded
            inputs, labels = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
            arrays = (
                {key: np.asarray(inputs[key]) for key in inputs}
                if isinstance(inputs, Mapping)
                else {"": np.asarray(inputs)}
            )
            yield Chunk(arrays, arrays.pop("labels", labels))

    def chunks(signature: Signature, size: int, stride: int) -> Iterator[Chunk]:
        stream = items()
        while True:
            try:
                with redirect_stdout(sys.stderr):  # stdout is for results
                    chunk = next(stream, None)
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                raise InputError(
                    f"{name} failed with {error!r} in {Path(place.filename).name}, line {place.lineno}."
                    " It should yield arrays, dicts of arrays, or (inputs, labels) pairs."
                ) from error
            if chunk is None:
                return
            yield _prepared(chunk, recipe, signature, name)

    return Source(name, chunks, None, files)


def _script_function(script: Path, name: str) -> Any:
    if (folder := str(script.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that it finds the modules beside it
    names = runpy.run_path(str(script))
    if not callable(names.get(name)):
        raise InputError(f"{script} has no function {name}. Give script.py:function.")
    return names[name]
