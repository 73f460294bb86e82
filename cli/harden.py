from typing import Any

import click

import faqonnx

from . import options
from .output import call_and_present


@click.command()
@options.model
@options.data("Samples that set the ranges")
@options.test_data
@options.classes
@options.output("The hardened model; for a split model, a folder.")
@click.option("--layers", multiple=True, metavar="first:N,last:N,GLOB", help="The layers to guard.  [default: all]")
@options.as_json
def harden(layers: tuple[str, ...], **settings: Any) -> None:
    """Add range guards against faults in the arithmetic."""
    call_and_present(faqonnx.harden, layers=",".join(layers), **settings)
