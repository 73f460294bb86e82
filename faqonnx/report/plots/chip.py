"""Plots of one chip."""

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure as Plot
from matplotlib.patches import Patch

from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.chip.faultmap import FaultMap
from faqonnx.report.plots.frame import COLOURS, new_plot, save_plot, shortened

_PIXELS = 512  # a side; a larger buffer is shown in blocks


def faultmap_plot(faultmap: FaultMap) -> Plot:
    """Each byte, or block of bytes, in the colour of its polarity; the darker, the higher its highest stuck bit."""
    rows, columns = faultmap.shape
    plot, axes = new_plot(
        f"{shortened(faultmap.name, 32)}: {faultmap.rate:.2%} of bits stuck", "Column (byte)", "Row", (6.4, 6.0)
    )
    worst = []
    for mask in (faultmap.stuck0, faultmap.stuck1):
        for axis, length in enumerate(faultmap.shape):
            mask = np.maximum.reduceat(mask, np.arange(0, length, -(-length // _PIXELS)), axis)
        worst.append(mask)
    height = np.frexp(np.maximum(*worst).astype(np.float32))[1][..., None]
    colour = np.where((worst[0] > worst[1])[..., None], to_rgb(COLOURS[0]), to_rgb(COLOURS[1]))
    picture = 1 - np.where(height, 0.2 + height / 10, 0) * (1 - colour)
    axes.imshow(picture, extent=(0, columns, rows, 0), aspect="auto", interpolation="nearest")
    keys = [Patch(color=COLOURS[value], label=f"stuck at {value}") for value in (0, 1)]
    plot.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False, title="Darker is a higher bit")
    return plot


@public()
def plot_faultmap(faultmap: FaultMap | PathLike, output: PathLike, *, force: bool = False) -> None:
    """Draw the map to a PNG or SVG file."""
    save_plot(faultmap_plot(FaultMap.load(faultmap)), output, force=force)
