import numpy as np
import pytest
from builders import Graph, cnn, error, pictures, quantized, run
from onnx import numpy_helper
from scipy.optimize import linear_sum_assignment

from faqonnx import Model, convert, generate_faultmap
from faqonnx.chip.chip import Chip
from faqonnx.conversion import pipeline
from faqonnx.conversion.methods import fitting
from faqonnx.conversion.methods.hessian import DenseHessian, TapModes, as_matrix
from faqonnx.conversion.original import Original, convertible_network
from faqonnx.conversion.pipeline import convert_for
from faqonnx.conversion.statistics import streams
from faqonnx.conversion.statistics.covariance import Covariance, Positions
from faqonnx.conversion.statistics.moments import kernel_modes
from faqonnx.data.dataset import Dataset
from faqonnx.data.holdout import Holdout
from faqonnx.graph.weights.network import find_network
from faqonnx.runtime.layer_runner import LayerRunner


@pytest.mark.parametrize(("filters", "has_skip"), [(3, False), (8, False), (8, True)])
@pytest.mark.parametrize("centre", [True, False])
def test_sums_in_chunks_are_the_moments_even_about_a_large_mean(filters, has_skip, centre):
    random = np.random.default_rng(0)
    inputs = (random.normal(size=(2, 3, 500, 5)) + 3000 * centre + 1).astype(np.float32)
    drift = (inputs - inputs.mean() + random.normal(size=inputs.shape) + 2).astype(np.float32)
    weights, skip = (
        random.normal(1, 1, size).astype(np.float32) for size in ((2, 3, filters, 5), (2, 1, 500, filters))
    )
    parts = [
        Positions(inputs[:, :, rows].copy(), drift[:, :, rows].copy(), skip[:, :, rows] if has_skip else None)
        for rows in (slice(100), slice(100, 500))
    ]
    sums = Covariance(weights, [lambda part=part: part for part in parts], has_skip=has_skip, cap_outliers=False)
    squares, products, mean, shortfall = sums.moments(weights, centre)

    exact, lacking = inputs.astype(float), drift.astype(float) @ weights.mT
    centred = exact - centre * exact.mean(2, keepdims=True)
    assert np.allclose(squares, centred.mT @ centred / 500, atol=0.01)
    assert np.allclose(products, (lacking + skip * has_skip).mT @ centred / 500, atol=0.05)
    assert np.allclose(mean, centre * exact.mean(2, keepdims=True), rtol=1e-5)
    assert np.allclose(shortfall, centre * (lacking.sum(1) + skip[:, 0] * has_skip).mean(1), atol=1e-3)


@pytest.mark.parametrize("channels", [4, 40])
def test_a_hessian_in_modes_and_its_inverse_are_the_matrices_multiplied_out(channels):
    random, patterns = np.random.default_rng(0), kernel_modes((2, 3))[0].astype(np.float32)
    roots = random.normal(size=(1, 6, channels, channels)).astype(np.float32)
    hessian = DenseHessian(np.ones((1, 1, 6 * channels), np.float32), roots @ roots.mT / channels, TapModes(patterns))
    matrix = sum(np.kron(hessian.blocks[0, mode], np.outer(each, each)) for mode, each in enumerate(patterns.T))
    rows = random.normal(size=(1, 7, 6 * channels)).astype(np.float32)
    assert np.allclose(as_matrix(hessian), matrix, atol=1e-4)
    assert np.allclose(
        hessian.inverse(0.5).times(rows), rows @ np.linalg.inv(matrix + np.eye(len(matrix)) / 2), atol=1e-3
    )


def wide_classifier():
    """Its convolution is split into modes, and its last layer has far more inputs than there are samples."""
    graph = Graph()
    hidden = graph.Relu(graph.Conv(graph.input("n", 3, 8, 8), graph.floats(72, 3, 3, 3), graph.floats(72)))
    hidden = graph.Relu(graph.Conv(hidden, graph.floats(256, 72, 3, 3), graph.floats(256)))
    scores = graph.Gemm(
        graph.Flatten(graph.GlobalAveragePool(hidden)), graph.floats(40, 256), graph.floats(40), transB=1
    )
    samples = graph.floats(264, 3, 8, 8, fan_in=2) + graph.floats(264, 3, 1, 1, fan_in=2)
    return quantized(graph.model(scores, opset=17), {"x": samples}), samples


def test_the_positions_before_a_pooling_help_the_last_layer(monkeypatch):
    (model, samples), chip = wide_classifier(), generate_faultmap(0.2, 0)

    def error_on_fresh_samples():
        result = convert(model, chip, data=samples[:64], protect="first")
        return error(run(result.model, samples[64:]), run(model, samples[64:]))

    with_positions = error_on_fresh_samples()
    monkeypatch.setattr(streams, "_INPUTS_PER_SAMPLE", np.inf)
    assert with_positions < 0.95 * error_on_fresh_samples()


@pytest.mark.parametrize("channel_axis", [1, 2])
@pytest.mark.parametrize("heads", [1, 2])
def test_a_square_map_is_pooled_along_the_right_axis_for_any_number_of_heads(monkeypatch, channel_axis, heads):
    monkeypatch.setattr(pipeline, "_should_try_without_data", lambda *_: False)
    graph = Graph()
    maps = graph.Relu(graph.Conv(graph.input("n", 3, 32), graph.dequantized(32, 3, 1), graph.floats(32, fan_in=2)))
    maps = maps if channel_axis == 1 else graph.Transpose(maps, perm=[0, 2, 1])
    pooled = graph.ReduceMean(maps, axes=[3 - channel_axis], keepdims=0)
    scores = [
        graph.MatMul(graph.Relu(graph.MatMul(pooled, graph.dequantized(32, 16))), graph.dequantized(16, 8))
        for _ in range(heads)
    ]
    model = graph.model(graph.Concat(*scores, axis=1), opset=17)
    samples = graph.floats(96, 3, 32, fan_in=2) + graph.floats(96, 3, 1, fan_in=2)
    result = convert(model, generate_faultmap(0.02, 0), data=samples[:48], task="regress")
    assert result.provenance.method == "calibrated"
    assert error(run(result.model, samples[48:]), run(model, samples[48:])) < 0.01


def test_a_layer_with_far_more_inputs_than_samples_is_fitted_on_those():
    graph = Graph()
    model = graph.model(graph.Gemm(graph.input("n", 2000), graph.dequantized(16, 2000), graph.floats(16), transB=1))
    samples, chip = graph.floats(128, 8, fan_in=2) @ graph.floats(8, 2000, fan_in=2) + 1, generate_faultmap(0.1, 0)
    ours, rounded = (
        convert(model, chip, **options).model for options in ({"data": samples[:64]}, {"method": "nearest"})
    )
    expected = run(model, samples[64:])
    assert error(run(ours, samples[64:]), expected) < error(run(rounded, samples[64:]), expected) / 10


def test_further_chips_do_not_run_the_original_again_and_get_the_same_model(monkeypatch):
    model, samples = Model.load(cnn()), pictures(128)
    holdout = Holdout.for_calibration(Dataset.load(samples), model)
    original = Original(convertible_network(model), holdout=holdout, for_many_chips=True)
    first, second = (generate_faultmap(0.1, seed) for seed in range(2))
    monkeypatch.setattr(fitting, "_ALL_VALUES", 1 << 19)  # so that the layers' number decides how many rows each gets
    alone = convert(cnn(), second, data=samples, protect="last:2").model
    convert_for(original, Chip.load(first), "calibrated")
    runners, inputs_of = set(), LayerRunner.inputs_of
    monkeypatch.setattr(LayerRunner, "inputs_of", lambda self, *given: runners.add(self) or inputs_of(self, *given))
    assert (
        convert_for(original, Chip.load(second, protect="last:2"), "calibrated").model.proto.graph == alone.proto.graph
    )
    assert len(runners) == 1


def test_without_data_scales_change_only_where_channels_may_move():
    def scales(**options):
        model = convert(cnn("qdq", False, True), generate_faultmap(0.1, 0), **options).model.proto
        return sorted(
            np.concatenate(
                [
                    np.ravel(numpy_helper.to_array(each))
                    for each in model.graph.initializer
                    if each.name.endswith("scale")
                ]
            )
        )

    assert scales(reorder=False) == scales(keep="scales") == scales(method="nearest") != scales()


@pytest.mark.parametrize("has_data", [False, True])
def test_a_layers_error_is_that_of_its_real_weights_under_the_new_scales(has_data):
    model, samples = wide_classifier()
    result = convert(model, generate_faultmap(0.15, 0), data=samples[:64] if has_data else None)
    before, after = (find_network(Model.load(each)).layers[-1] for each in (model, result.model))
    # The last layer's filters stay in place, and each of its inputs comes from the column that it is closest to.
    old, new = before.codes().astype(float), after.real() / before.scales()
    costs = np.square(old[:, :, None] - new[:, None]).sum(0)
    least = np.sqrt(costs[linear_sum_assignment(costs)].sum()) / np.linalg.norm(old)
    assert not np.allclose(after.scales(), before.scales(), rtol=0.05)
    assert result.layers[-1].error_after == pytest.approx(least, rel=0.05)
