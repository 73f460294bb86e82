"""Finding the boxes or the mask that belong to each picture of a folder."""

import os
from collections import defaultdict
from itertools import takewhile
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from faqonnx.base.errors import InputError, blame
from faqonnx.base.weight import Array
from faqonnx.data.pictures.boxes import numbered_names, read_coco, read_yolo, yolo_names
from faqonnx.data.pictures.folders import Categories, ClassList, Contents, Listing, skipped
from faqonnx.data.pictures.window import Window

_MASK_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff")  # JPEG would blur the class numbers


def find_annotations(folder: Path, labels: Path | None, class_list: Path | None) -> Listing | None:
    """Use `labels`, or else a folder `labels` or `masks` that lies beside `images`. None if there is no such thing."""
    if labels is not None and not labels.exists():
        raise InputError(f"There are no labels at {labels}. Give a COCO JSON file, or a folder of YOLO files or masks.")
    if labels is None and (folder / "labels.csv").exists():
        return None
    folder = folder / "images" if (folder / "images").is_dir() else folder
    places = [labels] if labels else [place for place in _usual_places(folder) if place.is_dir()]
    if not places:
        return None
    contents = Contents.of(folder)
    pictures, notes = contents.pictures, contents.notes(folder, lambda file: file.suffix.lower() in (".txt", ".json"))
    for place in places:
        if place.is_file():
            return _from_coco(folder, pictures, place, class_list, notes)
        if found := _from_folder(folder, pictures, place, class_list, notes):
            return found
    if labels is None:
        return None
    raise InputError(
        f"{labels} has no text file or PNG mask that is named like a picture of {folder}. Give each label file its"
        " picture's name, in the same subfolder."
    )


def _usual_places(folder: Path) -> list[Path]:
    """As in Ultralytics' data sets, the last `images` in the path is replaced."""
    parts = Path(os.path.normpath(folder.absolute())).parts
    last = max((place for place, part in enumerate(parts) if part == "images"), default=None)
    return [] if last is None else [Path(*parts[:last], name, *parts[last + 1 :]) for name in ("labels", "masks")]


def _from_coco(folder: Path, pictures: list[Path], file: Path, class_list: Path | None, notes: list[str]) -> Listing:
    """A picture goes by the listed path that shares the longest ending with its own."""
    listed, categories = read_coco(file, ClassList(class_list).lines if class_list else None)
    by_name = defaultdict(list)
    for name in listed:
        by_name[PurePosixPath(name).name].append(name)
    names: dict[Path, str] = {}
    for picture in pictures:
        shared = {name: _shared_ending(picture, name) for name in by_name[picture.name]}
        best = [name for name, length in shared.items() if length == max(shared.values())]
        if len(best) > 1:
            raise InputError(
                f"{file} lists both {best[0]} and {best[1]}. Put {picture} in the subfolder that it names."
            )
        if best:
            names[picture] = best[0]
    if not names:
        raise InputError(f"{file} lists no picture of {folder}. Give the labels of these pictures.")
    if len(set(names.values())) < len(names):
        raise InputError(f"{folder} has several pictures for one file_name of {file}. Give only the labelled folder.")
    notes = notes + skipped(folder, [picture for picture in pictures if picture not in names], f"not in {file.name}")
    if absent := len(listed) - len(names):
        notes.append(f"{absent:,} of the pictures that {file.name} lists are not in {folder}, and are left out.")
    boxes = {picture: listed[name] for picture, name in names.items()}
    return Listing(
        list(names), notes, lambda each, window: boxes[each].through(window, each), [file], categories=categories
    )


def _shared_ending(picture: Path, name: str) -> int:
    pairs = zip(reversed(picture.absolute().parts), reversed(PurePosixPath(name).parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _from_folder(
    folder: Path, pictures: list[Path], place: Path, class_list: Path | None, notes: list[str]
) -> Listing | None:
    root, apart = place.resolve(), not folder.resolve().is_relative_to(place.resolve())
    if apart and root.is_relative_to(folder.resolve()):  # masks among the pictures are no samples
        pictures = [picture for picture in pictures if not picture.parent.resolve().is_relative_to(root)]

    def beside(suffixes: tuple[str, ...]) -> dict[Path, Path]:
        endings = [*suffixes, *map(str.upper, suffixes)]
        named = ((each, (place / each.relative_to(folder)).with_suffix(end)) for each in pictures for end in endings)
        return {picture: file for picture, file in named if file.is_file() and not file.samefile(picture)}

    if texts := beside((".txt",)):
        names, names_file = yolo_names(place)
        if class_list and not names:
            raise InputError(
                f"--classes has no effect, since nothing names the classes in {place}. Put their classes.txt there."
            )
        notes = [*notes, f"The boxes are those in {place}" + (f", named by {names_file}." if names_file else ".")]
        if bare := len(pictures) - len(texts):
            notes.append(f"{bare:,} of the {len(pictures):,} pictures have no label file, which means no boxes.")
        return Listing(
            files=pictures,
            label=lambda picture, window: read_yolo(texts.get(picture)).through(window, picture),
            label_files=[*texts.values(), *filter(None, [names_file])],
            notes=notes,
            categories=Categories(names, of_model=numbered_names(ClassList(class_list).lines)),
        )
    if not (masks := beside(_MASK_SUFFIXES)):
        return None

    def mask(picture: Path, window: Window) -> Array:
        if picture not in masks:
            raise InputError(f"{place} has no mask for {picture}. Add {picture.stem}.png, or remove the picture.")
        return window.mask(_read_mask(masks[picture], window))

    return Listing(pictures, [*notes, f"The masks are those in {place}."], mask, list(masks.values()))


def _read_mask(file: Path, window: Window) -> Array:
    """A pixel's class is its grey level, or its place in the palette."""
    remedy = "Give a grey or palette PNG of the picture's size, whose values are class numbers."
    with blame(f"Cannot use the mask {file}", remedy, Exception), Image.open(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        classes = np.asarray(image)
        if classes.ndim == 3:
            if classes.shape[2] > 2 and (classes[..., :3] != classes[..., :1]).any():
                raise ValueError("it has colours")
            classes = classes[..., 0]
        if classes.shape != window.original:
            raise ValueError(
                f"it is {image.width} x {image.height}, and its picture {window.original[1]} x {window.original[0]}"
            )
        if classes.dtype.kind == "f" or classes.max() > np.iinfo(np.int16).max:
            raise ValueError("its values are no class numbers")
        return classes.astype(np.int16)
