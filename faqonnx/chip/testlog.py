"""From a memory tester's log to a fault map."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from faqonnx.chip.faultmap import FaultMap, check_buffer
from faqonnx.chip.logtable import LogTable
from faqonnx.errors import InputError, blame
from faqonnx.files import PathLike
from faqonnx.text import split_list
from faqonnx.weight import Array

ByteOrder = Literal["little", "big"]


def import_faultmap(
    log: PathLike,
    rows: int,
    columns: int,
    *,
    fields: str | Sequence[str] = (),
    word_bits: int = 8,
    byte_order: ByteOrder = "little",
    pattern: int | None = None,
    dump: bool = False,
    address_radix: int | None = None,
    data_radix: int | None = None,
    chip_id: str | None = None,
) -> FaultMap:
    """`rows` and `columns` are the buffer's, in bytes. Addresses count words. `pattern` is the word that was written
    everywhere, for a raw `dump` or for a log that has no column for it."""
    check_buffer(rows, columns)
    path, width, size = Path(log), word_bits // 8, rows * columns
    if word_bits not in range(8, 65, 8) or size % width or byte_order not in ("little", "big"):
        raise InputError(
            "Give a word of 8, 16, ... or 64 bits that divides the buffer, and little or big as the byte order."
        )
    if pattern is not None and not 0 <= pattern < 1 << word_bits:
        raise InputError(
            f"The pattern {pattern:#x} does not fit a word of {word_bits} bits. Mend --pattern or --word-bits."
        )
    if dump or path.suffix.lower() == ".bin":
        masks = _from_dump(path, size, None if pattern is None else pattern.to_bytes(width, byte_order))
    else:
        table = LogTable.read(path, split_list(fields), pattern is not None)
        numbers = table.numbers(word_bits, address_radix, data_radix)
        starts = _byte_addresses(table, numbers, rows, columns, width)
        masks = _spread(table, starts, _stuck_words(table, numbers, word_bits, pattern), size, width, byte_order)
    return FaultMap(masks[0].reshape(rows, columns), masks[1].reshape(rows, columns), chip_id)


def _from_dump(path: Path, size: int, word: bytes | None) -> Array:
    if word is None:
        raise InputError(f"{path} is a raw dump. Give the word that was written with --pattern, such as 0x55.")
    with blame(f"Cannot read {path}", "Check the path.", OSError):
        if path.stat().st_size != size:
            raise InputError(
                f"{path} has {path.stat().st_size:,} bytes, but the buffer has {size:,}. Check --rows and --columns."
            )
        read = np.fromfile(path, np.uint8).reshape(-1, len(word))
    expected = np.frombuffer(word, np.uint8)
    return np.stack([expected & ~read, ~expected & read])


def _byte_addresses(table: LogTable, numbers: dict[str, Array], rows: int, columns: int, width: int) -> Array:
    limits = {
        "address": rows * columns // width,
        "byteaddress": rows * columns - width + 1,
        "row": rows,
        "column": columns // width,
    }
    steps = {"address": width, "byteaddress": 1, "row": columns, "column": width}
    starts = np.zeros(len(table.lines), np.int64)
    for role in limits.keys() & numbers.keys():
        if (outside := np.flatnonzero(numbers[role] >= limits[role])).size:
            raise table.fail(
                outside[0],
                f"the {role} {table.cells[role][outside[0]]} is outside the buffer, where the last is {limits[role] - 1}."
                " Check --rows, --columns and --word-bits; if addresses count bytes, call the column byteaddress in --fields",
            )
        starts += numbers[role].astype(np.int64) * steps[role]
    return starts


def _stuck_words(table: LogTable, numbers: dict[str, Array], word_bits: int, pattern: int | None) -> Array:
    """[2, rows]: the bits of each row's word that are stuck at 0, and at 1."""
    word = (1 << word_bits) - 1
    for role, most in {"bit": word_bits - 1, "value": 1, "read": word, "expected": word, "mask": word}.items():
        if role in numbers and (large := np.flatnonzero(numbers[role] > most)).size:
            remedy = (
                "Give 0 or 1" if role == "value" else "Give the word's width with --word-bits, or check --data-radix"
            )
            raise table.fail(large[0], f"the {role} {table.cells[role][large[0]]} is above {most}. {remedy}")
    if "bit" in numbers:
        return np.asarray(np.stack([1 - numbers["value"], numbers["value"]]) << numbers["bit"])
    if pattern is not None and "expected" in numbers:
        raise InputError(f"{table.path} has a column of expected values. Leave out --pattern.")
    expected = numbers.get("expected", np.uint64(pattern or 0))
    read = numbers["read"] if "read" in numbers else expected ^ numbers["mask"]
    return np.stack([expected & ~read, ~expected & read])


def _spread(table: LogTable, starts: Array, words: Array, size: int, width: int, byte_order: ByteOrder) -> Array:
    places = np.arange(width)[:: 1 if byte_order == "little" else -1]
    addresses = starts[:, None] + np.arange(width)
    stuck = words.astype("<u8")[..., None].view(np.uint8)[..., places]
    masks = np.zeros((2, size), np.uint8)
    for mask, bits in zip(masks, stuck, strict=True):
        np.bitwise_or.at(mask, addresses, bits)
    clashing = (stuck[0] & masks[1][addresses] | stuck[1] & masks[0][addresses]).any(1)
    if clashing.any():
        first = int(np.argmax(clashing))
        other = table.lines[np.flatnonzero(clashing & (np.abs(starts - starts[first]) < width))[-1]]
        raise table.fail(
            first,
            f"a bit fails one way here and the other way by line {other}. It is not stuck, and no value is safe in it:"
            " retest the chip, or keep that word out of use",
        )
    return masks
