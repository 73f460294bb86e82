"""The limits that an artifact must meet, and each check's figure."""

import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import numpy as np

from faqonnx.chip.chip import Chip
from faqonnx.errors import InputError, listing
from faqonnx.graph.network import Network
from faqonnx.graph.provenance import Provenance

if TYPE_CHECKING:
    from faqonnx.runtime.metrics import Scores


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    figure: str
    limit: str
    value: float | None = None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class LayerCheck:
    name: str
    weights: int
    unreadable: int


def check_weights(network: Network, chip: Chip) -> tuple[Check, list[LayerCheck]]:
    """From the bytes alone. A code outside the hardware's range does not read back either."""
    network.require_weights()
    placed, layers = chip.place(network.weights), []
    for layer in network.layers:
        if placement := placed.get(layer.name):
            codes, format = layer.codes(), placement.format
            wrong = placement.cells(chip.faultmap).read_back(codes) != codes
            if (format.low, format.high) != (layer.weight.format.low, layer.weight.format.high):
                wrong |= (codes < format.low) | (codes > format.high)
            layers.append(LayerCheck(layer.name, codes.size, int(np.count_nonzero(wrong))))
    if not layers:
        raise InputError(
            "Every layer is protected, so no weight is left to check. Protect only those in fault-free memory."
        )
    checked, wrong_count = sum(layer.weights for layer in layers), sum(layer.unreadable for layer in layers)
    total = sum(weight.size for weight in network.weights)
    figure = f"{wrong_count:,} change on this chip; {checked:,} of {total:,} weights checked"
    return Check("weights read back", wrong_count == 0, figure, "none may change", wrong_count), layers


def check_provenance(record: Provenance, chip: Chip, protected: list[str]) -> list[Check]:
    """A map is known by its content, so renaming its file changes nothing."""
    faultmap, mapping = chip.faultmap, chip.mapping
    same_chip = record.faultmap_sha256 == faultmap.digest and faultmap.chip_id in (None, record.chip)
    return [
        Check(
            "recorded chip",
            same_chip,
            f"{record.chip} ({record.faultmap_sha256[:8]})",
            f"{faultmap.name} ({faultmap.digest[:8]})",
        ),
        Check(
            "recorded mapping",
            record.mapping_sha256 == mapping.digest,
            f"{record.mapping} ({record.mapping_sha256[:8]})",
            f"{mapping.name} ({mapping.digest[:8]})",
        ),
        Check(
            "recorded protection",
            record.protected == protected,
            listing(record.protected) or "none",
            listing(protected) or "none",
        ),
    ]


@dataclass(frozen=True)
class Limits:
    """`max_drop` is in points; the others are from 0 to 1. With `confidence`, an interval's worse end is judged."""

    max_drop: float | None = None
    min_accuracy: float | None = None
    min_agreement: float | None = None
    min_cosine: float | None = None
    confidence: float | None = None

    def __post_init__(self) -> None:
        ranges = {"max_drop": (-100, 100), "min_cosine": (-1, 1), "confidence": (0.5, 0.999999)}
        for name in self.given:
            low, high = ranges.get(name, (0, 1))
            if not low <= getattr(self, name) <= high:
                hint = "" if name == "max_drop" else ": 0.9 is 90%"
                raise InputError(
                    f"{_flag(name)} {getattr(self, name)} is out of range. Give a number from {low} to {high:.0f}{hint}."
                )

    @property
    def given(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    def require(self, *, data: bool, reference: bool) -> None:
        if self.given == ["confidence"]:
            raise InputError("--confidence has no limit to apply to. Add one, such as --max-drop.")
        for name in self.given:
            if not data or not (reference or name in ("min_accuracy", "confidence")):
                needed = "--data" if name == "min_accuracy" else "--data and --reference"
                raise InputError(f"{_flag(name)} cannot be judged without {needed}. Add that, or drop the limit.")

    def most_wrong(self, expected: "Scores") -> int | None:
        """With more wrong answers than this, a model has failed, whatever the other samples give."""
        by_drop = [] if self.max_drop is None else [expected.wrong + self.max_drop / 100 * expected.samples]
        by_accuracy = [] if self.min_accuracy is None else [(1 - self.min_accuracy) * expected.samples]
        return min(map(math.ceil, by_drop + by_accuracy), default=None)

    def check(self, scores: "Scores", expected: "Scores") -> list[Check]:
        if self.max_drop is not None:
            require_something_to_lose(expected, self.max_drop)
        level, count = self.confidence or 0.95, scores.nan_samples
        checks = [
            Check(
                "finite outputs",
                count == 0,
                f"{count:,} of {scores.samples:,} samples give NaN or infinity",
                "none may",
                count,
            )
        ]
        measures = {
            "max_drop": ("accuracy lost", scores.drop_from(expected, level), "{:.2f} points", "labels in the data"),
            "min_accuracy": ("accuracy", scores.estimate("accuracy", level), "{:.2%}", "labels in the data"),
            "min_agreement": ("agreement", scores.estimate("agreement", level), "{:.2%}", "a model that has classes"),
            "min_cosine": ("cosine", scores.estimate("cosine", level), "{:.5f}", "a reference"),
        }
        for key, (name, estimate, form, needs) in measures.items():
            limit, at_most = getattr(self, key), key == "max_drop"
            if estimate is None:
                if limit is not None:
                    raise InputError(f"{_flag(key)} needs {needs}. Give that, or judge by --min-cosine.")
                continue
            value, interval = estimate
            judged = round(interval[at_most] if self.confidence else value, 9)
            passed = limit is None or (judged <= limit if at_most else judged >= limit)
            ends = " to ".join(form.removesuffix(" points").format(end) for end in interval)
            bound = "no limit" if limit is None else f"at {'most' if at_most else 'least'} {form.format(limit)}"
            bound += ", for the whole interval" if self.confidence and limit is not None else ""
            checks.append(
                Check(name, passed, f"{form.format(value)} ({level * 100:g}% interval {ends})", bound, value, interval)
            )
        return checks


def require_something_to_lose(expected: "Scores", max_drop: float) -> None:
    accuracy = expected.accuracy
    if accuracy is not None and accuracy <= min(1 / (expected.classes or 2), max_drop / 100):
        raise InputError(
            f"The original scores {accuracy:.1%} on {expected.data.name}, so no drop could exceed the limit."
            " Check the labels' order and the preprocessing."
        )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
