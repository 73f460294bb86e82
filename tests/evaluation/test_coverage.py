"""A pass needs every layer on the chip to have run, and to feed an output that a limit judges."""

import numpy as np
import onnx
import pytest
from builders import Graph
from decoders import merged_decoder, perplexity, token_ids
from onnx import TensorProto

import faqonnx

HEALTHY = faqonnx.FaultMap.healthy((64, 64))
SAMPLES = np.random.default_rng(0).normal(size=(200, 16)).astype(np.float32)
WINDOWS = token_ids(24 * 16).reshape(24, 16)


def layer(graph, x, name, filters=16):
    return graph.MatMul(x, graph.dequantized(16, filters), name=name)


def two_heads(joined_by):
    """The input `task` chooses between the layers a and b."""
    graph = Graph()
    trunk = layer(graph, graph.input("n", 16), "trunk")
    task = graph.input("n", dtype=np.int64, name="task")
    is_b = graph.Cast(graph.Unsqueeze(task, [1]), to=TensorProto.BOOL)
    if joined_by == "If":
        bodies = {}
        for key, name in (("else_branch", "a"), ("then_branch", "b")):
            body = Graph(ord(name))
            bodies[key] = onnx.compose.add_prefix_graph(body.graph(layer(body, trunk, name)), name, rename_nodes=False)
            bodies[key].node[0].name = f"{name}_weights"
        return graph.model(graph.If(graph.Cast(graph.ReduceMax(task), to=TensorProto.BOOL), **bodies))
    a = layer(graph, trunk, "a")
    b = None if joined_by == "state" else layer(graph, trunk, "b")
    if joined_by == "Where":
        return graph.model(graph.Where(is_b, b, a))
    if joined_by == "Relu":
        return graph.model(
            graph.Add(
                a,
                graph.Mul(
                    b,
                    graph.Relu(
                        graph.Sub(graph.Mul(graph.Cast(is_b, to=TensorProto.FLOAT), graph.Sigmoid(a)), np.float32(0.01))
                    ),
                ),
            )
        )
    if joined_by == "state":
        state = graph.Expand(graph.Cast(graph.Unsqueeze(task, [1]), to=TensorProto.FLOAT), [1, 16])
        return graph.model(graph.Add(a, layer(graph, state, "b")))
    if joined_by == "Mul":
        return graph.model(graph.Add(a, graph.Mul(b, graph.Cast(is_b, to=TensorProto.FLOAT))))
    both = graph.Concat(graph.Unsqueeze(a, [1]), graph.Unsqueeze(b, [1]), axis=1)
    return graph.model(graph.GatherND(both, graph.Unsqueeze(task, [1]), batch_dims=1))


def gate(model, data, **options):
    return faqonnx.gate(
        model, HEALTHY, reference=model, data=data, **{"task": "classify", "min_agreement": 0.9} | options
    )


@pytest.mark.parametrize("joined_by", ["If", "Where", "Mul", "Relu", "state", "GatherND"])
def test_a_layer_that_the_data_never_chose_is_named(joined_by):
    model, tasks = two_heads(joined_by), np.zeros(len(SAMPLES), np.int64)
    verdict = gate(model, {"x": SAMPLES, "task": tasks})
    assert verdict.status == "undecided" and "the layers b did not run" in verdict.problems
    assert gate(model, {"x": SAMPLES, "task": tasks}, protect="b").passed
    tasks[-1] = 1
    assert gate(model, {"x": SAMPLES, "task": tasks}).passed


@pytest.mark.parametrize("second", ["own layer", "own filters", "all filters", "same layer", "no output"])
def test_a_layer_must_feed_an_output_that_a_limit_reads(second):
    graph = Graph()
    trunk = layer(graph, graph.input("n", 16), "trunk")
    if second == "own filters":
        outputs = graph.Split(layer(graph, trunk, "b", 20), [16, 4], axis=1, outputs=2)
    elif second == "all filters":
        outputs = [graph.Slice(whole := layer(graph, trunk, "b", 20), [0], [16], [1]), whole]
    else:
        outputs = [layer(graph, trunk, "a"), trunk if second == "same layer" else layer(graph, trunk, "b")]
    model = graph.model(*outputs[: 1 if second == "no output" else 2])
    verdict = gate(model, SAMPLES)
    assert verdict.passed == (second == "same layer")
    assert verdict.passed or "the layers b have weights that do not feed it" in verdict.problems
    assert gate(model, SAMPLES, min_cosine=0.9).passed == (second != "no output")


def test_a_limit_judges_no_output_that_it_ignores_or_cannot_tell_from_a_constant():
    graph = Graph()
    trunk = layer(graph, graph.input("n", 16), "trunk")
    model = graph.model(layer(graph, trunk, "a"), graph.Add(layer(graph, trunk, "b"), np.float32(20)))

    def errors(outputs, expected, _):
        return {f"error{at}": np.abs(outputs[at] - expected[at]).mean(1) for at in (0, 1)}

    assert "the layers b" in gate(model, SAMPLES, min_cosine=0.9).problems
    assert "the layers b" in gate(model, SAMPLES, metric=errors, require="error0<=5").problems
    assert gate(model, SAMPLES, metric=errors, require="error1<=5").passed


def test_an_embedding_hides_no_further_output_in_a_mean():
    def model(*order):
        graph = Graph()
        trunk = layer(graph, graph.input("n", 16), "trunk")
        maps = graph.Gather(graph.Reshape(layer(graph, trunk, "b", 32), [-1, 4, 2, 4]), order, axis=3)
        return graph.model(layer(graph, trunk, "a"), maps)

    options = {"reference": model(0, 1, 2, 3), "data": SAMPLES, "task": "embed", "min_cosine": 0.9}
    assert faqonnx.gate(model(0, 1, 2, 3), HEALTHY, **options).passed
    assert faqonnx.gate(model(3, 2, 1, 0), HEALTHY, **options).status == "failed"


@pytest.mark.parametrize("traced_with_one_token", [False, True])
def test_both_branches_of_a_merged_decoder_give_the_perplexity_of_the_first(traced_with_one_token):
    model = merged_decoder(traced_with_one_token=traced_with_one_token)
    result = faqonnx.evaluate(model, WINDOWS)
    assert result.figures["perplexity"] == pytest.approx(perplexity(model, WINDOWS), rel=1e-4)
    assert faqonnx.gate(model, HEALTHY, reference=model, data=WINDOWS, require="perplexity_ratio<=1.05").passed


@pytest.mark.parametrize("ruined", ["first/head", "cached/head", "cached/key"])
def test_a_merged_decoder_is_as_good_as_its_worse_branch(ruined):
    original = merged_decoder()
    verdict = faqonnx.gate(merged_decoder(ruined=ruined), HEALTHY, reference=original, data=WINDOWS, require="kl<=1e-4")
    assert verdict.status == "failed"
    assert ("with a cache" if "cached" in ruined else "without a cache") in verdict.problems
