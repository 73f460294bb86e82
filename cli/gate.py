import os
from pathlib import Path
from typing import Any

import click

import faqonnx
from faqonnx.errors import InputError
from faqonnx.files import check_output, written_whole
from faqonnx.report import ci
from faqonnx.report.describe import describe_verdict
from faqonnx.report.document import Document

from . import options
from .output import present, progress_bar


@click.command()
@options.model
@options.faultmap(required=True)
@options.hardware(fallback="as the config says, or tpu")
@click.option("--reference", type=options.FILE, metavar="ORIGINAL", help="The model before conversion.")
@options.data("Samples to judge by", required=False)
@options.classes
@options.limits
@click.option("--junit", type=options.FILE, metavar="FILE.xml", help="Write the checks as JUnit test cases.")
@click.option(
    "--markdown", type=options.FILE, metavar="FILE.md", help="Write a summary. It also goes to $GITHUB_STEP_SUMMARY."
)
@options.reports
@options.as_json
def gate(
    model: Path, junit: Path | None, markdown: Path | None, reports: list[Path], as_json: bool, **settings: Any
) -> int:
    """Check an artifact for a chip. Exit code 0: passed, 1: failed, 2: could not judge."""
    inputs = [model, *(Path(value) for value in settings.values() if isinstance(value, str | Path))]
    for path in filter(None, (junit, markdown)):
        if path.suffix.lower() in (".onnx", ".npz", ".data"):
            raise InputError(f"{path} is named like a model or a fault map, and is not overwritten. Use .xml or .md.")
        check_output(path, force=True, inputs=inputs)
    try:
        with progress_bar() as progress:
            result = faqonnx.gate(model, progress=progress, **settings)
    except InputError as error:  # the files of an earlier pass must not stand
        _publish(
            junit,
            ci.junit([], str(model), str(error)),
            markdown,
            Document("Gate", f"Could not judge: {error}", False, []),
        )
        raise
    _publish(junit, ci.junit(result.checks, str(model)), markdown, describe_verdict(result))
    present(result, describe_verdict, as_json, reports)
    return int(not result.passed)


def _publish(junit: Path | None, cases: bytes, markdown: Path | None, document: Document) -> None:
    text = ci.markdown(document).encode()
    for path, content in ((junit, cases), (markdown, text)):
        if path:
            with written_whole(path) as file:
                file.write(content)
    if step_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(step_summary).open("ab") as appended:
            appended.write(text)
