"""One chip: its faults, and how a model is laid out on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from faqonnx.base.errors import InputError, listing
from faqonnx.base.files import PathLike
from faqonnx.base.text import split_list
from faqonnx.base.weight import Weight
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping


@dataclass(frozen=True)
class Chip:
    """A fault map, the mapping that lays a model out in its buffer, and patterns for the protected layers.

    Protected layers lie in a separate, fault-free memory.
    """

    faultmap: FaultMap
    mapping: Mapping
    protect: tuple[str, ...]
    actual: FaultMap | None = None  # if it has more faults than were known when it was loaded

    @classmethod
    def load(
        cls, faultmap: FaultMap | PathLike, mapping: Mapping | PathLike | None = None, protect: str | Sequence[str] = ()
    ) -> "Chip":
        """Load the fault map and the mapping. `protect` is a list of patterns, or one string with commas between them."""
        return cls(FaultMap.load(faultmap), Mapping.load(mapping), tuple(split_list(protect)))

    @property
    def files(self) -> list[Path | None]:
        """The files that describe this chip, which no output may overwrite."""
        return [self.faultmap.path, self.mapping.path, *self.mapping.address_files]

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        """What a simulation of this chip must say of the faults that it leaves out."""
        notes, bits = [], self.mapping.cell_bits
        if floats := list(self.mapping.float_spans(weights, self.protect)):
            notes.append(
                f"The compiler stores {listing(floats)} as floats. Stuck bits in those are neither mended nor simulated:"
                " `faqonnx gate --image` checks them."
            )
        if bits and not self.faultmap.cell_bits:
            notes.append(
                f"{self.faultmap.name} is not marked as a crossbar. The low {bits} bits of each byte are taken for a cell."
            )
        return notes

    def require_only_weights(self, what: str) -> None:
        """Refuse a simulation, which has faults only in the weights, if the chip has them in the rest of an image too."""
        if self.mapping.is_whole_image:
            raise InputError(
                f"The mapping {self.mapping.name} puts the whole compiled image into the faulty memory, but {what} simulates"
                " faults only in the weights. Judge the image with `faqonnx gate --image`, or learn the mapping with"
                " --weights-only if the scales, biases and headers lie in fault-free memory."
            )
