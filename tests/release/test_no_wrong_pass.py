"""The gate passes no artifact that an independent run finds ruined, and it passes the undamaged ones.

A new task, memory, image format or kind of damage adds a row here. Most damage is done before the conversion, so that the
artifact's record is true and its weights read back: only the data can show it.
"""

import copy
from dataclasses import dataclass, field
from pathlib import Path

import compilers
import numpy as np
import onnx
import onnxruntime
import pytest
from builders import Graph
from decoders import decoder, merged_decoder, token_ids
from onnx import numpy_helper
from simulator import SimulatedChip

import faqonnx

DEMO = Path(faqonnx.__file__).with_name("demo")
RUINED = 0.5  # an output's error, over its spread between the samples
RANDOM = np.random.default_rng(0)
VECTORS = RANDOM.normal(size=(400, 32)).astype(np.float32)
PICTURES = RANDOM.normal(size=(300, 3, 32, 32)).astype(np.float32)
WINDOWS = token_ids(100 * 24).reshape(100, 24)


@dataclass
class Case:
    model: onnx.ModelProto
    inputs: dict
    options: dict  # the task and the limits
    for_the_gate: dict = field(default_factory=dict)  # labels, or inputs in another form
    blind_spot: bool = False  # the limits or the data miss a layer, so not even the undamaged artifact may pass

    def gate(self, artifact, chip, **hardware):
        data = self.inputs | self.for_the_gate
        return faqonnx.gate(artifact, chip, reference=self.model, data=data, **self.options, **hardware).passed

    def finds_ruined(self, model):
        pairs = zip(every_output(model, self.inputs), every_output(self.model, self.inputs), strict=True)
        return any(not (ours - theirs).std() < RUINED * (theirs - theirs.mean(0)).std() for ours, theirs in pairs)


def every_output(model, inputs):
    """By plain onnxruntime, for both values of a switch among the inputs. A decoder's caches are left out."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [each.name for each in session.get_outputs() if "present" not in each.name]
    known = inputs | {"past_key_values.0.key": np.zeros((len(WINDOWS), 4, 0, 16), np.float32)}
    for switch in (False, True):
        known |= dict.fromkeys(("use_cache_branch", "switch"), np.array([switch]))
        yield from session.run(names, {each.name: known[each.name] for each in session.get_inputs()})


def dense(graph, x, filters):
    return graph.MatMul(x, graph.dequantized(32, filters))


def convolution(graph, x, channels, filters, size):
    return graph.Conv(x, graph.dequantized(filters, channels, size, size), strides=[size, size])


def classifier():
    data = np.load(DEMO / "digits_test.npz")
    inputs, labels = ({name: data[name][:150]} for name in ("input", "labels"))
    return Case(onnx.load(DEMO / "digits.onnx"), inputs, {"max_drop": 5}, labels)


def two_heads(**limits):
    graph = Graph()
    trunk = dense(graph, graph.input("n", 32), 32)
    model = graph.model(dense(graph, trunk, 10), graph.Mul(dense(graph, trunk, 8), np.float32(1e-3)))
    return Case(model, {"x": VECTORS}, {"task": "classify"} | limits, blind_spot="min_cosine" not in limits)


def switched():
    graph = Graph()
    trunk, switch = dense(graph, graph.input("n", 32), 32), graph.input(1, dtype=np.bool_, name="switch")
    model = graph.model(graph.Where(switch, dense(graph, trunk, 10), dense(graph, trunk, 10)))
    inputs = {"x": VECTORS[:, None], "switch": np.zeros((len(VECTORS), 1), bool)}  # each entry is one run
    return Case(model, {"x": VECTORS}, {"task": "classify", "min_agreement": 0.8}, inputs, blind_spot=True)


def vectors(task, limit):
    graph = Graph()
    model = graph.model(dense(graph, graph.Relu(dense(graph, graph.input("n", 32), 32)), 24))
    return Case(model, {"x": VECTORS}, {"task": task, "require": limit})


def segmenter():
    graph = Graph()
    model = graph.model(convolution(graph, convolution(graph, graph.input("n", 3, 32, 32), 3, 16, 2), 16, 5, 1))
    return Case(model, {"x": PICTURES}, {"task": "segment", "channels": "first", "min_agreement": 0.8})


def detector(**head):
    """YOLOv8's rows, with one layer for the boxes and one for the classes."""
    graph = Graph()
    trunk = convolution(graph, graph.input("n", 3, 32, 32), 3, 16, 8)
    anchors = np.float32([[x, y, 6, 6] for y in range(4, 32, 8) for x in range(4, 32, 8)]).T
    offsets, scores = (graph.Reshape(convolution(graph, trunk, 16, count, 1), [0, count, 16]) for count in (4, 3))
    boxes = graph.Add(graph.Mul(graph.Tanh(offsets), np.float32(3)), anchors)
    model = graph.model(graph.Concat(boxes, graph.Sigmoid(graph.Sub(scores, np.float32(4))), axis=1))
    return Case(model, {"x": PICTURES}, {"task": "detect", "require": "box_f1>=0.8"} | head, blind_spot=not head)


CASES = {
    "classifier": classifier,
    "two heads, both limited": lambda: two_heads(min_agreement=0.8, min_cosine=0.9),
    "two heads, one limited": lambda: two_heads(min_agreement=0.8),
    "a branch that the data never takes": switched,
    "embedding": lambda: vectors("embed", "cosine>=0.9"),
    "regressor": lambda: vectors("regress", "sqnr_db>=10"),
    "segmenter": segmenter,
    "detector": lambda: detector(head="yolov8"),
    "detector of an unknown head": detector,
    "decoder": lambda: Case(decoder("plain"), {"input_ids": WINDOWS}, {"require": "kl<=0.05"}),
    "merged decoder": lambda: Case(merged_decoder(), {"input_ids": WINDOWS}, {"require": "kl<=0.05"}),
}


def weight_tensors(graph):
    inner = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    own = [each for each in graph.initializer if each.data_type == onnx.TensorProto.INT8 and len(each.dims) > 1]
    return own + [tensor for each in inner for tensor in weight_tensors(each)]


def with_each_layer_ruined(model):
    for place in range(len(weight_tensors(model.graph))):
        ruined = copy.deepcopy(model)
        tensor = weight_tensors(ruined.graph)[place]
        codes = numpy_helper.to_array(tensor)
        tensor.raw_data = np.random.default_rng(place).permutation(codes.ravel()).tobytes()
        yield ruined


def converted(model, chip, **hardware):
    return faqonnx.convert(model, chip, method="nearest", fidelity=False, **hardware).model.proto


def require_right_verdicts(case, chip, **hardware):
    assert case.gate(converted(case.model, chip, **hardware), chip, **hardware) != case.blind_spot
    artifacts = [converted(each, chip, **hardware) for each in with_each_layer_ruined(case.model)]
    ruined = list(filter(case.finds_ruined, artifacts))
    assert ruined and not any(case.gate(artifact, chip, **hardware) for artifact in ruined)


@pytest.mark.parametrize("name", CASES)
def test_a_ruined_layer_head_or_branch_passes_in_no_task(name):
    require_right_verdicts(CASES[name](), faqonnx.generate_faultmap(0.0005, 0), mapping="linear")


@pytest.mark.parametrize("mapping", ["tpu", "nvdla", "gemmini", "secded", "crossbar"])
def test_a_ruined_layer_or_another_chip_passes_in_no_memory(mapping):
    case, cell_bits = classifier(), faqonnx.Mapping.load(mapping).cell_bits
    columns = 288 if mapping == "secded" else 256
    chip, other = (faqonnx.generate_faultmap(rate, 1, columns=columns, cell_bits=cell_bits) for rate in (0.002, 0.3))
    require_right_verdicts(case, chip, mapping=mapping)
    artifact = converted(case.model, chip, mapping=mapping)
    assert not case.gate(artifact, other, mapping=mapping)
    del artifact.metadata_props[:]
    assert not case.gate(artifact, other, mapping=mapping)


def test_an_artifact_whose_operators_were_given_another_meaning_does_not_pass():
    chip = faqonnx.generate_faultmap(0.002, 0)
    artifact = converted(classifier().model, chip)
    assert faqonnx.gate(artifact, chip).passed
    artifact.opset_import[0].version += 1
    assert "opset was changed" in faqonnx.gate(artifact, chip).problems


def test_an_artifact_that_its_conversion_ruined_does_not_pass_without_data():
    case = classifier()
    for rate, is_ruined in ((0.002, False), (0.9, True)):
        simulated = SimulatedChip.random(rate, 0)
        chip = faqonnx.FaultMap(*simulated.masks())
        artifact = faqonnx.convert(case.model, chip).model.proto
        assert case.finds_ruined(simulated.load(artifact)) == is_ruined
        assert faqonnx.gate(artifact, chip).status == ("undecided" if is_ruined else "passed")


@pytest.mark.parametrize("form", compilers.WRITERS)
def test_a_damaged_image_of_a_good_artifact_passes_in_no_format(form, monkeypatch, tmp_path):
    case, write, chip = classifier(), compilers.WRITERS[form], faqonnx.generate_faultmap(0.02, 0, rows=512)
    compilers.install(monkeypatch, lambda model: write(compilers.plain(model)))
    section = compilers.SECTION if form == "elf" else None
    learned = faqonnx.learn_mapping(
        case.model, compilers.COMMAND, tmp_path / "npu.toml", weights_only=True, section=section
    )
    hardware = {"mapping": learned.mapping, "protect": "first"}
    artifact = faqonnx.convert(case.model, chip, **hardware).model.proto

    def passes(file):
        (tmp_path / "image").write_bytes(file)
        return case.gate(artifact, chip, image=tmp_path / "image", **hardware)

    assert passes(write(compilers.plain(artifact)))
    damaged = compilers.damaged_images(artifact, case.model).values()
    with np.errstate(all="ignore"):
        ruined = [image for image in damaged if case.finds_ruined(compilers.decompiled(image, artifact))]
    assert len(ruined) > 5 and not any(passes(write(image)) for image in ruined)
    assert form == "raw" or not passes(write(compilers.plain(artifact), compilers.ADDRESS + 0x1000))
