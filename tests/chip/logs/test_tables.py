import csv
import re

import numpy as np
import pytest

from faqonnx import FaultMap, InputError, generate_faultmap, import_faultmap, merge_faultmaps

OPTIONS = {
    "lelape_sram27.csv": {"fields": "address,read,expected"},
    "lelape_marchc_nv_sram.csv": {"address_radix": 10},
    "lelape_fpga11.csv": {"fields": "address,read,expected", "word_bits": 32},
}


@pytest.fixture
def imported(tmp_path):
    def read(text, **options):
        (tmp_path / "log.csv").write_bytes(text.encode())
        return import_faultmap(tmp_path / "log.csv", 16, 32, **options)

    return read


def faults(chip):
    return [{int(at): int(mask.flat[at]) for at in np.flatnonzero(mask)} for mask in (chip.stuck0, chip.stuck1)]


def test_real_logs_give_their_counts_for_each_polarity(shared):
    with (shared / "testlogs/MANIFEST.tsv").open() as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    assert len(rows) == 7
    for row in rows:
        path = shared / "testlogs" / row["file"]
        ones, zeros = map(int, re.search(r"read as 1: (\d+), as 0: (\d+)", row["how_counted"]).groups())
        assert list(map(sum, import_faultmap(path, 4096, 1024, **OPTIONS.get(path.name, {})).stuck_by_bit)) == [
            zeros,
            ones,
        ]
        if path.name in OPTIONS:
            with pytest.raises(InputError, match=f"--{next(iter(OPTIONS[path.name])).replace('_', '-')}"):
                import_faultmap(path, 4096, 1024)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("address,read,expected\n26,0x54,0x55\n300,0xD5,0x55\n26,0x54,0x55", {}),
        ("Expected;Read;Addr\n55;54;1A\n55;d5;12C", {}),
        ("\ufeffLot 7, wafer 3\r\n\r\nADDRESS\tBIT\tVALUE\r\n26\t0\t0\r\n\t\t\r\n300\t7\t1\r\n", {}),
        ("# tester 4\n# row col bit stuck_at\n  0  26   0  SA0\n  9  12   7  SA1\n# end", {}),
        ("address|expected|mask\n0x1a|8'h55|1h\n0x12c|0b01010101|80h", {}),
        ("address,read,expected\n26,84,85\naddress,read,expected\n300,213,85", {}),
        ("address,content\n26,01010100\n300,11010101", {"pattern": 0x55}),
        ("address (hex),read (hex),expected (hex)\n1a,54,55\n12c,81,01", {}),
        ("7,26,55,54\n7,300,01,81", {"fields": "-,address,expected,read", "data_radix": 16}),
        ("address,read,expected\n13,0x0054,0x0055\n150,0x0080,0x0000", {"word_bits": 16}),
        ("address,read,expected\n6,0x5400,0x5500\n0x4b,0x80000000,0", {"word_bits": 32, "byte_order": "big"}),
        (
            "Vdd,0.8,Temp,85\nLot 7\nWafer 3\ntest,result,address,bit,value\n---\nm,FAIL,26,0,SA0\nm,FAIL,300,7,SA1\nTotal,2",
            {},
        ),
        ("byte address,bit,value\n24,16,0\n300,7,1", {"word_bits": 64}),
    ],
)
def test_every_way_of_writing_the_same_faults_gives_the_same_map(imported, text, options):
    assert faults(imported(text, **options)) == [{26: 0x01}, {300: 0x80}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,0x54,0x55", "no heading.*--fields"),
        ("address,a,b\n1,0x54,0x55", "--fields"),
        ("address,read,content,expected\n1,2,2,3", "once each"),
        ("address,read,expected\n1,54,55", "--data-radix"),
        ("address,read,expected\n0010,AB,AA", "--address-radix"),
        ("address,bit,value\n1,0,0\n\n512,0,0", "line 4: the address 512 is outside"),
        ("address,read,expected\n$10,$54,$55", "line 2.*not a whole number"),
        ("bank,address,bit,value\n0,1,0,0\n1,1,0,0", "line 3: the bank changes"),
        ("address,bit,value\n1,8,0", "line 2.*--word-bits"),
        ("address,bit,value\n1,0,0\n-1,0,0", "line 3.*not a whole number"),
        ("address,bit,value\n1,0,0\n2,0", "line 3: there are 2 columns"),
        ("address,bit,value\n1,0,0\n2,0,0\n1,0,1", "line 2.*other way by line 4"),
    ],
)
def test_a_log_that_could_be_misread_is_refused(imported, text, cause):
    with pytest.raises(InputError, match=cause):
        imported(text)


def test_a_heading_alone_is_a_healthy_chip(imported):
    assert imported("address,read,expected\n").stuck_bits == 0


@pytest.mark.parametrize("seed", range(8))
def test_two_patterns_find_every_fault_of_a_random_chip(imported, tmp_path, seed):
    chip, width, order = (
        generate_faultmap(0.03, seed, rows=16, columns=32),
        2 ** (seed % 4),
        ["little", "big"][seed // 4],
    )
    logs, dumps = [], []
    for byte in (0x5A, 0xA5):
        read, word = byte & ~chip.stuck0 | chip.stuck1, int.from_bytes(bytes([byte]) * width)
        lines = [
            f"{at},{int.from_bytes(cell.tobytes(), order):#x},{word:#x}"
            for at, cell in enumerate(read.reshape(-1, width))
        ]
        logs.append(imported("\n".join(["addr,actual,written", *lines]), word_bits=8 * width, byte_order=order))
        read.tofile(tmp_path / "dump.bin")
        dumps.append(import_faultmap(tmp_path / "dump.bin", 16, 32, pattern=byte))
    assert merge_faultmaps(logs).digest == merge_faultmaps(dumps).digest == chip.digest != logs[0].digest


def test_maps_that_cannot_be_of_one_chip_do_not_merge():
    chip = generate_faultmap(0.1, 0, chip_id="a")
    others = {
        "shape": generate_faultmap(0, 0, rows=8),
        "contradicts": FaultMap(chip.stuck1, chip.stuck0),
        "a, b": generate_faultmap(0, 0, chip_id="b"),
    }
    for cause, other in others.items():
        with pytest.raises(InputError, match=cause):
            merge_faultmaps([chip, other])


@pytest.mark.parametrize(("cluster", "axes"), [("row", (1, 2)), ("column", (0, 2)), ("bitline", 0)])
def test_clustered_faults_keep_the_rate_in_few_lines(cluster, axes):
    chip = generate_faultmap(0.02, 0, cluster=cluster, polarity=1)
    assert not chip.stuck0.any()
    assert chip.rate == pytest.approx(0.02, rel=0.03)
    assert np.unpackbits(chip.stuck1[..., None], -1).any(axes).mean() == pytest.approx(0.04, abs=0.005)
