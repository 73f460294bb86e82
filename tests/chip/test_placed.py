import numpy as np
import pytest

from faqonnx import generate_faultmap
from faqonnx.base.weight import NumberFormat, Weight
from faqonnx.chip.chip import Chip
from faqonnx.chip.placed import PlacedModel
from faqonnx.chip.unknown import UnknownFaults

INT8 = NumberFormat.full(8, True)
WEIGHTS = [Weight(name, f"{name}.weight", "matmul", INT8, filters=256, channels=256) for name in "ab"]
CODES = np.random.default_rng(0).integers(-128, 128, (256, 256), np.int8)


def test_a_protected_tensor_has_no_cells_and_reads_back():
    placed = PlacedModel.of(WEIGHTS, Chip.load(generate_faultmap(0.1, 0), protect="a"))
    assert (placed.protected, placed.protected_bytes, list(placed.cells)) == (["a"], CODES.size, ["b"])
    assert np.array_equal(placed.read_back("a", CODES), CODES)
    assert not np.array_equal(placed.read_back("b", CODES), CODES)


def test_the_noise_of_the_cells_is_the_error_that_unknown_faults_cause():
    chip = Chip.load(generate_faultmap(0, 0))
    actual = next(UnknownFaults(unknown_rate=0.05).chips(chip))
    errors = PlacedModel.of(WEIGHTS, actual).read_back("a", CODES).astype(int) - CODES
    noise = PlacedModel.of(WEIGHTS, chip, unknown_rate=0.05).cells["a"].noise_variance
    assert noise == pytest.approx(np.square(errors).mean(), rel=0.1)
    assert PlacedModel.of(WEIGHTS, chip).cells["a"].noise_variance == 0


def test_a_constant_meets_the_stuck_bits_at_its_addresses():
    chip, scales = generate_faultmap(0.1, 0), np.linspace(0.1, 1, 50, dtype="<f4").view(np.uint8).reshape(-1, 4)
    addresses = 1000 + 16 * np.arange(50)[:, None] + np.arange(4)
    placed = PlacedModel.of(WEIGHTS, Chip.load(chip)).with_constant("a.scale", addresses)
    expected = scales & ~chip.stuck0.take(addresses) | chip.stuck1.take(addresses)
    assert np.array_equal(placed.read_back("a.scale", scales), expected)
    held = placed.cells["a.scale"].nearest(scales)
    assert np.array_equal(placed.read_back("a.scale", held), held) and not placed.protected
