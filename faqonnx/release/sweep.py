"""Accuracy against fault rate, for each method, over several random chips."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product, takewhile
from statistics import fmean
from typing import Any, NamedTuple, get_args

from faqonnx.base.errors import InputError, UnusableCellError
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.base.text import split_list
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.generate import generate_faultmap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.placed import PlacedModel
from faqonnx.chip.unknown import UnknownFaults
from faqonnx.conversion.options import ConversionOptions, Method
from faqonnx.data.dataset import DataSource
from faqonnx.data.options import DataOptions
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.scores import Scores
from faqonnx.graph.model import ModelSource
from faqonnx.release.artifact import check_coverage
from faqonnx.release.chip_evaluator import ChipEvaluator, Treatment
from faqonnx.runtime.workers import Workers

TREATMENTS: tuple[Treatment, ...] = ("none", *get_args(Method))
_USUALLY_PROTECTED = ("first", "last")


@dataclass(frozen=True)
class Point:
    """The figure at one fault rate: for each chip, and over those that can hold the model. It is None for any other."""

    rate: float
    mean: float
    min: float
    max: float
    chips: list[float | None]

    @classmethod
    def of(cls, rate: float, chips: list[float | None]) -> "Point":
        values = [value for value in chips if value is not None] or [math.nan]
        return cls(rate=rate, mean=fmean(values), min=min(values), max=max(values), chips=chips)


@dataclass(frozen=True)
class Curve:
    """One method's points, with or without protected layers."""

    method: str
    protected: bool
    points: list[Point]
    tolerated_rate: float | None  # the highest one tested up to which every chip stays within the drop


@dataclass(frozen=True)
class Sweep(Result):
    """How one figure falls with the fault rate, for each method."""

    model: str
    task: str
    metric: str  # the name of the task's main figure, with `accuracy` for top1
    figure: Figure = field(repr=False)  # that figure, of the fault-free model
    fault_free: float
    samples: int
    max_drop: float
    protect: list[str]
    curves: list[Curve]
    notes: list[str]
    data_name: str = field(default="", repr=False)

    def json_keys(self) -> dict[str, Any]:
        return self.named("task", "metric", "fault_free", "samples", "max_drop", "protect", "curves", "notes")


@public(ConversionOptions, DataOptions, TaskOptions, UnknownFaults)
def sweep(
    model: ModelSource,
    data: DataSource,
    rates: Sequence[float],
    seeds: int = 5,
    *,
    max_drop: float = 1.0,
    calibration_data: DataSource | None = None,
    mapping: Mapping | PathLike = "tpu",
    protect: str | Sequence[str] = _USUALLY_PROTECTED,
    rows: int = 256,
    columns: int = 256,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Sweep:
    """Measure accuracy against fault rate.

    Every method runs on the same chips, those of seeds 0 to `seeds` - 1, with and without the `protect` layers. The
    further `options` are those of `ConversionOptions`, `DataOptions`, `TaskOptions` and `UnknownFaults`.
    """
    pool, layout, rates = Workers(workers, scheduler), Mapping.load(mapping), sorted(set(rates))
    if not rates or seeds < 1 or not 0 <= max_drop <= 100:
        raise InputError("Give at least one rate, at least one seed, and a drop from 0 to 100 points.")
    generate = partial(generate_faultmap, rows=rows, columns=columns, cell_bits=layout.cell_bits)
    example, *_ = (generate(rate, 0) for rate in rates)  # refuses any rate that is out of range
    chips = ChipEvaluator(model, data, calibration_data, options, remote=bool(scheduler))
    patterns = tuple(split_list(protect))
    if not PlacedModel.of(chips.original.network.weights, Chip(example, layout, patterns)).placements:
        if patterns != _USUALLY_PROTECTED:
            raise InputError(
                "Every layer is protected, so no fault could show. Protect only those in fault-free memory."
            )
        patterns = ()  # a model of two layers would have nothing left in the buffer
    assert chips.fault_free
    _require_sensitive(chips.fault_free, max_drop)
    headline, protections, notes = chips.fault_free.headline, list(dict.fromkeys([(), patterns])), chips.unknown.notes
    if problem := _why_faults_would_not_show(chips, Chip(example, layout, ())):
        if patterns == _USUALLY_PROTECTED or _why_faults_would_not_show(chips, Chip(example, layout, patterns)):
            raise InputError(f"The sweep cannot tell which fault rate is tolerated: {problem}.")
        protections = [patterns]
        notes.append(f"There are no curves without protection: {problem}.")

    variants = list(product(protections, (each for each in TREATMENTS if chips.holdout or each != "calibrated")))
    jobs = (
        (_Case(protected, treatment, rate, seed), generate(rate, seed))
        for rate, seed in product(rates, range(seeds))
        for protected, treatment in variants
    )
    found: dict[_Case, float | None] = {}
    for case, value in pool.run(_measure, (chips, layout, headline.name), jobs):
        found[case] = value
        progress("Sweeping", len(found), len(rates) * seeds * len(variants))

    def is_within_drop(value: float | None) -> bool:
        return value is not None and round(headline.points_lost(value), 9) <= max_drop

    def curve(protected: tuple[str, ...], treatment: Treatment) -> Curve:
        points = [
            Point.of(rate, [found[_Case(protected, treatment, rate, seed)] for seed in range(seeds)]) for rate in rates
        ]
        within = takewhile(lambda point: all(map(is_within_drop, point.chips)), points)
        return Curve(treatment, bool(protected), points, max((point.rate for point in within), default=None))

    return Sweep(
        model=chips.model.name,
        data_name=chips.data_name,
        task=chips.fault_free.task.name,
        figure=headline,
        metric="accuracy" if headline.name == "top1" else headline.name,
        fault_free=headline.value,
        samples=chips.fault_free.samples,
        max_drop=max_drop,
        protect=list(patterns),
        curves=[curve(*variant) for variant in variants],
        notes=notes + chips.notes,
    )


def _why_faults_would_not_show(chips: ChipEvaluator, chip: Chip) -> str:
    """If something lies in the faulty memory whose faults could not change the figure, a clause that says so."""
    assert chips.evaluator and chips.fault_free
    if reason := chips.unsimulated_contents(chip):
        return (
            f"only faults in quantized weights are simulated, and {reason}. Judge the chips' images with `faqonnx fleet"
            " --compile`. If only the weights lie in that memory, learn the mapping with --weights-only"
        )
    outputs = set(chips.fault_free.headline.outputs or chips.fault_free.task.judged_outputs)
    layers = list(PlacedModel.of(chips.original.network.weights, chip).placements)
    return check_coverage(chips.evaluator, outputs, layers).problem


def _require_sensitive(fault_free: Scores, max_drop: float) -> None:
    """Refuse a sweep in which a ruined model would stay within the drop."""
    headline = fault_free.headline
    fault_free.task.require_something_to_lose(fault_free.measurements)
    if headline.why_no_pass:
        raise InputError(f"The sweep has no figure to follow: {headline.why_no_pass}.")
    if headline.constant is not None and headline.points_lost(headline.constant) <= max_drop:
        raise InputError(
            f"{fault_free.task.data_name} cannot judge the model: a ruined model that gives one answer for every sample"
            f" would stay within the drop too ({headline.title} {headline.form.format(headline.constant)})."
            " Give more varied samples, or a smaller --max-drop."
        )


class _Case(NamedTuple):
    protected: tuple[str, ...]
    treatment: Treatment
    rate: float
    seed: int


def _measure(shared: tuple[ChipEvaluator, Mapping, str], job: tuple[_Case, FaultMap]) -> tuple[_Case, float | None]:
    (chips, mapping, figure), (case, faultmap) = shared, job
    chip = Chip(faultmap, mapping, case.protected)
    try:
        return case, chips.score(chips.treat(chip, case.treatment), chip)[0].values[figure]
    except UnusableCellError:
        return case, None
