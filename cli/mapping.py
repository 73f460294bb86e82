from typing import Any

import click

import faqonnx

from . import options
from .output import call_and_present


def address(text: str) -> int:
    return int(text, 0)


@click.group()
def mapping() -> None:
    """Find out where a compiler puts the weights."""


@mapping.command()
@options.model
@options.compiler(
    "The compiler, which reads the ONNX file {model} and writes {image}. No shell runs it.", required=True
)
@options.output("The mapping file. Any tables of addresses go beside it.")
@click.option("--weights-only", is_flag=True, help="The loader puts only the image's weights into the faulty memory.")
@click.option(
    "--base", type=address, default="0", metavar="ADDRESS", help="The byte of the fault map at which the image starts."
)
@click.option(
    "--bits", type=int, help="The width that the compiler packs weights to, if it is less than their tensors'."
)
@options.as_json
def learn(**settings: Any) -> None:
    """Learn a mapping by compiling copies of a model with other weights."""
    call_and_present(faqonnx.learn_mapping, **settings)
