"""The command line that the scripts in this folder share. None of them uses faqonnx."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np


def main(compile: Callable[[Path, Path], None], run: Callable[[Path, np.ndarray], np.ndarray]) -> None:
    """Call `compile(model, image)` or `run(image, inputs)`, as the command line says."""
    parser = argparse.ArgumentParser()
    verbs = parser.add_subparsers(dest="verb", required=True)
    compiling = verbs.add_parser("compile", help="Compile an ONNX model into one file, the image.")
    compiling.add_argument("model", type=Path)
    compiling.add_argument("image", type=Path)
    running = verbs.add_parser("run", help="Run an image as it is, even if it is damaged.")
    running.add_argument("image", type=Path)
    running.add_argument("inputs", type=Path, help="An .npy of preprocessed pictures, as float32 NCHW.")
    running.add_argument("logits", type=Path, help="The .npy to write.")
    given = parser.parse_args()
    if given.verb == "compile":
        compile(given.model, given.image)
    else:
        np.save(given.logits, run(given.image, np.load(given.inputs)))
