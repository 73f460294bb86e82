import numpy as np
import pytest
from builders import Graph, codes_of, error, float_cnn, pictures, run
from onnx import helper

from faqonnx import convert, generate_faultmap, quantize


def with_a_huge_channel(attention):
    """As in trained transformers, the residual stream carries a value that no layer reads."""
    graph = Graph()
    x = graph.input("n", 6, 16)
    stream = graph.Add(graph.MatMul(x, graph.floats(16, 16)), np.float32([3000] + [0] * 15))
    mixed = graph.Mul(stream, np.float32([0] + [1] * 15))
    if attention:
        scores = graph.MatMul(graph.MatMul(mixed, graph.floats(16, 16) / 16), graph.Transpose(mixed, perm=[0, 2, 1]))
        mask = np.triu(np.full((6, 6), np.finfo(np.float32).min), 1)
        mixed = graph.MatMul(graph.Softmax(graph.Add(scores, mask)), mixed)
    model = graph.model(graph.MatMul(mixed, graph.floats(16, 4)), opset=17)
    for node in model.graph.node:
        node.name = ""
    return model


@pytest.mark.parametrize("attention", [False, True])
def test_huge_values_between_the_layers_do_not_ruin_the_model(attention):
    model, x = with_a_huge_channel(attention), np.random.default_rng(0).normal(size=(100, 6, 16)).astype(np.float32)
    result = quantize(model, x[:80])
    assert (result.activations, len(codes_of(result.model)), result.float_layers) == ("layer inputs", 2 + attention, [])
    assert error(run(result.model, x[80:]), run(model, x[80:])) < 0.05


def test_a_cnn_stays_in_integers_throughout():
    result = quantize(float_cnn(), pictures(64))
    measured = -20 * np.log10(error(run(result.model, pictures(64)), run(float_cnn(), pictures(64))))
    assert result.activations == "all" and result.sqnr_db == pytest.approx(measured, abs=1)


@pytest.mark.parametrize("bits", [8, 4])
def test_an_embedding_table_gets_signed_codes_that_fill_their_range(bits):
    graph, tokens = Graph(), np.random.default_rng(0).integers(50, size=(40, 6))
    rows = graph.Gather(graph.floats(50, 16), graph.input("n", 6, dtype=np.int64), name="table")
    model = graph.model(graph.MatMul(rows, graph.floats(16, 4)), opset=17)
    result = quantize(model, tokens, bits=bits).model
    assert (np.abs(codes_of(result)["table"]).max(1) == 127).all()
    converted = convert(result, generate_faultmap(0.01, 0))
    assert converted.channels_moved and error(run(converted.model, tokens), run(result, tokens)) < 0.2
    assert error(run(result, tokens), run(model, tokens)) < {8: 0.03, 4: 0.15}[bits]


def test_names_that_clash_and_weights_that_are_inputs_make_no_difference(capfd):
    model = float_cnn()
    model.graph.node[0].name, model.graph.node[1].name = "", model.graph.node[0].output[0]
    model.graph.input.extend(helper.make_tensor_value_info(each.name, 1, each.dims) for each in model.graph.initializer)
    result, plain = (quantize(each, pictures(64)).model for each in (model, float_cnn()))
    assert np.array_equal(run(result, pictures()), run(plain, pictures())) and not capfd.readouterr().err
