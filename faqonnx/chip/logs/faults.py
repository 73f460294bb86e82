"""From a log's rows to the masks of stuck bits."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.chip.logs.columns import DATA_ROLES, PLACE_ROLES
from faqonnx.chip.logs.log import Fault, Log
from faqonnx.chip.logs.numbers import BadRow, NumberReader
from faqonnx.chip.logs.settings import AddressUnit, LogReading
from faqonnx.chip.written import Written

_REMEDIES = {"value": "Give 0 or 1", "level": "Check --cell-bits"}  # for a number that is too large


def read_masks(log: Log, reading: LogReading) -> Array:
    """Read a log's faults. Return the masks of the bits stuck at 0 and at 1, as uint8 [2, bytes]."""
    masks = np.zeros((2, log.settings.size), np.uint8)
    by_polarity = masks[0].data, masks[1].data  # a memoryview is quicker to index than an array
    for line, polarity, address, bits in _FaultReader(log, reading).stuck_bytes():
        if both := bits & by_polarity[1 - polarity][address]:
            earlier = _FaultReader(log, LogReading()).stuck_bytes()
            raise log.settings.error(
                next(first for first, _, other, its_bits in earlier if other == address and its_bits & both),
                f"a bit fails one way here and the other way by line {line}. It is not stuck, and no value is safe in it:"
                " retest the chip, or keep that word out of use",
            )
        by_polarity[polarity][address] |= bits
    return masks


class _FaultReader:
    """Turns a log's rows into stuck bytes, in one pass. It knows the buffer's range and the unit of addresses."""

    def __init__(self, log: Log, reading: LogReading) -> None:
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
        if settings.data_radix and log.roles and set(log.roles).isdisjoint(DATA_ROLES):
            raise InputError(f"{settings.path} gives no words of data, so --data-radix has no effect. Leave it out.")
        if settings.address_unit == "word" and "byteaddress" in log.roles:
            raise InputError(f"{settings.path} says that its addresses count bytes. Leave out --address-unit.")
        self.stated_unit = "byte" if "byteaddress" in log.roles else settings.address_unit or log.address_unit
        usual: AddressUnit = "word" if log.format == "table" or "row" in log.roles else "byte"
        self.unit = reading.address_unit = self.stated_unit or usual
        step = settings.word_bytes if self.unit == "word" else 1
        self.steps = {"address": step, "byteaddress": 1, "row": settings.columns, "column": step}  # in bytes
        self.places = {
            "address": range(settings.base, settings.base + settings.size // step),
            "byteaddress": range(settings.base, settings.base + settings.size),
            "row": range(settings.rows),
            "column": range(settings.columns // step),
        }
        self.numbers = NumberReader(log, reading, self.places)
        self.place_roles = [role for role in log.roles if role in PLACE_ROLES]

    def stuck_bytes(self) -> Iterator[tuple[int, int, int, int]]:
        """Yield the line, the polarity, the address and the stuck bits of each byte that has any."""
        settings, step, placing = self.settings, self.steps["address"], len(self.place_roles)
        read_word = lru_cache(4096)(self._word)  # the same few words make up most of a log
        patterns: dict[tuple[int, int], tuple[int, int]] = {}  # the AND and the OR of the words, by width and offset
        could_count_bytes = "address" in self.log.roles and not self.stated_unit and step > 1
        for line, cells in self.log.faults(self.reading):
            try:
                start = self._offset(self.place_roles[0], cells[0])
                if placing == 2:
                    start += self._offset("column", cells[1])
                width, expected, stuck = read_word(cells[placing:])
                if width > 1:
                    self._check_fit(start, width)
            except BadRow as problem:
                raise settings.error(line, str(problem)) from None
            could_count_bytes = could_count_bytes and not start // step % width
            if expected is not None and self.log.shows_patterns:  # it is taken as a pattern that all words were given
                common, united = patterns.get(key := (width, start % width), (expected, expected))
                patterns[key] = common & expected, united | expected
            for polarity, offset, bits in stuck:
                yield line, polarity, start + offset, bits
        if could_count_bytes and self.reading.rows_read:
            raise InputError(
                f"{settings.path}: every address is a multiple of {step}, so they may count bytes and"
                " not words. Say which with --address-unit byte or word."
            )
        if settings.pattern is not None:
            patterns[settings.word_bytes, 0] = settings.pattern, settings.pattern
        for (width, offset), words in patterns.items():
            for word in words:
                written = Written.of_pattern(word.to_bytes(width, settings.order))
                self.reading.written |= Written(np.roll(written.masks, offset, 1))

    def _offset(self, role: str, cell: str) -> int:
        """Return how many bytes into the buffer an address, a row or a column leads."""
        if (number := self.numbers.parse(cell, role)) not in (inside := self.places[role]):
            raise BadRow(
                f"the {role} {cell} is outside the buffer, which runs from {inside.start:#x} to {inside.stop - 1:#x}."
                " Check --rows, --columns and --word-bits. Give --base if the buffer starts elsewhere, and"
                " --address-unit byte if the addresses count bytes"
            )
        return (number - inside.start) * self.steps[role]

    def _check_fit(self, start: int, width: int) -> None:
        if start % width and self.unit == "byte" and not self.stated_unit:
            raise BadRow(
                "the address is no multiple of the word's width, so it may count words. Say which with"
                " --address-unit byte or word"
            )
        if start + width > self.settings.size:
            raise BadRow("the word ends outside the buffer. Check --rows, --columns and --word-bits")

    def _word(self, fault: Fault) -> tuple[int, int | None, list[tuple[int, int, int]]]:
        """Read a row's data. Return the word's width, any expected word, and each stuck byte's polarity, offset and bits."""
        cells = dict(zip(self.log.roles[len(self.place_roles) :], fault, strict=True))
        values = {role: self.numbers.parse(cell, role) for role, cell in cells.items()}
        width, levels = self._width(cells), (1 << (self.settings.cell_bits or 8)) - 1
        self.reading.word_bits = max(self.reading.word_bits, 8 * width)
        for role, value in values.items():
            if value > (largest := {"bit": 8 * width - 1, "value": 1, "level": levels}.get(role, 256**width - 1)):
                remedy = _REMEDIES.get(role, "Give the word's width with --word-bits, or check --data-radix")
                raise BadRow(f"the {role} {cells[role]} is above {largest}. {remedy}")
        if "level" in values:
            wrong, read = levels, values["level"]
        elif "bit" in values:
            wrong, read = 1 << values["bit"], values["value"] << values["bit"]
        elif "expected" not in values and width != self.settings.word_bytes:
            raise BadRow(f"the word has {8 * width} bits. Give --word-bits {8 * width}, and a --pattern as wide")
        else:
            expected = values.get("expected", self.settings.pattern or 0)
            read = values["read"] if "read" in values else expected ^ values["mask"]
            wrong = expected ^ read
            if self.settings.cell_bits:  # a crossbar's cell with any wrong bit is stuck at the level that was read
                wrong = levels if wrong & levels else 0
        stuck = [
            (polarity, offset, bits)
            for polarity, word in enumerate((wrong & ~read, wrong & read))
            for offset, bits in enumerate(word.to_bytes(width, self.settings.order))
            if bits
        ]
        # A list of stuck bits or levels is a test's conclusion: one that is stuck at 0 shows a test of ones, and the reverse.
        if self.settings.pattern is None and "expected" not in values:
            for polarity, _, _ in stuck:
                self.reading.written |= Written.everywhere("zeros" if polarity else "ones")
        return width, values.get("expected"), stuck

    def _width(self, cells: dict[str, str]) -> int:
        """Return the width of a row's word in bytes. A console shows it by its digits, and may mix several."""
        settings = self.settings
        digits = [self.numbers.hex_digits(cell, role) for role, cell in cells.items() if role in DATA_ROLES]
        if not digits or (settings.word_bits and (self.unit == "word" or self.log.format == "table")):
            return settings.word_bytes
        shown = 1 << (max(*digits, 2) - 1).bit_length() - 1  # the least power of two that holds them
        if self.unit == "word" and shown > 1:
            raise BadRow(
                f"the data has {max(digits)} digits, which is more than a byte. Give the word's width with"
                " --word-bits, and --address-unit byte if the addresses count bytes"
            )
        is_padded = set(digits) == {2 * shown}
        if settings.order == "big" and self.unit == "byte" and not (settings.word_bits or is_padded):
            raise BadRow("the digits do not show the word's width. Give it with --word-bits")
        # In a little-endian word, zeros in front move no byte.
        return shown if is_padded and settings.order == "little" else max(shown, settings.word_bytes)
