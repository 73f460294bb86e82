from pathlib import Path
from typing import Any

import click

import faqonnx
from faqonnx.report.document import outside_memory, percent

from . import options
from .output import progress_bar, show


@click.command()
@options.model
@options.data("The samples to judge by")
@options.classes
@click.option(
    "--tail",
    type=options.FILE,
    metavar="MODEL",
    help="The tail, if MODEL is a head. A split model's folder needs none.",
)
@options.faultmap(required=False)
@options.hardware(fallback="as the model records, or tpu")
@click.option(
    "--feature-faults",
    metavar="KEY=VALUE,...",
    help="One fault, such as kind=tile,layers=first:5,bits=30,ber=0.2,ner=0.02",
)
@click.option("--seed", default=0, show_default=True, help="Picks the positions of the feature faults.")
@click.option("--reference", type=options.FILE, metavar="MODEL", help="A model to compare with, run without faults.")
@click.option("--provider", default="cpu", show_default=True, help="The onnxruntime execution provider.")
@click.option("--batch-size", type=int, help="Samples per run, if the model leaves that open.")
@options.as_json
def evaluate(model: Path, data: str, as_json: bool, **settings: Any) -> None:
    """Measure a model's accuracy, with or without a chip's faults."""
    with progress_bar() as progress:
        result = faqonnx.evaluate(model, data, progress=progress, **settings)
    show(
        result,
        [
            ("Chip", f"{result.chip}, mapping {result.mapping}" if result.chip else "none, so no stuck bits"),
            *outside_memory(result.protected, result.float_layers),
            *(("Note", note) for note in result.notes),
            ("Samples", f"{result.samples:,}"),
            ("Top-1", percent(result.accuracy, result.accuracy_interval)),
            ("Top-5", percent(result.top5, result.top5_interval)),
            ("Reference top-1", percent(result.reference_accuracy)),
            ("Agreement", percent(result.agreement)),
            ("Cosine", "" if result.cosine is None else f"{result.cosine:.5f}"),
            ("SQNR", "" if result.sqnr_db is None else f"{result.sqnr_db:.1f} dB"),
            ("NaN or infinite", f"in the outputs of {result.nan_samples:,} samples" if result.nan_samples else ""),
        ],
        as_json,
    )
