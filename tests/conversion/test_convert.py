import hashlib

import numpy as np
import pytest
from builders import FORMS, Graph, cnn, codes_of, error, float_cnn, pictures, reads_back, run
from simulator import SimulatedChip, weights_of

from faqonnx import FaultMap, InputError, Model, convert, evaluate, generate_faultmap
from faqonnx.demo.run import MODEL, TEST_DATA
from faqonnx.graph.records.provenance import Provenance

CHIP = generate_faultmap(0.05, 0)


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("method", ["nearest", "balanced"])
@pytest.mark.parametrize("seed", range(3))
def test_every_weight_reads_back_and_the_graph_is_kept(form, method, seed):
    random = np.random.default_rng(seed)
    chip = generate_faultmap([0.01, 0.3, 1][seed], seed, rows=random.integers(1, 90), columns=random.integers(1, 30))
    original = cnn(*form)
    converted = convert(original, chip, method=method).model.proto
    assert not all(reads_back(codes, chip) for codes in codes_of(original).values())
    assert len(codes_of(converted)) == 10
    assert all(reads_back(codes, chip) for codes in codes_of(converted).values())
    for part in ("node", "input", "output"):
        assert getattr(converted.graph, part) == getattr(original.graph, part)
    shapes = [
        [(tensor.name, tensor.data_type, tensor.dims) for tensor in model.graph.initializer]
        for model in (original, converted)
    ]
    assert shapes[0] == shapes[1]
    assert np.isfinite(run(converted, pictures())).all()


def test_nearest_is_what_the_simulator_finds_by_trying_every_code(trained):
    chip = SimulatedChip.random(0.1, 1, rows=100, columns=24)
    converted = convert(trained.model, FaultMap(*chip.masks()), method="nearest").model.proto
    layers = list(zip(weights_of(trained.model), weights_of(converted), strict=True))
    for before, after in (layers[0], layers[1], layers[-1]):
        assert np.array_equal(after, chip.nearest(before))


def test_the_simulated_chip_changes_nothing_in_a_converted_model(trained):
    chip = SimulatedChip.random(0.05, 0)
    converted = convert(trained.model, FaultMap(*chip.masks())).model.proto
    for model, survives in ((trained.model, False), (converted, True)):
        assert set(map(np.array_equal, weights_of(chip.load(model)), weights_of(model))) == {survives}


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("rate", [0.002, 0.02, 0.1])
def test_the_default_beats_nearest(form, rate):
    model, inputs = cnn(*form), pictures(64, seed=1)
    chips = [generate_faultmap(rate, seed) for seed in range(3)]
    expected = run(model, inputs)
    nearest, default = (
        np.mean(
            [error(run(convert(model, chip, method=method, fidelity=False).model, inputs), expected) for chip in chips]
        )
        for method in ("nearest", None)
    )
    assert default < nearest


def test_both_cancelling_and_reordering_add_accuracy():
    chip = generate_faultmap(0.3, 1)
    settings = {"method": "nearest"}, {"reorder": False}, {}
    scores = [evaluate(convert(MODEL, chip, **each).model, TEST_DATA, faultmap=chip).accuracy for each in settings]
    assert scores[0] + 0.1 < scores[1] < scores[2]


def test_a_chip_without_faults_changes_nothing():
    result = convert(cnn(), generate_faultmap(0, 0))
    assert result.model.proto.graph == cnn().graph
    assert (result.faulty, result.changed, result.error_after) == (0, 0, 0)


def test_the_same_inputs_give_the_same_file_and_are_left_alone():
    before = cnn().SerializeToString()
    assert convert(cnn(), CHIP).model.proto == convert(cnn(), CHIP).model.proto
    assert cnn().SerializeToString() == before


def test_protected_layers_keep_their_weights():
    before = codes_of(cnn())
    result = convert(cnn(), CHIP, protect="first, last,Gemm*", reorder=False)
    same = [name for name, codes in codes_of(result.model).items() if np.array_equal(codes, before[name])]
    assert same == result.provenance.protected
    assert (same[0], same[1][:4], same[2:]) == ("stem", "Gemm", ["head"])


def test_the_summary_counts_what_happened():
    result = convert(cnn(), CHIP, method="nearest")
    before, after = codes_of(cnn()), codes_of(result.model)
    assert result.weights == sum(codes.size for codes in before.values())
    assert result.changed == sum((before[name] != after[name]).sum() for name in before)
    assert result.faulty == sum(
        ((CHIP.stuck0 | CHIP.stuck1).T[: len(codes), : codes.shape[1]] > 0).sum() for codes in before.values()
    )
    assert result.layers[0].error_after == pytest.approx(error(after["stem"].astype(float), before["stem"]))
    assert result.error_after < result.error_before / 2


def test_provenance_names_the_source_and_the_chip(tmp_path):
    convert(MODEL, CHIP, tmp_path / "out.onnx", protect=["first"])
    record = Provenance.read(Model.load(tmp_path / "out.onnx"))
    assert record.source_sha256 == hashlib.sha256(MODEL.read_bytes()).hexdigest()
    assert (record.faultmap_sha256, record.method, record.mapping, len(record.protected)) == (
        CHIP.digest,
        "balanced",
        "tpu",
        1,
    )


def test_a_second_conversion_and_a_float_model_are_refused():
    with pytest.raises(InputError, match=r"already converted.*original"):
        convert(convert(cnn(), CHIP).model, CHIP)
    with pytest.raises(InputError, match=r"float model.*faqonnx quantize"):
        convert(float_cnn(), CHIP)


def test_a_speech_model_of_any_length_runs_on_probes():
    graph = Graph()
    frames = graph.Conv(graph.input("n", 1, "samples"), graph.dequantized(8, 1, 400), strides=[320])
    assert convert(graph.model(frames), generate_faultmap(0.01, 0)).fidelity.inputs == "probes"
