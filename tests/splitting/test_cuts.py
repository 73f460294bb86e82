from pathlib import Path

import numpy as np
import onnx
import pytest
from builders import FORMS, Graph, cnn, codes_of, float_cnn, lstm_classifier, pictures, reads_back, run

import faqonnx
from faqonnx import InputError, SplitModel
from faqonnx.demo.run import MODEL, TEST_DATA
from faqonnx.graph.halves import load_whole


def chained(halves, x, optimize=False):
    return run(halves.tail, run(halves.head, x, optimize=optimize), optimize=optimize)


def two_layers():
    graph = Graph()
    hidden = graph.Relu(graph.conv(graph.input("n", 3, 8, 8), 3, 4, name="first"), name="relu")
    return graph.model(graph.Gemm(graph.Flatten(hidden), graph.floats(5, 256), transB=1))


@pytest.mark.parametrize("form", [None, *FORMS], ids=str)
def test_at_every_listed_cut_the_halves_give_the_originals_outputs(form):
    model, x = cnn(*form) if form else float_cnn(), pictures(1)
    cuts = [cut for cut in faqonnx.list_cuts(model).cuts if len(cut.tensors) == 1]
    assert len(cuts) >= 4 and [cut.head_share for cut in cuts] == sorted(cut.head_share for cut in cuts)
    for cut in cuts:
        halves = faqonnx.split(model, cut.tensors).model
        assert run(halves.head, x).nbytes == cut.bytes
        assert np.array_equal(chained(halves, x), run(model, x))
        assert np.array_equal(run(halves.joined(), x), run(model, x))


def test_the_heads_share_counts_multiply_adds():
    found = faqonnx.list_cuts(two_layers())
    assert (found.input_bytes, found.cuts[0].bytes) == (3 * 64 * 4, 4 * 64 * 4)
    assert found.cuts[0].head_share == pytest.approx(4 * 27 * 64 / (4 * 27 * 64 + 5 * 256))


def test_a_long_chain_has_a_cut_after_each_layer_with_its_share_of_the_work():
    graph, layers = Graph(), 1000
    x = graph.input("n", 2)
    for _ in range(layers):
        x = graph.MatMul(x, np.eye(2, dtype=np.float32))
    shares = [cut.head_share for cut in faqonnx.list_cuts(graph.model(x)).cuts]
    assert shares == pytest.approx(np.arange(1, layers) / layers)


def test_the_files_are_valid_and_a_qdq_model_sends_codes(cli):
    done = cli("split", MODEL, "--at", "/5/Relu_output_0", "-o", "halves", "--json").json
    assert (done["dtypes"], done["bytes"]) == (["uint8"], 32 * 8 * 8)
    for name in ("head", "tail"):
        onnx.checker.check_model(f"halves/{name}.onnx", full_check=True)
    assert cli("evaluate", "halves", "--data", TEST_DATA, "--reference", MODEL, "--json").json["sqnr_db"] is None
    assert "--force" in cli("split", MODEL, "--at", "/5/Relu_output_0", "-o", "halves").err
    assert "head.onnx" in cli("inspect", "halves").err


def test_a_cut_inside_a_block_names_what_else_crosses_and_works_with_it():
    graph = Graph()
    stem = graph.conv(graph.input("n", 3, 8, 8), 3, 4, name="stem")
    model = graph.model(graph.Add(stem, graph.conv(graph.conv(stem, 4, 4, name="inner"), 4, 4)))
    with pytest.raises(InputError, match="stem_out would cross"):
        faqonnx.split(model, "inner_out")
    halves = faqonnx.split(model, ["inner_out", "stem_out"]).model
    assert np.array_equal(run(halves.joined(), pictures()), run(model, pictures()))


def test_an_input_that_the_tail_needs_is_listed_and_passed_through():
    graph = Graph()
    x, mask = graph.input("n", 6), graph.input("n", 6, name="mask")
    model = graph.model(
        graph.MatMul(graph.Mul(graph.MatMul(x, graph.floats(6, 6), name="a"), mask), graph.floats(6, 2))
    )
    assert faqonnx.list_cuts(model).cuts[0].tensors == ["a_out", "mask"]
    arrays = graph.floats(3, 6), graph.floats(3, 6)
    assert np.array_equal(run(faqonnx.split(model, ["a_out", "mask"]).model.joined(), *arrays), run(model, *arrays))


@pytest.mark.parametrize(
    ("at", "cause"),
    [
        ("relu_ou", "nearest are relu_out"),
        ("x", "leaves nothing"),
        ("Gemm3_out", "leaves nothing"),
        ("t0", "no tensor"),
    ],
)
def test_a_cut_that_is_none_is_refused(at, cause):
    with pytest.raises(InputError, match=cause):
        faqonnx.split(two_layers(), at)


def test_halves_of_different_models_are_refused():
    ours, theirs = (faqonnx.split(float_cnn(seed), "Relu1_out").model for seed in range(2))
    with pytest.raises(InputError, match="not made together"):
        SplitModel.load(ours.head, theirs.tail)
    with pytest.raises(InputError, match="but the tail"):
        SplitModel.load(ours.tail, ours.head)


def test_a_converted_head_reads_back_and_faults_stay_out_of_the_tail(cli):
    halves, chip = faqonnx.split(MODEL, "/8/Relu_output_0", "halves").model, faqonnx.generate_faultmap(0.15, 0)
    head = faqonnx.convert("halves/head.onnx", chip, "head.chip.onnx").model
    assert len(codes_of(head)) == 3 and all(reads_back(codes, chip) for codes in codes_of(head).values())
    chip.save("chip.npz")
    judged = ["--data", TEST_DATA, "--faultmap", "chip.npz", "--json"]
    x, labels = np.load(TEST_DATA)["input"], np.load(TEST_DATA)["labels"]
    expected = (chained(SplitModel(head, halves.tail), x).argmax(1) == labels).mean()
    found = cli("evaluate", "head.chip.onnx", "--tail", "halves/tail.onnx", *judged).json
    assert found["accuracy"] == pytest.approx(expected, abs=0.004) and found["protected"] == []
    assert cli("evaluate", "halves", *judged).json["accuracy"] < 0.9 < expected
    with pytest.raises(InputError, match="Split the original"):
        faqonnx.split(faqonnx.convert(MODEL, chip).model, "/8/Relu_output_0")


@pytest.mark.parametrize("model", [two_layers, lambda: faqonnx.quantize(two_layers(), pictures()).model])
def test_a_campaign_hits_only_the_head(cli, model):
    faqonnx.split(model(), faqonnx.list_cuts(model()).cuts[0].tensors, "halves")
    np.save("x.npy", pictures())
    faults = [{"kind": "weight", "count": 40}, {"kind": "feature", "count": 40}]
    campaign = faqonnx.run_campaign({"model": "halves", "data": "x.npy", "faults": faults}, "results", workers=1)
    assert {row["layer"] for row in campaign.rows} == {"first"}


def test_weights_that_both_halves_use_part_when_the_head_is_converted(tmp_path):
    graph = Graph()
    weights = graph.dequantized(40, 40)
    model = graph.model(graph.MatMul(graph.MatMul(graph.input("n", 40), weights, name="a"), weights))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    faqonnx.split(tmp_path / "m.onnx", "a_out", tmp_path / "halves")
    head = faqonnx.convert(tmp_path / "halves/head.onnx", faqonnx.generate_faultmap(0.2, 0), tmp_path / "head.onnx")
    load_whole(head.model, tmp_path / "halves/tail.onnx").save(tmp_path / "whole.onnx")
    x = graph.floats(2, 40)
    expected = run(Path(tmp_path, "halves/tail.onnx"), run(tmp_path / "head.onnx", x))
    assert np.array_equal(run(tmp_path / "whole.onnx", x), expected)


def test_shapes_left_over_from_another_batch_size_do_not_reach_the_halves():
    model = two_layers()
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("relu_out", 1, [1, 4, 8, 8]))
    assert chained(faqonnx.split(model, "relu_out").model, pictures(5)).shape == (5, 5)


def test_a_recurrent_layers_work_counts_every_step():
    assert faqonnx.list_cuts(lstm_classifier()).cuts[0].head_share == pytest.approx(7 * 16 * 9 / (7 * 16 * 9 + 4 * 3))


def test_a_hardened_model_is_not_cut():
    with pytest.raises(InputError, match="Split first"):
        faqonnx.list_cuts(faqonnx.harden(two_layers(), pictures()).model)
