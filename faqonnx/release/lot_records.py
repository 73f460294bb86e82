"""What a lot keeps of each chip: its row of the manifest, its files, and the record by which a rerun knows them."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from faqonnx.base.errors import InputError, blame
from faqonnx.base.records import RecordFormat
from faqonnx.chip.faultmap import FaultMap
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import Provenance

_MAX_STEM_LETTERS, _MAX_STEM_BYTES = 100, 230  # most file systems take names of 255 bytes
# The endings of a chip's files: its artifact, external data, compiled image, and the map that was joined for it.
ARTIFACT, EXTERNAL_DATA, IMAGE, JOINED_MAP = SUFFIXES = ".onnx", ".onnx.data", ".image", ".faultmap"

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


@dataclass(frozen=True)
class Record:
    """What is stored of a finished chip. Before version 3 it had neither `recipe` nor `files`."""

    settings: str  # a digest of all that its result depends on
    result: ChipResult
    recipe: str | None = None  # a digest of the part of that on which its artifact depends
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file that was written, by its suffix


# No result of an earlier version is resumed, so the keys that it lacks may take their defaults.
RECORD = RecordFormat(Record, "Delete it, and the chip is done again.", version=3, migrations={1: dict, 2: dict})


class ChipFiles:
    """One chip's files and record, in a lot or in its staging folder."""

    def __init__(self, chip: str, folder: Path, records: Path) -> None:
        self.paths = {suffix: folder / (file_stem(chip) + suffix) for suffix in SUFFIXES}
        self.record_path = records / f"{file_stem(chip)}.json"

    def record(self) -> Record | None:
        """Read the chip's record. Return None if there is none, or if it is empty."""
        with blame(f"Cannot read {self.record_path}", RECORD.remedy, OSError):
            stored = self.record_path.read_bytes() if self.record_path.exists() else b""
        record = RECORD.loads(stored, str(self.record_path)) if stored else None
        if record and record.result.artifact and not record.files:
            return replace(record, files=self._digests_before_version_3(record.result))
        return record

    def intact(self, record: Record) -> set[str]:
        """Return the suffixes of the files that are still as a fleet wrote them."""
        return {suffix for suffix, path in self.paths.items() if is_unchanged(path, record.files.get(suffix))}

    def artifact(self, result: ChipResult) -> Model | None:
        """Load the artifact of this result, unless it is gone or was changed."""
        with suppress(InputError):
            if (model := Model.load(self.paths[ARTIFACT])).digest() == result.artifact_sha256:
                return model
        return None

    def _digests_before_version_3(self, result: ChipResult) -> dict[str, str]:
        """Those records have one digest for the artifact and its data. The artifact itself has that of the joined map.

        A file that may have been written, but is not known to be unchanged, gets an empty digest.
        """
        intact = []
        if model := self.artifact(result):
            intact += [ARTIFACT, EXTERNAL_DATA] if model.has_external_data else [ARTIFACT]
            with suppress(InputError):
                made = Provenance.read(model)
                if made and made.covers and FaultMap.load(self.paths[JOINED_MAP]).digest == made.faultmap_sha256:
                    intact.append(JOINED_MAP)
        digests = {suffix: file_sha256(path) if suffix in intact else "" for suffix, path in self.paths.items()}
        return digests | {IMAGE: result.image_sha256 or ""}

    def delete(self) -> None:
        for path in (self.record_path, *self.paths.values()):
            path.unlink(missing_ok=True)


def file_stem(chip: str) -> str:
    """The name of a chip's files. One that is too long for a file is cut, and told apart by a digest of the whole."""
    stem = re.sub(r"[^\w.+=@-]+", "_", chip).strip(".") or "_"
    if len(stem) <= _MAX_STEM_LETTERS and len(stem.encode()) <= _MAX_STEM_BYTES:
        return stem
    start = stem.encode()[:80].decode(errors="ignore")
    return f"{start}-{hashlib.sha256(stem.encode()).hexdigest()[:12]}"


def file_sha256(path: Path) -> str:
    with blame(f"Cannot read {path}", "Check its permissions.", OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_unchanged(path: Path, sha256: str | None) -> bool:
    """Whether this is the file that was written with that digest."""
    return bool(sha256) and path.is_file() and not path.is_symlink() and file_sha256(path) == sha256
