"""Trying the ways to quantize a model, from the most integer one down, until the result holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from faqonnx.base.errors import InputError, listing
from faqonnx.base.progress import Progress
from faqonnx.conversion.quantize.activations import has_attention, is_layer, quantize_main_graph
from faqonnx.conversion.quantize.biases import with_corrected_biases
from faqonnx.conversion.quantize.fidelity import Judgement, judge
from faqonnx.conversion.quantize.prepare import simplified
from faqonnx.conversion.quantize.ranges import concat_disparity, equalized
from faqonnx.conversion.quantize.weights import finish_weights
from faqonnx.data.dataset import Dataset
from faqonnx.data.signature import Signature
from faqonnx.graph.builder import with_opset
from faqonnx.graph.model import Model
from faqonnx.graph.scope import Scope
from faqonnx.graph.weights.network import Network

ALL, LAYER_INPUTS, NONE = "all", "layer inputs", "none"
_OPSETS = {8: 13, 4: 21}  # that weights of so many bits need
_POOR_SQNR = {8: 10, 4: 3}  # dB
_FAIR_SQNR = {8: 20, 4: 10}  # dB; below this the other schemes are tried too
_JUDGED_SAMPLES, _JUDGED_VALUES, _JUDGED_BATCH = 128, 1 << 22, 16
_UNEVEN, _TOO_UNEVEN = 8, 64  # ratios of ranges in a Concat, at which the smaller tensor keeps five bits and two
_OFFSET_DB = 10  # an output whose mean adds this much to its SQNR would spend most of its codes on the mean
_WORTH_DB = 4  # what a scheme must gain to replace one that keeps more in integers


@dataclass(frozen=True)
class Attempt:
    """One way to quantize the model, carried out and judged."""

    model: Model
    activations: str
    samples: int
    fidelity: Judgement
    equalized: list[str]
    source: Model  # the float model as it was quantized


def notes_on(attempt: Attempt, network: Network, bits: int) -> Iterator[str]:
    plain, centred = attempt.fidelity.sqnr_db, attempt.fidelity.centred_db
    if attempt.equalized:
        yield f"A Mul raises the small input channels of {listing(attempt.equalized)}, whose ranges differ widely."
    if inner := [layer.name for layer in network.layers if layer.scope.parent]:
        yield f"The inputs of {listing(inner)} stay in float, since ranges cannot be measured in an If, Loop or Scan."
    if centred < _FAIR_SQNR[bits]:
        yield f"About the mean over the samples, the SQNR is only {centred:.1f} dB. Check it with `faqonnx evaluate`."
    elif plain is not None and plain > centred + _WORTH_DB:
        yield f"About the mean over the samples, the SQNR is {centred:.1f} dB."
    if attempt.fidelity.weak:
        yield f"Even so, {listing(attempt.fidelity.weak, 3)}."
    yield from (f"No SQNR was measured for {clause}." for clause in attempt.fidelity.unmeasured)


class Search:
    """One model's attempts. `notes` says why any of them was passed over."""

    def __init__(
        self, original: Model, dataset: Dataset, folder: Path, progress: Progress, *, bits: int, per_channel: bool
    ) -> None:
        self._original, self._dataset, self._folder, self._progress = original, dataset, folder, progress
        self._bits, self._per_channel = bits, per_channel
        self._batches = dataset.sample(Signature.of(original), _JUDGED_SAMPLES, _JUDGED_VALUES, _JUDGED_BATCH)
        self._simple, self.notes = simplified(original, _OPSETS[bits], folder)

    def best(self) -> Attempt:
        attempts = list(self._attempts())
        sound = [attempt for attempt in attempts if not attempt.fidelity.broken]
        if not sound:
            remedies = ["Leave out --per-tensor"] * (not self._per_channel) + ["Use --bits 8"] * (self._bits < 8)
            raise InputError(
                f"{self._original.name} does not survive quantization, even with float activations:"
                f" {listing(attempts[-1].fidelity.broken, 3)}. Nothing was written."
                f" {next(iter(remedies), 'Check that the data is what it takes')}, or train it for quantization."
            )
        enough = max(attempt.fidelity.worst_db for attempt in sound) - _WORTH_DB
        best = next(attempt for attempt in sound if attempt.fidelity.worst_db >= enough)
        if best is not (first := attempts[0]):
            found = first.fidelity.broken + first.fidelity.weak
            found.append(f"the SQNR about the mean is {first.fidelity.worst_db:.1f} dB")
            scheme = "all activations" if first.activations == ALL else "the layers' inputs"
            self.notes.append(f"With {scheme} quantized as they are, {found[0]}, so that was not done.")
        return best

    def narrowed(self, attempt: Attempt, bits: int) -> Model:
        """Return the attempt's model with weights of so many bits, and with the float model's own biases."""
        result = Model.load(attempt.source) if attempt.activations == NONE else with_opset(attempt.model, _OPSETS[bits])
        finish_weights(result, attempt.source, bits, self._per_channel)
        return result

    def _attempts(self) -> Iterator[Attempt]:
        model, scope, changed, holds = self._simple, Scope(self._simple), list[str](), False
        if any(is_layer(scope, node) for node in scope.nodes):
            disparity = concat_disparity(model, self._batches)
            if disparity >= _TOO_UNEVEN:
                self.notes.append(
                    f"A Concat joins tensors whose ranges differ {disparity:,.0f} times, so it stays in float."
                )
            for scheme in [LAYER_INPUTS] if has_attention(scope) or disparity >= _TOO_UNEVEN else [ALL, LAYER_INPUTS]:
                attempt = self._attempt(model, scheme, [])
                if scheme == ALL and attempt.fidelity.lengths_vary:
                    self.notes.append("Only the layers' inputs are quantized, since not every output could be checked.")
                    continue
                yield attempt
                holds |= not attempt.fidelity.broken
                if self._is_good(attempt.fidelity) and disparity < _UNEVEN:
                    return
            model, changed = equalized(model, self._batches)
            if changed:
                yield (attempt := self._attempt(model, LAYER_INPUTS, changed))
                holds |= not attempt.fidelity.broken
        if not holds:
            yield (attempt := self._attempt(model, NONE, changed))
            if changed and attempt.fidelity.broken:
                yield self._attempt(self._simple, NONE, [])

    def _is_good(self, fidelity: Judgement) -> bool:
        """Return whether a result leaves no reason to try another scheme."""
        has_offset = fidelity.sqnr_db is not None and fidelity.sqnr_db > fidelity.centred_db + _OFFSET_DB
        return fidelity.worst_db >= _FAIR_SQNR[self._bits] and not (fidelity.broken or fidelity.weak or has_offset)

    def _attempt(self, model: Model, activations: str, changed: list[str]) -> Attempt:
        source = (
            model if self._bits == 8 else with_corrected_biases(model, self._batches, self._bits, self._per_channel)
        )
        if activations == NONE:
            result, samples = Model.load(source), sum(batch.samples for batch in self._batches)
        else:
            result, samples = quantize_main_graph(
                model,
                self._dataset,
                self._folder,
                self._progress,
                per_channel=self._per_channel,
                layers_only=activations == LAYER_INPUTS,
            )
        infinite = [
            f"{tensor.name.removesuffix('_scale')} takes infinite values, which have no codes"
            for tensor in result.proto.graph.initializer
            if tensor.name.endswith("_scale") and not np.isfinite(result.read(tensor)).all()
        ]
        fidelity = Judgement(broken=infinite)
        if not infinite:
            finish_weights(result, source, self._bits, self._per_channel)
            fidelity = judge(result, self._original, self._batches, _POOR_SQNR[self._bits])
        return Attempt(
            model=result, activations=activations, samples=samples, fidelity=fidelity, equalized=changed, source=model
        )
