"""Which pictures a folder holds, and their labels."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from PIL import Image

from faqonnx.errors import InputError, blame
from faqonnx.tables import read_rows

_LABEL_HEADINGS = ("label", "labels", "class_id", "target", "class")  # the first that is present counts
_NUMBER = re.compile(r"[-+]?\d{1,9}(\.\d*)?(e[-+]?0?\d)?", re.IGNORECASE)


@dataclass(frozen=True)
class Listing:
    files: list[Path]
    labels: list[int] | None = None
    class_folders: int | None = None  # set if their order alone gave the labels
    listed_classes: int | None = None


class _ClassList:
    """One class a line, in the order of the model's outputs. A line's first word, or the rest of it, names it too."""

    def __init__(self, path: Path | None) -> None:
        with blame(f"Cannot read the class list {path}", "Give a text file saved as UTF-8.", OSError, UnicodeError):
            text = path.read_text("utf-8-sig").casefold() if path else ""
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        self.path, self.count = path, len(lines) if path else None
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


def list_pictures(folder: Path, class_list: Path | None) -> Listing:
    entries = sorted(entry for entry in folder.iterdir() if _is_visible(entry.name))
    by_name = {entry.name.lower(): entry for entry in entries}
    classes = _ClassList(class_list or by_name.get("classes.txt"))
    if "labels.csv" in by_name:
        labelled = _read_labels(by_name["labels.csv"], classes)
        return Listing(list(labelled), list(labelled.values()), None, classes.count)
    loose, subfolders = (
        [entry for entry in entries if _is_picture(entry.name)],
        [entry for entry in entries if entry.is_dir()],
    )
    inside = [
        sorted(
            file
            for file in entry.rglob("*")
            if _is_picture(file.name) and all(map(_is_visible, file.relative_to(entry).parts))
        )
        for entry in subfolders
    ]
    if loose and any(inside):
        raise InputError(
            f"{folder} has pictures both in subfolders and beside them. Sort them all, or add a labels.csv."
        )
    if loose:
        return Listing(loose)
    if not any(inside):
        raise InputError(
            f"{folder} has no samples: it holds no pictures and no test_data_set_N folders. Check the path."
        )
    numbers = [
        classes.number(entry.name, str(entry), may_be_number=False) if classes.path else place
        for place, entry in enumerate(subfolders)
    ]
    labels = [label for label, files in zip(numbers, inside, strict=True) for _ in files]
    return Listing(
        [file for files in inside for file in files], labels, None if classes.path else len(subfolders), classes.count
    )


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


@cache
def _suffixes() -> set[str]:
    return {suffix for suffix, format in Image.registered_extensions().items() if format in Image.OPEN} - {
        ".h5",
        ".hdf",
        ".eps",
        ".ps",
    }


def _is_picture(name: str) -> bool:
    return Path(name).suffix.lower() in _suffixes()


def _read_labels(path: Path, classes: _ClassList) -> dict[Path, int]:
    labels: dict[Path, int] = {}
    heading: list[str] = []
    for line, cells in read_rows(path):
        where = f"{path}, line {line}"
        place = next((place for place, cell in enumerate(cells) if _is_picture(cell)), None)
        if place is None:
            if labels or (len(cells) > 1 and any(map(_NUMBER.fullmatch, cells))):
                raise InputError(f"{where}: no cell names a picture. Give rows of file,label, with the file's suffix.")
            heading = [cell.lower() for cell in cells]  # or a title, if the heading is still to come
            continue
        named = [heading.index(name) for name in _LABEL_HEADINGS if name in heading][:1]
        found = [
            cells[column]
            for column in named or range(len(cells))
            if column != place and cells[column : column + 1] not in ([], [""])
        ]
        if len(found) != 1:
            cause = (
                "several cells could be the label. Head its column `label`" if found else "the label is missing. Add it"
            )
            raise InputError(f"{where}: {cause}.")
        file, label = path.parent / cells[place].replace("\\", "/"), classes.number(found[0], where, may_be_number=True)
        if not file.is_file():
            raise InputError(f"{where}: there is no picture {file}. Add it, or remove the row.")
        if labels.setdefault(file, label) != label:
            raise InputError(f"{where}: {cells[place]} was given another label before. Keep one of the rows.")
    if not labels:
        raise InputError(f"{path} lists no samples. Give rows of file,label.")
    return labels
