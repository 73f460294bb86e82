"""Options that several commands share."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]
FILE = click.Path(path_type=Path)  # the library checks paths, and its messages name the remedy


def together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def faultmap(required: bool) -> Decorator:
    return click.option("--faultmap", type=FILE, required=required, metavar="CHIP.npz", help="The chip's stuck bits.")


def hardware(default: str | None = "tpu") -> Decorator:
    return together(
        click.option(
            "--mapping",
            default=default,
            metavar="PRESET|FILE",
            help="Where weights lie in the buffer: tpu, linear, nvdla, gemmini or a TOML file."
            f"  [default: {default or 'as the model records, or tpu'}]",
        ),
        click.option(
            "--protect",
            multiple=True,
            callback=lambda _context, _option, values: ",".join(values) if values or default else None,
            metavar="first,last,GLOB",
            help="Layers that live in fault-free memory.",
        ),
    )


def data(purpose: str, required: bool = True) -> Decorator:
    return together(
        click.option(
            "--data",
            required=required,
            metavar="DATA",
            help=f"{purpose}: an .npz or .npy, a folder, or script.py:function.",
        ),
        click.option(
            "--preprocess",
            metavar="NAME|CONFIG",
            help="For pictures: imagenet, unit, raw, or a timm or Hugging Face config.",
        ),
    )


def output(help: str, required: bool = True) -> Decorator:
    return together(
        click.option("-o", "--output", type=FILE, required=required, help=help),
        force,
    )


def buffer(default: int | None) -> Decorator:
    settings: dict[str, Any] = {"required": True} if default is None else {"default": default, "show_default": True}
    return together(
        click.option("--rows", type=int, help="Rows of the weight buffer.", **settings),
        click.option("--columns", type=int, help="Bytes in a row.", **settings),
    )


def training(epochs: int) -> Decorator:
    return together(
        click.option("--epochs", default=epochs, show_default=True, help="Passes over the data."),
        click.option(
            "--batch-size", default=64, show_default=True, help="Samples per step, if the model leaves that open."
        ),
        click.option("--speed", default=1.0, show_default=True, help="A factor on the learning rates."),
        click.option("--seed", default=0, show_default=True, help="The same seed gives the same model."),
        click.option("--device", help="cpu or cuda.  [default: cuda if there is one]"),
    )


reorder = click.option(
    "--reorder/--no-reorder", default=True, help="Renumber channels so that they meet the cells that suit them."
)
model = click.argument("model", type=FILE)
classes = click.option("--classes", type=FILE, help="The class names in the model's order, one a line.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
keep = click.option("--keep", default="", metavar="bias,scales", help="Do not refit these.")
force = click.option("--force", is_flag=True, help="Replace the output if it exists.")
