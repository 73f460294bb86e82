"""A dump of the whole buffer, as it was read back after one pattern was written everywhere."""

import codecs

import numpy as np

from faqonnx.base.errors import InputError, blame
from faqonnx.base.weight import Array
from faqonnx.chip.logs.hextext import read_hex_text
from faqonnx.chip.logs.settings import ImportSettings, LogReading
from faqonnx.chip.written import Written

_SAMPLE_BYTES = 1 << 16
_TEXT_BYTES = bytes(range(32, 127)) + b"\t\r\n"


def read_dump(settings: ImportSettings, reading: LogReading) -> Array:
    """Compare a dump with the pattern. Return the masks of the bits stuck at 0 and at 1, stacked as uint8."""
    path, pattern = settings.path, settings.pattern
    if pattern is None:
        raise InputError(f"{path} is a dump. Give the word that was written with --pattern, such as 0x55.")
    with blame(f"Cannot read {path}", "Check the path.", OSError):
        if _is_text(settings, pattern):
            content = read_hex_text(settings, reading)
        elif (size := path.stat().st_size) != settings.size:
            raise InputError(
                f"{path} has {size:,} bytes, but the buffer has {settings.size:,}. Check --rows and --columns."
            )
        else:
            reading.format, reading.word_bits = "raw dump", 8 * settings.word_bytes
            content = np.fromfile(path, np.uint8)
    # A pattern of one byte is in every byte. A wider one is a word, whose width the digits may show.
    word_bits = settings.word_bits or (reading.word_bits if pattern > 0xFF else 8)
    settings.require_pattern_within(word_bits)
    expected = np.frombuffer(pattern.to_bytes(word_bits // 8, settings.order), np.uint8)
    reading.written = Written.of_pattern(expected.tobytes())
    read = content.reshape(-1, len(expected))
    wrong = read ^ expected
    if (share := np.bitwise_count(wrong).sum() / (8 * settings.size)) > 0.5:
        raise InputError(
            f"{share:.0%} of the bits in {path} differ from the pattern {pattern:#0{2 + word_bits // 4}x}, which is more"
            " than chance would give. Check --pattern and --word-bits, and that the memory was written."
        )
    if settings.cell_bits:  # a crossbar's cell with any wrong bit is stuck at the level that was read
        wrong = (wrong > 0) * np.uint8((1 << settings.cell_bits) - 1)
    return np.stack([wrong & ~read, wrong & read])


def _is_text(settings: ImportSettings, pattern: int) -> bool:
    """Return whether a dump is text, whatever its file name.

    Raw bytes may be letters too, as 0x55 is, but then most of them are the pattern's.
    """
    with settings.path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    if sample.startswith(codecs.BOM_UTF16_LE) and not any(sample[3::2]) and _is_ascii_text(sample[2::2]):
        raise InputError(f"{settings.path} is text in UTF-16. Save it as UTF-8.")
    if not _is_ascii_text(sample.removeprefix(codecs.BOM_UTF8)):
        return False
    word = pattern.to_bytes(max(settings.word_bytes, (pattern.bit_length() + 7) // 8))
    mostly_pattern = 2 * len(sample.translate(None, word)) < len(sample)
    fits = settings.path.stat().st_size == settings.size
    return not (mostly_pattern and (fits or b"\n" not in sample))


def _is_ascii_text(sample: bytes) -> bool:
    """Return whether nearly all of these bytes are printable. A capture of a serial line may hold a few that are not."""
    return 100 * len(sample.translate(None, _TEXT_BYTES)) < len(sample)
