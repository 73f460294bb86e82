"""The bytes that the buffer should hold for one layer, to check a mapping against the real device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.crossbar import CrossbarPlacement
from faqonnx.chip.mapping.placement import ALL, Placement


@dataclass(frozen=True)
class Comparison:
    """How one layer's weights compare with a dump of the real buffer. The counts are of weights."""

    layer: str
    compared: int  # weights that the dump covers
    weights: int
    different: int
    first_difference: str = ""


@dataclass(frozen=True)
class BufferImage:
    """What one layer puts into the buffer. The arrays have the shape [fragments, filters, inputs].

    They cover every copy of the layer. A layer that is larger than the buffer is loaded in several fills.
    """

    placement: Placement
    addresses: Array
    values: Array
    masks: Array  # the bits of each byte that belong to the weight

    @classmethod
    def of(
        cls, placement: Placement, codes: Array, filters: slice = ALL, faultmap: FaultMap | None = None
    ) -> "BufferImage":
        """Lay these filters of a layer's codes out as the placement says."""
        return cls(placement, *placement.stored_bytes(codes, faultmap, filters))

    @cached_property
    def fills(self) -> Array:
        """Only an image of all filters has them."""
        return np.broadcast_to(self.placement.fills(), self.addresses.shape)

    def arrays(self) -> dict[str, Array]:
        """Return the arrays that `inspect --export` writes. docs/mappings.md describes them."""
        content, used = np.zeros((2, self.fills.max() + 1, np.prod(self.placement.memory)), np.uint8)
        np.bitwise_or.at(content, (self.fills, self.addresses), self.values)
        np.bitwise_or.at(used, (self.fills, self.addresses), self.masks)
        shape = -1, *self.placement.memory
        levels = {"levels": np.moveaxis(self.values, 0, -1)} if isinstance(self.placement, CrossbarPlacement) else {}
        return levels | {
            "address": self.addresses[0],
            "fill": self.fills[0],
            "bytes": content.reshape(shape),
            "used": used.reshape(shape),
        }

    def compare(self, dump: Array, first_fill: int, faultmap: FaultMap | None) -> Comparison:
        """Compare with a dump that holds one fill after another. Bits that are known to be stuck are left out."""
        size = int(np.prod(self.placement.memory))
        places = (self.fills - first_fill) * size + self.addresses
        covered = (places >= 0) & (places < len(dump))
        if (~covered & (self.fills - first_fill == len(dump) // size) & bool(len(dump) % size)).any():
            raise InputError(
                f"The dump ends at byte {len(dump)}, before layer {self.placement.weight.name} does. Give whole fills."
            )
        masks = self.masks & ~(faultmap.stuck0 | faultmap.stuck1).take(self.addresses) if faultmap else self.masks
        found = dump.take(places, mode="clip")
        wrong = covered & ((found ^ self.values) & masks > 0)
        first = ""
        if wrong.any():
            where = np.unravel_index(np.argmax(wrong), wrong.shape)
            byte = f"byte {places[where]} is {found[where]:#04x}, not {self.values[where]:#04x}"
            first = f"weight {where[2]} of filter {where[1]}: {byte}"
        weight = self.placement.weight
        return Comparison(
            layer=weight.name,
            compared=int(covered.any(0).sum()),
            weights=weight.size,
            different=int(wrong.any(0).sum()),
            first_difference=first,
        )
