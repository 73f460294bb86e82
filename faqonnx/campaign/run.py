"""Running a campaign: every fault against every sample, a shard of samples at a time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike, make_folder
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.campaign.config import MAX_FAULTS, Config, ConfigSource
from faqonnx.campaign.injectors.faults import Fault
from faqonnx.campaign.inputs import CampaignInputs
from faqonnx.campaign.precision.rounds import next_round
from faqonnx.campaign.statistics import Campaign
from faqonnx.campaign.store import Store
from faqonnx.campaign.worker import Job, Worker
from faqonnx.runtime.workers import Workers

_PATIENCE = 15  # seconds before workers are started; onnxruntime uses every core in the meantime
_FAULTS_PER_JOB = {"weight": 256, "feature": 16, "tile": 4}


@public()
def run_campaign(
    config: ConfigSource,
    folder: PathLike,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Campaign:
    """Run the campaign that a TOML file, or a dict of its keys, describes. One that was stopped carries on."""
    pool, folder = Workers(workers, scheduler, _PATIENCE), Path(folder)
    begun = Store.settings_in(folder)
    inputs = CampaignInputs(Config.load(config), begun)
    faults = [] if begun else inputs.draw_faults()  # the recorded ones count, whatever another numpy would draw
    make_folder(folder)
    with Store.open(folder, create=True) as store:
        settings = store.settings if store.version else None
        if settings:
            store.update(inputs.resumed_settings(settings, folder))
        # A finished campaign needs no lock, so it does not matter who is reading it.
        if not settings or settings.may_grow or store.pairs_done() < settings.faults * settings.samples:
            with store.writing():
                if not settings:
                    store.begin(inputs.first_settings(len(faults), folder, progress), faults)
                del faults
                _inject(inputs, store, pool, progress)
                while store.settings.may_grow:
                    store.end_round(store.settings, _next_faults(inputs, store))
                    _inject(inputs, store, pool, progress)
    result = Campaign.load(folder)
    return replace(result, notes=inputs.dataset.notes + result.notes)


def _next_faults(inputs: CampaignInputs, store: Store) -> list[Fault]:
    """Draw another round for each table whose interval is still wider than its precision allows."""
    faults, samples, all_rows = [], store.settings.samples, store.totals()
    for number, strata in inputs.strata.items():
        rows = [row for row in all_rows if row["group"] == number]
        if wanted := next_round(rows, strata.sizes, samples, strata.precision):
            if sum(wanted) > MAX_FAULTS:
                raise InputError(
                    f"faults.{number}.precision takes over {MAX_FAULTS:,} faults. Ask for less, in another folder."
                    " `campaign report` shows what has been reached."
                )
            faults += strata.draw(np.bincount([row["stratum"] for row in rows]).tolist(), wanted)
    return faults


def _inject(inputs: CampaignInputs, store: Store, pool: Workers, progress: Progress) -> None:
    """Run each fault on the shards that it has not met yet."""
    settings, done = store.settings, store.pairs_done()

    def jobs() -> Iterator[Job]:
        for first_sample, batches in inputs.shards(settings.shard):
            waiting = ((number, store.fault(number)) for number in store.waiting(first_sample))
            for kind, alike in groupby(waiting, lambda pair: pair[1].kind):
                while some := dict(islice(alike, _FAULTS_PER_JOB[kind])):
                    yield (first_sample, batches), some

    for first_sample, results in pool.run(Worker.work, inputs.worker, jobs()):
        store.add(first_sample, results)
        done += sum(len(outcomes.codes) for outcomes in results.values())
        progress("Injecting", done, settings.faults * settings.samples)
