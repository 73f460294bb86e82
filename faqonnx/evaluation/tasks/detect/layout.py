"""Where a head's boxes, scores and classes lie in a model's outputs, and reading them from there."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from faqonnx.base.errors import InputError, listing
from faqonnx.base.weight import Array
from faqonnx.data.pictures.window import Size
from faqonnx.evaluation.tasks.detect.boxes import Boxes, corners_of
from faqonnx.evaluation.tasks.detect.evidence import Evidence, strides_for
from faqonnx.evaluation.tasks.detect.heads import Head

_MOST_CHOSEN = 300  # boxes that an end-to-end head usually keeps


class Mismatch(Exception):
    """The outputs cannot be those of a head. The message is a clause that says why."""


class Columns(NamedTuple):
    """Some columns of one output, which is read as a table with a row for each box."""

    output: int
    width: int
    start: int = 0
    stop: int | None = None
    transposed: bool = False  # the output has a column for each box

    def of(self, outputs: list[Array]) -> Array:
        array = outputs[self.output]
        table = array.reshape(self.width, -1).T if self.transposed else array.reshape(-1, self.width)
        return table[:, self.start : self.stop]


@dataclass(frozen=True)
class Layout:
    """A head, and where its values are in one model's outputs."""

    head: Head
    boxes: Columns
    scores: Columns
    classes: Columns | None = None
    picture: Columns | None = None  # the place in the batch of each box's picture
    count: Columns | None = None  # how many of the rows are boxes
    prototypes: int | None = None  # the place of the output whose planes a row's last columns weigh into its mask
    one_list: bool = False  # the boxes of all pictures in a batch are rows of one table

    @property
    def used(self) -> set[int]:
        """The places of the outputs that are read."""
        places = {each.output for each in vars(self).values() if isinstance(each, Columns)}
        return places if self.prototypes is None else places | {self.prototypes}

    def by_picture(self, outputs: list[Array], pictures: int) -> list[list[Array]]:
        """Return the outputs in which to look for each picture's boxes."""
        if not self.one_list:
            return [[output[picture : picture + 1] for output in outputs] for picture in range(pictures)]
        if pictures > 1 and self.picture is None:
            raise InputError("The model's boxes do not say which picture of a batch they are in. Give --batch-size 1.")
        return [outputs] * pictures

    def scored(self, own: list[Array]) -> tuple[Array, Array]:
        """Return each row's score and class. A box with a score for each class is of the class that scores highest."""
        head, table = self.head, self.scores.of(own).astype(np.float32)
        if "table" not in head.arrangement:
            return table[:, 0], self.classes.of(own)[:, 0] if self.classes else np.zeros(len(table))
        if head.scoring == "objectness":
            table = table[:, 1:] * table[:, :1]
        elif head.scoring == "sigmoid":
            table = 1 / (1 + np.exp(-table))
        elif head.scoring == "softmax":
            table = np.exp(table - table.max(1, keepdims=True))
            table /= table.sum(1, keepdims=True)
        if head.background is not None:
            table[:, head.background] = 0
        return table.max(1), table.argmax(1)

    def candidates(self, own: list[Array], picture: int, size: Size, floor: float) -> tuple[Boxes, Array]:
        """Return one picture's boxes that score at least `floor`, in any order, and the rows that they come from."""
        scores, classes = self.scored(own)
        kept = scores >= floor
        if self.picture:
            kept &= self.picture.of(own)[:, 0] == picture
        if self.count:
            kept &= np.arange(len(kept)) < self.count.of(own)[0, 0]
        rows = np.flatnonzero(kept)
        boxes = self.boxes.of(own)[rows].astype(np.float32)
        if self.head.form == "grid":
            cells = _grid(size, len(kept))[rows]
            boxes = np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:])]) * cells[:, 2:]
        boxes = boxes if self.head.form == "corners" else corners_of(boxes)
        boxes = boxes[:, [1, 0, 3, 2]] if self.head.y_first else boxes
        return Boxes(boxes * np.tile(size[::-1], 2) if self.head.shares else boxes, scores[rows], classes[rows]), rows

    def masks(self, own: list[Array], rows: Array) -> Array:
        """Return the masks of these rows, as large as the prototypes and not yet cut to their boxes."""
        assert self.prototypes is not None
        planes = own[self.prototypes][0]
        coefficients = self.boxes._replace(start=-len(planes), stop=None).of(own)
        return np.tensordot(coefficients[rows].astype(np.float32), planes, 1) > 0


def lay_out(head: Head, evidence: Evidence, outputs: list[Array], pictures: int) -> Layout:
    """Find the head's values by the outputs' shapes, types and names, or raise Mismatch."""
    if evidence.unread_columns:
        raise Mismatch(evidence.unread_columns)
    if head.arrangement in ("lists", "two tables"):
        layouts = list((_lists if head.arrangement == "lists" else _two_tables)(head, evidence, outputs, pictures))
    else:
        planes = {place: output.shape[1] for place, output in enumerate(outputs) if output.ndim == 4}
        layouts = [
            replace(layout, prototypes=place)
            for place, coefficients in (planes.items() if head.masks else [(None, 0)])
            for layout in (_table if head.arrangement == "table" else _rows)(head, evidence, outputs, coefficients)
        ]
    if not layouts:
        shapes = listing([list(output.shape[1:]) for output in outputs])
        classes = f" for its {len(evidence.classes)} classes" if evidence.classes else ""
        raise Mismatch(f"its outputs of {shapes} a sample do not have that head's shapes{classes}")
    if any(layout.used != layouts[0].used for layout in layouts):
        raise Mismatch("several of its outputs hold boxes, as if each stride had its own")
    # The scores of four classes have the shape of boxes. transformers gives its logits first, and others their boxes.
    layout = layouts[-1 if head.swapped != (head.scoring in ("sigmoid", "softmax")) else 0]
    boxes = outputs[layout.boxes.output]
    is_shared = layout.picture is not None or boxes.ndim == 2 or len(boxes) != pictures
    return replace(layout, one_list=is_shared and "table" not in head.arrangement)


def _has_classes(head: Head, evidence: Evidence, scores: int) -> bool:
    """Whether so many columns of scores suit the head, and the classes that the model names."""
    classes = scores - (head.scoring == "objectness" or head.background is not None)
    return classes > 0 and (
        not evidence.classes or len(evidence.classes) in (classes, classes + (head.background == 0))
    )


def _table(head: Head, evidence: Evidence, outputs: list[Array], coefficients: int) -> Iterator[Layout]:
    if "i" in evidence.parts:
        raise Mismatch("its graph puts class numbers among the scores")
    if re.fullmatch(r".s+\?+", evidence.parts) and not head.masks:
        raise Mismatch("its graph puts further columns after the scores, such as keypoints or an angle")
    for place, output in enumerate(outputs):
        if output.dtype.kind != "f" or output.ndim not in (3, 3 - evidence.has_nms):
            continue
        first, last = np.atleast_2d(output[0]).shape
        may_turn = head.scoring == "probabilities" and head.duplicates and not evidence.has_nms
        first_fits, last_fits = (bool(evidence.anchors_per_cell(side)) for side in (first, last))
        transposed = may_turn and (last_fits, last) >= (first_fits, first)
        if last_fits and last > first and not (transposed or evidence.has_nms):
            continue
        count, width = (last, first) if transposed else (first, last)
        anchors = evidence.anchors_per_cell(count)
        if (head.form == "grid" and anchors != 1) or (anchors == 3 and head.scoring != "objectness"):
            continue
        if _has_classes(head, evidence, (end := width - coefficients) - 4):
            yield Layout(head, Columns(place, width, 0, 4, transposed), Columns(place, width, 4, end, transposed))


def _rows(head: Head, evidence: Evidence, outputs: list[Array], coefficients: int) -> Iterator[Layout]:
    if re.fullmatch(".s", evidence.parts):
        raise Mismatch("its graph puts only scores after each box, and no class")
    order = [{"score": "class", "class": "score"}.get(each, each) if head.swapped else each for each in head.columns]
    ends = np.cumsum([0, *(4 if each == "box" else 1 for each in order)]).tolist()
    for place, output in enumerate(outputs):
        is_table = output.ndim == 3 or output.shape[1:-2] == (1,) or (output.ndim == 2 and evidence.chooses)
        if output.dtype.kind != "f" or not is_table:
            continue
        count, width = output.shape[-2:]
        if not evidence.chooses and count > _MOST_CHOSEN and evidence.anchors_per_cell(count):
            continue
        if width == ends[-1] + coefficients:
            found = {each: Columns(place, width, ends[step], ends[step + 1]) for step, each in enumerate(order)}
            yield Layout(head, found["box"], found["score"], found["class"], found.get("picture"))


def _two_tables(head: Head, evidence: Evidence, outputs: list[Array], pictures: int) -> Iterator[Layout]:
    tables = [place for place, output in enumerate(outputs) if output.ndim == 3 and output.dtype.kind == "f"]
    for place in _named(evidence, tables, "box") or tables:
        if 4 not in outputs[place].shape[1:]:
            continue
        boxes, count = Columns(place, 4, transposed=outputs[place].shape[2] != 4), outputs[place][0].size // 4
        others = [other for other in tables if other != place and count in outputs[other].shape[1:]]
        for other in _named(evidence, others, "logits|score|conf") or others:
            transposed = outputs[other].shape[1] != count
            width = outputs[other].shape[1 if transposed else 2]
            if _has_classes(head, evidence, width):
                yield Layout(head, boxes, scores=Columns(other, width, transposed=transposed))


def _lists(head: Head, evidence: Evidence, outputs: list[Array], pictures: int) -> Iterator[Layout]:
    """The lists are told apart by their names, then by their types, and last by their order.

    MMDetection puts the score after each box.
    """
    for place, output in enumerate(outputs):
        if output.ndim not in (3, 3 - evidence.chooses) or (width := output.shape[-1]) not in (4, 5):
            continue
        rows, others = output.size // width, [other for other in range(len(outputs)) if other != place]
        counts = [other for other in others if outputs[other].size == pictures]
        counts = _named(evidence, counts, "num|count|valid") if rows == pictures else counts
        shapes = output.shape[:-1], (*output.shape[:-1], 1)
        lists = [other for other in others if outputs[other].shape in shapes and other not in counts]
        classes = _named(evidence, lists, "class|label|categor") or [
            each for each in lists if outputs[each].dtype.kind != "f"
        ]
        rest = [each for each in lists if each not in classes][:: -1 if head.swapped else 1]
        scores = _named(evidence, rest, "score|conf") or rest[: 5 - width]
        classes = classes or [each for each in rest if each not in scores]
        if width + len(scores) == 5 and len(classes) <= 1 and (scores or classes):
            yield Layout(
                head,
                boxes=Columns(place, width, 0, 4),
                scores=Columns(scores[0], 1) if scores else Columns(place, width, 4),
                classes=Columns(classes[0], 1) if classes else None,
                count=Columns(counts[0], 1) if counts else None,
            )


def _named(evidence: Evidence, places: list[int], pattern: str) -> list[int]:
    return [place for place in places if re.search(pattern, evidence.names[place], re.IGNORECASE)]


@cache
def _grid(size: Size, cells: int) -> Array:
    """Each cell's column, row and stride."""
    if (strides := strides_for(size, cells)) is None:
        raise InputError(
            f"The model's {cells:,} boxes fit no grid over {size[1]} x {size[0]}. Give pictures of one size."
        )
    shapes = [(stride, -(size[0] // -stride), -(size[1] // -stride)) for stride in strides]
    return np.array([(x, y, stride) for stride, rows, columns in shapes for y, x in np.ndindex(rows, columns)])
