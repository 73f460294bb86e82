"""Whole commands on ResNet-18, each beside a process that does the least that its job needs.

python benchmarks/speed.py
"""

import sys
import tempfile
from pathlib import Path

from common import CASES, FAQONNX, heading, measure, row

LOAD_AND_SAVE = "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"
BARE_LOOP = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np, onnx, onnxruntime
from pathlib import Path
from PIL import Image
session = onnxruntime.InferenceSession(onnx.load(sys.argv[1]).SerializeToString())
files = sorted(Path(sys.argv[2]).glob("*.jpg"))
mean, std = (np.float32(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
for start in range(0, len(files), 4):
    pictures = np.stack([np.asarray(Image.open(file).convert("RGB")).transpose(2, 0, 1) for file in files[start : start + 4]])
    session.run(None, {"input": (np.ascontiguousarray(pictures) / np.float32(255) - mean) / std})
"""


def main(folder: Path) -> None:
    case, chip, out = CASES["ResNet-18"], folder / "chip.npz", folder / "out.onnx"
    measure([*FAQONNX, "faultmap", "generate", "--rate", 0.04, "-o", chip], 1)
    convert = ["convert", case.model, "--faultmap", chip, "-o", out, "--force"]
    evaluate = ["evaluate", out, "--faultmap", chip, "--data", case.test, "--preprocess", "imagenet"]
    heading("Command", "Seconds", "Peak MB", "Floor", "Its seconds", "Ratio")
    for name, arguments, floor_name, floor in [
        (
            "convert --method nearest",
            [*convert, "--method", "nearest"],
            "load and save",
            [LOAD_AND_SAVE, case.model, out],
        ),
        ("convert", convert, "load and save", [LOAD_AND_SAVE, case.model, folder / "copy.onnx"]),
        ("evaluate, 500 pictures", evaluate, "bare onnxruntime loop", [BARE_LOOP, out, case.test]),
        ("--help", ["--help"], "empty Python", ["pass"]),
    ]:
        (seconds, peak), (least, _) = measure([*FAQONNX, *arguments]), measure([sys.executable, "-c", *floor])
        row(f"`{name}`", seconds, round(peak), floor_name, least, seconds / least)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
