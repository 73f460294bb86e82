"""Writing files whole or not at all."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from faqonnx.errors import InputError, blame

PathLike = str | os.PathLike[str]


def check_output(path: PathLike, *, force: bool, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse, before any work is done, an output that would destroy something."""
    path = Path(path)
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {path.parent}. Create it, or choose another output.")
    if not path.exists():
        return
    if any(source and source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"The output {path} is one of the inputs, which are never overwritten. Choose another output.")
    if not path.is_file():
        raise InputError(f"The output {path} is a folder or a device. Give the name of a file.")
    if not force:
        raise InputError(f"The output {path} exists. Choose another output, or pass --force to replace it.")


@contextmanager
def written_whole(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends well."""
    path = Path(path)
    draft = path.with_name(f".faqonnx-{os.urandom(6).hex()}.part")
    try:
        with blame(f"Cannot write {path}", "Check the free space and the permissions there.", OSError):
            with draft.open("x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def make_folder(path: Path) -> None:
    with blame(f"Cannot make the folder {path}", "Choose another output.", OSError):
        path.mkdir(parents=True, exist_ok=True)


def temporary_file(owner: object, content: bytes = b"") -> Path:
    """A file that lasts as long as its owner."""
    with tempfile.NamedTemporaryFile(prefix="faqonnx-", delete=False) as file:
        weakref.finalize(owner, os.unlink, file.name)
        file.write(content)
    return Path(file.name)
