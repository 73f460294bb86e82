"""A dry run of a campaign: how many faults it has, and how long it will take."""

import time
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from faqonnx.base.machine import cores
from faqonnx.base.options import public
from faqonnx.base.results import Result
from faqonnx.campaign.config import Config, ConfigSource
from faqonnx.campaign.inputs import CampaignInputs
from faqonnx.campaign.precision.rounds import fewest_faults

_TIMED_FAULTS = 12  # of each [[faults]] table


@dataclass(frozen=True)
class Estimate(Result):
    """The size of a campaign that has not been run, and the time that it is expected to take."""

    faults: int
    samples: int
    seconds: float
    is_least: bool = False  # a precision takes more faults, the more harm they do


@public()
def estimate_campaign(config: ConfigSource, *, workers: int | None = None) -> Estimate:
    """Check the config, and time a few of its faults on one batch."""
    inputs = CampaignInputs(Config.load(config))
    faults, engine, seconds_a_batch = inputs.draw_faults(), inputs.engine, 0.0
    golden, total = engine.golden(inputs.example), 0
    for number, alike in groupby(faults, lambda fault: fault.group):
        group, strata = list(alike), inputs.strata.get(number)
        count = fewest_faults(strata.sizes, strata.precision) if strata else len(group)
        total += count
        timed = [group[place] for place in np.unique(np.linspace(0, len(group) - 1, _TIMED_FAULTS).astype(int))]
        for fault in timed:
            runs = engine.run([fault, fault], golden)
            next(runs)  # builds the sessions
            start = time.perf_counter()
            next(runs)
            seconds_a_batch += (time.perf_counter() - start) * count / len(timed)
    samples = sum(batch.samples for batch in inputs.batches())
    slowdown = max(cores() / (workers or cores()), 1)
    return Estimate(
        faults=total,
        is_least=bool(inputs.strata),
        samples=samples,
        seconds=seconds_a_batch * samples / inputs.example.samples * slowdown,
    )
