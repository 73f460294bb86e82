from pathlib import Path
from typing import Any

import click

import faqonnx

from . import options
from .output import EXIT_CODES, call_and_present


@click.command()
@options.model
@click.argument("chips", nargs=-1, required=True, type=options.FILE)
@options.judging(required=False)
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
def fleet(chips: tuple[Path, ...], output: Path, **settings: Any) -> int:
    """Convert for many chips, and gate each result."""
    if click.get_current_context().get_parameter_source("timeout") is click.core.ParameterSource.DEFAULT:
        del settings["timeout"]
    return EXIT_CODES[call_and_present(faqonnx.fleet, faultmaps=chips, folder=output, **settings).status]
