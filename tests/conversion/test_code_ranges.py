"""The default methods keep the range of codes that the original's scheme has, wherever a cell allows it."""

import numpy as np
import pytest
from builders import Graph, cnn, codes_of, float_cnn, pictures, quantized, reads_back, tpu_masks

from faqonnx import convert, gate, generate_faultmap
from faqonnx.base.weight import NumberFormat

CHIP = generate_faultmap(0.1, 0)


def can_hold_any(shape, low, high):
    stuck0, stuck1 = (mask[..., None] for mask in tpu_masks(CHIP, shape))
    stored = np.arange(low, high + 1).astype(np.uint8)
    return ((stored & stuck0 | ~stored & stuck1) == 0).any(-1)


def reduced(signed=True):
    return quantized(float_cnn(), {"x": pictures(64)}, signed=signed, per_channel=signed, reduce_range=True)


def in_blocks():
    graph = Graph()
    codes, scales = graph.codes(64, 24).clip(-64, 64), np.full((2, 24), 0.01, np.float32)
    weights = graph.DequantizeLinear(codes, scales, axis=0, block_size=32)
    return graph.model(graph.MatMul(graph.Relu(graph.input("n", 5, 64)), weights))


@pytest.mark.parametrize(
    ("build", "options", "low", "high"),
    [
        (cnn, {}, -127, 127),
        (reduced, {}, -64, 64),
        (reduced, {"data": pictures(64)}, -64, 64),
        (lambda: reduced(signed=False), {}, 0, 127),
        (in_blocks, {}, -64, 64),
    ],
)
def test_a_code_leaves_the_range_only_if_its_cell_holds_none_within_it(build, options, low, high):
    original = build()
    result = convert(original, CHIP, fidelity=False, **options)
    notes = {layer.name: layer.note for layer in result.layers}
    for name, codes in codes_of(result.model).items():
        outside = (codes < low) | (codes > high)
        assert reads_back(codes, CHIP)
        assert np.array_equal(outside, ~can_hold_any(codes.shape, low, high))
        assert "scheme's range" in notes[name] or not outside.any()


@pytest.mark.parametrize("mapping", ["crossbar", "secded"])
def test_other_memories_keep_the_range_too(mapping):
    original = quantized(float_cnn(), {"x": pictures(64)}, "qoperator", reduce_range=True)
    chip = generate_faultmap(0.01, 0, cell_bits=2 if mapping == "crossbar" else None, rows=512, columns=288)
    model = convert(original, chip, mapping=mapping, fidelity=False).model
    codes = np.concatenate([each.ravel() for each in codes_of(model).values()]).astype(int)
    assert gate(model, chip, mapping=mapping).passed
    assert np.mean(np.abs(codes) > 64) < 0.002


def test_nearest_stays_the_papers_method_and_takes_any_code():
    codes = codes_of(convert(cnn(), CHIP, method="nearest", fidelity=False).model)
    assert min(each.min() for each in codes.values()) == -128


@pytest.mark.parametrize(
    ("bits", "signed", "codes", "expected"),
    [
        (8, True, (-80, 127), (-127, 127)),
        (8, True, (-128, 90), (-128, 127)),
        (8, True, (-64, 63), (-64, 63)),
        (8, False, (0, 255), (0, 255)),
        (8, False, (1, 255), (1, 255)),
        (4, True, (-7, 3), (-7, 7)),
        (4, False, (0, 15), (0, 15)),
    ],
)
def test_the_range_of_each_usual_scheme(bits, signed, codes, expected):
    scheme = NumberFormat.full(bits, signed).scheme_of(np.array(codes))
    assert (scheme.low, scheme.high) == expected
