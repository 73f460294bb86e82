"""Boxes as labels, from a COCO JSON file or from YOLO's text files."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from faqonnx.base.errors import InputError, blame, listing
from faqonnx.base.weight import Array
from faqonnx.data.pictures.files import BAD_JSON
from faqonnx.data.pictures.folders import Categories, ClassList
from faqonnx.data.pictures.window import Size, Window

_OVERHANG = 0.05  # the share of a picture's side by which a YOLO coordinate may lie outside it


@dataclass(frozen=True)
class LabelledBoxes:
    """One picture's boxes, before it is preprocessed."""

    corners: Array  # rows of x1, y1, x2, y2, as shares of the picture's sides
    classes: Array
    crowds: Array
    categories: list[int] = field(default_factory=list)  # all the class numbers that a COCO file lists
    size: Size | None = None  # of the picture, as the labels state it

    def through(self, window: Window, picture: Path) -> dict[str, Array]:
        """Return the label, with torchvision's keys. A box that a crop leaves nothing of is dropped."""
        if self.size and abs(self.size[0] * window.original[1] / window.original[0] / self.size[1] - 1) > 0.02:
            raise InputError(
                f"{picture} is {window.original[1]} x {window.original[0]} when upright, but its boxes are for"
                f" {self.size[1]} x {self.size[0]}. Give the pictures as they were labelled, without EXIF rotation."
            )
        boxes = window.boxes(self.corners)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        return {
            "boxes": boxes[kept].astype(np.float32),
            "labels": self.classes[kept],
            "iscrowd": self.crowds[kept],
            "picture": window.boxes(np.array([0.0, 0, 1, 1])),
            "categories": np.array(self.categories, np.int64),
        }


def are_boxes(labels: Array | None) -> bool:
    """Whether a batch's labels are boxes."""
    return labels is not None and isinstance(labels[0], dict) and "boxes" in labels[0]


def read_yolo(file: Path | None) -> LabelledBoxes:
    """Each line is a class and a box's centre and size, or a class and an outline. No file means no boxes."""
    with blame(f"Cannot read the labels {file}", "Give a text file saved as UTF-8.", OSError, UnicodeError):
        lines = file.read_text("utf-8-sig").splitlines() if file else []
    rows = []
    for number, line in enumerate(lines, 1):
        if words := line.split():
            remedy = "Give `class x y width height`: a whole number, and then shares of the picture's sides."
            with blame(f"{file}, line {number}: this is no box", remedy, ValueError):
                rows.append(_yolo_row([float(word) for word in words]))
    table = np.array(list(dict.fromkeys(rows))).reshape(-1, 5)  # Ultralytics drops repeated lines too
    return LabelledBoxes(corners=table[:, 1:], classes=table[:, 0].astype(np.int64), crowds=np.zeros(len(table), bool))


def _yolo_row(numbers: list[float]) -> tuple[float, ...]:
    kind, *rest = numbers
    if len(rest) < 4 or len(rest) % 2:
        raise ValueError(f"it has {len(numbers)} numbers")
    if not 0 <= kind < 2**31 or not kind.is_integer():
        raise ValueError(f"its class is {kind:g}")
    if outside := [value for value in rest if not -_OVERHANG <= value <= 1 + _OVERHANG]:
        raise ValueError(f"{outside[0]:g} is not from 0 to 1")
    if len(rest) > 6 and _may_be_keypoints(np.reshape(rest, (-1, 2))):
        raise ValueError("it may be a box with keypoints as well as an outline")
    if len(rest) > 4:
        return kind, min(rest[::2]), min(rest[1::2]), max(rest[::2]), max(rest[1::2])
    x, y, width, height = rest
    return kind, x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _may_be_keypoints(pairs: Array) -> bool:
    """The later points lie in the box that the first four numbers make, and its size would be a far spike of an outline."""
    centre, size, others = pairs[0], pairs[1], np.delete(pairs, 1, 0)
    is_spike = np.abs(size - others.mean(0)).max() > 3 * np.ptp(others, axis=0).max()
    return bool(is_spike and (np.abs(others - centre) <= size / 2).all())


def yolo_names(labels: Path) -> tuple[dict[int, str], Path | None]:
    """Return the names of the classes in a folder of YOLO files, and the file that lists them, if there is one.

    Labelling tools put that file in the folder, beside it, or above `train/labels` and `labels/train`.
    """
    for folder in (labels, *labels.resolve().parents[:2]):
        for file in (folder / name for name in ("data.yaml", "dataset.yaml", "classes.txt", "obj.names")):
            if not file.is_file():
                continue
            remedy = "Give a UTF-8 file with a class on each line, or YAML whose `names` lists the classes."
            with blame(f"Cannot read the class names in {file}", remedy, Exception):
                names = (
                    (yaml.safe_load(file.read_bytes()) or {}).get("names")
                    if file.suffix == ".yaml"
                    else ClassList(file).lines
                )
                if names:
                    return numbered_names(names), file
    return {}, None


def numbered_names(names: Any) -> dict[int, str]:
    """Turn a list of names, or a dict of them by their numbers, into the form in which names are compared."""
    if not isinstance(names, list | dict):
        raise TypeError("the names are neither a list nor a table")
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {int(number): str(name).strip().casefold() for number, name in pairs}


def read_coco(file: Path, names: list[str] | None = None) -> tuple[dict[str, LabelledBoxes], Categories]:
    """Return each picture's boxes by its file name. With the model's class `names`, categories are numbered by those."""
    remedy = (
        "Give COCO JSON: `images` with id, file_name, width and height, and `annotations` with image_id, category_id"
        " and bbox."
    )
    with blame(f"Cannot read the labels {file}", remedy, *BAD_JSON):
        content = json.loads(file.read_bytes())
        by_picture: dict[Any, list[Any]] = defaultdict(list)
        for annotation in content["annotations"]:
            by_picture[annotation["image_id"]].append(annotation)
        ids = [image["id"] for image in content["images"]]
        if len(set(ids)) < len(ids) or len({image["file_name"] for image in content["images"]}) < len(ids):
            raise ValueError("two of its images have the same id or file_name")
        if orphans := by_picture.keys() - set(ids):
            raise ValueError(f"no image has the id {orphans.pop()!r}")
        used = {int(annotation["category_id"]) for annotation in content["annotations"]}
        listed = {int(each["id"]): each.get("name") for each in content.get("categories", [])}
        if (largest := max(map(abs, used | listed.keys()), default=0)) >= 2**30:
            raise ValueError(f"the category id {largest} is too large")
        named = numbered_names({number: name for number, name in listed.items() if name is not None})
        if names is None:
            numbers, categories = {number: number for number in used}, sorted(used | listed.keys())
        else:
            if unknown := sorted(named.get(each, str(each)) for each in used if named.get(each) not in names):
                raise InputError(
                    f"{file} has boxes of {listing(unknown)}, which --classes lacks. Spell the names alike."
                )
            numbers, categories = {number: names.index(named[number]) for number in used}, []
        boxes = {
            image["file_name"].replace("\\", "/"): _coco_boxes(image, by_picture[image["id"]], numbers, categories)
            for image in content["images"]
        }
        if names is None:
            return boxes, Categories(named, are_ids=True)
        return boxes, Categories(numbered_names(names), of_model=numbered_names(names))


def _coco_boxes(
    image: dict[str, Any], annotations: list[Any], numbers: dict[int, int], categories: list[int]
) -> LabelledBoxes:
    height, width = int(image["height"]), int(image["width"])
    boxes = np.array([each["bbox"] for each in annotations], float).reshape(len(annotations), 4)
    if min(height, width) < 1 or not np.isfinite(boxes).all() or (boxes[:, 2:] < 0).any():
        raise ValueError(f"{image['file_name']} or one of its boxes has no proper size")
    return LabelledBoxes(
        corners=np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) / (width, height, width, height),
        classes=np.array([numbers[int(each["category_id"])] for each in annotations], np.int64),
        crowds=np.array([int(each.get("iscrowd") or 0) for each in annotations], bool),
        categories=categories,
        size=(height, width),
    )
