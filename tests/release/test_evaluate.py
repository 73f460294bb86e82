import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from builders import FORMS, Graph, cnn, float_cnn, pictures, quantization, quantized, run
from scipy.stats import binomtest
from simulator import SimulatedChip, outputs_of

from faqonnx import FaultMap, InputError, Model, convert, evaluate, generate_faultmap
from faqonnx.demo.run import MODEL, TEST_DATA
from faqonnx.runtime.exact import exact_copy


def identity():
    graph = Graph()
    return graph.model(graph.Identity(graph.input("n", "classes")))


@pytest.mark.parametrize("rate", [0, 0.01])
def test_accuracy_on_a_faulty_chip_is_the_simulators(trained, rate):
    chip, labels = SimulatedChip.random(rate, 2), trained.labels
    logits = outputs_of(chip.load(trained.model), trained.inputs)
    data = {trained.model.graph.input[0].name: trained.inputs, "labels": labels}
    result = evaluate(trained.model, data, faultmap=FaultMap(*chip.masks()))
    assert result.accuracy == (logits.argmax(1) == labels).mean()
    assert result.figures["top5"] == (np.argsort(-logits, 1, kind="stable")[:, :5] == labels[:, None]).any(1).mean()


def test_the_interval_is_wilsons():
    result = evaluate(identity(), {"x": np.eye(2)[[0] * 7 + [1] * 3], "labels": np.zeros(10, int)})
    assert result.accuracy == 0.7
    assert result.intervals["top1"] == pytest.approx(tuple(binomtest(7, 10).proportion_ci(method="wilson")))


def test_likeness_to_a_reference_needs_no_labels():
    graph = Graph()
    model = graph.model(graph.Mul(graph.input("n", 2), np.float32([1, 0.5])))
    result = evaluate(model, np.float32([[3, 4], [1, 0]]), reference=identity())
    assert (result.accuracy, result.agreement) == (None, 0.5)
    assert result.cosine == pytest.approx((17 / (5 * 13**0.5) + 1) / 2)
    assert result.sqnr_db == pytest.approx(10 * np.log10(26 / 4))


def test_a_single_score_has_no_agreement():
    assert evaluate(identity(), np.ones((3, 1)), reference=identity()).agreement is None


def test_nan_outputs_are_wrong_answers():
    graph = Graph()
    model = graph.model(graph.Sqrt(graph.input("n", 2)))
    result = evaluate(model, {"x": np.float32([[-1, 0], [1, 0]]), "labels": [0, 0]}, reference=identity())
    assert (result.accuracy, result.figures["top5"], result.nan_samples, result.cosine) == (0.5, 0.5, 1, 0.5)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_converted_model_gives_the_same_outputs_on_its_chip(form):
    chip = generate_faultmap(0.1, 0)
    converted = convert(cnn(*form), chip).model
    assert evaluate(converted, pictures(), faultmap=chip, reference=converted).sqnr_db == np.inf
    assert evaluate(cnn(*form), pictures(), faultmap=chip, reference=cnn(*form)).sqnr_db < 10


@pytest.mark.parametrize("form", ["qdq", "qoperator", "dynamic"])
@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
def test_unsigned_weights_change_no_output(form, activations):
    graph = Graph()
    original = graph.model(graph.MatMul(graph.input("n", 8), graph.floats(8, 4)), opset=17)
    options = {} if form == "dynamic" else {"activation_type": quantization.QuantType[activations]}
    inputs = graph.floats(9, 8)
    model = quantized(original, {"x": inputs}, form, reduce_range=True, **options)  # which no host saturates
    assert np.array_equal(run(exact_copy(Model.load(model)), inputs), run(model, inputs))


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind, which hides VNNI from a program")
def test_a_host_without_vnni_gives_the_same_figures(tmp_path):
    onnx.save(quantized(float_cnn(), {"x": pictures()}), tmp_path / "model.onnx")
    onnx.save(float_cnn(), tmp_path / "float.onnx")
    np.save(tmp_path / "x.npy", pictures())
    program = "import faqonnx; print(faqonnx.evaluate('model.onnx', 'x.npy', reference='float.onnx').sqnr_db)"
    hidden = subprocess.check_output(["valgrind", "-q", "--tool=none", sys.executable, "-c", program], cwd=tmp_path)
    here = evaluate(tmp_path / "model.onnx", pictures(), reference=tmp_path / "float.onnx").sqnr_db
    assert float(hidden) == pytest.approx(here, abs=1e-3)


def test_a_stuck_sign_bit_keeps_its_polarity():
    graph = Graph()
    model = graph.model(graph.MatMul(graph.input("n", 1), graph.DequantizeLinear(np.int8([[100, 1]]), np.float32(1))))
    data, sign = {"x": np.float32([[1]]), "labels": [0]}, np.uint8([[0x80, 0]])
    assert evaluate(model, data, faultmap=FaultMap(sign, sign * 0)).accuracy == 1
    assert evaluate(model, data, faultmap=FaultMap(sign * 0, sign)).accuracy == 0


def test_dynamic_quantization_does_not_depend_on_the_batch_size():
    model = cnn("dynamic", False)
    assert len({evaluate(model, pictures(), reference=float_cnn(), batch_size=size).cosine for size in (1, 16)}) == 1


def test_the_recorded_hardware_is_the_default():
    chip = generate_faultmap(0.2, 0)
    converted = convert(MODEL, chip, protect="first", mapping="linear").model
    result = evaluate(converted, TEST_DATA, faultmap=chip, reference=converted)
    assert (result.mapping, len(result.protected), result.sqnr_db) == ("linear", 1, np.inf)
    assert "recorded" in result.notes[0]
    assert evaluate(converted, TEST_DATA, faultmap=chip, mapping="tpu").accuracy < 0.5


def test_a_missing_provider_is_an_error():
    with pytest.raises(InputError, match="provider Abacus is missing"):
        evaluate(MODEL, TEST_DATA, provider="Abacus")
