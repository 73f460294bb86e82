"""A model's accuracy, on healthy hardware or on one faulty chip."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.placed import PlacedModel
from faqonnx.chip.unknown import UnknownFaults
from faqonnx.data.dataset import Dataset, DataSource
from faqonnx.data.options import DataOptions
from faqonnx.evaluation.estimates import Interval
from faqonnx.evaluation.evaluator import Evaluator, Runner
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.on_chip import recorded_chip, score_draws, worst_first
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.scores import Scores
from faqonnx.graph.halves import SplitSource, load_whole, on_device
from faqonnx.graph.model import ModelSource
from faqonnx.runtime.session import CPU, Session, find_provider


@dataclass(frozen=True)
class Evaluation(Result):
    """A model's figures on some data. A figure is absent, or None, without the labels or reference that it needs."""

    task: str
    scores: Scores = field(repr=False)
    samples: int
    nan_samples: int
    provider: str
    chip: str | None
    mapping: str | None
    protected: list[str]
    float_layers: list[str]
    notes: list[str]
    draws: list[dict[str, float]] = field(default_factory=list)  # each draw of unknown faults, the worst first
    model_name: str = field(default="", repr=False)
    reference_name: str = field(default="", repr=False)
    data_name: str = field(default="", repr=False)

    @property
    def measured(self) -> dict[str, Figure]:
        return self.scores.figures

    @property
    def figures(self) -> dict[str, float]:
        return {name: figure.value for name, figure in self.measured.items()}

    @property
    def intervals(self) -> dict[str, Interval]:
        """Each figure's 95% interval."""
        return {name: figure.estimate.interval for name, figure in self.measured.items()}

    @property
    def accuracy(self) -> float | None:
        return self.figures.get("top1")

    @property
    def accuracy_interval(self) -> Interval | None:
        return self.intervals.get("top1")

    @property
    def top5(self) -> float | None:
        return self.figures.get("top5")

    @property
    def top5_interval(self) -> Interval | None:
        return self.intervals.get("top5")

    @property
    def reference_accuracy(self) -> float | None:
        return self.figures.get("reference_top1")

    @property
    def agreement(self) -> float | None:
        return self.figures.get("agreement")

    @property
    def cosine(self) -> float | None:
        return self.figures.get("cosine")

    @property
    def sqnr_db(self) -> float | None:
        return self.figures.get("sqnr_db")

    def json_keys(self) -> dict[str, Any]:
        by_label = self.named("accuracy", "accuracy_interval", "top5", "top5_interval", "reference_accuracy")
        return super().json_keys() | self.named("figures", "intervals", "agreement", "cosine", "sqnr_db") | by_label


@public(DataOptions, TaskOptions, UnknownFaults)
def evaluate(
    model: SplitSource,
    data: DataSource,
    *,
    tail: ModelSource | None = None,
    faultmap: FaultMap | PathLike | None = None,
    feature_faults: str | dict[str, Any] | None = None,
    seed: int = 0,
    reference: SplitSource | None = None,
    mapping: Mapping | PathLike | None = None,
    protect: str | Sequence[str] | None = None,
    provider: str = CPU,
    batch_size: int | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Evaluation:
    """Run a model, with the weights that the chip would read if `faultmap` is given. `reference` runs without faults.

    A split model is a folder, or a head with its `tail`; faults reach only the head.
    `feature_faults` is one fault, in the keys of a campaign. `mapping` and `protect` default to what a converted model records.
    The further `options` are those of `DataOptions`, `TaskOptions` and `UnknownFaults`.
    """
    provider, dataset = find_provider(provider), Dataset.open(data, DataOptions.among(options))
    network, notes = on_device(load_whole(model, tail)), list[str]()
    chip, protected, unknown = None, list[str](), UnknownFaults.among(options)
    if unknown.count and feature_faults is not None:
        raise InputError("--feature-faults is one fault on a known chip. Leave out --unknown-rate.")
    if seed and feature_faults is None:
        raise InputError("--seed picks the fault of --feature-faults, and there is none. Leave it out.")
    if faultmap is not None:
        chip, notes = recorded_chip(network.model, faultmap, mapping, protect)
        chip.require_only_weights("`evaluate`")
        notes += chip.notes(network.weights)
        protected = PlacedModel.of(network.weights, chip).protected if network.layers else []
    elif mapping is not None or protect or unknown.count:
        raise InputError(
            "--mapping, --protect and --unknown-rate describe a faulty chip, but none is given. Add --faultmap."
        )

    runner: Runner | None
    if feature_faults is None:
        runner = None if chip else Session.exact(network.model, provider=provider)
    else:
        from faqonnx.campaign.injectors.single_fault import FaultyRun  # pydantic is slow to import

        runner = FaultyRun(network.model, chip, feature_faults, seed, dataset, provider)
        flips = runner.faults[0].flips
        values = sum(each.count for each in flips)
        hit = f"Bit {runner.faults[0].bit} is flipped in {values:,} values of {len(flips)} feature maps."
        notes.append(hit if flips else "One bit of one weight is faulty.")

    original = None if reference is None else Session.exact(load_whole(reference), provider=provider)
    evaluator = Evaluator(network.model, dataset, original, TaskOptions.among(options), batch_size=batch_size)
    if isinstance(runner, Session):
        draws = worst_first(evaluator.score_branches(runner, progress))
    elif runner:
        draws = [evaluator.score(runner, progress)]
    else:
        assert chip
        draws = score_draws(evaluator, network, chip, unknown, provider, progress=progress)
    scores = draws[0]
    if not scores.figures:
        raise InputError(
            f"{dataset.name} has no labels to judge by. Add labels, or compare with the original: --reference."
        )
    return Evaluation(
        model_name=_name_of(model) + ("" if tail is None else f" and {_name_of(tail)}"),
        reference_name="" if reference is None else _name_of(reference),
        data_name=dataset.name,
        task=scores.task.name,
        scores=scores,
        samples=scores.samples,
        nan_samples=scores.nan_samples,
        provider=provider,
        chip=chip.faultmap.name if chip else None,
        mapping=chip.mapping.name if chip else None,
        protected=protected,
        float_layers=network.float_layers,
        notes=notes + unknown.notes + scores.notes + dataset.notes,
        draws=[each.values for each in draws if each.branch == scores.branch] if unknown.count else [],
    )


def _name_of(source: SplitSource) -> str:
    """The file or folder that a model came from. A split model's halves are joined in memory, and so lose theirs."""
    return str(source) if isinstance(source, str | Path) else getattr(source, "name", "The model")
