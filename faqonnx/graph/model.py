"""Loading an ONNX model, taking its digests, and saving it so that no old file is ever left beside a new one."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from copy import deepcopy
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from faqonnx.base.errors import InputError, blame
from faqonnx.base.files import PathLike, check_output, temporary_file, written_together
from faqonnx.graph.external_data import DataRange
from faqonnx.graph.raw_model import RawModel
from faqonnx.graph.weights.in_functions import with_weights_inlined

HEAD_FILE, TAIL_FILE = "head.onnx", "tail.onnx"  # in the folder of a split model
MAX_FILE_BYTES = 1 << 31  # protobuf's own limit


class Model(RawModel):
    """An ONNX model and the files that it came from."""

    _file_bytes: bytes | None = None  # the file's bytes, in a process that may not have the file
    _inlined: tuple[ModelProto, bytes] | None = None  # the model before inlining, and its hash just after

    @classmethod
    def load(cls, source: "ModelSource") -> "Model":
        """Read a model from a file, or copy one from memory. Changing the result leaves `source` alone.

        Local functions that hold quantized weights are inlined, since each call meets cells of its own.
        """
        if isinstance(source, Model):
            copy = cls.over(source)
            copy._file_bytes, copy._inlined = source._file_bytes, source._inlined
            return copy
        path = None if isinstance(source, ModelProto) else Path(source)
        proto = deepcopy(source) if isinstance(source, ModelProto) else _read_proto(Path(source))
        model = cls(proto, path)
        if not proto.graph.node or not proto.graph.output or not proto.opset_import:
            raise InputError(f"{model.name} is not a whole ONNX model: its graph or opset is missing. Export it again.")
        for tensor in model.external_tensors():
            model.external_data.register(tensor, folder=path.parent if path else Path(), model_name=model.name)
        model._inline_weights()
        return model

    @property
    def files(self) -> list[Path | None]:
        return [self.path, *self.external_data.files.values()]

    @property
    def has_external_data(self) -> bool:
        return bool(self.external_data.files)

    def digest(self) -> str:
        """Return the SHA-256 of the model as protobuf serialises it, followed by its external tensors."""
        model = self._before_inlining()
        return _sha256(model, model.proto.SerializeToString())

    def file_digest(self) -> str:
        """Return the SHA-256 of the file that the model was read from, followed by its external tensors.

        For a single file, this is what sha256sum prints. A model that has changed, or has no file, gives `digest()`.
        """
        return _sha256(self._before_inlining(), self._file_content())

    def check_output(self, path: PathLike, *, force: bool, inputs: list[Path | None]) -> None:
        """Raise InputError if saving to `path` would replace an input, or any file at all without `force`."""
        for output in [Path(path), *([_data_path(Path(path))] if self.has_external_data else [])]:
            check_output(output, force=force, inputs=[*self.files, *inputs])

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the model. External data goes to one file beside it, named after it with `.data` added."""
        self.check_output(path, force=force, inputs=[])
        with saved_together({Path(path): self}):
            pass

    def saved_to(self, path: Path) -> AbstractContextManager[None]:
        """Save the model when the block ends. External tensors rewritten in the block go straight to the new file."""
        return saved_together({path: self})

    def __getstate__(self) -> tuple[bytes, Path | None, dict[str, bytes]]:
        """The external data goes along, since a worker may have no file system in common with us."""
        locations = {DataRange.of(tensor).location for tensor in self._before_inlining().external_tensors()}
        data = {location: self.external_data.files[location].read_bytes() for location in locations}
        return self._file_content(), self.path, data

    def __setstate__(self, state: tuple[bytes, Path | None, dict[str, bytes]]) -> None:
        content, path, data = state
        Model.__init__(self, ModelProto.FromString(content), path)
        for location, raw in data.items():
            self.external_data.files[location] = temporary_file(self.external_data, raw)
        self._file_bytes = None if self.proto.SerializeToString() == content else content
        self._inline_weights()

    def _inline_weights(self) -> None:
        if (proto := with_weights_inlined(self)) is not None:
            self._inlined, self.proto = (self.proto, hashlib.sha256(proto.SerializeToString()).digest()), proto

    def _before_inlining(self) -> RawModel:
        """Return the model as it was given, if inlining is all that has happened to it. Digests are taken of that."""
        if self._inlined and hashlib.sha256(self.proto.SerializeToString()).digest() == self._inlined[1]:
            return RawModel.over(self, self._inlined[0])
        return self

    def _file_content(self) -> bytes:
        """Return the file's bytes if they hold this very model, and otherwise the model serialised.

        The two can differ, since writers may order and pack a message's fields as they like.
        """
        serialised, content = self._before_inlining().proto.SerializeToString(), self._file_bytes
        with suppress(OSError, DecodeError):
            if content is None and self.path and self.path.is_file():
                content = self.path.read_bytes()
            if content and content != serialised and ModelProto.FromString(content).SerializeToString() == serialised:
                return content
        return serialised


ModelSource = Model | ModelProto | PathLike


@contextmanager
def saved_together(models: Mapping[Path, Model]) -> Iterator[None]:
    """Save the models into one folder when the block ends. Tensors rewritten in the block go straight to the new files.

    If that fails, the models read their external tensors from where they did before.
    """
    paths, obsolete = [], []
    for path, model in models.items():
        paths += [path, _data_path(path)] if model.has_external_data else [path]
        if not model.has_external_data and _owns_data(path):
            obsolete.append(_data_path(path))
    with ExitStack() as undo:
        for model in models.values():
            undo.callback(setattr, model.external_data, "output", model.external_data.output)
            for tensor in model.external_tensors():
                undo.callback(DataRange.of(tensor).assign_to, tensor)
        with written_together(paths, obsolete=obsolete) as files:
            for path, model in models.items():
                if _data_path(path) in files:
                    model.external_data.write_to(Path(files[_data_path(path)].name))
            yield
            for path, model in models.items():
                model.external_data.gather(list(model.external_tensors()), _data_path(path).name)
                files[path].write(model.proto.SerializeToString())
        undo.pop_all()
    for path, model in models.items():  # from now on each is the file at its path
        model.path, model._file_bytes, model._inlined, model.external_data.output = path, None, None, None
        model.external_data.files = {_data_path(path).name: _data_path(path)} if model.has_external_data else {}


def _read_proto(path: Path) -> ModelProto:
    """Parse the file, without its external data."""
    if (path / HEAD_FILE).is_file():
        raise InputError(f"{path} is a split model, and this takes one file. Give its head, {path / HEAD_FILE}.")
    with blame(f"Cannot read the model {path}", "Check the path.", OSError):
        if path.stat().st_size >= MAX_FILE_BYTES:
            raise InputError(f"{path} is over 2 GB, more than an ONNX file can hold. Save it with external data.")
        content = path.read_bytes()
    problem = f"{path} is cut short, nested too deeply or not an ONNX model"
    with blame(problem, "Copy or export it again.", DecodeError):
        return ModelProto.FromString(content)


def _data_path(path: Path) -> Path:
    """Return the path of the file that takes the external data of a model saved at `path`."""
    return path.with_name(path.name + ".data")


def _owns_data(path: Path) -> bool:
    """Tell whether the model now at `path` reads the data file that is named after it. Any other such file is not ours."""
    with suppress(InputError, KeyError, ValueError):
        if _data_path(path).is_file():
            tensors = RawModel(_read_proto(path), path).external_tensors()
            return any(DataRange.of(tensor).location == _data_path(path).name for tensor in tensors)
    return False


def _sha256(model: RawModel, content: bytes) -> str:
    digest = hashlib.sha256(content)
    for tensor in model.external_tensors():
        for chunk in model.external_data.chunks(tensor):
            digest.update(chunk)
    return digest.hexdigest()
