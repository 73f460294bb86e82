"""What a campaign records about itself when it begins: the rows of its table `settings`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from faqonnx.base.records import RecordFormat
from faqonnx.evaluation.options import TaskName

Sampling = Literal["spread", "first"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The size of a campaign, its fault-free figures, and what is needed to resume it on the same inputs."""

    faults: int
    samples: int
    shard: int  # the number of batches in each
    accuracy: float | None = None
    has_classes: bool
    chip: str | None = None
    config: dict[str, Any]
    sampling: Sampling
    digests: dict[str, str]
    digest_version: int = 1
    task: TaskName = "classify"  # which says what a critical outcome is
    notes: list[str] = field(default_factory=list)
    strata: dict[str, list[int]] = field(default_factory=dict)  # their sizes, by the number of their table
    judged: int = 0  # the faults of the rounds that are over; the others do not count for such a table yet

    @property
    def may_grow(self) -> bool:
        """Whether another round of faults may be needed after those that are planned."""
        return bool(self.strata) and self.judged < self.faults


def _from_version_1(keys: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always took the first samples of the data."""
    return {"sampling": "first"} | keys


SETTINGS = RecordFormat(
    Settings, remedy="Run the campaign again in a new folder.", version=3, migrations={1: _from_version_1, 2: dict}
)
