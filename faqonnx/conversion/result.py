"""What a conversion did."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from faqonnx.base.results import Result
from faqonnx.base.weight import Array, blocks
from faqonnx.chip.cells.protocol import Cells
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.placement import Placement
from faqonnx.conversion.methods.choice import Choice
from faqonnx.evaluation.comparison import Comparison
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.blocks import Blocks
from faqonnx.graph.weights.layer import Layer

NOT_REORDERED = "not fully reordered"  # how a layer's note on that begins
_CHUNK = 1 << 18  # weights that are turned into floats at once


@dataclass(frozen=True)
class LayerConversion:
    """What was done to one layer.

    Errors are the RMS distance of the codes that the chip reads from the original ones, over the RMS of those.
    Under a new scale, a code counts as what it is worth in the old one.
    """

    name: str
    method: str
    weights: int
    faulty: int = 0
    changed: int = 0
    error_before: float = 0.0
    error_after: float = 0.0
    note: str = ""  # how the layer got less than the method promises, and why


@dataclass(frozen=True)
class Damage:
    """What a chip does to a layer that is not converted."""

    faulty: int
    norm: float
    error: float

    @classmethod
    def measure(cls, layer: Layer, placement: Placement, cells: Cells) -> "Damage":
        codes = layer.codes()
        placement.require_fit(codes)
        norm = distance(codes, layer.zero_points()) or codes.size**0.5
        return cls(cells.faulty, norm, distance(codes, cells.read_back(codes)) / norm)

    def report(self, layer: Layer, before: Array, choice: Choice, note: str) -> LayerConversion:
        """Describe the conversion that took the layer from these codes to the chosen ones. They are not yet written."""
        return LayerConversion(
            name=layer.name,
            method=choice.method,
            weights=before.size,
            faulty=self.faulty,
            changed=int(np.count_nonzero(before != choice.codes)),
            error_before=self.error,
            error_after=_distance_in_old_steps(layer, before, choice) / self.norm,
            note=note,
        )


@dataclass(frozen=True)
class Fidelity:
    """The outputs on the faulty chip against the original's on a healthy one, before and after conversion."""

    inputs: Literal["probes", "held-back samples"]
    before: Comparison
    after: Comparison

    @property
    def got_worse(self) -> bool:
        """Whether the error has more than doubled, which no conversion should do."""
        before, after = self.before.figures, self.after.figures
        is_noisier = after.get("sqnr_db", math.inf) < before.get("sqnr_db", -math.inf) - 3
        return is_noisier or after.get("kl", 0) > 2 * before.get("kl", math.inf) + 1e-3


@dataclass(frozen=True)
class Conversion(Result):
    """A converted model, and what was done to it."""

    model: Model = field(repr=False)
    faultmap: FaultMap = field(repr=False)
    provenance: Provenance
    layers: list[LayerConversion] = field(repr=False)
    float_layers: list[str]
    channels_moved: int
    output: Path | None = None
    samples: int = 0  # of data that were used, those held back too
    held_back: Comparison | None = None
    data_free: Comparison | None = None  # what `balanced` reached on the same samples
    fidelity: Fidelity | None = None
    notes: list[str] = field(default_factory=list)
    model_name: str = field(default="", repr=False)  # the original's
    data_name: str = field(default="", repr=False)

    @property
    def weights(self) -> int:
        """All stored weights, those of protected layers too."""
        return sum(layer.weights for layer in self.layers)

    @property
    def faulty(self) -> int:
        return sum(layer.faulty for layer in self.layers)

    @property
    def changed(self) -> int:
        """Weights with a new value. Moving with a channel does not count."""
        return sum(layer.changed for layer in self.layers)

    @property
    def error_before(self) -> float:
        return math.sqrt(sum(layer.weights * layer.error_before**2 for layer in self.layers) / self.weights)

    @property
    def error_after(self) -> float:
        return math.sqrt(sum(layer.weights * layer.error_after**2 for layer in self.layers) / self.weights)

    def json_keys(self) -> dict[str, Any]:
        record = self.provenance
        totals = ("weights", "faulty", "changed", "channels_moved", "error_before", "error_after", "output")
        head = {"method": record.method, "chip": record.chip, "mapping": record.mapping, "protected": record.protected}
        return head | self.named(
            *totals, "float_layers", "samples", "held_back", "data_free", "fidelity", "notes", "layers"
        )


def distance(codes: Array, others: Array) -> float:
    """The Euclidean distance between codes and others that broadcast against them."""
    others = np.broadcast_to(others, codes.shape)
    if not codes.flags.c_contiguous:
        codes, others = codes.T, others.T
    total = 0.0
    for block in blocks(len(codes), codes.shape[1], _CHUNK):
        difference = codes[block].astype(np.float32)
        difference -= others[block]
        total += float(np.vecdot(difference, difference).sum(dtype=np.float64))
    return math.sqrt(total)


def _distance_in_old_steps(layer: Layer, before: Array, choice: Choice) -> float:
    """The distance between a layer's real weights under its old scales and the chosen ones, in steps of the old."""
    after, gains = choice.codes, choice.gains
    if choice.blocks and (old := Blocks.of(layer)):
        steps = np.where(old.scales, old.scales, np.inf)
        old, new = (each.with_values(each.scales / steps, each.zero_points) for each in (old, choice.blocks))
        parts = blocks(len(steps), len(old.block_of), _CHUNK)
        return math.hypot(*(distance(old.real(before, rows), new.real(after, rows)) for rows in parts))
    if gains is None:
        return distance(before, after)
    zeros, parts = np.broadcast_to(layer.zero_points(), before.shape), blocks(len(before), before.shape[1], _CHUNK)
    return math.hypot(
        *(distance(before[rows], (after[rows] - zeros[rows]) * gains[rows, None] + zeros[rows]) for rows in parts)
    )
