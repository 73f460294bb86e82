"""The plots of a lot of chips."""

from matplotlib.figure import Figure as Plot
from matplotlib.ticker import MaxNLocator

from faqonnx.evaluation.figure import Figure
from faqonnx.release.fleet import Fleet
from faqonnx.report.plots.frame import COLOURS, new_plot, shortened
from faqonnx.report.plots.scale import LIMIT_COLOUR, draw_levels, label_of, set_upright_scale
from faqonnx.report.plots.sweep import METHOD_COLOURS
from faqonnx.report.summaries.wording import METHOD_NAMES

_STATUS_LOOKS = {"passed": (COLOURS[0], "o"), "undecided": (COLOURS[4], "s"), "failed": (COLOURS[1], "x")}
_SIZE = 6.4, 4.4


def fleet_plots(result: Fleet) -> dict[str, Plot]:
    """Return the yields, and each chip's value for each figure that has a limit. Without data there are only rates."""
    if result.fault_free is None:
        return {"rates": _rates_plot(result)} if any(chip.rate is not None for chip in result.chips) else {}
    limited, plots = result.limits.with_figures(result.fault_free), {"yield": _yield_plot(result)}
    plots |= {"voltage": _voltage_plot(result)} if result.yield_by_voltage else {}
    for place, figure in enumerate({figure.name: figure for figure, _ in limited}.values(), 1):
        limits = [limit.value for _, limit in limited if limit.figure == figure.name]
        plots["chips" if place == 1 else f"chips-{place}"] = _chips_plot(result, figure, limits)
    return plots


def _yield_plot(result: Fleet) -> Plot:
    plot, axes = new_plot("Yield", "", "Chips that pass (%)", _SIZE)
    names = [METHOD_NAMES["none"], METHOD_NAMES["nearest"], f"faqonnx ({result.method})"]
    for name, share, colour in zip(names, result.yields.values(), METHOD_COLOURS.values(), strict=False):
        if share is not None:
            axes.bar_label(axes.bar(name, 100 * share, color=colour), fmt="%.1f%%")
    axes.set_ylim(0, 108)
    if result.min_yield is not None:
        label = f"required: {result.min_yield:.1%}"
        axes.axhline(100 * result.min_yield, color=LIMIT_COLOUR, linestyle="-.", label=label)
        plot.legend(loc="outside lower center", frameon=False)
    return plot


def _voltage_plot(result: Fleet) -> Plot:
    plot, axes = new_plot("Yield against voltage", "Supply voltage (V)", "Chips that pass (%)", _SIZE)
    points = result.yield_by_voltage
    axes.step([each["voltage"] for each in points], [100 * each["yield"] for each in points], where="post", marker="o")
    axes.set_ylim(-3, 103)
    axes.grid(alpha=0.3)
    return plot


def _chips_plot(result: Fleet, figure: Figure, limits: list[float]) -> Plot:
    label = label_of(figure)
    plot, axes = new_plot(f"{shortened(label, 36)} of each chip", "Fault rate (%)", label, _SIZE)
    draw_levels(axes, figure, limits)
    drawn = [
        (chip.status, 100 * (chip.rate or 0), value)
        for chip in result.chips
        if (value := chip.figures.get(figure.name)) is not None
    ]
    for status, (colour, marker) in _STATUS_LOOKS.items():
        if points := [point[1:] for point in drawn if point[0] == status]:
            rates, values = zip(*points, strict=True)
            axes.scatter(rates, values, 22, label=f"{status} ({len(points):,})", color=colour, marker=marker, alpha=0.8)
    if missing := len(result.chips) - len(drawn):
        axes.set_xlabel(f"Fault rate (%). Chips without a finite value are left out: {missing:,}.")
    set_upright_scale(axes, figure, [figure.value, *limits, *(value for *_, value in drawn)])
    axes.grid(alpha=0.3)
    plot.legend(loc="outside lower center", ncols=3, frameon=False)
    return plot


def _rates_plot(result: Fleet) -> Plot:
    plot, axes = new_plot("The chips' fault rates", "Fault rate (%)", "Chips", _SIZE)
    rates = [100 * chip.rate for chip in result.chips if chip.rate is not None]
    axes.hist(rates, bins=20, range=(0, max(rates) or 1))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return plot
