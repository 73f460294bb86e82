"""The checks of an artifact that need no data: its weights against the chip, and its record against both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from faqonnx.base.errors import InputError, listing
from faqonnx.chip.chip import Chip
from faqonnx.chip.placed import PlacedModel
from faqonnx.conversion.harm import Budget
from faqonnx.graph.model import Model
from faqonnx.graph.records.contents import contents_digest
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.network import Network

Status = Literal["passed", "failed", "undecided"]
_WORST_FIRST = ("failed", "undecided", "passed")
NO_LIMIT = "no limit"


@dataclass(frozen=True)
class Check:
    """One line of a verdict. A check that is `undecided` has not passed, but the data does not show it to fail either."""

    name: str
    passed: bool
    figure: str
    limit: str
    value: float | None = None
    interval: tuple[float, float] | None = None  # two-sided, at 95%
    bound: float | None = None  # one-sided, at the gate's confidence: what the limit is held against
    undecided: bool = False
    samples_needed: int | None = None
    problem: str = ""  # if it has not passed, a clause that says why

    @property
    def is_information(self) -> bool:
        return self.limit == NO_LIMIT

    @property
    def status(self) -> Status:
        return "passed" if self.passed else "undecided" if self.undecided else "failed"


@dataclass(frozen=True)
class LayerCheck:
    name: str
    weights: int
    unreadable: int


def decided(name: str, figure: str, limit: str, problem: str, value: float | None = None) -> Check:
    """Return a check that fails if there is a problem, and passes otherwise."""
    return Check(name, not problem, figure, limit, value, problem=problem)


def undecided(name: str, figure: str, problem: str, limit: str = "must be shown") -> Check:
    """Return a check that could not be carried out."""
    return Check(name, False, figure, limit, undecided=True, problem=problem)


def status_of(checks: Sequence[Check]) -> Status:
    """One failed check settles the verdict, whatever is left undecided."""
    found = {check.status for check in checks}
    return "failed" if "failed" in found else "undecided" if "undecided" in found else "passed"


def worst_of(draws: Sequence[Sequence[Check]]) -> list[Check]:
    """Return each check as it came out in the draw in which it did worst. Of equal ones, the earlier draw's is taken."""
    by_name: dict[tuple[str, str], Check] = {}
    for check in (check for checks in draws for check in checks):
        key = check.name, check.limit
        by_name[key] = min(by_name.get(key, check), check, key=lambda each: _WORST_FIRST.index(each.status))
    return list(by_name.values())


def problems_of(checks: Sequence[Check]) -> str:
    """Why the verdict is not a pass."""
    status = status_of(checks)
    return "; ".join(check.problem for check in checks if check.status == status and check.problem)


def check_weights(network: Network, placed: PlacedModel) -> tuple[Check, list[LayerCheck]]:
    """Check from the bytes alone that each weight reads back. A code outside the hardware's range does not."""
    layers = []
    for layer in network.layers:
        if placement := placed.placements.get(layer.name):
            codes, format = layer.codes(), placement.format
            wrong = placement.cells(placed.chip.faultmap).misread(codes)
            if (format.low, format.high) != (layer.weight.format.low, layer.weight.format.high):
                wrong |= (codes < format.low) | (codes > format.high)
            layers.append(LayerCheck(layer.name, codes.size, int(np.count_nonzero(wrong))))
    if not layers:
        raise InputError(
            "Every layer is protected, so no weight is left to check. Protect only those in fault-free memory."
        )
    checked, changed = sum(layer.weights for layer in layers), sum(layer.unreadable for layer in layers)
    total = sum(weight.size for weight in network.weights)
    found, problem = "change", f"this chip changes {changed:,} of the {checked:,} weights that it holds"
    if any(placement.holds == "ECC words" for placement in placed.placements.values()):
        found = "lie in words with two wrong bits or more"
        problem = f"{changed:,} of the {checked:,} weights that this chip holds {found}"
    figure = f"{changed:,} {found} on this chip; {checked:,} of {total:,} weights checked"
    return decided("weights read back", figure, "none may change", problem if changed else "", changed), layers


def check_budget(budget: Budget, placed: PlacedModel, record: Provenance | None) -> Check:
    """A share is of the original's weights, which are never more than the artifact's."""
    total = sum(weight.bytes for weight in placed.weights)
    room = budget.of(min(total, record.source_bytes or total) if record else total)
    spent = placed.protected_bytes
    problem = "" if spent <= room else f"its protected layers take {spent:,} bytes, and the budget is {room:,}"
    return decided("protected layers fit", f"{spent:,} bytes", f"at most {room:,}", problem, spent)


def check_hardware(record: Provenance, placed: PlacedModel) -> list[Check]:
    """Check that the artifact was made for the gate's hardware. A map is known by its content, not by its file's name."""
    faultmap, mapping = placed.chip.faultmap, placed.chip.mapping
    same_chip = record.is_for(faultmap.digest) and faultmap.chip_id in (None, record.chip)
    same_mapping = mapping.is_recorded_as(record.mapping_sha256, record.mapping_keys)
    return [
        decided(
            "recorded chip",
            f"{record.chip} ({record.faultmap_sha256[:8]})",
            f"{faultmap.name} ({faultmap.digest[:8]})",
            "" if same_chip else "it was converted for another fault map",
        ),
        decided(
            "recorded mapping",
            f"{record.mapping} ({record.mapping_sha256[:8]})",
            f"{mapping.name} ({mapping.digest[:8]})",
            "" if same_mapping else "it was converted with another mapping",
        ),
        decided(
            "recorded protection",
            listing(record.protected) or "none",
            listing(placed.protected) or "none",
            "" if record.protected == placed.protected else "it was converted with other layers protected",
        ),
    ]


def check_contents(record: Provenance, model: Model) -> Check:
    """Check that nothing was changed after conversion. Reading weights back cannot show that for a bias or a scale."""
    digest, recorded_sha256 = contents_digest(model), record.contents_sha256 or ""
    problem = "" if record.has_opsets_of(model) else "its opset was changed after conversion"
    if digest != recorded_sha256:
        problem = "its biases, scales, weights or nodes were changed after conversion"
    return decided("recorded contents", f"as converted ({recorded_sha256[:8]})", f"as it is ({digest[:8]})", problem)


def check_faultmap(chip: Chip) -> list[Check]:
    """Return an undecided check for each thing that is not known of the chip."""
    faultmap, checks = chip.faultmap, []
    if faultmap.imported and chip.mapping.assumed:
        problem = (
            f"{faultmap.name} is a map of real hardware, and no mapping says where the weights lie in it. Give --mapping,"
            f" even if it is {chip.mapping.name}; `faqonnx mapping learn` finds a compiler's"
        )
        checks.append(undecided("mapping stated", f"{chip.mapping.name} is assumed", problem, "stated for a real chip"))
    if problem := faultmap.untested_problem:
        figure = f"{' and '.join(faultmap.untested)} not shown"
        checks.append(undecided("values tested", figure, problem, "zeros and ones in every bit"))
    return checks
