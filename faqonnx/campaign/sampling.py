"""Drawing a campaign's faults. They depend on the seed, the model and the samples' shape, and on nothing else."""

import math
from collections.abc import Iterator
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


def draw_faults(engine: Engine, example: Batch, number: int, group: Faults, seed: int) -> list[Fault]:
    """Draw the faults of a table without a precision. The tables are numbered from 1."""
    sites, random = sites_of(engine, number, group), np.random.default_rng([seed, number])
    if isinstance(group, WeightFaults):
        return list(_uniform_weight_faults(number, group, sites, random))
    return list(_feature_faults(number, group, engine.feature_maps(sites, example), random))


def sites_of(engine: Engine, number: int, group: Faults) -> list[Site]:
    """Return the layers in which a table's faults land. Tied float weights count once."""
    where = f"faults.{number}."
    if group.layers is not None and not split_list(group.layers):
        raise InputError(f"{where}layers is empty. Name some, or leave the key out for all.")
    sites = select(engine.sites, engine.scope, split_list(group.layers or ()), group.head, where)
    if not isinstance(group, WeightFaults):
        return sites
    sites = list({site.name if site.layer else site.fed: site for site in reversed(sites)}.values())[::-1]
    if inner := [site.name for site in sites if site.scope.home(site.fed).parent]:
        raise InputError(f"{where}layers: the weights of {inner[0]} cannot be reached in its subgraph. Leave it out.")
    return sites


def allowed_bits(number: int, group: Faults, width: int, layer: str) -> list[int]:
    if group.bits and max(group.bits) >= width:
        raise InputError(
            f"faults.{number}.bits: layer {layer} has no bit {max(group.bits)}. Give bits from 0 to {width - 1}."
        )
    return list(dict.fromkeys(group.bits or range(width)))


def _sample(
    number: int, group: WeightFaults | FeatureFaults, sizes: list[int], random: np.random.Generator
) -> Iterator[Array]:
    """Draw places uniformly and without repeats from populations of these sizes, and yield those in each."""
    total, ends = sum(sizes), np.cumsum(sizes)
    count = group.count or sample_size(total, group.confidence or 0, group.margin or 0)
    if count > min(total, MAX_FAULTS):
        raise InputError(
            f"faults.{number}.count: {count:,} faults are more than {min(total, MAX_FAULTS):,}. Ask for fewer."
        )
    places = np.sort(random.choice(total, count, replace=False))
    return (
        part - end + size
        for part, end, size in zip(np.split(places, np.searchsorted(places, ends)), ends, sizes, strict=False)
    )


def _uniform_weight_faults(
    number: int, group: WeightFaults, sites: list[Site], random: np.random.Generator
) -> Iterator[Fault]:
    allowed = [np.array(allowed_bits(number, group, site.bits, site.name)) for site in sites]
    sizes = [site.size * len(bits) for site, bits in zip(sites, allowed, strict=True)]
    for site, bits, places in zip(sites, allowed, _sample(number, group, sizes, random), strict=True):
        yield from weight_faults(number, group, site, places // len(bits), bits[places % len(bits)])


def weight_faults(number: int, group: WeightFaults, site: Site, indices: Array, bits: Array) -> Iterator[Fault]:
    """Yield a fault for each of these weights of one layer, in the bit that goes with it."""
    before, mask = site.memory(indices), 1 << bits & ~site.stuck(indices)
    after = {"flip": before ^ mask, "stuck0": before & ~mask, "stuck1": before | mask}[group.effect]
    stored = indices if site.stored_indices is None else site.stored_indices[indices]
    rows = zip(
        bits.tolist(),
        stored.tolist(),
        before.tolist(),
        after.tolist(),
        site.values(before),
        site.values(after),
        strict=True,
    )
    for bit, index, old, new, old_value, new_value in rows:
        yield Fault(
            group=number,
            kind="weight",
            layer=site.name,
            bit=bit,
            tensor=site.tensor,
            index=index,
            effect=group.effect,
            before=old,
            after=new,
            value_before=str(old_value),
            value_after=str(new_value),
        )


def _feature_faults(
    number: int, group: FeatureFaults | TileFaults, maps: dict[Site, Array], random: np.random.Generator
) -> Iterator[Fault]:
    """Draw the faults of a feature or tile table. `maps` holds one sample of each layer's output."""
    allowed = {site: allowed_bits(number, group, 8 * sample.itemsize, site.name) for site, sample in maps.items()}
    bits, lone = min(allowed.values(), key=len), next(iter(maps)).name if len(maps) == 1 else None
    rates = (group.block_rates, group.ner) if isinstance(group, TileFaults) else (group.rate or [],)
    if len(bits) * math.prod(map(len, rates)) * group.trials > MAX_FAULTS:
        raise InputError(f"faults.{number}.trials gives over {MAX_FAULTS:,} faults. Ask for fewer.")
    if isinstance(group, TileFaults):
        for bit, ber, ner, _ in product(bits, group.block_rates, group.ner, range(group.trials)):
            priority = random.permutation(group.tile**2).reshape(group.tile, group.tile)
            flips = (
                Flips.of(site.output, tile_mask(sample.shape, site.channel_axis, priority, ber, ner, random))
                for site, sample in maps.items()
            )
            yield Fault(group=number, kind="tile", layer=lone, bit=bit, ber=ber, ner=ner, flips=tuple(flips))
    elif group.rate:
        for bit, rate, _ in product(bits, group.rate, range(group.trials)):
            flips = (
                Flips.of(site.output, random.random(sample.shape, np.float32) < rate) for site, sample in maps.items()
            )
            yield Fault(group=number, kind="feature", layer=lone, bit=bit, rate=rate, flips=tuple(flips))
    elif group.position is not None:
        for site, sample in maps.items():
            shape = sample.shape if len(group.position) > 1 else (sample.size,)
            if len(shape) != len(group.position) or any(
                at >= length for at, length in zip(group.position, shape, strict=True)
            ):
                raise InputError(
                    f"faults.{number}.position is outside the output of {site.name}, which is {list(sample.shape)}. Mend it."
                )
            yield from (
                feature_fault(number, site, sample, int(np.ravel_multi_index(group.position, shape)), bit)
                for bit in allowed[site]
            )
    else:
        sizes = [sample.size * len(allowed[site]) for site, sample in maps.items()]
        for (site, sample), places in zip(maps.items(), _sample(number, group, sizes, random), strict=True):
            for index, choice in zip(*np.divmod(places, len(allowed[site])), strict=True):
                yield feature_fault(number, site, sample, int(index), allowed[site][choice])


def feature_fault(number: int, site: Site, sample: Array, index: int, bit: int) -> Fault:
    mask = np.zeros(sample.shape, bool)
    mask.flat[index] = True
    return Fault(
        group=number,
        kind="feature",
        layer=site.name,
        bit=bit,
        tensor=site.output,
        index=index,
        flips=(Flips.of(site.output, mask),),
    )
