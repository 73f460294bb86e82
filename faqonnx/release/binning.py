"""Converting and judging one chip of a lot."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from faqonnx.base.errors import InputError, UnusableCellError
from faqonnx.base.files import PathLike
from faqonnx.base.results import plain
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.compiler.command import Compiler
from faqonnx.conversion.harm import spend
from faqonnx.conversion.options import Method
from faqonnx.conversion.pipeline import convert_for
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.network import find_network
from faqonnx.release.checks import check_weights, problems_of, status_of, worst_of
from faqonnx.release.chip_evaluator import ChipEvaluator, Treatment
from faqonnx.release.gate_settings import GateSettings
from faqonnx.release.image_checks import check_image, check_without_image
from faqonnx.release.lot import ChipResult, Shipment
from faqonnx.release.lot_maps import cumulative

_SHIPPING = ("passed", "unchecked")


class Job(NamedTuple):
    """One chip that waits for a worker."""

    place: int  # in the manifest
    row: ChipResult
    faultmaps: list[FaultMap]
    earlier: Model | None  # the artifact that an earlier run shipped for this chip


@dataclass(frozen=True)
class Binner:
    """All that is the same for every chip. It travels to each worker once."""

    chips: ChipEvaluator
    settings: GateSettings
    method: Method
    compiler: Compiler | None = None

    def check_settings(self, example: FaultMap | PathLike | None) -> None:
        """A mistake in the settings should stop the run, and not fail every chip."""
        if example is not None:
            network, chip = (
                self.chips.original.network,
                Chip.load(example, self.settings.mapping, self.settings.protect),
            )
            check_weights(network, chip)
            if (
                self.compiler
                and not (holds := check_image(self.compiler.compile(network.model), network, chip)[0]).passed
            ):
                raise InputError(
                    f"The mapping {chip.mapping.name} is not this compiler's: {holds.problem}. Use `faqonnx mapping learn`."
                )
        if self.chips.fault_free:
            self.settings.limits.require_judgeable(self.chips.fault_free)
            self.settings.limits.check(self.chips.fault_free)

    def bin(self, job: Job) -> tuple[int, ChipResult, Shipment | None]:
        """The chip's place and row, and what it ships with, if it may. Its voltages are tried from the lowest up."""
        row = job.row
        try:
            for faultmap in cumulative(job.faultmaps):
                row, shipment = self._at(job, faultmap)
                if shipment:
                    return job.place, replace(row, voltage=faultmap.voltage), shipment
        except InputError as error:
            row = replace(job.row, error=str(error))
        return job.place, row, None

    def _at(self, job: Job, faultmap: FaultMap) -> tuple[ChipResult, Shipment | None]:
        original, row = self.chips.original, replace(job.row, rate=faultmap.rate)
        try:
            chip = spend(self.settings.budget, original, Chip(faultmap, self.settings.mapping, self.settings.protect))
            row, model = self._judged(row, job.earlier, chip) if self.chips.evaluator else self._unchecked(row, chip)
        except UnusableCellError as error:
            return replace(row, status="failed", method=self.method, reason=str(error)), None
        if self.settings.budget and (record := Provenance.read(model)):
            row = replace(row, protected=",".join(record.protected))
        row, image = self._compiled(row, model, chip) if row.status in _SHIPPING else (row, None)
        return row, Shipment(model, image, faultmap) if row.status in _SHIPPING else None

    def _compiled(self, row: ChipResult, model: Model, chip: Chip) -> tuple[ChipResult, bytes | None]:
        """The last step for a chip that has passed so far: its image must pass too."""
        image, network = self.compiler.compile(model) if self.compiler else None, find_network(model)
        checks = check_image(image, network, chip) if image else check_without_image(network, chip)
        if (status := status_of(checks)) != "passed":
            return replace(row, status=status, passed=False, reason=problems_of(checks)), None
        return row, image.file if image else None

    def _unchecked(self, row: ChipResult, chip: Chip) -> tuple[ChipResult, Model]:
        conversion = convert_for(self.chips.original, chip, self.method, fidelity=True)
        weights, _ = check_weights(find_network(conversion.model), chip)
        fidelity = conversion.fidelity
        return replace(
            row,
            status="unchecked" if weights.passed else "failed",
            method=conversion.provenance.method,
            reason=weights.problem or "its accuracy was not checked",
            probe_sqnr_db=fidelity.after.sqnr_db if fidelity and not conversion.samples else None,
            far_from_original=fidelity is not None and fidelity.after.is_far,
        ), conversion.model

    def _judged(self, start: ChipResult, earlier: Model | None, chip: Chip) -> tuple[ChipResult, Model]:
        model = earlier if earlier and self.chips.original.would_make(earlier, chip, self.method) else None
        row = self._gated(start, model, chip) if model else None
        if model is None or row is None or not row.passed:
            model = self.chips.treat(chip, self.method)
            row = self._gated(start, model, chip)
        passes_nearest = row.passed if self.method == "nearest" else self._would_pass(chip, "nearest")
        return replace(row, passes_unconverted=self._would_pass(chip, "none"), passes_nearest=passes_nearest), model

    def _gated(self, row: ChipResult, model: Model, chip: Chip) -> ChipResult:
        draws = self.chips.score(model, chip, self.settings.unknown)
        checks = [
            check_weights(find_network(model), chip)[0],
            *worst_of([self.settings.limits.check(each) for each in draws]),
        ]
        status, values, record = status_of(checks), draws[0].values, Provenance.read(model)
        needed = [check.samples_needed for check in checks if check.undecided]
        return replace(
            row,
            status=status,
            passed=status == "passed",
            method=record.method if record else self.method,
            accuracy=values.get("top1"),
            drop=values.get("drop"),
            agreement=values.get("agreement"),
            cosine=values.get("cosine"),
            figures=plain(values),
            reason=problems_of(checks) or None,
            samples_needed=max(filter(None, needed)) if status == "undecided" and all(needed) else None,
        )

    def _would_pass(self, chip: Chip, treatment: Treatment) -> bool:
        """Whether a simpler treatment meets the limits, which is only for comparing yields."""
        expected = self.chips.fault_free
        assert expected
        limits, model = self.settings.limits, self.chips.treat(chip, treatment)
        draws = self.chips.score(model, chip, self.settings.unknown, limits.most_wrong(expected))
        return all(each.samples == expected.samples and status_of(limits.check(each)) == "passed" for each in draws)
