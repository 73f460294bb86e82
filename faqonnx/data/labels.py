"""Labels: an array with one entry for each sample, whose meaning is the task's business.

An entry may be a class number, a mask, a real target or, in an array of objects, any Python value.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from faqonnx.base.errors import InputError, blame
from faqonnx.base.weight import Array

NUMERIC_KINDS = "iubf"


def label_array(labels: Any, source: str) -> Array:
    """Turn labels as a user gave them into an array. A list that is no block of numbers becomes an array of objects."""
    if isinstance(labels, list | tuple):
        with suppress(ValueError):  # numpy refuses entries of different shapes
            if (array := np.asarray(labels)).dtype.kind in NUMERIC_KINDS:
                return array
        return object_array(labels)
    with blame(f"Cannot read the labels of {source}", "Give an array or a list with one entry per sample.", ValueError):
        return np.asarray(labels)


def one_per_sample(given: Any, samples: int, source: str) -> Array:
    """Return the labels as an array whose first axis is the samples. A lone sample's label may lack that axis."""
    labels = label_array(given, source)
    if labels.shape[:1] == (samples,):
        return labels
    if labels.size == samples:
        return labels.reshape(-1)
    raise InputError(
        f"{source} has labels of {labels.dtype} {list(labels.shape)} for {samples} samples."
        " Give one label for each sample, along the first axis."
    )


def join_labels(parts: Sequence[Array]) -> Array:
    """Join the labels of several batches. If their entries differ in shape or kind, the result is an array of objects."""
    if len({(part.shape[1:], part.dtype.kind in NUMERIC_KINDS) for part in parts}) == 1:
        return np.concatenate(parts)
    return object_array([entry for part in parts for entry in part])


def class_numbers(labels: Array, source: str) -> Array:
    """Return the labels as int64 [samples], or raise an InputError unless each is one whole number."""
    numbers = labels
    if labels.dtype.kind == "O" and all(_is_one_number(entry) for entry in labels):
        numbers = np.array([np.asarray(entry).item() for entry in labels])
    if numbers.size != len(labels) or not are_whole_numbers(numbers):
        raise InputError(
            f"{source} has labels of {labels.dtype} {list(labels.shape)} for {len(labels)} samples."
            " Give one whole class number for each sample."
        )
    return numbers.reshape(-1).astype(np.int64, copy=False)


def are_whole_numbers(array: Array) -> bool:
    if array.dtype.kind == "f":
        return bool(np.isfinite(array).all() and not (array % 1).any())
    return array.dtype.kind in NUMERIC_KINDS


def _is_one_number(entry: Any) -> bool:
    return isinstance(entry, int | float | np.generic | np.ndarray) and np.size(entry) == 1


def object_array(entries: Sequence[Any]) -> Array:
    """Return an array of one axis that holds these entries as they are, even if they are arrays themselves."""
    return np.fromiter(entries, object, len(entries))
