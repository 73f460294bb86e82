from pathlib import Path
from typing import Any

import click

import faqonnx

from . import options
from .output import present, progress_bar


@click.command()
@options.model
@options.faultmap(required=False)
@options.hardware(fallback="as the model records, or tpu")
@options.buffer(default=256)
@click.option("--layers", default="", metavar="first:N,last:N,GLOB", help="List, export and compare only these layers.")
@click.option(
    "--export", type=options.FILE, metavar="FOLDER", help="Write each layer's addresses, and its bytes or levels."
)
@click.option("--dump", type=options.FILE, help="Compare with the buffer's raw bytes. Exit code 1 if they differ.")
@click.option(
    "--fill", default=0, show_default=True, help="The fill that the dump starts at, if the weights take several."
)
@click.option("--harm/--no-harm", default=True, help="With --faultmap, rank the layers by their harm at the outputs.")
@options.force
@options.as_json
def inspect(model: Path, as_json: bool, **settings: Any) -> int:
    """List a model's weights and what a chip does to them."""
    with progress_bar() as progress:
        result = faqonnx.inspect(model, progress=progress, **settings)
    present(result, as_json, written=[settings["export"]])
    return int(not result.matches)
