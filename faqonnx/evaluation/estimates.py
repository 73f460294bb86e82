"""Figures that are measured on samples, and how far the truth may lie from them.

Samples show nothing of a failure that is too rare to be among them. Clopper and Pearson's bound on a share allows for
that: it weighs the samples at random, together with one more that failed. The other bounds here do the same for other
figures (as Gaffke did for a mean), so each needs to know how bad a ruined sample is.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from faqonnx.base.weight import Array

Interval = tuple[float, float]
MOST_SAMPLES = 10**9  # a limit that needs more cannot be shown
_FEWEST_UNBOUNDED = 5  # fewer samples do not show the scale of a figure that has no end
_LEAST_SKEW = 0.01  # next to none; a skew away from a bound is not trusted to narrow it
_BIAS_FACTOR = 3  # resamples show only part of a bias that falls as slowly as that of a rare class's average precision


@dataclass(frozen=True)
class Estimate:
    """A figure, measured on so many samples.

    `bounds_for(confidence, samples)` gives the lower and the upper bound, each one-sided, that data like this would give
    with that number of samples.
    """

    value: float
    samples: int
    bounds_for: Callable[[float, int], Interval]
    customary_interval: Interval | None = None  # if the field reports another than the bounds give

    def bounds(self, confidence: float) -> Interval:
        """The truth is above the first with this confidence, and below the second with this confidence."""
        return self.bounds_for(confidence, self.samples)

    @property
    def interval(self) -> Interval:
        """The usual two-sided 95% interval."""
        return self.customary_interval or self.bounds(0.975)

    def with_at_most(self, samples: int) -> "Estimate":
        return Estimate(self.value, min(self.samples, samples), self.bounds_for)

    def mapped(self, function: Callable[[float], float]) -> "Estimate":
        """The estimate of a function of this figure, which must only rise or only fall."""

        def bounds_for(confidence: float, count: int) -> Interval:
            low, high = sorted(map(function, self.bounds_for(confidence, count)))
            return low, high

        return Estimate(function(self.value), self.samples, bounds_for)

    def samples_to_show(self, holds: Callable[[Interval], bool], confidence: float) -> int | None:
        """About how many samples it takes for the bounds to hold, if the figure stays as it is. None if no number does."""
        counts = range(self.samples, MOST_SAMPLES)
        place = bisect_left(counts, True, key=lambda count: holds(self.bounds_for(confidence, count)))
        if place == len(counts):
            return None
        step = 10 ** max(len(str(counts[place])) - 2, 0)
        return int(math.ceil(counts[place] / step) * step)


def share(hits: Array) -> Estimate:
    """The share of samples that are hits, with Clopper and Pearson's exact bounds. A sample may be a part of a hit."""
    value = float(hits.mean())
    return Estimate(value, len(hits), partial(_exact_bounds, value), wilson_interval(value, len(hits)))


def points_lost(right_before: Array, right_after: Array) -> Estimate:
    """The difference between two models' accuracies on the same samples, in points.

    The exact bounds of the shares lost and won are combined by Zou and Donner's method. Bounds from the normal
    distribution would be too narrow just where a verdict is close, since few samples are lost there.
    """
    lost, won = int((right_before & ~right_after).sum()), int((right_after & ~right_before).sum())
    samples = len(right_before)
    losses, wins = lost / samples, won / samples
    # No sample is both lost and won, so the two shares pull against each other.
    opposition = math.sqrt(losses * wins / ((1 - losses) * (1 - wins))) if lost and won else 0

    def reach(one: float, other: float) -> float:
        return math.sqrt(one**2 + other**2 + 2 * opposition * one * other)

    def bounds_for(confidence: float, count: int) -> Interval:
        (fewest_losses, most_losses), (fewest_wins, most_wins) = (
            _exact_bounds(part, confidence, count) for part in (losses, wins)
        )
        low = losses - wins - reach(losses - fewest_losses, most_wins - wins)
        high = losses - wins + reach(most_losses - losses, wins - fewest_wins)
        return 100 * max(low, -1), 100 * min(high, 1)

    return Estimate(100 * (lost - won) / samples, samples, bounds_for)


def mean(values: Array, ends: Interval, ruined: Interval | None = None) -> Estimate:
    """The mean of a value that lies between `ends` for each sample. `ruined` is as for `ratio`."""
    return ratio(values, np.ones(len(values)), ends, ruined)


def ratio(parts: Array, wholes: Array, ends: Interval, ruined: Interval | None = None) -> Estimate:
    """The sum of the samples' parts over the sum of their wholes.

    An unseen sample may lie at either of the `ends`. Where those are infinite no bound follows from the data alone, so
    give `ruined`: the lowest and highest ratio that a sample of the mean size is assumed to reach. A sample that was
    seen to lie further out takes its place.
    """
    value = float(parts.sum() / wholes.sum())

    @cache
    def spread() -> _Spread:
        deviations = (parts - value * wholes) / wholes.mean()
        # Large samples may be the likelier to fail, so the unseen one is as large as that of a random token or box.
        size = 1 if ruined else float(np.mean(np.square(wholes / wholes.mean())))
        unseen = [size * (end - value) for end in ruined or ends if math.isfinite(end)]
        below, above = -min([deviations.min(), *unseen]), max([deviations.max(), *unseen])
        return _Spread(float(deviations.std()), _skew(deviations), float(below), float(above))

    def bounds_for(confidence: float, count: int) -> Interval:
        if not math.isfinite(value):
            return value, value
        if min(count, len(parts)) < 2 or (count < _FEWEST_UNBOUNDED and math.isinf(ends[1])):
            return ends
        down, up = spread().reach(confidence, count)
        if ends == (0, math.inf) and value:  # a positive figure falls by a factor, and never to 0
            return value * math.exp(-down / value), value + up
        return max(value - down, ends[0]), min(value + up, ends[1])

    return Estimate(value, len(parts), bounds_for)


def bootstrap(
    statistic: Callable[[Array], float],
    samples: int,
    ends: Interval,
    resamples: int,
    stakes: Callable[[], Interval] = lambda: (0, 0),
) -> Estimate:
    """A figure that is no mean over samples. `statistic` computes it from the samples at some places, which may repeat.

    `stakes` gives how far the figure could fall and rise if one of the samples were ruined. It is called, and the seeded
    resamples are drawn, only when bounds are asked for. Where the resamples run high or low, so does the figure itself
    against the truth, and that side's bound is widened.
    """
    value = float(statistic(np.arange(samples)))

    @cache
    def spread_and_bias() -> tuple[_Spread, float] | None:
        random = np.random.default_rng(0)
        found = np.array([statistic(random.integers(samples, size=samples)) for _ in range(resamples)])
        found = found[np.isfinite(found)]
        if 2 * len(found) < resamples:
            return None
        root, (fall, rise) = math.sqrt(samples), stakes()
        if found.min() < found.max():  # no resample passes a maximum or a minimum, though other samples would
            fall = math.inf if found.min() >= value and math.isinf(ends[0]) else fall
            rise = math.inf if found.max() <= value and math.isinf(ends[1]) else rise
        # A figure of n samples has one sample's deviation and skew over the root of n. Few resampled ones vary too little.
        deviation = float(found.std(ddof=1)) * root * (samples + 2) / (samples - 1)
        return _Spread(deviation, _skew(found) * root, fall * samples, rise * samples), float(found.mean()) - value

    def bounds_for(confidence: float, count: int) -> Interval:
        if min(count, samples) < 2 or not math.isfinite(value) or not (found := spread_and_bias()):
            return ends
        (down, up), bias = found[0].reach(confidence, count), _BIAS_FACTOR * found[1] * samples / count
        return max(value - down - max(bias, 0), ends[0]), min(value + up - min(bias, 0), ends[1])

    return Estimate(value, samples, bounds_for)


class _Spread(NamedTuple):
    """How single samples lie around a figure, and how far below and above it one that was not seen may lie."""

    deviation: float
    skew: float
    below: float
    above: float

    def reach(self, confidence: float, count: int) -> Interval:
        """How far the lower and the upper bound lie from the figure of so many samples."""
        return (
            _reach(self.deviation, -self.skew, self.below, confidence, count),
            _reach(self.deviation, self.skew, self.above, confidence, count),
        )


def _reach(deviation: float, skew: float, unseen: float, confidence: float, count: int) -> float:
    """A quantile of the mean of `count` samples around 0 and one at `unseen`, under uniform Dirichlet weights.

    That mean's first three moments are known exactly, and the quantile is that of a gamma distribution which has them.
    """
    from scipy.special import gammaincinv  # slow to import

    unit = math.hypot(deviation, unseen)  # in which cubes cannot overflow
    if not 0 < unit < math.inf:
        return unit
    deviation, unseen, total = deviation / unit, unseen / unit, count + 1
    centre = unseen / total
    second = (count * deviation**2 + unseen**2) / total - centre**2
    third = (count * skew * deviation**3 + unseen**3) / total - 3 * centre * second - centre**3
    variance, third_moment = second / (total + 1), 2 * third / ((total + 1) * (total + 2))
    shape = 4 / max(third_moment / variance**1.5, _LEAST_SKEW) ** 2
    return unit * max(centre + (float(gammaincinv(shape, confidence)) - shape) * math.sqrt(variance / shape), 0)


def _skew(values: Array) -> float:
    deviation = values.std()
    return float(np.mean(((values - values.mean()) / deviation) ** 3)) if deviation else 0.0


def certain(value: float, samples: int) -> Estimate:
    """A value with no spread to go by, such as an infinite one."""
    return Estimate(value, samples, lambda _confidence, _count: (value, value))


def lowest(estimates: list[Estimate]) -> Estimate:
    """The lowest of several figures. Its bounds are the lowest of theirs, which may be another figure's."""

    def bounds_for(confidence: float, count: int) -> Interval:
        lows, highs = zip(*(each.bounds_for(confidence, count) for each in estimates), strict=True)
        return min(lows), min(highs)

    return Estimate(min(each.value for each in estimates), min(each.samples for each in estimates), bounds_for)


def z_score(confidence: float) -> float:
    """How many standard deviations a two-sided interval reaches to each side."""
    return NormalDist().inv_cdf(0.5 + confidence / 2)


def wilson_interval(share: float, count: float, confidence: float = 0.95) -> Interval:
    z = z_score(confidence)
    centre, spread = share + z * z / (2 * count), z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    return max((centre - spread) / (1 + z * z / count), 0.0), min((centre + spread) / (1 + z * z / count), 1.0)


def _exact_bounds(value: float, confidence: float, count: int) -> Interval:
    from scipy.special import betaincinv  # slow to import

    hits, misses = value * count, (1 - value) * count
    low = float(betaincinv(hits, misses + 1, 1 - confidence)) if hits else 0.0
    high = float(betaincinv(hits + 1, misses, confidence)) if misses else 1.0
    return low, high
