from pathlib import Path
from typing import Any

import click

import faqonnx
from faqonnx.report.describe import judged_on, training_facts
from faqonnx.report.document import percent

from . import options
from .output import progress_bar, show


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
def bottleneck(model: Path, at: str, data: str, as_json: bool, **settings: Any) -> None:
    """Split a model, and train an encoder and a decoder to shrink the link."""
    with progress_bar() as progress:
        result = faqonnx.bottleneck(model, at, data, progress=progress, **settings)
    accuracies = f"{percent(result.accuracy)}; the original has {percent(result.original_accuracy)}"
    is_poor = result.agreement is not None and result.agreement < 0.9
    show(
        result,
        [
            (
                "Link",
                f"{result.kind}, {result.link_shape}" + ("" if result.beta is None else f", beta {result.beta:g}"),
            ),
            ("Trained on", f"{result.samples:,} samples"),
            *training_facts(result.losses, result.best_epoch, result.device),
            judged_on(result.test_samples),
            ("Top-1", "" if result.accuracy is None else accuracies),
            ("Agreement", percent(result.agreement)),
            (
                "Sent",
                f"{result.bytes_per_sample:,.0f} bytes a sample; input {result.input_bytes:,}, plain cut {result.cut_bytes:,}",
            ),
            (
                "Note",
                "It is far from the original. Try more data, epochs or channels, or an earlier cut." if is_poor else "",
            ),
            ("Written to", str(result.output)),
        ],
        as_json,
    )
