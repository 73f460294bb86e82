"""Finding weights bit by bit, for layouts that pack them or cut them into planes.

The weights spell out who they are. In the naming trials, a weight flips all of its bits wherever its name has a 1, so
each bit of the image spells the name of the weight that it belongs to. In the numbering trials, each bit of a weight
spells its own number in the same way. What the bits claim is then checked against the first trials.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from faqonnx.base.weight import Array, NumberFormat, Weight, blocks
from faqonnx.compiler.found import MOST_COPIES, Found, Run, copies_of, formats_to_try, stored_byte
from faqonnx.compiler.trials import FIRST_TRIALS, Trials

# A name is the weight's index times an odd number, with spare bits, so that a bit of a sum seldom spells a valid one.
_SCRAMBLE, _SPARE_BITS = 0x9E3779B97F4A7C15, 8
_EVERY_TRIAL = 0x0101010101010101  # bit 0 of each byte of a signature
_GATHER = 0x0102040810204080  # multiplying by it moves bit 0 of each byte into the top byte
_NOWHERE = 0xFFFFFFFF


class BitSearch:
    """Runs the further trials for some layers, and keeps what each bit of the image claims to be."""

    def __init__(self, trials: Trials, weights: Sequence[Weight], shared: set[str], open_bits: Array) -> None:
        """`shared` names the layers whose weights another may overwrite. No weight was found in `open_bits` so far."""
        self._trials, self._weights, self._shared = trials, weights, shared
        ends = np.cumsum([1, *(weight.size for weight in weights)])  # a bit that never changes spells index 0
        self._starts = {weight.name: int(start) for weight, start in zip(weights, ends, strict=False)}
        self._borrowed_indices: dict[str, Array] = {}
        self._count, self._width = int(ends[-1]), max(trials.format(weight).bits for weight in weights)
        self._name_bits, number_bits = self._count.bit_length() + _SPARE_BITS, (self._width - 1).bit_length()
        trials.planned = trials.compilations + 2 + self._name_bits + number_bits
        self._naming, self._numbering = self._spell_names(), self._spell_numbers(number_bits)
        self.varying = np.zeros(trials.image_size, np.uint8)  # the bits that changed with these layers
        self._first_claims = np.full(self._count * self._width, _NOWHERE, np.uint32)
        self._open_claims = np.full(self._count, _NOWHERE, np.uint32)  # an open bit that changes with the weight alone
        self._further_claims = self._collect_claims(open_bits)
        self._image = _signatures([trials.read(trial, slice(0, trials.image_size)) for trial in FIRST_TRIALS])

    def find(self, weight: Weight) -> Found | None:
        """Return None unless every bit of every weight is a bit of the image."""
        for format in formats_to_try(self._trials.format(weight)):
            runs: list[Run] = []
            for byte in range(0, format.bits, 8):
                wanted = _signatures([stored_byte(format, byte, 0, codes[weight.name]) for codes in self._trials.codes])
                for bit in range(byte, min(byte + 8, format.bits)):
                    runs += self._runs(weight, format, bit, wanted >> bit - byte)
            if len({run.low for run in runs}) == format.bits:
                return Found(format, runs).joined()
        return None

    def has_unknown_copy(self, weight: Weight, open_bits: Array) -> bool:
        """Whether most of the layer's weights each steer a bit of their own that is still open, as no sum's bit is."""
        claims = self._open_claims[self._indices(weight)]
        still_open = (claims != _NOWHERE) & (open_bits.take(claims >> 3, mode="clip") >> (claims & 7) & 1 > 0)
        return bool(still_open.mean() > 0.5)

    def _spell_names(self) -> range:
        """Each weight starts from the toss of a coin, so that no layer looks like another to the compiler."""
        first, random = len(self._trials.sizes), self._trials.random
        coins = {weight.name: random.integers(0, 2, weight.size, np.uint8) for weight in self._weights}
        layers = self._trials.add(partial(self._either_code, coins))
        # A layer whose tensor another one overwrites spells that one's names, so those are read back from it.
        start = {layer.name: layer.codes().ravel() for layer in layers if layer.name in self._shared}
        spelled = {name: np.zeros(len(codes), np.uint64) for name, codes in start.items()}
        for place in range(self._name_bits):
            if place % 8 == 0:
                letters = {
                    weight.name: (self._indices(weight) * np.uint64(_SCRAMBLE) >> place).astype(np.uint8)
                    for weight in self._weights
                }
            flipped = {name: coins[name] ^ letters[name] >> place % 8 & 1 for name in coins}
            for layer in self._trials.add(partial(self._either_code, flipped)):
                if layer.name in start:
                    spelled[layer.name] |= (layer.codes().ravel() != start[layer.name]).astype(np.uint64) << place
        self._borrowed_indices = {name: self._index_of(names).astype(np.uint32) for name, names in spelled.items()}
        return range(first, len(self._trials.sizes))

    def _indices(self, weight: Weight) -> Array:
        start = self._starts[weight.name]
        return self._borrowed_indices.get(weight.name, np.arange(start, start + weight.size, dtype=np.uint32))

    def _either_code(self, flipped: dict[str, Array], weight: Weight) -> Array | None:
        """The two codes, such as 63 and -64, differ in every bit, in two's complement and in sign and magnitude."""
        if weight.name not in flipped:
            return None
        format = self._trials.format(weight)
        higher, distance = format.middle + format.sign_bit // 2 - 1, format.sign_bit - 1
        return np.asarray(higher - flipped[weight.name].astype(weight.format.dtype) * distance)

    def _spell_numbers(self, number_bits: int) -> range:
        """Bit b has the number b + 1. The sign bit has 0 and never flips, since positive weights look alike in all codes."""
        first, random = len(self._trials.sizes), self._trials.random
        formats = {weight.name: self._trials.format(weight) for weight in self._weights}
        sizes = {
            weight.name: random.integers(0, formats[weight.name].sign_bit, weight.size, weight.format.dtype)
            for weight in self._weights
        }

        def codes_for(letter: int, weight: Weight) -> Array | None:
            if (format := formats.get(weight.name)) is None:
                return None
            flips = sum(1 << bit for bit in range(format.bits - 1) if bit + 1 & letter)
            return np.asarray((sizes[weight.name] ^ flips) + format.middle)

        for letter in [0, *(1 << place for place in range(number_bits))]:
            self._trials.add(partial(codes_for, letter))
        return range(first, len(self._trials.sizes))

    def _collect_claims(self, open_bits: Array) -> Array:
        """Note the first address that claims each bit of a weight. Return the others, sorted, as slot * 2^32 + address."""
        further = [np.zeros(0, np.uint64)]
        for part in blocks(self._trials.image_size, 1, 1 << 15):
            spellings = zip(self._spelled(self._naming, part), self._spelled(self._numbering, part), strict=True)
            for bit, (names, numbers) in enumerate(spellings):
                self.varying[part] |= (names != 0).view(np.uint8) << bit
                indices = self._index_of(names)
                named = indices - 1 < self._count - 1
                unclaimed = np.flatnonzero(named & (open_bits[part] >> bit & 1 > 0))
                self._open_claims[indices[unclaimed]] = unclaimed + part.start << 3 | bit
                valid = np.flatnonzero(named & (numbers < self._width))
                slots = (numbers * self._count + indices)[valid].view(np.int64)
                addresses = (valid + part.start << 3 | bit).astype(np.uint32)
                earlier = self._first_claims[slots]
                self._first_claims[slots] = np.where(earlier == _NOWHERE, addresses, earlier)
                late = self._first_claims[slots] != addresses
                further.append(slots[late].view(np.uint64) << 32 | addresses[late])
        return np.sort(np.concatenate(further))

    def _spelled(self, trials: range, part: slice) -> Iterator[Array]:
        """For bit 0 to 7 of each byte in turn, yield the number that its flips spell after the first of the trials."""
        reference, letters = self._trials.read(trials[0], part) * np.uint64(_EVERY_TRIAL), trials[1:]
        eights = [letters[start : start + 8] for start in range(0, len(letters), 8)]
        flips = [_signatures([self._trials.read(trial, part) for trial in eight]) ^ reference for eight in eights]
        for bit in range(8):
            spelled = np.zeros(len(reference), np.uint64)
            for place, (eight, flipped) in enumerate(zip(eights, flips, strict=True)):
                spelled |= (flipped >> bit & _EVERY_TRIAL >> 8 * (8 - len(eight))) * _GATHER >> 56 << 8 * place
            yield spelled

    def _index_of(self, names: Array) -> Array:
        return names * np.uint64(pow(_SCRAMBLE, -1, 1 << 64)) & (1 << self._name_bits) - 1

    def _runs(self, weight: Weight, format: NumberFormat, bit: int, wanted: Array) -> list[Run]:
        """Return a run for each copy of one bit of the weights. `wanted` has that bit at bit 0 of each trial's byte."""
        claims, runs = self._claims(weight, (bit + 1) % format.bits), []
        differences = self._image.take(claims >> 3, mode="clip")
        differences >>= claims & 7
        differences ^= wanted
        differences &= _EVERY_TRIAL
        for inverted in (0, 1):
            true = (differences == _EVERY_TRIAL * inverted) & (claims != _NOWHERE)
            if true.any(0).all():  # otherwise these are chance matches, or the layer is not in this form
                copies = claims if true.all() else _only(claims, true)
                runs += [Run(low=bit, width=1, inverted=inverted << bit, addresses=copy) for copy in copies]
        return runs

    def _claims(self, weight: Weight, number: int) -> Array:
        """Return the addresses [claims, weights] that claim to be the bit with this number."""
        slots = self._indices(weight) + np.int64(number * self._count)
        claims, further = self._first_claims[slots][None], self._further_claims
        low, high = np.searchsorted(further, np.array([slots.min(), slots.max() + 1], np.uint64) << 32)
        if low == high:
            return claims
        first, end = (np.searchsorted(further[low:high], (slots + step).view(np.uint64) << 32) for step in (0, 1))
        places = first + np.arange(min((end - first).max(), MOST_COPIES))[:, None]
        others = np.where(places < end, further[low:high].take(places, mode="clip").astype(np.uint32), _NOWHERE)
        return np.sort(np.vstack([claims, others]), 0)


def _signatures(values: Sequence[Array]) -> Array:
    """A byte's signature is its values in up to eight trials, as one integer whose lowest byte is the first trial's."""
    joined = np.zeros((len(values[0]), 8), np.uint8)
    for place, value in enumerate(values):
        joined[:, place] = value
    return joined.view("<u8").ravel()


def _only(claims: Array, true: Array) -> Array:
    """Return the true claims as [copies, weights]."""
    ends = np.cumsum(counts := true.sum(0))
    return copies_of(claims.T[true.T], ends - counts, ends)
