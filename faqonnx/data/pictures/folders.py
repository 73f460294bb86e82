"""Which pictures a folder holds, and their labels."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from faqonnx.base.errors import InputError, blame, listing
from faqonnx.base.tables import read_rows
from faqonnx.data.pictures.window import Window

_LABEL_HEADINGS = ("label", "labels", "class_id", "target", "class")  # the first that is present counts
_NUMBER = re.compile(r"[-+]?\d{1,9}(\.\d*)?(e[-+]?0?\d)?", re.IGNORECASE)


@dataclass(frozen=True)
class Categories:
    """What the files of a set of boxes say about their class numbers."""

    names: dict[int, str]  # in lower case; empty if the files name none
    are_ids: bool = False  # COCO's ids only tell classes apart, while YOLO's numbers are places in a list of classes
    of_model: dict[int, str] = field(default_factory=dict)  # the model's names, if --classes gives them


@dataclass(frozen=True)
class Listing:
    """The pictures of a folder in their order, their labels if they have any, and notes on what was skipped."""

    files: list[Path]
    notes: list[str]
    label: Callable[[Path, Window], Any] | None = None  # reads a picture's label, and takes it through its window
    label_files: Sequence[Path] = ()
    class_folders: int | None = None  # set if their order alone gave the labels
    listed_classes: int | None = None
    categories: Categories | None = None  # of boxes


@dataclass
class Contents:
    """What lies under a folder, in an order that is the same on every system."""

    pictures: list[Path] = field(default_factory=list)
    subfolders: list[Path] = field(default_factory=list)  # only those directly in it
    others: list[Path] = field(default_factory=list)
    repeats: list[Path] = field(default_factory=list)  # links that lead back up, or to a folder that is read already

    @classmethod
    def of(cls, root: Path) -> "Contents":
        contents = cls()

        def visit(folder: Path, seen: set[Path]) -> None:
            for entry in _entries(folder):
                if not entry.is_dir():
                    (contents.pictures if _is_picture(entry.name) else contents.others).append(entry)
                elif (real := entry.resolve()) in seen or any(
                    above.resolve().is_relative_to(real) for above in (root, folder)
                ):
                    contents.repeats.append(entry)
                elif folder == root:
                    contents.subfolders.append(entry)
                    visit(entry, {real})
                else:
                    seen.add(real)
                    visit(entry, seen)

        with blame(f"Cannot list all of {root}", "Check the permissions of its folders.", OSError):
            visit(root, set())
        return contents

    def notes(self, root: Path, is_used: Callable[[Path], bool]) -> list[str]:
        """Return notes on what was skipped: repeats, and the other files unless they are used."""
        strays = skipped(root, [file for file in self.others if not is_used(file)], "of no known picture type")
        return strays + skipped(root, self.repeats, "linked to a folder that is read already")


class ClassList:
    """One class a line, in the order of the model's outputs. A line's first word, or the rest of it, names it too."""

    def __init__(self, path: Path | None) -> None:
        with blame(f"Cannot read the class list {path}", "Give a text file saved as UTF-8.", OSError, UnicodeError):
            text = path.read_text("utf-8-sig").casefold() if path else ""
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        self.path, self.lines, self.count = path, lines, len(lines) if path else None
        parts = [[line.split(maxsplit=1)[end].rstrip(":,") for line in lines] for end in (-1, 0)]
        self._numbers = {name: place for names in (*parts, lines) for place, name in enumerate(names)}

    def number(self, name: str, where: str, *, may_be_number: bool) -> int:
        if name.casefold() in self._numbers:
            return self._numbers[name.casefold()]
        ids = any(map(str.isdigit, self._numbers))  # then a number is one of those, not a place in the list
        if may_be_number and _NUMBER.fullmatch(name) and float(name).is_integer():
            return self.number(str(int(float(name))), where, may_be_number=False) if ids else int(float(name))
        remedy = f"Add it to {self.path}" if self.path else "Give class numbers, or a class list with --classes"
        raise InputError(f"{where}: the class '{name}' is unknown. {remedy}.")


def list_pictures(folder: Path, class_list: Path | None, config: Path | None = None) -> Listing:
    """List a folder's pictures. `config` is the preprocessing's file, which is not noted as skipped if it lies there."""
    contents = Contents.of(folder)
    by_name = {file.name.lower(): file for file in contents.others if file.parent == folder}
    classes, table = ClassList(class_list or by_name.get("classes.txt")), by_name.get("labels.csv")
    used = {file.parent.resolve() / file.name for file in (classes.path, table, config) if file}
    notes = contents.notes(folder, lambda file: file.parent.resolve() / file.name in used)
    if table:
        labelled, error = _read_labels(table, classes)
        listed = {os.path.normpath(file).casefold() for file in labelled}
        unlisted = [file for file in contents.pictures if os.path.normpath(file).casefold() not in listed]
        notes += skipped(folder, unlisted, f"not in {table.name}")
        return Listing(list(labelled), notes, _looked_up(labelled, error), listed_classes=classes.count)
    if broken := [file for file in contents.others if not file.suffix and not file.exists()]:  # it may be a class
        raise InputError(f"{broken[0]} is a link that leads nowhere. Mend or remove it.")
    if not contents.pictures:
        cause = f"{folder} has no samples: it holds no pictures and no test_data_set_N folders."
        raise InputError(" ".join([cause, *notes, "Check the path."]))
    loose = [file for file in contents.pictures if file.parent == folder]
    if len(loose) == len(contents.pictures):
        return Listing(loose, notes)
    if loose:
        raise InputError(
            f"{folder} has pictures both in subfolders and beside them. Sort them all, or add a labels.csv."
        )
    try:
        numbers = {
            entry.name: classes.number(entry.name, str(entry), may_be_number=False) if classes.path else place
            for place, entry in enumerate(contents.subfolders)
        }
    except InputError as unknown:
        return Listing(contents.pictures, notes, _looked_up({}, str(unknown)))
    label = _looked_up({file: numbers[file.parts[len(folder.parts)]] for file in contents.pictures}, None)
    class_folders = None if classes.path else len(numbers)
    return Listing(contents.pictures, notes, label, class_folders=class_folders, listed_classes=classes.count)


def _looked_up(labels: dict[Path, int], error: str | None) -> Callable[[Path, Window], int]:
    """An `error` in the labels stops only the work that asks for one."""

    def label(picture: Path, _: Window) -> int:
        if error:
            raise InputError(error)
        return labels[picture]

    return label


def _entries(folder: Path) -> list[Path]:
    """Sort by the names' code points: paths compare without case on Windows, and macOS may decompose accents."""
    entries = [entry for entry in folder.iterdir() if _is_visible(entry.name)]
    return sorted(entries, key=lambda entry: (unicodedata.normalize("NFC", entry.name), entry.name))


def skipped(folder: Path, entries: list[Path], reason: str) -> list[str]:
    """Return a note on these entries, if there are any."""
    if not entries:
        return []
    names = listing([entry.relative_to(folder).as_posix() for entry in entries], 3)
    subject = (
        "1 entry was skipped, since it is"
        if len(entries) == 1
        else f"{len(entries):,} entries were skipped, since they are"
    )
    return [f"In {folder}, {subject} {reason}: {names}."]


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX")) and name.lower() not in ("thumbs.db", "desktop.ini")


def _is_picture(name: str) -> bool:
    """Pillow knows HDF5 and PostScript by name, but cannot decode them alone."""
    suffix = Path(name).suffix.lower()
    return Image.registered_extensions().get(suffix) in Image.OPEN and suffix not in (".h5", ".hdf", ".eps", ".ps")


def _read_labels(path: Path, classes: ClassList) -> tuple[dict[Path, int], str | None]:
    """Give each listed picture's label, and the first fault in the labels. After a fault only the pictures count."""
    labels: dict[Path, int] = {}
    error = None
    heading: list[str] = []
    for line, cells in read_rows(path):
        where = f"{path}, line {line}"
        place = next((place for place, cell in enumerate(cells) if _is_picture(cell)), None)
        if place is None:
            if labels or (len(cells) > 1 and any(map(_NUMBER.fullmatch, cells))):
                raise InputError(f"{where}: no cell names a picture. Give rows of file,label, with the file's suffix.")
            heading = [cell.lower() for cell in cells]  # or a title, if the heading is still to come
            continue
        file, label = path.parent / cells[place].replace("\\", "/"), 0
        if not file.is_file():
            raise InputError(f"{where}: there is no picture {file}. Add it, or remove the row.")
        try:
            label = classes.number(_label_cell(cells, place, heading, where), where, may_be_number=True)
        except InputError as fault:
            error = error or str(fault)
        if labels.setdefault(file, label) != label:
            error = error or f"{where}: {cells[place]} was given another label before. Keep one of the rows."
    if not labels:
        raise InputError(f"{path} lists no samples. Give rows of file,label.")
    return labels, error


def _label_cell(cells: list[str], picture: int, heading: list[str], where: str) -> str:
    named = [heading.index(name) for name in _LABEL_HEADINGS if name in heading][:1]
    found = [
        cells[column]
        for column in named or range(len(cells))
        if column != picture and cells[column : column + 1] not in ([], [""])
    ]
    if len(found) != 1:
        cause = "several cells could be the label. Head its column `label`" if found else "the label is missing. Add it"
        raise InputError(f"{where}: {cause}.")
    return found[0]
