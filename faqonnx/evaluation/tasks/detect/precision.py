"""COCO's mean average precision. The boxes are matched once, and any resample of the pictures is then only summed."""

from collections.abc import Sequence

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.evaluation.tasks.detect.boxes import MOST_RANKED, Boxes, overlaps, pairs
from faqonnx.evaluation.tasks.detect.truth import Truth

_RECALLS = np.linspace(0, 1, 101)
_OVERLAPS = np.linspace(0.5, 0.95, 10)


class Ranking:
    """All boxes of all pictures, by class and then by falling score, each known to be right or wrong at each overlap."""

    def __init__(self, found: Sequence[Boxes], truths: Sequence[Truth]) -> None:
        true_classes = np.concatenate([truth.classes[~truth.crowds] for truth in truths])
        known, self._true_classes = np.unique(true_classes, return_inverse=True)
        self._true_pictures = np.repeat(np.arange(len(truths)), [(~truth.crowds).sum() for truth in truths])
        ranked = [boxes.at(np.flatnonzero(np.isin(boxes.classes[:MOST_RANKED], known))) for boxes in found]
        classes = np.searchsorted(known, np.concatenate([boxes.classes for boxes in ranked]))
        pictures = np.repeat(np.arange(len(ranked)), [len(boxes.scores) for boxes in ranked])
        order = np.lexsort((pictures, -np.concatenate([boxes.scores for boxes in ranked]), classes))
        matched = np.concatenate(list(map(_matched, ranked, truths)), axis=2)[..., order]
        # Precision peaks only at boxes that match, so the many others need only be counted.
        self._pictures, self._places = pictures[order], np.flatnonzero(matched.any((0, 1)))
        self._right, self._ignored = matched[..., self._places]
        self._classes = classes[order][self._places]
        self._first_box = np.searchsorted(classes[order], self._classes)
        self._first_match = np.searchsorted(self._classes, self._classes)

    def mean_precisions(self, weights: Array) -> Array:
        """Return mAP over all overlaps, and at 0.5, with each picture counted as often as its weight says."""
        wanted = np.bincount(self._true_classes, weights[self._true_pictures])
        if not wanted.any():
            return np.full(2, np.nan)
        each = weights[self._pictures]
        ranks = np.concatenate([[0], each.cumsum()])
        right, ignored = (self._within_classes(kind * each[self._places]) for kind in (self._right, self._ignored))
        precision = right / np.maximum(ranks[self._places + 1] - ranks[self._first_box] - ignored, 1)
        # The best precision at this recall or a higher one. The offsets keep each class from seeing the later ones.
        best = np.maximum.accumulate((precision - 2 * self._classes)[:, ::-1], axis=1)[:, ::-1] + 2 * self._classes
        reached = np.searchsorted(_RECALLS, right / np.maximum(wanted[self._classes], 1), side="right")
        before = np.where(self._first_match == np.arange(len(self._places)), 0, np.roll(reached, 1, axis=1))
        by_overlap = (best * (reached - before)).sum(1) / len(_RECALLS) / np.count_nonzero(wanted)
        return np.array([by_overlap.mean(), by_overlap[0]]).clip(0, 1)

    def _within_classes(self, counts: Array) -> Array:
        sums = counts.cumsum(1)
        return np.asarray(sums - (sums - counts)[:, self._first_match])


def _matched(boxes: Boxes, truth: Truth) -> Array:
    """Return bool [2, overlaps, boxes]: whether a box has a label of its own, and whether it only lies in a crowd."""
    overlap = overlaps(truth.clip(boxes.corners), truth.corners, truth.crowds)
    overlap *= boxes.classes[:, None] == truth.classes
    single = overlap[:, ~truth.crowds][:, ::-1]  # of two labels that overlap a box equally, COCO takes the later
    right = np.zeros((len(_OVERLAPS), len(overlap)), bool)
    for step, least in enumerate(_OVERLAPS):
        right[step, [place for place, _ in pairs(single, least)]] = True
    return np.stack([right, ~right & (overlap[:, truth.crowds].max(1, initial=0) >= _OVERLAPS[:, None])])
