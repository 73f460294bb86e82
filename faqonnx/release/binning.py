"""Converting and judging one chip of a lot. Every check is the gate's own."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from faqonnx.base.errors import InputError, UnusableCellError
from faqonnx.base.results import plain
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.placed import PlacedModel
from faqonnx.compiler.command import Compiler
from faqonnx.conversion.harm import spend
from faqonnx.conversion.options import Method
from faqonnx.conversion.pipeline import convert_for
from faqonnx.evaluation.scores import Scores
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.network import Network, find_network
from faqonnx.release.artifact import check_artifact, check_outputs
from faqonnx.release.checks import Check, check_faultmap, check_weights, problems_of, status_of
from faqonnx.release.chip_evaluator import ChipEvaluator, Treatment
from faqonnx.release.gate_settings import GateSettings
from faqonnx.release.image_checks import check_image
from faqonnx.release.lot import Earlier, Shipment
from faqonnx.release.lot_maps import cumulative
from faqonnx.release.lot_records import ChipResult

# What every release has recorded of how it converted, but for the hardware, which the gate checks.
_recorded_options = attrgetter(
    "source_sha256", "method", "reordered", "keep", "unknown_rate", "data_sha256", "further_options"
)


class Job(NamedTuple):
    """One chip that waits for a worker."""

    place: int  # in the manifest
    row: ChipResult
    faultmaps: list[FaultMap]
    earlier: Earlier | None


class _Outcome(NamedTuple):
    """A chip's row at one voltage, and what it ships with there, if it may."""

    row: ChipResult
    chip: Chip
    shipment: Shipment | None = None


@dataclass(frozen=True)
class Binner:
    """All that is the same for every chip. It travels to each worker once."""

    chips: ChipEvaluator
    settings: GateSettings
    method: Method
    compiler: Compiler | None = None

    def check_settings(self, maps_by_chip: Iterable[list[FaultMap]]) -> None:
        """Stop the run for whatever would keep every chip from passing."""
        problem = ""
        for maps in maps_by_chip:
            try:
                chip = Chip(cumulative(maps)[0], self.settings.mapping, self.settings.protect)
            except InputError:  # the chip's row will say that its maps do not go together
                continue
            if not (problem := problems_of(check_faultmap(chip))):
                no_faults = np.zeros(chip.faultmap.shape, np.uint8)
                healthy = replace(chip.faultmap, stuck0=no_faults, stuck1=no_faults)
                return self._check_original(replace(chip, faultmap=healthy))
        if problem:
            raise InputError(f"No chip could pass: {problem}.")

    def bin(self, job: Job) -> tuple[int, ChipResult, Shipment | None]:
        """Return the chip's place and row, and what it ships with, if it may.

        Its voltages are tried from the highest down, and none after the first that does not pass. So a chip has only
        one chance to pass by luck: at the highest voltage at which it is not good enough.
        """
        try:
            highest, *lower = cumulative(job.faultmaps)
            outcome = self._try_voltage(job, highest)
            for faultmap in lower if outcome.shipment else ():
                if not (next_outcome := self._try_voltage(job, faultmap)).shipment:
                    break
                outcome = next_outcome
            if not lower:
                outcome = self._prefer_earlier_release(job, outcome)
            return job.place, self._add_comparisons(outcome), outcome.shipment
        except InputError as error:
            return job.place, replace(job.row, error=str(error)), None

    def _check_original(self, healthy: Chip) -> None:
        """Refuse settings under which not even the original could be judged on a chip without faults."""
        network, fault_free = self.chips.original.network, self.chips.fault_free
        placed = PlacedModel.of(network.weights, healthy)
        check_weights(network, placed)
        if self.compiler:
            checks = check_image(self.compiler.compile(network.model), network, placed)
            if status_of(checks) == "failed":
                raise InputError(
                    f"The mapping {healthy.mapping.name} is not this compiler's: {problems_of(checks)}."
                    " Use `faqonnx mapping learn`."
                )
            if status_of(checks) == "undecided":
                raise InputError(f"No chip could pass: {problems_of(checks)}.")
        if fault_free:
            self.settings.limits.require_judgeable(fault_free)
            # Within a budget each chip protects other layers, which then need not be judged.
            checks = [] if self.settings.budget else self._check_outputs([fault_free], network, healthy)
            # A check with a bound only lacks samples, and each chip's row says how many.
            if problem := problems_of([check for check in checks if check.undecided and check.bound is None]):
                raise InputError(f"No chip could pass: {problem}.")

    def _try_voltage(self, job: Job, faultmap: FaultMap) -> _Outcome:
        chip = Chip(faultmap, self.settings.mapping, self.settings.protect)
        row = replace(job.row, rate=faultmap.rate, method=self.method)
        try:
            chip = spend(self.settings.budget, self.chips.original, chip)
            model, probe_sqnr_db = self._convert(chip, job.earlier)
            return self._gate(replace(row, probe_sqnr_db=probe_sqnr_db), model, chip)
        except UnusableCellError as error:
            return _Outcome(replace(row, status="failed", reason=str(error)), chip)

    def _convert(self, chip: Chip, earlier: Earlier | None) -> tuple[Model, float | None]:
        """Return the chip's artifact, and its SQNR on probes. An earlier artifact stands in only if it is the very same."""
        if earlier and earlier.has_same_recipe and earlier.result.voltage == chip.faultmap.voltage:
            return earlier.model, earlier.result.probe_sqnr_db
        conversion = convert_for(self.chips.original, chip, self.method, fidelity=True)
        fidelity = conversion.fidelity
        return conversion.model, fidelity.after.sqnr_db if fidelity and not conversion.samples else None

    def _gate(self, row: ChipResult, model: Model, chip: Chip) -> _Outcome:
        network, record, judged = find_network(model), _record_of(model), self.chips.evaluator is not None
        draws = self.chips.score(model, chip) if judged else []
        checks = self._check_outputs(draws, network, chip) if judged else []
        image = self.compiler.compile(model) if self.compiler and status_of(checks) != "failed" else None
        checks = check_artifact(network, chip, self.settings, image).checks + checks
        status, values = status_of(checks), draws[0].values if judged else {}
        needed = [check.samples_needed for check in checks if check.undecided]
        row = replace(
            row,
            status=status,
            passed=status == "passed",
            method=record.method,
            accuracy=values.get("top1"),
            drop=values.get("drop"),
            agreement=values.get("agreement"),
            cosine=values.get("cosine"),
            figures=plain(values),
            reason=problems_of(checks) or None,
            samples_needed=max(filter(None, needed)) if status == "undecided" and all(needed) else None,
            far_from_original=not judged and bool(record.far_from_original),
            voltage=chip.faultmap.voltage if status == "passed" else None,
            protected=",".join(record.protected) if self.settings.budget else None,
        )
        if status != "passed":
            return _Outcome(row, chip)
        if not judged:
            uncompared = ", and its outputs could not be compared" if record.far_from_original is None else ""
            row = replace(row, status="unchecked", passed=False, reason=f"its accuracy was not checked{uncompared}")
        return _Outcome(row, chip, Shipment(model, image.file if image else None, chip.faultmap))

    def _check_outputs(self, draws: list[Scores], network: Network, chip: Chip) -> list[Check]:
        assert self.chips.evaluator
        return check_outputs(draws, network, chip, self.settings, self.chips.evaluator)

    def _prefer_earlier_release(self, job: Job, outcome: _Outcome) -> _Outcome:
        """An artifact that an earlier release made with the same options may be in use, so it stays if it passes too.

        Today's artifact must have passed first, or the earlier one would be a second chance. A model with several
        outputs is never kept, since earlier releases could reorder a cache's channels, which no limit would show.
        """
        if not (job.earlier and outcome.shipment and outcome.row.passed) or self.chips.model.proto.graph.output[1:]:
            return outcome
        old, new = _record_of(job.earlier.model), _record_of(outcome.shipment.model)
        if old.version == new.version or _recorded_options(old) != _recorded_options(new):
            return outcome
        kept = self._gate(replace(outcome.row, probe_sqnr_db=None), job.earlier.model, outcome.chip)
        return kept if kept.shipment else outcome

    def _add_comparisons(self, outcome: _Outcome) -> ChipResult:
        row, chip = outcome.row, outcome.chip
        if not self.chips.evaluator:
            return row
        if self.chips.unsimulated_contents(chip):
            return replace(row, passes_unconverted=None, passes_nearest=None)
        passes_nearest = row.passed if self.method == "nearest" else self._would_pass(chip, "nearest")
        return replace(row, passes_unconverted=self._would_pass(chip, "none"), passes_nearest=passes_nearest)

    def _would_pass(self, chip: Chip, treatment: Treatment) -> bool:
        """Whether a simpler treatment meets the limits, which is only for comparing yields."""
        expected = self.chips.fault_free
        assert expected
        try:
            model = self.chips.treat(chip, treatment)
            draws = self.chips.score(model, chip, self.settings.limits.most_wrong(expected))
        except UnusableCellError:
            return False
        if any(each.samples < expected.samples for each in draws):
            return False
        checks = check_faultmap(chip) + self._check_outputs(draws, find_network(model), chip)
        return status_of(checks) == "passed"


def _record_of(artifact: Model) -> Provenance:
    record = Provenance.read(artifact)
    assert record  # a fleet's artifacts are all converted
    return record
