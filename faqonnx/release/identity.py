"""What a fleet's results depend on. It is found by walking the options, so a new option needs no entry here."""

import hashlib
import os
from dataclasses import fields, is_dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from faqonnx import __version__
from faqonnx.base.digests import settings_digest
from faqonnx.base.errors import blame

_LIBRARIES = ("numpy", "onnx", "scipy")


def identity(*values: Any) -> str:
    """Return a digest of these values and of the software that works on them.

    A dataclass counts by all its fields, and a Path by the content of its file. A function does not count, since what
    it reads cannot be known: the caller must run it again, or give what it returned.
    """
    software = [__version__, onnxruntime.__version__, *map(version, _LIBRARIES)]
    return settings_digest([software, _content(values)])


def file_sha256(path: Path) -> str:
    with blame(f"Cannot read {path}", "Check its permissions.", OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_among(*values: Any) -> list[Path]:
    """Return the files that these values name, or that the values in any list among them do."""
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [
        Path(each) for some in lists for each in some if isinstance(each, str | os.PathLike) and Path(each).is_file()
    ]


def _content(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, Path):
        return file_sha256(value) if value.is_file() else str(value)
    if callable(value):
        return None
    if is_dataclass(value):
        return {field.name: _content(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {key: _content(entry) for key, entry in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, list | tuple):
        return [_content(entry) for entry in value]
    return value if isinstance(value, str | int | float) else repr(value)
