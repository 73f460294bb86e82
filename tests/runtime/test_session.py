"""An exact session computes what the file says, and gives the real values of its outputs."""

import numpy as np
import onnxruntime
import pytest
from builders import Graph, cnn, error, run
from onnx import TensorProto, helper

from faqonnx import InputError, Model, evaluate
from faqonnx.runtime.fusion import without_wrong_fusions
from faqonnx.runtime.session import CPU, Session

f32, u8, i8 = np.float32, np.uint8, np.int8
MIDDLE, RAMP = u8(128), np.linspace(0.001, 0.01, 8, dtype=f32)


def rounded(graph, x, scale=0.0213, zero_point=MIDDLE, **attributes):
    codes = graph.QuantizeLinear(x, f32(scale), zero_point, **attributes)
    return graph.DequantizeLinear(codes, f32(scale), zero_point, **attributes)


def rows(graph, x):
    return rounded(graph, graph.Reshape(x, np.array([-1, 8])))


def bias(graph, scale):
    return graph.DequantizeLinear(np.arange(-4000, 4000, 1000, np.int32), f32(scale))


def four_bits(graph):
    graph.initializers.append(helper.make_tensor("zero", TensorProto.INT4, [], [3]))
    return "zero"


def typed(graph, *outputs):
    model = graph.model(*outputs)
    for output in model.graph.output:
        output.ClearField("type")
    return model


TRAPS = {
    "two pairs": lambda g, x: rounded(g, rounded(g, x, 0.004), 0.25),
    "relu before four bits": lambda g, x: rounded(g, g.Relu(x), 0.2, four_bits(g)),
    "tiny clip": lambda g, x: rounded(g, g.Clip(g.Mul(x, f32(1e-8)), f32(0), f32(1e-8)), 2e-10),
    "int8 before a move": lambda g, x: g.Neg(g.Reshape(rounded(g, x, 0.02, i8(3)), np.array([0, -1]))),
    "negative scale": lambda g, x: g.Cast(g.ArgMax(rounded(g, x, -0.02), axis=1), to=1),
    "bias of another scale": lambda g, x: g.Gemm(rows(g, x), g.dequantized(8, 8), bias(g, 3e-4)),
    "alpha": lambda g, x: g.Gemm(rows(g, x), g.dequantized(8, 8), bias(g, 0.0213 * 0.005), alpha=0.5),
    "alpha on floats": lambda g, x: g.Gemm(
        g.Reshape(x, np.array([-1, 8])), g.dequantized(8, 8), g.floats(8), alpha=0.5
    ),
    "interpolation": lambda g, x: rounded(g, g.Resize(rounded(g, x), "", f32([1, 1, 1.7, 1.7]), mode="linear")),
    "zeros before a maximum": lambda g, x: g.MaxPool(g.Pad(x, np.array([0, 0, 1, 1] * 2)), kernel_shape=[2, 2]),
    "added bias": lambda g, x: rounded(g, g.Add(g.MatMul(rows(g, x), g.dequantized(8, 8)), bias(g, 3e-4))),
    "float bias": lambda g, x: rounded(
        g, g.Conv(rounded(g, x), g.DequantizeLinear(g.codes(8, 8, 1, 1), f32(1e-10), i8(0)), g.floats(8))
    ),
    "scales over the inputs": lambda g, x: g.MatMul(rounded(g, x), g.DequantizeLinear(g.codes(8, 8), RAMP, axis=0)),
    "activations per channel": lambda g, x: g.MatMul(
        rounded(g, x, 10 * RAMP, np.full(8, MIDDLE), axis=3), g.dequantized(8, 8)
    ),
    "softmax": lambda g, x: rounded(g, g.Softmax(rounded(g, x), axis=1), 0.013),
    "pooling": lambda g, x: rounded(
        g, g.AveragePool(rounded(g, x), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1)
    ),
    "uint8 weights on the left": lambda g, x: g.MatMul(
        g.DequantizeLinear(np.full((8, 8), u8(250)), f32(0.01), MIDDLE),
        g.DequantizeLinear(g.Cast(g.Mul(x, f32(30)), to=TensorProto.INT8), f32(0.1)),
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_onnxruntime_does_not_change_what_the_file_computes(trap):
    graph = Graph()
    model, x = graph.model(TRAPS[trap](graph, graph.input(4, 8, 8, 8))), graph.floats(4, 8, 8, 8, fan_in=2)
    assert error(Session.exact(Model.load(model)).run({"x": x})[0], run(model, x)) < 1e-5


def test_the_usual_model_keeps_all_of_its_fusions():
    model = Model.load(cnn())
    assert without_wrong_fusions(model) is model


def branch(graph, x, **quantizer):
    inner = Graph()
    codes = inner.QuantizeLinear(x, graph.stored(f32(1)), name=f"inner{len(graph.initializers)}", **quantizer)
    return helper.make_graph(inner.nodes, "branch", [], [helper.make_empty_tensor_value_info(codes)])


ACTIVATIONS = {
    "output_dtype": lambda g, x, kind: g.QuantizeLinear(x, f32(1), output_dtype=kind),
    "cast": lambda g, x, kind: g.Cast(x, to=kind),
    "arithmetic": lambda g, x, kind: g.Max(g.Abs(g.Cast(x, to=kind)), g.Cast(x, to=kind)),
    "branches": lambda g, x, kind: g.If(
        np.array(True), then_branch=branch(g, x, output_dtype=kind), else_branch=branch(g, x, output_dtype=kind)
    ),
}


@pytest.mark.parametrize("provider", [CPU, "AzureExecutionProvider"])
@pytest.mark.parametrize("kind, value", [(TensorProto.INT8, 127), (TensorProto.UINT8, 255)])
@pytest.mark.parametrize("source", ACTIVATIONS)
def test_integer_sums_are_exact_however_the_activation_gets_its_type(source, kind, value, provider):
    if provider not in onnxruntime.get_available_providers():
        pytest.skip(f"needs {provider}, which leaves every node to the CPU")
    graph, weights = Graph(), np.full((32, 32), i8(127))
    codes = ACTIVATIONS[source](graph, graph.input(1, 32, 4, 32), kind)
    model = typed(graph, graph.MatMulInteger(codes, weights), graph.ConvInteger(codes, weights[..., None, None]))
    sums = Session.exact(Model.load(model), provider=provider).run({"x": np.full((1, 32, 4, 32), f32(value))})
    assert all((each == 32 * 127 * value).all() for each in sums)


@pytest.mark.parametrize("operator", ["QLinearMatMul", "MatMulInteger", "QGemm"])
def test_uint8_weights_on_the_left_do_not_saturate(operator):
    graph, weights = Graph(), np.full((4, 32), u8(255))
    x = graph.input(32, 4, dtype=i8)
    if operator == "MatMulInteger":
        output, expected = graph.MatMulInteger(weights, x), 32 * 255 * 127
    elif operator == "QGemm":
        output = graph.QGemm(weights, f32(1), u8(0), x, f32(1), i8(0), domain="com.microsoft")
        expected = 32 * 255 * 127
    else:
        output, expected = graph.QLinearMatMul(weights, f32(1), u8(0), x, f32(1), i8(0), f32(255 * 127), u8(0)), 32
    assert (Session.exact(Model.load(typed(graph, output))).run({"x": np.full((32, 4), i8(127))})[0] == expected).all()


def test_sums_and_codes_in_a_local_function_are_seen():
    graph, body = Graph(), Graph()
    inner = body.QLinearMatMul("a", "one", "zero", "b", "one", "signed_zero", "wide", "middle")
    stored = {"one": f32(1), "zero": u8(0), "signed_zero": i8(0), "wide": f32(255 * 127), "middle": MIDDLE}
    x = graph.input(32, 32)
    operands = graph.Cast(x, to=TensorProto.UINT8), graph.QuantizeLinear(x, f32(1), i8(0))
    model = typed(graph, graph.Product(*operands, *stored.values(), domain="local"))
    opsets = [helper.make_opsetid("", 21)]
    model.functions.append(helper.make_function("local", "Product", ["a", "b", *stored], [inner], body.nodes, opsets))
    session = Session.exact(Model.load(model))
    assert (session.real(session.run({"x": np.full((32, 32), f32(255))}))[0] == 32 * 255 * 127).all()


def real_outputs(graph, x, *outputs):
    session = Session.exact(Model.load(typed(graph, *outputs)))
    return session.real(session.run({"x": x}))


def test_codes_are_followed_back_through_moves():
    graph = Graph()
    x, scales = graph.floats(2, 3, 4, 4, fan_in=8), f32([0.02, 0.03, 0.05])
    per_axis = graph.QuantizeLinear(graph.input("n", 3, 4, 4), scales, u8([100, 128, 150]), axis=1)
    pooled = graph.Transpose(graph.MaxPool(per_axis, kernel_shape=[2, 2], strides=[2, 2]), perm=[0, 2, 3, 1])
    joined = graph.Concat(graph.Flatten(pooled), graph.Flatten(graph.QuantizeLinear("x", f32(0.04), u8(90))), axis=1)
    expected = np.hstack(
        [x.reshape(2, 3, 2, 2, 2, 2).max((3, 5)).transpose(0, 2, 3, 1).reshape(2, -1), x.reshape(2, -1)]
    )
    assert np.abs(real_outputs(graph, x, joined)[0] - expected).max() <= 0.025


def test_a_zero_point_of_the_run_is_taken_from_the_outputs():
    graph, x = Graph(), f32([[-1, 0.5, 1.55]])
    outputs = graph.DynamicQuantizeLinear(graph.input("n", 3), outputs=3)
    assert real_outputs(graph, x, *outputs)[0] == pytest.approx(x, abs=0.005)
    with pytest.raises(InputError, match="zero point cannot be found"):
        real_outputs(graph, x, outputs[0])


def test_arithmetic_on_codes_is_refused():
    graph = Graph()
    codes = graph.QuantizeLinear(graph.input("n", 3), f32(0.1), MIDDLE)
    with pytest.raises(InputError, match="BitwiseXor"):
        real_outputs(graph, f32([[1, 2, 3]]), graph.BitwiseXor(codes, u8(1)))


def test_classes_masks_and_indices_stay_as_they_are():
    graph = Graph()
    codes = graph.QuantizeLinear(graph.input("n", 3), f32(0.1), MIDDLE)
    best, mask = (graph.Cast(each, to=2) for each in (graph.ArgMax(codes, axis=1), graph.Greater(codes, MIDDLE)))
    top = graph.TopK(graph.Cast(codes, to=1), np.array([1]), outputs=2)
    found = real_outputs(graph, f32([[-1, 3, 2]]), best, mask, *top)
    assert [each.tolist() for each in found] == [[[1]], [[0, 1, 1]], [[3]], [[1]]] and found[0].dtype == u8


@pytest.mark.parametrize("faults", [None, "kind=weight,bits=[0],count=1"])
def test_figures_are_of_real_values(faults):
    def model(sign):
        graph = Graph()
        product = graph.MatMul(graph.input("n", 8), graph.DequantizeLinear(graph.codes(8, 8), f32(sign * 0.005)))
        return typed(graph, graph.QuantizeLinear(product, f32(0.05), MIDDLE))

    result = evaluate(model(1), Graph().floats(16, 8), reference=model(-1), feature_faults=faults)
    assert result.cosine == pytest.approx(-1, abs=0.01)
