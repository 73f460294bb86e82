from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import faqonnx
from faqonnx.report.document import outside_memory

from . import options
from .output import say, summary, table

if TYPE_CHECKING:
    from faqonnx import Inspection


@click.command()
@options.model
@options.faultmap(required=False)
@options.hardware(fallback="as the model records, or tpu")
@options.buffer(default=256)
@click.option("--layers", default="", metavar="first,last,GLOB", help="List, export and compare only these layers.")
@click.option("--export", type=options.FILE, metavar="FOLDER", help="Write each layer's addresses and buffer bytes.")
@click.option("--dump", type=options.FILE, help="Compare with the buffer's raw bytes. Exit code 1 if they differ.")
@click.option(
    "--fill", default=0, show_default=True, help="The fill that the dump starts at, if the weights take several."
)
@options.force
@options.as_json
def inspect(model: Path, as_json: bool, **settings: Any) -> int:
    """List a model's weights, their place on a chip, and the damage there."""
    result = faqonnx.inspect(model, **settings)
    if as_json:
        click.echo(result.to_json())
    else:
        _print(result, settings["faultmap"] is not None, settings["export"])
    return int(not result.matches)


def _print(result: "Inspection", on_chip: bool, export: Path | None) -> None:
    rows = [
        [
            "Layer",
            "Storage",
            "Format",
            "Filters x inputs",
            "Start",
            "Bytes",
            *(["Faulty", "Error", "With nearest"] * on_chip),
        ]
    ]
    for layer in result.layers:
        place = ["protected", ""] if layer.start is None else [f"{layer.start:,}", f"{layer.bytes:,}"]
        damage = (
            [""] * 3
            if layer.faulty is None
            else [f"{layer.faulty:,}", f"{layer.error:.1%}", f"{layer.error_nearest:.1%}"]
        )
        rows.append(
            [layer.name, layer.storage, layer.format, f"{layer.filters} x {layer.inputs}", *place, *(damage * on_chip)]
        )
    if result.layers:
        table(rows, left=3)
        say()
    summary(
        [
            ("Weights", f"{result.weights:,}"),
            ("Buffer", "{} x {} bytes, mapping {}".format(*result.buffer, result.mapping)),
            ("Converted for", result.converted_for or ""),
            *outside_memory([], result.float_layers),
            *(("Note", note) for note in result.notes),
            ("Not weights", ", ".join(result.other_integers)),
            *(("Unsupported", refusal) for refusal in result.unsupported),
            ("Written to", str(export or "")),
            *(
                (
                    "DIFFERS" if each.different else "Matches" if each.compared else "Not in dump",
                    f"{each.layer}: {each.different:,} differ of {each.compared:,} weights compared, out of {each.weights:,}"
                    + (f"; {each.first_difference}" if each.different else ""),
                )
                for each in result.comparisons
            ),
        ]
    )
