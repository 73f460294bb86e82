"""Plots with a bar for each layer."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure as Plot

from faqonnx.conversion.result import Conversion
from faqonnx.release.gate import Verdict
from faqonnx.release.inspect import Inspection
from faqonnx.report.plots.frame import new_plot, tick_names

_NAMED_LAYERS = 30


def conversion_plot(result: Conversion) -> Plot | None:
    errors = {
        "unconverted": [100 * layer.error_before for layer in result.layers],
        "converted": [100 * layer.error_after for layer in result.layers],
    }
    return _bars("Damage per layer", "Weight error (% RMS)", [layer.name for layer in result.layers], errors)


def unreadable_plot(result: Verdict) -> Plot | None:
    shares = {"": [100 * layer.unreadable / layer.weights for layer in result.layers]}
    if not any(shares[""]):
        return None
    names = [layer.name for layer in result.layers]
    return _bars("Weights that change on the chip", "Share of the layer's weights (%)", names, shares)


def inspection_plot(result: Inspection) -> Plot | None:
    layers, names = result.layers, [layer.name for layer in result.layers]
    if not any(layer.error for layer in layers):
        sizes = {"": [layer.filters * layer.inputs for layer in layers]}
        return _bars("Weights per layer", "Weights", names, sizes)
    errors = {
        "unconverted": [100 * (layer.error or 0) for layer in layers],
        "with nearest": [100 * (layer.error_nearest or 0) for layer in layers],
    }
    return _bars("Damage per layer", "Weight error (% RMS)", names, errors)


def _bars(title: str, unit: str, names: Sequence[str], series: Mapping[str, Sequence[float]]) -> Plot | None:
    """Draw bars in graph order. Beyond a few dozen layers, their numbers stand for their names."""
    if not names:
        return None
    is_named, places = len(names) <= _NAMED_LAYERS, np.arange(1, len(names) + 1)
    size = 6.4, min(2.5 + 0.3 * len(names), 6.0)
    plot, axes = new_plot(title, unit, "" if is_named else "Layer, in graph order", size)
    height = 0.8 / len(series)
    for place, (label, values) in enumerate(series.items()):
        lengths = np.where(np.isfinite(values), values, np.nan)
        axes.barh(places + (place + 0.5) * height - 0.4, lengths, height, label=label)
    if is_named:
        axes.set_yticks(places, tick_names(names, 32), fontsize=8)
    axes.set_ylim(len(names) + 0.6, 0.4)
    axes.set_xlim(0, None if any(any(values) for values in series.values()) else 1)
    axes.grid(axis="x", alpha=0.3)
    if len(series) > 1:
        plot.legend(loc="outside lower center", ncols=2, frameon=False)
    return plot
