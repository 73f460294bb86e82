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
from onnx import NodeProto, TensorProto
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

from faqonnx.errors import InputError, blame
from faqonnx.files import PathLike
from faqonnx.graph.builder import Builder, drop_stored_inputs, name_nodes, with_opset
from faqonnx.graph.cut import prune
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.network import find_network
from faqonnx.graph.operators import OPERATORS
from faqonnx.graph.provenance import is_hardened
from faqonnx.graph.scope import Scope, attribute, label
from faqonnx.progress import Progress, silent
from faqonnx.results import Result
from faqonnx.runtime.dataset import Dataset, DataSource
from faqonnx.runtime.metrics import Scores
from faqonnx.runtime.session import CPU, Session
from faqonnx.runtime.signature import Signature
from faqonnx.weight import Array

_OPSETS = {8: 13, 4: 21}  # that weights of so many bits need
_POOR_SQNR = {8: 10, 4: 3}  # dB
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_JUDGED_BATCHES = 4


@dataclass(frozen=True)
class Quantization(Result):
    model: Model = field(repr=False)
    bits: int
    activations: str  # those that are quantized: all, or layer inputs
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
    with tempfile.TemporaryDirectory(prefix="faqonnx-") as folder, _quiet():
        remedy = "Check that it runs on this data, or try --per-tensor."
        with blame(f"onnxruntime cannot quantize {original.name}", remedy, Exception):
            simple, attempts = Model.load(_simplified(original, _OPSETS[bits], Path(folder))), []
            for reach in ("layer inputs",) if _has_attention(Scope(simple)) else ("all", "layer inputs"):
                result, samples = _quantized(simple, dataset, bits, per_channel, reach, progress)
                attempts.append((_sqnr(result, original, dataset), reach, result))
                if attempts[-1][0] >= _POOR_SQNR[bits]:
                    break
    sqnr, reach, result = max(attempts, key=lambda attempt: attempt[0])
    for tensor in result.proto.graph.initializer:
        if tensor.name.endswith("_scale") and not np.isfinite(result.read(tensor)).all():
            raise InputError(
                f"{tensor.name.removesuffix('_scale')} takes infinite values, which have no codes. Export it with finite ones."
            )
    if output is not None:
        result.save(output, force=force)
    network = find_network(result)
    weights, path = sum(weight.size for weight in network.weights), None if output is None else Path(output)
    return Quantization(result, bits, reach, len(network.layers), weights, samples, sqnr, network.float_layers, path)


def _quantized(
    model: Model, dataset: Dataset, bits: int, per_channel: bool, reach: str, progress: Progress
) -> tuple[Model, int]:
    """Also gives the number of samples."""
    assert model.path
    scope, target, samples = Scope(model), model.path.with_name("quantized.onnx"), 0

    def feeds() -> Iterator[dict[str, Array]]:
        nonlocal samples
        for batch in dataset.batches(Signature.of(model)):
            progress("Measuring ranges", samples, dataset.source.samples)
            samples += batch.samples
            yield batch.inputs

    reader, layers_only = feeds(), reach != "all"
    left_out = [node.name for node in scope.nodes if _table(scope, node) is not None]
    left_out += [
        node.name for node in scope.nodes if layers_only and node.op_type in _LAYERS and not _is_layer(scope, node)
    ]
    quantize_static(
        model.path,
        target,
        SimpleNamespace(get_next=lambda: next(reader, None)),
        QuantFormat.QDQ,
        op_types_to_quantize=list(_LAYERS) if layers_only else None,
        per_channel=per_channel,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        nodes_to_exclude=left_out,
        extra_options={
            "TensorQuantOverrides": _weight_overrides(scope, bits, per_channel),
            "OpTypesToExcludeOutputQuantization": list(_LAYERS) if layers_only else [],
        },
    )
    result = Model.load(onnx.load(target))
    _quantize_tables(result, per_channel)
    return result, samples


def _quantize_tables(model: Model, per_channel: bool) -> None:
    """The quantizer would give an embedding unsigned codes and one scale. Most are then tiny, and a stuck bit swamps them."""
    builder = Builder(model)
    for node in builder.scope.nodes:
        if (table := _table(builder.scope, node)) is not None:
            values, builder.prefix, rows = model.read(table), f"{label(node)}/", node.output[0]
            scale = np.maximum(np.abs(values).max(0 if per_channel else None), np.float32(1e-12)) / 127
            node.input[0] = builder.store(f"{table.name}_quantized", np.rint(values / scale).astype(np.int8))
            node.output[0] = builder.scope.unused_name(f"{rows}_quantized")
            builder.add("DequantizeLinear", node.output[0], scale, np.zeros_like(scale, np.int8), output=rows, axis=-1)
    builder.sort()
    prune(model)


def _table(scope: Scope, node: NodeProto) -> TensorProto | None:
    table = scope.tensor(node.input[0]) if node.op_type == "Gather" and attribute(node, "axis", 0) in (0, -2) else None
    return table if table is not None and len(table.dims) == 2 and table.data_type == TensorProto.FLOAT else None


def _sqnr(model: Model, original: Model, dataset: Dataset) -> float:
    scores, sessions = Scores(dataset), (Session.exact(model), Session.exact(original))
    for batch in islice(dataset.batches(Signature.of(original)), _JUDGED_BATCHES):
        scores.add(replace(batch, labels=None), *(session.run(batch.inputs) for session in sessions))
    assert scores.sqnr_db is not None
    return scores.sqnr_db


def _is_layer(scope: Scope, node: NodeProto) -> bool:
    return node.op_type in _LAYERS and any(map(scope.is_constant, node.input[:2]))


def _has_attention(scope: Scope) -> bool:
    """There a few huge values, in the masks and the residual stream, would leave no codes for the others."""
    return any(node.op_type in ("MatMul", "Einsum", "Attention") and not _is_layer(scope, node) for node in scope.nodes)


def _simplified(model: Model, opset: int, folder: Path) -> Path:
    """With constants and batch normalisation folded into the weights, which would otherwise stay in float."""
    raw, simple, copy = folder / "float.onnx", folder / "simple.onnx", with_opset(model, opset)
    scope = Scope(copy)
    name_nodes(scope, scope.nodes)  # the quantizer is told by name which to leave out
    drop_stored_inputs(copy)
    copy.save(raw)
    options = SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(simple), 4
    InferenceSession(raw, options, [CPU])
    return simple


def _weight_overrides(scope: Scope, bits: int, per_channel: bool) -> dict[str, Any]:
    """Only the layers' weights get four bits: as the quantizer's default they would go to every stored operand."""
    overrides: dict[str, Any] = {}
    for node in scope.nodes:
        tensor = scope.tensor(node.input[1]) if node.op_type in _LAYERS else None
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
