from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from builders import Graph, cnn, float_cnn, pictures

from faqonnx import FaultMap, InputError, Mapping, convert, evaluate, gate, generate_faultmap
from faqonnx.demo.run import MODEL, TEST_DATA, TRAINING_DATA

CHIP = generate_faultmap(0.25, 0)
JUDGED = ["--reference", MODEL, "--data", TEST_DATA]


@pytest.fixture(scope="module")
def converted():
    return convert(MODEL, CHIP).model


@pytest.fixture
def files(cli, converted):
    CHIP.save("chip.npz")
    generate_faultmap(0, 1).save("healthy.npz")
    onnx.save(converted.proto, "good.onnx")
    onnx.save(float_cnn(), "float.onnx")


def failed(verdict):
    return [check.name for check in verdict.checks if not check.passed]


def test_one_changed_byte_fails_whatever_the_metadata_says(converted):
    proto = onnx.load_from_string(converted.proto.SerializeToString())
    assert gate(proto, CHIP).passed
    tensor = next(tensor for tensor in proto.graph.initializer if tensor.dims == [16, 1, 3, 3])
    tensor.raw_data = bytes([255 - tensor.raw_data[0]]) + tensor.raw_data[1:]
    verdict = gate(proto, CHIP)
    assert (failed(verdict), verdict.checks[0].value) == (["weights read back"], 1)


def test_the_hardware_comes_from_the_gate_and_not_from_the_artifact():
    model = convert(MODEL, CHIP, protect="first", mapping="linear").model
    assert failed(gate(model, CHIP)) == ["weights read back", "recorded mapping", "recorded protection"]
    assert gate(model, CHIP, protect="first", mapping="linear").passed
    del model.proto.metadata_props[:]
    assert gate(model, CHIP, protect="first", mapping="linear").passed


def test_minus_128_fails_on_symmetric_hardware():
    graph = Graph()
    model = graph.model(graph.MatMul(graph.input("n", 1), graph.DequantizeLinear(np.int8([[-128]]), np.float32(1))))
    assert not gate(model, generate_faultmap(0, 0), mapping=Mapping.from_keys("own", {"symmetric": True})).passed


def test_the_drop_is_the_evaluators_and_confidence_judges_by_the_worse_end(converted):
    drop = 100 * (evaluate(MODEL, TEST_DATA).accuracy - evaluate(converted, TEST_DATA).accuracy)
    settings = {"reference": MODEL, "data": TEST_DATA}
    check = next(check for check in gate(converted, CHIP, **settings).checks if check.name == "accuracy lost")
    assert check.interval[0] < check.value == pytest.approx(drop) and drop < check.interval[1]
    assert gate(converted, CHIP, max_drop=round(drop, 9), **settings).passed
    assert not gate(converted, CHIP, max_drop=drop - 0.01, **settings).passed
    assert not gate(converted, CHIP, max_drop=drop + 0.01, confidence=0.95, **settings).passed


def test_nan_outputs_fail():
    graph = Graph()
    model = graph.model(graph.Sqrt(graph.MatMul(graph.input("n", 4), graph.dequantized(4, 4))))
    assert failed(gate(model, generate_faultmap(0, 0), data=graph.floats(9, 4))) == ["finite outputs"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["good.onnx", "--faultmap", "chip.npz"], 0),
        (["good.onnx", "--faultmap", "chip.npz", *JUDGED, "--max-drop", 9, "--min-cosine", 0.5, "--confidence"], 0),
        ([MODEL, "--faultmap", "chip.npz"], 1),
        (["good.onnx", "--faultmap", "healthy.npz"], 1),
        (["good.onnx", "--faultmap", "chip.npz", *JUDGED, "--min-accuracy", 1], 1),
        (["good.onnx", "--faultmap", "chip.npz", *JUDGED, "--min-agreement", 1], 1),
        (["good.onnx", "--faultmap", "chip.npz", "--max-drop", 1], 2),
        (["good.onnx", "--faultmap", "chip.npz", "--data", TEST_DATA, "--min-cosine", 0.5], 2),
        (["good.onnx", "--faultmap", "chip.npz", *JUDGED, "--min-accuracy", 90], 2),
        (["good.onnx", "--faultmap", "chip.npz", *JUDGED, "--max-drop", "nan"], 2),
        (["good.onnx", "--faultmap", "chip.npz", "--data", TEST_DATA, "--reference", "good.onnx"], 2),
        (["good.onnx", "--faultmap", "chip.npz", "--protect", "*"], 2),
        (["float.onnx", "--faultmap", "chip.npz"], 2),
        (["chip.npz", "--faultmap", "chip.npz"], 2),
    ],
)
def test_the_exit_code_and_junit_agree(cli, files, arguments, code):
    assert cli("gate", *arguments, "--junit", "out.xml").code == code
    suite = ElementTree.parse("out.xml").getroot()
    assert (suite.find(".//failure") is not None, suite.find(".//error") is not None) == (code == 1, code == 2)


def test_calibration_data_cannot_judge():
    model = convert(MODEL, CHIP, data=TRAINING_DATA).model
    with pytest.raises(InputError, match="calibrated or trained on"):
        gate(model, CHIP, data=TRAINING_DATA, min_accuracy=0.5)


def test_labels_on_which_the_original_has_nothing_to_lose_cannot_judge(converted):
    data = dict(np.load(TEST_DATA))
    with pytest.raises(InputError, match="no drop could exceed"):
        gate(converted, CHIP, data=data | {"labels": (data["labels"] + 1) % 10}, reference=MODEL, max_drop=1)


def test_a_drop_cannot_be_judged_without_labels():
    with pytest.raises(InputError, match="--max-drop needs labels"):
        gate(convert(cnn(), CHIP).model, CHIP, data=pictures(), reference=cnn(), max_drop=1)


def test_limits_may_live_in_a_file_and_options_win(cli, files):
    Path("gate.toml").write_text("min-accuracy = 1\nmapping = 'tpu'")
    command = "gate", "good.onnx", "--faultmap", "chip.npz", "--data", TEST_DATA, "--config", "gate.toml", "--json"
    assert cli(*command).json["passed"] is False
    figures = cli(*command, "--min-accuracy", 0.5).json
    assert (figures["passed"], figures["weights_checked"], figures["digests"]["faultmap"]) == (True, 76816, CHIP.digest)
    assert all(len(figures["digests"][name]) == 64 for name in ("model", "mapping", "data"))
    Path("gate.toml").write_text("max_dorp = 1")
    assert "max_dorp is unknown" in cli(*command).err


def test_names_stay_text_in_every_output(cli, monkeypatch):
    name = "<script>|[x](y)$a^$\x1b[2J\n"
    graph = Graph()
    onnx.save(
        graph.model(
            graph.MatMul(graph.MatMul(graph.input("n", 4), graph.dequantized(4, 4), name=name), graph.dequantized(4, 4))
        ),
        "m.onnx",
    )
    FaultMap(CHIP.stuck0, CHIP.stuck1, name).save("chip.npz")
    Path("summary").write_text("before\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary")
    outputs = [
        cli(
            "convert", "m.onnx", "--faultmap", "chip.npz", "-o", "c.onnx", "--report", "c.html", "--report", "c.svg"
        ).out
    ]
    outputs.append(cli("gate", "c.onnx", "--faultmap", "chip.npz", "--junit", "g.xml", "--report", "g.html").out)
    assert all("<script>" in text and "\x1b" not in text for text in outputs)
    assert all(
        "&lt;script&gt;" in Path(page).read_text() and "<script" not in Path(page).read_text()
        for page in ("c.html", "g.html")
    )
    assert "<script>" in ElementTree.parse("g.xml").findall(".//system-out")[1].text
    assert Path("summary").read_text().startswith("before\n###")
    assert r"\<script\>\|\[x\]" in Path("summary").read_text()
    assert ElementTree.parse("c-faultmap.svg").getroot().tag.endswith("svg")
