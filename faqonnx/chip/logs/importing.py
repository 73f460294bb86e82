"""From a memory tester's log or dump to a fault map."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from faqonnx.base.errors import InputError, blame, listing
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.tables import read_lines
from faqonnx.base.text import split_list
from faqonnx.chip.faultmap import check_buffer
from faqonnx.chip.logs.conditions import MOST_VOLTAGES, in_volts
from faqonnx.chip.logs.console import ConsoleLog
from faqonnx.chip.logs.dump import pattern_too_wide, read_dump
from faqonnx.chip.logs.faults import read_masks, stuck_levels
from faqonnx.chip.logs.hextext import looks_like_hex_text
from faqonnx.chip.logs.records import AddressUnit, ByteOrder, ImportedFaultMap, ImportSettings, Log, Reading, ReadWord
from faqonnx.chip.logs.table import TableLog, no_columns
from faqonnx.chip.logs.unread import UnreadLines
from faqonnx.chip.written import Tested, Written


@public()
def import_faultmap(
    log: PathLike,
    rows: int,
    columns: int,
    *,
    fields: str | Sequence[str] = (),
    word_bits: int | None = None,
    byte_order: ByteOrder | None = None,
    pattern: int | None = None,
    dump: bool = False,
    base: int = 0,
    address_unit: AddressUnit | None = None,
    address_radix: int | None = None,
    data_radix: int | None = None,
    voltage: str | float | None = None,
    cell_bits: int | None = None,
    read_word: ReadWord | None = None,
    skip: str | Sequence[str] = (),
    tested: Tested | None = None,
    chip_id: str | None = None,
) -> ImportedFaultMap:
    """Read a table of faults, a console's log or a dump. The map's `reading` says how it was read.

    `rows` and `columns` give the buffer in bytes, and `base` is the log's address of its first byte. `pattern` is the
    word that was written everywhere, for a dump or for a log that does not say. If the log has several voltages,
    `voltage` chooses one, or is "all". A dump, or a log that states none, is just marked with it. With `cell_bits`,
    each byte is a crossbar's cell, and a fault is the level that it is stuck at.

    `read_word` says which of two words without labels was read. A line that holds no fault and is not known to be
    harmless stops the import, unless one of the regular expressions in `skip` matches it.

    The map records the values that the log shows to have been written. `tested` states that zeros, ones or both were
    written to every bit, or cannot fail.
    """
    settings = ImportSettings(
        path=Path(log),
        rows=rows,
        columns=columns,
        fields=split_list(fields),
        word_bits=word_bits,
        byte_order=byte_order or "little",
        byte_order_given=byte_order is not None,
        pattern=pattern,
        base=base,
        address_unit=address_unit,
        address_radix=address_radix,
        data_radix=data_radix,
        voltage=None if voltage is None else str(voltage).lower(),
        cell_bits=cell_bits,
        read_word=read_word,
        skip=_as_tuple(skip),
    )
    _check(settings)
    reading, stated_values = Reading(word_bits=word_bits or 8), Written.everywhere(tested)
    found = None if dump or settings.path.suffix.lower() == ".bin" else _find_log(settings)
    if pattern is not None and pattern >> (bits := word_bits or (8 if found else 64)):
        raise pattern_too_wide(pattern, bits)
    volts = in_volts(settings.voltage or "")
    if voltage is not None and not found and not volts:
        raise InputError(
            f"{settings.path} is a dump, which states no voltage. Give --voltage as a number, or leave it out."
        )
    if found and volts and not any(_stated_voltages(found, enough=any)):
        found = _find_log(replace(settings, voltage=None))
    stuck0, stuck1 = (read_masks(found, reading) if found else read_dump(settings, reading)).reshape(2, rows, columns)
    _refuse_unused(settings, reading)
    if cell_bits and not found:
        stuck0, stuck1 = stuck_levels((pattern or 0) % 256 & ~stuck0 | stuck1, stuck0 | stuck1, cell_bits)
    stated = {in_volts(value) for values in reading.voltages.values() for value in values}
    if not volts and len(stated - {None}) > 1 and voltage != "all":
        reading.note(
            "The log states several voltages, so the map is marked with none. Give the supply's with --voltage."
        )
    volts = volts or (stated.pop() if len(stated) == 1 else None)
    written = reading.written | stated_values
    return ImportedFaultMap(
        stuck0, stuck1, chip_id, voltage=volts, cell_bits=cell_bits, written=written, reading=reading
    )


def import_faultmaps(log: PathLike, rows: int, columns: int, **options: Any) -> list[ImportedFaultMap]:
    """Split a log by its voltage, and return a map for each, the lowest first. The `options` are `import_faultmap`'s.

    The maps share a `chip_id`, which by default is the log's name, so that `fleet` knows them for one chip.
    """
    options["chip_id"], fields = options.get("chip_id") or Path(log).stem, split_list(options.get("fields", ()))
    names = ("pattern", "read_word", "base", "word_bits", "address_unit", "address_radix")
    stated_by_user: dict[str, Any] = {name: options[name] for name in names if name in options}
    settings = ImportSettings(
        Path(log), rows, columns, fields, skip=_as_tuple(options.get("skip", ())), **stated_by_user
    )
    _check(settings)
    found = None if options.get("dump") else _find_log(settings)
    supplies = _stated_voltages(found, enough=lambda _: False) if found else {}
    varying = [values for values in supplies.values() if len(set(map(in_volts, values))) > 1] or list(supplies.values())
    by_volts = {in_volts(value): value for values in varying for value in values}
    if "" in supplies or None in by_volts or not 0 < len(by_volts) <= MOST_VOLTAGES or len(varying) > 1:
        stated = "; ".join(f"{name}: {listing(values)}" for name, values in supplies.items() if name) or "none"
        raise InputError(
            f"{log} can be split only if each fault has a voltage, of one supply and of up to {MOST_VOLTAGES} values. It states"
            f" {stated}{', and has faults without any' * ('' in supplies)}. Import each with --voltage VALUE."
        )
    maps = []
    for volts in sorted(filter(None, by_volts)):
        options["voltage"] = by_volts[volts]
        maps.append(import_faultmap(log, rows, columns, **options))
    maps[-1].reading.note("A voltage at which no bit failed has no row in a log, and so gets no map.")
    return maps


def _stated_voltages(log: Log, enough: Callable[[dict[str, list[str]]], bool]) -> dict[str, list[str]]:
    """Return the voltages at the log's faults by their supply's name, which is empty for none. It reads until `enough`."""
    reading, whole = Reading(), _find_log(replace(log.settings, voltage="all"))
    assert whole
    for _ in whole.rows(reading):
        if enough(reading.voltages):
            break
    return reading.voltages


def _check(settings: ImportSettings) -> None:
    check_buffer(settings.rows, settings.columns)
    if (
        settings.word_bits not in (None, *range(8, 65, 8))
        or settings.size % settings.word_bytes
        or settings.byte_order not in ("little", "big")
    ):
        raise InputError(
            "Give a word of 8, 16, ... or 64 bits that divides the buffer, and little or big as the byte order."
        )
    if settings.cell_bits is not None and (not 0 < settings.cell_bits <= 4 or settings.word_bytes > 1):
        raise InputError("Give cells of 1 to 4 bits. Each is one byte of the map, so leave out --word-bits.")
    if not 0 <= settings.base < 1 << 64 or settings.address_unit not in (None, "byte", "word"):
        raise InputError("Give a base from 0 to 2^64 - 1, and byte or word as the unit of addresses.")
    if not {settings.address_radix, settings.data_radix} <= {None, 2, 10, 16}:
        raise InputError("Give 2, 10 or 16 as a radix.")
    if settings.read_word not in (None, "first", "second"):
        raise InputError("Give first or second as the word that was read.")
    for pattern in settings.skip:
        with blame(f"--skip {pattern} is no regular expression", "Put a backslash before ( [ * + and ?.", re.error):
            re.compile(pattern)
        if re.search(pattern, ""):
            raise InputError(f"--skip '{pattern}' matches every line. Give some words of the lines that are harmless.")


def _refuse_unused(settings: ImportSettings, reading: Reading) -> None:
    """Refuse the options that a file of this format has no use for. One script may still serve a whole lot's logs."""
    is_dump, is_raw = reading.format.endswith("dump"), reading.format == "raw dump"
    unused = {
        "--fields": is_dump and settings.fields,
        "--address-radix": is_dump and settings.address_radix,
        "--data-radix": is_dump and settings.data_radix,
        "--address-unit": is_dump and settings.address_unit,
        "--base": is_dump and settings.base and not reading.address_radix,
        "--skip": is_raw and settings.skip,
        "--read-word": settings.read_word and reading.format != "console log",
        "--byte-order": settings.byte_order_given
        and not settings.word_bits
        and reading.word_bits == 8
        and (is_dump or reading.address_unit == "word"),
    }
    if option := next((name for name, is_unused in unused.items() if is_unused), None):
        raise InputError(
            f"{option} has no effect on {settings.path}, a {reading.format} in words of {reading.word_bits} bits. Leave it out."
        )


def _as_tuple(patterns: str | Sequence[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def _find_log(settings: ImportSettings) -> Log | None:
    """Return the file as a list of faults, or None if it is a dump in hexadecimal text."""
    refusal = None
    try:
        if table := TableLog.find(settings):
            return table
    except InputError as error:  # a dump's long lines and a console's stray quotes are not CSV
        if settings.fields:
            raise
        refusal = error
    if looks_like_hex_text(settings):
        return None
    if console := ConsoleLog.find(settings):
        return console
    if refusal:
        raise refusal
    unread = UnreadLines(settings)
    for line, text in read_lines(settings.path):  # a failure in an unknown format is named by its line
        unread.check(line, text, is_remark=True)
    raise no_columns(settings, "read as text, it has no heading and no labelled line that says")
