"""An ONNX file, whose external data is read and written one tensor at a time."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from faqonnx.base.errors import InputError, blame
from faqonnx.base.files import PathLike, check_output, temporary_file
from faqonnx.base.weight import Array
from faqonnx.graph.external_data import Extent, ExternalData
from faqonnx.graph.model_files import data_path, read_proto, save_together, saved_together
from faqonnx.graph.protos import SUB_BYTE_BITS, copied, stored_tensors, type_name

MAX_ELEMENTS = 1 << 33
_VALUE_FIELDS = ("raw_data", "int32_data", "int64_data", "uint64_data", "float_data", "double_data")


class Model:
    """An ONNX model and the files that it came from.

    `proto` never holds the external data. `read` and `write` reach a tensor's values wherever they lie.
    """

    def __init__(self, proto: ModelProto, path: Path | None) -> None:
        self.proto = proto
        self.path = path
        self.external_data = ExternalData()
        self._file_bytes: bytes | None = None  # the file's bytes, in a process that may not have the file
        self._inlined: tuple[ModelProto, bytes] | None = None  # the model before inlining, and its hash just after

    @classmethod
    def load(cls, source: "ModelSource") -> "Model":
        """Read a model from a file, or copy one from memory. Changing the result leaves `source` alone.

        Local functions that hold quantized weights are inlined, since each call meets cells of its own.
        """
        if isinstance(source, Model):
            return source.with_proto(copied(source.proto))
        path = None if isinstance(source, ModelProto) else Path(source)
        proto = copied(source) if isinstance(source, ModelProto) else read_proto(Path(source))
        model = cls(proto, path)
        if not proto.graph.node or not proto.graph.output or not proto.opset_import:
            raise InputError(f"{model.name} is not a whole ONNX model: its graph or opset is missing. Export it again.")
        for tensor in model.external_tensors():
            model.external_data.register(tensor, folder=path.parent if path else Path(), model_name=model.name)
        model._inline_weights()
        return model

    def with_proto(self, proto: ModelProto) -> "Model":
        """Return a model with another graph over the same external data."""
        model = Model(proto, self.path)
        model.external_data = self.external_data.copy()
        model._file_bytes, model._inlined = self._file_bytes, self._inlined
        return model

    def adopt_data(self, other: "Model") -> None:
        """Let the other model's external tensors be read from this one, to which they are about to move."""
        self.external_data.adopt(other.external_data, other.external_tensors())

    @property
    def name(self) -> str:
        return str(self.path or "The model")

    @property
    def files(self) -> list[Path | None]:
        return [self.path, *self.external_data.files.values()]

    @property
    def has_external_data(self) -> bool:
        return bool(self.external_data.files)

    def external_tensors(self) -> Iterator[TensorProto]:
        """Yield the tensors whose values lie in data files. On the way, every tensor's declared shape is checked."""
        for tensor in stored_tensors(self.proto):
            if min(tensor.dims, default=0) < 0 or math.prod(tensor.dims) > MAX_ELEMENTS:
                raise InputError(
                    f"{self.name}: the tensor {tensor.name} declares the shape {list(tensor.dims)}."
                    f" At most {MAX_ELEMENTS:,} values are read from one tensor: check the file."
                )
            if tensor.data_location == TensorProto.EXTERNAL:
                yield tensor

    def opset(self) -> int:
        """Return the version of the standard operators that the model uses."""
        return max((entry.version for entry in self.proto.opset_import if entry.domain in ("", "ai.onnx")), default=1)

    def digest(self) -> str:
        """Return the SHA-256 of the model as protobuf serialises it, followed by its external tensors."""
        model = self._before_inlining()
        return model._sha256(model.proto.SerializeToString())

    def file_digest(self) -> str:
        """Return the SHA-256 of the file that the model was read from, followed by its external tensors.

        For a single file, this is what sha256sum prints. A model that has changed, or has no file, gives `digest()`.
        """
        model = self._before_inlining()
        return model._sha256(model._file_content())

    def read(self, tensor: TensorProto) -> Array:
        """Return the tensor's values, which must not be changed in place. Two- and four-bit integers come as bytes."""
        problem = f"{self.name}: the tensor {tensor.name} is damaged"
        with blame(problem, "Export the model again.", ValueError, TypeError, KeyError, OSError):
            kind = type_name(tensor.data_type)
            if tensor.data_location == TensorProto.EXTERNAL:
                raw = self.external_data.read(tensor)
                if kind not in SUB_BYTE_BITS:
                    return raw.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)
                tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw.tobytes())
            values = numpy_helper.to_array(tensor)
            if kind in SUB_BYTE_BITS and "INT" in kind:
                return values.astype(np.uint8 if kind.startswith("U") else np.int8)
            return values

    def write(self, tensor: TensorProto, values: Array) -> None:
        """Give the tensor new values of its own shape and type."""
        values = values.astype(helper.tensor_dtype_to_np_dtype(tensor.data_type), order="C", copy=False)
        packed = type_name(tensor.data_type) in SUB_BYTE_BITS
        raw = memoryview(numpy_helper.from_array(values).raw_data) if packed else values.reshape(-1).view(np.uint8).data
        if tensor.data_location == TensorProto.EXTERNAL:
            self.external_data.write(tensor, iter([raw]))
            return
        if tensor.float_data and tensor.data_type == TensorProto.FLOAT:  # so each value keeps its place in the file
            tensor.float_data[:] = values.ravel().tolist()
            return
        for field in _VALUE_FIELDS:
            tensor.ClearField(field)
        tensor.raw_data = bytes(raw)

    def duplicate(self, tensor: TensorProto, graph: GraphProto, name: str, values: Array) -> TensorProto:
        """Add an initializer that is stored as `tensor` is, with other values."""
        twin = graph.initializer.add(name=name, data_type=tensor.data_type, dims=values.shape)
        if tensor.data_location == TensorProto.EXTERNAL:
            twin.data_location = TensorProto.EXTERNAL
        self.write(twin, values)
        return twin

    def check_output(self, path: PathLike, *, force: bool, inputs: list[Path | None]) -> None:
        """Raise InputError if saving to `path` would replace an input, or any file at all without `force`."""
        for output in [Path(path), *([data_path(Path(path))] if self.has_external_data else [])]:
            check_output(output, force=force, inputs=[*self.files, *inputs])

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the model. External data goes to one file beside it, named after it with `.data` added."""
        self.check_output(path, force=force, inputs=[])
        save_together({Path(path): self})

    @contextmanager
    def saved_to(self, path: Path) -> Iterator[None]:
        """Save the model when the block ends. External tensors rewritten in the block go straight to the new file."""
        with saved_together({path: self}):
            yield

    def mark_saved(self, path: Path) -> None:
        """From now on the model is the file at `path`, and reads the data file beside it."""
        self.path, self._file_bytes, self._inlined, self.external_data.output = path, None, None, None
        self.external_data.files = {data_path(path).name: data_path(path)} if self.has_external_data else {}

    def __getstate__(self) -> tuple[bytes, Path | None, dict[str, bytes]]:
        """The external data goes along, since a worker may have no file system in common with us."""
        model = self._before_inlining()
        locations = {Extent.of(tensor).location for tensor in model.external_tensors()}
        data = {location: self.external_data.files[location].read_bytes() for location in locations}
        return model._file_content(), self.path, data

    def __setstate__(self, state: tuple[bytes, Path | None, dict[str, bytes]]) -> None:
        content, path, data = state
        Model.__init__(self, ModelProto.FromString(content), path)
        for location, raw in data.items():
            self.external_data.files[location] = temporary_file(self.external_data, raw)
        self._file_bytes = None if self.proto.SerializeToString() == content else content
        self._inline_weights()

    def _inline_weights(self) -> None:
        if not self.proto.functions:
            return
        from faqonnx.graph.weights.in_functions import with_weights_inlined  # it needs this module

        if (proto := with_weights_inlined(self)) is not None:
            self._inlined, self.proto = (self.proto, hashlib.sha256(proto.SerializeToString()).digest()), proto

    def _before_inlining(self) -> "Model":
        """Return the model as it was given, if inlining is all that has happened to it. Digests are taken of that."""
        if self._inlined and hashlib.sha256(self.proto.SerializeToString()).digest() == self._inlined[1]:
            return self.with_proto(self._inlined[0])
        return self

    def _file_content(self) -> bytes:
        """Return the file's bytes if they hold this very model, and otherwise the model serialised.

        The two can differ, since writers may order and pack a message's fields as they like.
        """
        serialised, content = self.proto.SerializeToString(), self._file_bytes
        with suppress(OSError, DecodeError):
            if content is None and self.path and self.path.is_file():
                content = self.path.read_bytes()
            if content and content != serialised and ModelProto.FromString(content).SerializeToString() == serialised:
                return content
        return serialised

    def _sha256(self, content: bytes) -> str:
        digest = hashlib.sha256(content)
        for tensor in self.external_tensors():
            for chunk in self.external_data.chunks(tensor):
                digest.update(chunk)
        return digest.hexdigest()


ModelSource = Model | ModelProto | PathLike
