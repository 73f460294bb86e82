"""The files beside a model that hold its large tensors, which are read and written one tensor at a time."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from faqonnx.base.errors import InputError, blame
from faqonnx.base.files import temporary_file
from faqonnx.base.weight import Array
from faqonnx.graph.protos import SUB_BYTE_BITS, type_name

_CHUNK = 1 << 22  # bytes
_ALIGNMENT = 4096  # lets runtimes map a tensor straight from the file


class DataRange(NamedTuple):
    """Where an external tensor's bytes lie. The location is the name by which the model refers to a file."""

    location: str
    offset: int
    length: int

    @classmethod
    def of(cls, tensor: TensorProto) -> "DataRange":
        entries = {entry.key: entry.value for entry in tensor.external_data}
        bits = SUB_BYTE_BITS.get(type_name(tensor.data_type))
        bits = bits or 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        length = -(-math.prod(tensor.dims) * bits // 8)
        return cls(location=entries["location"], offset=int(entries.get("offset", 0)), length=length)

    def assign_to(self, tensor: TensorProto) -> None:
        """Make the tensor refer to these bytes."""
        del tensor.external_data[:]
        for key, value in self._asdict().items():
            tensor.external_data.add(key=key, value=str(value))


class ExternalData:
    """One model's data files. Those that it was loaded with never change: rewritten tensors go to an output file."""

    def __init__(self) -> None:
        self.files: dict[str, Path] = {}  # by location
        self.output: str | None = None  # the location that takes rewritten tensors
        self._origins: list[ExternalData] = []  # keeps alive the temporary files that a copy still reads

    def copy(self) -> "ExternalData":
        """Return a store that reads the same files, and writes to one of its own."""
        copy = ExternalData()
        copy.files, copy._origins = dict(self.files), [self] if self.files else []
        return copy

    def adopt(self, other: "ExternalData", tensors: Iterable[TensorProto]) -> None:
        """Let these tensors of another store be read from this one."""
        for tensor in tensors:
            place = DataRange.of(tensor)
            self.files[f"adopted/{place.location}"] = other.files[place.location]
            place._replace(location=f"adopted/{place.location}").assign_to(tensor)
        self._origins.append(other)

    def register(self, tensor: TensorProto, *, folder: Path, model_name: str) -> None:
        """Find the tensor's file in the model's folder, and check that it holds the whole tensor."""
        problem = f"{model_name}: cannot read the external data of {tensor.name}"
        with blame(problem, "Export the model again.", ValueError, KeyError):
            location, offset, length = DataRange.of(tensor)
        relative = PurePosixPath(location.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or Path(location).drive:
            raise InputError(f"{problem}: {location} leads out of the model's folder. Keep the data beside the model.")
        file = folder / relative
        if not file.is_file():
            raise InputError(f"{problem}: there is no file {file}. Keep it beside the model.")
        if offset < 0 or offset + length > file.stat().st_size:
            raise InputError(f"{problem}: {file} is cut short. Copy it again.")
        self.files[location] = file

    def read(self, tensor: TensorProto) -> Array:
        """Return the tensor's bytes."""
        location, offset, length = DataRange.of(tensor)
        return np.fromfile(self.files[location], np.uint8, length, offset=offset)

    def chunks(self, tensor: TensorProto) -> Iterator[memoryview]:
        """Yield the tensor's bytes a few megabytes at a time."""
        location, offset, length = DataRange.of(tensor)
        with self.files[location].open("rb") as file:
            file.seek(offset)
            for start in range(0, length, _CHUNK):
                yield memoryview(file.read(min(_CHUNK, length - start)))

    def write_to(self, path: Path) -> str:
        """Make this the output file, and return its location."""
        self.output = path.name
        self.files[path.name] = path
        return path.name

    def write(self, tensor: TensorProto, chunks: Iterator[memoryview]) -> None:
        """Put the tensor's new bytes into the output file, which is a temporary one unless `write_to` named another."""
        output = self.output or self.write_to(temporary_file(self))
        with self.files[output].open("r+b") as file:
            end = file.seek(0, os.SEEK_END)
            rewritten = tensor.external_data and DataRange.of(tensor).location == output
            offset = file.seek(DataRange.of(tensor).offset if rewritten else end + -end % _ALIGNMENT)
            length = sum(map(file.write, chunks))
            file.truncate(max(end, offset + length))
        DataRange(location=output, offset=offset, length=length).assign_to(tensor)

    def relocate(self, tensors: list[TensorProto]) -> Path:
        """Make the tensors name their files from one folder, for a runtime to read them there. Return that folder."""
        paths = {location: path.resolve() for location, path in self.files.items()}
        used = [paths[DataRange.of(tensor).location] for tensor in tensors]
        if len({path.anchor for path in used}) > 1:  # on Windows, no folder holds files of two drives
            self.gather(tensors, self.write_to(temporary_file(self)))
            return self.relocate(tensors)
        folder = Path(os.path.commonpath([path.parent for path in used or paths.values()]))
        for tensor, path in zip(tensors, used, strict=True):
            location = path.relative_to(folder).as_posix()
            self.files[location] = path
            DataRange.of(tensor)._replace(location=location).assign_to(tensor)
        return folder

    def gather(self, tensors: list[TensorProto], location: str) -> None:
        """Copy into the output file those tensors that are not there yet, and make all refer to it by this location."""
        for tensor in tensors:
            if DataRange.of(tensor).location != self.output:
                self.write(tensor, self.chunks(tensor))
        for tensor in tensors:
            DataRange.of(tensor)._replace(location=location).assign_to(tensor)
