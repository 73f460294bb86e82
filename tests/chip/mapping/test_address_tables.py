import hashlib

import numpy as np
import pytest

from faqonnx import Mapping, generate_faultmap
from faqonnx.base.weight import NumberFormat, Weight
from faqonnx.chip.mapping.tables import BitField, TablePlacement
from faqonnx.release.dumps import buffer_arrays

SHAPE = 3, 5


def layer(bits):
    return Weight("a", "a.weight", "matmul", NumberFormat.full(bits, False), *SHAPE)


def check_against_single_bits(placement, where):
    """`where[copy, filter, input, b]` is the bit address of a weight's bit b."""
    chip = generate_faultmap(0.3, 0, rows=placement.memory[0], columns=placement.memory[1])
    cells, values = placement.cells(chip), 1 << np.arange(where.shape[-1])
    for found, mask in ((cells.stuck0, chip.stuck0), (cells.stuck1, chip.stuck1)):
        assert np.array_equal(found, np.unpackbits(mask, bitorder="little")[where].any(0) @ values)
    codes = np.random.default_rng(0).integers(values.sum() + 1, size=SHAPE).astype(placement.format.dtype)
    content, used = np.zeros((2, 8 * chip.stuck0.size), np.uint8)
    content[where], used[where] = codes[..., None] & values > 0, 1
    image = buffer_arrays(placement, codes, None)
    assert np.array_equal(np.unpackbits(image["bytes"], bitorder="little"), content)
    assert np.array_equal(np.unpackbits(image["used"], bitorder="little"), used)


@pytest.mark.parametrize("widths", [[4], [3], [13], [16], [1] * 8, [4, 2], [5, 11]], ids=str)
def test_a_table_holds_packed_weights_split_weights_and_bit_planes(widths):
    """Two copies of every field lie in random order, without gaps, up to the buffer's last bit."""
    random, size = np.random.default_rng(0), 8 * 64
    free, fields = size - 30 * sum(widths), []
    for number, width in enumerate(widths):
        addresses = free + width * random.permutation(30).reshape(2, *SHAPE)
        fields += [BitField(low=sum(widths[:number]), width=width, parts=(copy,)) for copy in addresses]
        free += 30 * width
    weight = layer(sum(widths))
    placement = TablePlacement(weight=weight, format=weight.format, memory=(4, 16), start=0, fields=tuple(fields))
    bits = [field.parts[0][..., None] + np.arange(field.width) for field in fields]
    where = np.stack([np.concatenate(bits[copy::2], -1) for copy in range(2)])
    check_against_single_bits(placement, where)


@pytest.mark.parametrize("bits", [4, 8, 12])
def test_an_address_file_counts_bytes_and_keeps_its_digest(tmp_path, bits):
    addresses = 2 * np.random.default_rng(0).permutation(32)[:30].reshape(2, *SHAPE).astype(np.uint8)
    np.savez(tmp_path / "where.npz", a=addresses)
    (tmp_path / "own.toml").write_text('addresses = "where.npz"')
    mapping = Mapping.load(tmp_path / "own.toml")
    placement = mapping.place([layer(bits)], (4, 16))["a"]
    check_against_single_bits(placement, 8 * addresses[..., None].astype(int) + np.arange(bits))
    hashed = b'{"addresses": "where.npz", "version": 1}' + b"a" + addresses.astype("<i8").tobytes()
    assert mapping.digest == hashlib.sha256(hashed).hexdigest()
