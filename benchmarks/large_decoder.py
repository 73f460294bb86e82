"""Converting made-up int4 decoders of growing depth, up to a billion weights, without data.

python benchmarks/large_decoder.py [BLOCKS ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from common import FAQONNX, heading, measure, row
from onnx import TensorProto, helper, numpy_helper

WIDTH, HIDDEN, HEADS, KEY_HEADS, WORDS, BLOCK = 2048, 5632, 32, 4, 32000, 32
HEAD = WIDTH // HEADS


class Decoder:
    """It has the operators of onnxruntime-genai's exports, and writes its weights to the data file as it grows."""

    def __init__(self, data: Path) -> None:
        self.nodes, self.tensors, self.weights = [], [], 0
        self._data, self._random = data, np.random.default_rng(0)
        data.write_bytes(b"")

    def node(self, kind: str, *inputs: str | np.ndarray, outputs: tuple[str, ...] = (), **attributes: object) -> str:
        names = [each if isinstance(each, str) else self.store(each) for each in inputs]
        domain = "com.microsoft" if kind in ("MatMulNBits", "GatherBlockQuantized", "GroupQueryAttention") else ""
        name = attributes.pop("output", f"{kind}{len(self.nodes)}")
        self.nodes.append(helper.make_node(kind, names, [name, *outputs], name, domain=domain, **attributes))
        return name

    def store(self, values: np.ndarray) -> str:
        tensor = numpy_helper.from_array(values, f"tensor{len(self.tensors)}")
        if values.nbytes > 1024:
            with self._data.open("ab") as file:
                onnx.external_data_helper.set_external_data(tensor, self._data.name, file.tell(), values.nbytes)
                file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
        self.tensors.append(tensor)
        return tensor.name

    def quantized(self, filters: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
        self.weights += filters * inputs
        halves = (self._random.integers(4, 13, (filters, inputs // BLOCK, BLOCK // 2), np.uint8) for _ in range(2))
        signs = self._random.choice(np.float32([-1, 1]), (filters, inputs // BLOCK))
        return next(halves) | next(halves) << 4, signs * np.float32(0.3 / inputs**0.5)

    def times(self, x: str, filters: int, inputs: int, **named: str) -> str:
        stored = self.quantized(filters, inputs)
        return self.node("MatMulNBits", x, *stored, K=inputs, N=filters, bits=4, block_size=BLOCK, **named)

    def normalised(self, x: str) -> str:
        return self.node("SimplifiedLayerNormalization", x, np.ones(WIDTH, np.float32), axis=-1, epsilon=1e-5)


def build(path: Path, blocks: int) -> int:
    """Write the model, and return the number of its weights."""
    d, caches = Decoder(path.with_suffix(".data")), []
    total = d.node("ReduceSum", "attention_mask", np.array([1]), keepdims=0)
    last = d.node("Cast", d.node("Sub", total, np.array(1)), to=TensorProto.INT32)
    longest = d.node("Cast", d.node("ReduceMax", total, keepdims=0), to=TensorProto.INT32)
    codes, scales = d.quantized(WORDS, WIDTH)
    x = d.node("GatherBlockQuantized", codes.reshape(WORDS, -1), "input_ids", scales, block_size=BLOCK)
    for block in range(blocks):
        own = [f"{block}.key", f"{block}.value"]
        past, present, caches = [f"past.{each}" for each in own], tuple(f"present.{each}" for each in own), caches + own
        packed = d.times(d.normalised(x), WIDTH + 2 * KEY_HEADS * HEAD, WIDTH)
        heads = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS}
        mixed = d.node("GroupQueryAttention", packed, "", "", *past, last, longest, outputs=present, **heads)
        x = d.node("Add", x, d.times(mixed, WIDTH, WIDTH))
        gate, up = (d.times(normal, HIDDEN, WIDTH) for normal in [d.normalised(x)] * 2)
        x = d.node("Add", x, d.times(d.node("Mul", d.node("Mul", gate, d.node("Sigmoid", gate)), up), WIDTH, HIDDEN))
    d.times(d.normalised(x), WORDS, WIDTH, output="logits")

    def declared(name: str, *shape: object, kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, ["batch", *shape])

    inputs = [
        declared("input_ids", "tokens", kind=TensorProto.INT64),
        declared("attention_mask", "total", kind=TensorProto.INT64),
    ]
    inputs += [declared(f"past.{each}", KEY_HEADS, "past", HEAD) for each in caches]
    outputs = [
        declared("logits", "tokens", WORDS),
        *(declared(f"present.{each}", KEY_HEADS, "total", HEAD) for each in caches),
    ]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(d.nodes, "decoder", inputs, outputs, d.tensors)
    path.write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())
    return d.weights


def main(folder: Path, depths: list[int]) -> None:
    chip, model = folder / "chip.npz", folder / "model.onnx"
    measure([*FAQONNX, "faultmap", "generate", "--rate", 0.04, "-o", chip], 1)
    heading("Blocks", "Million weights", "Seconds", "Peak GB")
    for blocks in depths:
        weights = build(model, blocks)
        seconds, peak = measure([*FAQONNX, "convert", model, "--faultmap", chip, "--force"], 1)
        row(blocks, round(weights / 1e6), round(seconds), peak / 1e3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), [int(each) for each in sys.argv[1:]] or [2, 20])
