"""Running a model one stretch at a time, so that each layer's input can be seen, and the layer changed, before it runs."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from faqonnx.errors import InputError
from faqonnx.graph.cut import ancestors, extract
from faqonnx.graph.layer import Layer
from faqonnx.graph.scope import Scope, attribute, input_name, operator
from faqonnx.runtime.session import Session
from faqonnx.weight import Array


class Walk:
    """Holds, for each batch, only the tensors that nodes still to run will need; as codes, where the model has codes."""

    def __init__(self, scope: Scope, batches: Sequence[Mapping[str, Array]]) -> None:
        self.scope = scope
        self._held = [dict(batch) for batch in batches]
        self._done: set[str] = set()  # the outputs of the nodes that have run

    def inputs_of(self, layer: Layer) -> Iterator[Array]:
        """What the layer's weights multiply, batch by batch: float32, with the channels on the last axis."""
        names = activation_tensors(layer)
        assert names
        channels_first = layer.weight.kernel and not attribute(layer.node, "channels_last", 0)
        for values in self.real(*names):
            yield (
                np.moveaxis(values, 1, -1)
                if channels_first
                else values.swapaxes(-1, -2)
                if attribute(layer.node, "transA")
                else values
            )

    def real(self, codes: str, scale: str = "", zero_point: str = "") -> Iterator[Array]:
        for values in self.values([codes, scale, zero_point]):
            real = values[codes].astype(np.float32)
            if zero_point:
                real -= values[zero_point]
            if scale:
                real *= values[scale]
            yield real

    def values(self, names: Sequence[str]) -> Iterator[dict[str, Array]]:
        """Ask in graph order: a tensor is dropped once the nodes that use it have run."""
        stored = {name: self.scope.model.read(self.scope.tensors[name]) for name in names if name in self.scope.tensors}
        self._advance([name for name in names if name and name not in stored])
        return (held | stored for held in self._held)

    def _advance(self, wanted: list[str]) -> None:
        scope = self.scope
        nodes, _ = ancestors(scope, wanted, self._held[0])
        if not nodes:
            return
        # Constants and DequantizeLinear run again wherever they are needed, which keeps onnxruntime's integer kernels.
        made = [
            name
            for node in nodes
            if operator(node) != "DequantizeLinear"
            for name in node.output
            if name and not scope.is_constant(name)
        ]
        self._done.update(made)
        needed = set(wanted) | {name for name in [*self._held[0], *made] if self._is_awaited(name)}
        outputs = sorted(needed - self._held[0].keys())
        session = Session.exact(extract(scope, self._held[0], outputs))
        for place, held in enumerate(self._held):
            results = session.run({input.name: held[input.name] for input in session.signature.inputs})
            if not all(isinstance(result, np.ndarray) for result in results):
                raise InputError(f"{scope.model.name} passes sequences between its layers. Convert it without --data.")
            fresh = held | dict(zip(outputs, results, strict=True))
            self._held[place] = {name: fresh[name] for name in needed}

    def _is_awaited(self, name: str) -> bool:
        for use in self.scope.users(name):
            if use.node is None or use.scope is not self.scope:
                return True
            if operator(use.node) == "DequantizeLinear":
                if self._is_awaited(use.node.output[0]):
                    return True
            elif self._done.isdisjoint(use.node.output):
                return True
        return False


def activation_tensors(layer: Layer) -> tuple[str, str, str] | None:
    """The codes, scale and zero point (or the floats alone) that the layer's weights multiply, if they can be seen."""
    scope, node, operand = layer.scope, layer.node, layer.operand
    batched = (
        layer.weight.kind == "matmul"
        and layer.weight.filters != layer.storage.operand_shape[layer.view.axis]
        and not operand.packed
    )
    if not layer.activation or scope.parent or scope.is_constant(layer.activation) or batched:
        return None
    source = scope.producer(layer.activation)
    if source is not None and operator(source) == "DequantizeLinear":
        scale = scope.tensor(source.input[1])
        if scale is not None and np.prod(scale.dims) == 1:
            return source.input[0], source.input[1], input_name(source, 2)
    dynamic = source.output[1] if source is not None and operator(source) == "DynamicQuantizeLinear" else ""
    return (
        layer.activation,
        input_name(node, operand.activation_scale) or dynamic,
        input_name(node, operand.activation_zero_point),
    )
