"""Checking each output of a quantized model against the float one's, as a whole and channel by channel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.data.dataset import Batch
from faqonnx.evaluation.reference_outputs import run_watching
from faqonnx.evaluation.tasks.task import is_numeric
from faqonnx.evaluation.variation import as_rows, error_and_variance
from faqonnx.graph.flow import downstream
from faqonnx.graph.model import Model
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import Scope
from faqonnx.runtime.outputs import LEFT_OUT, RealValues
from faqonnx.runtime.seeding import seeded

_SIZE_FACTOR = 10  # outputs that cannot be compared value by value may differ this much in length and in energy
# A tensor with so many values in a sample is a map, mostly of background, and needs only so many dB about its mean.
# YOLOv8n and YOLOX-Nano keep their mAP with under 10.
_MAP_VALUES, _MAP_DB = 4096, 3
_NEGLIGIBLE, _UNLIKELY = 1e-6, 0.05  # a channel's peak: as a share of its tensor's, and as a probability
_GOOD_DB, _BEHIND_DB = 25, 20  # a channel is coarse if its SQNR is under the first, and that far behind its tensor's
_FEWEST_VALUES = 8  # with fewer, one of a thousand channels hardly varies by chance
_CONSTANT = 1e-13  # a variance under this share of the mean square is only float32's rounding


@dataclass(frozen=True)
class Finding:
    """What the comparison of one tensor showed."""

    clause: str  # which names the tensor
    is_broken: bool
    sqnr_db: float | None = None  # with the mean left in; None if it cannot be measured
    centred_db: float = math.inf  # about the mean over the samples, of the tensor or of its coarsest channel
    is_coarse: bool = False  # in some channels
    only_by_size: bool = False  # its values could not be compared one by one
    is_output: bool = True  # or else the input of a choice


class FloatCheck:
    """The float model's outputs, and the tensors by which it makes its first discrete choices."""

    def __init__(self, model: Model, kept_nodes: set[str], batches: Sequence[Batch], least_db: float) -> None:
        """An SQNR under `least_db` is broken. The quantized models have the nodes of the names `kept_nodes`."""
        self._batches, self._least_db = batches, least_db
        chosen, choices = _choices(Scope(model))
        self._choices = {
            f"input {slot} of the node {name}": (name, slot) for name, slot in choices if name in kept_nodes
        }
        self._follow_choices = {f"the output {name}" for name in chosen}
        self._expected = self._tensors(model)

    def findings(self, quantized: Model) -> list[Finding]:
        found, findings = self._tensors(quantized), []
        for name, expected in self._expected.items():
            finding = _compare(
                name, found[name], expected, self._least_db, follows_choices=name in self._follow_choices
            )
            findings.append(replace(finding, is_output=name not in self._choices))
        return findings

    def _tensors(self, model: Model) -> dict[str, list[Array]]:
        """Return each tensor's batches. A choice's input is found by its node, since the quantizer renames tensors."""
        nodes = {node.name: node for node in model.proto.graph.node}
        inputs = {label: nodes[name].input[slot] for label, (name, slot) in self._choices.items()}
        outputs, watched = run_watching(seeded(model), [batch.inputs for batch in self._batches], inputs.values())
        columns = zip(model.proto.graph.output, zip(*map(RealValues(model), outputs), strict=True), strict=True)
        tensors = {f"the output {output.name}": list(values) for output, values in columns if values[0] is not LEFT_OUT}
        for label, name in inputs.items():
            if watched[0][name].dtype.kind == "f":
                tensors[label] = [each[name] for each in watched]
        return {
            name: list(map(Batch.rows, self._batches, values)) if is_numeric(values[0]) else []
            for name, values in tensors.items()
        }


def _choices(scope: Scope) -> tuple[set[str], list[tuple[str, int]]]:
    """Return the tensors that follow from choices on the layers' values, and the inputs of the first such choices."""
    valued: set[str] = set()
    for node in scope.ordered:
        row = traits(node, any_domain=True)
        makes_values = bool(row.weights) and not row.lookup
        if not row.reads_only_shape and (makes_values or not valued.isdisjoint(scope.needs(node))):
            valued.update(node.output)
    nodes = [
        node for node in scope.nodes if traits(node, any_domain=True).chooses and not valued.isdisjoint(node.input)
    ]
    chosen = downstream(scope, [name for node in nodes for name in node.output if name])
    first = valued - chosen
    return chosen, [(node.name, slot) for node in nodes for slot, name in enumerate(node.input) if name in first]


def _compare(name: str, ours: list[Array], theirs: list[Array], least_db: float, *, follows_choices: bool) -> Finding:
    if not theirs:
        return Finding(f"{name} is no tensor of numbers", is_broken=False)
    if any(np.isfinite(b).all() and not np.isfinite(a).all() for a, b in zip(ours, theirs, strict=True)):
        return Finding(f"{name} has NaN or infinite values", is_broken=True)
    is_real = theirs[0].dtype.kind == "f"
    ours, theirs = ([np.nan_to_num(each, posinf=0, neginf=0) for each in side] for side in (ours, theirs))
    found, expected = as_rows(ours, None), as_rows(theirs, None)
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return _by_size(f"{name}, whose length differs between the two models,", found, expected, is_real=is_real)
    if not expected.size:
        return Finding(f"{name} is empty", is_broken=False)

    (error,), (variance,) = error_and_variance(found, expected)
    power = np.square(expected, dtype=np.float64).mean()
    # Each place has a mean of its own, unless there is just one sample or the shapes vary. Then all share one.
    by_place = np.concatenate(theirs).var(0, np.float64).mean() if len({each.shape[1:] for each in theirs}) == 1 else 0
    variation = next((each for each in (by_place, variance) if each > _CONSTANT * power), power)
    plain, centred = float(_decibels(power, error)), float(_decibels(variation, error))
    is_map = max(math.prod(each.shape[1:]) for each in theirs) >= _MAP_VALUES
    is_poor = plain < least_db or centred < (_MAP_DB if is_map else least_db)
    if not is_real:
        share = (found == expected).mean()
        is_lost = is_poor and not follows_choices and (share < 0.5 or not found.any())
        return Finding(f"{name} holds whole numbers, of which {share:.1%} are the float model's", bool(is_lost))
    if follows_choices and is_poor:
        return _by_size(f"{name}, whose values follow discrete choices,", found, expected, is_real=True)
    whole = Finding(f"{name} has an SQNR of {centred:.1f} dB about its mean", is_poor, plain, centred)
    if follows_choices or is_poor:
        return whole
    are_probabilities = expected.min() >= 0 and expected.max() <= 1
    least_peak = np.abs(expected).max() * (_UNLIKELY if are_probabilities else _NEGLIGIBLE)
    axes = [
        axis
        for axis in range(1, theirs[0].ndim)
        if {each.shape[axis] for each in theirs} == {theirs[0].shape[axis]} - {1}
    ]
    poor = [_poor_channels(name, ours, theirs, axis, whole, least_peak) for axis in axes]
    return worst([*filter(None, poor)] or [whole])


def worst(findings: Sequence[Finding]) -> Finding:
    return min(findings, key=lambda each: (not each.is_broken, each.centred_db))


def _by_size(subject: str, ours: Array, theirs: Array, *, is_real: bool) -> Finding:
    """Compare only the number of values and, unless they are whole numbers, their energy."""
    ratios = {"values": (ours.size + 1) / (theirs.size + 1)}
    our_energy, energy = (float(np.square(each, dtype=np.float64).sum()) for each in (ours, theirs))
    if is_real and (our_energy or energy):
        ratios["energy"] = our_energy / energy if energy else math.inf
    shares = " and ".join(f"{ratio:.0%} of the float model's {what}" for what, ratio in ratios.items())
    is_broken = not all(1 / _SIZE_FACTOR <= ratio <= _SIZE_FACTOR for ratio in ratios.values())
    return Finding(f"{subject} has {shares}", is_broken, only_by_size=True)


def _poor_channels(
    name: str, ours: list[Array], theirs: list[Array], axis: int, whole: Finding, least_peak: float
) -> Finding | None:
    """Find the channels along one axis that are lost or coarse. A scale that large channels set rounds small ones away."""
    found, expected = as_rows(ours, axis), as_rows(theirs, axis)
    (error, variance), mean = error_and_variance(found, expected), expected.mean(0, np.float64)
    varies = variance > _CONSTANT * mean**2
    sqnr = _decibels(np.where(varies, variance, mean**2), error)
    # A channel whose variation lies in one or two values, as a rare class's does, has an SQNR that says little.
    is_dense = varies & (len(expected) * variance > 2 * np.abs(expected - mean).max(0) ** 2)
    is_coarse = (is_dense | ~varies) & (sqnr < min(_GOOD_DB, whole.centred_db - _BEHIND_DB)) | ~found.any(0)
    is_lost = is_dense & ((found == found[0]).all(0) | is_coarse & (sqnr < 0))
    is_judged = (np.abs(expected).max(0) > least_peak) & (len(expected) >= _FEWEST_VALUES)
    for poor, verb in ((is_lost, "loses"), (is_coarse, "is coarse in")):
        if (places := np.flatnonzero(poor & is_judged)).size:
            lowest = float(sqnr[places].min())
            where = f"{len(places)} of the {len(sqnr)} channels on axis {axis}, from channel {places[0]}"
            clause, centred = f"{name} {verb} {where} ({lowest:.1f} dB)", min(lowest, whole.centred_db)
            return Finding(clause, poor is is_lost, whole.sqnr_db, centred, is_coarse=True)
    return None


def _decibels(signal: Array | float, noise: Array | float) -> Array:
    with np.errstate(all="ignore"):
        return np.where(np.equal(noise, 0), np.inf, 10 * np.log10(np.divide(signal, noise)))
