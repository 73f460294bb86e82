"""Bounds for figures over boxes. The boxes of one picture tend to be lost together, so the pictures are the samples."""

from collections.abc import Sequence

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.evaluation import estimates
from faqonnx.evaluation.class_means import ClassMeans
from faqonnx.evaluation.tasks.detect.boxes import Boxes
from faqonnx.evaluation.tasks.detect.precision import Ranking
from faqonnx.evaluation.tasks.detect.truth import Truth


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
