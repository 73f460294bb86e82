from typing import Any

import click

import faqonnx

from . import options
from .output import call_and_present


@click.command()
@options.model
@options.data("Samples that set the activations' ranges, and that a chip's codes are fitted on")
@options.output("The quantized model.")
@click.option("--bits", type=click.Choice([8, 4, 2]), help="The weights' width.  [default: 8, or 4 with --block]")
@click.option(
    "--block", type=int, metavar="SIZE", help="Make MatMulNBits, with a scale for so many weights, such as 32."
)
@click.option("--per-channel/--per-tensor", default=True, help="One scale per filter (the default), or per layer.")
@click.option(
    "--activations",
    type=click.Choice(["all", "layer-inputs", "equalized", "none"]),
    help="Which activations are quantized.  [default: as many as the model survives]",
)
@options.faultmap(required=False)
@options.hardware(fallback="tpu")
@options.conversion
@options.as_json
def quantize(**settings: Any) -> None:
    """Quantize a float model, ready for convert. With --faultmap, quantize it for that chip."""
    call_and_present(faqonnx.quantize, **settings)
