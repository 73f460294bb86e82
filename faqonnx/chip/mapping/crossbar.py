"""A placement in a crossbar, where each weight takes several cells of a row, and perhaps several rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array, NumberFormat
from faqonnx.chip.cells.crossbar import Crossbar, CrossbarCells
from faqonnx.chip.cells.protocol import ALL
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.loops import LoopPlacement, number_rows
from faqonnx.chip.mapping.placement import StoredBytes


@dataclass(frozen=True, eq=False, kw_only=True)
class CrossbarPlacement(LoopPlacement):
    """The loops run through a buffer in which the rows of one weight count as one."""

    holds = "levels"

    @cached_property
    def crossbar(self) -> Crossbar:
        assert self.layout.crossbar
        return self.layout.crossbar

    @property
    def own_bytes(self) -> int:
        return self.weight.size * len(self.crossbar.significance)

    def cells(self, faultmap: FaultMap) -> CrossbarCells:
        if faultmap.cell_bits not in (None, self.crossbar.cell_bits):
            raise InputError(
                f"The cells of {faultmap.name} have {faultmap.cell_bits} bits, but the mapping's have"
                f" {self.crossbar.cell_bits}. Mend `cell_bits` in the mapping."
            )
        tile, cell_mask = self.tile(), (1 << self.crossbar.cell_bits) - 1
        addresses = self._addresses(*tile.members())
        states = (faultmap.stuck0.take(addresses) & cell_mask) << 4 | faultmap.stuck1.take(addresses) & cell_mask
        states = np.pad(states.reshape(-1, addresses.shape[-1]), [(1, 0), (0, 0)])  # so that pattern 0 is healthy
        numbers = number_rows(np.pad(states, [(0, 0), (0, -states.shape[1] % 4)]).view(np.uint32))
        distinct = np.empty((numbers.max() + 1, states.shape[1]), np.uint8)
        distinct[numbers] = states
        return CrossbarCells(
            layer=self.weight.name,
            format=self.format,
            tile=tile,
            crossbar=self.crossbar,
            stuck0=distinct >> 4,
            stuck1=distinct & 15,
            patterns=numbers[1:].reshape(addresses.shape[:2]).astype(np.int32),
        )

    def widened(self) -> "CrossbarPlacement | None":
        own, low, high = self.weight.format, self.crossbar.values[0], self.crossbar.values[-1]
        if own.low - own.middle <= low and high <= own.high - own.middle:
            return None
        return replace(self, format=NumberFormat(16, True, low, high))

    def read_back(self, codes: Array, known: FaultMap, actual: FaultMap) -> Array:
        """The levels are chosen for the known faults alone."""
        cells = self.cells(known)
        read = cells.read_back(codes)
        if actual is not known:
            real, expand = self.cells(actual), cells.tile.expand
            masks = ((each.stuck0 | each.stuck1)[each.patterns] for each in (cells, real))
            hit = expand(np.asarray(np.not_equal(*masks).any(-1)))
            levels, met = cells.levels(codes[hit], expand(cells.patterns)[hit]), expand(real.patterns)[hit]
            read[hit] = self.crossbar.read(levels, real.stuck0[met], real.stuck1[met]) + self.format.middle
        return read

    def stored_bytes(self, codes: Array, faultmap: FaultMap | None, filters: slice = ALL) -> StoredBytes:
        """Each byte is the level of one cell."""
        self.require_fit(codes)
        cells = self.cells(faultmap or FaultMap.healthy(self.memory))
        levels = np.moveaxis(cells.levels(codes[filters], cells.tile.expand(cells.patterns, filters)), -1, 0)
        masks = np.full_like(levels, (1 << self.crossbar.cell_bits) - 1)
        return StoredBytes(np.moveaxis(self._addresses(filters, ALL), -1, 0), levels, masks)

    def require_fit(self, codes: Array) -> None:
        if not self.format.low <= codes.min() <= codes.max() <= self.format.high:
            raise InputError(
                f"Layer {self.weight.name} has weights from {codes.min()} to {codes.max()}, but the crossbar's cells add up"
                f" to {self.format.low} to {self.format.high}. Quantize it to fewer bits, or give the mapping more slices."
            )

    def _addresses(self, filters: slice | Array, inputs: slice | Array) -> Array:
        """Return the flat address of each cell [filters, inputs, cells]."""
        crossbar, columns = self.crossbar, self.buffer[1]
        offsets = self.start + (self.bit_offsets(filters, inputs) >> 3)[..., None] + np.arange(crossbar.columns)
        row, column = np.divmod(self.layout.physical(offsets, self.buffer), columns)
        return np.concatenate([(row * crossbar.rows + below) * columns + column for below in range(crossbar.rows)], -1)
