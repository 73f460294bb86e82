"""The faults of a [[faults]] table in strata of similar harm, each with a seeded order in which its faults are drawn."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.campaign.config import FeatureFaults, WeightFaults
from faqonnx.campaign.engine.engine import Engine
from faqonnx.campaign.injectors.faults import Fault
from faqonnx.campaign.injectors.sites import Site
from faqonnx.campaign.sampling import allowed_bits, feature_fault, sites_of, weight_faults
from faqonnx.data.dataset import Batch


class Strata:
    """A stratum is one bit of one number format. For weights it is also one sign, which decides what a ReLU lets through."""

    def __init__(
        self, engine: Engine, example: Batch, number: int, group: WeightFaults | FeatureFaults, seed: int
    ) -> None:
        assert group.precision
        self.number, self.group, self.precision, self._seed = number, group, group.precision, seed
        self._sites = sites_of(engine, number, group)
        self._maps = {} if isinstance(group, WeightFaults) else engine.feature_maps(self._sites, example)
        # For each width, bit and sign: how many such faults each layer has.
        self._members: dict[tuple[int, int, int], dict[Site, int]] = defaultdict(dict)
        for site in self._sites:
            width = 8 * self._maps[site].itemsize if self._maps else site.bits
            for sign, indices in enumerate(self._by_sign(site)):
                for bit in allowed_bits(number, group, width, site.name) if len(indices) else ():
                    self._members[width, bit, sign][site] = len(indices)
        self.sizes = [sum(members.values()) for members in self._members.values()]

    def draw(self, drawn: Sequence[int], wanted: Sequence[int]) -> list[Fault]:
        """Return the faults that bring each stratum from the `drawn` number to the `wanted` one, layer by layer."""
        picks = defaultdict(list)
        for stratum, ((_, bit, sign), members) in enumerate(self._members.items()):
            sites, starts = list(members), np.cumsum([0, *members.values()])
            places = _first_draws(self.sizes[stratum], wanted[stratum], [self._seed, self.number, stratum])
            for draw in range(drawn[stratum], wanted[stratum]):
                member = int(np.searchsorted(starts, places[draw], "right")) - 1
                picks[sites[member]].append((stratum, draw, bit, sign, places[draw] - starts[member]))
        return [fault for site in self._sites if picks[site] for fault in self._faults(site, picks[site])]

    def _faults(self, site: Site, picks: list[tuple[int, int, int, int, int]]) -> Iterator[Fault]:
        strata, draws, bits, signs, ranks = zip(*picks, strict=True)
        by_sign = self._by_sign(site)
        indices = [int(by_sign[sign][rank]) for sign, rank in zip(signs, ranks, strict=True)]
        if isinstance(self.group, WeightFaults):
            faults = weight_faults(self.number, self.group, site, np.array(indices), np.array(bits))
        else:
            places = zip(indices, bits, strict=True)
            faults = (feature_fault(self.number, site, self._maps[site], index, bit) for index, bit in places)
        for fault, stratum, draw in zip(faults, strata, draws, strict=True):
            yield replace(fault, stratum=stratum, draw=draw)

    def _by_sign(self, site: Site) -> list[Array]:
        """Return the places of the weights with the top bit clear, and with it set. A feature's sign is not fixed."""
        if self._maps:
            return [np.arange(self._maps[site].size)]
        top_bits = site.memory(np.arange(site.size)) >> site.bits - 1 & 1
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
