"""A fleet's folder: an artifact for each passing chip, a record of each finished one, and the manifests.

A chip's files are first written whole in a staging folder. While the folder holds a finished lot, they wait there until
every chip is done, so a run that stops early leaves that lot as it was.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock, Timeout

from faqonnx.base.errors import InputError, blame
from faqonnx.base.files import check_output, make_folder, written_whole
from faqonnx.base.records import RecordFormat
from faqonnx.chip.faultmap import FaultMap
from faqonnx.graph.model import Model
from faqonnx.release.manifest import Manifest

_MAX_STEM_LETTERS, _MAX_STEM_BYTES = 100, 230  # most file systems take names of 255 bytes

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
    passes_unconverted: bool = False
    accuracy: float | None = None
    drop: float | None = None  # in points
    agreement: float | None = None
    cosine: float | None = None
    artifact: str | None = None
    artifact_sha256: str | None = None
    reason: str | None = None  # why it has not passed
    error: str | None = None  # why it could not be judged
    status: ChipStatus = "error"  # a chip that was converted without data is `unchecked`
    passes_nearest: bool = False
    samples_needed: int | None = None  # to decide an undecided chip
    probe_sqnr_db: float | None = None  # of an unchecked chip's outputs, on made-up inputs
    far_from_original: bool = False  # whether an unchecked chip's outputs are far from the original's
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


@dataclass(frozen=True)
class _Record:
    """What is stored of a finished chip: a digest of the run's settings, and its row."""

    settings: str
    result: ChipResult


def _add_status(record: dict[str, Any]) -> dict[str, Any]:
    """In version 1 a chip could only pass or fail."""
    return record | {"result": record["result"] | {"status": "passed" if record["result"]["passed"] else "failed"}}


_RECORD = RecordFormat(_Record, "Delete it, and the chip is done again.", version=2, migrations={1: _add_status})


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

    def files(self, chip: str) -> list[Path]:
        """The artifact, its external data, its compiled image, and the map that it was made for if that was joined."""
        return [
            self.artifacts / (file_stem(chip) + suffix) for suffix in (".onnx", ".onnx.data", ".image", ".faultmap")
        ]

    def record_path(self, chip: str) -> Path:
        return self.records / f"{file_stem(chip)}.json"

    def record(self, chip: str) -> _Record | None:
        """The chip's record, or None if there is none or it is empty."""
        path = self.record_path(chip)
        with blame(f"Cannot read {path}", _RECORD.remedy, OSError):
            stored = path.read_bytes() if path.exists() else b""
        return _RECORD.loads(stored, str(path)) if stored else None

    def intact_artifact(self, result: ChipResult) -> Model | None:
        """The chip's artifact, if it and its image are the ones that its record names."""
        artifact, _, image, _ = self.files(result.chip)
        with suppress(InputError, OSError):
            if result.image and hashlib.sha256(image.read_bytes()).hexdigest() != result.image_sha256:
                return None
            if result.artifact and (model := Model.load(artifact)).digest() == result.artifact_sha256:
                return model
        return None


class Lot:
    """The folder of one run of `fleet`. `settings` is a digest of all that is the same for every chip."""

    def __init__(self, folder: Path, settings: str) -> None:
        self.folder, self._settings, self._manifest = folder, settings, Manifest(folder)
        self._published = _Shelf(folder, folder / ".records")
        self._staged = _Shelf(folder / ".records" / "staged", folder / ".records" / "staged")

    @classmethod
    @contextmanager
    def open(cls, folder: Path, settings: str) -> Iterator["Lot"]:
        """Only one fleet at a time may work in a folder. The lock ends with its process, however that ends."""
        lot = cls(folder, settings)
        make_folder(lot._staged.records)
        try:
            lock = FileLock(lot._published.records / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise InputError(f"Another fleet is at work in {folder}. Wait for it, or choose another folder.") from error
        with lock:
            yield lot

    def require_room(self, chips: Sequence[str], *, judged: bool, force: bool, inputs: list[Path | None]) -> None:
        """Refuse, before any work, to replace a file that no fleet wrote, or a verdict by no verdict."""
        self._manifest.require_room(force=force, inputs=inputs)
        for chip in chips:
            record = self._published.record(chip)
            if record and record.result.is_judged and not judged and not force:
                raise InputError(
                    f"The lot in {self.folder} was judged on data, and this run would ship its chips unjudged. Give --data"
                    " and a limit, or another folder, or --force."
                )
            # An empty record marks a chip whose files were being moved in.
            ours = bool(record.result.artifact) if record else self._published.record_path(chip).exists()
            artifact, data, image, joined = self._published.files(chip)
            for path in (artifact, data, joined):
                check_output(path, force=force or ours, inputs=inputs)
            check_output(image, force=force or (bool(record.result.image) if record else ours), inputs=inputs)

    def finished(self, chip: ChipResult) -> ChipResult | None:
        """The chip's result from an earlier run with the same settings, if its files are whole."""
        for shelf in (self._staged, self._published):
            record = shelf.record(chip.chip)
            if record and record.settings == self._settings:
                result = record.result
                same = (result.chip, result.faultmap_sha256) == (chip.chip, chip.faultmap_sha256)
                if same and (result.artifact is None or shelf.intact_artifact(result)):
                    if shelf is self._published:
                        self._unstage(chip.chip)
                    return replace(result, faultmap=chip.faultmap)
        self._unstage(chip.chip)
        return None

    def earlier_artifact(self, chip: str) -> Model | None:
        """What an earlier run shipped for this chip, under whatever limits."""
        record = self._published.record(chip)
        return self._published.intact_artifact(record.result) if record else None

    def store(self, result: ChipResult, shipment: Shipment | None) -> ChipResult:
        """Keep a chip's result and what it ships with. Returns the result with those files' names and digests."""
        artifact, _, image, joined = self._staged.files(result.chip)
        if shipment:
            shipment.model.save(artifact, force=True)
            result = replace(result, artifact=artifact.name, artifact_sha256=shipment.model.digest())
        if shipment and shipment.faultmap.joined:
            shipment.faultmap.save(joined, force=True)
        if shipment and shipment.image:
            with written_whole(image) as file:
                file.write(shipment.image)
            result = replace(result, image=image.name, image_sha256=hashlib.sha256(shipment.image).hexdigest())
        with written_whole(self._staged.record_path(result.chip)) as file:
            file.write(_RECORD.dumps(_Record(self._settings, result)).encode())
        if not self.is_finished:
            self._publish(result.chip)
        return result

    def strays(self, results: Sequence[ChipResult]) -> list[str]:
        """The models in the folder that will not be of this run once it is finished."""
        settled = {path.name for result in results if not result.error for path in self._published.files(result.chip)}
        models = [path for pattern in ("*.onnx", "*.onnx.withdrawn*", "*.image") for path in self.folder.glob(pattern)]
        return sorted(path.name for path in models if path.name not in settled)

    def finish(self, results: Sequence[ChipResult], manifest: str) -> None:
        """Put the staged files in place of the earlier lot. No manifest stands while artifacts change."""
        self._manifest.remove()
        for result in results:
            if not result.error and self._staged.record_path(result.chip).exists():
                self._publish(result.chip)
        self._manifest.write(manifest)

    def _publish(self, chip: str) -> None:
        published, staged = self._published.files(chip), self._staged.files(chip)
        with blame(f"Cannot write {published[0]}", "Check the free space and the permissions there.", OSError):
            self._keep_if_precious(chip)
            self._published.record_path(chip).write_bytes(b"")
            for path in published:  # the model first, so that it never stands beside another's data
                path.unlink(missing_ok=True)
            for new, path in zip(reversed(staged), reversed(published), strict=True):
                if new.exists():
                    new.replace(path)
            self._staged.record_path(chip).replace(self._published.record_path(chip))

    def _keep_if_precious(self, chip: str) -> None:
        """Rename, and do not delete, an artifact that someone has replaced, or one that new data leaves undecided."""
        old, new, files = self._published.record(chip), self._staged.record(chip), self._published.files(chip)
        if not old or not new or not old.result.artifact or not files[0].exists():
            return
        if new.result.status == "undecided" or not self._published.intact_artifact(old.result):
            suffixes = (".withdrawn" + f"-{number}" * (number > 1) for number in count(1))
            suffix = next(each for each in suffixes if not files[0].with_name(files[0].name + each).exists())
            for path in filter(Path.exists, files):
                path.replace(path.with_name(path.name + suffix))

    @property
    def is_finished(self) -> bool:
        return self._manifest.exists

    def _unstage(self, chip: str) -> None:
        """Drop what a run with other settings left unfinished."""
        for path in (self._staged.record_path(chip), *self._staged.files(chip)):
            path.unlink(missing_ok=True)
