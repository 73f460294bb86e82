"""A fleet's folder: an artifact for each passing chip, a record of each finished one, and the manifests."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from faqonnx.errors import InputError, blame
from faqonnx.files import check_output, make_folder, written_whole
from faqonnx.graph.model import Model

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ChipResult:
    chip: str
    faultmap: str
    faultmap_sha256: str | None = None
    rate: float | None = None
    passed: bool = False
    method: str | None = None  # the cheapest that passes, or the last that was tried
    passes_unconverted: bool = False
    accuracy: float | None = None
    drop: float | None = None  # in points
    agreement: float | None = None
    cosine: float | None = None
    artifact: str | None = None
    artifact_sha256: str | None = None
    reason: str | None = None  # why it failed
    error: str | None = None  # why it could not be judged


def file_stem(chip: str) -> str:
    return re.sub(r"[^\w.+=@-]+", "_", chip).strip(".")[:100] or "_"


@dataclass
class Lot:
    """An empty record marks an artifact as ours before it is written, and the full one names its digest after."""

    folder: Path
    settings: str  # a digest of all that is the same for every chip
    inputs: list[Path | None] = field(default_factory=list)

    def open(self) -> None:
        make_folder(self.folder / ".records")

    def finished(self, chip: str, faultmap_sha256: str) -> ChipResult | None:
        record = self._read(chip)
        if record.get("settings") != self.settings or record["result"]["faultmap_sha256"] != faultmap_sha256:
            return None
        result = ChipResult(**record["result"])
        try:
            intact = result.artifact is None or Model.load(self.artifact(chip)).digest() == result.artifact_sha256
        except InputError:
            intact = False
        return result if intact and result.chip == chip else None

    def claim(self, chip: str, force: bool) -> None:
        """Remove the chip's stale artifact. A file that no fleet wrote goes only with `force`."""
        files = [self.artifact(chip), self.folder / f"{self.artifact(chip).name}.data"]
        record = self._read(chip)
        ours = bool(record["result"]["artifact"]) if record else self._record(chip).exists()
        for path in files:
            check_output(path, force=force or ours, inputs=self.inputs)
        for path in files:
            path.unlink(missing_ok=True)

    def store(self, result: ChipResult, model: Model | None) -> ChipResult:
        if model:
            path = self.artifact(result.chip)
            self._record(result.chip).write_bytes(b"")
            model.save(path, force=True)
            result = replace(result, artifact=path.name, artifact_sha256=model.digest())
        with written_whole(self._record(result.chip)) as file:
            file.write(
                json.dumps({"format": FORMAT_VERSION, "settings": self.settings, "result": asdict(result)}).encode()
            )
        return result

    def artifact(self, chip: str) -> Path:
        return self.folder / f"{file_stem(chip)}.onnx"

    def _record(self, chip: str) -> Path:
        return self.folder / ".records" / f"{file_stem(chip)}.json"

    def _read(self, chip: str) -> dict[str, Any]:
        path = self._record(chip)
        with blame(
            f"Cannot read {path}", "Delete it, and the chip is done again.", OSError, ValueError, KeyError, TypeError
        ):
            record: dict[str, Any] = json.loads(path.read_bytes() or "{}") if path.exists() else {}
            if record and record["format"] != FORMAT_VERSION:
                raise InputError(
                    f"{self.folder} was written by a later faqonnx. Upgrade faqonnx, or choose another folder."
                )
            return record
