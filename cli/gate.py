from pathlib import Path
from typing import Any

import click

import faqonnx
from faqonnx.report import ci
from faqonnx.report.summaries import describe

from . import options
from .gate_files import add_to_step_summary, write
from .output import EXIT_CODES, call_and_present, say


@click.command()
@options.model
@options.faultmap(required=True)
@options.hardware(fallback="as the config says, or tpu")
@options.protect_budget
@options.unknown_faults
@click.option("--image", type=options.FILE, help="The compiled file that ships: raw, Intel HEX, S-records or ELF.")
@options.compiler("Compile the model again, and compare the image with that. No shell runs it.", required=False)
@click.option("--reference", type=options.FILE, metavar="ORIGINAL", help="The model before conversion.")
@options.judging(required=False)
@options.limits
@click.option("--junit", type=options.FILE, metavar="FILE.xml", help="Write the checks as JUnit test cases.")
@click.option(
    "--markdown", type=options.FILE, metavar="FILE.md", help="Write a summary. It also goes to $GITHUB_STEP_SUMMARY."
)
@options.reports
@options.as_json
def gate(junit: Path | None, markdown: Path | None, **settings: Any) -> int:
    """Check that an artifact may ship on one chip.

    Exit code 0 means passed, 1 failed, and 2 that the gate could not judge.
    """
    click.get_current_context().obj.require_writable()
    result = call_and_present(faqonnx.gate, **settings)
    summary = ci.markdown(describe(result))
    write(junit, ci.junit(result.checks, str(settings["model"])))
    write(markdown, summary.encode())
    add_to_step_summary(summary)
    if result.status == "undecided" and settings["as_json"]:
        say(f"Could not judge: {result.problems}.", error=True)
    return EXIT_CODES[result.status]
