"""How close a model's outputs are to the original's, in short."""

from dataclasses import dataclass, field
from typing import Any

from faqonnx.base.results import Result


@dataclass(frozen=True)
class Comparison(Result):
    """A command that rewrites a model reports this, and chooses between its results by it.

    The task gives the first three fields, and `ReferenceOutputs.compare` adds the task's figures.
    """

    score: float  # the higher the closer; only scores on the same samples can be compared
    is_far: bool  # so far that the model is probably of no use
    is_conclusive: bool  # whether these samples could show a loss at all
    samples: int = 0
    task: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    in_words: str = ""
    meanings: dict[str, str] = field(default_factory=dict, repr=False)  # of the figures in `in_words`

    @property
    def agreement(self) -> float | None:
        return self.figures.get("agreement")

    @property
    def cosine(self) -> float | None:
        return self.figures.get("cosine")

    @property
    def sqnr_db(self) -> float | None:
        return self.figures.get("sqnr_db")

    def json_keys(self) -> dict[str, Any]:
        keys = self.named("samples", "task", "figures", "agreement", "cosine", "sqnr_db", "is_far")
        return keys | {"telling": self.is_conclusive}
