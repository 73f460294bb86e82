from typing import get_args

import pytest
from builders import Graph
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from faqonnx import Model
from faqonnx.graph.channels.rules import RULES
from faqonnx.graph.channels.tracking import find_channels
from faqonnx.graph.operators import TABLE, ChannelRule, Traits
from faqonnx.graph.weights.network import find_network

# The names of each operator's inputs in onnxruntime: in its own domain if it has the operator there, at the last version.
INPUTS = {
    schema.name: [each.name.lower() for each in schema.inputs]
    for schema in sorted(get_all_operator_schema(), key=lambda schema: (schema.domain, schema.since_version))
    if schema.domain in ("", "com.microsoft")
}


@pytest.mark.parametrize(
    "name", [name for name, row in TABLE.items() if name in INPUTS and (row.weights or row.output_scale is not None)]
)
def test_a_rows_slots_are_those_of_onnxruntimes_schema(name):
    row = TABLE[name]
    scales, zero_points = [row.output_scale], [row.output_zero_point]
    for operand in row.weights:
        scales += [operand.scale, operand.activation_scale]
        zero_points += [operand.zero_point, operand.activation_zero_point]
        assert operand.bias is None or INPUTS[name][operand.bias] in ("b", "c", "bias")
        assert not any(word in INPUTS[name][operand.slot] for word in ("scale", "zero", "bias"))
    assert all("scale" in INPUTS[name][slot] for slot in scales if slot is not None)
    assert all("zero" in INPUTS[name][slot] for slot in zero_points if slot is not None)


def test_each_channel_rule_has_a_function():
    assert set(get_args(ChannelRule)) == {*RULES, "layer", "heads"}


def test_one_row_lets_channels_pass_a_new_operator(monkeypatch):
    graph = Graph()
    hidden = graph.Atan(graph.MatMul(graph.input("n", 8), graph.dequantized(8, 8), name="first"), name="new")
    network = find_network(Model.load(graph.model(graph.MatMul(hidden, graph.dequantized(8, 8)))))
    assert find_channels(network).pinned == {"first": "its channels meet the Atan node new"}
    monkeypatch.setitem(TABLE, "Atan", Traits(channels="elementwise"))
    assert [len(group) for group in find_channels(network).groups] == [8]
