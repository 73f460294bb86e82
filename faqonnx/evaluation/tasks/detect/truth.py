"""Labelled boxes, and how their class numbers go with the model's."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from faqonnx.base.errors import blame, listing
from faqonnx.base.weight import Array
from faqonnx.data.labels import are_whole_numbers
from faqonnx.data.pictures.folders import Categories
from faqonnx.data.pictures.window import Size
from faqonnx.evaluation.options import LabelNumbering
from faqonnx.evaluation.tasks.detect.boxes import Boxes, overlaps

_COCO_IDS = np.setdiff1d(np.arange(1, 91), [12, 26, 29, 30, 45, 66, 68, 69, 71, 83])  # the 80 that are in use
_CLEAR_LEAD = 2  # another reading of the labels must fit so many times better than the usual one
_FEWEST_CONFUSED = 3  # boxes; a rare class may be mistaken once or twice
_IN_WORDS = {
    "same": "their numbers are the model's",
    "ordered": "they are numbered from 0 in the order of their ids",
    "minus-1": "their numbers are lowered by 1",
    "plus-1": "their numbers are raised by 1",
    "to-coco80": "COCO's ids 1 to 90 become its classes 0 to 79",
    "to-coco91": "COCO's classes 0 to 79 become its ids 1 to 90",
}


@dataclass(frozen=True)
class Truth:
    """One picture's labelled boxes, in pixels of the model's input."""

    corners: Array
    classes: Array
    crowds: Array
    picture: Array  # the corners of the part of the input that is no padding
    categories: Array  # all class numbers that the labels' file lists, if it lists any
    size: Size

    @classmethod
    def of(cls, label: Any, size: Size, source: str) -> "Truth":
        remedy = (
            "For a detector, give COCO JSON or YOLO text with --labels. A script gives each picture a dict of `boxes`"
            " (rows of x1, y1, x2, y2 in pixels of the input) and `labels` (their classes)."
        )
        with blame(f"{source} has labels that are no boxes", remedy, ValueError, LookupError, TypeError):
            if not isinstance(label, Mapping):
                raise TypeError(f"one is a {type(label).__name__}")
            classes = np.asarray(label["labels"]).reshape(-1)
            corners = np.asarray(label["boxes"], float).reshape(len(classes), 4)
            if not are_whole_numbers(classes) or not (corners[:, 2:] >= corners[:, :2]).all():
                raise ValueError("a class is no whole number, or a box ends before it starts")
            return cls(
                corners=corners,
                classes=classes.astype(np.int64),
                crowds=np.asarray(label.get("iscrowd", np.zeros(len(classes))), bool).reshape(len(classes)),
                picture=np.asarray(label.get("picture", (-np.inf, -np.inf, np.inf, np.inf))),
                categories=np.asarray(label.get("categories", ())),
                size=size,
            )

    def clip(self, corners: Array) -> Array:
        """Cut a model's boxes to the picture, as the labelled ones are."""
        return np.asarray(corners.clip(np.tile(self.picture[:2], 2), np.tile(self.picture[2:], 2)))

    def transposed(self) -> "Truth":
        scale = np.tile((self.size[1] / self.size[0], self.size[0] / self.size[1]), 2)
        return replace(self, corners=self.corners[:, [1, 0, 3, 2]] * scale, picture=self.picture[[1, 0, 3, 2]] * scale)


def fit_only_transposed(truths: Sequence[Truth], found: Sequence[Boxes]) -> bool:
    """Whether the boxes that were `found` lie on the labelled ones far more often if x and y are exchanged."""
    return len(_pairs([truth.transposed() for truth in truths], found)) > _CLEAR_LEAD * len(_pairs(truths, found)) + 2


def in_models_classes(
    truths: Sequence[Truth], found: Sequence[Boxes], categories: Categories, stated: LabelNumbering | None
) -> tuple[list[Truth], str]:
    """Return the labels with the model's class numbers, and a clause that says why if those are in doubt.

    The numbers come from the `stated` numbering or from the names of both sides. Otherwise those of YOLO's files and of
    a script are the model's own. The boxes that the original `found` can cast doubt on that, and suggest another way.
    """
    numberings, pairs, problem = _numberings(truths[0].categories), _pairs(truths, found), ""
    used = np.unique(np.concatenate([truth.classes for truth in truths])).tolist()
    places = {name: number for number, name in categories.of_model.items()}
    unknown = [categories.names.get(each, each) for each in used if categories.names.get(each) not in places]
    if stated:
        number = numberings[stated]
    elif not unknown:
        # Two classes may share a name. Then the one with the label's own number is meant.
        own = {each for each in used if categories.of_model.get(each) == categories.names[each]}
        number = np.vectorize(lambda each: each if each in own else places[categories.names[each]], otypes=[np.int64])
    else:
        guess = max(numberings, key=lambda name: (numberings[name](pairs[:, 0]) == pairs[:, 1]).sum())
        number, both_have_names = numberings[guess], categories.names and places
        if both_have_names or categories.are_ids or guess != "same":
            cause = "the two sides do not both name their classes"
            cause = f"the model has no class named {listing(unknown)}" if both_have_names else cause
            problem = (
                f"{cause}, so how the labels' classes go with the model's is a guess: {_IN_WORDS[guess]}. If that is"
                f" right, add --label-numbering {guess}; otherwise list the model's classes in --classes"
            )
    if confused := _confused(number(pairs[:, 0]), pairs[:, 1]):
        labelled = int(pairs[number(pairs[:, 0]) == confused[0], 0][0])
        problem = (
            f"the labels' class order is not the model's: the boxes of their class {categories.names.get(labelled, labelled)}"
            f" are found as its class {confused[1]}. Give labels with class names, and list the model's classes in its"
            " own order in --classes"
        )
    return [replace(truth, classes=number(truth.classes)) for truth in truths], problem


def _confused(labelled: Array, found: Array) -> tuple[int, int] | None:
    """Return a labelled class and another of the model's that mostly go with each other. A weak class is not enough."""
    for (one, other), count in Counter(zip(labelled.tolist(), found.tolist(), strict=True)).most_common():
        if (
            one != other
            and count >= _FEWEST_CONFUSED
            and 2 * count > max((labelled == one).sum(), (found == other).sum())
        ):
            return one, other
    return None


def _pairs(truths: Sequence[Truth], found: Sequence[Boxes]) -> Array:
    """Return a row of the labelled class and the model's, wherever two boxes are in the same place."""
    pairs = []
    for truth, boxes in zip(truths, found, strict=True):
        true, ours = np.nonzero(overlaps(truth.corners, boxes.corners) >= 0.5)
        pairs.append(np.stack([truth.classes[true], boxes.classes[ours]], axis=1))
    return np.concatenate(pairs)


def _numberings(categories: Array) -> dict[LabelNumbering, Callable[[Array], Array]]:
    """The usual ways from a label's class to the model's. A class that has no number there keeps apart."""

    def place_among(ids: Array) -> Callable[[Array], Array]:
        return lambda classes: np.where(np.isin(classes, ids), np.searchsorted(ids, classes), -2 - classes)

    return {
        "same": lambda classes: classes,
        "ordered": place_among(categories),
        "minus-1": lambda classes: classes - 1,
        "plus-1": lambda classes: classes + 1,
        "to-coco80": place_among(_COCO_IDS),
        "to-coco91": lambda classes: np.where(
            np.isin(classes, range(80)), _COCO_IDS[classes.clip(0, 79)], -2 - classes
        ),
    }
