"""Quantizing a model as QDQ: with the activations that the user names, or with as many as it survives."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from faqonnx.base.errors import InputError, listing
from faqonnx.base.progress import Progress
from faqonnx.conversion.quantize.activations import has_attention, is_layer, quantize_main_graph
from faqonnx.conversion.quantize.biases import with_corrected_biases
from faqonnx.conversion.quantize.check import Finding, FloatCheck, worst
from faqonnx.conversion.quantize.prepare import simplified
from faqonnx.conversion.quantize.ranges import concat_disparity, equalized
from faqonnx.conversion.quantize.weights import finish_weights
from faqonnx.data.dataset import Dataset
from faqonnx.data.holdout import most_compared
from faqonnx.data.signature import Signature
from faqonnx.graph.builder import with_opset
from faqonnx.graph.model import Model
from faqonnx.graph.scope import Scope

Activations = Literal["all", "layer-inputs", "equalized", "none"]  # from the most in integers to the least

_OPSETS = {8: 13, 4: 21}  # that weights of so many bits need
_POOR_SQNR = {8: 10, 4: 3}  # dB
_FAIR_SQNR = {8: 20, 4: 10}  # dB; below this the other schemes are tried too
_JUDGED_SAMPLES, _JUDGED_VALUES, _JUDGED_BATCH = 128, 1 << 22, 16
_UNEVEN, _TOO_UNEVEN = 8, 64  # ratios of ranges in a Concat, at which the smaller tensor keeps five bits and two
_OFFSET_DB = 10  # an output whose mean adds this much to its SQNR would spend most of its codes on the mean
_WORTH_DB = 4  # what a scheme must gain to replace one that keeps more in integers


@dataclass(frozen=True)
class Attempt:
    """One way to quantize the model, carried out and checked."""

    model: Model
    source: Model  # the float model as it was quantized
    activations: Activations
    samples: int
    findings: list[Finding]
    notes: list[str]

    @property
    def worst(self) -> Finding:
        return worst(self.findings)

    @property
    def sqnr_db(self) -> float | None:
        """That of the worst output that could be measured."""
        return min(
            (each.sqnr_db for each in self.findings if each.is_output and each.sqnr_db is not None), default=None
        )

    def narrowed(self, bits: int, per_channel: bool) -> Model:
        """Return the model with weights of so many bits, and with the float model's own biases."""
        result = Model.load(self.source) if self.activations == "none" else with_opset(self.model, _OPSETS[bits])
        finish_weights(result, self.source, bits, per_channel)
        return result


def quantized_as_qdq(
    original: Model,
    dataset: Dataset,
    activations: Activations | None,
    bits: int,
    per_channel: bool,
    folder: Path,
    progress: Progress,
) -> Attempt:
    """Without `activations`, go through the schemes until one is good, and take the first that is about the best."""
    signature = Signature.of(original)
    batches = dataset.sample(signature, _JUDGED_SAMPLES, _JUDGED_VALUES, _JUDGED_BATCH)
    simple, notes = simplified(original, _OPSETS[bits], folder)
    judged = batches[: math.ceil((most_compared(signature, batches[0]) or _JUDGED_SAMPLES) / batches[0].samples)]
    check = FloatCheck(original, {node.name for node in simple.proto.graph.node}, judged, _POOR_SQNR[bits])
    disparity = 1.0 if activations else concat_disparity(simple, batches)

    attempts: list[Attempt] = []
    for scheme in _schemes(simple, activations, disparity, notes):
        source, raised = equalized(simple, batches) if scheme == "equalized" else (simple, [])
        if scheme == "equalized" and not raised:
            if activations:
                raise InputError("No layer's input has small channels to raise. Give --activations layer-inputs.")
            continue
        if scheme == "none" and any(not each.worst.is_broken for each in attempts):
            break
        floats = source if bits == 8 else with_corrected_biases(source, batches, bits, per_channel)
        if scheme == "none":
            model, samples = Model.load(floats), sum(batch.samples for batch in batches)
        else:
            model, samples = quantize_main_graph(
                source, dataset, folder, progress, per_channel=per_channel, layers_only=scheme != "all"
            )
        if not (findings := _infinite_ranges(model)):
            finish_weights(model, floats, bits, per_channel)
            findings = check.findings(model)
        if scheme == "all" and not activations and any(each.only_by_size for each in findings):
            notes.append("Only the layers' inputs are quantized, since not every output could be checked.")
            continue
        attempts.append(Attempt(model, source, scheme, samples, findings, list(_notes(findings, raised, bits))))
        if all(_is_good(each, bits) for each in findings) and disparity < _UNEVEN:
            break

    if not (sound := [each for each in attempts if not each.worst.is_broken]):
        raise InputError(_refusal(original, attempts[-1], bits, per_channel))
    enough = max(each.worst.centred_db for each in sound) - _WORTH_DB
    best, first = next(each for each in sound if each.worst.centred_db >= enough), attempts[0]
    if best is not first:
        notes.append(f"With --activations {first.activations}, {first.worst.clause}, so {best.activations} was taken.")
    return replace(best, notes=[*notes, *best.notes])


def _schemes(model: Model, given: Activations | None, disparity: float, notes: list[str]) -> Sequence[Activations]:
    """Return those to try, and add to the `notes` what rules the first out."""
    scope, schemes = Scope(model), get_args(Activations)
    if not any(is_layer(scope, node) for node in scope.nodes):
        if given not in (None, "none"):
            raise InputError(
                f"--activations {given} has no effect, since no layer's input can be rounded. Leave it out."
            )
        return ["none"]
    if disparity >= _TOO_UNEVEN:
        notes.append(f"A Concat joins tensors whose ranges differ {disparity:,.0f} times, so it stays in float.")
    return [given] if given else schemes[1:] if has_attention(scope) or disparity >= _TOO_UNEVEN else schemes


def _is_good(finding: Finding, bits: int) -> bool:
    """Whether it leaves no reason to try another scheme."""
    has_offset = finding.sqnr_db is not None and finding.sqnr_db > finding.centred_db + _OFFSET_DB
    return finding.centred_db >= _FAIR_SQNR[bits] and not (finding.is_broken or finding.is_coarse or has_offset)


def _infinite_ranges(model: Model) -> list[Finding]:
    return [
        Finding(f"{tensor.name.removesuffix('_scale')} takes infinite values, which have no codes", is_broken=True)
        for tensor in model.proto.graph.initializer
        if tensor.name.endswith("_scale") and not np.isfinite(model.read(tensor)).all()
    ]


def _notes(findings: list[Finding], raised: list[str], bits: int) -> Iterator[str]:
    if raised:
        yield f"A Mul raises the small input channels of {listing(raised)}, whose ranges differ widely."
    lowest = worst(findings)
    if lowest.is_coarse or lowest.centred_db < _FAIR_SQNR[bits]:
        yield f"In the result, {lowest.clause}. Check it with `faqonnx evaluate`."
    elif lowest.sqnr_db is not None and lowest.sqnr_db > lowest.centred_db + _WORTH_DB:
        yield f"About the mean over the samples, the SQNR is {lowest.centred_db:.1f} dB."
    yield from (f"No SQNR was measured: {each.clause}." for each in findings if each.sqnr_db is None)


def _refusal(original: Model, last: Attempt, bits: int, per_channel: bool) -> str:
    remedies = {
        f"Leave out --activations {last.activations}, or give --activations none": last.activations != "none",
        "Leave out --per-tensor": not per_channel,
        "Use --bits 8": bits < 8,
        "Check that the data is what it takes, or train it for quantization": True,
    }
    return (
        f"{original.name} does not survive quantization with --activations {last.activations}:"
        f" {listing([each.clause for each in last.findings if each.is_broken], 3)}. Nothing was written."
        f" {next(remedy for remedy, applies in remedies.items() if applies)}."
    )
