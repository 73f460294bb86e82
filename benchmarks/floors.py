"""The least that a job needs, with no faqonnx in it. Each imports only what it uses, so it can be timed as a process.

python benchmarks/floors.py NAME ARGUMENT...
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def load(model: str, copy: str = "") -> None:
    import onnx

    proto = onnx.load(model)
    if copy:
        onnx.save(proto, copy)


def arrays(source: str, copy: str = "") -> None:
    import numpy

    content = dict(numpy.load(source))
    if copy:
        numpy.savez_compressed(copy, **content)


def batches(data: str) -> list[dict]:
    import numpy

    inputs = {name: array for name, array in numpy.load(data).items() if name != "labels"}
    first = next(iter(inputs.values()))
    size = min(max((1 << 20) // first[0].size, 1), 64)
    return [
        {name: array[start : start + size] for name, array in inputs.items()} for start in range(0, len(first), size)
    ]


def run(model: str, data: str, passes: str = "1") -> None:
    import onnx
    import onnxruntime

    session = onnxruntime.InferenceSession(onnx.load(model).SerializeToString())
    for batch in batches(data) * int(passes):
        session.run(None, batch)


def train(model: str, data: str) -> None:
    """The teacher's pass, the student's, and a backward pass that costs two."""
    import torch  # noqa: F401

    run(model, data, "4")


def quantize(model: str, data: str, output: str) -> None:
    import logging
    from types import SimpleNamespace

    from onnxruntime.quantization import quantize_static

    logging.disable(logging.WARNING)
    feeds = iter(batches(data))
    quantize_static(model, output, SimpleNamespace(get_next=lambda: next(feeds, None)), per_channel=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
