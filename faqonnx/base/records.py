"""Stored records: JSON objects with a schema, a version, and a migration from each earlier version.

The schema is a dataclass. A field with a default is an optional key, and keys that it does not know are ignored, so
adding an optional key needs no new version. Any other change raises the version and adds a migration.

Types are checked with msgspec. Nearly every command reads a record, and pydantic takes ten times as long to import.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Generic, TypeVar, cast

import msgspec

from faqonnx.base.errors import InputError

Record = TypeVar("Record")
Migration = Callable[[dict[str, Any]], dict[str, Any]]
VERSION_KEY = "format"


@dataclass(frozen=True)
class RecordFormat(Generic[Record]):
    """How one kind of record is stored. `migrations[n]` turns the keys of version n into those of version n + 1."""

    schema: type[Record]
    remedy: str  # what the user can do about a damaged record
    version: int = 1
    migrations: Mapping[int, Migration] = field(default_factory=dict)

    def __post_init__(self) -> None:
        assert sorted(self.migrations) == list(range(1, self.version)), "each earlier version needs a migration"

    def keys(self, record: Record) -> dict[str, Any]:
        """Return the record's keys, without the version."""
        return asdict(cast(Any, record))

    def dumps(self, record: Record) -> str:
        """Return the record as JSON, with the version under the key `format`."""
        return json.dumps({VERSION_KEY: self.version, **self.keys(record)})

    def loads(self, text: str | bytes, where: str) -> Record:
        """Read what `dumps` wrote, in this or an earlier release. `where` names the record in a message."""
        try:
            keys = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(where, "it is not JSON") from error
        if not isinstance(keys, dict):
            raise self.damaged(where, "it is no JSON object")
        return self.load(keys, version=keys.get(VERSION_KEY), where=where)

    def load(self, keys: Mapping[str, Any], *, version: Any, where: str) -> Record:
        """Migrate the keys of a record of this version, and check them against the schema."""
        self.require_known(version, where)
        try:
            for older in range(version, self.version):
                keys = self.migrations[older](dict(keys))
            return msgspec.convert(keys, self.schema)
        except KeyError as error:
            raise self.damaged(where, f"the key {error.args[0]} is missing") from error
        except (msgspec.ValidationError, ValueError, TypeError) as error:
            cause = re.sub(r"Object missing required field `(\w+)`", r"the key \1 is missing", str(error))
            raise self.damaged(where, cause) from error

    def require_known(self, version: Any, where: str) -> None:
        """Raise an error unless this release can read that version."""
        if type(version) is not int or version < 1:
            raise self.damaged(where, "it has no version")
        if version > self.version:
            raise InputError(
                f"{where} was written by a later faqonnx, in version {version} of its format; this one reads up to"
                f" version {self.version}. Upgrade faqonnx to read it."
            )

    def damaged(self, where: str, cause: str) -> InputError:
        return InputError(f"{where} is damaged ({cause}). {self.remedy}")
