"""A fleet's folder: an artifact for each passing chip, a record of each finished one, and the manifests.

A chip's files are first written whole in a staging folder. While the folder holds a finished lot, they wait there until
every chip is done, so a run that stops early leaves that lot as it was.

A record has the digest of each file that was written for its chip. Only a file that still has that digest is ever
deleted. Any other is left where it is, or renamed if its name is needed.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from faqonnx import __version__
from faqonnx.base.digests import settings_digest
from faqonnx.base.errors import InputError, blame
from faqonnx.base.files import make_folder, written_whole
from faqonnx.base.tables import csv_bytes
from faqonnx.chip.faultmap import FaultMap
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import Provenance
from faqonnx.release.lot_records import (
    ARTIFACT,
    IMAGE,
    JOINED_MAP,
    RECORD,
    ChipFiles,
    ChipResult,
    Record,
    file_sha256,
    is_unchanged,
)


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

    published: ChipFiles
    staged: ChipFiles
    suffixes: set[str]  # of the files that it gets if it ships
    recipe: str  # as in its `Record`
    settings: str


class Lot:
    """The folder of one run of `fleet`. `inputs` are the files that the run reads, which stay where they are."""

    def __init__(self, folder: Path, inputs: Iterable[Path]) -> None:
        self.folder, self._records, self._staging = folder, folder / ".records", folder / ".records" / "staged"
        self._inputs = {_file_id(path) for path in inputs}
        self._manifests = folder / "manifest.json", folder / "manifest.csv"
        self._manifest_digests = self._records / "manifests.sha256"
        self.entries: list[Entry] = []

    def add(self, chip: str, suffixes: set[str], recipe: str, judging: str) -> None:
        """List a chip, with digests of all that its artifact depends on, and of what else its verdict does."""
        published, staged = ChipFiles(chip, self.folder, self._records), ChipFiles(chip, self._staging, self._staging)
        self.entries.append(Entry(published, staged, suffixes, recipe, settings_digest([recipe, judging])))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Only one fleet at a time may work in a folder. The lock ends with its process, however that ends."""
        make_folder(self._staging)
        try:
            lock = FileLock(self._records / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise InputError(
                f"Another fleet is at work in {self.folder}. Wait for it, or choose another folder."
            ) from error
        with lock:
            yield

    @property
    def is_finished(self) -> bool:
        return any(path.exists() for path in self._manifests)

    def require_room(self, *, judged: bool, force: bool) -> None:
        """Refuse, before any work, to take the name of a file that no fleet wrote, or to replace a verdict by none."""
        for path in self._manifests:
            self._require_name(path, may_move=force or self._is_our_manifest(path) or self._is_early_manifest(path))
        for entry in self.entries:
            record = entry.published.record()
            if record and record.result.is_judged and not judged and not force:
                raise InputError(
                    f"The lot in {self.folder} was judged on data, and this run would ship its chips unjudged. Give --data"
                    " and a limit, or another folder, or --force."
                )
            # Where a fleet did write a file, one that was edited since is withdrawn without asking.
            for suffix in entry.suffixes:
                self._require_name(
                    entry.published.paths[suffix], may_move=force or bool(record and suffix in record.files)
                )

    def finished(self, entry: Entry) -> ChipResult | None:
        """Return the chip's result from an earlier run with the same settings, if its files are as that run left them."""
        for files in (entry.staged, entry.published):
            if (record := files.record()) and record.settings == entry.settings and not record.result.error:
                present = {suffix for suffix in entry.suffixes if lexists(files.paths[suffix])}
                if present == set(record.files) == files.intact(record):
                    return record.result
            entry.staged.delete()  # what a run with other settings left unfinished
        return None

    def earlier(self, entry: Entry) -> Earlier | None:
        """Return what an earlier run shipped for this chip, if nobody has changed it."""
        if not (record := entry.published.record()) or not (model := entry.published.artifact(record.result)):
            return None
        with suppress(InputError):
            made = Provenance.read(model)  # an artifact that was kept from an earlier release is not today's
            return Earlier(
                model, record.result, bool(made and made.version == __version__ and record.recipe == entry.recipe)
            )
        return None

    def store(self, entry: Entry, result: ChipResult, shipment: Shipment | None) -> ChipResult:
        """Keep a chip's result and what it ships with. Returns the result with those files' names and digests."""
        entry.staged.delete()
        paths = entry.staged.paths
        if shipment:
            shipment.model.save(paths[ARTIFACT])
            result = replace(result, artifact=paths[ARTIFACT].name, artifact_sha256=shipment.model.digest())
        if shipment and shipment.faultmap.joined:
            shipment.faultmap.save(paths[JOINED_MAP])
        if shipment and shipment.image:
            _write(paths[IMAGE], shipment.image)
            result = replace(result, image=paths[IMAGE].name, image_sha256=file_sha256(paths[IMAGE]))
        files = {suffix: file_sha256(path) for suffix, path in paths.items() if path.exists()}
        _write(entry.staged.record_path, RECORD.dumps(Record(entry.settings, result, entry.recipe, files)).encode())
        if not self.is_finished:
            self._publish(entry)
        return result

    def finish(self, manifest: str) -> None:
        """Put the staged files in place of the earlier lot. No manifest stands while artifacts change."""
        for path in filter(self._is_our_manifest, reversed(self._manifests)):
            path.unlink()
        _withdraw([path for path in reversed(self._manifests) if lexists(path)])
        for entry in self.entries:
            self._publish(entry)
        contents = manifest.encode(), _as_csv(json.loads(manifest))
        _write(self._manifest_digests, " ".join(hashlib.sha256(each).hexdigest() for each in contents).encode())
        for path, content in zip(self._manifests, contents, strict=True):
            _write(path, content)

    def strays(self) -> list[str]:
        """Return the models, images and maps in the finished lot's folder that are not of this run."""
        records = ((entry.published.paths, entry.published.record()) for entry in self.entries)
        ours = {paths[suffix].name for paths, record in records if record for suffix in record.files}
        patterns = (f"*{ARTIFACT}", f"*{IMAGE}", f"*{JOINED_MAP}", "*.withdrawn*")
        return sorted({path.name for pattern in patterns for path in self.folder.glob(pattern)} - ours)

    def _publish(self, entry: Entry) -> None:
        """Move the chip's staged files into the lot, if it has any.

        The old files go first and the new model comes last, so that it never stands beside another's data. In between
        the record changes, so that every file is named by the record that stands if the run is killed.
        """
        if (new := entry.staged.record()) is None:
            return
        paths, old = entry.published.paths, entry.published.record()
        intact = entry.published.intact(old) if old else set()
        ours = [path for suffix, path in paths.items() if suffix in intact and not self._is_input(path)]
        in_the_way = [paths[suffix] for suffix in entry.suffixes - intact if lexists(paths[suffix])]
        with blame(f"Cannot write {paths[ARTIFACT]}", "Check the free space and the permissions there.", OSError):
            # An artifact that was not shown to be bad may already be in use, so it is not deleted.
            if in_the_way or new.result.status in ("undecided", "error"):
                _withdraw([*ours, *in_the_way])
            for path in ours:
                path.unlink(missing_ok=True)
            entry.staged.record_path.replace(entry.published.record_path)
            for suffix, staged in reversed(entry.staged.paths.items()):
                if staged.exists():
                    staged.replace(paths[suffix])

    def _is_input(self, path: Path) -> bool:
        """Whether the run reads this file, under whatever name or link."""
        return path.exists() and _file_id(path) in self._inputs

    def _require_name(self, path: Path, *, may_move: bool) -> None:
        """Refuse an output whose name is that of an input, of a folder, or of a file that may not be moved."""
        if self._is_input(path):
            raise InputError(
                f"The output {path} is one of the inputs, which are never overwritten. Choose another folder."
            )
        if path.is_dir():
            raise InputError(f"The output {path} is a folder. Move it away, or choose another folder for the lot.")
        if lexists(path) and not may_move:
            raise InputError(
                f"The output {path} exists, and is not as a fleet wrote it. Choose another folder, or pass --force to"
                f" rename it to {path.name}.withdrawn."
            )

    def _is_our_manifest(self, path: Path) -> bool:
        stored = self._manifest_digests
        return stored.is_file() and any(is_unchanged(path, each) for each in stored.read_text(errors="replace").split())

    def _is_early_manifest(self, path: Path) -> bool:
        """Releases up to 0.2.0 kept no digests, so their manifests are known by their form."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            stored = json.loads(self._manifests[0].read_bytes())
            if not self._manifest_digests.exists() and {"schema", "yields", "digests"} <= stored.keys():
                return path == self._manifests[0] or path.read_bytes() == _as_csv(stored)
        return False


def _as_csv(manifest: dict[str, Any]) -> bytes:
    """A chip's `figures` become columns of their own, after the others."""
    chips = manifest["chips"]
    keys = [key for key in chips[0] if key != "figures"]
    figures = list(dict.fromkeys(name for chip in chips for name in chip.get("figures", ()) if name not in keys))
    rows = ([*(chip[key] for key in keys), *(chip["figures"].get(name) for name in figures)] for chip in chips)
    return csv_bytes([*keys, *figures], rows)


def _withdraw(paths: Sequence[Path]) -> None:
    """Rename files that belong together, by adding the first of .withdrawn, .withdrawn-2, ... that is free for all."""
    endings = (".withdrawn" if number == 1 else f".withdrawn-{number}" for number in count(1))
    ending = next(each for each in endings if not any(lexists(path.with_name(path.name + each)) for path in paths))
    for path in paths:
        path.replace(path.with_name(path.name + ending))


def _file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _write(path: Path, content: bytes) -> None:
    with written_whole(path) as file:
        file.write(content)
