import numpy as np
import pytest
from builders import Graph, codes_of, error, float_cnn, pictures, run
from onnx import TensorProto, helper, numpy_helper, save

from faqonnx import InputError, convert, generate_faultmap, quantize
from faqonnx.graph.weights.network import find_network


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


@pytest.mark.parametrize(("activations", "count"), [("layer-inputs", 2), ("none", 0)])
def test_the_user_chooses_the_activations(activations, count):
    result = quantize(regressor([0], [1]), Graph().floats(64, 32, fan_in=2), activations=activations)
    assert sum(node.op_type == "QuantizeLinear" for node in result.model.proto.graph.node) == count


def test_a_choice_of_activations_that_ruins_the_model_is_refused():
    x = np.random.default_rng(0).normal(size=(80, 6, 16)).astype(np.float32)
    with pytest.raises(InputError, match=r"does not survive.*Leave out --activations all"):
        quantize(with_a_huge_channel(attention=False), x, activations="all")


@pytest.mark.parametrize("options", [{"activations": "some"}, {"activations": "all", "block": 32}])
def test_a_choice_of_activations_that_cannot_be_followed_is_an_error(options):
    with pytest.raises(InputError, match="--activations"):
        quantize(float_cnn(), pictures(), **options)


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


def formats(result):
    return {(weight.format.bits, weight.format.signed) for weight in find_network(result.model).weights}


@pytest.mark.parametrize("size", [40, 640])
def test_scores_survive_beside_boxes(size):
    graph = Graph()
    hidden = graph.Relu(graph.conv(graph.input("n", 3, 8, 8), 3, 8))
    boxes = graph.Mul(graph.Sigmoid(graph.conv(hidden, 8, 4, 1)), np.float32(size))
    model = graph.model(graph.Concat(boxes, graph.Sigmoid(graph.conv(hidden, 8, 3, 1)), axis=1), opset=17)
    result = quantize(model, pictures(64))
    assert error(run(result.model, pictures())[:, 4:], run(model, pictures())[:, 4:]) < 0.02 and result.notes


@pytest.mark.parametrize("bits, most", [(8, 0.03), (4, 0.2)])
@pytest.mark.parametrize("size", [30, 1000])
def test_a_layer_still_sees_the_small_tensor_of_a_concat(size, bits, most):
    graph = Graph()
    x, weights = graph.input("n", 3, 8, 8), graph.floats(6, 8, 3, 3)
    weights[:, :4] /= size
    joined = graph.Concat(graph.Mul(graph.conv(x, 3, 4), np.float32(size)), graph.conv(x, 3, 4), axis=1)
    model = graph.model(graph.Conv(joined, weights), opset=17)
    assert error(run(quantize(model, pictures(64), bits=bits).model, pictures()), run(model, pictures())) < most


@pytest.mark.parametrize("bits, most", [(8, 0.03), (4, 0.25)])
def test_a_float16_model_gets_signed_weights_and_keeps_its_interface(bits, most):
    model, x = float_cnn(), pictures(64).astype(np.float16)
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    result = quantize(model, x, bits=bits)
    outputs = run(result.model, x)
    assert (result.bits, formats(result), outputs.dtype) == (bits, {(bits, True)}, np.float16)
    assert error(outputs.astype(float), run(model, x).astype(float)) < most * 2


@pytest.mark.parametrize("bits, most", [(8, 0.03), (4, 0.2)])
@pytest.mark.parametrize("size", [1e-10, 0])
def test_a_dead_filter_keeps_its_bias(size, bits, most):
    graph = Graph()
    weights, x = graph.floats(4, 3, 1, 1) / 300, 300 * pictures(64)
    weights[:2] *= size
    model = graph.model(graph.Conv(graph.input("n", 3, 8, 8), weights, np.float32([2, -1.5, 0.1, 0])), opset=17)
    outputs = run(quantize(model, x, bits=bits).model, x)
    assert np.allclose(outputs[:, :2].mean((0, 2, 3)), [2, -1.5], atol=0.05) and error(outputs, run(model, x)) < most


def test_four_bits_do_not_shift_the_outputs():
    graph = Graph()
    model = graph.model(graph.Gemm(graph.input("n", 64), graph.floats(64, 8), graph.floats(8)), opset=17)
    x = graph.floats(100, 64, fan_in=2) + 5
    assert np.abs((run(quantize(model, x, bits=4).model, x) - run(model, x)).mean(0)).max() < 0.1


def nested(kind):
    """One matrix is read in the main graph and in the body, and another in the body alone."""
    graph, body = Graph(), Graph(1)
    shared = graph.stored(graph.floats(8, 8), "shared")
    hidden = graph.MatMul(graph.input("n", 8), shared, name="outer")
    own = body.Constant(value=numpy_helper.from_array(body.floats(8, 8)), name="own")
    inner = body.MatMul(
        body.Relu(body.MatMul(hidden if kind == "If" else "state", shared, name="first")), own, name="second"
    )
    state = helper.make_tensor_value_info("state", TensorProto.FLOAT, None)
    if kind == "If":
        other = Graph()
        branches = {"then_branch": body.graph(inner), "else_branch": other.graph(other.Neg(hidden))}
        return graph.model(
            graph.If(graph.Greater(graph.ReduceMax("x", keepdims=0), np.float32(0)), **branches), opset=17
        )
    if kind == "function":
        model = graph.model(graph.Block(hidden, shared, domain="local"), opset=17)
        opsets = [helper.make_opsetid("", 17)]
        model.functions.append(helper.make_function("local", "Block", ["state", shared], [inner], body.nodes, opsets))
        return model
    if kind == "Scan":
        body.inputs = [state]
        return graph.model(graph.Scan(hidden, body=body.graph(inner), num_scan_inputs=1), opset=17)
    body.input(dtype=np.int64, name="step"), body.input(dtype=bool, name="go"), body.inputs.append(state)
    loop = body.graph(body.Identity("go"), inner)
    loop.output[0].type.tensor_type.elem_type = TensorProto.BOOL
    return graph.model(graph.Loop(np.array(2), np.array(True), hidden, body=loop), opset=17)


@pytest.mark.parametrize("bits, most", [(8, 0.04), (4, 0.4)])
@pytest.mark.parametrize("kind", ["If", "Loop", "Scan", "function"])
def test_layers_in_bodies_and_functions_are_quantized(kind, bits, most):
    model, x = nested(kind), Graph().floats(64, 8, fan_in=2)
    result = quantize(model, x, bits=bits)
    assert (result.layers, result.float_layers, formats(result)) == (3, [], {(bits, True)})
    assert error(run(result.model, x), run(model, x)) < most
    assert run(result.model, x, optimize=True).shape == x.shape


def test_weights_on_the_left_get_the_bits_that_were_asked_for():
    graph = Graph()
    model = graph.model(graph.MatMul(graph.floats(6, 8), graph.input("n", 8, 5)), opset=17)
    assert formats(quantize(model, graph.floats(32, 8, 5), bits=4)) == {(4, True)}


def test_a_lost_channel_is_refused_and_nothing_is_written(cli, tmp_path):
    graph = Graph()
    weights = graph.floats(8, 4) * np.float32([1000, 1000, 1000, 1])
    save(graph.model(graph.MatMul(graph.input("n", 8), weights), opset=17), "float.onnx")
    np.save("x.npy", graph.floats(64, 8))
    refused = cli("quantize", "float.onnx", "--data", "x.npy", "-o", "out.onnx", "--per-tensor")
    assert refused.code == 2 and "from channel 3" in refused.err and not list(tmp_path.rglob("out.onnx*"))
    assert cli("quantize", "float.onnx", "--data", "x.npy", "-o", "out.onnx").code == 0


def test_the_last_samples_are_judged_too():
    graph = Graph()
    weights = np.float32([[1, 1.001], [1, 1]])  # rounding loses the 0.001, which only the later samples show
    model = graph.model(graph.MatMul(graph.input("n", 2), weights), opset=17)
    x = graph.floats(2000, 2)
    x[1000:] = x[1000:, :1] * np.float32([1e6, -1e6])
    with pytest.raises(InputError, match="does not survive"):
        quantize(model, x)


def test_an_output_of_varying_length_is_named_as_not_measured():
    graph = Graph()
    frames = graph.MatMul(graph.input(1, 8), graph.floats(8, 8))
    length = graph.Ceil(graph.Mul(graph.ReduceSum(graph.Abs(frames), keepdims=0), np.float32(100)))
    model = graph.model(graph.Sin(graph.Range(np.float32(0), length, np.float32(1))), opset=17)
    result = quantize(model, graph.floats(16, 8))
    assert (result.layers, result.sqnr_db) == (1, None) and "length differs" in result.notes[-1]


def test_labels_of_any_shape_are_ignored():
    assert quantize(float_cnn(), {"x": pictures(), "labels": np.full((16, 4, 2), 0.5)}).samples == 16


def regressor(means, spreads):
    graph = Graph()
    hidden = graph.Relu(graph.Gemm(graph.input("n", 32), graph.floats(32, 64), graph.floats(64)))
    weights = graph.floats(64, len(means)) * np.float32(spreads)
    return graph.model(graph.Gemm(hidden, weights, np.float32(means)), opset=17)


@pytest.mark.parametrize(
    ("means", "spreads"),
    [([1013], [1]), ([300], [0.5]), ([100], [0.25]), ([1013, 290, 40], [1, 1, 1]), ([0, 1013], [300, 2])],
)
def test_a_large_mean_does_not_hide_a_ruined_output(means, spreads):
    model, x = regressor(means, spreads), np.random.default_rng(1).normal(size=(300, 32)).astype(np.float32)
    result = quantize(model, x[:200])
    got, expected = run(result.model, x[200:]), run(model, x[200:])
    assert result.activations == "layer inputs"
    assert (np.sqrt(np.square(got - expected).mean(0)) < 0.06 * expected.std(0)).all()


def test_an_input_with_a_large_mean_stays_in_float():
    graph = Graph()
    model = graph.model(graph.MatMul(graph.input("n", 1), np.float32([[2, 3]])), opset=17)
    x = np.random.default_rng(0).normal(1013, 1, (64, 1)).astype(np.float32)
    result = quantize(model, x)
    assert result.activations == "none" and np.allclose(run(result.model, x), x * [2, 3], atol=0.01)


def test_a_variation_that_the_weights_lose_is_refused():
    graph = Graph()
    model = graph.model(graph.MatMul(graph.input("n", 2), np.float32([[1000], [1]])), opset=17)
    x = np.c_[np.ones(64), np.random.default_rng(0).normal(size=64)].astype(np.float32)
    with pytest.raises(InputError, match="about its mean"):
        quantize(model, x)


def test_one_sample_is_enough_to_quantize():
    model, x = float_cnn(), pictures(1)
    assert error(run(quantize(model, x).model, x), run(model, x)) < 0.05


def test_a_large_mean_does_not_hide_a_ruined_map():
    graph = Graph()
    field = graph.Conv(graph.input("n", 3, 64, 64), graph.floats(1, 3, 1, 1), np.float32([1013]))
    model, x = graph.model(field, opset=17), graph.floats(8, 3, 64, 64, fan_in=2)
    assert error(run(quantize(model, x).model, x) - 1013, run(model, x) - 1013) < 0.05
