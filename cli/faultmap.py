from pathlib import Path
from typing import Any

import click

import faqonnx

from . import options
from .output import summary


@click.group()
def faultmap() -> None:
    """Make and examine fault maps."""


@faultmap.command()
@click.option("--rate", type=float, required=True, help="The share of bits that are stuck: 0.04 is 4%.")
@click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same chip.")
@click.option("--rows", default=256, show_default=True, help="Rows of the buffer.")
@click.option("--columns", default=256, show_default=True, help="Bytes in a row.")
@click.option("--chip-id", help="The chip's name.  [default: the file's name]")
@options.output("The fault map.")
@options.as_json
def generate(output: Path, force: bool, as_json: bool, **settings: Any) -> None:
    """Make a random chip."""
    chip = faqonnx.generate_faultmap(**settings)
    chip.save(output, force=force)
    if as_json:
        click.echo(chip.to_json())
        return
    summary(
        [
            ("Buffer", "{} x {} bytes".format(*chip.shape)),
            ("Stuck bits", f"{chip.stuck_bits:,} ({chip.rate:.3%})"),
            ("Written to", str(output)),
        ]
    )
