"""Rewrite a quantized ONNX model so that it stays accurate on a chip with stuck bits in its weight memory."""

import os

import lazy_loader

__version__ = "0.3.0"

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when onnxruntime is imported

# Each name of __init__.pyi is imported on first use, so that a command pays only for the libraries that it needs.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
_NEED_TORCH = ("Bottleneck", "Retraining", "bottleneck", "make_fault_aware", "retrain")
__all__ = [name for name in _names if name not in _NEED_TORCH]  # so `import *` and `help` work without torch


def __dir__() -> list[str]:
    return __all__
