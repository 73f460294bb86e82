"""OpenVINO. The image is the .bin of its IR, and the graph goes beside it as .xml.

pip install numpy && pip install --no-deps openvino
"""

import sys
from pathlib import Path

import numpy as np
from verbs import main

sys.modules["openvino_telemetry"] = None  # importing openvino would otherwise send an event

import openvino  # noqa: E402


def compile(model: Path, image: Path) -> None:
    openvino.serialize(openvino.Core().read_model(model), image.with_suffix(".xml"), image)


def run(image: Path, inputs: np.ndarray) -> np.ndarray:
    core = openvino.Core()
    graph = core.read_model(image.with_suffix(".xml"), image)
    network = core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})  # some hosts default to bfloat16
    return np.concatenate([network(picture[None])[0] for picture in inputs])


if __name__ == "__main__":
    main(compile, run)
