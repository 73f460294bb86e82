from typing import Any

import click

import faqonnx

from . import options
from .output import call_and_present


@click.command()
@options.model
@click.option("--at", required=True, metavar="TENSOR", help="The tensor that the decoder learns to give.")
@options.data("Samples to train on, with or without labels")
@options.test_data
@options.classes
@options.output("The folder for head.onnx and tail.onnx.")
@click.option(
    "--kind", type=click.Choice(["crbq", "vae"], case_sensitive=False), help="[default: vae with --beta, else crbq]"
)
@click.option("--channels", type=int, help="Of the link.  [default: 12 for crbq, 24 for vae]")
@click.option("--beta", type=float, help="The weight of the bytes in a vae's loss.  [default: 0.08]")
@click.option(
    "--stride",
    type=int,
    help="How many times smaller the link's side is than the picture's.  [default: as the cut, at least 2]",
)
@options.training(epochs=10, batch_size=32)
@options.as_json
def bottleneck(**settings: Any) -> None:
    """Split a model, and train a codec to shrink the link."""
    call_and_present(faqonnx.bottleneck, **settings)
