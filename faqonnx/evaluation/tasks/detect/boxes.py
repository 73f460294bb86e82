"""One picture's boxes: their overlaps, dropping duplicates, and comparing two models' boxes."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx.parser import parse_model

from faqonnx.base.weight import Array
from faqonnx.data.pictures.window import Size
from faqonnx.graph.model import Model
from faqonnx.runtime.session import Session

# These are Ultralytics' limits, and COCO's. They also keep a ruined model with thousands of boxes quick to judge.
_MOST_CANDIDATES, _MOST_COUNTED, MOST_RANKED = 3000, 300, 100
_FARTHEST = 1e6  # pixels
MASK_IOU = 0.75  # at 0.5, a ruined mask that fills its box would match most objects


class Boxes(NamedTuple):
    """Boxes in one picture. A model's come in the order of falling scores."""

    corners: Array  # rows of x1, y1, x2, y2, in pixels of the model's input
    scores: Array
    classes: Array

    def at(self, places: Array | slice) -> "Boxes":
        return Boxes(self.corners[places], self.scores[places], self.classes[places])

    def above(self, threshold: float) -> "Boxes":
        return self.at(self.scores >= threshold)


def corners_of(centred: Array) -> Array:
    """Turn rows of a centre, a width and a height into corners."""
    return np.hstack([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2])


def best_boxes(found: Boxes, *, nms_iou: float | None, threshold: float) -> tuple[Boxes, Array]:
    """Sort the boxes, drop duplicates if there is an `nms_iou`, and keep those that count or that COCO would rank.

    Their places in `found` are returned too. A box with NaN in its corners stays, with no area, and counts as a false one.
    """
    corners = np.where(np.isfinite(found.corners).all(1, keepdims=True), found.corners, 0).clip(-_FARTHEST, _FARTHEST)
    classes = np.nan_to_num(found.classes.astype(float), nan=-1).clip(-1, 2**30).round().astype(np.int32)
    places = np.argsort(-found.scores, kind="stable")[:_MOST_CANDIDATES]
    found = Boxes(corners.astype(np.float32), found.scores.clip(0, 1).astype(np.float32), classes)
    if nms_iou is not None and len(places) > 1:
        places = places[_survivors(found.at(places), nms_iou)]
    places = places[: min(max(int((found.scores[places] >= threshold).sum()), MOST_RANKED), _MOST_COUNTED)]
    return found.at(places), places


def _survivors(found: Boxes, nms_iou: float) -> Array:
    """Non-maximum suppression within each class. The classes are moved apart, so that one pass serves them all."""
    reach = 4 * float(np.median(np.abs(found.corners).max(1))) + 4096
    apart = found.corners.clip(-reach, reach) + 2 * reach * np.unique(found.classes, return_inverse=True)[1][:, None]
    inputs = {
        "boxes": apart[None].astype(np.float32),
        "scores": found.scores[None, None],
        "most": np.array([_MOST_COUNTED], np.int64),
        "iou": np.array([nms_iou], np.float32),
    }
    return _suppression().run(inputs)[0][:, 2]


@cache
def _suppression() -> Session:
    proto = parse_model("""
        <ir_version: 8, opset_import: ["" : 13]>
        suppression (float[] boxes, float[] scores, int64[] most, float[] iou) => (int64[] kept)
            { kept = NonMaxSuppression(boxes, scores, most, iou) }""")
    return Session(Model.load(proto), threads=1)


def overlaps(ours: Array, theirs: Array, crowds: Array | bool = False) -> Array:
    """Return the intersection over union of each of our corners with each of theirs. With a crowd, it is over ours."""
    a, b = ours.T[:, :, None], theirs.T[:, None, :]
    width, height = (np.maximum(np.minimum(a[i + 2], b[i + 2]) - np.maximum(a[i], b[i]), 0) for i in (0, 1))
    area = (a[2] - a[0]) * (a[3] - a[1])
    union = np.where(crowds, area, area + (b[2] - b[0]) * (b[3] - b[1]) - width * height)
    return np.asarray(width * height / np.maximum(union, 1e-12))


def _overlaps_within_classes(ours: Boxes, theirs: Boxes) -> Array:
    """A box overlaps its own copy fully, even if it has no area."""
    same = (ours.corners[:, None] == theirs.corners).all(2)
    return np.asarray(
        np.maximum(overlaps(ours.corners, theirs.corners), same) * (ours.classes[:, None] == theirs.classes)
    )


def pairs(overlap: Array, match_iou: float) -> Iterator[tuple[int, int]]:
    """Yield the row and column of the boxes that match. The rows choose in turn, the free box that overlaps most."""
    overlap = overlap.copy()
    for place in np.flatnonzero((overlap >= match_iou).any(1)):
        if overlap[place, partner := overlap[place].argmax()] >= match_iou:
            yield int(place), int(partner)
            overlap[:, partner] = 0


def match(ours: Boxes, theirs: Boxes, match_iou: float) -> tuple[Array, Array]:
    """Tell for each box of either side whether it has a partner."""
    ours_matched, theirs_matched = np.zeros(len(ours.scores), bool), np.zeros(len(theirs.scores), bool)
    for place, partner in pairs(_overlaps_within_classes(ours, theirs), match_iou):
        ours_matched[place] = theirs_matched[partner] = True
    return ours_matched, theirs_matched


def shared_masks(ours: Boxes, theirs: Boxes, masks: tuple[Array, Array], size: Size, match_iou: float) -> int:
    """Count the matching boxes whose masks match too, within the box of `theirs`. `masks` has those of both sides."""
    shared, cells_per_pixel = 0, np.tile(np.divide(masks[1].shape[1:], size)[::-1], 2)
    for place, partner in pairs(_overlaps_within_classes(ours, theirs), match_iou):
        corners = (theirs.corners[partner] * cells_per_pixel).clip(0)
        (left, top), (right, bottom) = corners[:2].astype(int), np.ceil(corners[2:]).astype(int)
        one, other = masks[0][place, top:bottom, left:right], masks[1][partner, top:bottom, left:right]
        shared += int((one & other).sum() >= MASK_IOU * (one | other).sum())
    return shared


def soft_match(ours: Boxes, theirs: Boxes) -> tuple[float, float]:
    """Return the score that both sides share, weighted by overlap, and the score of both in all.

    Their ratio is like F1, but has no threshold: it moves with each small shift of a box or a score, weak boxes included.
    """
    shared = _overlaps_within_classes(ours, theirs) * np.minimum(ours.scores[:, None], theirs.scores)
    both = shared.max(0, initial=0).sum() + shared.max(1, initial=0).sum()
    return float(both), float(ours.scores.sum() + theirs.scores.sum())
