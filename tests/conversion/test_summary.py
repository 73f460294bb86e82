"""What a conversion says of itself is true."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from builders import Graph, cnn, codes_of, error, pictures, run

from faqonnx import Model, convert, evaluate, generate_faultmap
from faqonnx.data.probes import probes
from faqonnx.demo.run import MODEL
from faqonnx.graph.weights.network import find_network
from faqonnx.runtime import stretches

CHIP = generate_faultmap(0.05, 0)


@pytest.mark.parametrize("method", ["nearest", "balanced"])
def test_the_fidelity_is_what_the_files_give_on_the_probes(method):
    model = cnn("qdq", False, False)
    result = convert(model, CHIP, method=method)
    inputs = np.concatenate([batch["x"] for batch in probes(find_network(Model.load(model)), seed=1)])
    after = -20 * np.log10(error(run(result.model, inputs, optimize=True), run(model, inputs, optimize=True)))
    assert result.fidelity.after.sqnr_db == pytest.approx(after, abs=0.1)
    assert result.fidelity.before.sqnr_db == pytest.approx(
        evaluate(model, inputs, faultmap=CHIP, reference=model).sqnr_db
    )


def test_a_ruined_model_is_not_called_converted(cli):
    for rate, word in ((0.01, "Converted: agreement"), (0.9, "FAR from the original")):
        generate_faultmap(rate, 0).save("chip.npz", force=True)
        result = cli("convert", MODEL, "--faultmap", "chip.npz", "-o", "out.onnx", "--force", "--report", "out.html")
        assert word in result.out.splitlines()[-1]
        assert word in Path("out.html").read_text()


def test_with_data_the_fidelity_is_on_the_held_back_samples():
    result = convert(cnn(), CHIP, data=pictures(64))
    assert (result.fidelity.inputs, result.fidelity.after.samples) == ("held-back samples", 8)
    assert result.fidelity.before.sqnr_db + 10 < result.fidelity.after.sqnr_db


@pytest.mark.parametrize("limit", [("STRETCH_WEIGHTS", 1000), ("STRETCH_LAYERS", 1)])
def test_a_large_model_gives_the_same_figures_when_it_runs_in_stretches(tmp_path, monkeypatch, limit):
    onnx.save(onnx.load(MODEL), tmp_path / "m.onnx", save_as_external_data=True)
    whole = convert(tmp_path / "m.onnx", CHIP).fidelity
    monkeypatch.setattr(stretches, *limit)
    assert convert(tmp_path / "m.onnx", CHIP).fidelity == whole


def test_a_model_that_does_not_run_on_probes_is_not_reordered_and_says_so():
    graph = Graph()
    rows = graph.Reshape(graph.input("n", "length"), [-1, 37])
    hidden = graph.Relu(graph.MatMul(graph.Relu(graph.MatMul(rows, graph.dequantized(37, 8))), graph.dequantized(8, 8)))
    result = convert(graph.model(graph.MatMul(hidden, graph.dequantized(8, 4))), CHIP)
    assert (result.fidelity, result.channels_moved, len(result.notes)) == (None, 0, 3)
    assert "does not run" in result.layers[1].note


def leading_lstm(graph, direction="forward"):
    ways = 1 + (direction == "bidirectional")
    weights = graph.dequantized(ways, 96, 24), graph.dequantized(ways, 96, 24)
    states = graph.LSTM(graph.input(9, 1, 24), *weights, hidden_size=24, direction=direction)
    return graph.MatMul(states, graph.dequantized(24, 8))


def behind_a_table(graph, table):
    rows = graph.Gather(table, graph.input("n", 9, dtype=np.int64))
    return graph.Add(graph.MatMul(rows, graph.dequantized(24, 24)), graph.MatMul(rows, graph.dequantized(24, 24)))


def lstm_behind_a_table(graph):
    rows = graph.Gather(graph.dequantized(50, 24), graph.input(9, 1, dtype=np.int64))
    return graph.LSTM(rows, graph.dequantized(1, 96, 24), graph.dequantized(1, 96, 24), hidden_size=24)


@pytest.mark.parametrize(
    ("build", "methods"),
    [
        (leading_lstm, ["nearest", "balanced", "balanced"]),
        (lambda graph: leading_lstm(graph, "bidirectional"), ["nearest"] * 2 + ["balanced"] * 3),
        (lambda graph: behind_a_table(graph, graph.floats(50, 24) + 0.3), ["balanced"] * 2),
        (lambda graph: behind_a_table(graph, graph.dequantized(50, 24)), ["nearest", "balanced", "balanced"]),
        (lstm_behind_a_table, ["nearest", "balanced", "balanced"]),
    ],
)
def test_plain_rounding_is_reported_as_such_with_its_reason(build, methods):
    graph = Graph()
    model = graph.model(build(graph))
    result = convert(model, CHIP, reorder=False)
    ours, rounded = codes_of(result.model), codes_of(convert(model, CHIP, method="nearest").model)
    assert [layer.method for layer in result.layers] == methods
    for layer in result.layers:
        assert np.array_equal(ours[layer.name], rounded[layer.name]) == (layer.method == "nearest") == bool(layer.note)


def test_an_offset_that_all_scores_share_does_not_hide_a_ruined_model(cli):
    graph = Graph()
    onnx.save(
        graph.model(graph.Add(graph.MatMul(graph.input("n", 32), graph.dequantized(32, 10)), np.float32(-50))), "m.onnx"
    )
    generate_faultmap(0.8, 0).save("chip.npz")
    command = "convert", "m.onnx", "--faultmap", "chip.npz", "--force"
    assert cli(*command, "--json").json["fidelity"]["after"]["sqnr_db"] > 20
    assert "FAR from the original" in cli(*command).out


def test_a_layer_whose_channels_cannot_move_is_named_with_the_reason():
    graph = Graph()
    hidden = graph.MatMul(
        graph.Relu(graph.MatMul(graph.input("n", 8), graph.dequantized(8, 16))), graph.dequantized(16, 16)
    )
    result = convert(graph.model(graph.MatMul(graph.Softmax(hidden, name="odds"), graph.dequantized(16, 4))), CHIP)
    assert result.channels_moved
    assert ["Softmax node odds" in layer.note for layer in result.layers] == [False, True, False]


def test_probes_on_which_the_original_always_gives_the_same_output_are_said_to_show_nothing(cli):
    graph = Graph()
    scores = graph.Add(graph.MatMul(graph.input("n", 32), graph.dequantized(32, 3)), np.float32([12, 0, 0]))
    onnx.save(graph.model(graph.Softmax(scores)), "m.onnx")
    generate_faultmap(0.2, 0).save("chip.npz")
    assert "the probes cannot show" in cli("convert", "m.onnx", "--faultmap", "chip.npz").out
