"""The summary of `inspect`."""

from collections.abc import Iterator

from faqonnx.base.errors import listing
from faqonnx.release.inspect import Inspection, LayerInspection
from faqonnx.report.document import Document, Fact, Table
from faqonnx.report.summaries.terms import terms
from faqonnx.report.summaries.wording import notes, outside_memory, subject


def describe_inspection(result: Inspection) -> Document:
    on_chip = any(layer.faulty is not None for layer in result.layers)
    heading = ["Layer", "Storage", "Format", "Filters x inputs", "Start", "Bytes", "Faulty", "Error", "With nearest"]
    rows = [row if on_chip else row[:-3] for row in (heading, *map(_row, result.layers))]
    if harms := [layer.harm for layer in result.layers if layer.harm is not None]:
        ranks = {harm: rank for rank, harm in reversed(list(enumerate(sorted(harms, reverse=True), 1)))}
        cells = (
            ["", ""] if each.harm is None else [f"{each.harm:.3%}", str(ranks[each.harm])] for each in result.layers
        )
        rows = [[*row, *more] for row, more in zip(rows, [["Harm", "Rank"], *cells], strict=True)]
    worst = sorted((layer for layer in result.layers if layer.harm), key=lambda layer: -(layer.harm or 0))
    facts = [
        ("Weights", f"{result.weights:,}"),
        ("Buffer", "{} x {} bytes, mapping {}".format(*result.buffer, result.mapping)),
        ("Converted for", result.converted_for or ""),
        ("Most harm", listing([layer.name for layer in worst], 5)),
        *outside_memory([], result.float_layers),
        *_pinned(result.layers),
        *notes(result.notes),
        ("Not weights", ", ".join(result.other_integers)),
        *(("Unsupported", refusal) for refusal in result.unsupported),
        *_compared(result),
    ]
    tables = [Table("Layers", rows, text_columns=3)] if result.layers else []
    headline = f"The model has {result.weights:,} quantized weights."
    if not result.matches:
        headline = "The dump of the buffer DIFFERS from the model's weights."
    return Document(
        "Inspection",
        facts,
        tables,
        good=None if result.matches else False,
        tables_first=True,
        headline=headline,
        subject=[*subject(result.model_name, "", "", ""), ("Chip", result.chip_name)],
        terms=terms(
            "Buffer",
            "Mapping",
            "Start",
            "Pinned",
            *["Stuck bit", "Faulty", "Error", "Nearest"] * on_chip,
            *["Harm"] * bool(harms),
        ),
    )


def _row(layer: LayerInspection) -> list[str]:
    place = ["protected", ""] if layer.start is None else [f"{layer.start:,}", f"{layer.bytes:,}"]
    damage = [""] * 3
    if layer.faulty is not None:
        damage = [f"{layer.faulty:,}", f"{layer.error:.1%}", f"{layer.error_nearest:.1%}"]
    return [layer.name, layer.storage, layer.format, f"{layer.filters} x {layer.inputs}", *place, *damage]


def _pinned(layers: list[LayerInspection]) -> list[Fact]:
    """Give one line for each reason why reordering cannot move channels, with the layers that it holds for."""
    names: dict[str, list[str]] = {}
    for layer in layers:
        if layer.pinned:
            names.setdefault(layer.pinned, []).append(layer.name)
    return [("Pinned", f"{', '.join(each)}: {reason}") for reason, each in names.items()]


def _compared(result: Inspection) -> Iterator[Fact]:
    for each in result.comparisons:
        counts = (
            f"{each.layer}: {each.different:,} differ of {each.compared:,} weights compared, out of {each.weights:,}"
        )
        if each.different:
            yield "DIFFERS", f"{counts}; {each.first_difference}"
        else:
            yield "Matches" if each.compared else "Not in dump", counts
