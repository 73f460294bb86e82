"""Options that several commands share."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, get_args

import click

from faqonnx.base.files import make_folder
from faqonnx.conversion.options import Method
from faqonnx.evaluation.options import Channels, LabelNumbering, Mask255, TaskName

Decorator = Callable[[Any], Any]
FILE = click.Path(path_type=Path)  # the library checks paths, and its messages name the remedy


def together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def faultmap(required: bool) -> Decorator:
    return click.option("--faultmap", type=FILE, required=required, metavar="CHIP.npz", help="The chip's stuck bits.")


def hardware(fallback: str | None = None, protect: str = "") -> Decorator:
    """With a `fallback`, which says where they come from, the options are None unless given."""
    return together(
        click.option(
            "--mapping",
            default=None if fallback else "tpu",
            metavar="PRESET|FILE",
            help="Where weights lie: tpu, linear, nvdla, gemmini, crossbar, secded or a TOML file."
            f"  [default: {fallback or 'tpu'}]",
        ),
        click.option(
            "--protect",
            multiple=True,
            callback=lambda _context, _option, values: ",".join(values) if values else None if fallback else protect,
            metavar="first:N,last:N,GLOB",
            help="Layers that live in fault-free memory." + (f"  [default: {protect}]" if protect else ""),
        ),
    )


def _checked_reports(context: click.Context, _: click.Parameter, paths: tuple[Path, ...]) -> list[Path]:
    """A report that cannot be written should stop a command before its work, not after."""
    for path in paths:
        if path.suffix.lower() not in (".html", ".htm", ".png", ".svg") or path.is_dir():
            raise click.BadParameter(f"{path} is no file name that ends in .html, .png or .svg.", context)
        make_folder(path.parent)
    return list(paths)


def data(purpose: str, required: bool = True) -> Decorator:
    return together(
        click.option(
            "--data",
            required=required,
            metavar="DATA",
            help=f"{purpose}: an .npz or .npy, a folder, a text file, or script.py:function.",
        ),
        click.option(
            "--preprocess",
            metavar="NAME|CONFIG",
            help="For pictures: imagenet, unit, raw, letterbox, yolox, or a timm or Hugging Face config.",
        ),
        click.option(
            "--tokenizer", type=FILE, metavar="FILE", help="For text.  [default: tokenizer.json beside the model]"
        ),
        click.option("--context", type=int, metavar="TOKENS", help="For text: the length of a sample.  [default: 256]"),
    )


def judging(purpose: str = "Samples to judge by", required: bool = True) -> Decorator:
    """The data that judges a model, and all that says how."""
    return together(data(purpose, required), classes, labels, task, metric)


def method(data_option: str) -> Decorator:
    return click.option(
        "--method",
        type=click.Choice(get_args(Method), case_sensitive=False),
        help="nearest rounds each weight alone, as the FAQ paper does."
        f" balanced, the default without {data_option}, makes each filter's errors cancel."
        f" calibrated, the default with {data_option}, also repairs each layer's output.",
    )


def output(help: str, required: bool = True) -> Decorator:
    return together(click.option("-o", "--output", type=FILE, required=required, help=help), force)


def compiler(help: str, required: bool) -> Decorator:
    return together(
        click.option("--compile", required=required, metavar="'COMMAND {model} {image}'", help=help),
        section,
        click.option("--timeout", default=600.0, show_default=True, help="The seconds that one compilation may take."),
    )


def buffer(default: int | None) -> Decorator:
    settings: dict[str, Any] = {"required": True} if default is None else {"default": default, "show_default": True}
    return together(
        click.option("--rows", type=int, help="Rows of the weight buffer.", **settings),
        click.option("--columns", type=int, help="Bytes in a row.", **settings),
    )


def training(epochs: int, batch_size: int) -> Decorator:
    return together(
        click.option("--epochs", default=epochs, show_default=True, help="Passes over the data."),
        click.option(
            "--batch-size",
            default=batch_size,
            show_default=True,
            help="Samples per step, if the model leaves that open.",
        ),
        click.option("--speed", default=1.0, show_default=True, help="A factor on the learning rates."),
        click.option("--seed", default=0, show_default=True, help="The same seed gives the same model."),
        click.option("--device", help="cpu or cuda.  [default: cuda if there is one]"),
    )


conversion = together(
    click.option(
        "--reorder/--no-reorder", default=True, help="Renumber channels so that they meet the cells that suit them."
    ),
    click.option("--keep", default="", metavar="bias,scales", help="Neither refit nor reorder these."),
)
protect_budget = click.option(
    "--protect-budget",
    metavar="BYTES|PERCENT%",
    help="The size of a fault-free memory, for the layers that do the most harm: 64KiB, or 5% of the weights.",
)
unknown_faults = together(
    click.option(
        "--unknown-rate", type=float, help="The share of further bits that are stuck but not in the fault map."
    ),
    click.option("--draws", type=int, help="How often those are drawn. The worst draw counts.  [default: 5]"),
    click.option("--unknown-seed", type=int, help="Picks the draws.  [default: 0]"),
)
model = click.argument("model", type=FILE)
classes = click.option("--classes", type=FILE, help="The class names in the model's order, one a line.")
labels = click.option(
    "--labels",
    type=FILE,
    help="The pictures' boxes or masks: a COCO JSON file, or a folder of YOLO text files or masks.",
)
task = together(
    click.option(
        "--task",
        type=click.Choice(get_args(TaskName), case_sensitive=False),
        help="What the model is for.  [default: as the model shows, if it leaves no doubt]",
    ),
    click.option(
        "--head",
        metavar="NAME",
        help="How a detector's outputs are laid out, such as yolov8 or detr.  [default: by its metadata or graph]",
    ),
    click.option(
        "--label-numbering",
        type=click.Choice(get_args(LabelNumbering), case_sensitive=False),
        help="From the class numbers of labelled boxes to the model's.  [default: by the classes' names]",
    ),
    click.option("--score-threshold", type=float, help="A detector's box counts from this score up.  [default: 0.25]"),
    click.option("--nms-iou", type=float, help="Boxes of one class that overlap more are merged.  [default: 0.45]"),
    click.option("--match-iou", type=float, help="The overlap at which a box is the original's.  [default: 0.5]"),
    click.option(
        "--channels",
        type=click.Choice(get_args(Channels), case_sensitive=False),
        help="Where a segmenter's classes are, if its shapes do not tell.",
    ),
    click.option(
        "--mask-255",
        type=click.Choice(get_args(Mask255), case_sensitive=False),
        help="What 255 means in labelled masks: a pixel that is not judged, or the class 1 of two.",
    ),
)
metric = click.option(
    "--metric", metavar="SCRIPT.py:FUNCTION", help="Your own figures, from outputs, reference outputs and labels."
)
section = click.option("--section", metavar="NAME", help="The section of an ELF image that lies in the faulty memory.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
force = click.option("--force", is_flag=True, help="Replace the output if it exists.")
reports = click.option(
    "--report",
    "reports",
    multiple=True,
    type=FILE,
    callback=_checked_reports,
    metavar="FILE.html",
    help="Write a self-contained page; or, for .png or .svg, its plots. May be repeated.",
)
test_data = click.option(
    "--test-data", metavar="DATA", help="Samples to judge the result by.  [default: a tenth of --data]"
)
calibration_data = click.option(
    "--calibration-data", metavar="DATA", help="Samples for the calibrated method, apart from --data."
)
workers = together(
    click.option("--workers", type=int, help="Local processes.  [default: one for each core]"),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster instead."),
)
limits = together(
    click.option(
        "--require",
        multiple=True,
        metavar="'FIGURE>=VALUE'",
        help="A limit on any figure, such as 'box_f1>=0.9' or 'kl<=0.1'. May be repeated.",
    ),
    click.option("--max-drop", type=float, metavar="POINTS", help="The most accuracy that may be lost."),
    click.option("--min-accuracy", type=float, help="From 0 to 1."),
    click.option("--min-agreement", type=float, help="With the original's predictions, from 0 to 1."),
    click.option("--min-cosine", type=float, help="To the original's outputs."),
    click.option(
        "--confidence",
        type=float,
        is_flag=False,
        flag_value=0.95,
        help="A limit passes only if the data shows it to hold with this confidence. 0 judges by the estimate.  [default: 0.95]",
    ),
    click.option(
        "--config", type=FILE, metavar="FILE.toml", help="Limits, task, mapping and protect. Options win over it."
    ),
)
