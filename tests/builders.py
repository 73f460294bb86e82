"""Small models to test on, and a way to run them that owes nothing to the product."""

import json
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

import faqonnx
from faqonnx.graph.weights.network import find_network


class Graph:
    """graph.Conv(x, array, pads=[1] * 4) adds a node, and an initializer for each array."""

    def __init__(self, seed=0):
        self.nodes, self.initializers, self.inputs = [], [], []
        self.random = np.random.default_rng(seed)

    def input(self, *shape, dtype=np.float32, name="x"):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def stored(self, values, name=None):
        self.initializers.append(numpy_helper.from_array(np.asarray(values), name or f"t{len(self.initializers)}"))
        return self.initializers[-1].name

    def floats(self, *shape, fan_in=None):
        return (self.random.normal(size=shape) * (2 / (fan_in or np.prod(shape[1:]) or 1)) ** 0.5).astype(np.float32)

    def codes(self, *shape, dtype=np.int8):
        middle = 128 if dtype == np.uint8 else 0
        return (self.random.normal(size=shape) * 35 + middle).clip(middle - 127, middle + 127).astype(dtype)

    def dequantized(self, *shape):
        return self.DequantizeLinear(self.codes(*shape), np.float32(0.005), np.int8(0))

    def conv(self, x, inputs, filters, size=3, **options):
        weights = self.floats(filters, inputs // options.get("group", 1), size, size)
        return self.Conv(x, weights, self.floats(filters) / 8, pads=[size // 2] * 4, **options)

    def __getattr__(self, operator):
        def add(*inputs, name=None, outputs=1, **attributes):
            name = name or f"{operator}{len(self.nodes)}"
            inputs = [value if isinstance(value, str) else self.stored(value) for value in inputs]
            names = [f"{name}_out{place or ''}" for place in range(outputs)]
            self.nodes.append(helper.make_node(operator, inputs, names, name, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def graph(self, *outputs):
        values = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        return helper.make_graph(self.nodes, "test", self.inputs, values, self.initializers)

    def model(self, *outputs, opset=21):
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        return helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10)


def run(model, *arrays, optimize=False):
    """The first output."""
    return run_all(model, *arrays, optimize=optimize)[0]


def run_all(model, *arrays, optimize=False):
    """Without optimisations a QDQ model runs in float, as the operator specification says."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = getattr(model, "proto", model)
    session = onnxruntime.InferenceSession(model if isinstance(model, Path) else model.SerializeToString(), options)
    return session.run(None, {input.name: array for input, array in zip(session.get_inputs(), arrays, strict=True)})


def quantized(model, feeds, form="qdq", signed=True, per_channel=True, **options):
    """By onnxruntime's own quantizer."""
    weight_type = quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8
    options |= {"per_channel": per_channel, "weight_type": weight_type}
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        if form == "dynamic":
            quantization.quantize_dynamic(source, target, extra_options={"DefaultTensorType": 1}, **options)
        else:
            batches = iter([feeds])
            reader = SimpleNamespace(get_next=lambda: next(batches, None))
            kind = quantization.QuantFormat.QDQ if form == "qdq" else quantization.QuantFormat.QOperator
            options.setdefault("activation_type", quantization.QuantType.QUInt8)
            quantization.quantize_static(source, target, reader, kind, **options)
        return onnx.load(target)


def pictures(count=16, seed=0):
    coarse = np.random.default_rng(seed).normal(size=(count, 3, 4, 4)).astype(np.float32)
    return coarse.repeat(2, 2).repeat(2, 3)


def float_cnn(seed=0):
    """With a residual stream, a depthwise and a grouped layer, squeeze-and-excite, a Concat and a flattened picture."""
    graph = Graph(seed)
    stream = graph.Relu(graph.conv(graph.input("n", 3, 8, 8), 3, 12, name="stem"))
    wide = graph.Relu(graph.conv(graph.Relu(graph.conv(stream, 12, 24, 1)), 24, 24, group=24))
    gate = graph.Sigmoid(graph.conv(graph.Relu(graph.conv(graph.GlobalAveragePool(wide), 24, 6, 1)), 6, 24, 1))
    stream = graph.Add(stream, graph.conv(graph.Mul(wide, gate), 24, 12, 1))
    grouped = graph.conv(graph.Relu(graph.conv(stream, 12, 8)), 8, 10, group=2)
    both = graph.MaxPool(graph.Concat(stream, graph.Relu(grouped), axis=1), kernel_shape=[4, 4], strides=[4, 4])
    hidden = graph.Relu(graph.Gemm(graph.Flatten(both), graph.floats(16, 88), graph.floats(16), transB=1))
    return graph.model(
        graph.Add(graph.MatMul(hidden, graph.floats(16, 5, fan_in=16), name="head"), graph.floats(5)), opset=17
    )


@cache
def cnn(form="qdq", signed=True, per_channel=True):
    per_channel &= form != "dynamic"  # ConvInteger takes one zero point
    return quantized(float_cnn(), {"x": pictures(64)}, form, signed, per_channel)


FORMS = [
    ("qdq", True, True),
    ("qdq", False, False),
    ("qoperator", True, True),
    ("qoperator", False, False),
    ("dynamic", False, False),
]


def codes_of(model):
    return {layer.name: layer.codes() for layer in find_network(faqonnx.Model.load(model)).layers}


def tpu_masks(chip, shape):
    """Weight k of filter n lies in row k % rows, column n % columns."""
    filters, inputs = np.indices(shape)
    where = inputs % chip.shape[0], filters % chip.shape[1]
    return chip.stuck0[where], chip.stuck1[where]


def reads_back(codes, chip, bits=8):
    stuck0, stuck1 = tpu_masks(chip, codes.shape)
    stored = codes.astype(np.uint8)
    return not ((stored & stuck0 | ~stored & stuck1) & (1 << bits) - 1).any()


def error(outputs, expected):
    return np.linalg.norm(outputs - expected) / np.linalg.norm(expected)


def float_digits():
    """An untrained float network for the demo's data."""
    graph = Graph()
    hidden = graph.Relu(
        graph.conv(graph.Relu(graph.conv(graph.input("n", 1, 8, 8, name="input"), 1, 8, name="first")), 8, 8)
    )
    return graph.model(graph.Gemm(graph.Flatten(hidden), graph.floats(10, 512), graph.floats(10), transB=1), opset=17)


def lstm_classifier():
    """Seven steps of five values. Only the last state is read."""
    graph = Graph()
    steps = graph.Transpose(graph.input("n", 7, 5), perm=[1, 0, 2])
    _, state = graph.LSTM(steps, graph.floats(1, 16, 5), graph.floats(1, 16, 4), hidden_size=4, outputs=2, name="lstm")
    return graph.model(graph.MatMul(graph.Squeeze(state, np.array([0])), graph.floats(4, 3)))


def contains(new, old):
    """Whether a JSON value has all that an older one has. It may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


def recorded_figures(folder):
    """The figures that a stored campaign gave when it was made, as they would read for this folder."""
    return json.loads(Path("finished/figures.json").read_text()) | {"folder": folder}
