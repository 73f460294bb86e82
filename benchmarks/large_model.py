"""Converting a model with gigabytes of external data, beside copying and hashing its files.

python benchmarks/large_model.py
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from common import FAQONNX, heading, measure, row
from onnx import TensorProto, helper, numpy_helper

WIDTH = 4096
LAYERS = {"nearest": (18, 180), "balanced": (4, 12)}
COPY_AND_HASH = """
import hashlib, os, shutil, sys
shutil.copyfile(sys.argv[1], sys.argv[2])
with open(sys.argv[1], "rb") as source, open(sys.argv[2], "rb") as copy:
    hashlib.file_digest(source, "sha256")
    os.fsync(copy.fileno())  # as a conversion does
"""


def build(folder: Path, layers: int) -> None:
    codes = (np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) * 30).clip(-127, 127).astype(np.int8)
    nodes, tensors = [], [numpy_helper.from_array(np.float32((2 / WIDTH) ** 0.5 / 30), "scale")]
    with (folder / "weights.bin").open("wb") as file:
        for layer in range(layers):
            tensor = TensorProto(
                name=f"w{layer}", data_type=TensorProto.INT8, dims=codes.shape, data_location=TensorProto.EXTERNAL
            )
            for key, value in {"location": "weights.bin", "offset": file.tell(), "length": codes.size}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.roll(codes, layer, 0))
            tensors.append(tensor)
            nodes += [
                helper.make_node("DequantizeLinear", [f"w{layer}", "scale"], [f"real{layer}"]),
                helper.make_node("MatMul", [f"x{layer}", f"real{layer}"], [f"sum{layer}"]),
                helper.make_node("Relu", [f"sum{layer}"], [f"x{layer + 1}"]),
            ]
    ends = [[helper.make_tensor_value_info(f"x{layer}", TensorProto.FLOAT, ["n", WIDTH])] for layer in (0, layers)]
    model = helper.make_model(
        helper.make_graph(nodes, "large", *ends, tensors), opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    )
    onnx.save(model, folder / "model.onnx")


def main(folder: Path) -> None:
    chip = folder / "chip.npz"
    measure([*FAQONNX, "faultmap", "generate", "--rate", 0.04, "-o", chip], 1)
    heading("Method", "GB", "Seconds", "Peak MB", "Copy and hash, seconds", "Ratio")
    for method, sizes in LAYERS.items():
        for layers in sizes:
            build(folder, layers)
            floor, _ = measure([sys.executable, "-c", COPY_AND_HASH, folder / "weights.bin", folder / "copy.bin"], 1)
            (folder / "copy.bin").unlink()
            seconds, peak = measure(
                [*FAQONNX, "convert", folder / "model.onnx", "--faultmap", chip, "--method", method, "--force"], 1
            )
            row(method, layers * WIDTH**2 / 1e9, seconds, round(peak), floor, seconds / floor)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
