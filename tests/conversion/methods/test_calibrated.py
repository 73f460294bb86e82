import numpy as np
import onnx
import pytest
from builders import FORMS, Graph, cnn, codes_of, error, float_cnn, pictures, quantized, reads_back, run
from onnx import numpy_helper

from faqonnx import InputError, Model, convert, evaluate, generate_faultmap, quantize
from faqonnx.conversion import pipeline
from faqonnx.conversion.methods import rounding
from faqonnx.graph.weights.network import find_network
from faqonnx.graph.weights.windows import Windows

CHIP = generate_faultmap(0.15, 0)
FITTING, FRESH = pictures(128, seed=5), pictures(64, seed=6)


def tensors(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in getattr(model, "proto", model).graph.initializer}


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_calibration_beats_the_data_free_result_on_fresh_samples(form):
    model = cnn(*form)
    result = convert(model, CHIP, data=FITTING)
    assert {layer.method for layer in result.layers} == {"calibrated"}
    assert (result.samples, result.held_back.samples) == (128, 16)
    assert all(reads_back(codes, CHIP) for codes in codes_of(result.model).values())
    assert result.model.proto.graph.node == model.graph.node
    ours, data_free = (
        evaluate(each, FRESH, reference=model).sqnr_db for each in (result.model, convert(model, CHIP).model)
    )
    assert ours > data_free + 1


def test_refitted_scales_and_biases_agree_with_optimisations_on_and_off():
    model = convert(cnn("qdq", False, True), CHIP, data=FITTING, reorder=False).model
    assert not np.array_equal(tensors(model)["t0_scale"], tensors(cnn("qdq", False, True))["t0_scale"])
    assert error(run(model, FRESH, optimize=True), run(model, FRESH)) < 0.01


@pytest.mark.parametrize(
    ("keep", "changed"), [("", {"int32", "float32"}), ("scales", {"int32"}), ("bias,scales", set())]
)
def test_kept_tensors_do_not_change(keep, changed):
    before, after = tensors(cnn()), tensors(convert(cnn(), CHIP, data=FITTING, keep=keep).model)
    assert {str(before[name].dtype) for name in before if not np.array_equal(before[name], after[name])} == changed | {
        "int8"
    }


CONVOLUTIONS = [
    ("Conv", (4, 6, 3), (9,), {"strides": [2], "pads": [2, 0]}),
    ("Conv", (4, 3, 3, 2), (7, 8), {"group": 2, "dilations": [2, 3], "pads": [1, 0, 2, 3]}),
    ("Conv", (4, 6, 2, 2), (7, 8), {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
    ("Conv", (6, 1, 2, 3, 2), (4, 5, 3), {"group": 6, "auto_pad": "SAME_UPPER"}),
    ("ConvTranspose", (6, 2, 3, 2), (4, 5), {"group": 2, "strides": [2, 3], "pads": [1, 0, 0, 1], "dilations": [1, 2]}),
]


@pytest.mark.parametrize(("operator", "weights", "size", "attributes"), CONVOLUTIONS)
def test_windows_times_filters_give_what_onnxruntime_computes(operator, weights, size, attributes):
    graph = Graph()
    model = graph.model(getattr(graph, operator)(graph.input("n", 6, *size), graph.dequantized(*weights), **attributes))
    layer, inputs = find_network(Model.load(model)).layers[0], graph.floats(32, 6, *size, fan_in=2)
    channels_last, groups = np.moveaxis(inputs, 1, -1), layer.weight.groups
    windows = Windows(layer, channels_last.shape)
    positions = windows.sample(10**6, np.random.default_rng(0))
    index, inside = windows.inputs(positions)
    seen = (channels_last[index] * inside[..., None]).reshape(len(positions[0]), layer.weight.taps, groups, -1)
    filters = layer.real().reshape(groups, -1, layer.weight.channels, layer.weight.taps)
    expected = np.moveaxis(run(model, inputs), 1, -1)
    assert np.allclose(np.einsum("rtgc,gnct->rgn", seen, filters).reshape(expected.shape), expected, atol=1e-4)
    assert convert(model, CHIP, data=inputs + inputs.mean(1, keepdims=True) * 4).layers[0].method == "calibrated"


def test_several_inputs_a_fixed_batch_and_tied_weights():
    graph = Graph()
    tied = graph.dequantized(16, 16)
    first = graph.Relu(graph.MatMul(graph.input(4, 16, name="a"), tied))
    model = graph.model(graph.Gemm(graph.Add(first, graph.input(4, 16, name="b")), tied, transB=1))
    mixing = graph.floats(3, 16)
    result = convert(model, CHIP, data={name: graph.floats(99, 3) @ mixing for name in "ab"})
    assert (result.samples, result.provenance.method) == (99, "calibrated")
    assert all(reads_back(codes, CHIP) for codes in codes_of(result.model).values())
    onnx.checker.check_graph(onnx.shape_inference.infer_shapes(result.model.proto).graph)


@pytest.mark.parametrize(
    "data", [np.zeros_like(FITTING), np.ones_like(FITTING), FITTING[:2], FITTING * 1e30], ids=range(4)
)
def test_poor_data_gives_a_sound_model(data):
    result = convert(cnn(), CHIP, data=data)
    assert all(np.isfinite(values).all() for values in tensors(result.model).values())
    assert all((values > 0).all() for name, values in tensors(result.model).items() if name.endswith("scale"))
    # On fresh samples, it must still be far better than the unconverted model.
    unconverted = evaluate(cnn(), FRESH, faultmap=CHIP, reference=cnn()).sqnr_db
    assert -20 * np.log10(error(run(result.model, FRESH), run(cnn(), FRESH))) > unconverted + 3


def test_a_dead_filter_with_a_huge_integer_bias_stays_in_range():
    graph = Graph()
    weights, inputs = graph.floats(4, 8), graph.floats(64, 8, fan_in=2) + 1
    weights[0] *= 1e-9
    model = quantized(
        graph.model(graph.Gemm(graph.input("n", 8), weights, np.float32([9, 0, 0, 0]), transB=1), opset=17),
        {"x": inputs},
    )
    assert max(np.abs(values).max() for values in tensors(model).values() if values.dtype == np.int32) > 2**30
    assert np.allclose(run(convert(model, CHIP, data=inputs).model, inputs, optimize=True)[:, 0], 9, atol=0.1)


@pytest.mark.parametrize("quick_weights", [0, 1 << 20], ids=["as a large model", "as a small one"])
def test_a_calibration_that_does_worse_gives_way_to_the_data_free_result(monkeypatch, quick_weights):
    monkeypatch.setattr(pipeline, "_QUICK_WEIGHTS", quick_weights)
    assert (convert(cnn(), CHIP, data=FITTING).data_free is None) == (quick_weights == 0)
    choose = rounding.choose

    def ruined_if_refitted(*given, refitter):
        choice = choose(*given, refitter)
        return choice._replace(codes=choice.codes * 0) if refitter else choice

    monkeypatch.setattr(rounding, "choose", ruined_if_refitted)
    result = convert(cnn(), CHIP, data=FITTING)
    assert result.provenance.method == "balanced"
    assert result.model.proto.graph == convert(cnn(), CHIP).model.proto.graph


def test_data_that_a_model_was_fitted_on_never_judges_it():
    converted = convert(cnn(), CHIP, data=FITTING).model
    with pytest.raises(InputError, match=r"Sample 65 .* calibrated or trained on"):
        evaluate(converted, np.concatenate([FRESH, FITTING[77:78]]), reference=cnn())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": FITTING[:1]}, "only one run"),
        ({"data": FITTING * np.nan}, "NaN"),
        ({"method": "calibrated"}, "needs samples"),
        ({"method": "nearest", "data": FITTING}, "uses no data"),
        ({"data": FITTING, "keep": "weights"}, "--keep weights is unknown"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        convert(cnn(), CHIP, **options)


@pytest.mark.parametrize(("bits", "per_channel", "worst"), [(8, True, 0.05), (4, True, 0.5), (4, False, 0.7)])
def test_a_quantized_float_model_is_close_to_it_and_converts(bits, per_channel, worst):
    model = quantize(float_cnn(), FITTING, bits=bits, per_channel=per_channel).model
    assert [str(weight.format) for weight in find_network(model).weights] == [f"int{bits}"] * 10
    assert error(run(model, FRESH), run(float_cnn(), FRESH)) < worst
    assert all(reads_back(codes, CHIP, bits) for codes in codes_of(convert(model, CHIP, data=FITTING).model).values())
