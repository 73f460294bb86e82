"""A toy compiler: a header, the weights in a fixed but irregular order, and then the other tensors."""

import sys
from pathlib import Path

import numpy as np
import onnx

arrays = [onnx.numpy_helper.to_array(each) for each in onnx.load(sys.argv[1]).graph.initializer]
weights = np.concatenate([each.ravel() for each in arrays if each.ndim > 1])
order = np.argsort(np.arange(len(weights)) ** 3 % 443, kind="stable")
Path(sys.argv[2]).write_bytes(
    b"TOY0" + weights[order].tobytes() + b"".join(each.tobytes() for each in arrays if each.ndim < 2)
)
