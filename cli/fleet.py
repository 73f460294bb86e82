from pathlib import Path
from typing import Any

import click

import faqonnx

from . import options
from .output import EXIT_CODES, present, progress_bar


@click.command()
@options.model
@click.argument("chips", nargs=-1, required=True, type=options.FILE)
@options.data("Samples to judge by", required=False)
@options.classes
@options.labels
@options.task
@options.metric
@options.method("--calibration-data")
@options.calibration_data
@options.limits
@click.option("--min-yield", type=float, help="Exit code 1 if a smaller share of the chips passes: 0.9 is 90%.")
@options.output("The folder for the artifacts and manifests. A rerun carries on in it.")
@options.hardware(fallback="as the config says, or tpu")
@options.protect_budget
@options.unknown_faults
@options.compiler("Compile each artifact, and check and keep its image.", required=False)
@options.conversion
@options.workers
@options.reports
@options.as_json
def fleet(
    model: Path,
    chips: tuple[Path, ...],
    data: str | None,
    output: Path,
    reports: list[Path],
    as_json: bool,
    **settings: Any,
) -> int:
    """Convert for many chips, and gate each result."""
    if click.get_current_context().get_parameter_source("timeout") is click.core.ParameterSource.DEFAULT:
        del settings["timeout"]
    with progress_bar() as progress:
        result = faqonnx.fleet(model, chips, data, output, progress=progress, **settings)
    present(result, as_json, reports)
    return EXIT_CODES[result.status]
