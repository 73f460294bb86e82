from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from faqonnx import InputError
from faqonnx.base.weight import NumberFormat
from faqonnx.chip.cells.protocol import Tile
from faqonnx.chip.cells.stuck_bits import StuckBits

ENCODINGS = ["native", "twos_complement", "offset_binary", "sign_magnitude"]


def stored_bits(value, format):
    half = 2 ** (format.bits - 1)
    signed = value if format.signed else value - half
    return {
        "native": value % (2 * half),
        "twos_complement": signed % (2 * half),
        "offset_binary": signed + half,
        "sign_magnitude": abs(signed) + half * (signed < 0),
    }[format.encoding]


def brute_force(targets, stuck0, stuck1, format):
    values = np.arange(format.low, format.high + 1)
    stored = stored_bits(values, format)
    if format.encoding == "sign_magnitude":  # minus zero reads as zero
        stored = np.where(values == format.middle, stuck1 & format.sign_bit, stored)
    valid = values[(stored & stuck0 == 0) & (stored & stuck1 == stuck1)]
    return valid[np.abs(targets[:, None] - valid).argmin(1)] if len(valid) else None


def cells_with(masks, format, inputs):
    """One filter for each fault pattern."""
    stuck0, stuck1 = np.array(masks, f"u{format.dtype.itemsize}").T[:, :, None]
    tile = Tile(np.arange(len(masks)), np.zeros(inputs, int))
    return StuckBits(layer="layer", format=format, stuck0=stuck0, stuck1=stuck1, tile=tile)


def patterns(digits):
    return [[sum(1 << bit for bit, state in enumerate(row) if state == stuck) for stuck in (1, 2)] for row in digits]


def format_of(bits, signed, encoding):
    format = replace(NumberFormat.full(bits, signed), encoding=encoding)
    return replace(format, low=format.low + (encoding == "sign_magnitude"))


@pytest.mark.parametrize(
    "format",
    [
        NumberFormat.full(8, True),
        NumberFormat.full(8, False),
        *(format_of(*case) for case in product([2, 5], [True, False], ENCODINGS)),
    ],
    ids=str,
)
def test_the_whole_table_equals_brute_force(format):
    masks = patterns(product(range(3), repeat=format.bits))
    values = np.arange(format.low, format.high + 1)
    found = cells_with(masks, format, len(values)).nearest(np.tile(values.astype(format.dtype), (len(masks), 1)))
    assert np.array_equal(found, [brute_force(values, *mask, format) for mask in masks])


@pytest.mark.parametrize(("bits", "signed", "encoding"), list(product([3, 8, 11, 16], [True, False], ENCODINGS)))
def test_real_targets_go_to_the_nearest_code_and_that_reads_back(bits, signed, encoding):
    format, random = format_of(bits, signed, encoding), np.random.default_rng(bits)
    masks = patterns(random.choice(3, (30, bits), p=[0.6, 0.2, 0.2]))
    targets = random.integers(format.low - 9, format.high + 9, 20) + random.choice([0.25, 0.75], 20)
    cells = cells_with(masks, format, len(targets))
    found = cells.projection(slice(None))(np.tile(targets.astype(np.float32), (len(masks), 1)))
    assert np.array_equal(found, [brute_force(targets, *mask, format) for mask in masks])
    assert np.array_equal(cells.read_back(found), found)


def test_the_papers_example_of_a_stuck_bit():
    cells = cells_with([[0, 0x40], [0x40, 0]], NumberFormat.full(8, True), 1)
    assert cells.read_back(np.int8([[23], [-37]])).tolist() == [[87], [-101]]


def test_a_symmetric_range_never_gives_minus_128():
    cells = cells_with([[0x7E, 0x80]], replace(NumberFormat.full(8, True), low=-127), 2)
    assert cells.nearest(np.int8([[-128, 5]])).tolist() == [[-127, -127]]


def test_a_cell_that_holds_no_allowed_value_names_the_layer():
    cells = cells_with([[0x7F, 0x80]], replace(NumberFormat.full(8, True), low=-127), 1)
    with pytest.raises(InputError, match=r"Layer layer.*no value from -127 to 127"):
        cells.nearest(np.int8([[0]]))
