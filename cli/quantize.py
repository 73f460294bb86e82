from pathlib import Path
from typing import Any

import click

import faqonnx

from . import options
from .output import present, progress_bar


@click.command()
@options.model
@options.data("Samples that set the activations' ranges, and that a chip's codes are fitted on")
@options.output("The quantized model.")
@click.option("--bits", type=click.Choice([8, 4, 2]), help="The weights' width.  [default: 8, or 4 with --block]")
@click.option(
    "--block", type=int, metavar="SIZE", help="Make MatMulNBits, with a scale for so many weights, such as 32."
)
@click.option("--per-channel/--per-tensor", default=True, help="One scale per filter (the default), or per layer.")
@options.faultmap(required=False)
@options.hardware(fallback="tpu")
@options.conversion
@options.as_json
def quantize(model: Path, data: str, as_json: bool, **settings: Any) -> None:
    """Quantize a float model, ready for convert. With --faultmap, quantize it for that chip."""
    with progress_bar() as progress:
        result = faqonnx.quantize(model, data, progress=progress, **settings)
    present(result, as_json)
