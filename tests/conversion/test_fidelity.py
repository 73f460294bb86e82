"""Whether a conversion notices that its result is far from the original, and records it."""

import numpy as np
import pytest
from builders import Graph, cnn, pictures
from decoders import WIDTH, decoder, merged_decoder
from onnx import helper

import faqonnx
from faqonnx.conversion.probed import outputs_on_probes
from faqonnx.evaluation.options import TaskOptions
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.network import find_network


def recorded(path):
    return Provenance.read(Model.load(path)).far_from_original


@pytest.mark.parametrize("options", [{"method": "nearest"}, {}, {"data": pictures(64)}])
@pytest.mark.parametrize(("rate", "far"), [(0.001, False), (0.98, True)])
def test_the_file_records_whether_it_is_far_from_the_original(tmp_path, options, rate, far):
    result = faqonnx.convert(cnn(), faqonnx.generate_faultmap(rate, 0), tmp_path / "out.onnx", **options)
    assert recorded(result.output) is result.fidelity.after.is_far is far


def test_outputs_that_were_not_compared_are_not_recorded_as_close(tmp_path):
    result = faqonnx.convert(cnn(), faqonnx.generate_faultmap(0.98, 0), tmp_path / "out.onnx", fidelity=False)
    assert recorded(result.output) is None


def test_hardening_keeps_the_record(tmp_path):
    ruined = faqonnx.convert(cnn(), faqonnx.generate_faultmap(0.98, 0)).model
    assert recorded(faqonnx.harden(ruined, pictures(64), tmp_path / "out.onnx").output) is True


def two_heads():
    """Like a detector: one output joins boxes, which are mostly their anchors, and scores that stay near 0."""
    graph = Graph()
    features = graph.Relu(graph.Conv(graph.input("n", 3, 16, 16), graph.dequantized(16, 3, 1, 1)))
    boxes = graph.Conv(features, graph.dequantized(4, 16, 1, 1), name="boxes")
    scores = graph.Conv(features, graph.dequantized(3, 16, 1, 1), np.full(3, -9, np.float32), name="scores")
    anchors = graph.random.uniform(20, 600, (4, 16, 16)).astype(np.float32)
    return graph.model(
        graph.Reshape(graph.Concat(graph.Add(boxes, anchors), graph.Sigmoid(scores), axis=1), [0, 7, -1])
    )


def decoder_with_a_second_output():
    model, graph = decoder("plain"), Graph()
    embedded = next(node.output[0] for node in model.graph.node if node.op_type == "Gather")
    weights = graph.DequantizeLinear(
        graph.stored(graph.codes(WIDTH, 8), "w"), graph.stored(np.float32(0.01), "s"), name="d"
    )
    name = graph.MatMul(embedded, weights, name="extra")
    model.graph.node.extend(graph.nodes)
    model.graph.initializer.extend(graph.initializers)
    model.graph.output.append(helper.make_tensor_value_info(name, 1, None))
    return model


@pytest.mark.parametrize(
    ("build", "ruined"),
    [
        (two_heads, "boxes"),
        (two_heads, "scores"),
        (decoder_with_a_second_output, "extra"),
        (merged_decoder, "first/head"),
        (merged_decoder, "cached/head"),
    ],
)
def test_one_ruined_head_output_or_branch_is_far_and_a_nudged_one_is_not(build, ruined):
    model = Model.load(build())
    reference = outputs_on_probes(find_network(model))

    def is_far(damage):
        comparison = reference.compare(
            model, TaskOptions(), lambda each: damage(each.codes()) if each.name == ruined else None
        )
        return comparison.is_far

    assert is_far(np.random.default_rng(0).permutation)
    assert not is_far(lambda codes: codes ^ 1)


def test_an_option_of_another_task_is_an_error_and_no_note():
    with pytest.raises(faqonnx.InputError, match="--nms-iou has no effect"):
        faqonnx.convert(cnn(), faqonnx.generate_faultmap(0.01, 0), nms_iou=0.3)


@pytest.mark.parametrize(("rate", "far"), [(0.001, False), (0.9, True)])
def test_a_decoder_that_takes_one_token_at_a_time_is_compared_too(rate, far):
    result = faqonnx.convert(decoder("genai", length=1), faqonnx.generate_faultmap(rate, 0), method="nearest")
    assert result.provenance.far_from_original is far
