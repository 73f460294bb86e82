import itertools

import numpy as np
import pytest
from builders import Graph, run

from faqonnx import Model
from faqonnx.graph.scope import Scope, clamped, slices

EDGES = [-(2**63), -(2**31), -6, -5, -2, -1, 0, 2, 4, 5, 6, 2**31 - 2, 2**31 - 1, 2**31, 2**63 - 1]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_takes_what_onnxruntime_takes(step):
    graph, values = Graph(), np.arange(5, dtype=np.float32)
    x = graph.input(5)
    parts = [graph.Slice(x, [start], [end], [-1], [step]) for start, end in itertools.product(EDGES, EDGES)]
    model = graph.model(graph.Concat(*(name for part in parts for name in (part, np.float32([-1]))), axis=0))
    scope = Scope(Model.load(model))
    ours = [[*values[clamped(slices(scope, scope.producers[part])[-1], 5)], -1] for part in parts]
    assert np.array_equal(np.concatenate(ours), run(model, values))


@pytest.mark.parametrize("step", [1, -1, -3])
def test_a_sliced_constant_has_the_value_that_onnxruntime_gives_it(step):
    graph = Graph()
    values = graph.stored(np.arange(5, dtype=np.float32))
    parts = [graph.Slice(values, [start], [end], [0], [step]) for start, end in itertools.product(EDGES, EDGES)]
    joined = graph.Concat(*(name for part in parts for name in (part, np.float32([-1]))), axis=0)
    model = graph.model(graph.Add(joined, graph.input(1)))
    assert np.array_equal(Scope(Model.load(model)).constant(joined), run(model, np.zeros(1, np.float32)))
