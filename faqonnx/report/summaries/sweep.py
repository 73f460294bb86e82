"""The summary of `sweep`."""

import math

from faqonnx.evaluation.figure import Figure
from faqonnx.release.sweep import Curve, Point, Sweep
from faqonnx.report.document import Document, Table
from faqonnx.report.summaries.terms import figure_terms, method_terms, terms
from faqonnx.report.summaries.wording import METHOD_NAMES, is_share, notes, subject


def curve_name(curve: Curve) -> str:
    return METHOD_NAMES.get(curve.method, curve.method) + (", protected" if curve.protected else "")


def describe_sweep(result: Sweep) -> Document:
    rates = [f"{point.rate * 100:g}%" for point in result.curves[0].points]
    rows = [
        [
            curve_name(curve),
            *(_cell(result.figure, point) for point in curve.points),
            "none" if curve.tolerated_rate is None else f"{curve.tolerated_rate * 100:g}%",
        ]
        for curve in result.curves
    ]
    best = max(
        (curve for curve in result.curves if curve.protected == result.curves[0].protected),
        key=lambda curve: -1 if curve.tolerated_rate is None else curve.tolerated_rate,
    )
    within = _within(result)
    verdict = (
        f"With {'these layers' if best.protected else 'no layer'} protected, no rate tested stays {within}."
        if best.tolerated_rate is None
        else f"Every chip stays {within} up to a fault rate of {best.tolerated_rate * 100:g}%, with {curve_name(best)}."
    )
    facts = [
        ("Model", result.model),
        (
            "Fault-free",
            f"{result.figure.title} {result.figure.form.format(result.fault_free)} on {result.samples:,} samples",
        ),
        ("Chips", f"{len(best.points[0].chips)} for each rate"),
        ("Protected", ", ".join(result.protect)),
        *notes(result.notes),
    ]
    title = f"Mean {result.figure.title} at each fault rate, with the lowest and the highest chip"
    table = Table(title, [["Method", *rates, "Highest rate"], *rows])
    words = figure_terms([result.figure]) | terms("Stuck bit", "Fault rate")
    words["Highest rate"] = f"The highest fault rate tested up to which every chip stays {within}."
    if any(None in point.chips for curve in result.curves for point in curve.points):
        words["Lost"] = "A chip with a cell that can hold no allowed value. It is left out of the mean."
    words |= method_terms(curve.method for curve in result.curves) | (terms("Protected") if result.protect else {})
    return Document(
        "Sweep",
        facts,
        [table],
        verdict,
        good=best.tolerated_rate is not None,
        subject=subject(result.model, result.data_name, f"{result.samples:,}", result.task),
        terms=words,
    )


def allowed_values(result: Sweep) -> list[float]:
    """Return the figure's values at which a chip has lost just the drop: one, or two if either way is worse."""
    figure, signs = result.figure, {"lower": [-1], "higher": [1], "either": [-1, 1]}[result.figure.worse]
    if not math.isfinite(figure.value):
        return []
    step = abs(figure.value) or 1  # the points lost grow in proportion, so any step measures them
    return [
        figure.value + sign * step * result.max_drop / figure.points_lost(figure.value + sign * step) for sign in signs
    ]


def _within(result: Sweep) -> str:
    figure, drop = result.figure, result.max_drop
    if figure.worse != "lower":
        return f"within {drop:g}% {'above' if figure.worse == 'higher' else 'of'} the fault-free {figure.title}"
    if is_share(figure):
        return f"within a {drop:g}-point drop in {figure.title}"
    return f"within {drop / 100:g} below the fault-free {figure.title}"


def _cell(figure: Figure, point: Point) -> str:
    lost = point.chips.count(None)
    if lost == len(point.chips):
        return "all lost"
    if is_share(figure):
        values = f"{point.mean:.1%} ({100 * point.min:.1f} to {100 * point.max:.1f})"
    else:
        low, high = (figure.form.format(value).split()[0] for value in (point.min, point.max))
        values = f"{figure.form.format(point.mean)} ({low} to {high})"
    return values + (f", {lost} lost" if lost else "")
