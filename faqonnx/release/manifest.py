"""A finished lot's two manifests: manifest.json, and the same rows as manifest.csv."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from faqonnx.base.files import written_whole
from faqonnx.base.tables import csv_bytes
from faqonnx.release.lot_files import Inputs, is_taken, is_unchanged, withdraw


class Manifest:
    """The manifests of one folder. The file `digests` has their SHA-256, which shows whether someone has edited them."""

    def __init__(self, folder: Path, digests: Path) -> None:
        self._json, self._csv, self._digests = folder / "manifest.json", folder / "manifest.csv", digests

    @property
    def exists(self) -> bool:
        return self._json.exists() or self._csv.exists()

    def require_room(self, inputs: Inputs, *, force: bool) -> None:
        for path in (self._json, self._csv):
            inputs.require_room(path, may_move=force or self._is_ours(path) or self._is_of_earlier_release(path))

    def remove(self) -> None:
        """Delete the manifests that are as a fleet wrote them, and rename any others."""
        for path in filter(self._is_ours, (self._csv, self._json)):
            path.unlink()
        withdraw([path for path in (self._csv, self._json) if is_taken(path)])

    def write(self, text: str) -> None:
        contents = {self._json: text.encode(), self._csv: _table(json.loads(text))}
        digests = " ".join(hashlib.sha256(content).hexdigest() for content in contents.values())
        for path, content in ({self._digests: digests.encode()} | contents).items():
            with written_whole(path) as file:
                file.write(content)

    def _is_ours(self, path: Path) -> bool:
        digests = self._digests.read_text(errors="replace").split() if self._digests.is_file() else []
        return any(is_unchanged(path, digest) for digest in digests)

    def _is_of_earlier_release(self, path: Path) -> bool:
        """Releases up to 0.2.0 kept no digests, so their manifests are known by their form."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            stored = json.loads(self._json.read_bytes())
            if not self._digests.exists() and {"schema", "yields", "digests"} <= stored.keys():
                return path == self._json or path.read_bytes() == _table(stored)
        return False


def _table(manifest: dict[str, Any]) -> bytes:
    """A chip's `figures` become columns of their own, after the others."""
    chips = manifest["chips"]
    keys = [key for key in chips[0] if key != "figures"]
    figures = list(dict.fromkeys(name for chip in chips for name in chip.get("figures", ()) if name not in keys))
    rows = ([*(chip[key] for key in keys), *(chip["figures"].get(name) for name in figures)] for chip in chips)
    return csv_bytes([*keys, *figures], rows)
