"""A model with the weights that a chip with stuck bits reads."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from faqonnx.base.files import PathLike
from faqonnx.base.weight import Array
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.placed import PlacedModel
from faqonnx.chip.unknown import UnknownFaults
from faqonnx.evaluation.evaluator import Evaluator
from faqonnx.evaluation.recorded import recorded_hardware
from faqonnx.evaluation.scores import Scores
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network
from faqonnx.runtime.exact import Change
from faqonnx.runtime.session import CPU, Session


def on_chip(network: Network, chip: Chip, provider: str = CPU) -> Session:
    return Session.exact(network.model, read_back(network, chip), provider=provider)


def score_draws(
    evaluator: Evaluator, network: Network, chip: Chip, unknown: UnknownFaults, provider: str = CPU, **how: Any
) -> list[Scores]:
    """Score each branch of the model on each draw of the chip's unknown faults, the worst first.

    `how` goes to the evaluator.
    """
    sessions = (on_chip(network, each, provider) for each in unknown.chips(chip))
    return worst_first([scores for session in sessions for scores in evaluator.score_branches(session, **how)])


def worst_first(draws: list[Scores]) -> list[Scores]:
    def rank(scores: Scores) -> tuple[int, int, float]:
        loss = draws[0].headline.points_lost(scores.headline.value) if scores.figures else 0
        return scores.samples, -scores.nan_samples, -math.inf if math.isnan(loss) else -loss

    return sorted(draws, key=rank) if draws[1:] else draws


def read_back(network: Network, chip: Chip) -> Change:
    """Gives each layer the codes that the chip reads for it."""
    network.require_weights()
    placed = PlacedModel.of(network.weights, chip)

    def change(layer: Layer) -> Array | None:
        if layer.name not in placed:
            return None
        codes = layer.codes()
        read = placed.read_back(layer.name, codes)
        return None if np.array_equal(read, codes) else read

    return change


def recorded_chip(
    model: Model, faultmap: FaultMap | PathLike, mapping: Mapping | PathLike | None, protect: str | Sequence[str] | None
) -> tuple[Chip, list[str]]:
    """The chip, with the hardware that the model records wherever none is given, and notes that say so."""
    layout, patterns, notes = recorded_hardware(model, mapping, protect)
    chip, record = Chip.load(faultmap, layout, patterns), Provenance.read(model)
    if record and not record.is_for(chip.faultmap.digest):
        notes.append(f"The model was converted for another fault map, that of {record.chip}.")
    return chip, notes
