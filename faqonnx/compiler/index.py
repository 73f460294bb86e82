"""Finding bytes and longer words in the image, by the values that they had in each of some trials."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from faqonnx.base.weight import Array
from faqonnx.compiler.trials import Trials

_MIX = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying by it loses nothing


class WordIndex:
    """The words of the image that include one of the `open_bytes`, sorted by a hash of their values in some trials.

    A query has an array for each of those trials, with each word's bytes as [words, bytes of a word].
    """

    def __init__(self, trials: Trials, numbers: Sequence[int], open_bytes: Array) -> None:
        self._trials, self._numbers, self._open = trials, numbers, open_bytes > 0
        self._by_size: dict[int, tuple[Array, Array]] = {}

    def matches(self, words: Sequence[Array]) -> tuple[Array, Array, Array]:
        """Return addresses, and the first and the end of each word's range among them."""
        (hashes, addresses), wanted = self._sorted(words[0].shape[1]), _hashes(words)
        order = np.argsort(wanted)  # sorted queries are several times faster
        wanted, first, end = wanted[order], np.empty_like(order), np.empty_like(order)
        first[order], end[order] = np.searchsorted(hashes, wanted), np.searchsorted(hashes, wanted, "right")
        return addresses, first, end

    def _sorted(self, size: int) -> tuple[Array, Array]:
        if size not in self._by_size:
            if size > len(self._open):
                return np.zeros(0, np.uint64), np.zeros(0, np.uint32)
            starts = sliding_window_view(self._open, size).any(1)
            images = (self._trials.read(trial, slice(0, len(self._open))) for trial in self._numbers)
            hashes = _hashes(sliding_window_view(image, size)[starts] for image in images)
            self._by_size[size] = hashes, np.flatnonzero(starts).astype(np.uint32)[np.argsort(hashes)]
            hashes.sort()
        return self._by_size[size]


def _hashes(words_by_trial: Iterable[Array]) -> Array:
    """Return one number for each word, from its bytes in every trial."""
    hashes = np.zeros(1, np.uint64)
    for words in words_by_trial:
        hashes = hashes + words.view(f"<u{words.shape[1]}").ravel()
        hashes *= _MIX
    return hashes
