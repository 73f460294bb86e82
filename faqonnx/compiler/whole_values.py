"""Finding values of several bytes, such as scales and sums, by what they were in each of some trials."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from faqonnx.base.weight import Array
from faqonnx.chip.mapping.image_keys import Form, StoredValues
from faqonnx.compiler.found import copies_of
from faqonnx.compiler.trials import Trials
from faqonnx.compiler.values import as_bytes

_MIX = np.uint64(0x9E3779B97F4A7C15)


class ValueIndex:
    """The words of the image that include one of the `open_bytes`, sorted by a hash of their values in some trials."""

    def __init__(self, trials: Trials, numbers: Sequence[int], open_bytes: Array) -> None:
        self._trials, self._numbers, self._open = trials, numbers, open_bytes > 0
        self._may_hold_words = len(open_bytes) >= 8 and open_bytes.any()
        self._by_size: dict[int, tuple[Array, Array]] = {}

    def find(self, of: str, form: Form, values: Sequence[Array], dtypes: Sequence[str]) -> list[StoredValues]:
        """Return each whole copy, in any of these types. `values` has an array for each of the trials."""
        found: list[StoredValues] = []
        taken = np.zeros(0, np.int64)
        for dtype in dtypes if self._may_hold_words else ():
            hashes, starts = self._words(np.dtype(dtype).itemsize)
            wanted = _hashes(as_bytes(each, dtype) for each in values)
            first, end = np.searchsorted(hashes, wanted), np.searchsorted(hashes, wanted, "right")
            # Values that were equal in every trial cannot be told apart.
            if (first < end).all() and np.ptp(end - first) == 0 and len(np.unique(wanted)) == len(wanted):
                for addresses in copies_of(starts, first, end):
                    stored = StoredValues.at(of, form, dtype, addresses)
                    places = stored.places(len(addresses)).ravel()
                    if not np.isin(places, taken).any():  # or it is a part of a copy, read as another type
                        found.append(stored)
                        taken = np.concatenate([taken, places])
        return found

    def _words(self, size: int) -> tuple[Array, Array]:
        if size not in self._by_size:
            starts = np.flatnonzero(sliding_window_view(self._open, size).any(1))
            images = (self._trials.read(trial, slice(0, len(self._open))) for trial in self._numbers)
            hashes = _hashes(sliding_window_view(image, size)[starts] for image in images)
            order = np.argsort(hashes)
            self._by_size[size] = hashes[order], starts[order]
        return self._by_size[size]


def _hashes(words_by_trial: Iterable[Array]) -> Array:
    """Return one number for each word, from its bytes [words, bytes] in every trial."""
    hashes = np.zeros(1, np.uint64)
    for words in words_by_trial:
        hashes = (hashes ^ words.view(f"<u{words.shape[1]}").ravel()) * _MIX
        hashes ^= hashes >> 29
    return hashes
