"""TOML files of settings, whose unknown keys are refused."""

import json
import re
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from faqonnx.base.errors import InputError, blame

if TYPE_CHECKING:
    from pydantic import BaseModel

MAX_BYTES = 1 << 22  # a learned mapping takes up to a kilobyte for each layer
_MOST_KEY_PARTS = 64  # tomllib takes time and memory in the square of a dotted key's length
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MOST_KEY_PARTS}}}""")
_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")  # what pydantic calls a key that it does not know
Schema = TypeVar("Schema", bound="BaseModel")


def read_toml(path: Path, what: str, remedy: str = "Give a TOML file.") -> dict[str, Any]:
    """Read a TOML file. `what` names its purpose in error messages."""
    with blame(f"Cannot read the {what} {path}", remedy, OSError, ValueError, RecursionError):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"The {what} {path} is over {MAX_BYTES >> 20} MiB, which no real one is. Check the path.")
        if _LONG_KEY.search(text := path.read_text(encoding="utf-8-sig")):
            raise ValueError(f"a key has over {_MOST_KEY_PARTS} parts")
        return tomllib.loads(text)


def validated(schema: type[Schema], keys: dict[str, Any], where: str = "") -> Schema:
    """Check the keys against a pydantic model. The error names the first wrong key, with `where` before it."""
    from pydantic import ValidationError  # slow to import

    try:
        return schema.model_validate_json(
            json.dumps(keys, default=str), strict=True
        )  # from JSON, a list may be a tuple
    except ValidationError as invalid:
        errors = invalid.errors()
        error = next((error for error in errors if error["type"] in _UNKNOWN), errors[0])
        key = where + ".".join(str(part + 1 if isinstance(part, int) else part) for part in error["loc"])
        if error["type"] in _UNKNOWN:
            known = (
                f" The keys are {', '.join(schema.model_fields)}." if len(error["loc"]) == 1 else " Check its spelling."
            )
            raise InputError(f"the key {key} is unknown.{known}") from invalid
        reason = error["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(f"{key.rstrip('.')} is not valid. {reason}.") from invalid
