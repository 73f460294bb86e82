import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import faqonnx
from faqonnx.base.files import check_output
from faqonnx.report.summaries import describe

from . import options
from .output import present, print_document

saving = options.together(
    click.option("--chip-id", help="The chip's name.  [default: the file's name]"),
    options.output("The fault map."),
    options.as_json,
)


cell_bits = click.option(
    "--cell-bits", type=int, help="For a crossbar: each byte is one cell of so many bits, stuck at a level."
)


tested = click.option(
    "--tested",
    type=click.Choice(["zeros", "ones", "both"]),
    help="State that these values were written to every bit, or cannot fail, where no log shows it.",
)


def word(text: str) -> int:
    if not re.fullmatch(r"\d|0x[\da-f]+|0b[01]+", text, re.IGNORECASE):
        raise click.BadParameter(f"{text} does not name its radix. Write it as 0x55 or 0b01010101.")
    return int(text, 0)


@click.group()
def faultmap() -> None:
    """Make and examine fault maps."""


@faultmap.command()
@click.option("--rate", type=float, required=True, help="The share of bits that are stuck: 0.04 is 4%.")
@click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same chip.")
@options.buffer(default=256)
@click.option(
    "--cluster", type=click.Choice(["row", "column", "bitline"]), help="Put all faults into a few such lines."
)
@click.option("--density", type=float, help="The share of a faulty line's bits that are stuck.  [default: 0.5]")
@click.option("--polarity", type=click.Choice([0, 1]), help="Stick every bit at this value, as undervolting does.")
@cell_bits
@click.option(
    "--high-share", type=float, help="The share of the faults that are high.  [default: 0.5, or 0.162 for cells]"
)
@click.option("--voltage", type=float, help="Mark the map as tested at so many volts.")
@saving
def generate(output: Path, force: bool, as_json: bool, **settings: Any) -> None:
    """Make a random chip."""
    _save(faqonnx.generate_faultmap(**settings), output, force, as_json)


@faultmap.command("import")
@click.argument("log", type=options.FILE)
@options.buffer(default=None)
@click.option(
    "--fields", default="", metavar="NAMES", help="The log's columns in order, such as address,read,expected,-"
)
@click.option(
    "--word-bits", type=int, help="The width of a word.  [default: 8, or as the digits of a console log or dump show]"
)
@click.option("--byte-order", type=click.Choice(["little", "big"]), help="Of a word's bytes.  [default: little]")
@click.option("--pattern", type=word, metavar="WORD", help="What was written everywhere, such as 0x55.")
@click.option("--dump", is_flag=True, help="The file is the whole buffer, raw or as hex text, as is any .bin.")
@click.option("--base", type=word, default="0", metavar="ADDRESS", help="The address that is byte 0 of the buffer.")
@click.option(
    "--address-unit",
    type=click.Choice(["byte", "word"]),
    help="What addresses count.  [default: words in a table, bytes in a console log]",
)
@click.option("--address-radix", type=click.Choice([2, 10, 16]), help="Of addresses that have no prefix.")
@click.option("--data-radix", type=click.Choice([2, 10, 16]), help="Of data that has no prefix.")
@click.option(
    "--voltage",
    metavar="VALUE",
    help="Of a log with several voltages, take this one, `all`, or `each` into a map of its own.",
)
@click.option(
    "--read-word",
    type=click.Choice(["first", "second"]),
    help="Which was read, where a line says only A vs B or A != B.",
)
@click.option(
    "--skip", multiple=True, metavar="REGEX", help="Lines that match say nothing about the buffer. Repeatable."
)
@cell_bits
@tested
@saving
def import_log(log: Path, output: Path, force: bool, as_json: bool, **settings: Any) -> None:
    """Read a memory tester's log or dump."""
    if (settings["voltage"] or "").lower() == "each":
        settings["chip_id"] = settings["chip_id"] or output.name.removesuffix(".npz")
        _save_each(faqonnx.import_faultmaps(log, **settings), output, force, as_json)
        return
    check_output(output, force=force, inputs=[log])
    chip = faqonnx.import_faultmap(log, **settings)
    _save(chip, output, force, as_json)


@faultmap.command()
@click.argument("chips", nargs=-1, required=True, type=options.FILE)
@tested
@saving
def merge(chips: tuple[Path, ...], output: Path, force: bool, as_json: bool, **settings: Any) -> None:
    """Join several tests of one chip."""
    check_output(output, force=force, inputs=chips)
    _save(faqonnx.merge_faultmaps(chips, **settings), output, force, as_json)


@faultmap.command()
@click.argument("chip", type=options.FILE)
@click.option("-o", "--output", "--plot", type=options.FILE, help="Draw the map to a .png or .svg file.")
@options.force
@options.as_json
def show(chip: Path, output: Path | None, force: bool, as_json: bool) -> None:
    """Print the fault rates by bit and polarity."""
    if force and not output:
        raise click.UsageError("--force has no effect, since nothing is written. Add -o, or leave it out.")
    loaded = faqonnx.FaultMap.load(chip)
    if output:
        check_output(output, force=force, inputs=[chip])
        faqonnx.plot_faultmap(loaded, output, force=force)
    if as_json:
        present(loaded, as_json)
    else:
        document = describe(loaded)
        print_document(replace(document, tables=[replace(table, brief=True) for table in document.tables]), [output])


def _save(chip: "faqonnx.FaultMap", output: Path, force: bool, as_json: bool) -> None:
    chip.save(output, force=force)
    present(replace(chip, path=output), as_json, written=[output])


def _save_each(chips: Sequence["faqonnx.FaultMap"], output: Path, force: bool, as_json: bool) -> None:
    """Each map's file is named after `output` and its voltage."""
    paths = [output.with_name(f"{output.name.removesuffix('.npz')}.{chip.voltage:g}V.npz") for chip in chips]
    for path in paths:
        check_output(path, force=force)
    for chip, path in zip(chips, paths, strict=True):
        chip.save(path, force=force)
        if not as_json:
            present(replace(chip, path=path), as_json, written=[path])
    if as_json:
        maps = [json.loads(chip.to_json()) | {"output": str(path)} for chip, path in zip(chips, paths, strict=True)]
        click.echo(json.dumps({"schema": 1, "maps": maps}, indent=2))
