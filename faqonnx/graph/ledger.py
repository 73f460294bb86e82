"""Channel numbers: which are tied together, which are pinned, and so which may swap."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from faqonnx.weight import Array


class Pinned(Exception):
    """This node does not commute with a renumbering."""


class Ledger:
    def __init__(self) -> None:
        self.count = 1  # number 0 stands for every pinned channel
        self.ties: list[tuple[Array, Array]] = []
        self.places: list[Array] = []  # sets of channels that others cannot join

    def fresh(self, count: int) -> Array:
        self.count += count
        return np.arange(self.count - count, self.count)

    def pin(self, numbers: Array) -> None:
        self.ties.append((numbers, np.zeros_like(numbers)))

    def resolve(self) -> tuple[Array, list[Array]]:
        """One new number for all that are tied together, and the groups of those within which any two may swap."""
        pairs = np.concatenate([np.zeros((2, 1), int), *map(np.stack, self.ties)], axis=1)
        graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(self.count, self.count))
        count, merged = connected_components(graph, directed=False)
        # Channels with equal sums of random tokens lie in the same places.
        signature, movable = np.zeros(count, np.uint64), np.ones(count, bool)
        tokens = np.random.default_rng(0).integers(1 << 64, size=len(self.places), dtype=np.uint64)
        for numbers, token in zip(self.places, tokens, strict=True):
            present, times = np.unique(merged[numbers], return_counts=True)
            signature[present] += token
            movable[present[times > 1]] = False
        movable[merged[0]] = False
        movable &= signature > 0
        order = np.flatnonzero(movable)[np.argsort(signature[movable], kind="stable")]
        groups = np.split(order, np.flatnonzero(np.diff(signature[order])) + 1)
        return merged, sorted((group for group in groups if len(group) > 1), key=min)
