"""Drawing a campaign's faults. They depend on the seed, the model and the samples' shape, and on nothing else."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.text import split_list
from faqonnx.base.weight import Array
from faqonnx.campaign.config import MAX_FAULTS, Faults, FeatureFaults, TileFaults, WeightFaults
from faqonnx.campaign.engine.engine import Engine
from faqonnx.campaign.injectors.faults import Fault, Flips, tile_mask
from faqonnx.campaign.injectors.sites import Site, select
from faqonnx.data.dataset import Batch
from faqonnx.evaluation.estimates import z_score


def sample_size(population: int, confidence: float, margin: float) -> int:
    """Return how many faults estimate a share within the margin, in the worst case that the share is one half."""
    return math.ceil(population / (1 + margin**2 * (population - 1) / (z_score(confidence) ** 2 / 4)))


@dataclass(frozen=True, eq=False)
class Target:
    """The values of one layer that a table's faults can hit: its weights, or one `sample` of its output."""

    number: int  # of the table, counted from 1
    group: Faults
    site: Site
    sample: Array | None = None

    @property
    def size(self) -> int:
        return self.site.size if self.sample is None else self.sample.size

    @property
    def width(self) -> int:
        """The number of bits in each value."""
        return self.site.bits if self.sample is None else 8 * self.sample.itemsize

    @property
    def bits(self) -> list[int]:
        """The bits that the table lets its faults hit."""
        if (highest := max(self.group.bits or [0])) >= self.width:
            raise InputError(
                f"faults.{self.number}.bits: layer {self.site.name} has no bit {highest}. Give bits from 0 to {self.width - 1}."
            )
        return list(dict.fromkeys(self.group.bits or range(self.width)))

    def faults(self, indices: Array, bits: Array) -> Iterator[Fault]:
        """Yield a single fault for each of these values, in the bit that goes with it."""
        site, fault = self.site, partial(Fault, self.number, self.group.kind, self.site.name)
        if self.sample is not None:
            for index, bit in zip(indices.tolist(), bits.tolist(), strict=True):
                mask = np.zeros(self.sample.shape, bool)
                mask.flat[index] = True
                yield fault(bit, site.output, index, flips=(Flips.of(site.output, mask),))
            return
        assert isinstance(self.group, WeightFaults)
        before, mask = site.memory(indices), 1 << bits & ~site.stuck(indices)
        after = {"flip": before ^ mask, "stuck0": before & ~mask, "stuck1": before | mask}[self.group.effect]
        stored = indices if site.stored_indices is None else site.stored_indices[indices]
        changes = zip(
            before.tolist(), after.tolist(), map(str, site.values(before)), map(str, site.values(after)), strict=True
        )
        for bit, index, change in zip(bits.tolist(), stored.tolist(), changes, strict=True):
            yield fault(bit, site.tensor, index, self.group.effect, *change)


def targets_of(engine: Engine, example: Batch, number: int, group: Faults) -> list[Target]:
    """Return what a table's faults can hit, layer by layer. Tied float weights count once."""
    where = f"faults.{number}."
    if group.layers is not None and not split_list(group.layers):
        raise InputError(f"{where}layers is empty. Name some, or leave the key out for all.")
    sites = select(engine.sites, engine.scope, split_list(group.layers or ()), group.head, where)
    if not isinstance(group, WeightFaults):
        return [Target(number, group, site, sample) for site, sample in engine.feature_maps(sites, example).items()]
    sites = list({site.name if site.layer else site.fed: site for site in reversed(sites)}.values())[::-1]
    if inner := [site.name for site in sites if site.scope.home(site.fed).parent]:
        raise InputError(f"{where}layers: the weights of {inner[0]} cannot be reached in its subgraph. Leave it out.")
    return [Target(number, group, site) for site in sites]


def draw_faults(engine: Engine, example: Batch, number: int, group: Faults, seed: int) -> list[Fault]:
    """Draw the faults of a table without a precision. The tables are numbered from 1."""
    targets, random = targets_of(engine, example, number, group), np.random.default_rng([seed, number])
    if isinstance(group, TileFaults) or (isinstance(group, FeatureFaults) and group.rate):
        return list(_many_flips(number, group, targets, random))
    if isinstance(group, FeatureFaults) and group.position is not None:
        return [fault for target in targets for fault in _at_position(target, group.position)]
    return list(_uniform(number, group, targets, random))


def _uniform(
    number: int, group: WeightFaults | FeatureFaults, targets: list[Target], random: np.random.Generator
) -> Iterator[Fault]:
    """Draw single faults uniformly, and without repeats, from all bits of the targets."""
    *starts, total = np.cumsum([0, *(target.size * len(target.bits) for target in targets)]).tolist()
    count = group.count or sample_size(total, group.confidence or 0, group.margin or 0)
    if count > (most := min(total, MAX_FAULTS)):
        raise InputError(f"faults.{number}.count: {count:,} faults are more than {most:,}. Ask for fewer.")
    places = np.sort(random.choice(total, count, replace=False))
    for target, start, own in zip(targets, starts, np.split(places, np.searchsorted(places, starts[1:])), strict=True):
        indices, choices = np.divmod(own - start, len(target.bits))
        yield from target.faults(indices, np.array(target.bits)[choices])


def _at_position(target: Target, position: list[int]) -> Iterator[Fault]:
    """Return a fault for each bit of the value at this position, which is flat or has a number for each axis."""
    assert target.sample is not None
    shape = target.sample.shape if len(position) > 1 else (target.size,)
    if len(shape) != len(position) or any(at >= length for at, length in zip(position, shape, strict=True)):
        raise InputError(
            f"faults.{target.number}.position is outside the output of {target.site.name},"
            f" which is {list(target.sample.shape)}. Mend it."
        )
    return target.faults(np.full(len(target.bits), np.ravel_multi_index(position, shape)), np.array(target.bits))


def _many_flips(
    number: int, group: FeatureFaults | TileFaults, targets: list[Target], random: np.random.Generator
) -> Iterator[Fault]:
    """Draw faults that each flip one bit of many values, in the outputs of all the layers at once."""
    shapes = {target.site: target.sample.shape for target in targets if target.sample is not None}
    bits, lone = min((target.bits for target in targets), key=len), targets[0].site.name if len(targets) == 1 else None
    rates = len(group.block_rates) * len(group.ner) if isinstance(group, TileFaults) else len(group.rate or [])
    if len(bits) * rates * group.trials > MAX_FAULTS:
        raise InputError(f"faults.{number}.trials gives over {MAX_FAULTS:,} faults. Ask for fewer.")
    if isinstance(group, TileFaults):
        for bit, ber, ner, _ in product(bits, group.block_rates, group.ner, range(group.trials)):
            priority = random.permutation(group.tile**2).reshape(group.tile, group.tile)
            flips = (
                Flips.of(site.output, tile_mask(shape, site.channel_axis, priority, ber, ner, random))
                for site, shape in shapes.items()
            )
            yield Fault(group=number, kind="tile", layer=lone, bit=bit, ber=ber, ner=ner, flips=tuple(flips))
    else:
        for bit, rate, _ in product(bits, group.rate or [], range(group.trials)):
            flips = (Flips.of(site.output, random.random(shape, np.float32) < rate) for site, shape in shapes.items())
            yield Fault(group=number, kind="feature", layer=lone, bit=bit, rate=rate, flips=tuple(flips))
