"""Each option of a conversion has an effect, or else it is an error."""

import numpy as np
import pytest
from builders import Graph, cnn, float_cnn, pictures

import faqonnx
from faqonnx import InputError, convert, generate_faultmap

CHIP = generate_faultmap(0.02, 0)


def one_layer(block):
    """A wide layer averages over many faults, so that a few draws of them show a gain."""
    graph = Graph()
    codes = graph.random.laplace(scale=20, size=(128, 96)).clip(-127, 127).astype(np.int8)
    scales, axis = ((2, 96), {"axis": 0, "block_size": 64}) if block else (96, {"axis": 1})
    weights = graph.DequantizeLinear(codes, np.full(scales, 0.01, np.float32), **axis)
    return graph.model(graph.MatMul(graph.MatMul(graph.input("n", 128), graph.floats(128, 128)), weights))


@pytest.mark.parametrize(
    ("block", "mapping", "cell_bits"), [(False, "tpu", None), (False, "crossbar", 2), (True, "tpu", None)]
)
@pytest.mark.parametrize("known_rate", [0, 0.002])
def test_allowing_for_unknown_faults_lessens_their_harm(block, mapping, cell_bits, known_rate):
    original, chip = one_layer(block), generate_faultmap(known_rate, 0, cell_bits=cell_bits)
    inputs = np.random.default_rng(1).normal(size=(64, 128)).astype(np.float32)
    judged = {"faultmap": chip, "mapping": mapping, "reference": original, "unknown_rate": 0.02, "draws": 3}
    plain, ready = (
        faqonnx.evaluate(convert(original, chip, mapping=mapping, unknown_rate=rate).model, inputs, **judged).sqnr_db
        for rate in (0, 0.02)
    )
    assert ready > plain + 0.5


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"method": "nearest", "reorder": False}, "--no-reorder"),
        ({"method": "nearest", "keep": "bias"}, "--keep"),
        ({"method": "nearest", "unknown_rate": 0.01}, "--unknown-rate"),
        ({"keep": "scales", "unknown_rate": 0.01}, "--unknown-rate"),
        ({"keep": "bias", "unknown_rate": 0.01, "protect": "head"}, "--unknown-rate"),
        ({"fidelity": False, "task": "classify"}, "--task"),
        ({"metric": lambda *_: {}}, "--metric"),
        ({"mask_255": "void"}, "--mask-255"),
        ({"data": pictures(), "labels": "boxes.json"}, "--labels"),
    ],
)
def test_an_option_that_would_have_no_effect_is_an_error(options, named):
    with pytest.raises(InputError, match=named):
        convert(cnn(), CHIP, **options)


def test_unknown_faults_need_a_scale_for_each_filter():
    with pytest.raises(InputError, match="per channel"):
        convert(cnn("qdq", False, False), CHIP, unknown_rate=0.01)
    with pytest.raises(InputError, match="per channel"):
        faqonnx.quantize(float_cnn(), pictures(64), per_channel=False, faultmap=CHIP, unknown_rate=0.01)


def test_none_is_the_default():
    given = dict.fromkeys(["protect", "mapping", "fidelity", "force", "progress", "keep", "reorder"])
    assert convert(cnn(), CHIP, **given).model.proto == convert(cnn(), CHIP).model.proto
