"""From a float model to a quantized one, by onnxruntime's quantizer."""

import io
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

from faqonnx.errors import InputError, blame
from faqonnx.files import PathLike
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.network import find_network
from faqonnx.graph.operators import OPERATORS
from faqonnx.progress import Progress, silent
from faqonnx.results import Result
from faqonnx.runtime.dataset import Dataset, DataSource
from faqonnx.runtime.session import CPU
from faqonnx.runtime.signature import Signature
from faqonnx.weight import Array

_WEIGHT_TYPES = {8: (QuantType.QInt8, 13), 4: (QuantType.QInt4, 21)}  # with the opset that each needs


@dataclass(frozen=True)
class Quantization(Result):
    model: Model = field(repr=False)
    bits: int
    layers: int
    weights: int
    samples: int
    float_layers: list[str]
    output: Path | None

    def figures(self) -> dict[str, Any]:
        return self.named("bits", "layers", "weights", "samples", "float_layers", "output")


def quantize(
    model: ModelSource,
    data: DataSource,
    output: PathLike | None = None,
    *,
    bits: int = 8,
    per_channel: bool = True,
    preprocess: PathLike | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Quantization:
    """A QDQ model with signed weights of 8 or 4 bits and uint8 activations, whose ranges come from `data`."""
    if bits not in _WEIGHT_TYPES:
        raise InputError(f"Weights of {bits} bits cannot be made. Choose 8 or 4.")
    original, dataset = Model.load(model), Dataset.load(data, preprocess)
    if output is not None:
        original.check_output(output, force=force, inputs=dataset.files)
    network = find_network(original)
    if network.layers or network.refusals:
        raise InputError(f"{original.name} is quantized already. Give the float model, or go on to `faqonnx convert`.")
    if not network.float_layers:
        network.require_weights()
    samples = 0

    def feeds() -> Iterator[dict[str, Array]]:
        nonlocal samples
        for batch in dataset.batches(Signature.of(original)):
            progress("Measuring ranges", samples, dataset.source.samples)
            samples += batch.samples
            yield batch.inputs

    weight_type, opset = _WEIGHT_TYPES[bits]
    reader = feeds()
    problem = f"onnxruntime cannot quantize {original.name}"
    with (
        tempfile.TemporaryDirectory(prefix="faqonnx-") as folder,
        _quiet(),
        blame(problem, "Check that it runs on this data.", Exception),
    ):
        quantized = Path(folder, "quantized.onnx")
        quantize_static(
            _simplified(original, opset, Path(folder)),
            quantized,
            SimpleNamespace(get_next=lambda: next(reader, None)),
            QuantFormat.QDQ,
            per_channel=per_channel,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            extra_options={} if bits == 8 else _narrow_weights(Path(folder), weight_type, per_channel),
        )
        result = Model.load(onnx.load(quantized))
    if output is not None:
        result.save(output, force=force)
    network = find_network(result)
    weights, path = sum(weight.size for weight in network.weights), None if output is None else Path(output)
    return Quantization(result, bits, len(network.layers), weights, samples, network.float_layers, path)


def _simplified(model: Model, opset: int, folder: Path) -> Path:
    """With constants and batch normalisation folded into the weights, which would otherwise stay in float."""
    raw, simple = folder / "float.onnx", folder / "simple.onnx"
    Model.load(model).save(raw)
    if model.opset() < opset:
        proto = onnx.version_converter.convert_version(onnx.load(raw), opset)
        proto.ir_version = max(proto.ir_version, onnx.helper.find_min_ir_version_for(list(proto.opset_import), True))
        onnx.save(proto, raw)
    options = SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(simple), 4
    InferenceSession(raw, options, [CPU])
    return simple


def _narrow_weights(folder: Path, weight_type: QuantType, per_channel: bool) -> dict[str, Any]:
    """Only the layers' weights get the narrow type. As the quantizer's default it would go to every stored operand."""
    graph = onnx.load(folder / "simple.onnx", load_external_data=False).graph
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    overrides = {}
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and (rank := ranks.get(node.input[1], 0)) > 1:
            axis = OPERATORS[node.op_type][0].views(node, (1,) * rank)[0].axis
            overrides[node.input[1]] = [
                {"quant_type": weight_type, "symmetric": True} | ({"axis": axis} if per_channel else {})
            ]
    return {"TensorQuantOverrides": overrides}


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantizer prints, and logs advice to the root logger."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(previous)
