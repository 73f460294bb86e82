"""Converting one model for a whole lot of chips, and gating each result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from faqonnx import __version__
from faqonnx.base.digests import settings_digest
from faqonnx.base.errors import InputError, listing
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.unknown import UnknownFaults
from faqonnx.compiler.command import Compiler
from faqonnx.conversion.options import ConversionOptions, Method, choose_method
from faqonnx.data.dataset import Dataset, DataSource
from faqonnx.data.options import DataOptions
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.scores import Scores
from faqonnx.graph.model import Model, ModelSource
from faqonnx.release.binning import Binner, Job
from faqonnx.release.checks import Status
from faqonnx.release.chip_evaluator import ChipEvaluator
from faqonnx.release.gate_settings import GateSettings
from faqonnx.release.image_checks import image_notes
from faqonnx.release.limits import Limits
from faqonnx.release.lot import ChipResult, ChipStatus, Lot
from faqonnx.release.lot_maps import find_chips
from faqonnx.runtime.workers import Workers


@dataclass(frozen=True)
class Fleet(Result):
    """A row for each chip, and the yields. Without data, chips are converted but not judged, and there is no yield."""

    model: str
    chips: list[ChipResult] = field(repr=False)
    method: str
    samples: int
    limits: Limits
    min_yield: float | None
    digests: dict[str, str | None]
    folder: Path
    resumed: int  # chips that an earlier run had finished
    strays: list[str]  # models in the folder that are not of this run
    notes: list[str]
    fault_free: Scores | None = field(repr=False)  # the original's scores, if there is data
    data_name: str = field(default="", repr=False)
    voltages: list[float] = field(default_factory=list)  # at which any chip was tested

    @property
    def yield_by_voltage(self) -> list[dict[str, float]]:
        """For each voltage, the share of all chips that were shown to pass at it or at a lower one."""
        lowest = [chip.voltage for chip in self.chips if chip.passed and chip.voltage]
        return [
            {"voltage": voltage, "yield": sum(each <= voltage for each in lowest) / len(self.chips)}
            for voltage in (self.voltages if self.samples else [])
        ]

    def count(self, status: ChipStatus) -> int:
        return sum(chip.status == status for chip in self.chips)

    @property
    def yields(self) -> dict[str, float | None]:
        """The shares of all chips that were shown to pass."""
        counts = {
            "unconverted": sum(chip.passes_unconverted for chip in self.chips),
            "nearest": sum(chip.passes_nearest for chip in self.chips),
            "faqonnx": self.count("passed"),
        }
        return {name: count / len(self.chips) if self.samples else None for name, count in counts.items()}

    @property
    def errors(self) -> int:
        return self.count("error")

    @property
    def undecided(self) -> int:
        return self.count("undecided")

    @property
    def status(self) -> Status:
        """A lot is undecided if a map cannot be judged, or if its undecided chips could change the outcome."""
        passed, wanted = self.count("passed"), self.min_yield or 0
        if self.errors or (self.undecided and not passed and not wanted):
            return "undecided"
        if passed / len(self.chips) >= wanted:
            return "passed"
        return "undecided" if (passed + self.undecided) / len(self.chips) >= wanted else "failed"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def json_keys(self) -> dict[str, Any]:
        outcome = self.named("passed", "status", "yields", "yield_by_voltage", "errors", "undecided") | {
            "task": self.fault_free.task.name if self.fault_free else None,
            "fault_free": self.fault_free.values if self.fault_free else {},
        }
        return outcome | self.named("method", "samples", "limits", "min_yield", "digests", "notes", "chips")


@public(ConversionOptions, Limits, DataOptions, TaskOptions, UnknownFaults)
def fleet(
    model: ModelSource,
    faultmaps: Sequence[FaultMap | PathLike],
    data: DataSource | None = None,
    folder: PathLike | None = None,
    *,
    method: Method | None = None,
    min_yield: float | None = None,
    calibration_data: DataSource | None = None,
    mapping: Mapping | PathLike | None = None,
    protect: str | Sequence[str] | None = None,
    protect_budget: str | int | None = None,
    config: PathLike | None = None,
    compile: str | None = None,
    section: str | None = None,
    timeout: float = 600,
    workers: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Fleet:
    """Convert the model for each chip, and write the artifacts that pass the gate on `data` into `folder`.

    The method is `calibrated` with `calibration_data` and `balanced` without. A folder among `faultmaps` stands for its
    .npz files, nested ones too. A chip with maps at several voltages gets the lowest at which it passes.
    A rerun does only the chips that are not finished, or whose map, model or settings have changed.
    With `compile`, `section` and `timeout`, as for `learn_mapping`, each artifact's image is checked and kept too.
    The further `options` are those of `ConversionOptions`, `Limits`, `DataOptions`, `TaskOptions` and `UnknownFaults`.
    """
    settings, conversion = (
        GateSettings.load(config, mapping, protect, options | {"protect_budget": protect_budget}),
        ConversionOptions.among(options),
    )
    conversion = replace(conversion, unknown_rate=settings.unknown.unknown_rate)  # the config may give it
    method = choose_method(method, has_data=calibration_data is not None, option="--calibration-data")
    _require_purpose(settings.limits, min_yield, has_data=data is not None)
    if folder is None:
        raise InputError("Give a folder for the artifacts.")
    if section and compile is None:
        raise InputError("--section names a part of an image, but there is none. Add --compile.")
    compiler = None if compile is None else Compiler(compile, section or settings.mapping.section, timeout)
    pool, tested = Workers(workers, scheduler), find_chips(faultmaps)
    results = [chip.row for chip in tested]
    if data is None and (binned := next((chip for chip in tested if len(chip.voltages) > 1), None)):
        raise InputError(
            f"{binned.row.chip} has maps at several voltages, and only data can show at which it is good enough. Add --data"
            " and a limit, or give one voltage's maps."
        )

    reading = DataOptions.among(options)
    dataset = None if data is None else Dataset.open(data, reading)
    calibration = None if calibration_data is None else Dataset.open(calibration_data, reading.without_labels())
    chips = ChipEvaluator.prepare(
        Model.load(model), dataset, calibration, conversion, settings.judging, remote=bool(scheduler)
    )
    binner = Binner(chips, settings, method, compiler)
    binner.check_settings(next((chip.sources[0] for chip in tested if not chip.row.error), None))
    digests = {
        "model": chips.original.digest,
        "mapping": settings.mapping.digest,
        "data": chips.evaluator.digest if chips.evaluator else None,
        "calibration_data": chips.holdout.digest if chips.holdout else None,
    }
    identity = [digests, settings.protect, settings.limits, method, conversion.reorder, conversion.kept, __version__]
    identity += [chips.judging, chips.fault_free.task.identity if chips.fault_free else None]
    identity += [[compiler.command, compiler.section]] if compiler else []
    identity += [settings.unknown, settings.budget] if settings.unknown.count or settings.budget else []
    notes = [
        *settings.unknown.notes,
        *settings.mapping.notes,
        *image_notes(settings.mapping, "--compile", checked=bool(compiler)),
    ]
    if retested := [chip.row.chip for chip in tested if len(chip.sources) > max(len(chip.voltages), 1)]:
        notes.append(f"Maps of one chip and one voltage were joined, as retests: {listing(retested)}.")
    if compiler and dataset:
        notes.append(
            "The yields without conversion and with nearest rest on the weights alone: those were not compiled."
        )
    given = [each for each in (dataset, calibration) if each]

    with Lot.open(Path(folder), settings_digest(identity)) as lot:
        inputs = [*chips.model.files, *(path for each in given for path in each.files)]
        lot.require_room(
            [row.chip for row in results if not row.error], judged=data is not None, force=force, inputs=inputs
        )
        if lot.is_finished and (missing := [row for row in results if row.error and not Path(row.faultmap).exists()]):
            raise InputError(f"There is no {missing[0].faultmap}. Check the path. The lot in {folder} is as it was.")
        finished = {place: lot.finished(row) for place, row in enumerate(results) if not row.error}
        results = [finished.get(place) or row for place, row in enumerate(results)]
        waiting = [place for place, row in finished.items() if row is None]

        def jobs() -> Iterator[Job]:
            for place in waiting:
                row = results[place]
                yield Job(
                    place, row, [FaultMap.load(each) for each in tested[place].sources], lot.earlier_artifact(row.chip)
                )

        for done, (place, row, shipment) in enumerate(pool.run(Binner.bin, binner, jobs()), 1):
            results[place] = row if row.error else lot.store(row, shipment)
            progress("Converting chips", done, len(waiting))
        outcome = Fleet(
            model=chips.model.name,
            data_name=dataset.name if dataset else "",
            chips=results,
            method=method,
            samples=chips.fault_free.samples if chips.fault_free else 0,
            limits=settings.limits,
            min_yield=min_yield,
            digests=digests,
            folder=lot.folder,
            resumed=len(finished) - len(waiting),
            strays=lot.strays(results),
            notes=notes + [note for each in (*given, chips.fault_free) if each for note in each.notes],
            fault_free=chips.fault_free,
            voltages=sorted({voltage for chip in tested for voltage in chip.voltages}),
        )
        lot.finish(results, outcome.to_json())
    return outcome


def _require_purpose(limits: Limits, min_yield: float | None, *, has_data: bool) -> None:
    limits.require_inputs(data=has_data, reference=True)
    if has_data and not limits.requirements:
        raise InputError("Say when a chip is good enough, with --max-drop or another limit. Or leave out --data.")
    if min_yield is not None and not (has_data and 0 <= min_yield <= 1):
        raise InputError("--min-yield takes a share from 0 to 1, and needs --data and a limit.")
