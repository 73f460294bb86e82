"""The frame that every plot shares, and writing one out."""

import io
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Plot

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike, check_output, written_whole
from faqonnx.base.text import printable

# Blue, vermilion, green, purple, orange, sky blue, black and grey, which are safe for colour blindness.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]
FORMATS = (".png", ".svg")
_CAPTION_LETTERS = 15  # to the inch


def new_plot(title: str, x: str, y: str, size: tuple[float, float] = (7.2, 4.0)) -> tuple[Plot, Axes]:
    plot = Plot(size, layout="constrained")
    axes = plot.add_subplot(xlabel=literal(x), ylabel=literal(y, 48))
    axes.set_title(literal(title), loc="left", fontweight="bold")
    axes.set_prop_cycle(color=COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    return plot, axes


def literal(text: str, most: int = 80) -> str:
    """A user's text as matplotlib shows it unchanged: between dollar signs it would be a formula."""
    return printable(shortened(text, most)).replace("$", r"\$")


def shortened(text: str, most: int) -> str:
    """Cut the middle out of a long name, since names differ at either end."""
    start = most // 3
    return text if len(text) <= most else f"{text[:start]}…{text[start + 1 - most :]}"


def tick_names(names: Sequence[str], most: int) -> list[str]:
    """Shorten names for an axis. Of those that would then look alike, keep the part where they begin to differ."""
    labels = []
    for name in names:
        alike = {other for other in names if shortened(other, most) == shortened(name, most)}
        if len(alike) > 1:
            shared = len(commonprefix(list(alike)))  # noqa: RUF071 (they are no paths)
            start = max(shared - most // 2, 1)
            name = f"…{name[start : start + most - 2]}…"
        labels.append(literal(name, most))
    return labels


def add_caption(plot: Plot, lines: Iterable[str]) -> None:
    """Write under a plot what a page would say around it."""
    width = int(plot.get_figwidth() * _CAPTION_LETTERS)
    wrapped = [literal(part, width) for line in lines for part in textwrap.wrap(printable(line), width)]
    plot.text(0.01, -0.02, "\n".join(wrapped), fontsize=8, color="#444444", va="top")


def rendered(plot: Plot, suffix: str) -> bytes:
    content = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "faqonnx"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        plot.savefig(
            content,
            format=suffix.lstrip("."),
            dpi=130,
            bbox_inches="tight",
            metadata={"Date": None} if suffix == ".svg" else None,
        )
    return content.getvalue()


def save_plot(plot: Plot, path: PathLike, *, force: bool = False) -> None:
    if (suffix := Path(path).suffix.lower()) not in FORMATS:
        raise InputError(f"Cannot tell what kind of picture {path} is to be. End its name in {' or '.join(FORMATS)}.")
    check_output(path, force=force)
    with written_whole(path) as file:
        file.write(rendered(plot, suffix))
