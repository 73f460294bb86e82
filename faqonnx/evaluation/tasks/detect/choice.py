"""Choosing a detector's head: the one that is stated, or that its metadata or graph prove, or else a guess.

Values can rule a head out, and they rank the guesses. They never prove one.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from faqonnx.base.errors import InputError, listing
from faqonnx.base.weight import Array
from faqonnx.data.labels import are_whole_numbers
from faqonnx.evaluation.tasks.detect.evidence import Evidence
from faqonnx.evaluation.tasks.detect.heads import HEADS, Head
from faqonnx.evaluation.tasks.detect.layout import Layout, Mismatch, lay_out

_SLACK = 0.05  # by which a quantized probability may lie outside 0 to 1
_MANY = 20  # boxes; fewer may well be all of objects, or fit both corners and centres
_NOTHING, _SOMETHING = 0.2, 0.25  # the scores below which most of a dense head's boxes lie, and above which one counts
_LARGEST_OFFSET = 16  # from an anchor or a cell; boxes in pixels reach further, and may begin outside the picture
_MOST_QUERIES = 1000  # a head with more boxes than this has not removed its duplicates


@dataclass(frozen=True)
class KnownHead:
    """A model's layout, and how its head is known."""

    layout: Layout
    source: Literal["stated", "proved", "guessed"]
    is_settled: bool  # if not, the outputs held no box, and later ones may still rule the head out


def choose_head(stated: str | None, evidence: Evidence, outputs: list[Array], pictures: int) -> KnownHead:
    """Raise InputError if the outputs contradict a stated head, and Mismatch if they fit none."""
    source: Literal["stated", "proved", "guessed"]
    with np.errstate(all="ignore"):
        if stated:
            layout, source = _stated(Head.named(stated), evidence, outputs, pictures), "stated"
        elif proved := _proved(evidence, outputs, pictures):
            layout, source = proved, "proved"
        elif guess := _guess(evidence, outputs, pictures):
            layout, source = guess, "guessed"
        else:
            shapes = listing([list(output.shape[1:]) for output in outputs])
            unknown = f"its outputs of {shapes} a sample are not decoded boxes and scores in any known layout"
            raise Mismatch(evidence.unread_columns or unknown)
        return KnownHead(layout, source, _finds_something(layout, outputs, pictures))


def is_detector(evidence: Evidence, outputs: list[Array], pictures: int) -> bool:
    """Whether it would be wrong to judge the model as anything else, even if its boxes cannot be read."""
    if evidence.has_nms or (evidence.task in ("detect", "segment", "pose", "obb") and outputs[0].ndim == 3):
        return True
    if evidence.size is None:
        return False
    shapes = [output.shape[1:] for output in outputs]
    tables = [shape for shape in shapes if len(shape) == 2]
    has_anchors = any(min(each) >= 4 and max(each) > 100 and evidence.anchors_per_cell(max(each)) for each in tables)
    has_boxes = any(each[1] == 4 and each[0] > 1 and sum(each[0] in other for other in shapes) > 1 for each in tables)
    # YOLO's feature maps before decoding have three anchors for each cell.
    cells = sum(shape[1] * shape[2] for shape in shapes if len(shape) > 2 and shape[0] % 3 == 0)
    if has_anchors or has_boxes or (len(shapes) > 1 and evidence.anchors_per_cell(cells) == 1):
        return True
    with np.errstate(all="ignore"):
        layout = _guess(evidence, outputs, pictures)
        if layout is None and outputs[0].ndim == 3:  # rows with keypoints or an angle begin like any others
            outputs = [outputs[0][..., :6]]
            layout = _guess(evidence, outputs, pictures)
    if layout is None or layout.head.arrangement != "table":
        return layout is not None
    boxes, scores = (each.of(layout.by_picture(outputs, 1)[0]) for each in (layout.boxes, layout.scores))
    if not layout.head.shares:
        return len(boxes) > 1 and bool(boxes.any())
    # A table of shares looks like any other probabilities, such as those of a text's letters.
    adds_up = np.allclose(boxes.sum(1) + scores.sum(1), 1, atol=0.1)
    return bool(evidence.anchors_per_cell(len(boxes)) or (evidence.parts and len(boxes) >= _MANY)) and not adds_up


def _stated(head: Head, evidence: Evidence, outputs: list[Array], pictures: int) -> Layout:
    try:
        layout = _checked(lay_out(head, evidence, outputs, pictures), outputs)
        if not evidence.classes and _is_crowded(layout, outputs):
            guess = _guess(evidence, outputs, pictures)
            if guess and not _is_crowded(guess, outputs):
                raise Mismatch("read so, nearly every box would be of an object")
    except Mismatch as reason:
        guess = _proved(evidence, outputs, pictures) or _guess(evidence, outputs, pictures)
        remedy = f"They fit --head {guess.head.name}: {guess.head}" if guess else "Judge the model with --metric"
        raise InputError(f"--head {head.name} contradicts the model's outputs: {reason}. {remedy}.") from reason
    return layout


def _proved(evidence: Evidence, outputs: list[Array], pictures: int) -> Layout | None:
    layouts = []
    for name in evidence.possible_heads(outputs[0].shape[-1]):
        with suppress(Mismatch):
            layouts.append(lay_out(Head.named(name), evidence, outputs, pictures))
    with suppress(Mismatch):
        # Without the number of classes, only the values can show that a column is no score.
        if len(layouts) == 1 and (evidence.classes or not _is_crowded(layouts[0], outputs)):
            return _checked(layouts[0], outputs)
    return None


def _guess(evidence: Evidence, outputs: list[Array], pictures: int) -> Layout | None:
    """Of the heads that nothing rules out, take one by which a few boxes stand out, with the fewest endings."""
    heads = [(0, head) for head in HEADS.values()]
    for ending in ("seg", "corners", "centres", "shares", "pixels", "swapped"):
        heads += [(endings + 1, changed) for endings, head in heads if (changed := head.ending_in(ending))]
    ranked = []
    for endings, head in heads:
        with suppress(Mismatch):
            layout = _checked(lay_out(head, evidence, outputs, pictures), outputs)
            boxes = len(layout.boxes.of(layout.by_picture(outputs, 1)[0]))
            if head.duplicates or "table" not in head.arrangement or boxes <= _MOST_QUERIES:
                finds_nothing = not _finds_something(layout, outputs, pictures)
                read = len(layout.used - {layout.prototypes})
                ranked.append(((_is_crowded(layout, outputs), finds_nothing, -read, endings), layout))
    return min(ranked, key=lambda each: each[0])[1] if ranked else None


def _checked(layout: Layout, outputs: list[Array]) -> Layout:
    """Raise Mismatch if the values cannot mean what the head says."""
    head, is_table = layout.head, "table" in layout.head.arrangement
    own = layout.by_picture(outputs, 1)[0] if is_table else outputs
    scores, boxes = (np.nan_to_num(each.of(own), posinf=0, neginf=0) for each in (layout.scores, layout.boxes))
    live = np.ones(len(boxes), bool) if is_table else (scores[:, 0] > 0) | (scores[:, 0] < -1)  # padding is 0 or -1
    scores, boxes = scores[live], boxes[live & boxes.any(1)]
    are_probabilities = scores.min(initial=0) >= -_SLACK and scores.max(initial=0) <= 1 + _SLACK
    if head.scoring in ("probabilities", "objectness") and not are_probabilities:
        raise Mismatch("its scores would not lie from 0 to 1")
    if head.scoring in ("sigmoid", "softmax") and are_probabilities and scores.any():
        raise Mismatch("its logits would all lie from 0 to 1, as probabilities do")
    if head.arrangement == "table" and head.scoring == "probabilities" and len(scores) >= _MANY:
        usual = np.median(scores, axis=0)
        if usual[0] < _SLACK and usual.max() > _SOMETHING:
            raise Mismatch("a column that is high for most boxes would be a class, and may be an angle or a keypoint")
    for columns in filter(None, (layout.classes, layout.picture)):
        if not are_whole_numbers(np.nan_to_num(columns.of(own)[live], posinf=0, neginf=0).round(3)):
            raise Mismatch("its classes would not be whole numbers")
    is_background = scores[:, head.background or 0] >= scores.max(1)
    if head.background is not None and len(scores) >= _MANY and is_background.mean() < 0.25:
        raise Mismatch("its score for no object would seldom be the highest")
    if len(boxes) and (problem := _problem_with(boxes, head)):
        raise Mismatch(f"its boxes {problem}")
    return layout


def _problem_with(boxes: Array, head: Head) -> str:
    reach, rising = np.quantile(np.abs(boxes).max(1), 0.9), (boxes[:, 2:] >= boxes[:, :2]).all(1).mean()
    if head.form == "grid":
        return "" if boxes.min() < 0 and reach < _LARGEST_OFFSET and not head.shares else "are not offsets from a grid"
    are_signed = len(boxes) >= _MANY and reach < _LARGEST_OFFSET and (boxes < -_SLACK).mean() > 0.35
    if are_signed or (boxes.max(1) <= 0).mean() > 0.5:
        return "are negative as often as not, as offsets from anchors are"
    if (reach <= 2) != head.shares:
        return "are too large for shares of the picture" if head.shares else "are too small for pixels"
    if head.form == "corners":
        return "" if rising > 0.75 else "would end before they start"
    if (boxes[:, 2:] >= 0).all(1).mean() < 0.99:
        return "would have negative sizes"
    return "all end after they start, as corners do" if len(boxes) >= _MANY and rising > 0.9 else ""


def _is_crowded(layout: Layout, outputs: list[Array]) -> bool:
    """Most boxes of a table are of nothing. If they score high, a column has been taken for what it is not."""
    scores, _ = layout.scored(layout.by_picture(outputs, 1)[0])
    return "table" in layout.head.arrangement and len(scores) >= _MANY and bool(np.median(scores) > _NOTHING)


def _finds_something(layout: Layout, outputs: list[Array], pictures: int) -> bool:
    sides = layout.by_picture(outputs, 1 if layout.one_list else pictures)
    return any((layout.scored(own)[0] >= _SOMETHING).any() for own in sides)
