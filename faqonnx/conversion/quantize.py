"""From a float model to a quantized one, by onnxruntime's quantizer."""

import io
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

from faqonnx.errors import InputError, blame
from faqonnx.files import PathLike
from faqonnx.graph.builder import with_opset
from faqonnx.graph.cut import ancestors
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.network import find_network
from faqonnx.graph.operators import OPERATORS
from faqonnx.graph.provenance import is_hardened
from faqonnx.graph.scope import Scope
from faqonnx.progress import Progress, silent
from faqonnx.results import Result
from faqonnx.runtime.dataset import Dataset, DataSource
from faqonnx.runtime.metrics import Scores
from faqonnx.runtime.session import CPU, Session
from faqonnx.runtime.signature import Signature
from faqonnx.weight import Array

_OPSETS = {8: 13, 4: 21}  # that weights of so many bits need


@dataclass(frozen=True)
class Quantization(Result):
    model: Model = field(repr=False)
    bits: int
    layers: int
    weights: int
    samples: int
    sqnr_db: float | None  # against the float model, on the first samples
    float_layers: list[str]
    output: Path | None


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
    if bits not in _OPSETS:
        raise InputError(f"Weights of {bits} bits cannot be made. Choose 8 or 4.")
    original, dataset = Model.load(model), Dataset.load(data, preprocess)
    if output is not None:
        original.check_output(output, force=force, inputs=dataset.files)
    network = find_network(original)
    if network.layers or network.refusals:
        raise InputError(f"{original.name} is quantized already. Give the float model, or go on to `faqonnx convert`.")
    if is_hardened(original):
        raise InputError(
            f"{original.name} is hardened, and its guards would be rounded too. Quantize first, then harden."
        )
    if not network.float_layers:
        network.require_weights()
    samples = 0

    def feeds() -> Iterator[dict[str, Array]]:
        nonlocal samples
        for batch in dataset.batches(Signature.of(original)):
            progress("Measuring ranges", samples, dataset.source.samples)
            samples += batch.samples
            yield batch.inputs

    reader = feeds()
    problem, remedy = (
        f"onnxruntime cannot quantize {original.name}",
        "Check that it runs on this data, or try --per-tensor.",
    )
    with tempfile.TemporaryDirectory(prefix="faqonnx-") as folder, _quiet(), blame(problem, remedy, Exception):
        simple, quantized = _simplified(original, _OPSETS[bits], Path(folder)), Path(folder, "quantized.onnx")
        scope = Scope(Model.load(simple))
        quantize_static(
            simple,
            quantized,
            SimpleNamespace(get_next=lambda: next(reader, None)),
            QuantFormat.QDQ,
            per_channel=per_channel,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            nodes_to_exclude=_masking_nodes(scope),
            extra_options={"TensorQuantOverrides": _weight_overrides(scope, bits, per_channel)},
        )
        result = Model.load(onnx.load(quantized))
    for tensor in result.proto.graph.initializer:
        if tensor.name.endswith("_scale") and not np.isfinite(result.read(tensor)).all():
            raise InputError(
                f"{tensor.name.removesuffix('_scale')} takes infinite values, which have no codes. Export it with finite ones."
            )
    scores, sessions = Scores(dataset), (Session.exact(result), Session.exact(original))
    for batch in islice(dataset.batches(Signature.of(original)), 8):
        scores.add(replace(batch, labels=None), *(session.run(batch.inputs) for session in sessions))
    if output is not None:
        result.save(output, force=force)
    network = find_network(result)
    weights, path = sum(weight.size for weight in network.weights), None if output is None else Path(output)
    return Quantization(result, bits, len(network.layers), weights, samples, scores.sqnr_db, network.float_layers, path)


def _simplified(model: Model, opset: int, folder: Path) -> Path:
    """With constants and batch normalisation folded into the weights, which would otherwise stay in float."""
    raw, simple = folder / "float.onnx", folder / "simple.onnx"
    with_opset(model, opset).save(raw)
    options = SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(simple), 4
    InferenceSession(raw, options, [CPU])
    return simple


def _weight_overrides(scope: Scope, bits: int, per_channel: bool) -> dict[str, Any]:
    """Only the layers' weights get four bits: as the quantizer's default they would go to every stored operand."""
    overrides: dict[str, Any] = {}
    for node in scope.nodes:
        tensor = scope.tensor(node.input[1]) if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") else None
        if tensor is not None and len(tensor.dims) > 1:
            view = OPERATORS[node.op_type][0].views(node, tuple(tensor.dims))[0]
            has_axis = per_channel and (
                view.kind != "transposed" or view.groups == 1
            )  # else none runs over the filters
            if bits == 4 or has_axis != per_channel:
                kind = QuantType.QInt4 if bits == 4 else QuantType.QInt8
                overrides[tensor.name] = [
                    {"quant_type": kind, "symmetric": True} | ({"axis": view.axis} if has_axis else {})
                ]
    return overrides


def _masking_nodes(scope: Scope) -> list[str]:
    """Those that make an attention mask and apply it. Its huge values would leave no codes for the scores."""
    excluded = []
    for softmax in (node for node in scope.nodes if node.op_type == "Softmax"):
        path = [softmax]
        while (source := scope.producer(path[-1].input[0])) is not None and source.op_type in ("Reshape", "Cast"):
            path.append(source)
        for name in source.input if source is not None and source.op_type in ("Add", "Where") else []:
            shapes = [node.output[0] for node in scope.nodes if node.op_type == "Shape"]
            nodes, _ = ancestors(scope, [name], shapes)
            if not any(node.op_type in ("MatMul", "Gemm", "Conv") for node in nodes):
                excluded += [node.name for node in (*nodes, *path, source) if node is not None]
    return excluded


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantizer prints, and logs advice to the root logger."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            yield
    finally:
        logging.disable(previous)
