"""A campaign's SQLite file. docs/campaigns.md describes its tables."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import MISSING, fields, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from faqonnx.base.errors import InputError, blame
from faqonnx.campaign.injectors.faults import Fault, Flips
from faqonnx.campaign.outcomes import Outcomes
from faqonnx.campaign.settings import SETTINGS, Settings

FILE_NAME = "campaign.sqlite"
_LOCK_SECONDS = 5.0  # the longest wait for another program to let go of the file
_LARGEST_ID = (1 << 63) - 1  # SQLite takes no larger integer
# The columns of the table `faults`, with their defaults. A file may lack those that have one.
_COLUMNS = {field.name: field.default for field in fields(Fault) if field.name != "flips"}
_SUMMED_COLUMNS = ("masked", "sdc_safe", "sdc_critical", "nan", "correct_change")
_TABLES = [
    "CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT)",
    f"CREATE TABLE faults (id INTEGER PRIMARY KEY, {', '.join(map(json.dumps, _COLUMNS))})",
    "CREATE TABLE flips (fault INTEGER, place INTEGER, tensor, shape, mask, PRIMARY KEY (fault, place))",
    "CREATE TABLE results (first_sample INTEGER, fault INTEGER, masked, sdc_safe, sdc_critical, nan, correct_change,"
    " outcomes, predictions, PRIMARY KEY (first_sample, fault))",
    "CREATE INDEX results_by_fault ON results (fault)",
]


class Store:
    """An open campaign file. Columns go by name, so one that another release or a user has added does no harm."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection, self._path = connection, path
        connection.row_factory = sqlite3.Row

    @classmethod
    @contextmanager
    def open(cls, folder: Path, *, create: bool = False) -> Iterator["Store"]:
        """Open the folder's file. Without `create`, the campaign must have begun."""
        path = folder / FILE_NAME
        if not create and not path.is_file():
            raise InputError(f"{folder} holds no campaign. Give the folder that `campaign run` wrote.")
        remedy = "Check the disk, close any other program that is using it, and run the command again."
        with (
            blame(f"Cannot use {path}", remedy, sqlite3.Error),
            closing(sqlite3.connect(path, timeout=_LOCK_SECONDS)) as connection,
        ):
            store = cls(connection, path)
            if store.version:
                SETTINGS.require_known(store.version, str(path))
            elif not create:
                raise InputError(f"The campaign in {folder} has not begun. Run it again.")
            yield store

    @classmethod
    def settings_in(cls, folder: Path) -> Settings | None:
        """Return the settings of the folder's campaign, or None if there is none yet. Nothing is made."""
        if not (folder / FILE_NAME).is_file():
            return None
        with cls.open(folder, create=True) as store:
            return store.settings if store.version else None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Write through SQLite's log, so that readers hold nothing up.

        A kill loses nothing this way, and a power cut only the last results.
        """
        self._connection.execute("PRAGMA journal_mode = WAL")
        self._connection.execute("PRAGMA synchronous = NORMAL")
        yield
        # One plain file opens on a read-only disk too. A reader prevents that, and the results are safe without it.
        self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        with self._unless_locked():
            self._connection.execute("PRAGMA journal_mode = DELETE")

    @contextmanager
    def _unless_locked(self) -> Iterator[None]:
        """Make a change that can be done without, and do not wait for it."""
        self._connection.execute("PRAGMA busy_timeout = 0")
        with suppress(sqlite3.OperationalError):
            yield
        self._connection.execute(f"PRAGMA busy_timeout = {_LOCK_SECONDS * 1000:.0f}")

    @property
    def version(self) -> int:
        """The format's version, or 0 for a campaign that has not begun."""
        return int(self._connection.execute("PRAGMA user_version").fetchone()[0])

    @property
    def settings(self) -> Settings:
        """The settings of a campaign that has begun, as the present format has them."""
        rows = self._connection.execute("SELECT key, value FROM settings").fetchall()
        try:
            keys = {row["key"]: json.loads(row["value"]) for row in rows}
        except (ValueError, TypeError) as error:
            raise SETTINGS.damaged(str(self._path), "a setting is not JSON") from error
        return SETTINGS.load(keys, version=self.version, where=str(self._path))

    def update(self, settings: Settings) -> None:
        """Store changed settings and bring an older file up to the present format, unless a reader is in the way."""
        if settings != self.settings or self.version != SETTINGS.version:
            with self._unless_locked(), self._connection:
                self._write_settings(settings)

    def begin(self, settings: Settings, faults: list[Fault]) -> None:
        """Make the tables, and store the settings and the faults, all in one transaction."""
        with self._connection as connection:
            for statement in ("BEGIN", *_TABLES):
                connection.execute(statement)
            self._write_faults(settings, faults)

    def end_round(self, settings: Settings, more: list[Fault]) -> None:
        """Store that the faults so far have been judged, and those of the next round, in one transaction."""
        with self._connection:
            self._write_faults(replace(settings, judged=settings.faults, faults=settings.faults + len(more)), more)

    def _write_faults(self, settings: Settings, faults: list[Fault]) -> None:
        """Store the settings, and the last so many of the faults that they count."""
        self._write_settings(settings)
        numbered = list(enumerate(faults, settings.faults - len(faults)))
        rows = ({"id": number} | {name: getattr(fault, name) for name in _COLUMNS} for number, fault in numbered)
        self._insert("faults", rows)
        flips = (
            {"fault": number, "place": place, "tensor": each.tensor}
            | {"shape": json.dumps(each.shape), "mask": each.packed}
            for number, fault in numbered
            for place, each in enumerate(fault.flips)
        )
        self._insert("flips", flips)

    def _write_settings(self, settings: Settings) -> None:
        rows = [{"key": key, "value": json.dumps(value)} for key, value in SETTINGS.keys(settings).items()]
        self._insert("settings", rows, conflict="REPLACE")
        self._connection.execute(f"PRAGMA user_version = {SETTINGS.version}")

    def fault(self, number: int) -> Fault:
        query = f"SELECT {self._fault_columns} FROM faults WHERE id = ?"
        row = self._connection.execute(query, (number,)).fetchone() if 0 <= number <= _LARGEST_ID else None
        if row is None:
            raise InputError(f"There is no fault {number}. Give an id from 0 to {self.settings.faults - 1}.")
        query = "SELECT tensor, shape, mask FROM flips WHERE fault = ? ORDER BY place"
        flips = tuple(
            Flips(tensor=tensor, shape=tuple(json.loads(shape)), packed=mask)
            for tensor, shape, mask in self._connection.execute(query, (number,))
        )
        return Fault(**dict(row), flips=flips)

    @cached_property
    def _fault_columns(self) -> str:
        """The columns of `faults` to select: every required one, and the optional ones that this file has."""
        present = {row["name"] for row in self._connection.execute("PRAGMA table_info(faults)")}
        return ", ".join(f'faults."{name}"' for name in _COLUMNS if name in present or _COLUMNS[name] is MISSING)

    def waiting(self, first_sample: int) -> list[int]:
        """Return the faults that have not met the shard which starts at this sample."""
        query = "SELECT id FROM faults WHERE id NOT IN (SELECT fault FROM results WHERE first_sample = ?) ORDER BY id"
        return [number for (number,) in self._connection.execute(query, (first_sample,))]

    def add(self, first_sample: int, results: Mapping[int, Outcomes]) -> None:
        """Store what each of these faults, by its id, did to the shard which starts at this sample."""
        rows = (
            {
                "first_sample": first_sample,
                "fault": number,
                **outcomes.counts(),
                "correct_change": outcomes.correct_change,
                "outcomes": outcomes.codes.tobytes(),
                "predictions": outcomes.predictions.astype("<i4").tobytes(),
            }
            for number, outcomes in results.items()
        )
        with self._connection:
            self._insert("results", rows, conflict="IGNORE")

    def pairs_done(self) -> int:
        """Count the pairs of a fault and a sample whose outcome is stored."""
        return int(self._connection.execute("SELECT total(length(outcomes)) FROM results").fetchone()[0])

    def outcomes(self, number: int) -> Outcomes | None:
        query = "SELECT outcomes, predictions, correct_change FROM results WHERE fault = ? ORDER BY first_sample"
        parts = [
            Outcomes(np.frombuffer(codes, np.uint8), np.frombuffer(classes, "<i4"), change)
            for codes, classes, change in self._connection.execute(query, (number,))
        ]
        return Outcomes.joined(parts) if parts else None

    def totals(self) -> list[dict[str, Any]]:
        """Return a row for each fault that has met every sample: its columns, and the sums of its results."""
        sums = ", ".join(f"sum(results.{name}) AS {name}" for name in _SUMMED_COLUMNS)
        query = (
            f"SELECT faults.id, {self._fault_columns}, {sums} FROM faults JOIN results ON results.fault = faults.id"
            " GROUP BY faults.id HAVING sum(length(results.outcomes)) = ?"
        )
        return [
            {"id": None} | _COLUMNS | dict(row) for row in self._connection.execute(query, (self.settings.samples,))
        ]

    def _insert(self, table: str, rows: Iterable[dict[str, Any]], conflict: str = "ABORT") -> None:
        """Insert rows that all have the same keys, which name the columns."""
        if first := next(rows := iter(rows), None):
            names, values = ", ".join(f'"{name}"' for name in first), ", ".join(f":{name}" for name in first)
            statement = f"INSERT OR {conflict} INTO {table} ({names}) VALUES ({values})"
            self._connection.executemany(statement, chain([first], rows))
