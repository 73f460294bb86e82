"""A campaign's model, chip and samples, loaded from its config and checked against what it recorded."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import cast

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.progress import Progress
from faqonnx.campaign.config import Config, TileFaults
from faqonnx.campaign.digests import DIGEST_VERSION, input_digests
from faqonnx.campaign.engine.engine import Engine
from faqonnx.campaign.injectors.faults import Fault
from faqonnx.campaign.precision.rounds import pilot
from faqonnx.campaign.precision.strata import Strata
from faqonnx.campaign.sampling import draw_faults, targets_of
from faqonnx.campaign.settings import Sampling, Settings
from faqonnx.campaign.worker import Shard, Worker
from faqonnx.data.dataset import Batch, Dataset, DataSize
from faqonnx.data.fingerprints import refuse_fitted
from faqonnx.data.options import DataOptions
from faqonnx.data.sources import unused_options
from faqonnx.evaluation.on_chip import recorded_chip
from faqonnx.evaluation.options import TaskName, TaskOptions
from faqonnx.evaluation.scores import Scores
from faqonnx.evaluation.tasks.choice import choose_task
from faqonnx.evaluation.tasks.task import Example, Task
from faqonnx.evaluation.tasks.unclear import Unclear
from faqonnx.graph.halves import load_whole
from faqonnx.graph.records.provenance import fitted_samples

_SHARD_BYTES = 1 << 28  # of fault-free activations that a worker keeps
_MAX_SHARD = 512  # samples


class CampaignInputs:
    """All that a config names, ready to run: an engine with the model and the chip, and the data as batches."""

    def __init__(self, config: Config, begun: Settings | None = None) -> None:
        """A campaign that has `begun` keeps its way of choosing samples, and its task."""
        self.config, keys = config, config.model_dump()
        self.sampling: Sampling = begun.sampling if begun else "spread"
        model = load_whole(config.model, config.tail)
        if config.faultmap is None and (config.mapping or config.protect):
            raise InputError("The keys mapping and protect describe a faulty chip, but none is given. Add faultmap.")
        chip = recorded_chip(model, config.faultmap, config.mapping, config.protect)[0] if config.faultmap else None
        self.engine = Engine(model, chip, config.tolerance, config.provider)
        # A campaign that was begun with a key that has no effect cannot drop it, so it goes on.
        idle = dict.fromkeys(unused_options(config.data) if begun else ())
        self.dataset = Dataset.open(config.data, DataOptions.among(keys | idle))
        self.engine.detect_batching(next(self.batches()))
        self.example = next(self.batches())
        golden = self.engine.golden(self.example)
        options = TaskOptions.among(keys | {"task": begun.task} if begun else keys)
        outputs = self.engine.named(golden.batch, golden.outputs)
        self.task = _task_of(Example(model, golden.batch, outputs, options, self.dataset))
        self.worker = Worker(self.engine, self.task)

    def batches(self) -> Iterator[Batch]:
        """Read the campaign's samples, which are the same ones each time."""
        signature, count, size = self.engine.signature, self.config.samples, self.config.batch_size
        if self.sampling == "first":  # such a campaign began before a decoder's batches were kept small
            signature = replace(signature, tokens=None)
        if count is None:
            stream = self.dataset.batches(signature, size)
        elif self.sampling == "first":
            stream = _first_samples(self.dataset.batches(signature, size), count)
        else:
            stream = self.dataset.spread_batches(signature, self._data_size, count, size)
        return refuse_fitted(stream, fitted_samples(self.engine.model), self.dataset.name, signature.tokens)

    @cached_property
    def _data_size(self) -> DataSize:
        return self.dataset.measure(self.engine.signature)

    def shards(self, batches_each: int) -> Iterator[Shard]:
        first, stream = 0, self.batches()
        while batches := list(islice(stream, batches_each)):
            yield first, batches
            first += sum(batch.samples for batch in batches)

    @cached_property
    def strata(self) -> dict[int, Strata]:
        """The strata of each table that has a precision, by the table's number."""
        return {
            number: Strata(targets_of(self.engine, self.example, number, group), group.precision, self.config.seed)
            for number, group in enumerate(self.config.groups(), 1)
            if not isinstance(group, TileFaults) and group.precision
        }

    def draw_faults(self) -> list[Fault]:
        """Draw the first round: all faults of most tables, and the pilot of those with a precision."""
        faults: list[Fault] = []
        for number, group in enumerate(self.config.groups(), 1):
            if strata := self.strata.get(number):
                faults += strata.draw([0] * len(strata.sizes), pilot(strata.sizes))
            else:
                faults += draw_faults(self.engine, self.example, number, group, self.config.seed)
        return faults

    def first_settings(self, faults: int, folder: Path, progress: Progress) -> Settings:
        """Run the samples without faults, and return what a new campaign in this folder records."""
        engine, scores, batch_bytes = self.engine, Scores(self.task), 1
        for batch in self.batches():
            progress("Running without faults", scores.samples, self.config.samples or self.dataset.source.samples)
            golden = engine.golden(batch)
            outputs = engine.named(golden.batch, golden.outputs)
            scores.add(golden.batch if self.task.name == "classify" else replace(golden.batch, labels=None), outputs)
            batch_bytes = max(batch_bytes, sum(array.nbytes for array in golden.values.values()))
        return Settings(
            faults=faults,
            samples=scores.samples,
            shard=max(min(_SHARD_BYTES // batch_bytes, _MAX_SHARD // self.example.samples), 1),
            accuracy=scores.values.get("top1"),
            has_classes=self.task.changed(outputs, outputs) is not None,
            chip=self.engine.chip.faultmap.name if self.engine.chip else None,
            config=self.config.relative_to(folder),
            sampling=self.sampling,
            digests=self._digests(DIGEST_VERSION),
            digest_version=DIGEST_VERSION,
            task=cast(TaskName, self.task.name),
            notes=self.task.notes,
            strata={str(number): strata.sizes for number, strata in self.strata.items()},
        )

    def resumed_settings(self, settings: Settings, folder: Path) -> Settings:
        """Check the inputs, and return the settings with their present places and the present version of digests."""
        self.require_same(settings, folder)
        if settings.digest_version < DIGEST_VERSION:
            settings = replace(settings, digests=self._digests(DIGEST_VERSION), digest_version=DIGEST_VERSION)
        return replace(settings, config=self.config.relative_to(folder))

    def require_same(self, settings: Settings, folder: PathLike) -> None:
        """Raise an InputError unless these are the inputs that the campaign began with."""
        if settings.digest_version > DIGEST_VERSION:
            raise InputError(f"The campaign in {folder} was run by a later faqonnx. Upgrade faqonnx to carry on.")
        digests = self._digests(settings.digest_version)
        if changed := [name for name, digest in digests.items() if settings.digests.get(name) != digest]:
            changed = [name for name in changed if name != "batching"] or changed  # it follows from the others
            cause = ""
            if "data" in changed and self.config.preprocess and settings.sampling == "first":
                cause = " The faqonnx that began it may also have prepared the pictures otherwise."
            if changed == ["batching"]:
                cause = " The data has the same samples, but gives them in batches of other sizes."
            raise InputError(
                f"The campaign in {folder} was run with another {' and '.join(changed)}, and results are never mixed."
                f"{cause} Restore that, or choose another folder."
            )

    def _digests(self, version: int) -> dict[str, str]:
        return input_digests(
            model=self.engine.model, batches=self.batches(), chip=self.engine.chip, config=self.config, version=version
        )


def _task_of(example: Example) -> Task:
    """A campaign passes nothing, so it may go on with a model whose task is unclear, and says how."""
    if not isinstance(task := choose_task(example), Unclear):
        return task
    task = choose_task(replace(example, options=replace(example.options, task="classify")))
    task.notes.append(
        "The model's task is unclear, so an outcome is critical if any largest value of the first output moves."
        " Give the key `task` to judge the model by what it is for."
    )
    return task


def _first_samples(batches: Iterator[Batch], count: int) -> Iterator[Batch]:
    for batch in batches:
        if batch.samples >= count:
            labels = None if batch.labels is None else batch.labels[:count]
            yield replace(batch, labels=labels, samples=count, padding=batch.padding + batch.samples - count)
            return
        count -= batch.samples
        yield batch
