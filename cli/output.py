"""What the commands print."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from faqonnx.progress import Progress, silent
from faqonnx.text import printable

if TYPE_CHECKING:
    from faqonnx.conversion.result import Likeness

Row = tuple[str, str]


def say(text: str = "", *, error: bool = False) -> None:
    click.echo(printable(text), err=error)


def summary(rows: Iterable[Row]) -> None:
    """Rows with nothing to say are left out."""
    shown = [(name, value) for name, value in rows if value]
    width = max(len(name) for name, _ in shown)
    for name, value in shown:
        say(f"{name:<{width}}  {value}")


def table(rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns are text, and the rest figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(f"{cell:{'<' if at < left else '>'}{widths[at]}}" for at, cell in enumerate(row)).rstrip())


def outside_memory(protected: Sequence[str], float_layers: Sequence[str]) -> list[Row]:
    return [
        ("Protected", f"{', '.join(protected)} (in fault-free memory)" if protected else ""),
        ("Float layers", f"{', '.join(float_layers)} (taken to be in fault-free memory)" if float_layers else ""),
    ]


def percent(share: float | None, interval: tuple[float, float] | None = None) -> str:
    if share is None:
        return ""
    return f"{share:.2%}" + (f"  (95% interval {interval[0]:.2%} to {interval[1]:.2%})" if interval else "")


def likeness(figures: "Likeness") -> str:
    agreement = "" if figures.agreement is None else f"agreement {figures.agreement:.1%}, "
    return f"{agreement}cosine {figures.cosine:.4f}, SQNR {figures.sqnr_db:.1f} dB against the original"


@contextmanager
def progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield silent
        return
    from rich.console import Console
    from rich.progress import Progress as Bar

    with Bar(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting", total=None)
        stages = [""]

        def report(stage: str, done: int, total: int | None) -> None:
            if stage != stages[-1]:
                stages.append(stage)
                bar.reset(task, completed=done)
            bar.update(task, description=stage, completed=done, total=total)

        yield report
