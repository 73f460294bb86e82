"""Shares and their intervals, from faults that were drawn uniformly, or more densely in some strata than in others.

Only the scouts' outcomes decide how many faults a stratum gets, and a scout stands for itself alone. The other faults
stand for the rest of their stratum. So no outcome changes its own weight, which would bias the estimate.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.evaluation.estimates import Interval, wilson_interval, z_score

Row = dict[str, Any]
FIRST_SCOUTS, SCOUT_EVERY = 8, 8
Z = z_score(0.95)
_MOST_TRIALS = 10  # times the square of the number of faults, since a few faults may nearly agree by chance


def is_scout(draw: int) -> bool:
    return draw < FIRST_SCOUTS or draw % SCOUT_EVERY == SCOUT_EVERY - 1


@dataclass(frozen=True)
class _Part:
    """Faults that were drawn uniformly from one population: a stratum's scouts, its others, or a table without strata."""

    drawn: int
    stands_for: float | None  # how many faults of the population each one represents, if that is known
    weight: float  # of each fault in a figure; all weights add up to the number of faults


class Design:
    """How a campaign's faults were drawn. `strata` has the sizes for each table with a precision, by its number."""

    def __init__(self, rows: Sequence[Row], strata: Mapping[str, Sequence[int]]) -> None:
        counts, tables = Counter(map(_part_of, rows)), Counter(row["group"] for row in rows)
        # Tables with a precision draw what they need, so among themselves they count by their numbers of possible faults.
        stratified = {row["group"] for row in rows if row["stratum"] is not None}
        population = sum(sum(strata[str(group)]) for group in stratified)
        density = sum(tables[group] for group in stratified) / (population or 1)
        self._rows_of_bit = Counter((row["group"], row.get("bit")) for row in rows)
        self._parts: dict[tuple[int, int | None, bool], _Part] = {}
        for (group, stratum, scouts), drawn in counts.items():
            part = _Part(drawn, None, 1)
            if stratum is not None:
                sizes = strata[str(group)]
                each = 1 if scouts else (sizes[stratum] - counts[group, stratum, True]) / drawn
                part = _Part(drawn, each, each * density)
            self._parts[group, stratum, scouts] = part

    def stands_for(self, row: Row) -> float | None:
        return self._parts[_part_of(row)].stands_for

    def mean(self, rows: Sequence[Row], values: Array) -> tuple[float, Interval]:
        """Estimate the mean of a share over all faults like these rows, which may be those of one bit or layer."""
        if all(row["stratum"] is None for row in rows):
            return float(values.mean()), _uniform_interval(values)
        numbers: dict[tuple[int, int | None, bool], int] = {}
        part_of = np.array([numbers.setdefault(_part_of(row), len(numbers)) for row in rows])
        parts, seen = [self._parts[key] for key in numbers], np.bincount(part_of)
        drawn, weights = np.array([part.drawn for part in parts]), np.array([part.weight for part in parts])
        unseen = np.array([1 - 1 / part.stands_for if part.stands_for else 1 for part in parts])
        total = float(weights @ seen)
        weights = weights / total
        sums = np.bincount(part_of, values)
        mean = float(weights @ sums)
        # A part's faults that are not among the rows count as deviations of zero.
        spread = np.bincount(part_of, (values - mean) ** 2) - (sums - seen * mean) ** 2 / drawn
        variance = max(float((unseen * weights**2 * drawn / np.maximum(drawn - 1, 1)) @ spread), 0)
        steps, shares = unseen * weights, sums / seen
        missed = self._most_missed(rows, numbers) / total
        low = mean - reach(variance, max(float(np.max(steps * shares)), missed * mean))
        high = mean + reach(variance, max(float(np.max(steps * np.maximum(1 - shares, 0))), missed * (1 - mean)))
        return mean, (max(low, 0), high if mean > 1 else min(high, 1))

    def _most_missed(self, rows: Sequence[Row], parts: Collection[Hashable]) -> float:
        """Return the most weight that lies on faults that were not drawn, for one fault that these rows could have had.

        A small layer's rows may all be scouts, which stand for themselves alone, though the layer has faults in every
        stratum. The rows of one bit can only be of that bit's strata.
        """
        tables, bits = {row["group"] for row in rows}, {row.get("bit") for row in rows}
        is_one_bit = len(bits) == 1 and len(rows) == self._rows_of_bit[rows[0]["group"], rows[0].get("bit")]
        absent = [part for key, part in self._parts.items() if key[0] in tables and key not in parts]
        missed = [part.weight * (1 - 1 / part.stands_for) for part in absent if part.stands_for]
        return 0 if is_one_bit else max(missed, default=0)


def _uniform_interval(shares: Array) -> Interval:
    """Return Wilson's interval for the mean share, with as many trials as the spread between the faults is worth.

    Unlike the normal interval, it keeps a width when all faults gave the same share.
    """
    mean, count = float(shares.mean()), len(shares)
    variance = float(shares.var(ddof=1)) if count > 1 else 0.0
    if mean > 1 or (mean == 1 and variance):  # a degradation may be over 100%, where faults help a poor model
        spread = Z * math.sqrt((variance or mean**2) / count)
        return max(mean - spread, 0), mean + spread
    trials = count * mean * (1 - mean) / variance if variance > 1e-18 else count
    return wilson_interval(mean, min(trials, _MOST_TRIALS * count**2))


def reach(variance: float, step: float) -> float:
    """Return how far a 95% interval reaches to one side, where one more fault could move the estimate by `step`.

    This is Wilson's bound. Its `step` allows for what is too rare to have been drawn, and so to show in the variance.
    """
    allowance = Z**2 * step / 2
    return allowance + math.sqrt(Z**2 * variance + allowance**2)


def _part_of(row: Row) -> tuple[int, int | None, bool]:
    return row["group"], row["stratum"], row["stratum"] is not None and is_scout(row["draw"])
