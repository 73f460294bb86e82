"""A campaign's figures, as a whole and by bit, rate and layer."""

import os
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from faqonnx.base.files import PathLike
from faqonnx.base.results import Result
from faqonnx.campaign.precision.estimates import Design
from faqonnx.campaign.settings import Settings
from faqonnx.campaign.store import Store
from faqonnx.evaluation.estimates import Interval

BREAKDOWNS = ("bit", "ber", "ner", "rate", "layer")


@dataclass(frozen=True)
class Tally:
    """Counts of fault-sample pairs. The 95% intervals are over faults, since one fault's samples go together.

    Under a precision, harmful faults are drawn more often than others. The shares allow for that, and the counts do not.
    """

    faults: int
    masked: int
    sdc_safe: int
    sdc_critical: int
    nan: int
    mrad: float | None  # percent
    mrad_interval: Interval | None
    intervals: dict[str, Interval]  # of each outcome's share
    shares: dict[str, float]

    @classmethod
    def of(cls, rows: list[dict[str, Any]], samples: int, correct: int, design: Design) -> "Tally":
        counts = {name: np.array([row[name] for row in rows]) for name in ("masked", "sdc_safe", "sdc_critical", "nan")}
        means = {name: design.mean(rows, values / samples) for name, values in counts.items() if rows}
        mrad, mrad_interval = None, None
        if rows and correct:
            mean, (low, high) = design.mean(rows, np.array([abs(row["correct_change"]) / correct for row in rows]))
            mrad, mrad_interval = 100 * mean, (100 * low, 100 * high)
        return cls(
            len(rows),
            **{name: int(values.sum()) for name, values in counts.items()},
            mrad=mrad,
            mrad_interval=mrad_interval,
            intervals={name: interval for name, (_, interval) in means.items()},
            shares={name: share for name, (share, _) in means.items()},
        )

    def share(self, outcome: str) -> float:
        return self.shares[outcome] if self.faults else 0.0


@dataclass(frozen=True)
class Campaign(Result):
    """A campaign's results so far, for the faults that have met every sample.

    Without labels `accuracy` is None, and the mean relative accuracy degradation (MRAD) is measured against the
    fault-free predictions.
    """

    folder: Path
    planned: int
    samples: int
    accuracy: float | None
    chip: str | None
    has_classes: bool
    rows: list[dict[str, Any]] = field(repr=False)
    design: Design = field(repr=False, compare=False)
    notes: list[str] = field(default_factory=list)  # on the samples; those on reading the data come only with a run
    task: str = "classify"  # which says what a critical outcome is
    model_name: str = ""
    data_name: str = ""

    @classmethod
    def load(cls, folder: PathLike) -> "Campaign":
        with Store.open(Path(folder)) as store:
            settings = store.settings
            rows = [row for row in store.totals() if row["stratum"] is None or row["id"] < settings.judged]
            design = Design(rows, settings.strata)
            return cls(
                folder=Path(folder),
                planned=settings.faults,
                samples=settings.samples,
                accuracy=settings.accuracy,
                chip=settings.chip,
                has_classes=settings.has_classes,
                rows=[row | {"stands_for": design.stands_for(row)} for row in rows],
                design=design,
                notes=_notes(settings),
                task=settings.task,
                model_name=_input_names(settings.config, Path(folder), "model", "tail"),
                data_name=_input_names(settings.config, Path(folder), "data"),
            )

    @property
    def total(self) -> Tally:
        return self._tally(self.rows)

    def by(self, key: str | None = None) -> dict[tuple[str, Any], Tally]:
        """Return a tally for each [[faults]] table, named like "#1 weight", and each value of the column `key`."""
        parts = defaultdict(list)
        for row in self.rows:
            if key is None or row[key] is not None:
                parts[f"#{row['group']} {row['kind']}", row[key] if key else None].append(row)
        return {name: self._tally(parts[name]) for name in (parts if key in (None, "layer") else sorted(parts))}

    def json_keys(self) -> dict[str, Any]:
        parts = {
            f"by_{key or 'group'}": [
                {"group": group, "value": value, **asdict(tally)} for (group, value), tally in self.by(key).items()
            ]
            for key in (None, *BREAKDOWNS)
        }
        return asdict(self.total) | self.named("planned", "samples", "accuracy", "chip", "folder", "notes") | parts

    def _tally(self, rows: list[dict[str, Any]]) -> Tally:
        correct = self.samples if self.accuracy is None else round(self.accuracy * self.samples)
        return Tally.of(rows, self.samples, correct if self.has_classes else 0, self.design)


def _notes(settings: Settings) -> list[str]:
    notes, tables = list(settings.notes), settings.config["faults"]
    if settings.sampling == "first" and settings.config.get("samples") == settings.samples:
        notes.append(
            f"This campaign uses the first {settings.samples:,} samples, as it did when it began."
            " Run it in a new folder to spread them over the data."
        )
    if (provider := settings.config.get("provider", "cpu")) != "cpu":
        notes.append(f"The model ran under the provider {provider}.")
    if settings.strata:
        notes.append(
            "Under a precision, harmful faults are drawn more often. The shares allow for that, and the counts do not."
        )
    if len(settings.strata) not in (0, len(tables)):
        notes.append(
            "Only some tables have a precision, so the total depends on how many faults they drew. Read each table's row."
        )
    return notes


@dataclass(frozen=True)
class Campaigns(Result):
    """Several campaigns, to report side by side."""

    campaigns: list[Campaign]

    def json_keys(self) -> dict[str, Any]:
        """A lone campaign's keys are at the top, too."""
        return (self.campaigns[0].json_keys() if len(self.campaigns) == 1 else {}) | self.named("campaigns")


def _input_names(config: dict[str, Any], folder: Path, *keys: str) -> str:
    """Return the paths under these keys as they are seen from here. A campaign records them as seen from its folder."""
    paths = [Path(os.path.normpath(folder.resolve() / config[key])) for key in keys if config.get(key)]
    here = Path.cwd()
    return " and ".join(str(path.relative_to(here) if path.is_relative_to(here) else path) for path in paths)
