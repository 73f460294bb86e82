"""A placement in a crossbar, where each weight takes several cells of a row, and perhaps several rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array, NumberFormat
from faqonnx.chip.cells.crossbar import Crossbar, CrossbarCells
from faqonnx.chip.cells.protocol import FaultPatterns
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.loops import LoopPlacement, distinct
from faqonnx.chip.mapping.placement import ALL, StoredBytes


@dataclass(frozen=True, eq=False, kw_only=True)
class CrossbarPlacement(LoopPlacement):
    """The loops run through a buffer in which the rows of one weight count as one."""

    holds_bytes = False

    @cached_property
    def crossbar(self) -> Crossbar:
        assert self.layout.crossbar
        return self.layout.crossbar

    @property
    def memory(self) -> tuple[int, int]:
        return self.buffer[0] * self.crossbar.rows, self.buffer[1]

    @property
    def own_bytes(self) -> int:
        return self.weight.size * len(self.crossbar.significance)

    def cells(self, faultmap: FaultMap) -> CrossbarCells:
        if faultmap.cell_bits not in (None, self.crossbar.cell_bits):
            raise InputError(
                f"The cells of {faultmap.name} have {faultmap.cell_bits} bits, but the mapping's have"
                f" {self.crossbar.cell_bits}. Mend `cell_bits` in the mapping."
            )
        tile = self.tile()
        masks = self._masks(faultmap, self._addresses(tile.filters, tile.inputs))
        states = np.concatenate(
            [np.zeros((1, masks[0].shape[-1]), np.uint8), (masks[0] << 4 | masks[1]).reshape(-1, masks[0].shape[-1])]
        )
        firsts, numbers = distinct(np.pad(states, [(0, 0), (0, -states.shape[1] % 4)]).view(np.uint32))
        return CrossbarCells(
            layer=self.weight.name,
            format=self.format,
            crossbar=self.crossbar,
            stuck0=states[firsts] >> 4,
            stuck1=states[firsts] & 15,
            patterns=FaultPatterns(
                numbers[1:].reshape(masks[0].shape[:2]).astype(np.int32), tile.filter_index, tile.input_index
            ),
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
            real, numbers = self.cells(actual), cells.numbers()
            tiles = ((each.stuck0 | each.stuck1)[each.patterns.numbers] for each in (cells, real))
            hit = np.asarray(np.not_equal(*tiles).any(-1))[cells.patterns.filter_index][:, cells.patterns.input_index]
            levels, met = cells.levels(codes[hit], numbers[hit]), real.numbers()[hit]
            read[hit] = self.crossbar.read(levels, real.stuck0[met], real.stuck1[met]) + self.format.middle
        return read

    def stored_bytes(self, codes: Array, faultmap: FaultMap | None, filters: slice = ALL) -> StoredBytes:
        """Each byte is the level of one cell."""
        self.require_fit(codes)
        cells = self.cells(faultmap or FaultMap.healthy(self.memory))
        levels = np.moveaxis(cells.levels(codes[filters], cells.numbers(filters)), -1, 0)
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

    def _masks(self, faultmap: FaultMap, addresses: Array) -> list[Array]:
        return [
            mask.take(addresses) & (1 << self.crossbar.cell_bits) - 1 for mask in (faultmap.stuck0, faultmap.stuck1)
        ]
