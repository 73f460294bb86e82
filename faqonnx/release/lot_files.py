"""Making room in a lot's folder without losing a file that no fleet wrote."""

import os
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path

from faqonnx.base.errors import InputError
from faqonnx.release.identity import file_sha256


class Inputs:
    """The files that a run reads, under whatever names or links. There may be one for each picture of the data."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = {_file_id(path) for path in paths}

    def __contains__(self, path: Path) -> bool:
        return path.exists() and _file_id(path) in self._files

    def require_room(self, path: Path, *, may_move: bool) -> None:
        """Refuse an output whose name is that of an input, of a folder, or of a file that may not be moved."""
        if path in self:
            raise InputError(
                f"The output {path} is one of the inputs, which are never overwritten. Choose another folder."
            )
        if path.is_dir():
            raise InputError(f"The output {path} is a folder. Move it away, or choose another folder for the lot.")
        if is_taken(path) and not may_move:
            raise InputError(
                f"The output {path} exists, and is not as a fleet wrote it. Choose another folder, or pass --force to"
                f" rename it to {path.name}.withdrawn."
            )


def is_taken(path: Path) -> bool:
    """Whether anything has this name, if only a link that leads nowhere."""
    return os.path.lexists(path)


def is_unchanged(path: Path, sha256: str | None) -> bool:
    """Whether this is the file that was written with that digest."""
    return sha256 is not None and path.is_file() and not path.is_symlink() and file_sha256(path) == sha256


def withdraw(paths: Sequence[Path]) -> None:
    """Rename files that belong together, by adding the first of .withdrawn, .withdrawn-2, ... that is free for all."""
    endings = (".withdrawn" if number == 1 else f".withdrawn-{number}" for number in count(1))
    ending = next(each for each in endings if not any(is_taken(path.with_name(path.name + each)) for path in paths))
    for path in paths:
        path.replace(path.with_name(path.name + ending))


def _file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
