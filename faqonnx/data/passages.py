"""Recognising text that a model was fitted on, however it is cut into samples when it comes back.

Each fitted sample leaves the hashes of its passages, which are runs of tokens side by side. In other data they are looked
for at every position, also across the ends of its samples.
"""

import base64
from collections import Counter
from collections.abc import Iterable
from itertools import product

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch
from faqonnx.data.tokens import TokenInputs

_LONGEST, _SHORTEST = 16, 6  # tokens in a passage; shorter ones are found in any text
_REUSED = 0.25  # texts of one kind share some passages, but not this many
_TEMPLATE = 0.1  # a passage in over this share of the samples is a prompt or a form, and no part of their text
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # of a polynomial hash, whose top six bytes are kept. Models store them
_KEPT_BYTES = 6


def passages(batches: Iterable[Batch], tokens: TokenInputs | None) -> list[str]:
    """Return each passage as its length and its hash. A sample's first and last token, often special ones, are left out."""
    samples = [row[1:-1] for batch in batches for row in _texts(batch, tokens)] if tokens else []
    found = Counter[str]()
    for ids in samples:
        if (length := min(len(ids), _LONGEST)) >= _SHORTEST:
            found.update({_written(length, int(each)) for each in _hashes(ids, length)[::length]})
    return sorted(passage for passage, count in found.items() if count <= max(_TEMPLATE * len(samples), 4))


class PassageSearch:
    """Counts the fitted passages that occur in some data, batch by batch."""

    def __init__(self, fitted: Iterable[str], tokens: TokenInputs) -> None:
        self._tokens, self._read, self._found = tokens, 0, set[int]()
        pairs = [each.split(":") for each in fitted if ":" in each]
        self._lengths = {int(length) for length, _ in pairs}
        self._fitted = np.unique(np.array([int.from_bytes(base64.b64decode(text)) for _, text in pairs], np.uint64))
        # The samples are joined in four ways: with and without a special token at each end.
        self._tails = {ends: np.zeros(0, np.int64) for ends in product((0, 1), (None, -1))}

    def add(self, batch: Batch) -> None:
        texts = _texts(batch, self._tokens) if self._lengths else []
        self._read += sum(map(len, texts))
        for (start, end), tail in self._tails.items():
            stream = np.concatenate([tail, *(ids[start:end] for ids in texts)])
            for length in self._lengths:
                hashes = _hashes(stream, length)
                nearest = self._fitted.take(np.searchsorted(self._fitted, hashes), mode="clip")
                self._found.update(hashes[nearest == hashes].tolist())
            self._tails[start, end] = stream[-_LONGEST:]

    @property
    def is_reused(self) -> bool:
        """Whether a large share of the fitted text came back, or a large share of this data is fitted text."""
        return bool(self._found) and len(self._found) > _REUSED * min(
            len(self._fitted), self._read / max(self._lengths)
        )


def _texts(batch: Batch, tokens: TokenInputs) -> list[Array]:
    """Each sample's token ids, without its padding."""
    ids = batch.rows(batch.inputs[tokens.ids])
    mask = batch.rows(batch.inputs[tokens.mask])[..., -ids.shape[-1] :] if tokens.mask else np.ones_like(ids)
    return [row[kept != 0] for row, kept in zip(ids, mask, strict=True)]


def _hashes(ids: Array, length: int) -> Array:
    """The hash of the passage that starts at each position."""
    count = max(len(ids) - length + 1, 0)
    hashes = np.zeros(count, np.uint64)
    for offset in range(length):
        hashes = (hashes + ids[offset : offset + count].astype(np.uint64) + np.uint64(1)) * _MULTIPLIER
    return hashes >> np.uint64(64 - 8 * _KEPT_BYTES)


def _written(length: int, value: int) -> str:
    return f"{length}:{base64.b64encode(value.to_bytes(_KEPT_BYTES)).decode()}"
