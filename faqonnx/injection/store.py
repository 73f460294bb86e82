"""A campaign's SQLite file. docs/campaigns.md describes its tables."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from faqonnx.errors import InputError, blame
from faqonnx.injection.faults import Fault, Flips
from faqonnx.injection.outcomes import Outcomes

FORMAT_VERSION = 1
FILE_NAME = "campaign.sqlite"
_COLUMNS = [field.name for field in fields(Fault) if field.name != "flips"]
_TABLES = [
    "CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT)",
    f"CREATE TABLE faults (id INTEGER PRIMARY KEY, {', '.join(map(json.dumps, _COLUMNS))})",
    "CREATE TABLE flips (fault INTEGER, place INTEGER, tensor, shape, mask, PRIMARY KEY (fault, place))",
    "CREATE TABLE results (first_sample INTEGER, fault INTEGER, masked, sdc_safe, sdc_critical, nan, correct_change,"
    " outcomes, predictions, PRIMARY KEY (first_sample, fault))",
    "CREATE INDEX results_by_fault ON results (fault)",
]


class Store:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    @classmethod
    @contextmanager
    def open(cls, folder: Path, *, create: bool = False) -> Iterator["Store"]:
        path = folder / FILE_NAME
        if not create and not path.is_file():
            raise InputError(f"{folder} holds no campaign. Give the folder that `campaign run` wrote.")
        with (
            blame(f"Cannot use {path}", "Check the disk, and that no other run is using it.", sqlite3.Error),
            closing(sqlite3.connect(path)) as connection,
        ):
            version = connection.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT_VERSION:
                raise InputError(f"{path} was written by a later faqonnx. Upgrade faqonnx to read it.")
            if not version and not create:
                raise InputError(f"The campaign in {folder} has not begun. Run it again.")
            if create:  # a kill loses nothing this way, and a power cut only the last results
                connection.execute("PRAGMA journal_mode = WAL")
                connection.execute("PRAGMA synchronous = NORMAL")
            yield cls(connection)
            if create:
                connection.execute("PRAGMA journal_mode = DELETE")  # one plain file, which opens on a read-only disk

    @property
    def settings(self) -> dict[str, Any]:
        """Empty for a campaign that has not begun."""
        if not self._connection.execute("PRAGMA user_version").fetchone()[0]:
            return {}
        return {key: json.loads(value) for key, value in self._connection.execute("SELECT * FROM settings")}

    def begin(self, settings: dict[str, Any], faults: list[Fault]) -> None:
        with self._connection as connection:
            for statement in ("BEGIN", *_TABLES, f"PRAGMA user_version = {FORMAT_VERSION}"):
                connection.execute(statement)
            connection.executemany(
                "INSERT INTO settings VALUES (?, ?)", [(key, json.dumps(value)) for key, value in settings.items()]
            )
            rows = ((number, *astuple(replace(fault, flips=()))[:-1]) for number, fault in enumerate(faults))
            connection.executemany(f"INSERT INTO faults VALUES ({', '.join('?' * (len(_COLUMNS) + 1))})", rows)
            flips = (
                (number, place, each.tensor, json.dumps(each.shape), each.packed)
                for number, fault in enumerate(faults)
                for place, each in enumerate(fault.flips)
            )
            connection.executemany("INSERT INTO flips VALUES (?, ?, ?, ?, ?)", flips)

    def fault(self, number: int) -> Fault:
        row = self._connection.execute("SELECT * FROM faults WHERE id = ?", (number,)).fetchone()
        if row is None:
            raise InputError(f"There is no fault {number}. Give an id from 0 to {self.settings['faults'] - 1}.")
        flips = self._connection.execute(
            "SELECT tensor, shape, mask FROM flips WHERE fault = ? ORDER BY place", (number,)
        )
        return replace(
            Fault(*row[1:]), flips=tuple(Flips(tensor, tuple(json.loads(shape)), mask) for tensor, shape, mask in flips)
        )

    def waiting(self, first_sample: int) -> list[int]:
        """The faults that have not met the shard which starts at this sample."""
        query = "SELECT id FROM faults WHERE id NOT IN (SELECT fault FROM results WHERE first_sample = ?) ORDER BY id"
        return [number for (number,) in self._connection.execute(query, (first_sample,))]

    def add(self, first_sample: int, results: Iterable[tuple[int, Outcomes]]) -> None:
        with self._connection as connection:
            for number, outcomes in results:
                figures = *outcomes.counts().values(), outcomes.correct_change
                blobs = outcomes.codes.tobytes(), outcomes.predictions.astype("<i4").tobytes()
                connection.execute(
                    "INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    (first_sample, number, *figures, *blobs),
                )

    def pairs_done(self) -> int:
        return int(self._connection.execute("SELECT total(length(outcomes)) FROM results").fetchone()[0])

    def outcomes(self, number: int) -> Outcomes | None:
        query = "SELECT outcomes, predictions, correct_change FROM results WHERE fault = ? ORDER BY first_sample"
        parts = [
            Outcomes(np.frombuffer(codes, np.uint8), np.frombuffer(classes, "<i4"), change)
            for codes, classes, change in self._connection.execute(query, (number,))
        ]
        return Outcomes.joined(parts) if parts else None

    def totals(self) -> list[dict[str, Any]]:
        """A row for each fault that has met every sample."""
        sums = ", ".join(
            f"sum({name}) AS {name}" for name in ("masked", "sdc_safe", "sdc_critical", "nan", "correct_change")
        )
        cursor = self._connection.execute(
            f"SELECT faults.*, {sums} FROM faults JOIN results ON fault = id GROUP BY id HAVING sum(length(outcomes)) = ?",
            (self.settings["samples"],),
        )
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor]
