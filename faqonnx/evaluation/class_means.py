"""Bounds for means over classes, such as mIoU and mAP, where a rare class counts as much as a common one."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.evaluation import estimates
from faqonnx.evaluation.estimates import Estimate, Interval

_RESAMPLES = 200
# Data cannot tell a very rare class from one that never occurs. Without a floor, no data that lacks a class could pass.
_RAREST_CLASS = 0.01  # of the pictures


class ClassMeans:
    """Several means over the classes of the same pictures, each from 0 to 1, which share their resamples.

    `means` computes them all, with each picture counted as often as its weight says. `amounts` is [pictures, classes], and
    has the true pixels or boxes. It has a column for each class that the model knows, also if no picture shows it.
    """

    def __init__(self, means: Callable[[Array], Array], amounts: Array) -> None:
        self._pictures = pictures = len(amounts)
        self._means = cache(lambda rows: means(np.bincount(np.frombuffer(rows, np.int64), minlength=pictures)))
        occurrences = np.count_nonzero(amounts, axis=0)
        self._present, self._absent = max(int((occurrences > 0).sum()), 1), int((occurrences == 0).sum())
        self._seen_once = int((occurrences == 1).sum())
        # The share of a mean that hangs on one picture: on a usual one, or on a rare class's most important one.
        shares = amounts / np.maximum(amounts.sum(0), 1) / self._present
        self._stake = float(max(np.square(shares.sum(1)).sum(), shares.max(initial=0)))

    def mean(self, place: int) -> Estimate:
        return self._estimate(lambda means: means[place], ends=(0, 1), extremes=(0, 1))

    def points_lost(self, before: int, after: int) -> Estimate:
        """The mean at the place `before` less that at `after`."""
        original = 100 * self.mean(before).value
        return self._estimate(
            lambda means: 100 * (means[before] - means[after]), ends=(-100, 100), extremes=(original - 100, original)
        )

    def _of(self, rows: Array) -> Array:
        return self._means(rows.astype(np.int64).tobytes())

    def _estimate(self, pick: Callable[[Array], float], *, ends: Interval, extremes: Interval) -> Estimate:
        """`extremes` are the lowest and the highest that the figure can be for a picture or class that the data lacks."""
        value, (lowest, highest) = float(pick(self._of(np.arange(self._pictures)))), extremes
        stakes = self._stake * max(value - lowest, 0), self._stake * max(highest - value, 0)
        seen = estimates.bootstrap(lambda rows: pick(self._of(rows)), self._pictures, ends, _RESAMPLES, lambda: stakes)

        def bounds_for(confidence: float, count: int) -> Interval:
            (low, high), missed = seen.bounds_for(confidence, count), self._share_missed(confidence, count)
            return low - missed * max(low - lowest, 0), high + missed * max(highest - high, 0)

        return replace(seen, bounds_for=bounds_for)

    def _share_missed(self, confidence: float, count: int) -> float:
        """The share of all classes that so many pictures may have missed.

        That is one for each class that was seen only once (the jackknife's estimate), and as many of the absent classes
        as could all be missed by chance.
        """
        by_chance = math.floor(math.log(1 - confidence) / (count * math.log(1 - _RAREST_CLASS)))
        missed = self._seen_once * min(self._pictures / count, 1) + min(self._absent, by_chance)
        return float(missed / (self._present + missed))
