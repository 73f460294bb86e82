"""The plot of a sweep."""

from itertools import cycle

import numpy as np
from matplotlib.figure import Figure as Plot

from faqonnx.release.sweep import TREATMENTS, Sweep
from faqonnx.report.plots.frame import COLOURS, new_plot, shortened
from faqonnx.report.plots.scale import draw_levels, label_of, set_upright_scale
from faqonnx.report.summaries.sweep import allowed_values, curve_name

# Grey is for no conversion. Black and vermilion are kept for the fault-free value and the limit.
METHOD_COLOURS: dict[str, str] = dict(zip(TREATMENTS, cycle(COLOURS[place] for place in (7, 4, 0, 2, 3, 5))))
_BETTER = {"lower": ": higher is better", "higher": ": lower is better", "either": ""}


def sweep_plot(result: Sweep) -> Plot:
    figure, label = result.figure, label_of(result.figure)
    title = f"{shortened(label, 32)} against fault rate{_BETTER[figure.worse]}"
    x_label = "Fault rate (%). Bars reach from the lowest chip to the highest."
    plot, axes = new_plot(title, x_label, label, (9, 4.2))
    draw_levels(axes, figure, allowed_values(result))
    for curve in result.curves:
        points = np.array([(100 * point.rate, point.mean, point.min, point.max) for point in curve.points])
        rates, means, lows, highs = np.where(np.isfinite(points), points, np.nan).T
        axes.errorbar(
            rates,
            means,
            np.abs([means - lows, highs - means]),
            marker="o",
            markersize=4,
            capsize=2,
            linestyle="--" if curve.protected else "-",
            color=METHOD_COLOURS[curve.method],
            label=curve_name(curve),
        )
    chips = (value for curve in result.curves for point in curve.points for value in point.chips)
    values = [np.nan if value is None else value for value in chips]
    set_upright_scale(axes, figure, [figure.value, *values])
    if not np.isfinite(values).all():
        axes.set_xlabel(f"{x_label}\nLost chips and points that are not finite are left out.")
    axes.grid(alpha=0.3)
    plot.legend(loc="outside right center", frameon=False)
    return plot
