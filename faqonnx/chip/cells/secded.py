"""Words of stuck-at cells under a code that corrects one wrong bit and detects two (SECDED).

The code corrects one stuck bit of each word. Its check bits may be stuck too, and are then made to agree by changing low bits
of its weights.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from faqonnx.base.errors import InputError, UnusableCellError
from faqonnx.base.weight import Array
from faqonnx.chip.cells.nearest import nearest
from faqonnx.chip.cells.protocol import Tile
from faqonnx.chip.cells.stuck_bits import StuckBits

_MOST_FLIPS = 64  # low bits of a word that are considered for making its check bits agree


@dataclass(frozen=True)
class Secded:
    """The code. `columns` has, for each data bit from bit 0 of byte 0 up, a mask of the check bits that it counts in."""

    columns: tuple[int, ...]

    def __post_init__(self) -> None:
        every = [*self.columns, *(1 << bit for bit in range(self.check_bits))]
        if (
            min(every) < 1
            or self.check_bits > 16
            or len(known := set(every)) < len(every)
            or any(first ^ second in known for first, second in combinations(every, 2))
        ):
            raise InputError(
                "`parity` is no SECDED code: its columns must differ, have up to 16 bits, and none may be the XOR of two"
                " others or of check bits. Give the columns of the data bits in the systematic form."
            )

    @classmethod
    def hsiao(cls, data_bits: int) -> "Secded":
        """Hsiao's code takes the columns with the fewest bits, of an odd number, and spreads those evenly over the rows."""
        checks = next(count for count in range(4, 17) if (1 << count - 1) - count >= data_bits)
        columns: list[int] = []
        load = np.zeros(checks, int)
        for weight in range(3, checks + 1, 2):
            candidates = [list(rows) for rows in combinations(range(checks), weight)]
            while candidates and len(columns) < data_bits:
                candidates.remove(rows := min(candidates, key=lambda rows: load[rows].sum()))
                load[rows] += 1
                columns.append(sum(1 << row for row in rows))
        return cls(tuple(columns))

    @property
    def data_bytes(self) -> int:
        return len(self.columns) // 8

    @property
    def check_bits(self) -> int:
        return max(self.columns).bit_length()

    @property
    def word_bytes(self) -> int:
        return self.data_bytes + -(-self.check_bits // 8)

    @cached_property
    def of_bytes(self) -> Array:
        """The check bits [byte of the word, value] that one byte gives, with two rows of zeros at the end."""
        columns = np.reshape([*self.columns, *[0] * 16], (-1, 1, 8)).astype(np.uint16)
        return np.asarray(np.bitwise_xor.reduce(columns * (np.arange(256)[:, None] >> np.arange(8) & 1), -1), np.uint16)


@dataclass(frozen=True, eq=False)
class Words:
    """How a layer's weights fill words. Weights are numbered as in the flattened matrix [filters, inputs]."""

    code: Secded
    word: Array  # of each weight, from 0 up without gaps
    position: Array  # of each weight's bit 0 in its word
    order: Array  # the weights, word after word
    firsts: Array  # where each word begins in `order`

    def total(self, operation: np.ufunc, values: Array) -> Array:
        """Reduce a value for each weight to one for each word."""
        return np.asarray(operation.reduceat(values.ravel()[self.order], self.firsts))

    def count(self, bits: Array) -> Array:
        """Count the bits that are set in each word's weights."""
        return self.total(np.add, np.bitwise_count(bits).astype(np.int16))

    def check_bits(self, bits: Array) -> Array:
        """Return the check bits of words that have these bits in their weights, and no others."""
        shifted, found = bits.ravel().astype(np.uint32) << (self.position & 7), np.zeros(bits.size, np.uint16)
        for byte in range(-(-int(shifted.max()).bit_length() // 8)):
            found ^= self.code.of_bytes.take(
                ((self.position >> 3).astype(np.int32) + byte << 8) + (shifted >> 8 * byte & 255)
            )
        return self.total(np.bitwise_xor, found)


@dataclass(frozen=True, eq=False)
class Padding:
    """For each word, what its bits outside any weight add to its check bits and to its errors."""

    check_bits: Array  # with those flipped that the memory stores inverted
    syndrome: Array
    errors: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class SecdedCells(StuckBits):
    """`data` has all the stuck bits that the weights meet. The inherited masks lack those that the ECC will correct."""

    words: Words
    data: StuckBits
    check0: Array  # each word's check bits that are stuck at 0
    check1: Array
    padding: Padding

    @property
    def faulty(self) -> int:
        """A weight counts if it meets a stuck bit, or shares its word with stuck check bits or padding."""
        in_word = ((self.check0 | self.check1) > 0) | (self.padding.errors > 0)
        return int(np.count_nonzero(in_word[self.words.word] | (self._stuck_bits() > 0)))

    def check_bits(self, codes: Array) -> Array:
        """Return what the encoder writes for each word."""
        return np.asarray(self.words.check_bits(self.format.encode(codes)) ^ self.padding.check_bits)

    def read_back(self, codes: Array) -> Array:
        """The decoder flips the data bit whose column is the syndrome, be that right or wrong, and otherwise nothing."""
        words, (wrong, wrong_checks) = self.words, self._errors(codes)
        syndromes = words.check_bits(wrong) ^ wrong_checks ^ self.padding.syndrome
        blamed = np.full(1 << words.code.check_bits, -1, np.int16)
        blamed[list(words.code.columns)] = np.arange(len(words.code.columns))
        bit = blamed[syndromes][words.word] - words.position
        flips = np.where((bit >= 0) & (bit < self.format.bits), 1 << bit.clip(0, 15).astype(np.int32), 0).astype(
            wrong.dtype
        )
        return self.format.decode(self.format.encode(codes) ^ wrong ^ flips.reshape(codes.shape))

    def misread(self, codes: Array) -> Array:
        """Two wrong bits are an error that the hardware reports, even if both are check bits."""
        wrong, wrong_checks = self._errors(codes)
        count = self.words.count(wrong) + np.bitwise_count(wrong_checks) + self.padding.errors
        return np.asarray((count > 1)[self.words.word].reshape(codes.shape))

    def for_rounding(self, codes: Array) -> "SecdedCells":
        """Leave to the ECC the stuck bit of each word that would cost these codes the most."""
        words, flat = self.words, codes.ravel()
        masks = [self.data.tile.expand(mask).ravel() for mask in (self.data.stuck0, self.data.stuck1)]
        stored, stuck = self.format.encode(flat), masks[0] | masks[1]
        hurt = np.flatnonzero((stored & masks[0] | ~stored & masks[1] > 0) & (self.padding.errors == 0)[words.word])
        gains, bits = np.zeros(len(flat), np.float32), np.zeros_like(stuck)

        def loss(places: Array, corrected: int) -> Array:
            targets = flat[places].astype(np.float32)
            kept = (mask[places] & ~mask.dtype.type(corrected) for mask in masks)
            return np.square(nearest(targets, next(kept), next(kept), self.format) - targets, dtype=np.float32)

        losses = loss(hurt, 0)
        for bit in range(self.format.bits):
            has_it = stuck[hurt] >> bit & 1 > 0
            places, gain = hurt[has_it], losses[has_it] - loss(hurt[has_it], 1 << bit)
            better = gain > gains[places]
            gains[places[better]], bits[places[better]] = gain[better], 1 << bit
        best = np.flatnonzero((gains == words.total(np.maximum, gains)[words.word]) & (gains > 0))
        best = best[np.unique(words.word[best], return_index=True)[1]]
        for mask in masks:
            mask[best] &= ~bits[best]
        stuck0, stuck1 = (mask.reshape(codes.shape) for mask in masks)
        return replace(self, tile=Tile.whole(*codes.shape), stuck0=stuck0, stuck1=stuck1)

    def match_check_bits(self, codes: Array) -> Array:
        """Flip low bits of the weights until no word has two wrong bits."""
        wrong, mismatch = self._errors(codes)
        stuck = self.check0 | self.check1
        has_wrong_bit = self.words.count(wrong) + self.padding.errors > 0
        failing = np.flatnonzero(np.bitwise_count(mismatch) > np.where(has_wrong_bit, 0, 1))
        # A word without a wrong data bit may leave one check bit wrong.
        binding = np.where(has_wrong_bit, stuck, stuck ^ mismatch & -mismatch)[failing]
        stored = self.format.encode(codes).flatten()
        self._flip_low_bits(stored, failing, binding, mismatch[failing] & binding)
        result = self.format.decode(stored).reshape(codes.shape)
        if (lost := self.misread(result) | (result < self.format.low) | (result > self.format.high)).any():
            if self.format.fallback:
                return self.with_format(self.format.fallback).match_check_bits(result)
            filter, input = np.argwhere(lost)[0]
            raise UnusableCellError(
                f"Layer {self.layer}: no values of its weights keep the word of weight {input} of filter {filter} to one"
                " wrong bit. Keep this layer in fault-free memory (--protect)."
            )
        return result

    def nearest(self, codes: Array) -> Array:
        self.require_usable()
        return self.match_check_bits(StuckBits.nearest(self.for_rounding(codes), codes))

    def fixed_bits(self, filters: Array, inputs: Array) -> Array:
        raise InputError(
            "The ECC would correct or detect a flipped weight bit. Inject into feature maps, or drop the chip."
        )

    def require_usable(self) -> None:
        super().require_usable()
        if (self.padding.errors > 1).any():
            raise UnusableCellError(
                f"Layer {self.layer}: a word that it does not fill has two bits stuck at 1 in the padding, which is"
                ' taken to be zeros. Set padding = "as_stuck" in the mapping if your loader can write the bytes that'
                " `inspect --export` gives, or keep this layer in fault-free memory (--protect)."
            )

    def _stuck_bits(self) -> Array:
        return self.data.tile.expand(self.data.stuck0 | self.data.stuck1).ravel()

    def _errors(self, codes: Array) -> tuple[Array, Array]:
        """Return the bits of each weight, and the check bits of each word, that differ from what was written."""
        checks = self.check_bits(codes)
        wrong = self.format.encode(codes) ^ self.format.encode(self.data.read_back(codes))
        return wrong, checks & self.check0 | ~checks & self.check1

    def _flip_low_bits(self, stored: Array, words: Array, binding: Array, mismatch: Array) -> None:
        """Solve, for each of these words, for healthy bits whose columns XOR to the mismatch in its binding check bits.

        This is Gaussian elimination, for all words at once. The candidates are bit 0 of each weight, then bit 1, and so on.
        """
        layout, stuck, format = self.words, self._stuck_bits(), self.format
        sizes, columns = np.diff(layout.firsts, append=len(layout.order)), np.array(layout.code.columns, np.uint16)
        candidates = [(bit, slot) for bit in range(format.bits) for slot in range(sizes.max())][:_MOST_FLIPS]
        basis = np.zeros((layout.code.check_bits, len(words)), np.uint16)  # row r has r as its highest bit
        recipes, flips = np.zeros(basis.shape, np.uint64), np.zeros(len(words), np.uint64)  # masks of candidates
        unsolved = np.arange(len(words))
        for number, (bit, slot) in enumerate(candidates):
            if not len(unsolved := unsolved[mismatch[unsolved] > 0]):
                break
            own = words[unsolved]
            weights = layout.order[layout.firsts[own] + np.minimum(slot, sizes[own] - 1)]
            flipped = format.decode(stored[weights] ^ 1 << bit)
            is_free = (
                (slot < sizes[own])
                & (stuck[weights] >> bit & 1 == 0)
                & (flipped >= format.low)
                & (flipped <= format.high)
            )
            vector = columns[layout.position[weights] + bit] & binding[unsolved] * is_free
            recipe = np.full(len(unsolved), 1 << number, np.uint64)
            for row in reversed(range(len(basis))):
                is_new = (vector >> row & 1 > 0) & (basis[row, unsolved] == 0)
                basis[row, unsolved[is_new]], recipes[row, unsolved[is_new]] = vector[is_new], recipe[is_new]
                pivot, how = basis[row, unsolved], recipes[row, unsolved]
                in_vector, in_mismatch = vector >> row & 1 > 0, mismatch[unsolved] >> row & 1 > 0
                vector ^= pivot * in_vector
                recipe ^= how * in_vector
                mismatch[unsolved] ^= pivot * in_mismatch
                flips[unsolved] ^= how * in_mismatch
        for number, (bit, slot) in enumerate(candidates[: int(flips.max(initial=0)).bit_length()]):
            stored[layout.order[layout.firsts[words[flips >> number & 1 > 0]] + slot]] ^= 1 << bit
