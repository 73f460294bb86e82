"""A tensor's error against how much it varies. A large constant part carries no answer, but inflates a plain SQNR."""

from collections.abc import Sequence

import numpy as np

from faqonnx.base.weight import Array


def as_rows(batches: Sequence[Array], axis: int | None) -> Array:
    """Join the batches of a tensor into [positions, channels]. Without an axis of channels, all values are one."""
    arrays = [
        np.reshape(each, (-1, 1)) if axis is None else np.moveaxis(np.atleast_2d(each), axis, -1) for each in batches
    ]
    return np.concatenate([each.reshape(-1, each.shape[-1]) for each in arrays], dtype=np.float32)


def error_and_variance(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """For each channel of these rows, return our mean squared error and their variance."""
    return np.square(ours - theirs, dtype=np.float64).mean(0), theirs.var(0, np.float64)


def relative_error(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """Return the power of the error in the batches of a tensor, over the variance of all its values.

    A tensor of another length, or one that is no longer finite, counts as lost, which is 1.
    """
    found, expected = as_rows(ours, None), as_rows(theirs, None)
    finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(found), finite):
        return 1.0
    error, variance = error_and_variance(found[finite], expected[finite]) if finite.any() else (0, 0)
    return float(error / variance) if variance else 0.0
