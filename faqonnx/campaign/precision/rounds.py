"""Deciding how many faults each stratum gets in the next round, or that there have been enough."""

from collections.abc import Sequence

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.campaign.precision.estimates import FIRST_SCOUTS, SCOUT_EVERY, Design, Row, Z, is_scout

_PILOT = FIRST_SCOUTS + 4  # faults of each stratum
# The first rounds aim at so many times the precision, while the scouts learn. Each later one aims a step closer.
_FIRST_AIMS, _STEP = (3, 1.8, 0.95), 0.92
# Of the precision. With more, the interval would be narrow enough only until one rare fault is met, and to stop just
# when none was met would bias the estimate.
_MOST_ALLOWANCE = 0.6
_MASKED_COST = 0.1  # of a sample that the engine drops early, beside one that runs to the end


def pilot(sizes: Sequence[int]) -> list[int]:
    return [min(size, _PILOT) for size in sizes]


def fewest_faults(sizes: Sequence[int], precision: float) -> int:
    """Return about how many faults the precision takes if none does any harm."""
    return max(round(1 / (1 / sum(sizes) + 2 * _MOST_ALLOWANCE * precision / Z**2)), sum(pilot(sizes)))


def next_round(rows: Sequence[Row], sizes: Sequence[int], samples: int, precision: float) -> list[int] | None:
    """Return each stratum's number of faults after the next round, or None if these rows of one table are enough."""
    critical = np.array([row["sdc_critical"] for row in rows]) / samples
    _, (low, high) = Design(rows, {str(rows[0]["group"]): sizes}).mean(rows, critical)
    if high - low <= 2 * precision:
        return None
    strata, scouts = np.array([row["stratum"] for row in rows]), np.array([is_scout(row["draw"]) for row in rows])
    unmasked = 1 - np.array([row["masked"] for row in rows]) / samples
    by_stratum = [scouts & (strata == stratum) for stratum in range(len(sizes))]
    deviations = np.array([critical[each].std(ddof=int(each.sum() > 1)) for each in by_stratum])
    costs = np.array([_MASKED_COST + unmasked[each].mean() for each in by_stratum])
    drawn, number = np.bincount(strata), 0
    while True:  # the loosest aim that asks for clearly more than has been drawn
        aim = _FIRST_AIMS[min(number, len(_FIRST_AIMS) - 1)] * _STEP ** max(number + 1 - len(_FIRST_AIMS), 0)
        wanted = np.maximum(_cheapest(np.array(sizes), deviations, costs, aim * precision), drawn)
        if wanted.sum() >= min(drawn.sum() * 1.05, sum(sizes)):
            return [int(count) for count in wanted]
        number += 1


def _cheapest(sizes: Array, deviations: Array, costs: Array, precision: float) -> Array:
    """Return the numbers of faults that are expected to give this precision at the least cost.

    The interval's width has two causes. The allowance for rare harm takes faults evenly from all strata. The variance
    takes them by deviation and cost (Neyman's allocation). Several divisions of the width between the two are tried.
    """
    shares, plans = sizes / sizes.sum(), []
    for allowance in precision * np.linspace(0.05, _MOST_ALLOWANCE, 12):
        error = 2 * precision * (precision - allowance) / (2 * precision - allowance) / Z  # what `reach` leaves for it
        by_variance = deviations / np.sqrt(costs) * (shares * deviations @ np.sqrt(costs)) / error**2
        counted = shares * np.maximum(Z**2 / (2 * allowance), by_variance)
        counted = counted / (1 + counted / sizes)  # a small stratum is soon known in full
        plans.append(np.minimum(np.ceil(FIRST_SCOUTS + counted * SCOUT_EVERY / (SCOUT_EVERY - 1)), sizes))
    return np.asarray(min(plans, key=lambda plan: float(plan @ costs)), np.int64)
