"""C from emx-onnx-cgen, compiled by gcc. The image is a shared library, with the weights in its section .rodata.

pip install emx-onnx-cgen
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from verbs import main

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the generator imports onnxruntime

CLASSES = 10  # the library does not tell the size of its output


def compile(model: Path, image: Path) -> None:
    """The model's batch axis must be named `batch`."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model.c")
        options = ["--input-dim", "batch=1", "--large-weight-threshold", "0"]  # all weights go into the C file
        subprocess.run([sys.executable, "-m", "emx_onnx_cgen", "compile", model, source, *options], check=True)
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, "-o", image, "-lm"], check=True)


def run(image: Path, inputs: np.ndarray) -> np.ndarray:
    library = ctypes.CDLL(image.resolve())
    logits = np.empty((len(inputs), CLASSES), np.float32)
    for picture, output in zip(np.ascontiguousarray(inputs), logits, strict=True):
        library.model(picture.ctypes, output.ctypes)
    return logits


if __name__ == "__main__":
    main(compile, run)
