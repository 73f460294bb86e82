"""Whether the original classifies the data well enough for a loss to show. If it does not, a ruined model would pass."""

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.evaluation import estimates

_NEAR_CHANCE = 0.05  # an accuracy within so much of guessing's
_MOSTLY, _FEWEST = 0.8, 5  # of a label's samples, if it has at least so many
_SURE = 0.99  # that most of a label's samples are taken for one other class
_CHECK_LABELS = (
    "Check the preprocessing and the labels. Class folders are numbered in the order of their names, unless --classes"
    " lists them in the model's order."
)


def require_fitting_labels(labels: Array, answers: Array, classes: int | None, data: str) -> None:
    """`answers` are the original's. `classes` is None if the model names the class and gives no scores."""
    accuracy, (present, sizes) = estimates.share(answers == labels), np.unique(labels, return_counts=True)
    scored = f"The original scores {accuracy.value:.1%} on {data}"

    chance = 1 / (classes or max(len(present), 2))
    if accuracy.value <= chance + _NEAR_CHANCE or accuracy.bounds(0.95)[0] <= chance:
        raise InputError(
            f"{scored}, which {len(labels):,} samples cannot tell from chance ({chance:.1%}), so no drop could exceed"
            f" a limit. {_CHECK_LABELS}"
        )

    # With the labels in another order, the few that happen to be right would judge the model alone.
    (labelled, taken_for), counts = np.unique(np.stack([labels, answers]), axis=1, return_counts=True)
    size = sizes[np.searchsorted(present, labelled)]
    shifted = np.flatnonzero((labelled != taken_for) & (size >= _FEWEST) & (counts >= _MOSTLY * size))
    # So would those of a few classes that changed places, which takes more samples to tell from mere confusion.
    sure = [each for each in shifted if estimates.share(np.arange(size[each]) < counts[each]).bounds(_SURE)[0] > 0.5]
    are_swapped = bool(set(labelled[sure]) & set(taken_for[sure]))
    if are_swapped or (len(set(taken_for[shifted])) > 1 and 4 * len(shifted) >= len(present)):
        shifted = np.array(sure) if are_swapped else shifted
        raise InputError(
            f"{scored}, and its classes seem to be in another order than the labels: it takes most samples labelled"
            f" {labelled[shifted[0]]} for class {taken_for[shifted[0]]}. {_CHECK_LABELS}"
        )
