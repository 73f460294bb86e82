from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import faqonnx
from faqonnx.errors import listing

from . import options
from .output import Row, likeness, outside_memory, progress_bar, summary

if TYPE_CHECKING:
    from faqonnx import Conversion


@click.command()
@options.model
@options.faultmap(required=True)
@options.output("The converted model.  [default: MODEL.CHIP.onnx, beside the model]", required=False)
@click.option(
    "--method",
    type=click.Choice(["nearest", "balanced", "calibrated"], case_sensitive=False),
    help="nearest is the paper's FAQ. balanced, the default without --data, makes each filter's errors cancel."
    " calibrated, the default with --data, also repairs each layer's output.",
)
@options.data("Unlabelled samples to calibrate on", required=False)
@options.keep
@options.hardware()
@options.reorder
@options.as_json
def convert(model: Path, faultmap: Path, output: Path | None, as_json: bool, **settings: Any) -> None:
    """Rewrite a quantized model for one faulty chip."""
    output = output or model.parent / f"{model.stem}.{faultmap.stem}.onnx"
    with progress_bar() as progress:
        result = faqonnx.convert(model, faultmap, output, progress=progress, **settings)
    if as_json:
        click.echo(result.to_json())
    else:
        summary(conversion_rows(result))


def conversion_rows(result: "Conversion") -> list[Row]:
    record, notes = result.provenance, defaultdict(list)
    for layer in result.layers:
        if layer.note:
            notes[f"{layer.method}, since {layer.note}"].append(layer.name)
    return [
        ("Chip", f"{record.chip}, mapping {record.mapping}"),
        (
            "Method",
            record.method + (f", {result.channels_moved:,} channels reordered" if result.channels_moved else ""),
        ),
        ("Layers", f"{len(result.layers):,}, with {result.weights:,} weights"),
        *outside_memory(record.protected, result.float_layers),
        *(("Note", f"{listing(names)}: {note}") for note, names in notes.items()),
        ("Met a fault", f"{result.faulty:,} weights ({result.faulty / result.weights:.1%})"),
        ("Changed", f"{result.changed:,} weights ({result.changed / result.weights:.1%})"),
        (
            "Weight error",
            f"{result.error_before:.1%} before, {result.error_after:.1%} after (RMS, as the chip reads them)",
        ),
        *held_back_rows(result),
        ("Written to", str(result.output)),
    ]


def held_back_rows(result: "Conversion") -> list[Row]:
    if result.held_back is None or result.data_free is None:
        return []
    rows = [("Data", f"{result.samples:,} samples, of which {result.held_back.samples:,} were held back")]
    rows += [("Held back", likeness(result.held_back)), ("Without data", likeness(result.data_free))]
    if result.provenance.method == "balanced":
        rows.append(("Note", "Calibration did worse on those samples, so this is the result without data."))
    return rows
