"""A detector's figures. The boxes of one picture tend to be lost together, so the bounds take pictures as the samples."""

from collections.abc import Sequence

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.evaluation import estimates
from faqonnx.evaluation.class_means import ClassMeans
from faqonnx.evaluation.figure import Figure, against_original
from faqonnx.evaluation.tasks.detect.boxes import Boxes
from faqonnx.evaluation.tasks.detect.precision import Ranking
from faqonnx.evaluation.tasks.detect.truth import Truth


def against_reference(counts: Array, match_iou: float) -> list[Figure]:
    """`counts` has for each picture the boxes that match, the model's, and the original's.

    There are no figures if the original has no boxes.
    """
    matched, ours, theirs = counts.T
    if not theirs.any():
        return []
    f1 = (
        "Twice the boxes that the model shares with the original, over the boxes of both. A box is shared if both have"
        f" one of the same class, and the two overlap by {match_iou:g} of their union."
    )
    recall = "The share of the original's boxes that the model finds too."
    precision = "The share of the model's boxes that the original finds too."
    return [
        Figure(name, "B" + title[1:], title, meaning, share_of_boxes(matched, boxes), constant=0)
        for name, title, meaning, boxes in (
            ("box_f1", "box F1", f1, (ours + theirs) / 2),
            ("box_recall", "box recall", recall, theirs),
            ("box_precision", "box precision", precision, ours),
        )
    ]


def against_labels(truths: list[Truth], ours: list[Boxes], theirs: list[Boxes]) -> list[Figure]:
    """`theirs` are the original's boxes, and empty if there is no reference."""
    means = mean_precisions(truths, *(side for side in (ours, theirs) if side))
    meaning = "COCO's mean average precision against the labelled boxes, at "
    figures = [
        Figure("map", "mAP", "mAP", meaning + "overlaps from 0.5 to 0.95.", means.mean(0), constant=0),
        Figure("map50", "mAP50", "mAP50", meaning + "an overlap of 0.5.", means.mean(1), constant=0),
    ]
    if not theirs:
        return figures
    lost = means.points_lost(before=2, after=0)
    reference_map, drop = against_original(figures[0], means.mean(2), lost)
    return [*figures, reference_map, against_original(figures[1], means.mean(3), lost)[0], drop]


def share_of_boxes(hits: Array, boxes: Array) -> estimates.Estimate:
    """The share of hits among all pictures' boxes, or 0 if there are no boxes."""
    return estimates.ratio(hits, boxes, ends=(0, 1)) if boxes.any() else estimates.certain(0, len(boxes))


def mean_precisions(truths: Sequence[Truth], *models: Sequence[Boxes]) -> ClassMeans:
    """The mAP and the mAP50 of each model's boxes in turn. The last model's boxes show which classes there are."""
    rankings = [Ranking(found, truths) for found in models]
    labelled = [truth.classes[~truth.crowds] for truth in truths]
    classes = np.unique(np.concatenate([*labelled, *(boxes.classes for boxes in models[-1])]))
    amounts = np.array([np.bincount(np.searchsorted(classes, each), minlength=len(classes)) for each in labelled])
    return ClassMeans(lambda weights: np.concatenate([each.mean_precisions(weights) for each in rankings]), amounts)
