"""Accounting for the bytes of an image that are no weights, so that the gate can compare each of them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Literal

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.chip.compiled import CompiledImage
from faqonnx.chip.mapping.image_keys import Checksum, Form, ImageKeys, StoredValues, fixed_digest, pack_ranges
from faqonnx.compiler.command import CompilerError
from faqonnx.compiler.constants import Variation, variations
from faqonnx.compiler.found import copies_of
from faqonnx.compiler.index import WordIndex
from faqonnx.compiler.trials import PLAIN_TRIALS, REAL, Trials
from faqonnx.compiler.values import (
    FILTER_FORMS,
    FLOAT_FORMS,
    as_bytes,
    expected_bytes,
    types_of_constant,
    unvaried_digest,
)
from faqonnx.graph.weights.network import Network

_CONSTANT_TRIALS = 5  # a zero point then has 40 bits to be known by
_RECORD_LENGTHS = (1101, 5003)  # of trial metadata; they differ in their alignment too
_WORD_REACH = 3  # the high bytes of a word may never have varied, although they can
_TABLE_REACH, _TABLE_BYTES = 128, 48  # so many differing bytes within this reach are a table in a random order
_MOST_INCIDENTAL = 64  # bytes; more than a time stamp and a build's number are something that the image needs
_CLOCKS = ((4, 1), (8, 10**3), (8, 10**6), (8, 10**9))  # the bytes of a Unix time stamp, and its ticks in a second
_DAY = 86_400  # seconds
_BYTE_ORDERS: tuple[Literal["little", "big"], ...] = ("little", "big")
_MOST_CHECKSUMS = 64  # unknown words, beyond which none is tried as a checksum


class Accounting:
    """Sorts the bytes that are no weights into incidental ones, known values, derived ones and fixed ones."""

    def __init__(self, network: Network, trials: Trials) -> None:
        """Compile the real model again, and with records like a conversion's. What differs then is no weight."""
        self._network, self._trials, self._keys = network, trials, trials.keys
        real, self._real = self._keys.main_region(trials.real).content, self._keys.align(trials.real)
        images = [trials.compile_real(length) for length in _RECORD_LENGTHS]
        mains = [self._keys.main_region(image).content for image in images]
        if grown := [main for main in mains if len(main) > len(real)]:
            self._keys = replace(self._keys, tail=_tail(real, grown))
        self._incidental = self._differences(trials.compile_real())
        self._differing = np.any([self._incidental, *map(self._differences, images)], 0)
        # Such a table does not differ in the same bytes each time.
        in_table = _counts(self._differing, _TABLE_REACH) >= _TABLE_BYTES
        # This only keeps the search for weights from stumbling. The gate excuses no byte by it.
        self._unstable = _widened(self._differing, _WORD_REACH) | _widened(in_table, _TABLE_REACH) | ~self._real.present
        self._values: dict[StoredValues, Array] = {}  # each with its bytes
        self._varied: tuple[str, ...] = ()

    def explained(self) -> Array:
        """Return whether each byte that all images have may differ with the same weights, or is part of a known value."""
        return np.asarray(self._unstable | self._value_bytes())[: self._trials.image_size]

    def find_layer_values(self, open_bytes: Array) -> None:
        """Look among these bytes for what is computed from the weights: sums, and layers that are stored as floats."""
        trials, count = self._trials, np.count_nonzero(open_bytes)
        numbers = [REAL, *PLAIN_TRIALS]
        index = WordIndex(trials, numbers, open_bytes)
        for layer in self._network.layers:
            weight = layer.weight
            forms = (FILTER_FORMS if weight.filters <= count else {}) | (FLOAT_FORMS if weight.size <= count else {})
            for form, (compute, dtypes) in forms.items():
                codes = (trials.codes[trial][layer.name].reshape(weight.filters, -1) for trial in numbers)
                self._values |= _find_copies(index, layer.name, form, [compute(layer, each) for each in codes], dtypes)

    def finish(self, weight_bits: Array) -> tuple[ImageKeys, int]:
        """Find the constants. Return the keys of the mapping's [image] table, and how many bytes are derived."""
        size = len(self._real.content)
        weight_bits = np.pad(weight_bits, (0, size - len(weight_bits)))
        varying = self._trials.varying_bits([REAL, *PLAIN_TRIALS])
        for number, variation in enumerate(variations(self._network)):
            if self._vary(variation, weight_bits, varying, must_explain=number == 0):
                break
        self._incidental |= self._differences(self._trials.compile_real())  # a slow clock has had time to tick
        known = self._value_bytes() | (weight_bits == 255)
        changing = ((varying & ~weight_bits > 0) | self._differing | self._incidental) & ~known
        # A checksum that covers a time stamp differs with each build too.
        candidates = [self._unknown(varying, weight_bits), changing & self._incidental]
        checksums = tuple(dict.fromkeys(each for mask in candidates for each in self._checksums(mask, weight_bits)))
        for checksum in checksums:
            known[checksum.place] = True
        incidental = self._incidental & ~known & (weight_bits == 0)
        reproducible = bool(incidental.sum() <= _MOST_INCIDENTAL)
        incidental = (_with_time_stamps(incidental & reproducible, self._real.content) | ~self._real.present) & ~known
        unknown = changing & ~known & ~incidental
        derived = _widened(unknown, _WORD_REACH) & ~known & ~incidental
        fixed_bits = np.where(known | derived | incidental, np.uint8(0), ~weight_bits)
        main, *others = (
            replace(region, sha256=fixed_digest(self._real.content[part], fixed_bits[part]))
            for region, part in self._keys.regions
        )
        keys = replace(
            self._keys,
            sha256=main.sha256,
            others=tuple(others),
            model_sha256=unvaried_digest(self._network.model, self._varied),
            constants=self._varied,
            values=tuple(replace(each, moves=bool(self._differing[at].any())) for each, at in self._values.items()),
            checksums=checksums,
            derived=pack_ranges(derived),
            incidental=pack_ranges(incidental),
            irreproducible=not reproducible,
        )
        return keys, int(np.count_nonzero(unknown))

    def _vary(self, variation: Variation, weight_bits: Array, varying: Array, *, must_explain: bool) -> bool:
        """Compile with these constants varied, and add to `varying`. Return False if nothing could be learned so."""
        trials, numbers, drawn = self._trials, [REAL], []
        values = dict(self._values)
        for trial in range(_CONSTANT_TRIALS if variation.constants else 0):
            drawn.append(variation.draw(trial))
            try:
                number, network = trials.add_constants(drawn[-1])
            except CompilerError:
                return False
            numbers.append(number)
            image, expected = trials.read(number, slice(0, trials.sizes[number])), expected_bytes(network, values)
            if len(image) != len(weight_bits) or ((image ^ self._real.content) & weight_bits).any():
                return False
            # Forms that are equal for the real constants, as with a zero point of 0, are told apart here.
            values = {each: at for each, at in values.items() if np.array_equal(image[at], expected[each])}
        changed = trials.varying_bits(numbers)
        index = WordIndex(trials, numbers, (changed & ~weight_bits)[: trials.image_size])
        for name, real in variation.constants.items():
            by_trial = [real, *(each[name] for each in drawn)]
            values |= _find_copies(index, name, "constant", by_trial, types_of_constant(real))
        before, already = self._values, _widened(self._unknown(varying, weight_bits), _WORD_REACH)
        self._values = values
        if must_explain and (self._unknown(changed, weight_bits) & ~already).any():
            self._values = before  # the bytes that come from constants which no conversion changes can stay fixed
            return False
        varying |= changed
        self._varied = tuple(variation.constants)
        return True

    def _checksums(self, unknown: Array, weight_bits: Array) -> tuple[Checksum, ...]:
        """Return the unknown words that are a CRC-32 of what precedes or follows them, with or without a header."""
        words = np.flatnonzero(unknown[:-3] & unknown[1:-2] & unknown[2:-1] & unknown[3:]).tolist()
        weights, real = np.flatnonzero(weight_bits), self._real.content
        first, end = int(weights[0]), int(weights[-1]) + 1
        candidates = (
            Checksum(at, *rest)
            for at in (words if len(words) <= _MOST_CHECKSUMS else [])
            for rest in product(sorted({0, first, at + 4}), sorted({at, end, self._keys.length}), _BYTE_ORDERS)
        )
        return tuple(each for each in candidates if each.holds(real))

    def _differences(self, image: CompiledImage) -> Array:
        return np.asarray(self._keys.align(image).content != self._real.content)

    def _unknown(self, varying: Array, weight_bits: Array) -> Array:
        return np.asarray((varying & ~weight_bits > 0) & ~self._unstable & ~self._value_bytes())

    def _value_bytes(self) -> Array:
        taken = np.zeros(len(self._real.content), bool)
        for places in self._values.values():
            taken[places] = True
        return taken


def _find_copies(
    index: WordIndex, of: str, form: Form, by_trial: Sequence[Array], dtypes: Sequence[str]
) -> dict[StoredValues, Array]:
    """Return each whole copy of some values, in any of these types, with the bytes that it takes."""
    found, taken = {}, np.zeros(0, np.int64)
    for dtype in dtypes:
        starts, first, end = index.matches([as_bytes(each, dtype) for each in by_trial])
        # Values that were equal in every trial cannot be told apart.
        if (first < end).all() and np.ptp(end - first) == 0 and len(np.unique(first)) == len(first):
            for addresses in copies_of(starts, first, end).astype(np.int64):
                stored = StoredValues.at(of, form, dtype, addresses)
                places = stored.places(len(addresses))
                if not np.isin(places, taken).any():  # or it is a part of a copy, read as another type
                    found[stored], taken = places, np.append(taken, places)
    return found


def _tail(real: Array, grown: list[Array]) -> int:
    """Return how many bytes follow the place at which these images have grown: the split with the fewest mismatches."""
    from_start = sum(each[: len(real)] != real for each in grown)
    from_end = sum(each[-len(real) :] != real for each in grown)
    return len(real) - int(np.argmin(np.cumsum(np.r_[0, from_start - from_end])))


def _with_time_stamps(differing: Array, content: Array) -> Array:
    """Add the other bytes of each field that holds the present time, since they will differ in a later build."""
    stamps = differing.copy()
    for at, (size, ticks), order in product(np.flatnonzero(differing).tolist(), _CLOCKS, _BYTE_ORDERS):
        for start in range(max(at - size + 1, 0), at + 1):
            if abs(int.from_bytes(content[start : start + size].tobytes(), order) / ticks - time.time()) < _DAY:
                stamps[start : start + size] = True
    return stamps


def _counts(mask: Array, reach: int) -> Array:
    """Return, for each byte, how many within `reach` of it are set."""
    sums = np.cumsum(np.pad(mask, (reach + 1, reach)), dtype=np.int32)
    return np.asarray(sums[2 * reach + 1 :] - sums[: len(mask)])


def _widened(mask: Array, reach: int) -> Array:
    return _counts(mask, reach) > 0
