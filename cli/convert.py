from pathlib import Path
from typing import Any

import click

import faqonnx

from . import options
from .output import call_and_present


@click.command()
@options.model
@options.faultmap(required=True)
@options.output("The converted model.  [default: MODEL.CHIP.onnx, beside the model]", required=False)
@options.method("--data")
@options.data("Unlabelled samples to calibrate on", required=False)
@options.task
@options.hardware(fallback="tpu")
@options.protect_budget
@click.option("--unknown-rate", type=float, help="Allow for this share of further stuck bits that the fault map lacks.")
@options.conversion
@click.option(
    "--fidelity/--no-fidelity", default=True, help="Compare the outputs with the original's, before and after."
)
@options.reports
@options.as_json
def convert(model: Path, faultmap: Path, output: Path | None, **settings: Any) -> None:
    """Rewrite a quantized model for one faulty chip."""
    output = output or model.parent / f"{model.stem}.{faultmap.stem}.onnx"
    call_and_present(faqonnx.convert, model=model, faultmap=faultmap, output=output, **settings)
