"""A fleet's folder: an artifact for each passing chip, a record of each finished one, and the manifests.

A chip's files are first written whole in a staging folder. While the folder holds a finished lot, they wait there until
every chip is done, so a run that stops early leaves that lot as it was.

A record has the digest of each file that was written for its chip. Only a file that still has that digest is ever
deleted. Any other is left where it is, or renamed if its name is needed.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock, Timeout

from faqonnx import __version__
from faqonnx.base.errors import InputError, blame
from faqonnx.base.files import make_folder, written_whole
from faqonnx.base.records import RecordFormat
from faqonnx.chip.faultmap import FaultMap
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import Provenance
from faqonnx.release.identity import file_sha256
from faqonnx.release.lot_files import Inputs, is_taken, is_unchanged, withdraw
from faqonnx.release.manifest import Manifest

_MAX_STEM_LETTERS, _MAX_STEM_BYTES = 100, 230  # most file systems take names of 255 bytes
# The endings of a chip's files: its artifact, external data, compiled image, and the map that was joined for it.
ARTIFACT, EXTERNAL_DATA, IMAGE, JOINED_MAP = _SUFFIXES = ".onnx", ".onnx.data", ".image", ".faultmap"

ChipStatus = Literal["passed", "failed", "undecided", "unchecked", "error"]


@dataclass(frozen=True)
class ChipResult:
    """One row of the manifest."""

    chip: str
    faultmap: str
    faultmap_sha256: str | None = None
    rate: float | None = None
    passed: bool = False
    method: str | None = None
    passes_unconverted: bool | None = False  # None if only a compiled image could show it
    accuracy: float | None = None
    drop: float | None = None  # in points
    agreement: float | None = None
    cosine: float | None = None
    artifact: str | None = None
    artifact_sha256: str | None = None
    reason: str | None = None  # why it has not passed
    error: str | None = None  # why it could not be judged
    status: ChipStatus = "error"  # a chip that was converted without data is `unchecked`
    passes_nearest: bool | None = False
    samples_needed: int | None = None  # to decide an undecided chip
    probe_sqnr_db: float | None = None  # of the outputs on made-up inputs, unless it was calibrated
    far_from_original: bool = False  # whether its outputs are far from the original's, where no data judged it
    voltage: float | None = None  # the lowest at which it passes, if its maps have voltages
    protected: str | None = None  # the layers that were chosen within a budget, with commas between them
    image: str | None = None  # the artifact as it was compiled and checked
    image_sha256: str | None = None
    figures: dict[str, float | None] = field(default_factory=dict)  # all of its task's, by name

    @property
    def is_judged(self) -> bool:
        """Whether it was judged on data. A chip may fail without any, by its cells or its image."""
        return self.passed or bool(self.figures) or self.agreement is not None or self.cosine is not None


class Shipment(NamedTuple):
    """What ships with a chip: its artifact, and the file that the compiler made of that, if there is a compiler."""

    model: Model
    image: bytes | None
    faultmap: FaultMap


class Earlier(NamedTuple):
    """The artifact that an earlier run shipped for a chip, under whatever limits."""

    model: Model
    result: ChipResult
    has_same_recipe: bool


class Entry(NamedTuple):
    """One chip, as this run wants it in the lot."""

    chip: str
    recipe: str  # a digest of all that its artifact depends on
    settings: str  # a digest of all that its verdict depends on
    suffixes: set[str]  # of the files that it gets if it ships


@dataclass(frozen=True)
class _Record:
    """What is stored of a finished chip. Before version 3 it had neither `recipe` nor `files`."""

    settings: str
    result: ChipResult
    recipe: str | None = None
    files: dict[str, str] | None = None  # the SHA-256 of each file that was written, by its suffix


def _add_status(record: dict[str, Any]) -> dict[str, Any]:
    """In version 1 a chip could only pass or fail."""
    return record | {"result": record["result"] | {"status": "passed" if record["result"]["passed"] else "failed"}}


_RECORD = RecordFormat(
    _Record, "Delete it, and the chip is done again.", version=3, migrations={1: _add_status, 2: dict}
)


def file_stem(chip: str) -> str:
    """The name of a chip's files. One that is too long for a file is cut, and told apart by a digest of the whole."""
    stem = re.sub(r"[^\w.+=@-]+", "_", chip).strip(".") or "_"
    if len(stem) <= _MAX_STEM_LETTERS and len(stem.encode()) <= _MAX_STEM_BYTES:
        return stem
    start = stem.encode()[:80].decode(errors="ignore")
    return f"{start}-{hashlib.sha256(stem.encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class _Shelf:
    """A place for chips' artifacts and records: the lot itself, or its staging folder."""

    artifacts: Path
    records: Path

    def files(self, chip: str) -> dict[str, Path]:
        """The paths that a chip's files may have, by their suffixes."""
        return {suffix: self.artifacts / (file_stem(chip) + suffix) for suffix in _SUFFIXES}

    def record_path(self, chip: str) -> Path:
        return self.records / f"{file_stem(chip)}.json"

    def record(self, chip: str) -> _Record | None:
        """The chip's record, or None if there is none or it is empty."""
        path = self.record_path(chip)
        with blame(f"Cannot read {path}", _RECORD.remedy, OSError):
            stored = path.read_bytes() if path.exists() else b""
        return _RECORD.loads(stored, str(path)) if stored else None

    def intact(self, chip: str) -> set[str]:
        """The suffixes of the chip's files that are still as a fleet wrote them."""
        record, paths = self.record(chip), self.files(chip)
        if record is None:
            return set()
        if record.files is None:
            return _intact_before_version_3(record.result, paths)
        return {suffix for suffix, path in paths.items() if is_unchanged(path, record.files.get(suffix))}


def _intact_before_version_3(result: ChipResult, paths: dict[str, Path]) -> set[str]:
    """Those records have one digest for the artifact and its data. The artifact itself has that of the joined map."""
    intact = {IMAGE} if is_unchanged(paths[IMAGE], result.image_sha256) else set()
    with suppress(InputError):
        if (model := Model.load(paths[ARTIFACT])).digest() == result.artifact_sha256:
            intact |= {ARTIFACT, EXTERNAL_DATA} if model.has_external_data else {ARTIFACT}
            record = Provenance.read(model)
            if record and record.covers and FaultMap.load(paths[JOINED_MAP]).digest == record.faultmap_sha256:
                intact.add(JOINED_MAP)
    return intact


class Lot:
    """The folder of one run of `fleet`. `inputs` are the files that the run reads, which stay where they are."""

    def __init__(self, folder: Path, inputs: Inputs) -> None:
        self.folder, self._inputs = folder, inputs
        self._published = _Shelf(folder, folder / ".records")
        self._staged = _Shelf(folder / ".records" / "staged", folder / ".records" / "staged")
        self._manifest = Manifest(folder, self._published.records / "manifests.sha256")

    @classmethod
    @contextmanager
    def open(cls, folder: Path, inputs: Inputs) -> Iterator["Lot"]:
        """Only one fleet at a time may work in a folder. The lock ends with its process, however that ends."""
        lot = cls(folder, inputs)
        make_folder(lot._staged.records)
        try:
            lock = FileLock(lot._published.records / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise InputError(f"Another fleet is at work in {folder}. Wait for it, or choose another folder.") from error
        with lock:
            yield lot

    @property
    def is_finished(self) -> bool:
        return self._manifest.exists

    def require_room(self, entries: Sequence[Entry], *, judged: bool, force: bool) -> None:
        """Refuse, before any work, to take the name of a file that no fleet wrote, or to replace a verdict by none."""
        self._manifest.require_room(self._inputs, force=force)
        for entry in entries:
            record, paths = self._published.record(entry.chip), self._published.files(entry.chip)
            if record and record.result.is_judged and not judged and not force:
                raise InputError(
                    f"The lot in {self.folder} was judged on data, and this run would ship its chips unjudged. Give --data"
                    " and a limit, or another folder, or --force."
                )
            # Where a fleet did write a file, one that was edited since is withdrawn without asking.
            for suffix in entry.suffixes:
                was_written = record and (record.result.artifact if record.files is None else suffix in record.files)
                self._inputs.require_room(paths[suffix], may_move=force or bool(was_written))

    def finished(self, entry: Entry) -> ChipResult | None:
        """The chip's result from an earlier run with the same settings, if its files are as that run left them."""
        for shelf in (self._staged, self._published):
            record, paths = shelf.record(entry.chip), shelf.files(entry.chip)
            if record and record.settings == entry.settings and not record.result.error:
                present = {suffix for suffix in entry.suffixes if is_taken(paths[suffix])}
                if present == set(record.files or ()) == shelf.intact(entry.chip):
                    return record.result
            self._unstage(entry.chip)
        return None

    def earlier(self, entry: Entry) -> Earlier | None:
        """What an earlier run shipped for this chip, if nobody has changed it."""
        record, paths = self._published.record(entry.chip), self._published.files(entry.chip)
        with suppress(InputError):
            if record and (model := Model.load(paths[ARTIFACT])).digest() == record.result.artifact_sha256:
                made = Provenance.read(model)  # an artifact that was kept from an earlier release is not today's
                is_current = made is not None and made.version == __version__
                return Earlier(model, record.result, is_current and record.recipe == entry.recipe)
        return None

    def store(self, entry: Entry, result: ChipResult, shipment: Shipment | None) -> ChipResult:
        """Keep a chip's result and what it ships with. Returns the result with those files' names and digests."""
        self._unstage(entry.chip)
        paths = self._staged.files(entry.chip)
        if shipment:
            shipment.model.save(paths[ARTIFACT])
            result = replace(result, artifact=paths[ARTIFACT].name, artifact_sha256=shipment.model.digest())
        if shipment and shipment.faultmap.joined:
            shipment.faultmap.save(paths[JOINED_MAP])
        if shipment and shipment.image:
            with written_whole(paths[IMAGE]) as file:
                file.write(shipment.image)
            result = replace(result, image=paths[IMAGE].name, image_sha256=file_sha256(paths[IMAGE]))
        files = {suffix: file_sha256(path) for suffix, path in paths.items() if path.exists()}
        with written_whole(self._staged.record_path(entry.chip)) as file:
            file.write(_RECORD.dumps(_Record(entry.settings, result, entry.recipe, files)).encode())
        if not self.is_finished:
            self._publish(entry)
        return result

    def finish(self, entries: Sequence[Entry], manifest: str) -> None:
        """Put the staged files in place of the earlier lot. No manifest stands while artifacts change."""
        self._manifest.remove()
        for entry in entries:
            self._publish(entry)
        self._manifest.write(manifest)

    def strays(self, entries: Sequence[Entry]) -> list[str]:
        """The models, images and maps in the finished lot's folder that are not of this run."""
        records = {entry.chip: self._published.record(entry.chip) for entry in entries}
        ours = {file_stem(chip) + suffix for chip, record in records.items() if record for suffix in record.files or ()}
        patterns = (f"*{ARTIFACT}", f"*{IMAGE}", f"*{JOINED_MAP}", "*.withdrawn*")
        return sorted({path.name for pattern in patterns for path in self.folder.glob(pattern)} - ours)

    def _publish(self, entry: Entry) -> None:
        """Move the chip's staged files into the lot, if it has any.

        The old files go first and the new model comes last, so that it never stands beside another's data. In between
        the record changes, so that every file is named by the record that stands if the run is killed.
        """
        if (new := self._staged.record(entry.chip)) is None:
            return
        published, staged = self._published.files(entry.chip), self._staged.files(entry.chip)
        intact = self._published.intact(entry.chip)
        ours = [path for suffix, path in published.items() if suffix in intact and path not in self._inputs]
        in_the_way = [published[suffix] for suffix in entry.suffixes - intact if is_taken(published[suffix])]
        with blame(f"Cannot write {published[ARTIFACT]}", "Check the free space and the permissions there.", OSError):
            # An artifact that was not shown to be bad may already be in use, so it is not deleted.
            if in_the_way or new.result.status in ("undecided", "error"):
                withdraw([*ours, *in_the_way])
            for path in ours:
                path.unlink(missing_ok=True)
            self._staged.record_path(entry.chip).replace(self._published.record_path(entry.chip))
            for suffix in reversed(_SUFFIXES):
                if staged[suffix].exists():
                    staged[suffix].replace(published[suffix])

    def _unstage(self, chip: str) -> None:
        """Drop what a run with other settings left unfinished."""
        for path in (self._staged.record_path(chip), *self._staged.files(chip).values()):
            path.unlink(missing_ok=True)
