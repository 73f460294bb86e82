"""ECC against a plain encoder and decoder, which work on one word at a time."""

import numpy as np
import pytest
from builders import cnn, codes_of, pictures

import faqonnx
from faqonnx import InputError, Mapping, convert, evaluate, gate, generate_faultmap
from faqonnx.base.weight import NumberFormat, Weight
from faqonnx.chip.cells.secded import Secded
from faqonnx.chip.cells.stuck_bits import StuckBits

LINEAR = {"order": ["filter", "input"], "placement": "follow"}
# Hamming's code for 16 bits in its systematic form, with a sixth bit that makes each column odd.
HAMMING = [column | (column.bit_count() + 1) % 2 << 5 for column in range(3, 22) if column.bit_count() > 1]


def through_memory(data, columns, chip, inverted=0):
    """Write bytes from address 0 on. Return those that are read, and the number of wrong bits in each word."""
    size, checks = len(columns) // 8, max(columns).bit_length()
    matrix = np.array([[column >> row & 1 for column in columns] for row in range(checks)])
    stuck0, stuck1 = (
        np.unpackbits(mask, bitorder="little").reshape(-1, 8 * size + 8) for mask in (chip.stuck0, chip.stuck1)
    )
    read, wrong, flips = [], [], inverted >> np.arange(checks) & 1
    for place, bits in enumerate(
        np.unpackbits(np.pad(data.view("u1"), (0, -len(data) % size)), bitorder="little").reshape(-1, 8 * size)
    ):
        written = np.r_[bits, (matrix @ bits + flips) % 2]
        held = written & ~stuck0[place, : len(written)] | stuck1[place, : len(written)]
        syndrome = (matrix @ held[: len(bits)] + held[len(bits) :] + flips) % 2
        read.append(held[: len(bits)] ^ (syndrome == matrix.T).all(1))
        wrong.append(np.count_nonzero(held != written))
    return np.packbits(np.concatenate(read), bitorder="little")[: len(data)].view(data.dtype), np.array(wrong)


def layer(size, parity, bits=8, rate=0.08, **keys):
    mapping = Mapping.from_keys("ecc", LINEAR | {"secded_bytes": size, "align": size, "parity": parity} | keys)
    chip = generate_faultmap(rate, size, rows=400, columns=4 * (size + 1))
    placement = mapping.place([Weight("a", "a", "matmul", NumberFormat.full(bits, True), 16, 64)], chip.shape)["a"]
    codes = np.random.default_rng(0).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (16, 64), np.int8)
    return placement.cells(chip), chip, codes, parity or Secded.hsiao(8 * size).columns


@pytest.mark.parametrize(("size", "parity"), [(8, []), (4, []), (1, []), (2, HAMMING)])
def test_reading_is_the_decoders_and_rounding_leaves_no_word_with_two_wrong_bits(size, parity):
    cells, chip, codes, columns = layer(size, parity, rate=0.01 * (size + 1))
    expected, wrong = through_memory(codes.ravel(), columns, chip)
    assert np.array_equal(cells.read_back(codes).ravel(), expected)
    assert np.array_equal(cells.misread(codes).ravel(), (wrong > 1).repeat(size))
    read, wrong = through_memory((rounded := cells.nearest(codes)).ravel(), columns, chip)
    assert (np.array_equal(read, rounded.ravel()), wrong.max()) == (True, 1)


def test_inverted_check_bits_are_read_rounded_and_exported_as_the_memory_stores_them():
    cells, chip, codes, columns = layer(4, [], rate=0.04, inverted_checks=0x2A)
    expected, wrong = through_memory(codes.ravel(), columns, chip, 0x2A)
    assert np.array_equal(cells.read_back(codes).ravel(), expected)
    assert np.array_equal(cells.misread(codes).ravel(), (wrong > 1).repeat(4))
    rounded = cells.nearest(codes).ravel()
    assert through_memory(rounded, columns, chip, 0x2A)[1].max() == 1 < through_memory(rounded, columns, chip)[1].max()
    assert (cells.check_bits(codes * 0) == 0x2A).all()


def test_a_fault_aware_module_leaves_no_word_with_two_wrong_bits():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, chip = torch.nn.Sequential(torch.nn.Linear(64, 32)), generate_faultmap(0.04, 0, columns=288)
    scale = faqonnx.make_fault_aware(module, chip, mapping="secded")["0"].scale
    codes = np.rint((module[0].weight / scale).detach().numpy()).astype(np.int8)
    assert through_memory(codes.ravel(), Secded.hsiao(64).columns, chip)[1].max() == 1


def test_the_decoder_miscorrects_a_healthy_weight():
    cells, _, codes, _ = layer(8, [])
    assert ((cells.read_back(codes) != codes) & (cells.data.read_back(codes) == codes)).any()


def test_packed_weights_share_words():
    cells, chip, codes, columns = layer(8, [], bits=4, pack="low_first")
    rounded = cells.nearest(codes).ravel()
    assert through_memory(rounded[::2] & 15 | rounded[1::2] << 4, columns, chip)[1].max() == 1


def test_the_forgiven_bit_is_the_one_that_helps_most():
    cells, _, codes, _ = layer(8, [], rate=0.04)
    values = np.arange(-128, 128)
    masks = (
        cells.data.tile.expand(mask).reshape(-1, 8, 1).astype(int) for mask in (cells.data.stuck0, cells.data.stuck1)
    )
    wrong = np.bitwise_count(values & next(masks) | ~values & next(masks))
    errors = np.square(values - codes.reshape(-1, 8, 1).astype(int))
    exact, forgiven = (np.where(wrong <= most, errors, 1 << 20).min(2) for most in (0, 1))
    found = np.square(StuckBits.nearest(cells.for_rounding(codes), codes).astype(int) - codes).reshape(-1, 8).sum(1)
    assert np.array_equal(found, exact.sum(1) - (exact - forgiven).max(1))


@pytest.mark.parametrize(
    "options", [{"method": "nearest"}, {}, {"data": pictures(64)}], ids=["nearest", "balanced", "calibrated"]
)
def test_a_converted_model_comes_through_the_plain_decoder(options, tmp_path):
    chip, columns = generate_faultmap(0.06, 0, columns=288), Secded.hsiao(64).columns
    model = convert(cnn(), chip, mapping="secded", **options).model
    data = np.concatenate([np.pad(codes.ravel(), (0, -codes.size % 8)) for codes in codes_of(model).values()])
    read, wrong = through_memory(data, columns, chip)
    assert (np.array_equal(read, data), wrong.max(), gate(model, chip, mapping="secded").passed) == (True, 1, True)
    faqonnx.inspect(model, chip, export=tmp_path)
    words = sum(np.load(path)["bytes"] for path in tmp_path.glob("*.npz")).reshape(-1, 9)[: len(data) // 8]
    bits = np.unpackbits(words[:, :8], axis=1, bitorder="little")
    assert np.array_equal(words[:, :8].ravel(), data.view("u1"))
    assert np.array_equal(words[:, 8], np.bitwise_xor.reduce(bits * np.array(columns), 1))


def test_ecc_helps_an_unconverted_model_and_a_converted_one():
    chip = generate_faultmap(0.01, 0, columns=288)
    for prepare in (lambda _: cnn(), lambda mapping: convert(cnn(), chip, mapping=mapping, method="nearest").model):
        plain, ecc = (
            evaluate(prepare(each), pictures(), faultmap=chip, mapping=each, reference=cnn()).sqnr_db
            for each in ("linear", "secded")
        )
        assert ecc > plain + 1


def test_stuck_padding_is_refused_unless_the_loader_writes_it():
    chip, keys = generate_faultmap(0.05, 0, columns=288), Mapping.load("tpu").keys | {"secded_bytes": 8}
    with pytest.raises(InputError, match="as_stuck"):
        convert(cnn(), chip, mapping=Mapping.from_keys("ecc", keys))
    mapping = Mapping.from_keys("ecc", keys | {"padding": "as_stuck"})
    assert gate(convert(cnn(), chip, mapping=mapping).model, chip, mapping=mapping).passed


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"secded_bytes": 8, "align": 8}, "need --columns 288"),
        ({"secded_bytes": 8}, "must start a word"),
        ({"secded_bytes": 2, "align": 2, "parity": [each & 31 for each in HAMMING]}, "no SECDED code"),
        ({"secded_bytes": 8, "align": 8, "parity": HAMMING}, "a column for each"),
        ({"padding": "as_stuck"}, "needs `secded_bytes`"),
    ],
)
def test_a_wrong_declaration_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        convert(cnn(), generate_faultmap(0.01, 0), mapping=Mapping.from_keys("ecc", LINEAR | keys))
