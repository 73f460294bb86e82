"""The summaries of `convert`, `quantize` and `retrain`."""

from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

from faqonnx.base.errors import listing
from faqonnx.conversion.result import NOT_REORDERED
from faqonnx.report.document import Document, Fact, Table
from faqonnx.report.summaries.terms import method_terms, terms
from faqonnx.report.summaries.wording import notes, outside_memory, subject, training_facts

if TYPE_CHECKING:
    from faqonnx import Conversion, Quantization, Retraining

_MOST_NOTES, _MOST_PINNED = 12, 3


def describe_conversion(result: "Conversion") -> Document:
    record = result.provenance
    facts = [
        ("Chip", f"{record.chip}, mapping {record.mapping}"),
        (
            "Method",
            record.method + (f", {result.channels_moved:,} channels reordered" if result.channels_moved else ""),
        ),
        ("Layers", f"{len(result.layers):,}, with {result.weights:,} weights"),
        *outside_memory(record.protected, result.float_layers),
        *notes([*result.notes, *_layer_notes(result)]),
        ("Met a fault", f"{result.faulty:,} weights ({result.faulty / result.weights:.1%})"),
        ("Changed", f"{result.changed:,} weights ({result.changed / result.weights:.1%})"),
        *_fidelity(result),
        ("Written to", str(result.output or "")),
    ]
    rows = [
        [
            layer.name,
            layer.method,
            f"{layer.weights:,}",
            f"{layer.faulty:,}",
            f"{layer.changed:,}",
            f"{layer.error_before:.1%}",
            f"{layer.error_after:.1%}",
        ]
        for layer in result.layers
    ]
    table = Table(
        "Layers",
        [["Layer", "Method", "Weights", "Met a fault", "Changed", "Error before", "Error after"], *rows],
        2,
        brief=False,
    )
    noted = [[layer.name, layer.note] for layer in result.layers if layer.note]
    tables = [Table("Notes", [["Layer", "Note"], *noted], 2, brief=False)] if noted else []
    verdict, good = _conversion_verdict(result)
    likeness = result.fidelity.after if result.fidelity else result.held_back
    about = subject(result.model_name, result.data_name, _samples(result), likeness.task if likeness else "")
    words = terms("Stuck bit", "Read back", "Mapping", "Met a fault", "Changed", "Error")
    words |= method_terms([record.method, *(layer.method for layer in result.layers)])
    if likeness:
        words |= terms("Original", "Held back" if result.held_back else "Probes") | likeness.meanings
    return Document("Conversion", facts, [*tables, table], verdict, good, subject=about, terms=words)


def _layer_notes(result: "Conversion") -> list[str]:
    """One line for each note, with its layers. Reasons for not reordering each name a node, so many of them share a line."""
    noted: dict[str, list[str]] = defaultdict(list)
    pinned: dict[str, list[str]] = defaultdict(list)
    for layer in result.layers:
        if layer.note:
            (pinned if layer.note.startswith(NOT_REORDERED) else noted)[f"{layer.method}: {layer.note}"].append(
                layer.name
            )
    if len(pinned) > _MOST_PINNED:
        pinned = {
            "not fully reordered; `faqonnx inspect` says why": [name for names in pinned.values() for name in names]
        }
    lines = [f"{listing(names)} ({note})" for note, names in (noted | pinned).items()]
    more = len(lines) - _MOST_NOTES
    return lines if more <= 0 else [*lines[:_MOST_NOTES], f"{more} more like these; --json has all"]


def _samples(result: "Conversion") -> str:
    if not result.samples:
        return f"{result.fidelity.after.samples:,} {result.fidelity.inputs}" if result.fidelity else ""
    held_back = f", of which {result.held_back.samples:,} were held back" if result.held_back else ""
    return f"{result.samples:,}{held_back}"


def _conversion_verdict(result: "Conversion") -> tuple[str, bool | None]:
    reads_back, fidelity = f"Every weight reads back on {result.provenance.chip}", result.fidelity
    if fidelity is None:
        return f"{reads_back}. The outputs were not compared with the original's: `faqonnx gate` does that.", None
    if fidelity.after.is_far:
        remedy = "--data" if fidelity.inputs == "probes" else "--protect or `faqonnx retrain`"
        remedy += ", or leave out --keep" if result.provenance.keep else ""
        return (
            f"{reads_back}, but on {fidelity.inputs} the outputs are FAR from the original's."
            f" Measure the loss with `faqonnx gate`, and try {remedy}."
        ), False
    if fidelity.got_worse:
        return (
            f"{reads_back}, but on {fidelity.inputs} the outputs are WORSE than without conversion."
            " Measure both with `faqonnx evaluate`, and try --method nearest."
        ), False
    if not fidelity.after.is_conclusive:
        return (
            f"{reads_back}, but the {fidelity.inputs} cannot show what that cost: the original's answers to them are"
            " too few or too much alike. Measure the loss with `faqonnx gate`."
        ), None
    reached = f"{fidelity.after.in_words}, on {fidelity.inputs}"
    return f"Converted: {reached}. {reads_back}; `faqonnx gate` checks the accuracy.", None


def _fidelity(result: "Conversion") -> list[Fact]:
    facts = []
    if result.held_back:
        facts.append(("Data", f"{result.samples:,} samples, of which {result.held_back.samples:,} were held back"))
    if fidelity := result.fidelity:
        made_up = " (made-up inputs: a guide, and no measure of accuracy)" if fidelity.inputs == "probes" else ""
        facts += [
            ("Outputs on", f"{fidelity.after.samples:,} {fidelity.inputs}{made_up}"),
            ("Unconverted", fidelity.before.in_words),
            ("Converted", fidelity.after.in_words),
        ]
    if result.data_free:
        facts.append(("Without data", result.data_free.in_words))
        if result.provenance.method == "balanced":
            facts.append(("Note", "Calibration did worse on those samples, so this is the result without data."))
    return facts


def describe_quantization(result: "Quantization") -> Document:
    width = "8 bits" if result.bits == 8 else f"{result.bits} bits; any embeddings have 8"
    scheme = [
        ("Weights", f"{result.bits} bits, in blocks of {result.block}" if result.block else width),
        ("Activations", "float" if result.activations == "none" else f"8 bits, {result.activations}"),
    ]
    if result.conversion:
        document = describe_conversion(replace(result.conversion, notes=[*result.notes, *result.conversion.notes]))
        return replace(document, title="Quantization", facts=[*scheme, *document.facts])
    sqnr = "not measured" if result.sqnr_db is None else f"{result.sqnr_db:.1f} dB against the float model"
    facts = [
        ("Layers", f"{result.layers:,}, with {result.weights:,} weights"),
        *scheme,
        *outside_memory([], result.float_layers),
        ("Samples", f"{result.samples:,}"),
        ("Against float", result.likeness.in_words) if result.likeness else ("SQNR", sqnr),
        *notes(result.notes),
        ("Written to", str(result.output or "")),
    ]
    return Document("Quantization", facts)


def describe_retraining(result: "Retraining") -> Document:
    facts = [
        ("Chip", f"{result.provenance.chip}, mapping {result.provenance.mapping}"),
        *outside_memory(result.provenance.protected, result.float_layers),
        ("Data", f"{result.samples:,} samples, of which {result.after.samples:,} were held back"),
        *notes(result.notes),
        *training_facts(result.losses, result.best_epoch, result.device),
        ("Before", result.before.in_words),
        ("After", result.after.in_words),
        ("Written to", str(result.output or "")),
    ]
    return Document("Retraining", facts)
