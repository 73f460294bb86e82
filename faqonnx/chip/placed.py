"""A model on a chip: where each of its stored tensors lies, and which cells it meets there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from faqonnx.base.weight import Array, NumberFormat, Weight
from faqonnx.chip.cells.protocol import Cells
from faqonnx.chip.chip import Chip
from faqonnx.chip.mapping.placement import Placement
from faqonnx.chip.mapping.tables import TablePlacement


@dataclass(frozen=True, eq=False)
class PlacedModel:
    """A model's tensors on one chip, by their names. Those that are not `in` it are protected.

    `unknown_rate` is the chance that a cell is stuck although the fault map does not say so. The cells turn that chance
    into their `noise_variance`.
    """

    chip: Chip
    weights: Sequence[Weight]
    placements: dict[str, Placement]  # of the tensors in the faulty memory, in graph order
    unknown_rate: float = 0.0

    @classmethod
    def of(cls, weights: Sequence[Weight], chip: Chip, unknown_rate: float = 0.0) -> "PlacedModel":
        """Lay the tensors out as the chip's mapping says."""
        return cls(chip, weights, chip.mapping.place(weights, chip.faultmap.shape, chip.protect), unknown_rate)

    def with_constant(self, name: str, addresses: Array) -> "PlacedModel":
        """Add a stored tensor that is no layer's weights, such as a bias, at these flat addresses in the fault map.

        The addresses have the shape [values, bytes of a value]. So do the tensor's codes, which are its raw bytes.
        """
        weight = Weight(name, name, "constant", NumberFormat.full(8, False), *addresses.shape)
        placement = TablePlacement.from_addresses(addresses[None], weight, weight.format, self.chip.faultmap.shape)
        return replace(self, weights=[*self.weights, weight], placements=self.placements | {name: placement})

    def __contains__(self, name: str) -> bool:
        return name in self.placements

    @property
    def protected(self) -> list[str]:
        """The names of the tensors that lie in fault-free memory, in graph order."""
        return [weight.name for weight in self.weights if weight.name not in self]

    @property
    def protected_bytes(self) -> int:
        """How much fault-free memory they take."""
        return sum(weight.bytes for weight in self.weights if weight.name not in self)

    @property
    def addressed(self) -> set[str]:
        """The names of the tensors for which the mapping gives each entry's address."""
        return {name for name, placement in self.placements.items() if placement.extent is None}

    @cached_property
    def cells(self) -> dict[str, Cells]:
        """The cells of each tensor in the faulty memory. They are looked up once, so do not change the dictionary."""
        faultmap = self.chip.faultmap
        return {
            name: replace(placement.cells(faultmap), unknown_rate=self.unknown_rate)
            for name, placement in self.placements.items()
        }

    def widened_cells(self, name: str) -> Cells | None:
        """Return the tensor's cells for int16 codes, if they can hold more values than its own format has."""
        wide = self.placements[name].widened() if name in self else None
        return wide.cells(self.chip.faultmap) if wide else None

    def read_back(self, name: str, codes: Array) -> Array:
        """Return the codes that the chip computes with, with all of its actual faults, when these are loaded."""
        if name not in self:
            return codes
        placement, known = self.placements[name], self.chip.faultmap
        placement.require_fit(codes)
        return placement.read_back(codes, known, self.chip.actual or known)
