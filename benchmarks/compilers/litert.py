"""LiteRT, through onnx2tf. The image is the .tflite file.

pip install onnx2tf

Give it a model in the QOperator form: it turns the weights of a QDQ model into floats.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from verbs import main

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnx2tf imports onnxruntime


def compile(model: Path, image: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(model, Path(folder, "model.onnx"))  # onnx2tf overwrites its input
        options = ["--batch_size", "1", "--not_use_onnxsim"]
        subprocess.run(
            [sys.executable, "-m", "onnx2tf", "-i", "model.onnx", "-o", ".", *options], cwd=folder, check=True
        )
        shutil.copyfile(Path(folder, "model_float32.tflite"), image)  # named for its input; the weights keep 8 bits


def run(image: Path, inputs: np.ndarray) -> np.ndarray:
    interpreter = Interpreter(str(image))
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    logits = []
    for picture in inputs.transpose(0, 2, 3, 1):  # onnx2tf puts the channels last
        interpreter.set_tensor(source["index"], picture[None])
        interpreter.invoke()
        logits.append(interpreter.get_tensor(result["index"]))
    return np.concatenate(logits)


if __name__ == "__main__":
    main(compile, run)
