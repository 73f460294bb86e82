"""A dump written as hexadecimal text: plain digits, xxd, hexdump, od, U-Boot's md and Verilog's $readmemh."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.tables import read_lines
from faqonnx.base.weight import Array
from faqonnx.chip.logs.settings import ImportSettings, LogReading
from faqonnx.chip.logs.unread import UnreadLines

_HEX = "[0-9a-fA-F]"
_WITH_COLON = re.compile(rf"(?:0x)?({_HEX}{{4,16}}):\s+((?:0x)?{_HEX}+(?:\s(?:0x)?{_HEX}+)*)(?:(\s\s+)(.*))?")
_WITHOUT_COLON = re.compile(rf"({_HEX}{{6,16}})((?:\s+{_HEX}+)+)(?:\s+[|>].*)?")
_PLAIN = re.compile(r"[0-9a-fA-F@xX_,;\s]+")
_RECORD = re.compile(rf":{_HEX}{{10,}}|S\d{_HEX}{{8,}}")
_COMMENT = re.compile(r"/\*.*?\*/|//.*|#.*")
_MD_COMMAND = re.compile(r"\bmd(\.[bwlq])? ")
_AS_TEXT = bytes(byte if 32 <= byte < 127 else ord(".") for byte in range(256))
_WIDEST_WORD = 16  # digits; a longer run is a stream of bytes


@dataclass(frozen=True)
class _Line:
    """A line that starts with its address."""

    address: int
    groups: list[str]
    has_colon: bool
    gap: str = ""  # the spaces before the column of characters
    characters: str = ""

    @classmethod
    def parse(cls, text: str) -> "_Line | None":
        if match := _WITH_COLON.fullmatch(text):
            groups = match[2].replace("0x", "").split()
            return cls(int(match[1], 16), groups, has_colon=True, gap=match[3] or "", characters=match[4] or "")
        if (match := _WITHOUT_COLON.fullmatch(text)) and len(match[2].split()[0]) != len(match[1]):
            return cls(int(match[1], 16), match[2].split(), has_colon=False)
        return None


def looks_like_hex_text(settings: ImportSettings) -> bool:
    """Return whether most of the file's first lines are those of a dump.

    Bare digits could also be a table, so they count only with --pattern.
    """
    top = [text for text in _top(settings) if _COMMENT.sub("", text).strip("* ")]
    has_pattern = settings.pattern is not None
    alike = sum(
        bool(_Line.parse(text) or _RECORD.fullmatch(text) or (has_pattern and _PLAIN.fullmatch(_COMMENT.sub("", text))))
        for text in top
    )
    return bool(top) and 2 * alike >= len(top)


def read_hex_text(settings: ImportSettings, reading: LogReading) -> Array:
    """Return the buffer's bytes. The dump must give each of them, once and in order."""
    reading.format, reading.data_radix = "hex dump", 16
    top = _top(settings)
    if any(map(_RECORD.fullmatch, top)):
        raise InputError(
            f"{settings.path} holds Intel HEX or S-records. Make raw bytes of it with `objcopy -O binary`."
        )
    read = _read_addressed if any(map(_Line.parse, top)) else _read_plain
    content, width, reverse = read(settings, reading)
    if len(content) != settings.size or len(content) % width:
        skipped = f" Line {reading.skipped_lines[0]} was not read as data." if reading.skipped_lines else ""
        raise InputError(
            f"{settings.path} is hexadecimal text for {len(content):,} bytes, but the buffer has {settings.size:,}."
            f"{skipped} Check --rows and --columns. If it is a table of faults, name its columns with --fields."
        )
    reading.word_bits = 8 * width
    if width > 1:
        order = "last two digits are" if reverse else "first two digits are"
        reading.note(f"In each group of {2 * width} digits, the {order} taken as the byte at the lowest address.")
    words = np.frombuffer(content, np.uint8).reshape(-1, width)
    return (words[:, ::-1] if reverse else words).reshape(-1)


def _top(settings: ImportSettings) -> list[str]:
    return [text for _, text in islice(read_lines(settings.path), 200)]


def _read_addressed(settings: ImportSettings, reading: LogReading) -> tuple[bytearray, int, bool]:
    """Read lines that start with an address.

    Return the bytes as they are written, the width of their groups, and whether each group is to be reversed.
    """
    reading.address_radix, reading.address_unit = 16, "byte"
    content, previous, repeats = bytearray(), b"", False
    first, reverse, from_md, unread = None, None, False, UnreadLines(settings)
    for number, text in read_lines(settings.path):
        line = _Line.parse(text)
        if line is None and first and not first.has_colon and re.fullmatch(f"{_HEX}{{6,16}}", text):
            line = _Line(int(text, 16), [], has_colon=False)  # hexdump and od end with the length
        if text == "*":  # the line before repeats up to the next address
            repeats = True
        elif line is None:
            from_md = from_md or _MD_COMMAND.search(text) is not None
            unread.check(number, text, is_remark=True)
            reading.skip(number)
            continue
        else:
            first = first or line
            missing = line.address - settings.base - len(content)
            if repeats and previous and 0 < missing <= settings.size and not missing % len(previous):
                content += previous * (missing // len(previous))
            elif missing:
                remedy = (
                    "A line is missing, repeated or broken, or addresses are not hexadecimal"
                    if content
                    else "Give --base"
                )
                raise settings.error(
                    number, f"the address is {line.address:#x}, not {line.address - missing:#x}. {remedy}"
                )
            digits = len(first.groups[0])
            if digits % 2 or any(len(group) != digits for group in line.groups):
                raise settings.error(number, "the groups of digits are not whole words of one width. Mend the line")
            previous, repeats = bytes.fromhex("".join(line.groups)), False
            content += previous
            if reverse is None and digits > 2:
                reverse = _order_shown(line)
        reading.rows_read += 1
    unread.finish()
    assert first is not None  # the caller saw such a line
    width = len(first.groups[0]) // 2
    if reverse is None:
        like_xxd = first.has_colon and not first.address and len(first.gap) != 4 and not from_md
        reverse = _usual_order(settings, width, like_xxd=like_xxd, has_characters=bool(first.characters))
    return content, width, reverse


def _usual_order(settings: ImportSettings, width: int, *, like_xxd: bool, has_characters: bool) -> bool:
    """Decide whether to reverse the groups, if the dump does not show it.

    xxd writes bytes in order, and other tools write words.
    """
    if like_xxd and width == 2:
        return False
    if like_xxd and has_characters and width > 2 and not (settings.byte_order or settings.word_bits):
        raise InputError(
            f"{settings.path}: its groups of {2 * width} digits may be words, as from md or xxd -e, or bytes in order,"
            " as from xxd -g. Give --byte-order little for little-endian words, or big for bytes in order."
        )
    return settings.order == "little"


def _order_shown(line: _Line) -> bool | None:
    """Return whether the column of characters shows the groups to be reversed, or None if it fits both orders."""
    groups = [bytes.fromhex(group).translate(_AS_TEXT).decode() for group in line.groups]
    forward, backward = ("".join(group[::step] for group in groups).strip() == line.characters for step in (1, -1))
    return None if forward == backward else backward


def _read_plain(settings: ImportSettings, reading: LogReading) -> tuple[bytearray, int, bool]:
    """Read digits without addresses, and return what `_read_addressed` does.

    In a $readmemh file, @ gives the number of the next word.
    """
    content, digits = bytearray(), 0
    is_verilog, is_stream = settings.path.suffix.lower() in (".mem", ".vmem", ".memh"), False
    for number, tokens in _plain_lines(settings, reading):
        for token in tokens:
            if not re.fullmatch(f"@?{_HEX}+", token):
                raise settings.error(number, f"'{token[:40]}' is no hexadecimal number. Mend it, or dump it again")
            if token.startswith("@"):
                is_verilog, reading.address_radix, reading.address_unit = True, 16, "word"
                if int(token[1:], 16) != (due := settings.base + 2 * len(content) // (digits or 1)):
                    raise settings.error(
                        number, f"the address is {token}, not @{due:x}. Dump every word, or give --base"
                    )
                continue
            if not digits:
                is_stream = len(token) > _WIDEST_WORD and not is_verilog
                digits = 2 if is_stream else len(token) + len(token) % 2
            if len(token) % 2 if is_stream else len(token) != digits:
                raise settings.error(number, f"'{token[:40]}' is not made of whole words of {digits} digits. Mend it")
            content += bytes.fromhex(token)
    if is_stream and reading.rows_read > 1:
        reading.note("Each line is taken as bytes in order. If it is one wide word of $readmemh, name the file .mem.")
    return content, digits // 2 or 1, settings.order == "little"


def _plain_lines(settings: ImportSettings, reading: LogReading) -> Iterator[tuple[int, list[str]]]:
    """Yield the numbers on each line. If a skipped line held data, the check of the dump's size will refuse the file."""
    in_comment, unread = False, UnreadLines(settings)
    for number, whole in read_lines(settings.path):
        text, opened, _ = _COMMENT.sub(" ", "/*" * in_comment + whole).partition("/*")
        in_comment = bool(opened)
        if text.strip() and _PLAIN.fullmatch(text):
            reading.rows_read += 1
            yield number, re.sub(r"\b0[xX]|_", "", re.sub("[,;]", " ", text)).split()
        else:
            unread.check(number, whole, is_remark=True)
            reading.skip(number)
    unread.finish()
