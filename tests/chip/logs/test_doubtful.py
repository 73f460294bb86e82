"""Logs that must not give a healthier chip than was tested, nor a map of two chips."""

import numpy as np
import pytest

from faqonnx import InputError, import_faultmap

FIRST, SECOND = "FAIL addr=0x124 exp=0xFF got=0xFB\n", "FAIL addr=0x200 exp=0xFF got=0xFE\n"
BOTH = {0x124: 4, 0x200: 1}
MEMTEST = "2031-02-03 08:00:01 - [MEM ERROR - Data] Test: 3, CPU: 0, Address: {}, Expected: FFFFFFFF, Actual: {}\r\n"
MEMTEST_LOG = "MemTest86 V10.7\r\n" + MEMTEST.format(124, "FFFFFFFB") + MEMTEST.format(200, "FFFFFFFE") + "Finished\r\n"
TABLE = "address,bit,value\r\n0x124,2,0\r\n0x200,0,0\r\n"


@pytest.fixture
def stuck(tmp_path):
    """Import a log, and give the bits that are stuck at 0 by their byte."""

    def read(text, **options):
        (tmp_path / "log.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        chip = import_faultmap(tmp_path / "log.txt", 16, 256, **options)
        assert not chip.stuck1.any()
        return {int(at): int(chip.stuck0.flat[at]) for at in np.flatnonzero(chip.stuck0)}

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", [MEMTEST_LOG, TABLE], ids=["console", "table"])
def test_the_byte_order_mark_gives_the_encoding(stuck, text, encoding):
    assert stuck(f"\ufeff{text}".encode(encoding)) == BOTH


def test_unmarked_or_mixed_encodings_lose_no_fault(stuck):
    assert stuck(MEMTEST_LOG.encode("utf-16-le")) == stuck(FIRST.encode() + SECOND.encode("utf-16-le")) == BOTH
    with pytest.raises(InputError, match="UTF-16 without"):
        stuck(TABLE.encode("utf-16-le"))
    with pytest.raises(InputError, match="another encoding"):
        stuck(FIRST.encode("utf-16") + SECOND.encode())


@pytest.mark.parametrize(
    "text",
    [
        "Testing 00000000 ... 00001000:\nPattern FFFFFFFF  Writing...  Reading...\nTested 10 iteration(s) with 0 errors.",
        "Stats: Found 0 hardware incidents\nStats: Completed: 80.00M in 1.0s, with 0 hardware incidents, 0 errors\n"
        "Status: PASS - please verify no corrected errors",
        "Finished pass #1 (Cumulative error count: 0, buffer full count: 0)",
    ],
)
def test_no_errors_after_a_test_that_ran_is_a_healthy_chip(stuck, text):
    assert stuck(text) == {}


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("=> mtest 0 1000\nTested 0 iteration(s) with 0 errors.", {}, "line 2.*did not run"),
        ("Stats: Found 0 hardware incidents\nStats: Completed: 0.00M in 0.0s", {}, "did not run"),
        ("Stats: Found 0 hardware incidents\nStatus: FAIL - procedural errors", {}, "did not pass"),
        ("address,bit,value\n# the tester lost power", {}, "line 2.*no row was read"),
        ("address,bit,value\nTotal,12", {}, "no row was read"),
        ("", {"fields": "address,bit,value"}, "no row that fits"),
        ("Address: 124, Expected: 0, Actual:", {}, "reports a failure|no heading"),
        ("FAIL addr=0x124 exp=0xFF got=0xFF", {}, "words are equal"),
        ("0x124\n0x200,0,0\n0x201,0,0", {"fields": "address,bit,value"}, "line 1.*1 columns"),
    ],
)
def test_a_log_that_shows_no_health_is_refused(stuck, text, options, cause):
    with pytest.raises(InputError, match=cause):
        stuck(text, **options)


@pytest.mark.parametrize(
    ("whole", "start"),
    [
        (SECOND, "FAI"),
        ("[12.5] addr=0x200 exp=0xFF got=0xFE\n", "[12.5] add"),
        ("Mem error @ 0x00000200: found FFFFFFFE, expected FFFFFFFF\n", "Mem err"),
        ("0 0 3 000000000200 (0KB) ffffffff fffffffe\n", "0 0 3 000000000200 (0KB)"),
        (MEMTEST.format(200, "FFFFFFFE"), "2031-02-03 08:00:01 - [MEM ERR"),
    ],
)
def test_a_line_that_is_cut_or_wrapped_anywhere_stops_the_import(stuck, whole, start):
    assert stuck(whole) == {0x200: 1}
    for end in range(len(start), len(whole.strip())):
        for text in (whole + whole[:end], f"{whole}{whole[:end]}\n{whole[end:]}"):
            with pytest.raises(InputError, match="line 2"):
                stuck(text)


@pytest.mark.parametrize("rest", ["exp=0xFF got=0xFE", "got=0xFE"])
def test_a_line_that_lost_its_start_stops_the_import(stuck, rest):
    with pytest.raises(InputError, match="line 1"):
        stuck(f"{rest}\n{FIRST}")


def test_ordinary_lines_and_unpadded_words_stop_nothing(stuck):
    between = "Testing addr=0x0 len=0x1000\nPattern 0x55\nmmc0: error -110\nUnit test 2 of part of the chip\n"
    assert stuck(FIRST + between + SECOND + "Result: FAIL, 2 errors\n") == BOTH
    assert stuck("FAIL addr=0x124 exp=0xFF got=0xF\n") == {0x124: 0xF0}


@pytest.mark.parametrize("name", ["serial", "Serial No.", "S/N", "wafer", "lot_id", "die_x", "DUT #", "ChipName"])
def test_a_column_that_names_another_chip_is_refused(stuck, name):
    table = f"{name},address,bit,value\nA1,0x124,2,0\n{{}},0x200,0,0"
    assert stuck(table.format("A1")) == BOTH
    with pytest.raises(InputError, match=r"line 3.*one memory"):
        stuck(table.format("A2"))


@pytest.mark.parametrize(
    "form", ["die={} ", "Testing die {}\n", "Serial number: AB-{}\n", '"chip_id": "c{}" ', "Die (4, {})\n", "DUT{} "]
)
def test_a_line_that_names_another_chip_is_refused(stuck, form):
    assert stuck(form.format(1) + FIRST + form.format(1) + SECOND) == BOTH
    for start in (form.format(1), ""):
        with pytest.raises(InputError, match="one memory"):
            stuck(start + FIRST + form.format(2) + SECOND)


def test_a_comment_that_names_another_chip_is_refused(stuck):
    with pytest.raises(InputError, match="wafer changes from 1 to 2"):
        stuck("address,bit,value\n# Wafer 1\n0x124,2,0\n# Wafer 2\n0x200,0,0")


@pytest.mark.parametrize(
    "form", ["Setting supply to {}00 mV", "Now at 0.{} V", "VDD lowered from 0.9V to 0.{}V", "vdd = {}00mV", "V=0.{}"]
)
def test_a_voltage_is_followed_under_any_name_and_unit(stuck, form):
    same, other = (f"VDD=0.8V\n{FIRST}{form.format(digit)}\n{SECOND}" for digit in (8, 7))
    assert stuck(same) == stuck(other, voltage="all") == BOTH
    assert (stuck(other, voltage=0.8), stuck(other, voltage="700mV")) == ({0x124: 4}, {0x200: 1})
    with pytest.raises(InputError, match="--voltage"):
        stuck(other)


def test_two_steady_supplies_are_no_change(stuck):
    supplies = "VDD=0.8V\nVDDIO=1.8V\n"
    assert stuck(supplies + FIRST + supplies + SECOND) == BOTH


def test_a_column_of_unknown_meaning_is_named(tmp_path):
    (tmp_path / "log.csv").write_text("address,bit,value,Spannung\n0x124,2,0,0.8\n0x200,0,0,0.7")
    assert "ignored: Spannung" in import_faultmap(tmp_path / "log.csv", 16, 256).reading.notes[0]


@pytest.mark.parametrize(
    "name", ["count", "Length", "len (bytes)", "end_address", "AddrEnd", "last addr", "to", "num_words", "FailCnt"]
)
def test_a_column_that_may_stand_for_more_faults_is_refused_unless_fields_skips_it(stuck, name):
    table = f"address,bit,value,{name}\n0x124,2,0,256\n0x200,0,0,256"
    for fields in ((), "address,bit,value"):
        with pytest.raises(InputError, match=r"line 1: the column .* more than one failing word.*--fields"):
            stuck(table, fields=fields)
    assert stuck(table, fields="address,bit,value,-") == BOTH


@pytest.mark.parametrize("name", ["Cycle", "round", "end_time", "operator", "vendor", "No."])
def test_a_column_that_only_describes_a_fault_stops_nothing(stuck, name):
    assert stuck(f"address,bit,value,{name}\n0x124,2,0,1\n0x200,0,0,2") == BOTH
