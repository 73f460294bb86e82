"""A result in words and tables, before it takes the form of a terminal's text, Markdown or HTML."""

from collections.abc import Sequence
from dataclasses import dataclass, field

Fact = tuple[str, str]


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Sequence[str]]  # the heading first
    text_columns: int = 1  # the others hold figures
    brief: bool = True  # short enough for a terminal


@dataclass(frozen=True)
class Document:
    title: str
    verdict: str
    good: bool | None
    facts: list[Fact]  # those with nothing to say are left out
    tables: list[Table] = field(default_factory=list)


def outside_memory(protected: Sequence[str], float_layers: Sequence[str]) -> list[Fact]:
    return [
        ("Protected", f"{', '.join(protected)} (in fault-free memory)" if protected else ""),
        ("Float layers", f"{', '.join(float_layers)} (taken to be in fault-free memory)" if float_layers else ""),
    ]


def percent(share: float | None, interval: tuple[float, float] | None = None) -> str:
    if share is None:
        return ""
    return f"{share:.2%}" + (f" (95% interval {interval[0]:.2%} to {interval[1]:.2%})" if interval else "")
