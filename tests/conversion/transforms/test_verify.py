import numpy as np
import pytest
from builders import FORMS, Graph, cnn, pictures, quantized
from onnx import TensorProto
from random_graphs import outputs_of

from faqonnx import InputError, Model
from faqonnx.conversion.transforms import verify
from faqonnx.conversion.transforms.verify import verified
from faqonnx.graph.channels import tracking as channels
from faqonnx.graph.channels.renumber import Renumbering
from faqonnx.graph.operators.table import TABLE
from faqonnx.graph.weights.network import find_network

BATCHES = [{"x": Graph(1).floats(8, 16, fan_in=2)}]


@pytest.fixture
def broken_rule(monkeypatch):
    """CumSum is taken to treat every channel alike."""
    monkeypatch.setitem(TABLE, "CumSum", TABLE["Add"])


@pytest.fixture
def runs(monkeypatch):
    """The outputs of each run of a model."""
    results, run_model = [], verify.run_model
    monkeypatch.setattr(
        verify, "run_model", lambda *given, **how: results.append(run_model(*given, **how)) or results[-1]
    )
    return results


def shuffling(model):
    network = find_network(Model.load(model))
    renumbering = Renumbering.identity(channels.find_channels(network))
    for group in renumbering.channels.groups:
        renumbering.sources[group] = np.roll(group, len(group) // 2)
    return network, renumbering


def block(graph, x, name, width=16, between=None):
    """Two layers, and so one group of channels that belongs to the layer of this name."""
    hidden = graph.Relu(graph.MatMul(x, graph.dequantized(16, width), name=name))
    return graph.MatMul(between(graph, hidden) if between else hidden, graph.dequantized(width, 16))


def summed(graph, x):
    return graph.CumSum(x, np.array(-1))


def small_branch(graph, x):
    return [graph.Add(x, graph.Mul(block(graph, x, "bad", between=summed), np.float32(1e-4)))]


def second_output(graph, x):
    return [graph.Mul(x, np.float32(1e6)), block(graph, x, "bad", between=summed)]


def some_nan(graph, x):
    return [graph.Log(block(graph, x, "bad", between=summed))]


def noisy(graph, x):
    return [graph.Add(graph.RandomNormalLike(x, scale=100.0), block(graph, x, "bad", between=summed))]


def class_only(graph, x):
    return [graph.Cast(graph.ArgMax(block(graph, x, "bad", between=summed), axis=1), to=TensorProto.FLOAT)]


def model_with(ending):
    graph = Graph()
    stream = block(graph, block(graph, graph.input("n", 16), "first"), "second")
    return graph.model(*ending(graph, stream))


@pytest.mark.parametrize("ending", [small_branch, second_output, some_nan, noisy, class_only])
def test_only_the_group_at_fault_stays_in_place(broken_rule, ending):
    network, renumbering = shuffling(model_with(ending))
    checked, reasons = verified(network, renumbering, BATCHES)
    assert reasons == {"bad": "moving its channels changed the model's outputs"}
    assert checked.moved == renumbering.moved - 16 > 0
    assert checked.channels.pinned["bad"] == reasons["bad"]
    assert network.model.proto == model_with(ending)
    if ending is not noisy:
        checked.apply(network)
        before, after = (outputs_of(each, BATCHES[0])[-1] for each in (model_with(ending), network.model.proto))
        assert np.allclose(after, before, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("ending", [small_branch, second_output, some_nan, noisy, class_only])
def test_sound_rules_pass(ending):
    network, renumbering = shuffling(model_with(ending))
    checked, reasons = verified(network, renumbering, BATCHES)
    assert (checked.moved, reasons) == (renumbering.moved, {})


def test_two_faults_are_both_found(broken_rule):
    graph = Graph()
    x = graph.input("n", 16)
    for name in "abcde":
        x = block(graph, x, name, between=summed if name in "be" else None)
    assert verified(*shuffling(graph.model(x)), BATCHES)[1].keys() == {"b", "e"}


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_usual_check_is_one_run_when_the_outputs_are_given(form, runs):
    network, renumbering = shuffling(cnn(*form))
    batches = [{"x": pictures(4)}]
    expected = verify.run_model(network.model, batches)
    assert verified(network, renumbering, batches, expected=expected)[1] == {}
    assert len(runs) == 2


def dynamic_transformer(faulty=False):
    graph = Graph()
    stream = graph.MatMul(graph.input("n", 16), graph.floats(16, 128, fan_in=16))
    for depth in range(6):
        normal = graph.Div(stream, graph.Sqrt(graph.ReduceMean(graph.Mul(stream, stream), [-1])))
        hidden = graph.Relu(graph.MatMul(normal, graph.floats(128, 128), name=f"up{depth}"))
        branch = graph.MatMul(summed(graph, hidden) if faulty and depth == 3 else hidden, graph.floats(128, 128))
        stream = graph.Add(stream, graph.Mul(branch, np.float32(0.003)) if depth == 3 else branch)
    return quantized(graph.model(graph.MatMul(stream, graph.floats(128, 4))), {}, "dynamic", signed=False)


@pytest.mark.parametrize("faulty", [False, True])
def test_flipped_codes_are_told_from_a_fault(broken_rule, runs, faulty):
    batches = [{"x": Graph(1).floats(4096, 16, fan_in=2)}]
    reasons = verified(*shuffling(dynamic_transformer(faulty)), batches)[1]
    assert np.abs(runs[0][0][0] - runs[1][0][0]).max() > 1e-3  # far more than the order of a sum makes by itself
    assert list(reasons) == ["up3_quant"] * faulty


def test_channels_that_feed_only_nan_are_not_taken_on_trust():
    def ending(graph, x):
        return [x, graph.Sqrt(graph.Sub(block(graph, x, "unseen"), np.float32(1e9)))]

    reasons = verified(*shuffling(model_with(ending)), BATCHES)[1]
    assert list(reasons) == ["unseen"]
    assert "could not be checked" in reasons["unseen"]


@pytest.mark.parametrize("batches", [[], [{"x": np.zeros((2, 5), np.float32)}]])
def test_a_model_that_does_not_run_is_an_input_error(batches):
    with pytest.raises(InputError):
        verified(*shuffling(model_with(small_branch)), batches)
