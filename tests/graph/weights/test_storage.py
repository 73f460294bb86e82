import csv
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from builders import Graph, codes_of, error, quantized, reads_back, run
from onnx import TensorProto, helper

from faqonnx import FaultMap, InputError, Model, convert, evaluate, generate_faultmap, inspect
from faqonnx.chip.chip import Chip
from faqonnx.data.probes import probes
from faqonnx.evaluation.on_chip import read_back
from faqonnx.graph.weights.network import find_network
from faqonnx.runtime.session import Session

CHIP = generate_faultmap(0.1, 0, rows=20, columns=6)
SCALE, CONTRIB = np.float32(0.01), {"domain": "com.microsoft"}
EYE = np.eye(32, dtype=np.float32)


def times(make):
    """x @ weights, so that the identity matrix reads the real weights out of a model."""
    return lambda graph: graph.MatMul(graph.input("n", 32), make(graph))


def constant(graph, values):
    return graph.Constant(value=onnx.numpy_helper.from_array(np.asarray(values)))


def in_branch(graph):
    branches = [Graph(seed) for seed in (1, 2)]
    bodies = [branch.graph(branch.MatMul("x", branch.dequantized(32, 8))) for branch in branches]
    return graph.If(
        graph.Greater(graph.ReduceMax(graph.input("n", 32), keepdims=0), SCALE),
        then_branch=bodies[0],
        else_branch=bodies[1],
    )


def n_bits(bits, *block_index):
    def make(graph):
        packed, zeros = (
            graph.random.integers(256, size=shape, dtype=np.uint8) for shape in [(8, 2, 2 * bits), (8, -(-bits // 4))]
        )
        scales = np.abs(graph.floats(16, fan_in=2000)) + SCALE
        if block_index:  # onnxruntime's CPU kernel ignores packed zero points beside a g_idx
            zeros = graph.random.integers(16, size=16).astype(np.float32)
        return graph.MatMulNBits(
            graph.input("n", 32), packed, scales, zeros, *block_index, K=32, N=8, bits=bits, block_size=16, **CONTRIB
        )

    return make


def tokens(graph):
    return graph.ArgMax(graph.input("n", 32), axis=1, keepdims=0)


FORMS = {
    "float weights": (
        8,
        times(lambda g: g.DequantizeLinear(g.QuantizeLinear(g.floats(32, 8), SCALE, np.int8(3)), SCALE, np.int8(3))),
    ),
    "clip": (4, times(lambda g: g.DequantizeLinear(g.Clip(g.codes(32, 8) // 12, np.int8(-7), np.int8(7)), SCALE))),
    "constant nodes": (8, times(lambda g: g.DequantizeLinear(constant(g, g.codes(32, 8)), constant(g, SCALE)))),
    "moved after": (
        8,
        times(
            lambda g: g.Transpose(g.Reshape(g.DequantizeLinear(g.codes(8, 4, 8), np.abs(g.floats(8)), axis=0), [0, -1]))
        ),
    ),
    "moved before": (8, times(lambda g: g.DequantizeLinear(g.Squeeze(g.Transpose(g.codes(1, 8, 32))), SCALE))),
    "sliced": (8, times(lambda g: g.Split(g.dequantized(32, 16), axis=1, num_outputs=2, outputs=2)[1])),
    "quantized twice": (
        8,
        times(
            lambda g: g.DequantizeLinear(
                g.QuantizeLinear(g.Transpose(g.dequantized(8, 32)), SCALE / 2, np.int8(0)), SCALE / 2, np.int8(0)
            )
        ),
    ),
    "by hand": (
        8,
        times(
            lambda g: g.Mul(np.abs(g.floats(8)), g.Sub(g.Cast(g.codes(32, 8, dtype=np.uint8), to=1), np.float32(128)))
        ),
    ),
    "scale cast first": (
        8,
        times(lambda g: g.Mul(g.Cast(np.abs(g.floats(8)).astype(np.float16), to=1), g.Cast(g.codes(32, 8), to=1))),
    ),
    "moved before its scale": (8, times(lambda g: g.Mul(g.Transpose(g.Cast(g.codes(8, 32), to=1)), SCALE))),
    "sliced backwards": (
        8,
        times(lambda g: g.Slice(g.dequantized(32, 8), *(np.array([each]) for each in (-1, 2**63 - 1, 1, -1)))),
    ),
    "blocks by g_idx": (4, n_bits(4, np.arange(32, dtype=np.int32) % 2)),
    "int4 in blocks": (
        4,
        times(
            lambda g: g.DequantizeLinear(
                (g.codes(32, 8) // 16).astype(ml_dtypes.int4), np.abs(g.floats(2, 8)), axis=0, block_size=16
            )
        ),
    ),
    "int16": (16, times(lambda g: g.DequantizeLinear(g.codes(32, 8).astype(np.int16) * 199, SCALE / 200))),
    "subgraph": (8, in_branch),
    "on the left": (8, lambda g: g.Transpose(g.MatMul(g.dequantized(8, 32), g.Transpose(g.input("n", 32))))),
    "embedding": (
        8,
        lambda g: g.DequantizeLinear(g.Gather(g.codes(32, 8, dtype=np.uint8), tokens(g)), SCALE, np.uint8(120)),
    ),
    "block embedding": (
        4,
        lambda g: g.GatherBlockQuantized(
            g.codes(32, 16).view(np.uint8), tokens(g), np.abs(g.floats(32, 2)), block_size=16, **CONTRIB
        ),
    ),
    **{f"MatMulNBits {bits}": (bits, n_bits(bits)) for bits in (2, 4, 8)},
    "fused dynamic": (
        8,
        lambda g: g.DynamicQuantizeMatMul(
            g.input("n", 32), g.codes(32, 8, dtype=np.uint8), SCALE, np.uint8(9), **CONTRIB
        ),
    ),
    "integer to float": (
        8,
        lambda g: g.MatMulIntegerToFloat(
            (q := g.DynamicQuantizeLinear(g.input("n", 32), outputs=3))[0],
            g.codes(32, 8),
            q[1],
            np.abs(g.floats(8)),
            q[2],
            **CONTRIB,
        ),
    ),
}


def built(form):
    graph = Graph()
    return graph.model(FORMS[form][1](graph))


def first_layer(model):
    return find_network(Model.load(model)).layers[-1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", ["nearest", "balanced", "calibrated"])
def test_onnxruntime_computes_with_the_codes_that_we_find_and_write(form, method):
    model, bits = built(form), FORMS[form][0]
    data = Graph().floats(40, 32, fan_in=2) + 1 if method == "calibrated" else None
    converted = convert(model, CHIP, method=method, data=data).model
    for each in (model, converted):
        assert np.allclose(run(each, EYE), first_layer(each).real().T, rtol=1e-4, atol=1e-6)
    assert first_layer(model).weight.format.bits == bits
    assert not np.array_equal(first_layer(model).codes(), first_layer(converted).codes())
    assert bits == 16 or all(reads_back(codes, CHIP, bits) for codes in codes_of(converted).values())
    assert evaluate(converted, EYE * 2, faultmap=CHIP, reference=converted).sqnr_db == np.inf


@pytest.mark.parametrize("form", [form for form in FORMS if form != "int16"])
def test_stuck_bits_reach_the_computation(form):
    model, bits = built(form), FORMS[form][0]
    layer, ones = first_layer(model), np.full((1, 1), 255, np.uint8)
    chip = FaultMap(ones & (1 << bits - 1) - 1, ones & 1 << bits - 1)  # every weight reads as its sign bit alone
    read = (-1 if layer.weight.format.signed else 1) * 2 ** (bits - 1)
    network = find_network(Model.load(model))
    outputs = Session.exact(network.model, read_back(network, Chip.load(chip))).run({"x": EYE})[0]
    assert np.allclose(outputs.T, (read - layer.zero_points()) * layer.scales(), rtol=1e-4, atol=1e-6)


def recurrent_and_attention(operator):
    graph = Graph()
    x = graph.input(2, 5, 16)
    if operator == "DynamicQuantizeLSTM":
        return graph.model(
            graph.LSTM(x, graph.floats(2, 24, 16), graph.floats(2, 24, 6), hidden_size=6, direction="bidirectional"),
            opset=17,
        )
    if operator == "QAttention":
        return graph.model(graph.Attention(x, graph.floats(16, 48), graph.floats(48), num_heads=2, **CONTRIB), opset=17)
    return graph.model(graph.Gemm(graph.Flatten(x), graph.floats(80, 7), graph.floats(7)), opset=17)


@pytest.mark.parametrize(
    ("operator", "shapes"),
    [("DynamicQuantizeLSTM", [(24, 16)] * 2 + [(24, 6)] * 2), ("QAttention", [(48, 16)]), ("QGemm", [(7, 80)])],
)
def test_the_quantizers_contrib_operators_convert(operator, shapes):
    inputs, original = Graph().floats(2, 5, 16, fan_in=2), recurrent_and_attention(operator)
    model = quantized(original, {"x": inputs}, "qoperator" if operator == "QGemm" else "dynamic")
    layers = find_network(Model.load(model)).layers
    assert [(layer.node.op_type, layer.codes().shape) for layer in layers] == [(operator, shape) for shape in shapes]
    floats = onnx.numpy_helper.to_array(original.graph.initializer[0])
    assert error(layers[0].real(), floats[0] if floats.ndim == 3 else floats.T) < 0.02
    converted = convert(model, CHIP).model
    assert all(reads_back(codes, CHIP) for codes in codes_of(converted).values())
    on_chip = [evaluate(each, inputs, faultmap=CHIP, reference=original).sqnr_db for each in (model, converted)]
    assert on_chip[0] + 3 < on_chip[1]


@pytest.mark.parametrize(("transposed", "protect", "copies"), [(1, (), 1), (0, (), 0), (0, "last", 1)])
def test_tied_weights_are_copied_only_where_layers_need_them_apart(transposed, protect, copies):
    graph = Graph()
    tied = graph.dequantized(32, 32)
    model = graph.model(graph.Gemm(graph.MatMul(graph.input("n", 32), tied), tied, transB=transposed))
    converted = convert(model, CHIP, method="nearest", protect=protect).model
    first, second = (layer.real() for layer in find_network(converted).layers)
    assert (
        len(converted.proto.graph.initializer) - len(model.graph.initializer)
        == len(converted.proto.graph.node) - 3
        == copies
    )
    assert [reads_back(codes, CHIP) for codes in codes_of(converted).values()] == [True, not protect]
    assert np.allclose(run(converted, EYE), first.T @ second.T, atol=1e-5)


REFUSED = {
    "Einsum": lambda g: g.Einsum("x", g.dequantized(32, 8), equation="nk,km->nm", name="odd"),
    "GatherND": lambda g: g.GatherND(g.dequantized(32, 8), g.ArgMax("x", axis=1), name="odd"),
    "custom": lambda g: g.Dense("x", g.codes(32, 8), domain="vendor", name="odd"),
    "float8": lambda g: g.MatMul(
        "x", g.DequantizeLinear(g.floats(32, 8).astype(ml_dtypes.float8_e4m3fn), SCALE), name="odd"
    ),
    "QONNX": lambda g: g.MatMul(
        "x", g.Quant(g.floats(32, 8), SCALE, SCALE * 0, np.float32(4), domain="qonnx"), name="odd"
    ),
    "Concat": lambda g: g.MatMul("x", g.Concat(g.dequantized(32, 4), g.dequantized(32, 4), axis=1), name="odd"),
    "negated": lambda g: g.MatMul("x", g.Sub(g.Cast(np.int8(3), to=1), g.Cast(g.codes(32, 8), to=1)), name="odd"),
    "Bnb4": lambda g: g.MatMulBnb4("x", g.codes(128, dtype=np.uint8), g.floats(4), name="odd", **CONTRIB),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_weight_that_cannot_be_rewritten_is_refused_by_name(case):
    graph = Graph()
    model = graph.model(graph.MatMul(graph.input("n", 32), graph.dequantized(32, 8)), REFUSED[case](graph))
    with pytest.raises(InputError, match="node odd is not supported"):
        convert(model, CHIP)


def save_external(model, folder):
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    return folder / "model.onnx"


@pytest.mark.parametrize("form", ["moved after", "int4 in blocks"])
def test_external_data_converts_like_a_single_file_also_through_symlinks(tmp_path, form):
    model = built(form)
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=100)
    (tmp_path / "weights.bin").rename(tmp_path / "blob")
    (tmp_path / "weights.bin").symlink_to("blob")
    before = (tmp_path / "blob").read_bytes()
    for _ in range(2):
        convert(path, CHIP, tmp_path / "out.onnx", force=True)
    assert np.array_equal(run(tmp_path / "out.onnx", EYE), run(convert(built(form), CHIP).model, EYE))
    assert (tmp_path / "out.onnx.data").stat().st_size == len(before)
    assert (tmp_path / "blob").read_bytes() == before
    assert evaluate(tmp_path / "out.onnx", EYE, faultmap=CHIP, reference=convert(path, CHIP).model).sqnr_db == np.inf


@pytest.mark.parametrize(
    ("location", "cause"),
    [("../weights.bin", "leads out"), ("/etc/hostname", "leads out"), ("gone", "no file"), ("short", "cut short")],
)
def test_external_data_stays_in_the_models_folder(tmp_path, location, cause):
    path = save_external(built("clip"), tmp_path / "model")
    (path.parent / "short").write_bytes(b"1")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=cause):
        convert(path, CHIP)


def test_a_tensor_that_declares_a_huge_shape_is_refused_unread():
    model = built("clip")
    model.graph.initializer.append(helper.make_tensor("huge", TensorProto.INT8, [0], []))
    model.graph.initializer[-1].dims[:] = [10**6, 10**6]
    with pytest.raises(InputError, match="declares the shape"):
        inspect(model)


def test_other_producers_models_convert_whole_and_run(shared, tmp_path):
    with (shared / "wild/MANIFEST.tsv").open() as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    assert len(rows) == 20
    for row in rows:
        path, output = shared / "wild" / row["file"], tmp_path / row["file"]
        if (
            cause := "QMoE"
            if "qmoe" in path.name
            else "stores no weights"
            if "none stored" in row["storage_forms"]
            else ""
        ):
            with pytest.raises(InputError, match=cause):
                convert(path, CHIP)
            continue
        others = re.search(r"/ (\d+)", row["other_weights"])
        assert convert(path, CHIP, output).weights == int(row["total_weights"]) + int(others[1] if others else 0)
        network = find_network(Model.load(output))
        assert all(np.isfinite(result).all() for result in Session(network.model).run(probes(network)[0])), path.name
        assert not any(layer.error for layer in inspect(output, CHIP).layers)


def test_nearest_leaves_all_but_the_weights_and_provenance_byte_for_byte(shared):
    for name in (
        "vitis_retinaface_float_weights_qdq",
        "tract_qlstm_subgraph",
        "ort_conv_int4_qdq",
        "olive_mnist_dynamic",
    ):
        models = (
            Model.load(shared / f"wild/{name}.onnx"),
            convert(shared / f"wild/{name}.onnx", CHIP, method="nearest").model,
        )
        del models[1].proto.metadata_props[-1]
        assert models[0].proto != models[1].proto
        for layer in (layer for model in models for layer in find_network(model).layers):
            layer.storage.tensor.ClearField("raw_data")
            layer.storage.tensor.ClearField("int32_data")
        assert models[0].proto.SerializeToString() == models[1].proto.SerializeToString()


def test_each_table_of_a_fused_embedding_is_a_layer():
    graph, ids = Graph(), np.arange(12, dtype=np.int32).reshape(2, 6)
    tables = [graph.codes(rows, 8, dtype=np.uint8) for rows in (12, 6)]
    gain, shift, middle = np.full(8, 228, np.uint8), np.full(8, 128, np.uint8), np.uint8(128)
    grids = SCALE, SCALE * 2, "", SCALE, SCALE, middle, middle, "", middle, middle
    inputs = graph.input(2, 6, dtype=np.int32), "", *tables, "", gain, shift, "", *grids
    model = graph.model(graph.QEmbedLayerNormalization(*inputs, name="embed", outputs=2, **CONTRIB)[0])
    converted = convert(model, CHIP).model
    assert list(codes_of(converted)) == ["embed:word", "embed:position"]
    assert all(reads_back(codes, CHIP) for codes in codes_of(converted).values())
    words, positions = (layer.real().T for layer in find_network(converted).layers)
    summed = words[ids] + positions
    expected = (summed - summed.mean(-1, keepdims=True)) / summed.std(-1, keepdims=True)
    assert np.allclose(run(converted, ids), expected, atol=1e-3)
