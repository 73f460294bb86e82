"""Finding where a model can be cut into a head and a tail, and cutting it."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto

from faqonnx.conversion.probes import probes
from faqonnx.errors import InputError, listing
from faqonnx.files import PathLike
from faqonnx.graph.builder import Builder, with_outputs
from faqonnx.graph.cut import ancestors
from faqonnx.graph.flow import as_codes, crossing, is_free, narrows
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.network import find_network
from faqonnx.graph.operators import OPERATORS
from faqonnx.graph.provenance import Provenance, is_hardened
from faqonnx.graph.scope import Scope, attribute, input_name, operator
from faqonnx.graph.split import LinkFormat, LinkTensor, SplitModel
from faqonnx.results import Result
from faqonnx.runtime.dataset import Dataset, DataSource
from faqonnx.runtime.session import Session
from faqonnx.runtime.signature import Signature
from faqonnx.weight import Array


@dataclass(frozen=True)
class Cut:
    tensors: list[str]
    shapes: list[list[int]]  # for the sample that was run
    dtypes: list[str]
    bytes: int  # sent for each sample
    head_share: float  # of the multiply-adds


@dataclass(frozen=True)
class Cuts(Result):
    input_bytes: int
    cuts: list[Cut]


@dataclass(frozen=True)
class Splitting(Result):
    model: SplitModel = field(repr=False)
    input_bytes: int
    cut: Cut
    output: Path | None

    def figures(self) -> dict[str, Any]:
        return vars(self.cut) | self.named("input_bytes", "output")


def list_cuts(model: ModelSource, *, data: DataSource | None = None, preprocess: PathLike | None = None) -> Cuts:
    """Where one tensor carries all that the layers have computed. Masks and other inputs may cross beside it.

    `data` gives a sample to size the tensors by; without it one is made up.
    """
    scope = Scope(_uncut(model))
    layers = {
        id(node) for node in scope.nodes if operator(node) in OPERATORS and any(map(scope.is_constant, node.input[:4]))
    }
    places = dict.fromkeys(as_codes(scope, name) for name, _ in narrows(scope, layers))
    cuts = [[name, *(other for other in crossing(scope, [name]) if other != name)] for name in places]
    cuts = [cut for cut in cuts if _has_two_sides(scope, cut)]
    trace = _Trace(scope, {name for cut in cuts for name in cut}, data, preprocess)
    sendable = (cut for cut in cuts if all(isinstance(trace.values[name], np.ndarray) for name in cut))
    return Cuts(trace.input_bytes, list(map(trace.cut, sendable)))


def split(
    model: ModelSource,
    at: str | Sequence[str],
    output: PathLike | None = None,
    *,
    data: DataSource | None = None,
    preprocess: PathLike | None = None,
    force: bool = False,
) -> Splitting:
    """A head that ends at the tensors `at`, and a tail that starts there. A quantized model is cut at its codes."""
    original = _uncut(model)
    scope = Scope(original)
    names = _separating(scope, [at] if isinstance(at, str) else at)
    trace = _Trace(scope, set(names), data, preprocess)
    pair = hashlib.sha256(repr((original.digest(), names)).encode()).hexdigest()[:16]
    halves = SplitModel.at(original, LinkFormat(pair, [trace.link_tensor(name) for name in names]))
    if output is not None:
        halves.check_output(output, force=force, inputs=trace.files)
        halves.save(output, force=force)
    return Splitting(halves, trace.input_bytes, trace.cut(names), None if output is None else Path(output))


def _uncut(source: ModelSource) -> Model:
    model = Model.load(source)
    if LinkFormat.read(model):
        raise InputError(f"{model.name} is a head or a tail already. Split the original.")
    if record := Provenance.read(model):
        raise InputError(
            f"{model.name} is converted for the chip {record.chip}, which will hold only the head."
            " Split the original, and then convert its head."
        )
    if is_hardened(model):
        raise InputError(
            f"{model.name} is hardened, and a cut could part a layer from its guard. Split first, then harden."
        )
    return model


def _separating(scope: Scope, wanted: Sequence[str]) -> list[str]:
    model, hint = scope.model.name, "`faqonnx split` without --at lists the cuts."
    nodes = {node.name: node.output[0] for node in scope.nodes if node.name}
    names = [name if name in scope.producers or name in scope.inputs else nodes.get(name, name) for name in wanted]
    for name in names:
        if name not in scope.inputs and (name not in scope.producers or scope.is_constant(name)):
            near = get_close_matches(name, [each for each in scope.producers if not scope.is_constant(each)], 3)
            raise InputError(
                f"{model} computes no tensor '{name}'{f'; nearest are {listing(near)}' if near else ''}. {hint}"
            )
    names = list(dict.fromkeys(as_codes(scope, name) for name in names))
    crosses = crossing(scope, names)
    if others := [name for name in crosses if name not in names]:
        raise InputError(
            f"The cut at {listing(names)} does not separate {model}: {listing(others, 20)} would cross it too."
            f" Add --at for each of them, or cut elsewhere: {hint}"
        )
    names = [name for name in names if name in crosses]
    if not _has_two_sides(scope, names):
        raise InputError(f"The cut at {listing(wanted)} leaves nothing of {model} on one side. {hint}")
    return names


def _has_two_sides(scope: Scope, cut: list[str]) -> bool:
    after, _ = ancestors(scope, [output.name for output in scope.graph.output], cut)
    return bool(ancestors(scope, cut)[0]) and not all(is_free(scope, node) for node in after)


class _Trace:
    """One run of the model, for the sizes of some tensors and the multiply-adds of each node."""

    def __init__(self, scope: Scope, names: set[str], data: DataSource | None, preprocess: PathLike | None) -> None:
        self.scope, dataset = scope, None if data is None else Dataset.load(data, preprocess)
        self.files, signature = dataset.files if dataset else [], Signature.of(scope.model)
        inputs = next(dataset.batches(signature, 1)).inputs if dataset else _made_up(scope.model, signature)
        self._samples = signature.fixed_batch or 1
        self.input_bytes = sum(array.nbytes for array in inputs.values()) // self._samples
        builder = Builder(Model.load(scope.model))
        del builder.scope.graph.value_info[:]  # often left over from another batch size
        factors = {id(node): [builder.add("Shape", name) for name in _factors(node)] for node in scope.nodes}
        sizes = [name for names in factors.values() for name in names]
        session = Session.exact(
            with_outputs(builder.model, [*(names - {out.name for out in scope.graph.output}), *sizes])
        )
        try:
            self.values = dict(zip(session.output_shapes, session.run(inputs), strict=True))
        except InputError as error:
            raise (
                error if dataset else InputError(f"{error} The data was made up; give a real sample with --data.")
            ) from error
        self._declared = session.output_shapes
        self._work = {
            id(node): _multiply_adds(node, *(self.values[name].tolist() for name in shapes))
            for node in scope.nodes
            if (shapes := factors[id(node)])
        }

    def cut(self, names: list[str]) -> Cut:
        arrays, (nodes, _) = [self.values[name] for name in names], ancestors(self.scope, names)
        share = sum(self._work.get(id(node), 0) for node in nodes) / max(sum(self._work.values()), 1)
        size = sum(array.nbytes for array in arrays) // self._samples
        return Cut(names, [list(array.shape) for array in arrays], [array.dtype.name for array in arrays], size, share)

    def link_tensor(self, name: str) -> LinkTensor:
        array, shape = self.values[name], self._declared[name]
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub":
            raise InputError(f"{name} is not a tensor of numbers, so it cannot be sent. Cut elsewhere.")
        return LinkTensor(name, array.dtype.name, shape if len(shape) == array.ndim else (None,) * array.ndim)


def _factors(node: NodeProto) -> list[str]:
    """The tensors whose shapes give a node's work: its weights, and then one with an entry for each use of them."""
    operands = OPERATORS.get(operator(node), ())
    if operands and operands[0].is_recurrent:
        return [node.input[1], node.input[0], node.input[2]]
    if not operands or operands[0].activation is None:
        return []
    return [input_name(node, operands[0].slot), node.input[0] if node.op_type == "ConvTranspose" else node.output[0]]


def _multiply_adds(node: NodeProto, weights: list[int], uses: list[int], recurrent: list[int] | None = None) -> int:
    if recurrent:
        return (math.prod(weights) + math.prod(recurrent)) * math.prod(uses[:2])
    depth = math.prod(weights[1:]) if "Conv" in node.op_type else weights[-2:][attribute(node, "transB", 0)]
    return int(attribute(node, "K", depth)) * math.prod(uses)


def _made_up(model: Model, signature: Signature) -> dict[str, Array]:
    if not (batches := probes(find_network(model))):
        raise InputError(f"No input can be made up for {model.name}. Give a sample with --data.")
    return {name: array if signature.fixed_batch or not array.ndim else array[:1] for name, array in batches[0].items()}
