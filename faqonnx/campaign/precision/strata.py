"""The faults of a [[faults]] table in strata of similar harm, each with a seeded order in which its faults are drawn."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.campaign.injectors.faults import Fault
from faqonnx.campaign.sampling import Target


class Strata:
    """A stratum is one bit of one number format. For weights it is also one sign, which decides what a ReLU lets through."""

    def __init__(self, targets: list[Target], precision: float, seed: int) -> None:
        self._targets, self.precision, self._seed = targets, precision, [seed, targets[0].number]
        # For each width, bit and sign: how many such faults each layer has.
        self._members: dict[tuple[int, int, int], dict[Target, int]] = defaultdict(dict)
        for target in targets:
            for sign, indices in enumerate(_by_sign(target)):
                for bit in target.bits if len(indices) else ():
                    self._members[target.width, bit, sign][target] = len(indices)
        self.sizes = [sum(members.values()) for members in self._members.values()]

    def draw(self, drawn: Sequence[int], wanted: Sequence[int]) -> list[Fault]:
        """Return the faults that bring each stratum from the `drawn` number to the `wanted` one, layer by layer."""
        picks = defaultdict(list)
        for stratum, ((_, bit, sign), members) in enumerate(self._members.items()):
            targets, starts = list(members), np.cumsum([0, *members.values()])
            places = _first_draws(self.sizes[stratum], wanted[stratum], [*self._seed, stratum])
            for draw in range(drawn[stratum], wanted[stratum]):
                member = int(np.searchsorted(starts, places[draw], "right")) - 1
                picks[targets[member]].append((stratum, draw, bit, sign, places[draw] - starts[member]))
        return [fault for target in self._targets if picks[target] for fault in _faults(target, picks[target])]


def _faults(target: Target, picks: list[tuple[int, int, int, int, int]]) -> Iterator[Fault]:
    strata, draws, bits, signs, ranks = zip(*picks, strict=True)
    by_sign = _by_sign(target)
    indices = np.array([by_sign[sign][rank] for sign, rank in zip(signs, ranks, strict=True)])
    for fault, stratum, draw in zip(target.faults(indices, np.array(bits)), strata, draws, strict=True):
        yield replace(fault, stratum=stratum, draw=draw)


def _by_sign(target: Target) -> list[Array]:
    """Return the places of the weights with the top bit clear, and with it set. A feature's sign is not fixed."""
    if target.sample is not None:
        return [np.arange(target.size)]
    top_bits = target.site.memory(np.arange(target.size)) >> target.width - 1 & 1
    return [np.flatnonzero(top_bits == sign) for sign in (0, 1)]


def _first_draws(size: int, count: int, seed: list[int]) -> Array:
    """Return the start of a random order of so many places, without making all of it. A longer start begins the same."""
    tries = 2 * count
    while True:
        stream = (np.random.PCG64(seed).random_raw(tries) % np.uint64(size)).astype(np.int64)
        _, first_seen = np.unique(stream, return_index=True)
        if len(first_seen) >= count:
            return np.asarray(stream[np.sort(first_seen)[:count]])
        tries *= 4
