"""What each result says."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from faqonnx.errors import listing
from faqonnx.report.document import Document, Fact, Table, outside_memory, percent

if TYPE_CHECKING:
    from faqonnx.conversion.result import Conversion, Likeness
    from faqonnx.release.fleet import Fleet
    from faqonnx.release.gate import Verdict
    from faqonnx.release.sweep import Curve, Sweep

METHOD_NAMES = {"none": "no conversion", "nearest": "nearest (the paper)"}


def describe_conversion(result: "Conversion") -> Document:
    record, notes = result.provenance, defaultdict(list)
    for layer in result.layers:
        if layer.note:
            notes[f"{layer.method}, since {layer.note}"].append(layer.name)
    facts = [
        ("Chip", f"{record.chip}, mapping {record.mapping}"),
        (
            "Method",
            record.method + (f", {result.channels_moved:,} channels reordered" if result.channels_moved else ""),
        ),
        ("Layers", f"{len(result.layers):,}, with {result.weights:,} weights"),
        *outside_memory(record.protected, result.float_layers),
        *(("Note", f"{listing(names)}: {note}") for note, names in notes.items()),
        ("Met a fault", f"{result.faulty:,} weights ({result.faulty / result.weights:.1%})"),
        ("Changed", f"{result.changed:,} weights ({result.changed / result.weights:.1%})"),
        (
            "Weight error",
            f"{result.error_before:.1%} before, {result.error_after:.1%} after (RMS, as the chip reads them)",
        ),
        *_held_back(result),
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
        [["Layer", "Method", "Weights", "Met a fault", "Changed", "Error before", "After"], *rows],
        2,
        brief=False,
    )
    return Document("Conversion", f"Converted: every weight reads back on {record.chip}.", True, facts, [table])


def likeness(figures: "Likeness") -> str:
    agreement = "" if figures.agreement is None else f"agreement {figures.agreement:.1%}, "
    return f"{agreement}cosine {figures.cosine:.4f}, SQNR {figures.sqnr_db:.1f} dB against the original"


def _held_back(result: "Conversion") -> list[Fact]:
    if result.held_back is None or result.data_free is None:
        return []
    worse = result.provenance.method == "balanced"
    return [
        ("Data", f"{result.samples:,} samples, of which {result.held_back.samples:,} were held back"),
        ("Held back", likeness(result.held_back)),
        ("Without data", likeness(result.data_free)),
        ("Note", "Calibration did worse on those samples, so this is the result without data." if worse else ""),
    ]


def describe_verdict(result: "Verdict") -> Document:
    failed, chip = [check.name for check in result.checks if not check.passed], result.chip
    rows = [[outcome(check.passed, check.limit), check.name, check.figure, check.limit] for check in result.checks]
    facts = [
        ("Model", result.network.model.name),
        ("Chip", f"{chip.faultmap.name}, mapping {chip.mapping.name}"),
        *outside_memory(result.protected, result.network.float_layers),
        ("Accuracy", "" if result.samples else "not checked: that takes --data and a limit"),
    ]
    verdict = f"FAILED: {', '.join(failed)}." if failed else f"PASSED on {chip.faultmap.name}."
    return Document(
        "Gate", verdict, result.passed, facts, [Table("Checks", [["", "Check", "Figure", "Limit"], *rows], 4)]
    )


def outcome(passed: bool, limit: str) -> str:
    return "FAIL" if not passed else "info" if limit == "no limit" else "pass"


def curve_name(curve: "Curve") -> str:
    return METHOD_NAMES.get(curve.method, curve.method) + (", protected" if curve.protected else "")


def describe_sweep(result: "Sweep") -> Document:
    rates = [f"{point.rate * 100:g}%" for point in result.curves[0].points]
    rows = [
        [
            curve_name(curve),
            *(f"{100 * point.mean:.1f} ({100 * point.min:.1f}-{100 * point.max:.1f})" for point in curve.points),
            "none" if curve.tolerated_rate is None else f"{curve.tolerated_rate * 100:g}%",
        ]
        for curve in result.curves
    ]
    best = max(
        (curve for curve in result.curves if not curve.protected),
        key=lambda curve: -1 if curve.tolerated_rate is None else curve.tolerated_rate,
    )
    within = f"within a {result.max_drop:g}-point drop"
    verdict = (
        f"With no layer protected, no rate tested stays {within}."
        if best.tolerated_rate is None
        else f"Every chip stays {within} up to a fault rate of {best.tolerated_rate * 100:g}%, with {curve_name(best)}."
    )
    facts = [
        ("Model", result.model),
        ("Fault-free", f"{result.metric} {percent(result.fault_free)} on {result.samples:,} samples"),
        ("Chips", f"{len(best.points[0].chips)} for each rate"),
        ("Protected", ", ".join(result.protect)),
    ]
    table = Table(f"Mean {result.metric} in percent (lowest-highest)", [["Method", *rates, "Highest rate"], *rows])
    return Document("Sweep", verdict, best.tolerated_rate is not None, facts, [table])


def describe_fleet(result: "Fleet") -> Document:
    chips, shares = result.chips, result.yields
    methods = Counter(chip.method for chip in chips if chip.passed)
    verdict = f"{methods.total():,} of {len(chips):,} chips pass: a yield of {shares['faqonnx']:.1%}"
    verdict += "" if result.min_yield is None else f", against the {result.min_yield:.1%} required"
    verdict += f". {result.errors:,} could not be judged." if result.errors else "."
    facts = [
        ("Model", result.model),
        ("Limits", ", ".join(f"{name} {getattr(result.limits, name):g}" for name in result.limits.given)),
        (
            "Yield",
            f"{shares['unconverted']:.1%} unconverted, {shares['nearest']:.1%} with the paper's method,"
            f" {shares['faqonnx']:.1%} with ours",
        ),
        ("Methods", ", ".join(f"{count:,} {method}" for method, count in methods.items())),
        ("Resumed", f"{result.resumed:,} chips were finished already" if result.resumed else ""),
        *(("Not judged", f"{chip.chip}: {chip.error}") for chip in chips if chip.error),
        ("Not of this run", listing(result.strays)),
        ("Written to", str(result.folder)),
    ]
    rows = [
        [
            chip.chip,
            "error" if chip.error else "pass" if chip.passed else "FAIL",
            chip.method or "",
            percent(chip.rate),
            percent(chip.accuracy),
            "" if chip.drop is None else f"{chip.drop:.2f}",
            percent(chip.agreement),
        ]
        for chip in chips
    ]
    table = Table(
        "Chips", [["Chip", "", "Method", "Fault rate", "Accuracy", "Points lost", "Agreement"], *rows], 3, brief=False
    )
    return Document("Fleet", verdict, result.passed and methods.total() > 0, facts, [table])


def judged_on(samples: int) -> Fact:
    if not samples:
        return "Judged on", "nothing: that takes a whole model, and samples that it was not fitted on (--test-data)"
    return "Judged on", f"{samples:,} other samples, without faults"


def training_facts(losses: list[float], best_epoch: int, device: str) -> list[Fact]:
    return [
        ("Held-back loss", ", ".join(f"{loss:.4g}" for loss in losses) + " (at the start, and after each epoch)"),
        ("Kept", f"epoch {best_epoch}, trained on {device}" if best_epoch else "the start: no epoch did better"),
    ]
