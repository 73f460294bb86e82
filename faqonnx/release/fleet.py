"""Converting one model for a whole lot of chips, and gating each result."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnxruntime

from faqonnx import __version__
from faqonnx.base.digests import settings_digest
from faqonnx.base.errors import InputError, listing
from faqonnx.base.files import PathLike
from faqonnx.base.options import public, require_unused
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.unknown import UnknownFaults
from faqonnx.compiler.command import DEFAULT_TIMEOUT, Compiler
from faqonnx.conversion.options import ConversionOptions, Method, choose_method
from faqonnx.data.dataset import DataSource
from faqonnx.data.options import DataOptions
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.scores import Scores
from faqonnx.graph.model import ModelSource
from faqonnx.release.binning import Binner, Job
from faqonnx.release.checks import Status
from faqonnx.release.chip_evaluator import ChipEvaluator
from faqonnx.release.gate_settings import GateSettings
from faqonnx.release.image_checks import image_notes
from faqonnx.release.limits import Limits
from faqonnx.release.lot import Lot
from faqonnx.release.lot_maps import TestedChip, find_chips
from faqonnx.release.lot_records import ARTIFACT, EXTERNAL_DATA, IMAGE, JOINED_MAP, ChipResult, ChipStatus, file_sha256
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
    resumed: int  # chips for which the result of an earlier run stands
    strays: list[str]  # files in the folder that are not of this run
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
        """The shares of all chips that were shown to pass. A share is None if that was not judged for every chip."""
        passes: dict[str, list[bool | None]] = {
            "unconverted": [chip.passes_unconverted for chip in self.chips],
            "nearest": [chip.passes_nearest for chip in self.chips],
            "faqonnx": [chip.passed for chip in self.chips],
        }
        return {
            name: each.count(True) / len(each) if self.samples and None not in each else None
            for name, each in passes.items()
        }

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
    timeout: float | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Fleet:
    """Convert the model for each chip, and write the artifacts that pass the gate on `data` into `folder`.

    The method is `calibrated` with `calibration_data` and `balanced` without. A folder among `faultmaps` stands for its
    .npz files, nested ones too. A chip with maps at several voltages gets the lowest down to which it passes.
    A rerun does only the chips that are not finished, or whose map, model or settings have changed. With a `metric` or
    a compiler it judges every chip again.
    With `compile`, `section` and `timeout`, as for `learn_mapping`, each artifact's image is checked and kept too.
    The further `options` are those of `ConversionOptions`, `Limits`, `DataOptions`, `TaskOptions` and `UnknownFaults`.
    """
    settings = GateSettings.load(config, mapping, protect, options | {"protect_budget": protect_budget})
    method = choose_method(method, has_data=calibration_data is not None, option="--calibration-data")
    replace(ConversionOptions.among(options), unknown_rate=0).require_effect(method)  # any method is judged with those
    reading, compiler = DataOptions.among(options), _compiler(compile, section, timeout, settings.mapping)
    _require_purpose(settings.limits, min_yield, has_data=data is not None)
    if data is None:  # nothing then reads labels or calls a metric, and only calibration reads samples
        unused = None if calibration_data is None else ("classes", "labels")
        require_unused(reading, only=unused, because="there is no --data")
        require_unused(settings.judging, only=("metric", "mask_255"), because="there is no --data")
    if folder is None:
        raise InputError("Give a folder for the artifacts.")
    pool, tested = Workers(workers, scheduler), find_chips(faultmaps)
    if data is None and (binned := next((chip for chip in tested if len(chip.voltages) > 1), None)):
        raise InputError(
            f"{binned.row.chip} has maps at several voltages, and only data can show at which it is good enough. Add --data"
            " and a limit, or give one voltage's maps."
        )

    keywords = options | vars(settings.judging) | vars(settings.unknown)  # the config may give these too
    chips = ChipEvaluator(model, data, calibration_data, keywords, remote=bool(scheduler))
    binner = Binner(chips, replace(settings, judging=chips.judging), method, compiler)
    binner.check_settings(chip.maps() for chip in tested if not chip.row.error)
    data_files = _existing_files(*chips.data_files, *vars(reading).values())
    maps, layout = [path for chip in tested for path in chip.files], settings.mapping
    others = _existing_files(*maps, *chips.model.files, config, layout.path, *layout.address_files)
    lot, recipe = Lot(Path(folder), data_files + others), _recipe_digest(binner)
    judging = _judging_digest(binner, data_files)
    for chip in tested:
        written = {
            ARTIFACT: True,
            EXTERNAL_DATA: chips.model.has_external_data,
            IMAGE: compiler,
            JOINED_MAP: chip.is_joined,
        }
        suffixes = {suffix for suffix in written if written[suffix] and not chip.row.error}
        lot.add(chip.row.chip, suffixes, settings_digest([recipe, chip.digest]), judging)

    with lot.locked():
        if lot.is_finished and (
            missing := [each for chip in tested if chip.row.error for each in chip.files if not each.exists()]
        ):
            raise InputError(f"There is no {missing[0]}. Check the path. The lot in {folder} is as it was.")
        lot.require_room(judged=data is not None, force=force)
        # A compiler or a metric may read anything, so nothing can show that it would give the same result again.
        rows, resumed = _bin_into(
            lot, tested, binner, pool, progress, resumes=not (compiler or settings.judging.metric)
        )
        outcome = Fleet(
            model=chips.model.name,
            data_name=chips.data_name,
            chips=rows,
            method=method,
            samples=chips.fault_free.samples if chips.fault_free else 0,
            limits=settings.limits,
            min_yield=min_yield,
            digests={
                "model": chips.original.digest,
                "mapping": layout.digest,
                "data": chips.evaluator.digest if chips.evaluator else None,
                "calibration_data": chips.holdout.digest if chips.holdout else None,
            },
            folder=lot.folder,
            resumed=resumed,
            strays=[],
            notes=_notes(binner, tested) + chips.notes,
            fault_free=chips.fault_free,
            voltages=sorted({voltage for chip in tested for voltage in chip.voltages}),
        )
        lot.finish(outcome.to_json())
        return replace(outcome, strays=lot.strays())


def _bin_into(
    lot: Lot, tested: list[TestedChip], binner: Binner, pool: Workers, progress: Progress, *, resumes: bool
) -> tuple[list[ChipResult], int]:
    """Return each chip's row, and for how many chips that is the row of an earlier run."""
    rows, earlier, waiting = [chip.row for chip in tested], {}, []
    for place, entry in enumerate(lot.entries):
        if row := lot.finished(entry):
            earlier[place] = replace(row, faultmap=rows[place].faultmap)  # its map may have moved
        if rows[place].error:
            lot.store(entry, rows[place], None)  # which withdraws what an earlier map's run shipped
        elif resumes and place in earlier:
            rows[place] = earlier[place]
        else:
            waiting.append(place)
    jobs = (Job(place, tested[place].row, tested[place].maps(), lot.earlier(lot.entries[place])) for place in waiting)
    for done, (place, row, shipment) in enumerate(pool.run(Binner.bin, binner, jobs), 1):
        rows[place] = lot.store(lot.entries[place], row, shipment)
        progress("Converting chips", done, len(waiting))
    return rows, sum(row == rows[place] for place, row in earlier.items())


def _recipe_digest(binner: Binner) -> str:
    """Digest all that an artifact depends on, but for its chip. That leaves out the limits, `data` and the compiler."""
    chips, mapping = binner.chips, binner.settings.mapping
    software = [__version__, onnxruntime.__version__, *map(version, ("numpy", "onnx", "scipy"))]
    hardware = replace(binner.settings, limits=Limits(), mapping=replace(mapping, path=None)), mapping.digest
    return settings_digest([chips.original.recipe(binner.method).digest, hardware, software])


def _judging_digest(binner: Binner, data_files: list[Path]) -> str:
    """Digest what else a verdict depends on. The original's figures show whatever has a say in how the data is read."""
    chips = binner.chips
    original = chips.fault_free.figures.values() if chips.fault_free else ()
    data = chips.evaluator and chips.evaluator.digest, list(map(file_sha256, data_files))
    figures = [(each.name, each.value, each.why_no_pass) for each in original]
    return settings_digest([binner.settings.limits, binner.compiler, data, figures])


def _existing_files(*values: Any) -> list[Path]:
    """Return the files that these values name. Others name a preset, or no path at all."""
    return [Path(each) for each in values if isinstance(each, str | os.PathLike) and Path(each).is_file()]


def _notes(binner: Binner, tested: list[TestedChip]) -> list[str]:
    settings, compiles = binner.settings, binner.compiler is not None
    notes = settings.unknown.notes + settings.mapping.notes
    notes += image_notes(settings.mapping, "--compile", checked=compiles)
    readable = [chip for chip in tested if not chip.row.error]
    if retested := [chip.row.chip for chip in readable if len(chip.sources) > max(len(chip.voltages), 1)]:
        notes.append(f"Maps of one chip and one voltage were joined, as retests: {listing(retested)}.")
    if compiles and binner.chips.evaluator:
        notes.append("The models without conversion and with nearest were not compiled, so only their weights count.")
    return notes


def _compiler(command: str | None, section: str | None, timeout: float | None, mapping: Mapping) -> Compiler | None:
    if command is not None:
        return Compiler(command, section or mapping.section, DEFAULT_TIMEOUT if timeout is None else timeout)
    if section or timeout is not None:
        raise InputError(
            f"{'--section' if section else '--timeout'} is for a compiler, but there is none. Add --compile."
        )
    if mapping.is_whole_image:
        raise InputError(
            f"The mapping {mapping.name} puts a whole image into the faulty memory, so a chip cannot be judged by its"
            " weights alone. Add --compile. If only the weights lie there, learn the mapping with --weights-only."
        )
    return None


def _require_purpose(limits: Limits, min_yield: float | None, *, has_data: bool) -> None:
    limits.require_inputs(data=has_data, reference=True)
    if has_data and not limits.requirements:
        raise InputError("Say when a chip is good enough, with --max-drop or another limit. Or leave out --data.")
    if min_yield is not None and not (has_data and 0 <= min_yield <= 1):
        raise InputError("--min-yield takes a share from 0 to 1, and needs --data and a limit.")
