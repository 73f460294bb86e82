"""A map records that it was imported and what its test wrote, and the gate passes nothing that this leaves open."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from builders import cnn

from faqonnx import FaultMap, InputError, convert, gate, generate_faultmap, import_faultmap, merge_faultmaps

HEADING = "address,read,expected\n"
ONES, ZEROS = "0x124,0xFB,0xFF\n", "0x201,0x01,0x00\n"
NEITHER = ["zeros", "ones"]


@pytest.fixture
def imported(tmp_path):
    def read(text, **options):
        (tmp_path / "log.txt").write_text(text)
        return import_faultmap(tmp_path / "log.txt", 16, 256, **options)

    return read


@pytest.mark.parametrize(
    ("text", "options", "untested"),
    [
        (HEADING + ONES, {}, ["zeros"]),
        (HEADING + ZEROS, {}, ["ones"]),
        (HEADING + ONES + ZEROS, {}, []),
        (HEADING + ONES + "0x201,0x00,0x00", {}, []),
        (HEADING + ONES, {"tested": "zeros"}, []),
        (HEADING + ONES, {"tested": "ones"}, ["zeros"]),
        (HEADING + ONES + "# pattern 0x00: pass", {}, []),
        (HEADING + ONES + "# pattern 0x00", {}, ["zeros"]),
        (HEADING + "0x1,0x54,0x55\n0x2,0x57,0x55", {}, NEITHER),
        (HEADING + "0x1,0x54,0x55\n0x2,0xAB,0xAA", {}, []),
        (HEADING + "0x1,0xFF01,0xFF00\n0x3,0xFE00,0xFF00", {"word_bits": 16}, NEITHER),
        (HEADING, {}, NEITHER),
        ("address,read\n", {"pattern": 0}, ["ones"]),
        ("address,bit,value\n0x1,0,0\n0x2,3,1", {}, []),
        ("address,bit,value\n0x1,0,0\n0x2,3,1", {"pattern": 0x55}, NEITHER),
        ("address,bit,value\n0x1,0,0\n0x2,3,0", {}, ["zeros"]),
        ("address,level\n0x1,0\n0x2,3", {"cell_bits": 2}, []),
        (HEADING + "0x1,0x0,0x3\n0x2,0x3,0x0", {"cell_bits": 2}, []),
        ("FAIL addr=0x124 exp=0xFFFFFFFF got=0xFFFFFFFB\nFAIL addr=0x200 exp=0x00 got=0x01", {}, []),
        ("Pattern 00000000  Writing...  Reading...Tested 1 iteration(s) with 0 errors.", {}, NEITHER),
        ("Tested 2 iteration(s) with 0 errors.", {}, []),
        ("VDD=0.9V\nPattern 0x00 OK\nVDD=0.7V\nFAIL addr=0x124 exp=0xFF got=0xFB", {}, ["zeros"]),
        ("VDD=0.7V\nPattern 0x00 OK\nFAIL addr=0x124 exp=0xFF got=0xFB", {}, []),
        ("memtest_data error @ 0x0: 0x01 vs 0x00\nmemtest_data error @ 0x4: 0xfe vs 0xff", {"read_word": "first"}, NEITHER),
        ("ff\n" * 4096, {"pattern": 0xFF}, ["zeros"]),
    ],
    ids=lambda value: str(value)[-30:],
)  # fmt: skip
def test_a_log_shows_which_values_were_written(imported, text, options, untested):
    assert imported(text, **options).untested == untested


@pytest.mark.parametrize(
    "patterns", [(0xFF,), (0x55,), (0x55, 0xAA), (0x55, 0xFF), (0xFF00, 0xFF), (0xFF00, 0x00FF, 0), (0xFF, 0x0F, 0xF0)]
)
def test_nothing_is_untested_exactly_when_the_dumps_find_every_fault(tmp_path, patterns):
    chip, tests = generate_faultmap(0.1, 0, rows=16), []
    for pattern in patterns:
        word_bytes = 2 if 0xFF00 in patterns else 1
        content = np.resize(np.frombuffer(pattern.to_bytes(word_bytes, "little"), np.uint8), chip.shape)
        (content & ~chip.stuck0 | chip.stuck1).tofile(tmp_path / "dump.bin")
        tests.append(import_faultmap(tmp_path / "dump.bin", 16, 256, pattern=pattern, word_bits=8 * word_bytes))
    merged = merge_faultmaps(tests)
    lacking = {"zeros": (merged.stuck1 != chip.stuck1).any(), "ones": (merged.stuck0 != chip.stuck0).any()}
    assert merged.untested == [value for value in lacking if lacking[value]]


def test_the_record_survives_saving_pickling_and_merging_but_is_no_part_of_the_digest(imported, tmp_path):
    chip = imported(HEADING + ONES)
    chip.save(tmp_path / "chip.npz")
    plain = FaultMap(chip.stuck0, chip.stuck1)
    for copy in (
        FaultMap.load(tmp_path / "chip.npz"),
        pickle.loads(pickle.dumps(chip)),
        merge_faultmaps([plain, chip]),
    ):
        assert (copy.imported, copy.untested, copy.digest) == (True, ["zeros"], plain.digest)
    assert not merge_faultmaps([plain, plain]).imported
    with pytest.raises(InputError, match="no effect"):
        merge_faultmaps([plain], tested="both")


def test_a_test_at_a_higher_voltage_says_nothing_of_a_lower_one(imported):
    ones = imported(HEADING + ONES, voltage=0.7)
    assert merge_faultmaps([ones, imported(HEADING + ZEROS, voltage=0.8)]).untested == ["zeros"]
    assert merge_faultmaps([ones, imported(HEADING + ZEROS, voltage=0.7)]).untested == []


def test_the_gate_needs_the_mapping_of_an_imported_chip(imported):
    chip = imported(HEADING + ONES + ZEROS)
    model = convert(cnn(), chip).model
    assert (gate(model, chip).status, gate(model, chip, mapping="tpu").status) == ("undecided", "passed")
    assert gate(model, FaultMap(chip.stuck0, chip.stuck1)).passed


def test_the_gate_is_undecided_until_the_other_value_is_stated(cli):
    Path("log.csv").write_text(HEADING + ONES)
    command = ["faultmap", "import", "log.csv", "--rows", 16, "--columns", 256, "-o", "chip.npz"]
    assert "--tested zeros" in " ".join(cli(*command).out.split())
    figures = cli(*command, "--force", "--json").json
    assert (figures["imported"], figures["untested"]) == (True, ["zeros"])
    convert(cnn(), "chip.npz", "model.onnx", mapping="linear")
    cli("faultmap", "merge", "chip.npz", "--tested", "zeros", "-o", "stated.npz")
    codes = [
        cli("gate", "model.onnx", "--faultmap", name, "--mapping", "linear").code for name in ("chip.npz", "stated.npz")
    ]
    assert codes == [2, 0]
