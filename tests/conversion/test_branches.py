"""Calibration reaches into both branches of an If, and equal weights stay one tensor."""

import numpy as np
import pytest
from builders import Graph, error, run
from decoders import merged_decoder, token_ids

from faqonnx import Model, convert, gate, generate_faultmap
from faqonnx.graph.scope import Scope
from faqonnx.runtime.branches import batches_for

CHIP = generate_faultmap(0.08, 0)
MIXING = np.random.default_rng(1).normal(size=(6, 64))


def samples(seed, sign=1):
    """Inputs that lie near a subspace, so that a fit gains much. The sign of the first one chooses the branch."""
    random = np.random.default_rng(seed)
    x = (random.normal(size=(400, 1, 6)) @ MIXING + 0.1 * random.normal(size=(400, 1, 64))).astype(np.float32)
    x[..., 0] = sign * np.abs(x[..., 0])
    return x


def branching(blocks=False):
    """Both branches read the same two stored tensors, and give their own tensors the same names."""
    outer = Graph()
    x = outer.input("n", 1, 64)
    scale, form = (np.full((2, 64), 0.005, "f4"), {"axis": 0, "block_size": 32}) if blocks else (np.float32(0.005), {})
    stored = [(outer.stored(outer.codes(64, 64), f"w{n}"), outer.stored(scale, f"s{n}")) for n in range(2)]

    def branch():
        graph = Graph()
        first, second = (graph.DequantizeLinear(*each, **form) for each in stored)
        return graph.graph(graph.MatMul(graph.Relu(graph.MatMul(x, first)), second))

    is_positive = outer.Greater(outer.ReduceSum(outer.Gather(x, np.int64(0), axis=2), keepdims=0), np.float32(0))
    return outer.model(outer.If(is_positive, then_branch=branch(), else_branch=branch(), name="if"))


def stored_bytes(model):
    return sum(len(each.raw_data) for scope in Scope(Model.load(model)).scopes() for each in scope.tensors.values())


@pytest.mark.parametrize("blocks", [False, True])
def test_twins_stay_one_tensor_and_the_data_gains_in_both_branches(blocks):
    original, fresh = branching(blocks), [samples(2, sign) for sign in (1, -1)]
    results = [convert(original, CHIP, **options) for options in ({}, {"data": samples(0)})]
    for result in results:
        assert stored_bytes(result.model) == stored_bytes(original)
        assert gate(result.model, CHIP).passed
    for x in fresh:
        plain, fitted = (error(run(result.model, x), run(original, x)) for result in results)
        assert fitted < 0.7 * plain


def test_a_branch_is_fitted_on_the_batches_that_take_it():
    root, batches = Scope(Model.load(branching())), [{"x": samples(0, sign)} for sign in (1, -1, 1)]
    node = next(node for node in root.nodes if node.op_type == "If")
    taken = {
        field.name: [bool(batch["x"][0, 0, 0] > 0) for batch in batches_for(scope, batches)]
        for field, scope in zip(node.attribute, root.children[id(node)], strict=True)
    }
    assert taken == {"then_branch": [True, True], "else_branch": [False]}


@pytest.mark.parametrize("traced_with_one_token", [False, True])
def test_both_branches_of_a_merged_decoder_are_calibrated(traced_with_one_token):
    original = merged_decoder(traced_with_one_token=traced_with_one_token)
    result = convert(original, CHIP, data=token_ids(32 * 96).reshape(-1, 32), mapping="linear")
    assert [layer.method for layer in result.layers] == ["calibrated"] * 6
