from pathlib import Path
from typing import Any

import click

import faqonnx
from faqonnx.report.describe import likeness, training_facts
from faqonnx.report.document import outside_memory

from . import options
from .output import progress_bar, show


@click.command()
@options.model
@options.faultmap(required=True)
@options.data("Samples to train on, with or without labels")
@options.classes
@options.output("The retrained model.")
@options.hardware()
@options.training(epochs=5, batch_size=64)
@click.option(
    "--without-faq",
    "faq",
    is_flag=True,
    flag_value=False,
    default=True,
    help="The paper's baseline: train on the raw faults.",
)
@click.option(
    "--start",
    type=click.Choice(["calibrated", "original"]),
    help="[default: calibrated, or original with --without-faq]",
)
@options.reorder
@options.keep
@options.as_json
def retrain(model: Path, faultmap: Path, data: str, as_json: bool, **settings: Any) -> None:
    """Fine-tune a quantized model for a badly damaged chip."""
    with progress_bar() as progress:
        result = faqonnx.retrain(model, faultmap, data, progress=progress, **settings)
    show(
        result,
        [
            ("Chip", f"{result.provenance.chip}, mapping {result.provenance.mapping}"),
            *outside_memory(result.provenance.protected, result.float_layers),
            ("Data", f"{result.samples:,} samples, of which {result.after.samples:,} were held back"),
            *training_facts(result.losses, result.best_epoch, result.device),
            ("Before", likeness(result.before)),
            ("After", likeness(result.after)),
            ("Written to", str(result.output)),
        ],
        as_json,
    )
