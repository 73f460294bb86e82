from typing import Any

import click

import faqonnx

from . import options
from .output import call_and_present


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
    help="The FAQ paper's baseline: train on the raw faults.",
)
@click.option(
    "--start",
    type=click.Choice(["calibrated", "original"]),
    help="[default: calibrated, or original with --without-faq]",
)
@options.conversion
@options.as_json
def retrain(**settings: Any) -> None:
    """Fine-tune a quantized model for a badly damaged chip."""
    call_and_present(faqonnx.retrain, **settings)
