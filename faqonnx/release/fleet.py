"""Converting one model for a whole lot of chips, each with the cheapest method that passes the gate."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from faqonnx import __version__
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping import Mapping
from faqonnx.errors import InputError, UnusableCellError
from faqonnx.files import PathLike, check_output, written_whole
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.network import find_network
from faqonnx.progress import Progress, silent
from faqonnx.release.checks import Limits, check_weights
from faqonnx.release.gate import settings_of
from faqonnx.release.lot import ChipResult, Lot, file_stem
from faqonnx.release.workshop import Workshop
from faqonnx.results import Result
from faqonnx.runtime.dataset import Dataset, DataSource
from faqonnx.runtime.workers import Workers
from faqonnx.tables import write_csv
from faqonnx.text import split_list


@dataclass(frozen=True)
class Fleet(Result):
    model: str
    chips: list[ChipResult] = field(repr=False)
    limits: Limits
    min_yield: float | None
    digests: dict[str, str | None]
    folder: Path
    resumed: int  # chips that an earlier run had finished
    strays: list[str]  # models in the folder that are not of this run

    @property
    def yields(self) -> dict[str, float]:
        """Shares of all chips; one whose map cannot be read counts as failed."""
        counts = {
            "unconverted": sum(chip.passes_unconverted for chip in self.chips),
            "nearest": sum(chip.passed and chip.method == "nearest" for chip in self.chips),
            "faqonnx": sum(chip.passed for chip in self.chips),
        }
        return {name: count / len(self.chips) for name, count in counts.items()}

    @property
    def errors(self) -> int:
        return sum(chip.error is not None for chip in self.chips)

    @property
    def passed(self) -> bool:
        return not self.errors and self.yields["faqonnx"] >= (self.min_yield or 0)

    def figures(self) -> dict[str, Any]:
        return self.named("passed", "yields", "errors", "limits", "min_yield", "digests", "chips")


def fleet(
    model: ModelSource,
    faultmaps: Sequence[FaultMap | PathLike],
    data: DataSource,
    folder: PathLike,
    *,
    min_yield: float | None = None,
    calibration_data: DataSource | None = None,
    preprocess: PathLike | None = None,
    classes: PathLike | None = None,
    mapping: Mapping | PathLike | None = None,
    protect: str | Sequence[str] | None = None,
    reorder: bool = True,
    config: PathLike | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
    progress: Progress = silent,
    **limits: float | None,
) -> Fleet:
    """`limits` are the gate's. A folder among `faultmaps` stands for its .npz files.

    A rerun does only the chips that are not finished, or whose map, model or settings have changed.
    """
    (layout, patterns), wanted = settings_of(config, mapping, protect, limits)
    if not set(wanted.given) - {"confidence"} or not 0 <= (min_yield or 0) <= 1:
        raise InputError(
            "Say when a chip is good enough, with --max-drop or another limit; and give --min-yield from 0 to 1."
        )
    pool, bins, sources = Workers(workers, scheduler), Mapping.load(layout), _expand(faultmaps)
    results = [_identify(source) for source in sources]
    _refuse_namesakes(results)
    dataset = Dataset.load(data, preprocess, classes)
    calibration = None if calibration_data is None else Dataset.load(calibration_data, preprocess)
    shop = Workshop.prepare(Model.load(model), dataset, calibration, reorder=reorder, remote=bool(scheduler))
    order = _Order(shop, bins, tuple(split_list(patterns)), wanted)
    order.check(next((source for source, result in zip(sources, results, strict=True) if not result.error), None))
    digests = {"model": shop.converter.digest, "mapping": bins.digest, "data": shop.bench.digest}
    every = digests | {"calibration_data": shop.holdout.digest if shop.holdout else None}
    settings = hashlib.sha256(repr((every, order.protect, wanted, reorder, __version__)).encode()).hexdigest()
    lot = Lot(Path(folder), settings, shop.original.files)
    lot.open()
    waiting = []
    for place, result in enumerate(results):
        if result.faultmap_sha256 and (finished := lot.finished(result.chip, result.faultmap_sha256)):
            results[place] = replace(finished, faultmap=result.faultmap)
        elif not result.error:
            lot.claim(result.chip, force)
            waiting.append(place)
    manifests = [lot.folder / "manifest.csv", lot.folder / "manifest.json"]
    for path in manifests:  # a manifest of an earlier run must not outlive its artifacts
        check_output(path, force=True, inputs=dataset.files)
        path.unlink(missing_ok=True)

    def jobs() -> Iterator[tuple[int, ChipResult, FaultMap]]:
        return ((place, results[place], FaultMap.load(sources[place])) for place in waiting)

    for done, (place, result, artifact) in enumerate(pool.run(_Order.fulfil, order, jobs()), 1):
        progress("Converting chips", done, len(waiting))
        results[place] = result if result.error else lot.store(result, artifact)
    ours = {result.artifact for result in results}
    strays = sorted(path.name for path in lot.folder.glob("*.onnx") if path.name not in ours)
    resumed = sum(not result.error for result in results) - sum(not results[place].error for place in waiting)
    outcome = Fleet(shop.original.name, results, wanted, min_yield, every, lot.folder, resumed, strays)
    write_csv(manifests[0], [column.name for column in fields(ChipResult)], map(astuple, results))
    with written_whole(manifests[1]) as file:
        file.write(outcome.to_json().encode())
    return outcome


@dataclass(frozen=True)
class _Order:
    shop: Workshop
    mapping: Mapping
    protect: tuple[str, ...]
    limits: Limits

    def check(self, example: FaultMap | PathLike | None) -> None:
        """A mistake in the settings should stop the run, and not fail every chip."""
        if example is not None:
            check_weights(self.shop.converter.network, Chip.load(example, self.mapping, self.protect))
        self.limits.check(self.shop.bench.own_scores, self.shop.bench.expected)

    def fulfil(self, job: tuple[int, ChipResult, FaultMap]) -> tuple[int, ChipResult, Model | None]:
        place, result, faultmap = job
        chip, expected = Chip(faultmap, self.mapping, self.protect), self.shop.bench.expected
        for treatment in self.shop.treatments:
            last = treatment == self.shop.treatments[-1]
            try:
                model, scores = self.shop.treat(chip, treatment, None if last else self.limits.most_wrong(expected))
            except UnusableCellError as error:
                return place, replace(result, method=treatment, reason=str(error)), None
            except InputError as error:
                return place, replace(result, error=str(error)), None
            if scores.samples < expected.samples:
                continue
            checks = self.limits.check(scores, expected)
            if treatment == "none":
                result = replace(result, passes_unconverted=all(check.passed for check in checks))
                continue
            checks.append(check_weights(find_network(model), chip)[0])
            failed = "; ".join(f"{check.name}: {check.figure}" for check in checks if not check.passed)
            drop = scores.drop_from(expected)
            figures = {
                "accuracy": scores.accuracy,
                "drop": drop[0] if drop else None,
                "agreement": scores.agreement,
                "cosine": scores.cosine,
            }
            result = replace(result, passed=not failed, method=treatment, reason=failed or None, **figures)  # type: ignore[arg-type]
            if result.passed:
                return place, result, model
        return place, result, None


def _expand(faultmaps: Sequence[FaultMap | PathLike]) -> list[FaultMap | PathLike]:
    sources: list[FaultMap | PathLike] = []
    for source in [faultmaps] if isinstance(faultmaps, str | Path) else faultmaps:
        is_folder = not isinstance(source, FaultMap) and Path(source).is_dir()
        sources += sorted(Path(str(source)).glob("*.[nN][pP][zZ]")) if is_folder else [source]
    if not sources:
        raise InputError("There are no chips. Give fault maps, or a folder of them.")
    return sources


def _identify(source: FaultMap | PathLike) -> ChipResult:
    try:
        faultmap = FaultMap.load(source)
    except InputError as error:
        return ChipResult(Path(str(source)).stem, str(source), error=str(error))
    return ChipResult(faultmap.name, str(faultmap.path or ""), faultmap.digest, faultmap.rate)


def _refuse_namesakes(results: list[ChipResult]) -> None:
    """Also names that only some file systems tell apart."""
    seen: dict[str, ChipResult] = {}
    for result in results:
        if (other := seen.setdefault(file_stem(result.chip).casefold(), result)) is not result:
            raise InputError(
                f"Two chips are named {result.chip}: {other.faultmap} and {result.faultmap}. Give each its own"
                " file name or chip_id; if they are retests of one chip, join them with `faultmap merge`."
            )
