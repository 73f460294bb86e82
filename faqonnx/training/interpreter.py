"""An ONNX graph as a torch module."""

from collections.abc import Mapping

import numpy as np
import torch
from onnx import NodeProto, TensorProto, numpy_helper
from torch import Tensor, nn

from faqonnx.base.errors import InputError, blame, listing
from faqonnx.base.weight import Array
from faqonnx.graph.cut import ancestors
from faqonnx.graph.element_types import element_type
from faqonnx.graph.operators import traits
from faqonnx.graph.protos import type_name
from faqonnx.graph.scope import Scope, attribute, input_name, label, operator
from faqonnx.graph.weights.stored import CODE_FORMATS
from faqonnx.training.operators import OPERATORS, Context

_TORCH_ERRORS = RuntimeError, TypeError, ValueError, KeyError


class Interpreter(nn.Module):
    """Computes the graph's outputs. It has no parameters: a caller stands in for a tensor by passing one of that name."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.outputs = [output.name for output in scope.graph.output]
        nodes, names = ancestors(scope, self.outputs)
        nodes = [node for node in nodes if node.op_type != "Constant"]
        if lacking := sorted({operator(node) for node in nodes} - OPERATORS.keys()):
            raise InputError(
                f"{scope.model.name} cannot be trained: the interpreter lacks the operators {listing(lacking, 30)}."
                " Export the model without them; or for a faulty chip use `convert --data`, which needs no training."
            )
        self._stored = [
            name for name in sorted(names) if name in scope.tensors or operator(scope.producer(name)) == "Constant"
        ]
        for place, name in enumerate(self._stored):
            self.register_buffer(f"stored{place}", as_tensor(np.asarray(scope.constant(name))), persistent=False)
        self._steps = [(node, _context(scope, node)) for node in nodes]
        self._last_use = {name: node for node in nodes for name in node.input if name not in self.outputs}

    def forward(self, given: Mapping[str, Tensor]) -> list[Tensor]:
        values: dict[str, Tensor | None] = {"": None, **dict(zip(self._stored, self.buffers(), strict=True)), **given}
        for node, context in self._steps:
            if node.output[0] in given:
                continue
            problem = f"The interpreter cannot run the {node.op_type} node {label(node)}"
            with blame(problem, "Export the model without this form of it.", *_TORCH_ERRORS):
                results = OPERATORS[node.op_type](context, *(values[name] for name in node.input))
            values.update(zip(node.output, results if isinstance(results, tuple) else [results], strict=False))
            for name in node.input:
                if name and self._last_use.get(name) is node:
                    values.pop(name, None)
        return [tensor for name in self.outputs if (tensor := values[name]) is not None]


def as_tensor(array: Array) -> Tensor:
    """Codes become floats, so that gradients pass through them. Indices and shapes stay integers."""
    kind = bool if array.dtype == bool else np.int64 if array.dtype.kind in "iu" and array.itemsize > 2 else np.float32
    return torch.from_numpy(array.astype(kind))


def _context(scope: Scope, node: NodeProto) -> Context:
    attributes = {
        field.name: as_tensor(numpy_helper.to_array(field.t)) if field.HasField("t") else attribute(node, field.name)
        for field in node.attribute
    }
    zero_point = input_name(node, traits(node).output_zero_point)
    code_type = element_type(scope, zero_point) or attribute(node, "output_dtype") or TensorProto.UINT8
    format = CODE_FORMATS.get(type_name(code_type), CODE_FORMATS["UINT8"])
    return Context(attributes, scope.model.opset(), len(node.output), (format.low, format.high))
