from typing import Any

import click

import faqonnx

from . import options
from .output import call_and_present


@click.command()
@options.model
@options.judging("The samples to judge by")
@click.option(
    "--tail",
    type=options.FILE,
    metavar="MODEL",
    help="The tail, if MODEL is a head. A split model's folder needs none.",
)
@options.faultmap(required=False)
@options.hardware(fallback="as the model records, or tpu")
@options.unknown_faults
@click.option(
    "--feature-faults",
    metavar="KEY=VALUE,...",
    help="One fault, such as kind=tile,layers=first:5,bits=30,ber=0.2,ner=0.02",
)
@click.option("--seed", default=0, show_default=True, help="Picks the positions of the feature faults.")
@click.option("--reference", type=options.FILE, metavar="MODEL", help="A model to compare with, run without faults.")
@click.option("--provider", default="cpu", show_default=True, help="The onnxruntime execution provider.")
@click.option("--batch-size", type=int, help="Samples per run, if the model leaves that open.")
@options.reports
@options.as_json
def evaluate(**settings: Any) -> None:
    """Measure a model's accuracy, with or without a chip's faults."""
    call_and_present(faqonnx.evaluate, **settings)
