"""Sizing a model's tensors and its work by running it once."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.dataset import Dataset, DataSource
from faqonnx.data.options import DataOptions
from faqonnx.data.probes import probes
from faqonnx.data.signature import Signature
from faqonnx.graph.builder import Builder, with_outputs
from faqonnx.graph.halves import LinkTensor
from faqonnx.graph.model import Model
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import Scope, attribute, input_name
from faqonnx.graph.weights.network import find_network
from faqonnx.runtime.session import Session


@dataclass(frozen=True)
class Cut:
    """One place to split a model: the tensors that cross the link there, and the work that is done before it."""

    tensors: list[str]
    shapes: list[list[int]]  # for the sample that was run
    dtypes: list[str]
    bytes: int  # sent for each sample
    head_share: float  # of the multiply-adds


class Trace:
    """One run of the model, for the sizes of some tensors and the multiply-adds of each node."""

    def __init__(self, scope: Scope, names: set[str], data: DataSource | None, options: DataOptions) -> None:
        model, dataset = Model.over(scope.model), None if data is None else Dataset.open(data, options)
        self.files, signature = dataset.files if dataset else [], Signature.of(model)
        inputs = next(dataset.batches(signature, 1)).inputs if dataset else _made_up(model, signature)
        self._samples = signature.fixed_batch or 1
        self.input_bytes = sum(array.nbytes for array in inputs.values()) // self._samples
        builder = Builder(model)
        del builder.scope.graph.value_info[:]  # often left over from another batch size
        factors = {id(node): [builder.add("Shape", name) for name in _factors(node)] for node in scope.nodes}
        sizes = [name for names in factors.values() for name in names]
        session = Session.exact(
            with_outputs(builder.model, [*(names - {out.name for out in scope.graph.output}), *sizes])
        )
        try:
            self.values = dict(zip(session.output_shapes, session.run(inputs), strict=True))
        except InputError as error:
            if dataset:
                raise
            raise InputError(f"{error} The data was made up; give a real sample with --data.") from error
        self._declared = session.output_shapes
        self._work = {
            id(node): _multiply_adds(node, *(self.values[name].tolist() for name in shapes))
            for node in scope.nodes
            if (shapes := factors[id(node)])
        }
        self._all_work = max(sum(self._work.values()), 1)

    def work(self, nodes: Iterable[NodeProto]) -> int:
        """Count the multiply-adds of these nodes."""
        return sum(self._work.get(id(node), 0) for node in nodes)

    def cut(self, names: list[str], head_work: int) -> Cut:
        """Describe the cut at these tensors."""
        arrays = [self.values[name] for name in names]
        size = sum(array.nbytes for array in arrays) // self._samples
        return Cut(
            tensors=names,
            shapes=[list(array.shape) for array in arrays],
            dtypes=[array.dtype.name for array in arrays],
            bytes=size,
            head_share=head_work / self._all_work,
        )

    def link_tensor(self, name: str) -> LinkTensor:
        array, shape = self.values[name], self._declared[name]
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub":
            raise InputError(f"{name} is not a tensor of numbers, so it cannot be sent. Cut elsewhere.")
        return LinkTensor(name, array.dtype.name, shape if len(shape) == array.ndim else (None,) * array.ndim)


def _factors(node: NodeProto) -> list[str]:
    """Name the tensors whose shapes give a node's work: its weights, and one with an entry for each use of them."""
    operands = traits(node).weights
    if operands and operands[0].is_recurrent:
        return [node.input[1], node.input[0], node.input[2]]
    if not operands or operands[0].activation is None:
        return []
    return [input_name(node, operands[0].slot), node.input[0] if node.op_type == "ConvTranspose" else node.output[0]]


def _multiply_adds(node: NodeProto, weights: list[int], uses: list[int], recurrent: list[int] | None = None) -> int:
    if recurrent:
        return (math.prod(weights) + math.prod(recurrent)) * math.prod(uses[:2])
    is_convolution = traits(node).family == "convolution"
    depth = math.prod(weights[1:]) if is_convolution else weights[-2:][attribute(node, "transB", 0)]
    return int(attribute(node, "K", depth)) * math.prod(uses)


def _made_up(model: Model, signature: Signature) -> dict[str, Array]:
    if not (batches := probes(find_network(model))):
        raise InputError(f"No input can be made up for {model.name}. Give a sample with --data.")
    return {name: array if signature.fixed_batch or not array.ndim else array[:1] for name, array in batches[0].items()}
