"""Checking a renumbering by running the model before and after it.

Equal outputs cannot be asked for. Moved channels are summed in another order, and where a float sum is quantized the
last bit can flip a code, which later layers may blow up to the size of the model's whole rounding noise. So size does
not tell a fault from noise, but repetition does: when the weights are nudged, other codes flip and the difference
points elsewhere, whereas the difference that a fault makes stays as it was.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.graph.channels.renumber import Renumbering
from faqonnx.graph.channels.tracking import Channels
from faqonnx.graph.cut import ancestors
from faqonnx.graph.model import Model
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network, find_network
from faqonnx.runtime.seeding import seeded
from faqonnx.runtime.stretches import run_model

Outputs = list[list[Array]]  # for each batch, each of the model's outputs

_TOLERANCE = 2e-5  # of a value plus its output's RMS: what the order of float32 sums may change
_TRIALS = 8  # nudged models that must all show a difference before it counts as a fault
_ALIKE = 0.1  # the cosine between two differences of which a tenth of the energy is the same
_NUDGE_PERIOD = 32  # one weight in so many moves by one code
_CHANGED = "moving its channels changed the model's outputs"
_BLIND = "its channels lead to an output that was all NaN or infinite, so a new order could not be checked"


def verified(
    network: Network,
    renumbering: Renumbering,
    batches: Sequence[dict[str, Array]],
    *,
    expected: Outputs | None = None,
) -> tuple[Renumbering, dict[str, str]]:
    """The renumbering less the groups of channels that fail the check, and the reason for each layer that has some.

    `expected` is what `run_model` gives for the network's model on these batches. The model is left as it is. An
    InputError says that it does not run.
    """
    if not renumbering.moved:
        return renumbering, {}
    if not batches:
        raise InputError(f"There are no inputs to run {network.model.name} on. Give --data.")
    check = _Check(network, batches, expected)
    moving = [group for group in renumbering.channels.groups if (renumbering.sources[group] != group).any()]
    unseen = check.unseen(renumbering.channels)
    blind = [group for group in moving if unseen[group].any()]

    # What has passed moves in every later run too, so the final renumbering has been run as a whole.
    passed: list[Array] = []
    failed: list[Array] = []
    pending = [[group for group in moving if not unseen[group].any()]]
    while pending:
        groups = pending.pop()
        if not groups or not check.finds_fault(_only(renumbering, passed + groups)):
            passed += groups
        elif len(groups) == 1:
            failed += groups
        else:
            pending += [groups[len(groups) // 2 :], groups[: len(groups) // 2]]
    if not failed and not blind:
        return renumbering, {}

    channels = replace(renumbering.channels, pinned={})
    for groups, reason in ((failed, _CHANGED), (blind, _BLIND)):
        channels = channels.pinning(np.concatenate(groups), reason) if groups else channels
    everything = replace(channels, pinned=renumbering.channels.pinned | channels.pinned)
    return Renumbering(everything, _only(renumbering, passed).sources), channels.pinned


class _Check:
    """Compares renumbered copies of one model with the model itself."""

    def __init__(self, network: Network, batches: Sequence[dict[str, Array]], expected: Outputs | None) -> None:
        self.network, self.batches, self.model = network, batches, seeded(network.model)
        if expected is None or self.model is not network.model:
            expected = run_model(self.model, batches)
        self._expected = {0: expected}  # by trial; trial 0 is not nudged
        values = [np.concatenate([_numbers(batch) for batch in output]) for output in zip(*expected, strict=True)]
        self._visible = [not output.size or bool(np.isfinite(output).any()) for output in values]

    def unseen(self, channels: Channels) -> Array:
        """For each channel, whether it runs through a layer that feeds only outputs in which no fault could show."""
        scope, unseen = self.network.scope, np.zeros(channels.count, bool)
        outputs = [output.name for output in scope.graph.output]
        shown, hidden = (
            {id(node) for node in ancestors(scope, compress(outputs, chosen))[0]}
            for chosen in (self._visible, np.logical_not(self._visible))
        )
        for layer in self.network.layers:
            if id(layer.node) in hidden and id(layer.node) not in shown:
                for numbers in (channels.filters, channels.inputs):
                    unseen[numbers.get(layer.name, [])] = True
        return unseen

    def finds_fault(self, renumbering: Renumbering) -> bool:
        """Each output is judged by itself, so that a large one cannot hide a small one."""
        copy = find_network(Model.load(self.model))
        renumbering.apply(copy)
        directions: dict[int, Array] = {}  # for each output under suspicion, the sum of its unit differences so far
        for trial in range(_TRIALS + 1):
            if trial not in self._expected:
                self._expected[trial] = run_model(self.model, self.batches, partial(_nudged, trial, None))
            try:
                outputs = run_model(copy.model, self.batches, partial(_nudged, trial, renumbering) if trial else None)
            except InputError:  # the original does run
                return True
            pairs = list(zip(zip(*outputs, strict=True), zip(*self._expected[trial], strict=True), strict=True))
            for place in list(directions) if trial else range(len(pairs)):
                difference, earlier = _difference(*pairs[place]), directions.pop(place, np.zeros(0))
                shared = min(len(difference), len(earlier))
                agreement = difference[:shared] @ earlier[:shared]
                if difference.any() and agreement >= _ALIKE * np.linalg.norm(earlier):
                    difference[:shared] += earlier[:shared]
                    directions[place] = difference
            if not directions:
                return False
        return True


def _only(renumbering: Renumbering, groups: list[Array]) -> Renumbering:
    """The renumbering with only these groups moving."""
    part = Renumbering.identity(renumbering.channels)
    for group in groups:
        part.sources[group] = renumbering.sources[group]
    return part


def _nudged(trial: int, renumbering: Renumbering | None, layer: Layer) -> Array:
    """The layer's codes, with the lowest bit flipped at least once in every filter and for every input.

    The same weights are hit wherever the renumbering has put them.
    """
    weight, random = layer.weight, np.random.default_rng([trial, zlib.crc32(layer.name.encode())])
    period = max(min(_NUDGE_PERIOD, weight.filters, weight.inputs), 2)
    lengths = weight.filters, weight.inputs
    rows, columns = (random.permutation(max(length, period))[:length] % period for length in lengths)
    if renumbering:
        rows, columns = rows[renumbering.filters(weight)], columns[renumbering.inputs(weight)]
    return np.asarray(layer.codes() ^ (rows[:, None] == columns))


def _difference(outputs: Sequence[Any], expected: Sequence[Any]) -> Array:
    """Between the batches of one output, as a unit vector, or zeros if the order of sums explains it.

    A value that only one side has, or that is NaN or infinite on only one side, differs by the output's RMS.
    """
    parts = []
    for ours, theirs in zip(map(_numbers, outputs), map(_numbers, expected), strict=True):
        typical = math.sqrt(np.mean(finite**2)) if (finite := theirs[np.isfinite(theirs)]).size else 0.0
        shared, extra = min(len(ours), len(theirs)), len(ours) - len(theirs)
        ours, theirs = ours[:shared], theirs[:shared]
        close = np.isclose(ours, theirs, rtol=_TOLERANCE, atol=_TOLERANCE * typical, equal_nan=True)
        with np.errstate(invalid="ignore"):
            gaps = np.where(close, 0, ours - theirs)
        gaps = np.where(np.isfinite(gaps), gaps, np.where(np.isfinite(ours), -1, 1) * (typical or 1))
        parts += [gaps, np.full(abs(extra), np.sign(extra) * (typical or 1))]
    difference = np.concatenate(parts)
    return np.asarray(difference / (np.linalg.norm(difference) or 1))


def _numbers(output: Any) -> Array:
    """An output as a vector of floats, also if it is a sequence, a map or text."""
    if isinstance(output, list | dict):
        entries = output.values() if isinstance(output, dict) else output
        return np.concatenate([np.zeros(0), *map(_numbers, entries)])
    values = np.ravel([] if output is None else output)
    if values.dtype.kind in "OUS":
        return np.array([zlib.crc32(str(text).encode()) for text in values], np.float64)
    return values.astype(np.float64)
