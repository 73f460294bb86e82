"""Block-quantized weights, attention heads and a decoder's own text, on a small gated decoder with a real cache."""

import subprocess
import sys
from functools import cache
from itertools import pairwise

import numpy as np
import onnx
import pytest
from builders import Graph, error, run, run_all
from decoders import WORDS, decoder, token_ids
from onnx import TensorProto, helper, numpy_helper

import faqonnx
from faqonnx import InputError, Mapping, Model, convert, gate, generate_faultmap, quantize
from faqonnx.conversion.statistics.made_up import made_up
from faqonnx.graph.channels.renumber import Renumbering
from faqonnx.graph.channels.tracking import find_channels
from faqonnx.graph.weights.network import find_network

CHIP, WIDTH = generate_faultmap(0.06, 0), 64
FITTING = {"input_ids": token_ids(32 * 128, 1).reshape(-1, 32)}
FRESH = token_ids(8 * 32, 2).reshape(-1, 32)
CONTRIB = {"domain": "com.microsoft"}


@cache
def gated():
    """It is in float, and its head is its embedding."""
    graph = Graph()
    ids = graph.input("batch", "tokens", dtype=np.int64, name="input_ids")
    mask = graph.input("batch", "total", dtype=np.int64, name="attention_mask")
    past = [graph.input("batch", 2, "past", 16, name=f"past.{each}") for each in "kv"]
    last = graph.Cast(graph.Sub(graph.ReduceSum(mask, [1], keepdims=0), np.int64(1)), to=TensorProto.INT32)
    total = graph.Cast(graph.Gather(graph.Shape(mask), np.int64(1)), to=TensorProto.INT32)
    table = graph.stored(graph.floats(WORDS, WIDTH, fan_in=2), "table")

    def times(x, inputs, filters, name):
        return graph.MatMul(x, graph.floats(inputs, filters, fan_in=inputs), name=name)

    x = graph.Gather(table, ids, name="embedding")
    attention = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **CONTRIB}
    mixed, *present = graph.GroupQueryAttention(times(x, WIDTH, 128, "qkv"), "", "", *past, last, total, **attention)
    x = graph.Add(x, times(mixed, WIDTH, WIDTH, "out"))
    hidden = graph.Mul(graph.Sigmoid(times(x, WIDTH, 96, "gate")), times(x, WIDTH, 96, "up"))
    x = graph.Mul(graph.Add(x, times(hidden, 96, WIDTH, "down")), np.float32(0.04))
    outputs = {
        "logits": graph.MatMul(x, graph.Transpose(table), name="head"),
        "present.k": present[0],
        "present.v": present[1],
    }
    graph.nodes += [
        helper.make_node("Identity", [source], [name]) for name, source in outputs.items() if name == "logits"
    ]
    next(node for node in graph.nodes if node.op_type == "GroupQueryAttention").output[1:] = list(outputs)[1:]
    return graph.model(*outputs)


@cache
def in_blocks(bits=4):
    return quantize(gated(), FITTING, block=32, bits=bits).model.proto


def logits(model, ids=FRESH):
    empty = np.zeros((len(ids), 2, 0, 16), np.float32)
    return run(model, ids, np.ones_like(ids), empty, empty)


def tensors(model):
    return {each.name: numpy_helper.to_array(each) for each in getattr(model, "proto", model).graph.initializer}


def on_chip(model, chip):
    """Force the stuck bits into each MatMulNBits: weight k of filter n takes the low bits of row k, column n."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    stored = {each.name: each for each in model.graph.initializer}
    for node in (node for node in model.graph.node if node.op_type == "MatMulNBits"):
        packed, bits = numpy_helper.to_array(stored[node.input[1]]), helper.get_node_attr_value(node, "bits")
        cells = np.unpackbits(packed, axis=-1, bitorder="little").reshape(len(packed), -1, bits)
        stuck0, stuck1 = (
            mask.T[: len(cells), : cells.shape[1], None] >> np.arange(bits) & 1 for mask in (chip.stuck0, chip.stuck1)
        )
        forced = np.packbits(cells & ~stuck0 | stuck1, bitorder="little").reshape(packed.shape)
        stored[node.input[1]].CopyFrom(numpy_helper.from_array(forced, node.input[1]))
    return model


@pytest.mark.parametrize("bits", [4, 8])
def test_blocks_stay_close_to_the_floats_and_keep_a_tied_table_as_one(bits):
    model = in_blocks(bits)
    assert error(logits(model), logits(gated())) < 4 / 2**bits
    assert sum(values.dtype == np.uint8 for values in tensors(model).values()) == 6
    assert {node.op_type for node in model.graph.node} >= {"MatMulNBits", "GatherBlockQuantized"}


def test_each_method_beats_the_one_before_and_the_chip_changes_none_of_their_weights():
    errors = []
    for options in ({"method": "nearest"}, {"keep": "scales"}, {}, {"data": FITTING}):
        model = convert(in_blocks(), CHIP, fidelity=False, **options).model.proto
        assert np.array_equal(logits(on_chip(model, CHIP)), logits(model))
        assert gate(model, CHIP).passed
        errors.append(error(logits(model), logits(in_blocks())))
    assert all(later < 0.85 * earlier for earlier, later in pairwise(errors))


def test_quantizing_for_the_chip_beats_rounding_twice_and_writes_a_converted_model(tmp_path):
    onnx.save(gated(), tmp_path / "float.onnx")
    result = quantize(tmp_path / "float.onnx", FITTING, tmp_path / "out.onnx", block=32, faultmap=CHIP)
    once, twice = onnx.load(tmp_path / "out.onnx"), convert(in_blocks(), CHIP, data=FITTING).model
    assert error(logits(on_chip(once, CHIP)), logits(gated())) < 0.95 * error(logits(twice), logits(gated()))
    assert gate(once, CHIP).passed
    assert result.conversion.provenance.source_sha256 == Model.load(tmp_path / "float.onnx").file_digest()
    with pytest.raises(InputError, match="calibrated or trained on"):
        faqonnx.evaluate(once, FITTING)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_convolutional_network_can_be_quantized_for_a_chip(bits):
    graph = Graph()
    x = graph.Relu(graph.conv(graph.Relu(graph.conv(graph.input("n", 3, 12, 12), 3, 16)), 16, 16))
    floats, data = graph.model(graph.conv(x, 16, 4)), np.random.default_rng(0).normal(size=(80, 3, 12, 12)).astype("f4")
    once = quantize(floats, data[:64], bits=bits, faultmap=CHIP).model
    twice = convert(quantize(floats, data[:64], bits=bits).model, CHIP, data=data[:64]).model
    assert gate(once, CHIP).passed
    assert {weight.format.bits for weight in find_network(once).weights} == {bits}
    expected = run(floats, data[64:])
    assert error(run(once, data[64:]), expected) < error(run(twice, data[64:]), expected) * (0.9 if bits == 4 else 1.15)


def one_product(form, bits, zero_points):
    """A layer of 80 inputs, whose last block is short. Its scales are all positive."""
    graph, middle = Graph(), 1 << bits - 1
    x, codes = graph.input("n", "positions", 80), (graph.random.normal(size=(24, 96)) * middle / 2.5 + middle).round()
    codes, scales = (
        codes.clip(0, 2 * middle - 1).astype("u1"),
        graph.random.uniform(0.5, 1, (24, 3)).astype("f4") / middle,
    )
    zeros = graph.random.integers(middle - 1, middle + 1, (24, 3)).astype("u1")

    def packed(values):
        each = np.unpackbits(values[..., None], axis=-1, bitorder="little")[..., :bits]
        return np.packbits(each.reshape(len(values), -1), axis=1, bitorder="little")

    if form == "MatMulNBits":
        stored = [packed(codes).reshape(24, 3, -1), scales.ravel(), *([packed(zeros).ravel()] if zero_points else [])]
        return graph.model(graph.MatMulNBits(x, *stored, K=80, N=24, bits=bits, block_size=32, **CONTRIB))
    kind = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, f"INT{bits}"))
    codes, zeros = ((each.astype("i2") - middle).T.astype(kind) for each in (codes[:, :80], zeros))
    return graph.model(
        graph.MatMul(x, graph.DequantizeLinear(codes, scales.T, *[zeros] * zero_points, axis=0, block_size=32))
    )


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("form", "bits"), [*(("MatMulNBits", bits) for bits in (2, 4, 8)), ("QDQ", 4), ("QDQ", 8)])
def test_choosing_scales_helps_every_form_of_blocks_and_brings_in_no_negative_one(form, bits, zero_points):
    original, x = one_product(form, bits, zero_points), np.random.default_rng(0).normal(size=(4, 50, 80)).astype("f4")
    free, kept = (convert(original, CHIP, protect=(), data=x + 0.1, keep=keep).model for keep in ((), "scales"))
    assert all(gate(model, CHIP).passed for model in (free, kept))
    assert error(run(free, x), run(original, x)) < error(run(kept, x), run(original, x))
    before = tensors(original)
    assert [(name, each.shape, each.dtype) for name, each in tensors(free).items()] == [
        (name, each.shape, each.dtype) for name, each in before.items()
    ]
    assert all(each.min() > 0 for each in tensors(free).values() if each.dtype == np.float32)
    assert sum(not np.array_equal(each, before[name]) for name, each in tensors(kept).items()) == 1


def test_a_tied_table_stays_one_tensor_in_the_same_cells_and_is_parted_in_others(tmp_path):
    weights, start, addresses = find_network(Model.load(in_blocks())).weights, 0, {}
    for weight in weights:
        addresses[weight.name], start = start + np.arange(weight.size).reshape(weight.filters, -1), start + weight.size
    np.savez(tmp_path / "where.npz", **addresses | {"embedding": addresses["head"].T})
    mapping = Mapping.from_keys("tied", {"addresses": str(tmp_path / "where.npz")})
    for options in ({}, {"data": FITTING}):
        tied = convert(in_blocks(), CHIP, mapping=mapping, **options).model
        assert tensors(tied).keys() == tensors(in_blocks()).keys()
        assert gate(tied, CHIP, mapping=mapping).passed
    nearest = convert(in_blocks(), CHIP, mapping=mapping, method="nearest").model
    assert error(logits(tied), logits(in_blocks())) < 0.8 * error(logits(nearest), logits(in_blocks()))
    parted = convert(in_blocks(), CHIP)
    assert (len(tensors(parted.model)), "1 more of those" in parted.notes[-1]) == (len(tensors(in_blocks())) + 2, True)


def plain_attention():
    graph = Graph()
    x = graph.input("n", 5, 32)
    q, k, v = (graph.Add(graph.MatMul(x, graph.dequantized(32, 32), name=name), graph.floats(32)) for name in "qkv")
    q, k, v = (graph.Reshape(each, [0, 0, 4, -1]) for each in (q, k, v))
    q, v = (graph.Transpose(each, perm=[0, 2, 1, 3]) for each in (q, v))
    mixed = graph.MatMul(graph.Softmax(graph.MatMul(q, graph.Transpose(k, perm=[0, 2, 3, 1]))), v)
    joined = graph.Reshape(graph.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 32])
    return graph.model(graph.MatMul(joined, graph.dequantized(32, 8)))


@pytest.mark.parametrize(("build", "sizes"), [(in_blocks, [32] * 3), (plain_attention, [8] * 4)])
def test_channels_swap_within_heads_and_blocks_and_no_output_changes(build, sizes):
    network, x = find_network(Model.load(build())), np.random.default_rng(0).normal(size=(2, 5, 32)).astype("f4")
    renumbering = Renumbering.identity(channels := find_channels(network))
    assert list(map(len, channels.groups)) == sizes
    for group in channels.groups:
        renumbering.sources[group] = np.roll(group, 1)
    renumbering.apply(network)
    past = np.zeros((len(FRESH), 2, 0, 16), np.float32)
    inputs = (FRESH, np.ones_like(FRESH), past, past) if build is in_blocks else (x,)
    assert network.model.proto != build()
    for ours, theirs in zip(run_all(network.model, *inputs), run_all(build(), *inputs), strict=True):
        assert error(ours, theirs) < 1e-5


def test_a_decoder_without_a_usable_cache_writes_text_in_its_own_language():
    ids = np.concatenate(
        [batch["input_ids"] for batch in made_up(find_network(Model.load(decoder())), for_fitting=True)]
    )
    assert np.mean((ids[:, 1:] - ids[:, :-1]) % WORDS == 7) > 0.4  # chance would give 0.02


def test_a_decoder_with_a_cache_draws_each_token_with_the_chance_that_it_gives_it():
    batches = made_up(find_network(Model.load(in_blocks())), for_fitting=True)
    passages = np.concatenate([batch["input_ids"] for batch in batches]).reshape(-1, 64)
    chances = np.exp(logits(in_blocks(), passages)[:, :-1])
    chances /= chances.sum(-1, keepdims=True)
    drawn = np.take_along_axis(chances, passages[:, 1:, None], 2)
    assert drawn.mean() == pytest.approx(np.square(chances).sum(-1).mean(), rel=0.05)
    assert drawn.mean() > 2 / WORDS


def test_a_session_reads_external_data_where_it_lies(tmp_path, monkeypatch):
    onnx.save(
        onnx.ModelProto.FromString(in_blocks().SerializeToString()), tmp_path / "m.onnx", save_as_external_data=True
    )
    monkeypatch.setattr("faqonnx.graph.external_data.ExternalData.write", None)
    assert faqonnx.evaluate(tmp_path / "m.onnx", {"input_ids": FRESH}).figures["perplexity"] > 1


def test_nearest_does_not_import_numba(tmp_path):
    onnx.save(in_blocks(), tmp_path / "m.onnx")
    program = "import faqonnx as f, sys; f.convert(sys.argv[1], f.generate_faultmap(.1, 0), method='nearest')"
    subprocess.run(
        [sys.executable, "-c", f"{program}; assert 'numba' not in sys.modules", tmp_path / "m.onnx"], check=True
    )


def test_blocks_whose_zero_points_onnxruntime_ignores_keep_their_scales():
    model = one_product("MatMulNBits", 4, zero_points=True)
    model.graph.initializer.append(numpy_helper.from_array(np.arange(80, dtype="i4") // 32, "g_idx"))
    model.graph.node[0].input.append("g_idx")
    result, before = (
        convert(model, CHIP, data=np.random.default_rng(0).normal(size=(8, 50, 80)).astype("f4")),
        tensors(model),
    )
    assert sum(not np.array_equal(each, before[name]) for name, each in tensors(result.model).items()) == 1
    assert "keep their scales" in result.layers[0].note


def test_a_hidden_layer_is_reordered_through_reshapes_of_unknown_size():
    graph = Graph()
    hidden = graph.Gelu(graph.MatMul(graph.input("n", "tokens", 8), graph.dequantized(8, 24)), **CONTRIB)
    model = graph.model(graph.Gemm(graph.Reshape(hidden, [-1, 24]), graph.dequantized(24, 4)))
    assert list(map(len, find_channels(find_network(Model.load(model))).groups)) == [24]


def test_the_block_solver_loads_where_no_cache_folder_can_be_written():
    no_folder = "import numba.core.caching as c; c.CacheImpl._locator_classes = []"
    subprocess.run([sys.executable, "-c", f"{no_folder}; import faqonnx.conversion.methods.block_rounding"], check=True)
