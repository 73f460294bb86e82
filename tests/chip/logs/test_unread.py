"""A line from which no fault was read is skipped only if it is known to be harmless."""

import numpy as np
import pytest

from faqonnx import InputError, import_faultmap

FAULT = "Mem error @ 0x00000124: found 00000041, expected 00000049\n"
ONE_ERROR = f"=> mtest 0 1000 0 1\n{FAULT}Tested 1 iteration(s) with 1 errors.\n"
HEALTHY = "=> mtest 0 1000 0 1\nTesting 00000000 ... 00001000:\nTested 1 iteration(s) with 0 errors.\n"
LITEX = """Memtest at 0x00000000 (4.0KiB)...
  Write: 0x0-0x1000 4.0KiB
memtest_data error @ 0x00000230: 0x7e41a128 vs 0x7e53a128  xor: 0x00120000
memtest_data error @ 0x00000290: 0x01672d60 vs 0x01672d70
   Read: 0x0-0x1000 4.0KiB
  bus errors:  0/256
  addr errors: 0/1024
  data errors: 2/1024
Memtest KO
"""
FAILURES = [
    "  Solid Bits          : testing   0FAILURE: 0xffffffff != 0xfffffeff at offset 0x00000fe0.",
    "FAILURE: 0x55555555 != 0x55555455 at physical address 0x00000fe0.",
    "FAILURE: possible bad address line at offset 0x00000010.",
    "EDAC MC0: 1 CE memory read error on DIMM_A1",
    "Fehler bei 0x200: ff statt fe",
    "Zelle 92 Bit 2",
    "地址 0x200 错误",
    "00000fe0 ffffffff fffffeff",
    "0xfe0: wrote ff, read fe",
    "Reading 0x200 gave fe",
    "word 17 NG",
    "bit 3 is weak",
    "Checkerboard : FAILED",
    "Pattern 0xAA failed",
    "March C-: 3 mismatches",
    "errors: 7",
    "Too many errors, printing stopped",
    "... 12 more not shown",
    "<INTERRUPT>",
    "ECC error detected",
    "@0x00000200: Redeemed at 2. attempt",
]
HARMLESS = """U-Boot SPL 2023.04-00012-gabc1234 (Jan 05 2031 - 10:00:00 +0000)
CPU:   i.MX8MM rev1.0 1600 MHz (running at 1200 MHz)
DRAM:  2 GiB
Core:  161 devices, 23 uclasses, devicetree: separate
MMC:   FSL_SDHC: 1, FSL_SDHC: 2
Loading Environment from MMC... *** Warning - bad CRC, using default environment
In:    serial@30890000
Err:   serial@30890000
Hit any key to stop autoboot:  0
=> mtest 0x0 0x1000 0x55aa55aa 10
Pattern AA55AA55  Writing...  Reading...Iteration:     89
memtester version 4.5.1 (32-bit)
Copyright (C) 2001-2020 Charles Cazabon.
pagesize is 4096
pagesizemask is 0xfffff000
want 1MB (1048576 bytes)
got  1MB (1048576 bytes), trying mlock ...locked.
Loop 1/1:
  Stuck Address       : setting   0testing   0ok
  Bit Flip            : ok
  8-bit Writes        : ok
2031-02-03 08:00:01 - Running test #6 (Test 6 [Block move, 64-byte blocks])
[   12.345678] temp=45 VDD=0.8V
No errors found so far, 50% done in 1200 ms
-----------
"""


@pytest.fixture
def stuck(tmp_path):
    """Import a log, and give the bits that are stuck at 0 and at 1 by their byte."""

    def read(text, **options):
        (tmp_path / "log.txt").write_text(text, encoding="utf-8")
        chip = import_faultmap(tmp_path / "log.txt", 16, 256, **options)
        return [{int(at): int(mask.flat[at]) for at in np.flatnonzero(mask)} for mask in (chip.stuck0, chip.stuck1)]

    return read


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_that_was_not_read_stops_the_import_at_its_line(stuck, failure):
    for log in (ONE_ERROR, HEALTHY):
        for text, line in ((log + failure, 4), (f"{failure}\n{log}", 1)):
            with pytest.raises(InputError, match=f"line {line}:"):
                stuck(text, read_word="first")


@pytest.mark.parametrize(
    "failure",
    [
        "Pattern 0x55: NOT PASSED",
        "March C-: did not pass",
        "MBIST: REJECT",
        "MBIST done=1 pass=0",
        "passed: false",
        "U-Boot SPL: SRAM test FAILED, 37 bad words",
        "spi0: SRAM verify failed at 0x1240",
        "Checkerboard ✗",
        "chip: scrap",
        "Testing failed from 0x0 to 0x1000",
        "** 57 printk messages dropped **",
        "Limit reached, stopping test",
        "Tested 2 iteration(s) with 1,001 errors.",
        "Mem error @ 0x00000020..0x00000120: found 00000041, expected 00000049",
        FAULT.strip() + " len=256",
        FAULT.strip() + " (further errors suppressed)",
    ],
)
def test_once_a_test_has_begun_only_known_text_is_skipped(stuck, failure):
    for log in (ONE_ERROR, HEALTHY):
        with pytest.raises(InputError, match="line 4:"):
            stuck(log + failure)


def test_a_run_that_failed_must_list_faults_of_its_own(stuck):
    assert stuck(2 * (ONE_ERROR + "Test: FAILED\n")) == [{0x124: 8}, {}]
    with pytest.raises(InputError, match="line 5: this run failed"):
        stuck(ONE_ERROR + "=> mtest 0 1000 0 1\nTest: FAILED")


def test_the_stated_ranges_must_cover_the_buffer(stuck):
    half = HEALTHY.replace("1000", "0800")
    with pytest.raises(InputError, match=r"line 1: the log tests 0x0 to 0x800, .* from 0x0 to 0x1000.*--base"):
        stuck(half)
    assert stuck(half + "Testing 00000800 ... 00000fff:") == [{}, {}]
    with pytest.raises(InputError, match="0x900 to 0x1000"):
        stuck(half + "Testing 00000900 ... 00000fff:")


def test_banners_and_progress_stop_nothing(stuck):
    assert stuck(HARMLESS + ONE_ERROR + HARMLESS) == [{0x124: 8}, {}]


def test_the_user_may_declare_a_line_harmless(stuck):
    log = ONE_ERROR + "PMIC 0x4b: read error\n"
    with pytest.raises(InputError, match=r"line 4.*--skip"):
        stuck(log)
    assert stuck(log, skip="^PMIC") == [{0x124: 8}, {}]
    for pattern in ("(", ".*"):
        with pytest.raises(InputError, match="--skip"):
            stuck(log, skip=[pattern])


def test_two_words_without_labels_are_read_in_the_order_that_the_user_states(stuck):
    faults = {0x232: 0x12, 0x290: 0x10}
    assert (stuck(LITEX, read_word="first"), stuck(LITEX, read_word="second")) == ([faults, {}], [{}, faults])
    with pytest.raises(InputError, match=r"line 3.*--read-word"):
        stuck(LITEX)
    with pytest.raises(InputError, match="counted 3 errors, but the log lists 2"):
        stuck(LITEX.replace("0/256", "1/256"), read_word="first")


def test_the_counts_of_several_runs_add_up(stuck):
    with pytest.raises(InputError, match=r"line 4.*counted 2"):
        stuck(ONE_ERROR + "Tested 1 iteration(s) with 1 errors.")


@pytest.mark.parametrize(
    "remark",
    [
        "# FAIL addr=0x200 exp=0xFF got=0xFE",
        "# log truncated",
        "# March C failed",
        "Total,12",
        "# 9 errors",
        "// 0x55 != 0x54",
    ],
)
def test_a_failure_beside_a_table_or_a_dump_stops_the_import(stuck, remark):
    with pytest.raises(InputError, match="line 4"):
        stuck(f"Stuck bits of lot 7, tester 4200\naddress,bit,value\n0x124,2,0\n{remark}")
    with pytest.raises(InputError, match="line 1:"):
        stuck(f"{remark}\n" + "ffffffff\n" * 1024, pattern=0xFF)


def test_a_failed_row_with_equal_words_stops_the_import(stuck):
    table = "result,address,read,expected\nFAIL,0x124,0xFB,0xFF\n{},0x200,0xFF,0xFF"
    assert stuck(table.format("PASS")) == [{0x124: 4}, {}]
    with pytest.raises(InputError, match=r"line 3.*equal"):
        stuck(table.format("FAIL"))


@pytest.mark.parametrize(
    ("text", "options", "name"),
    [
        ("address,bit,value\n0x124,2,0", {"read_word": "first"}, "--read-word"),
        ("address,bit,value\n0x124,2,0", {"data_radix": 16}, "--data-radix"),
        ("address,bit,value\n0x124,2,0", {"byte_order": "big"}, "--byte-order"),
        ("byte_address,bit,value\n0x124,2,0", {"address_unit": "word"}, "--address-unit"),
        ("ff\n" * 4096, {"pattern": 0xFF, "base": 0x1000}, "--base"),
        ("ff\n" * 4096, {"pattern": 0xFF, "address_radix": 10}, "--address-radix"),
        ("ff\n" * 4096, {"pattern": 0xFF, "dump": True, "fields": "address,read"}, "--fields"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_option_without_effect_is_refused(stuck, text, options, name):
    with pytest.raises(InputError, match=name):
        stuck(text, **options)
