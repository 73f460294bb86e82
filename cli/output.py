"""What the commands print."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

import faqonnx
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.base.text import printable
from faqonnx.report.document import Document, Table
from faqonnx.report.summaries import describe

EXIT_CODES = {"passed": 0, "failed": 1, "undecided": 2}
AnyResult = TypeVar("AnyResult", bound=Result)


def say(text: str = "", *, error: bool = False) -> None:
    click.echo(printable(text), err=error)


def call_and_present(
    function: Callable[..., AnyResult], /, *, as_json: bool, reports: Sequence[Path] = (), **settings: Any
) -> AnyResult:
    """Call a public function under a progress bar, with a command's options as its keywords, and present its result."""
    with progress_bar() as progress:
        result = function(progress=progress, **settings)
    present(result, as_json, reports)
    return result


def present(
    result: Result, as_json: bool, reports: Sequence[Path] = (), *, written: Sequence[Path | None] = ()
) -> None:
    """Write the result's reports, and print it. `written` names any files that the result itself does not know of."""
    for path in reports:
        faqonnx.write_report(result, path)
    if as_json:
        click.echo(result.to_json())
    else:
        print_document(describe(result), written)


def print_document(document: Document, written: Sequence[Path | None] = ()) -> None:
    """Print the parts of a document, with an empty line between them."""
    given = [*document.facts, ("Written to", ", ".join(str(path) for path in written if path))]
    width = max((len(name) for name, value in given if value), default=0)
    facts = [f"{name:<{width}}  {value}" for name, value in given if value]
    tables = [_table(table) for table in document.tables if table.brief]
    parts = [*tables, facts] if document.tables_first else [facts, *tables]
    for place, lines in enumerate(filter(any, [*parts, [document.verdict], document.afterword])):
        for line in ["", *lines] if place else lines:
            say(line)


def _table(table: Table) -> Sequence[str]:
    rows, more = table.rows[: table.rows_in_sight], len(table.rows) - table.rows_in_sight
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{'<' if table.is_text(place) else '>'}{width}" for place, width in enumerate(widths)]
    lines = ["  ".join(map(format, row, forms)).rstrip() for row in rows]
    return [*lines, f"and {more:,} more; --report and --json have all"] if more else lines


@contextmanager
def progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield silent
        return
    from rich.console import Console
    from rich.progress import Progress as Bar

    with Bar(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting", total=None)

        def report(stage: str, done: int, total: int | None) -> None:
            if stage != bar.tasks[0].description:
                bar.reset(task, completed=done)
            bar.update(task, description=stage, completed=done, total=total)

        yield report
