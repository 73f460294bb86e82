"""A cache keeps its meaning, since another model file or the application may fill it or read it."""

import numpy as np
import onnxruntime
import pytest
from builders import Graph, error
from onnx import TensorProto, helper

from faqonnx import Model, convert, generate_faultmap
from faqonnx.conversion.transforms.verify import verified
from faqonnx.graph.channels.renumber import Renumbering
from faqonnx.graph.channels.tracking import find_channels
from faqonnx.graph.weights.network import find_network

IDS = np.random.default_rng(0).integers(48, size=(2, 12))


def attention(past=True, present=True, scales=()):
    """One layer of GroupQueryAttention, with two heads of 16 values. With `scales` its cache is int8."""
    graph, dtype = Graph(), np.int8 if scales else np.float32
    ids = graph.input("batch", "tokens", dtype=np.int64, name="input_ids")
    mask = graph.input("batch", "total", dtype=np.int64, name="attention_mask")
    cache = [graph.input("batch", 2, "past", 16, dtype=dtype, name=f"past.{each}") if past else "" for each in "kv"]
    last = graph.Cast(graph.Sub(graph.ReduceSum(mask, [1], keepdims=0), np.int64(1)), to=TensorProto.INT32)
    total = graph.Cast(graph.Gather(graph.Shape(mask), np.int64(1)), to=TensorProto.INT32)
    x = graph.Gather(graph.floats(48, 64, fan_in=2), ids)
    qkv = [graph.MatMul(x, graph.dequantized(64, width)) for width in (64, 32, 32)]
    quantized = {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": 8}
    mixed, *caches = graph.GroupQueryAttention(
        *qkv,
        *cache,
        last,
        total,
        *([""] * 5 + list(scales) if scales else []),
        **(quantized if scales else {}),
        num_heads=4,
        kv_num_heads=2,
        outputs=3,
        domain="com.microsoft",
        name="present",
    )
    logits = graph.MatMul(graph.MatMul(mixed, graph.dequantized(64, 64)), graph.dequantized(64, 48), name="logits")
    model = graph.model(logits, *caches * present)
    for output in model.graph.output[1:]:
        output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model


def feeds():
    empty = np.zeros((2, 2, 0, 16), np.float32)
    return {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "past.k": empty, "past.v": empty}


def test_every_output_of_a_converted_decoder_is_close_to_the_originals():
    result = convert(attention(), generate_faultmap(0.01, 0))
    ours, theirs = (
        onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds())
        for model in (result.model.proto, attention())
    )
    assert result.channels_moved
    assert max(map(error, ours, theirs)) < 0.3


@pytest.mark.parametrize(
    ("options", "heads"),
    [
        ({"past": False, "present": False}, 2),
        ({"past": False}, 0),
        ({"present": False}, 0),
        ({"past": False, "present": False, "scales": [np.geomspace(0.01, 0.1, 32, dtype="f4")] * 2}, 0),
    ],
)
def test_values_move_only_where_they_meet_no_cache_and_no_scales_of_one(options, heads):
    groups = find_channels(find_network(Model.load(attention(**options)))).groups
    assert [len(group) for group in groups].count(16) == heads


def test_the_check_finds_an_order_that_changes_nothing_but_a_cache():
    channels = find_channels(find_network(Model.load(attention(past=False, present=False))))
    renumbering, head = Renumbering.identity(channels), next(each for each in channels.groups if len(each) == 16)
    renumbering.sources[head] = np.roll(head, 1)
    inputs = [{"input_ids": IDS, "attention_mask": np.ones_like(IDS)}]
    for present in (False, True):
        kept, _ = verified(find_network(Model.load(attention(past=False, present=present))), renumbering, inputs)
        assert bool(kept.moved) is not present


def test_a_decoder_with_an_int8_cache_is_measured_and_compared():
    original = attention(scales=[np.geomspace(0.02, 0.1, 32, dtype="f4")] * 2)
    result = convert(original, generate_faultmap(0.01, 0))
    inputs = {name: array.astype(np.int8) if "past" in name else array for name, array in feeds().items()}
    ours, theirs = (
        [each.astype(float) for each in onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)]
        for model in (result.model.proto, original)
    )
    assert result.channels_moved and result.provenance.far_from_original is False
    assert max(map(error, ours, theirs)) < 0.3
