"""Which pictures a folder holds, and their labels."""

import re
from collections.abc import Callable
from pathlib import Path

from faqonnx.errors import InputError, blame
from faqonnx.tables import read_rows

_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".webp", ".tif", ".tiff", ".gif"}
_LABEL_HEADINGS = ("label", "labels", "class", "target", "class_id")


def list_pictures(folder: Path, class_list: Path | None) -> tuple[list[Path], list[int] | None, int | None]:
    """The files; their labels, if any; and the number of class folders, if their order alone gave the labels."""
    entries = sorted(entry for entry in folder.iterdir() if _is_visible(entry))
    by_name = {entry.name.lower(): entry for entry in entries}
    class_list = class_list or by_name.get("classes.txt")
    number = _class_numbers(class_list)
    if "labels.csv" in by_name:
        return *_read_labels(by_name["labels.csv"], number), None
    loose, classes = [entry for entry in entries if _is_picture(entry)], [entry for entry in entries if entry.is_dir()]
    inside = [sorted(filter(_is_picture, entry.rglob("*"))) for entry in classes]
    if loose and any(inside):
        raise InputError(
            f"{folder} has pictures both in subfolders and beside them. Sort them all, or add a labels.csv."
        )
    if loose:
        return loose, None, None
    if not any(inside):
        raise InputError(
            f"{folder} has no samples: it holds no pictures and no test_data_set_N folders. Check the path."
        )
    numbers = [number(entry.name, str(entry)) if class_list else place for place, entry in enumerate(classes)]
    labels = [label for label, files in zip(numbers, inside, strict=True) for _ in files]
    return [file for files in inside for file in files], labels, None if class_list else len(classes)


def _is_visible(path: Path) -> bool:
    return not path.name.startswith((".", "__MACOSX"))


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and _is_visible(path)


def _class_numbers(path: Path | None) -> Callable[[str, str], int]:
    """A class list has one class a line, in the order of the model's outputs. A line's first word names it too."""
    with blame(f"Cannot read the class list {path}", "Give a text file saved as UTF-8.", OSError, UnicodeError):
        lines = (
            [line.strip() for line in path.read_text("utf-8-sig").casefold().splitlines() if line.strip()]
            if path
            else []
        )
    numbers = {line.split()[0]: place for place, line in enumerate(lines)} | {
        line: place for place, line in enumerate(lines)
    }

    def number(name: str, where: str) -> int:
        if name.casefold() not in numbers:
            remedy = f"Add it to {path}" if path else "Give class numbers, or a class list with --classes"
            raise InputError(f"{where}: the class '{name}' is unknown. {remedy}.")
        return numbers[name.casefold()]

    return number


def _read_labels(path: Path, number: Callable[[str, str], int]) -> tuple[list[Path], list[int]]:
    files: list[Path] = []
    labels: list[int] = []
    heading: list[str] = []
    for line, cells in read_rows(path):
        place = next((place for place, cell in enumerate(cells) if Path(cell).suffix.lower() in _SUFFIXES), None)
        if place is None and not files:
            heading = [cell.lower() for cell in cells]  # or a title, if the heading is still to come
            continue
        named = [column for column, name in enumerate(heading) if name in _LABEL_HEADINGS and column < len(cells)]
        columns = named or [column for column, cell in enumerate(cells) if column != place and cell]
        if place is None or len(columns) != 1:
            raise InputError(f"{path}, line {line}: cannot tell the picture and its label. Give rows of file,label.")
        file, label = path.parent / cells[place].replace("\\", "/"), cells[columns[0]]
        if not file.is_file():
            raise InputError(f"{path}, line {line}: there is no picture {file}. Add it, or remove the row.")
        files.append(file)
        labels.append(
            int(float(label)) if re.fullmatch(r"[-+]?\d{1,9}(\.0*)?", label) else number(label, f"{path}, line {line}")
        )
    if not files:
        raise InputError(f"{path} lists no samples. Give rows of file,label.")
    return files, labels
