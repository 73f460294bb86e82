"""From a memory tester's log or dump to a fault map."""

from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

from faqonnx.base.errors import InputError, listing
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.tables import read_lines
from faqonnx.base.text import split_list
from faqonnx.chip.logs.conditions import MOST_VOLTAGES, in_volts
from faqonnx.chip.logs.console import find_console_log
from faqonnx.chip.logs.dump import read_dump
from faqonnx.chip.logs.faults import read_masks
from faqonnx.chip.logs.hextext import looks_like_hex_text
from faqonnx.chip.logs.log import Log
from faqonnx.chip.logs.settings import ImportedFaultMap, ImportOptions, ImportSettings, LogReading
from faqonnx.chip.logs.table import find_table, no_columns
from faqonnx.chip.logs.unread import UnreadLines
from faqonnx.chip.written import Written


@public(ImportOptions)
def import_faultmap(log: PathLike, rows: int, columns: int, **options: Any) -> ImportedFaultMap:
    """Read a table of faults, a console's log or a dump, for a buffer of `rows` by `columns` bytes.

    The `options` are those of `faultmap import`. A line that holds no fault and is not known to be harmless stops the
    import. The map records the values that the log shows to have been written, and its `reading` says how it was read.
    """
    settings = _settings(log, rows, columns, options)
    reading, stated_values = LogReading(word_bits=8 * settings.word_bytes), Written.everywhere(settings.tested)
    found, volts = _find_log(settings), in_volts(settings.voltage or "")
    settings.require_pattern_within(settings.word_bits or (8 if found else 64))
    if settings.voltage is not None and not found and not volts:
        raise InputError(f"{log} is a dump, which states no voltage. Give --voltage as a number, or leave it out.")
    if found and volts and not _states_a_voltage(found):
        found = replace(found, settings=replace(settings, voltage=None))
    stuck0, stuck1 = (read_masks(found, reading) if found else read_dump(settings, reading)).reshape(2, rows, columns)
    _refuse_unused(settings, reading)
    stated = {in_volts(value) for values in reading.voltages.values() for value in values}
    if not volts and len(stated - {None}) > 1 and settings.voltage != "all":
        reading.note(
            "The log states several voltages, so the map is marked with none. Give the supply's with --voltage."
        )
    volts = volts or (stated.pop() if len(stated) == 1 else None)
    written = reading.written | stated_values
    return ImportedFaultMap(
        stuck0, stuck1, settings.chip_id, voltage=volts, cell_bits=settings.cell_bits, written=written, reading=reading
    )


@public(ImportOptions)
def import_faultmaps(log: PathLike, rows: int, columns: int, **options: Any) -> list[ImportedFaultMap]:
    """Split a log by its voltage, and return a map for each, the lowest first. The `options` are `import_faultmap`'s.

    The maps share a `chip_id`, which by default is the log's name, so that `fleet` knows them for one chip.
    """
    options["chip_id"], whole = options.get("chip_id") or Path(log).stem, LogReading()
    if found := _find_log(_settings(log, rows, columns, options | {"voltage": "all"})):
        deque(found.faults(whole), maxlen=0)  # read to its end, for the voltages
    supplies = whole.voltages
    varying = [values for values in supplies.values() if len(set(map(in_volts, values))) > 1] or list(supplies.values())
    by_volts = {in_volts(value): value for values in varying for value in values}
    if "" in supplies or None in by_volts or not 0 < len(by_volts) <= MOST_VOLTAGES or len(varying) > 1:
        stated = "; ".join(f"{name}: {listing(values)}" for name, values in supplies.items() if name) or "none"
        raise InputError(
            f"{log} can be split only if each fault has a voltage, of one supply and of up to {MOST_VOLTAGES} values. It states"
            f" {stated}{', and has faults without any' * ('' in supplies)}. Import each with --voltage VALUE."
        )
    voltages = [by_volts[volts] for volts in sorted(filter(None, by_volts))]
    maps = [import_faultmap(log, rows, columns, **options | {"voltage": voltage}) for voltage in voltages]
    maps[-1].reading.note("A voltage at which no bit failed has no row in a log, and so gets no map.")
    return maps


def _settings(log: PathLike, rows: int, columns: int, options: dict[str, Any]) -> ImportSettings:
    """A caller may give the fields as one string, a lone pattern to skip, and the voltage as a number."""
    skip, voltage = options.get("skip"), options.get("voltage")
    uniform = {
        "fields": split_list(options.get("fields") or ()),
        "skip": [skip] if isinstance(skip, str) else skip,
        "voltage": None if voltage is None else str(voltage).lower(),
    }
    return ImportSettings.among(options | uniform | {"path": Path(log), "rows": rows, "columns": columns})


def _states_a_voltage(log: Log) -> bool:
    reading = LogReading()
    faults = replace(log, settings=replace(log.settings, voltage="all")).faults(reading)
    return any(any(reading.voltages) for _ in faults)  # faults without a voltage are listed under an empty name


def _refuse_unused(settings: ImportSettings, reading: LogReading) -> None:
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
        "--byte-order": settings.byte_order
        and not settings.word_bits
        and reading.word_bits == 8
        and (is_dump or reading.address_unit == "word"),
    }
    if option := next((name for name, is_unused in unused.items() if is_unused), None):
        raise InputError(
            f"{option} has no effect on {settings.path}, a {reading.format} in words of {reading.word_bits} bits. Leave it out."
        )


def _find_log(settings: ImportSettings) -> Log | None:
    """Return the file as a list of faults, or None if it is a dump."""
    if settings.dump or settings.path.suffix.lower() == ".bin":
        return None
    refusal = None
    try:
        if table := find_table(settings):
            return table
    except InputError as error:  # a dump's long lines and a console's stray quotes are not CSV
        if settings.fields:
            raise
        refusal = error
    if looks_like_hex_text(settings):
        return None
    if console := find_console_log(settings):
        return console
    if refusal:
        raise refusal
    unread = UnreadLines(settings)
    for line, text in read_lines(settings.path):  # a failure in an unknown format is named by its line
        unread.check(line, text, is_remark=True)
    raise no_columns(settings, "read as text, it has no heading and no labelled line that says")
