"""From a log's rows to the masks of stuck bits."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.chip.logs.columns import DATA_ROLES
from faqonnx.chip.logs.numbers import NumberReader, split_number
from faqonnx.chip.logs.records import AddressUnit, Chunk, Log, Reading, chunks
from faqonnx.chip.written import Written


@dataclass(frozen=True)
class _StuckBytes:
    """Bytes that have bits stuck at one polarity."""

    polarity: int
    lines: Array
    addresses: Array
    bits: Array


def read_masks(log: Log, reading: Reading) -> Array:
    """Read a log's faults. Return the masks of the bits stuck at 0 and at 1, as uint8 [2, bytes]."""
    masks = np.zeros((2, log.settings.size), np.uint8)
    clash = None
    for stuck in _FaultReader(log, reading).stuck_bytes():
        np.bitwise_or.at(masks[stuck.polarity], stuck.addresses, stuck.bits)
        both = stuck.bits & masks[1 - stuck.polarity, stuck.addresses]
        if clash is None and both.any():
            row = np.argmax(both > 0)
            clash = int(stuck.addresses[row]), int(both[row]).bit_length() - 1
    if clash:
        raise _clash_error(log, *clash)
    return masks


def _clash_error(log: Log, address: int, bit: int) -> InputError:
    """Read the log again, to name the two lines on which this bit fails in opposite ways."""
    lines: dict[int, int] = {}
    for stuck in _FaultReader(log, Reading()).stuck_bytes():
        if (found := stuck.lines[(stuck.addresses == address) & (stuck.bits >> bit & 1 > 0)]).size:
            lines.setdefault(stuck.polarity, int(found[0]))
    first, second = sorted(lines.values())
    return log.settings.error(
        first,
        f"a bit fails one way here and the other way by line {second}. It is not stuck, and no value is safe in it:"
        " retest the chip, or keep that word out of use",
    )


class _FaultReader:
    """Turns a log's rows into stuck bytes, in one pass. It knows the buffer's range and the unit of addresses."""

    def __init__(self, log: Log, reading: Reading) -> None:
        self.log, self.settings, self.reading = log, log.settings, reading
        settings = log.settings
        if "level" in log.roles and not settings.cell_bits:
            raise InputError(f"{settings.path} gives the levels of a crossbar's cells. Add --cell-bits, such as 2.")
        if settings.base and "row" in log.roles:
            raise InputError(f"{settings.path} gives rows and columns, not addresses. Leave out --base.")
        if settings.pattern is not None and "expected" in log.roles:
            raise InputError(
                f"{settings.path} gives the expected values. Leave out --pattern; --tested states what else was written."
            )
        if settings.data_radix and log.roles and log.roles.keys().isdisjoint(DATA_ROLES):
            raise InputError(f"{settings.path} gives no words of data, so --data-radix has no effect. Leave it out.")
        if settings.address_unit == "word" and "byteaddress" in log.roles:
            raise InputError(f"{settings.path} says that its addresses count bytes. Leave out --address-unit.")
        self.stated_unit = "byte" if "byteaddress" in log.roles else settings.address_unit or log.address_unit
        usual: AddressUnit = "byte" if log.is_console and "row" not in log.roles else "word"
        self.unit = self.stated_unit or usual
        step = settings.word_bytes if self.unit == "word" else 1
        self.steps = {"address": step, "byteaddress": 1, "row": settings.columns, "column": step}  # in bytes
        self.places = {
            "address": range(settings.base, settings.base + settings.size // step),
            "byteaddress": range(settings.base, settings.base + settings.size),
            "row": range(settings.rows),
            "column": range(settings.columns // step),
        }
        self.numbers = NumberReader(log, reading, self.places)

    def stuck_bytes(self) -> Iterator[_StuckBytes]:
        self.reading.address_unit = self.unit
        if (pattern := self.settings.pattern) is not None:
            self.reading.written |= Written.of_pattern(
                pattern.to_bytes(self.settings.word_bytes, self.settings.byte_order)
            )
        could_count_bytes = True
        for chunk in chunks(self.log, self.reading):
            numbers = {role: self.numbers.parse(chunk, role) for role in chunk.cells}
            widths = self._widths(chunk)
            starts = self._starts(chunk, numbers, widths)
            could_count_bytes = could_count_bytes and not (starts // self.steps["address"] % widths).any()
            lines, widest = np.array(chunk.lines), int(widths.max())
            self.reading.word_bits = max(self.reading.word_bits, 8 * widest)
            stuck = self._stuck_words(chunk, numbers, widths)
            self._record_written(numbers.get("expected"), stuck, starts, widths)
            for polarity, words in enumerate(stuck):
                for byte in range(widest):
                    bits = (words >> 8 * byte & 0xFF).astype(np.uint8)
                    rows = np.flatnonzero(bits)
                    offsets = byte if self.settings.byte_order == "little" else widths[rows] - 1 - byte
                    yield _StuckBytes(
                        polarity=polarity, lines=lines[rows], addresses=starts[rows] + offsets, bits=bits[rows]
                    )
        assumed_words = "address" in self.log.roles and not self.stated_unit and self.steps["address"] > 1
        if assumed_words and could_count_bytes and self.reading.rows_read:
            raise InputError(
                f"{self.settings.path}: every address is a multiple of {self.steps['address']}, so they may count bytes and"
                " not words. Say which with --address-unit byte or word."
            )

    def _record_written(self, expected: Array | None, stuck: tuple[Array, Array], starts: Array, widths: Array) -> None:
        """Record the values that some rows show. A row's expected word is taken as a pattern that all words were given.

        A list of stuck bits or levels is a test's conclusion: one that is stuck at 0 shows a test of ones, and the reverse.
        """
        if self.settings.pattern is not None:
            return
        if {"bit", "level"} & self.log.roles.keys():
            self.reading.written |= Written.everywhere("ones" if stuck[0].any() else None)
            self.reading.written |= Written.everywhere("zeros" if stuck[1].any() else None)
        elif expected is not None and self.log.shows_patterns:
            for width, offset in set(zip(widths.tolist(), (starts % widths).tolist(), strict=True)):
                words = expected[(widths == width) & (starts % widths == offset)]
                for word in (
                    np.bitwise_and.reduce(words),
                    np.bitwise_or.reduce(words),
                ):  # all their zeros, all their ones
                    pattern = Written.of_pattern(int(word).to_bytes(width, self.settings.byte_order))
                    self.reading.written |= Written(np.roll(pattern.masks, offset, 1))

    def _widths(self, chunk: Chunk) -> Array:
        """Return the width of each row's word in bytes. A console shows it by its digits, and may mix several."""
        settings = self.settings
        given = np.full(len(chunk.lines), settings.word_bytes)
        roles = [role for role in DATA_ROLES if role in chunk.cells]
        if not roles or (settings.word_bits and (self.unit == "word" or not self.log.is_console)):
            return given
        digits = np.array([self._hex_digits(chunk.cells[role], role) for role in roles])
        longest = digits.max(0)
        shown = 1 << np.ceil(np.log2(np.maximum(longest, 2) / 2)).astype(np.int64)
        if self.unit == "word":
            if (wide := np.flatnonzero(shown > 1)).size:
                raise settings.error(
                    chunk.lines[wide[0]],
                    f"the data has {longest[wide[0]]} digits, which is more than a byte. Give the word's width with"
                    " --word-bits, and --address-unit byte if the addresses count bytes",
                )
            return given
        padded = (digits == 2 * shown).all(0)
        if settings.byte_order == "little":  # then zeros in front move no byte
            return np.asarray(np.where(padded, shown, np.maximum(shown, given)))
        if not settings.word_bits and not padded.all():
            line = chunk.lines[np.argmin(padded)]
            raise settings.error(line, "the digits do not show the word's width. Give it with --word-bits")
        return np.asarray(np.maximum(shown, given))

    def _hex_digits(self, cells: list[str], role: str) -> list[int]:
        """Count each cell's hexadecimal digits. A cell in another radix counts 0."""
        counts = {}
        for cell in set(cells):
            mark, digits = split_number(cell) or (10, "")
            counts[cell] = len(digits) if (mark or self.numbers.radix(role) or 16) == 16 else 0
        return [counts[cell] for cell in cells]

    def _starts(self, chunk: Chunk, numbers: dict[str, Array], widths: Array) -> Array:
        """Return the offset in the buffer of each word's first byte."""
        starts = np.zeros(len(chunk.lines), np.int64)
        for role in filter(numbers.__contains__, self.places):
            inside = self.places[role]
            if (outside := np.flatnonzero((numbers[role] < inside.start) | (numbers[role] >= inside.stop))).size:
                raise self.settings.error(
                    chunk.lines[outside[0]],
                    f"the {role} {chunk.cells[role][outside[0]]} is outside the buffer, which runs from {inside.start:#x}"
                    f" to {inside.stop - 1:#x}. Check --rows, --columns and --word-bits. Give --base if the buffer"
                    " starts elsewhere, and --address-unit byte if the addresses count bytes",
                )
            starts += (numbers[role] - inside.start).astype(np.int64) * self.steps[role]
        if self.unit == "byte" and not self.stated_unit and (unaligned := np.flatnonzero(starts % widths)).size:
            raise self.settings.error(
                chunk.lines[unaligned[0]],
                "the address is no multiple of the word's width, so it may count words. Say which with"
                " --address-unit byte or word",
            )
        if (over := np.flatnonzero(starts + widths > self.settings.size)).size:
            raise self.settings.error(
                chunk.lines[over[0]], "the word ends outside the buffer. Check --rows, --columns and --word-bits"
            )
        return starts

    def _stuck_words(self, chunk: Chunk, numbers: dict[str, Array], widths: Array) -> tuple[Array, Array]:
        """Return the bits of each row's word that are stuck at 0, and those that are stuck at 1."""
        kind = object if widths.max() > 8 else np.uint64
        bits = (8 * widths).astype(kind)
        word = ((1 << bits - 1) - 1) * 2 + 1  # all ones, without overflow at 64 bits
        largest = {"bit": bits - 1, "value": np.ones_like(bits), "read": word, "expected": word, "mask": word}
        largest["level"] = np.full_like(bits, (1 << (self.settings.cell_bits or 8)) - 1)
        for role in filter(numbers.__contains__, largest):
            if (large := np.flatnonzero(numbers[role] > largest[role])).size:
                row = large[0]
                remedy = (
                    "Give 0 or 1"
                    if role == "value"
                    else "Check --cell-bits"
                    if role == "level"
                    else "Give the word's width with --word-bits, or check --data-radix"
                )
                raise self.settings.error(
                    chunk.lines[row], f"the {role} {chunk.cells[role][row]} is above {largest[role][row]}. {remedy}"
                )
        values = {role: numbers[role].astype(kind) for role in largest if role in numbers}
        if "level" in values:
            return largest["level"].astype(kind) & ~values["level"], values["level"]
        if "bit" in values:
            return (1 - values["value"]) << values["bit"], values["value"] << values["bit"]
        expected = values["expected"] if "expected" in values else self._pattern(chunk, widths, kind)
        read = values["read"] if "read" in values else expected ^ values["mask"]
        if self.settings.cell_bits:
            return stuck_levels(read, (expected ^ read) & largest["level"].astype(kind), self.settings.cell_bits)
        return expected & ~read, ~expected & read

    def _pattern(self, chunk: Chunk, widths: Array, kind: type) -> Array:
        if (other := np.flatnonzero(widths != self.settings.word_bytes)).size:
            bits = 8 * widths[other[0]]
            raise self.settings.error(
                chunk.lines[other[0]], f"the word has {bits} bits. Give --word-bits {bits}, and a --pattern as wide"
            )
        return np.full(len(widths), self.settings.pattern, kind)


def stuck_levels(read: Array, wrong: Array, cell_bits: int) -> tuple[Array, Array]:
    """Return the masks of a crossbar's cells. One that has `wrong` bits is stuck at the level that was read."""
    failed = (wrong > 0).astype(read.dtype) * ((1 << cell_bits) - 1)
    return failed & ~read, failed & read
