"""The part of a campaign that runs in each worker: some faults against one shard of the samples."""

from typing import Any

from faqonnx.campaign.engine.engine import Engine, Golden
from faqonnx.campaign.injectors.faults import Fault
from faqonnx.campaign.outcomes import Outcomes
from faqonnx.data.dataset import Batch
from faqonnx.evaluation.tasks.task import Task

# A shard is neighbouring batches whose fault-free activations fit in a worker's memory together. The number of its
# first sample comes first, and names it in the stored results.
Shard = tuple[int, list[Batch]]
Job = tuple[Shard, dict[int, Fault]]  # a shard, and by their ids some faults that have yet to meet it


class Worker:
    """Runs jobs. Between them it keeps the engine's sessions, and the fault-free activations of the latest shard."""

    def __init__(self, engine: Engine, task: Task) -> None:
        self._engine, self._task = engine, task
        self._golden: dict[int, list[Golden]] = {}

    def work(self, job: Job) -> tuple[int, dict[int, Outcomes]]:
        """Return the shard's first sample, and what each fault did to the shard."""
        ((first_sample, batches), faults), engine = job, self._engine
        if first_sample not in self._golden:
            self._golden.clear()  # frees the last shard's before the next is made
            self._golden[first_sample] = [engine.golden(batch) for batch in batches]
        ids = sorted(faults, key=lambda number: engine.place(faults[number]))
        runs = (engine.run([faults[number] for number in ids], golden) for golden in self._golden[first_sample])
        by_batch = [[Outcomes.of(effect, engine, self._task) for effect in effects] for effects in runs]
        return first_sample, {number: Outcomes.joined(parts) for number, *parts in zip(ids, *by_batch, strict=True)}

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (self._engine, self._task)
