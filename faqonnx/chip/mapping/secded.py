"""A placement in words that each end in check bits. The loops run through the data bytes alone."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.chip.cells.protocol import ALL
from faqonnx.chip.cells.secded import Padding, Secded, SecdedCells, Words
from faqonnx.chip.cells.stuck_bits import StuckBits
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.loops import LoopPlacement
from faqonnx.chip.mapping.placement import StoredBytes


@dataclass(frozen=True, eq=False, kw_only=True)
class SecdedPlacement(LoopPlacement):
    """`buffer` is the fault map without its check bytes."""

    holds = "ECC words"

    @cached_property
    def code(self) -> Secded:
        assert self.layout.secded
        return self.layout.secded

    def cells(self, faultmap: FaultMap) -> SecdedCells:
        return self._cells(faultmap, faultmap)

    def read_back(self, codes: Array, known: FaultMap, actual: FaultMap) -> Array:
        return self._cells(known, actual).read_back(codes)

    def stored_bytes(self, codes: Array, faultmap: FaultMap | None, filters: slice = ALL) -> StoredBytes:
        """After a weight's own bytes come all those of its word, with the padding and the check bits."""
        faultmap = faultmap or FaultMap.healthy(self.memory)
        own, (words, places), code = super().stored_bytes(codes, faultmap), self._words, self.code
        word, byte = np.broadcast_arrays(words.word.reshape(codes.shape), own.addresses % code.data_bytes)
        content, used = np.zeros((2, len(places), code.word_bytes), np.uint8)
        np.bitwise_or.at(content, (word, byte), own.values)
        np.bitwise_or.at(used, (word, byte), own.masks)
        if self.layout.padding == "as_stuck":
            content |= faultmap.stuck1.reshape(-1, code.word_bytes)[places] & ~used
        checks = self.cells(faultmap).check_bits(codes).astype("<u2").view(np.uint8).reshape(-1, 2)
        content[:, code.data_bytes :] = checks[:, : code.word_bytes - code.data_bytes]
        masks = np.packbits(np.arange(8 * code.word_bytes) < len(code.columns) + code.check_bits, bitorder="little")
        first, each = places[word[0]] * code.word_bytes, np.arange(code.word_bytes)[:, None, None]
        whole = (
            first + each,
            np.moveaxis(content[word[0]], -1, 0),
            np.broadcast_to(masks[each], (len(each), *codes.shape)),
        )
        parts = zip((first + byte, own.values, own.masks), whole, strict=True)
        return StoredBytes(*(np.concatenate(pair)[:, filters] for pair in parts))

    @cached_property
    def _words(self) -> tuple[Words, Array]:
        """The layer's words, and the number of each among those of the fault map."""
        code, weight, first = self.code, self.weight, next(self.fragments())
        place, byte = np.divmod(first.address.ravel(), code.data_bytes)
        position = (8 * byte + first.shift.ravel()).astype(np.uint8)
        if int(position.max()) + self.format.bits > len(code.columns):
            raise InputError(
                f"Layer {weight.name}: the mapping lets a weight reach into a second SECDED word. Mend it."
            )
        turn = self.fills() * weight.groups
        if self.layout.groups == "restart":
            turn += (np.arange(weight.filters) // (weight.filters // weight.groups))[:, None]
        keys = turn.ravel() * (self.buffer[0] * self.buffer[1]) + place
        order = np.argsort(keys, kind="stable")
        is_first = np.diff(keys[order], prepend=-1) > 0
        word = np.empty(len(keys), np.int32)
        word[order] = np.cumsum(is_first) - 1
        return Words(code, word, position, order, np.flatnonzero(is_first)), place[order[is_first]]

    def _cells(self, known: FaultMap, actual: FaultMap) -> SecdedCells:
        code, (words, places) = self.code, self._words
        data, filled = self._data(actual)
        nothing = Padding(*np.zeros((3, len(places)), np.uint16))
        written = nothing if self.layout.padding == "zeros" else filled if actual is known else self._data(known)[1]
        check0, check1 = (
            mask.reshape(-1, code.word_bytes)[places, code.data_bytes :]
            @ np.array([1, 256], np.uint16)[: code.word_bytes - code.data_bytes]
            & (1 << code.check_bits) - 1
            for mask in (actual.stuck0, actual.stuck1)
        )
        # The decoder undoes an inversion, so it matters only to which value meets a stuck check bit.
        offset = written.syndrome ^ np.uint16(self.layout.inverted_checks)
        padding = Padding(offset, filled.syndrome ^ written.syndrome, filled.errors - written.errors)
        return SecdedCells(**vars(data), data=data, words=words, check0=check0, check1=check1, padding=padding)

    def _data(self, faultmap: FaultMap) -> tuple[StuckBits, Padding]:
        """Return the stuck bits of the weights, and what those of the padding do if zeros are written there."""
        code, (words, places) = self.code, self._words
        stuck0, stuck1 = (
            mask.reshape(-1, code.word_bytes)[:, : code.data_bytes] for mask in (faultmap.stuck0, faultmap.stuck1)
        )
        data = self._stuck_bits(
            replace(faultmap, stuck0=stuck0.reshape(self.buffer), stuck1=stuck1.reshape(self.buffer))
        )
        in_words, in_weights = stuck1[places], data.tile.expand(data.stuck1)
        syndrome = np.bitwise_xor.reduce(code.of_bytes[np.arange(code.data_bytes), in_words], 1)
        syndrome ^= words.check_bits(in_weights)
        errors = np.bitwise_count(in_words).sum(1, dtype=np.int16) - words.count(in_weights)
        return data, Padding(np.zeros_like(syndrome), syndrome, errors)
