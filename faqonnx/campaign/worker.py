"""The part of a campaign that runs in each worker: some faults against one shard of the samples."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from faqonnx.campaign.engine.engine import Engine, Golden
from faqonnx.campaign.injectors.faults import Fault
from faqonnx.campaign.outcomes import Judge, Outcomes
from faqonnx.chip.chip import Chip
from faqonnx.data.dataset import Batch
from faqonnx.evaluation.tasks.task import Task
from faqonnx.graph.model import Model


@dataclass(frozen=True)
class Shard:
    """Neighbouring batches whose fault-free activations fit in a worker's memory together."""

    first_sample: int  # which also names the shard in the stored results
    batches: list[Batch]


@dataclass(frozen=True)
class Job:
    """Faults, by their ids, that have yet to meet a shard."""

    shard: Shard
    faults: dict[int, Fault]


@dataclass(frozen=True)
class JobResult:
    """What each fault of a job, by its id, did to the shard's samples."""

    first_sample: int
    outcomes: dict[int, Outcomes]


@dataclass
class Worker:
    """Runs jobs. Between them it keeps the engine's sessions, and the fault-free activations of the latest shard."""

    model: Model
    chip: Chip | None
    tolerance: float
    provider: str
    one_by_one: bool = False
    task: Task | None = None  # chosen once the engine has run an example
    _judge: Judge | None = None
    _golden: tuple[int, list[Golden]] | None = None

    @cached_property
    def engine(self) -> Engine:
        return Engine(
            self.model, self.chip, tolerance=self.tolerance, one_by_one=self.one_by_one, provider=self.provider
        )

    def work(self, job: Job) -> JobResult:
        ids = sorted(job.faults, key=lambda number: self.engine.place(job.faults[number]))
        faults, golden_runs = [job.faults[number] for number in ids], self._golden_runs(job.shard)
        assert self.task
        judge = self._judge = self._judge or Judge(self.model, self.task, golden_runs[0])
        self.engine.answers_changed = judge.changed
        by_batch = [
            [Outcomes.of(fault_free, effect, judge) for fault_free, effect in self.engine.run(faults, golden)]
            for golden in golden_runs
        ]
        outcomes = {number: Outcomes.joined(parts) for number, *parts in zip(ids, *by_batch, strict=True)}
        return JobResult(first_sample=job.shard.first_sample, outcomes=outcomes)

    def _golden_runs(self, shard: Shard) -> list[Golden]:
        if self._golden is None or self._golden[0] != shard.first_sample:
            self._golden = None  # frees the last shard's before the next is made
            self._golden = shard.first_sample, [self.engine.golden(batch) for batch in shard.batches]
        return self._golden[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (
            self.model,
            self.chip,
            self.tolerance,
            self.provider,
            self.engine.signature.one_by_one,
            self.task,
        )
