"""Running one recorded fault of a campaign again."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.results import Result
from faqonnx.campaign.config import Config, ConfigSource
from faqonnx.campaign.injectors.faults import Fault
from faqonnx.campaign.inputs import CampaignInputs
from faqonnx.campaign.outcomes import Outcomes
from faqonnx.campaign.store import Store


@dataclass(frozen=True)
class Replay(Result):
    """What one fault did to each sample when it was run again, and whether the campaign recorded the same."""

    fault: Fault
    outcomes: Outcomes
    as_recorded: bool | None  # None if the campaign has not finished this fault

    def json_keys(self) -> dict[str, Any]:
        flips, tally = {each.tensor: each.count for each in self.fault.flips}, self.outcomes.counts()
        arrays = {"outcomes": self.outcomes.codes.tolist(), "predictions": self.outcomes.predictions.tolist()}
        return {"fault": asdict(self.fault) | {"flips": flips}, "as_recorded": self.as_recorded} | tally | arrays


@public()
def replay_fault(folder: PathLike, fault: int, config: ConfigSource | None = None) -> Replay:
    """Run one recorded fault alone. `config` is needed only if the inputs and the folder have moved apart."""
    with Store.open(Path(folder)) as store:
        settings, wanted, recorded = store.settings, store.fault(fault), store.outcomes(fault)
    keys = Config.load(settings.config, Path(folder).resolve()) if config is None else Config.load(config)
    try:
        inputs = CampaignInputs(keys, settings)
    except InputError as error:
        if config is not None:
            raise
        raise InputError(f"{error} If the campaign's inputs have moved, give its file with --config.") from error
    inputs.require_same(settings, folder)
    parts = (inputs.worker.work((shard, {fault: wanted})) for shard in inputs.shards(settings.shard))
    outcomes = Outcomes.joined([results[fault] for _, results in parts])
    as_recorded = None
    if recorded and len(recorded.codes) == len(outcomes.codes):
        as_recorded = np.array_equal(recorded.codes, outcomes.codes)
    return Replay(fault=wanted, outcomes=outcomes, as_recorded=as_recorded)
