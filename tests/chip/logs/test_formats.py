import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from faqonnx import FaultMap, InputError, generate_faultmap, import_faultmap

FAULTS = [{0x124: 0x04}, {0xA39: 0x01}]  # by polarity and byte
MEMTEST = "2031-02-03 08:00:01 - [MEM ERROR - Data] Test: 6, CPU: 1, Address: {}, Expected: {}, Actual: {}\n"
STRESS = (
    "Hardware Error: miscompare on CPU 2(0xF) at {0:#x}({1:#x}:DIMM Unknown): read:0x{2}, reread:0x{2} expected:0x{3}\n"
)
UBOOT = "Mem error @ 0x00000124: found FFFFFFFB, expected FFFFFFFF\n"


@pytest.fixture
def imported(tmp_path):
    def read(text, name="log.txt", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return import_faultmap(tmp_path / name, options.pop("rows", 16), 256, **options)

    return read


def faults(chip):
    return [{int(at): int(mask.flat[at]) for at in np.flatnonzero(mask)} for mask in (chip.stuck0, chip.stuck1)]


CONSOLES = {
    "memtest86": "Running test #6\n" + MEMTEST.format("124", "FFFFFFFF", "FFFFFFFB") + MEMTEST.format("A38", "0" * 8, "00000100"),
    "mixed widths": MEMTEST.format("120", "F" * 16, "FFFFFFFBFFFFFFFF") + MEMTEST.format("A30", "0" * 32, f"{1 << 72:032X}"),
    "memtest86+": "pCPU  Pass  Test  Failing Address        Expected  Found     Err Bits\n"
    "\x1b[33m  0      0    3   000000000124 (0KB)  ffffffff  fffffffb  00000004  1\n"
    "  0      0    3   000000000a38 (2KB)  00000000  00000100  00000100  2\n",
    "u-boot": '=> echo "go\n=> mtest 0 1000\nPattern FFFFFFFF  Writing...  \b\bReading...\r\n' + UBOOT
    + "FAILURE (read/write): @ 0x00000a38: expected 0x00000000, actual 0x00000100)\nTested 1 iteration(s) with 2 errors.",
    "stressapptest": "Report Error: miscompare : DIMM Unknown : 1 : 7s\n"
    + STRESS.format(0x7F5120, 0x124, "fffffffbffffffff", "f" * 16)
    + STRESS.format(0x7F5A38, 0xA39, f"{0x100:016x}", "0" * 16) + "Stats: Found 2 hardware incidents",
    "own labels": "boot\n" * 300 + "FAIL addr=0x124 exp=0xFF got=0xFB\nFAIL got=0x0100 exp=0x0000 addr=0xa38",
    "bits": "row 0x1 col 0x24 bit 2 stuck at 0\nrow 0xa col 0x39 bit 0 stuck at 1",
}  # fmt: skip


@pytest.mark.parametrize("name", CONSOLES)
def test_a_console_log_gives_its_faults(imported, name):
    chip = imported(CONSOLES[name])
    assert (faults(chip), chip.reading.rows_read, chip.reading.address_radix) == (FAULTS, 2, 16)


def test_a_known_testers_numbers_are_hexadecimal_and_never_a_heading(imported):
    line = MEMTEST.format("124", "00000000", "00000100")
    assert faults(imported(line)) == faults(imported(line, word_bits=64)) == [{}, {0x125: 1}]
    assert faults(imported(line, byte_order="big")) == [{}, {0x126: 1}]
    assert faults(imported("Testing 0 ... 1000:\nTested 1 iteration(s) with 0 errors.")) == [{}, {}]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("stage,address,read,expected\nEnd of life,0x124,0xFB,0xFF\nTotal dose,0xA39,0x01,0x00\nTotal,2", {}),
        ("fail,address,read,expected\n#1,0x124,0xFB,0xFF\n#2,0xA39,0x01,0x00\n# done", {}),
        ("#,address,read,expected,note\n1,0x124,0xFB,0xFF\n2,0xA39,0x01,0x00", {}),
        ("---,0x124,0xFB,0xFF\n//,0xA39,0x01,0x00", {"fields": "-,address,read,expected"}),
        ("address,bit,value\n0x124,2,0\n#0x125,2,0\n0xA39,0,1", {}),
        ("byteaddress,read,expected\n0x40000124,0xfffffffb,0xffffffff\n0x40000a38,0x00000100,0x00000000", {"base": 1 << 30}),
        ("address,bit,value\n0x1124,2,0\n0x1a38,8,1", {"base": 0x1000, "word_bits": 32, "address_unit": "byte"}),
        ("vdd,address,bit,value\nV,,-,-\n0.8,0x124,2,0\n0.8,0xA39,0,1", {}),
        ("address,bit,value\n292,2,0\n2617,0,1", {}),  # 0x2617 is outside the buffer
        ("vdd,address,bit,value\n0.8,0x124,2,0\n0.7,0x5,0,0\n0.80,0xA39,0,1", {"voltage": 0.8}),
        ("vdd,address,bit,value\n0.8,0x124,2,0\n0.7,0xA39,0,1", {"voltage": "all"}),
    ],
)  # fmt: skip
def test_every_row_that_parses_is_read(imported, text, options):
    chip = imported(text, **options)
    assert (faults(chip), chip.reading.rows_read) == (FAULTS, 2)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("address,bit,value\n124,2,0", {}, "--address-radix"),
        ("row,col,bit,value\n1,24,2,0", {}, "--address-radix"),
        ("FAIL addr=124 exp=0xFF got=0xFB", {}, "--address-radix"),
        ("FAIL addr=0x49 exp=0xFFFFFFFF got=0xFFFFFFFB", {}, "--address-unit"),
        ("address,bit,value\n0x1124,2,0", {"base": 0x1000, "word_bits": 32}, "--address-unit"),
        ("address,bit,value\n0x124,2,0", {"base": 0x1000}, "line 2.*outside"),
        ("address,read,expected\n0x49,0x00000004,0x00000000", {}, "--word-bits"),
        ("stage,address,read,expected\nEnd of life,0x12Z,0xFB,0xFF", {}, "line 2.*not a whole number"),
        ("0x1,0x2,0x3\naddress,read,expected\n0x124,0xFB,0xFF", {}, "line 1.*above the heading"),
        ("address,read,expected\n0x1,0x2,0x3\n# address,expected,read\n0x2,0x2,0x3", {}, "line 3.*other columns"),
        ('address,bit,value,note\n0x1,2,0,"weak\n0x2,2,0\n', {}, "line 2.*quote"),
        ("Vdd (mV),address,bit,value\n800,0x1,2,0\n700,0x2,2,0", {}, "line 3.*from 800 to 700.*--voltage"),
        ("voltage,address,bit,value\n0.8,0x1,2,0\n0.7,0x2,2,0", {"fields": "-,address,bit,value"}, "--voltage"),
        ("vdd,address,bit,value\n0.8,0x1,2,0", {"voltage": 800}, "no fault at a voltage of 800"),
        ("address,bit,value\n# VDD = 0.8\n0x1,2,0\n# VDD = 0.7\n0x2,2,0", {}, "--voltage"),
        (f"vcc=0.8\n{UBOOT}vcc=0.7\n{UBOOT}", {}, "--voltage"),
        (UBOOT + "Mem error @ 0x00000A38: found 000", {}, "line 2.*cut short"),
        (UBOOT + "Mem error @ 0x00000A38: found 00000100, expected 000", {}, "line 2.*cut short"),
        (UBOOT + "Tested 1 iteration(s) with 9 errors.", {}, "counted 9 errors, but the log lists 1"),
        ("FAILURE: Address bit stuck high @ 0x00000010: expected 0xaaaaaaaa, actual 0x55555555", {}, "address or data line"),
        (STRESS.format(0x7F5120, 0, "1" * 16, "0" * 16), {}, "physical address"),
        ("Booting\nTesting", {"fields": "address,bit,value"}, "no row that fits"),
        ("stage address bit value\nFresh 0x1 2 0\nEnd of life 0x2 2 0", {}, "line 3.*quotes"),
        ("00000000: fffffffb ffffffff  ........", {"pattern": 0xFF}, "--byte-order"),
        ("ffffffff\n" * 1024, {"pattern": 0xFF, "word_bits": 32}, "75% of the bits.*0x000000ff"),
        ("Booting\nTesting", {}, "no heading"),
        ("FF" * 2048, {"pattern": 0xFF, "dump": True}, "text for 2,048 bytes"),
        ("00000000: ffff ffff  ....\n00000008: ffff ffff  ....", {"pattern": 0xFF}, "line 2.*0x8, not 0x4"),
        ("40000000: ffffffff    ....", {"pattern": 0xFF}, "--base"),
        ("ff\n" * 4095 + "xx", {"pattern": 0xFF}, "line 4096"),
        (":10000000" + "FF" * 16 + "00", {"pattern": 0xFF}, "objcopy"),
    ],
    ids=lambda value: str(value)[:30],
)  # fmt: skip
def test_what_could_be_misread_is_refused(imported, text, options, cause):
    with pytest.raises(InputError, match=cause):
        imported(text, **options)


def listing(content, form, group, order, width=16):
    lines = []
    for at in range(0, len(content), width):
        row = content[at : at + width]
        words = [row[start : start + group][::order].hex() for start in range(0, width, group)]
        text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
        lines.append(form.format(at=at, bus=at + (1 << 30), word=at // group, words=" ".join(words), text=text))
    return "\n".join(lines) + "\n"


DUMPS = {
    "raw": lambda content: content,
    "plain": lambda content: content.hex().upper() + "\n",
    "xxd -p": lambda content: content.hex("\n", -30),
    "xxd": lambda content: listing(content, "{at:08x}: {words}  {text}", 2, 1),
    "hexdump -C": lambda content: listing(content, "{at:08x}  {words}  |{text}|", 1, 1) + "00001000\n",
    "hexdump": lambda content: listing(content, "{at:07x} {words}", 2, -1),
    "md.l": lambda content: "=> md.l 40000000 400\n" + listing(content, "{bus:08x}: {words}    {text}", 4, -1) + "=> ",
    "md.w": lambda content: listing(content, "{bus:08x}: {words}  {text}", 2, -1),
    "readmemh": lambda content: "/* a\n00 */\n" + listing(content, "@{word:x} {words} // row", 4, -1),
}


@pytest.mark.parametrize("pattern", [0xFF, 0x55, 0x33])
@pytest.mark.parametrize("form", DUMPS)
def test_every_form_of_a_dump_gives_the_chips_faults(imported, form, pattern):
    chip = generate_faultmap(0.002, 0, rows=16)
    text = DUMPS[form]((pattern & ~chip.stuck0 | chip.stuck1).tobytes())
    expected = FaultMap(chip.stuck0 & pattern, chip.stuck1 & (pattern ^ 0xFF))
    for name in ["dump.bin"] if form == "raw" else ["dump.bin", "dump.txt"]:
        assert imported(text, name, pattern=pattern, base=(1 << 30) * form.startswith("md")).digest == expected.digest


def test_a_star_repeats_the_line_before(imported):
    healthy = " ff" * 16
    text = f"000000{healthy}\n*\n000120 ff ff ff ff fb{' ff' * 11}\n000130{healthy}\n*\n001000\n"
    assert faults(imported(text, pattern=0xFF)) == [FAULTS[0], {}]


def test_a_dump_on_one_long_line_is_read(imported):
    assert faults(imported("ff" * 0x1FFFF + "fe", rows=512, pattern=0xFF)) == [{0x1FFFF: 1}, {}]


def test_the_summary_and_json_say_how_the_log_was_read(cli):
    Path("log.csv").write_text(
        "Lot 7\ntemp,address,read,expected\n25,4000001A,0x54,0x55\n85,40000300,0xD5,0x55\nTotal,2\n"
    )
    command = ["faultmap", "import", "log.csv", "--rows", 16, "--columns", 256, "--base", "0x40000000", "-o", "a.npz"]
    figures = cli(*command, "--json").json
    keys = ["chip", "stuck_bits", "rows_read", "rows_skipped", "skipped_lines", "address_radix", "data_radix"]
    assert [figures[key] for key in keys] == ["a", 2, 2, 2, [1, 5], 16, 16]
    out = " ".join(cli(*command, "--force").out.split())
    assert "Rows read 2 Rows skipped 2 (line 1, 5) Address radix 16" in out
    assert "The temp changes" in out
    assert faults(FaultMap.load("a.npz")) == [{0x1A: 1}, {0x300: 0x80}]


def test_memory_does_not_grow_with_the_log(tmp_path):
    peaks = []
    for count in (20_000, 60_000):
        (tmp_path / "log.csv").write_text("address,bit,value\n" + "".join(f"{at},3,1\n" for at in range(count)))
        tracemalloc.start()
        chip = import_faultmap(tmp_path / "log.csv", 256, 256)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert chip.stuck_by_bit[1][3] == chip.reading.rows_read == count
    assert peaks[1] < 1.3 * peaks[0]


def test_a_radix_or_a_clash_is_found_far_down_a_log(imported):
    start = "address,bit,value\n" + "124,2,0\n" * 20_000
    assert faults(imported(start + "A39,0,1")) == FAULTS
    with pytest.raises(InputError, match=r"line 2: .*other way by line 20002"):
        imported(start + "124,2,1", address_radix=16)
