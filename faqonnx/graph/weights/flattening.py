"""The feature map that a matrix product's input was flattened from. Some hardware runs such a layer as a convolution."""

import math
from collections.abc import Iterator
from functools import cached_property

from onnx import NodeProto, helper

from faqonnx.base.weight import FeatureMap, UnknownFeatureMap
from faqonnx.graph.functions import inline, local_functions
from faqonnx.graph.operators import data_inputs, traits
from faqonnx.graph.raw_model import RawModel
from faqonnx.graph.scope import Scope, attribute, label, operator
from faqonnx.graph.shapes import infer_shapes

_FLATTENERS = ("Flatten", "Reshape")


class FeatureMaps:
    """Finds the feature maps that a model flattens.

    Nothing is worked out until a mapping asks, and shapes are inferred only behind a node that may flatten.
    """

    def __init__(self, model: RawModel) -> None:
        self._model = model

    def before(self, activation: str, inputs: int) -> FeatureMap | None:
        """Return the map that a layer's `inputs` come from, or None if they are a plain vector."""
        home = next((scope for scope in self._root.scopes() if activation in scope.producers), self._root)
        found = set(self._sources(home, activation, inputs))
        if len(found) > 1:
            raise UnknownFeatureMap("it reads a mix of flattened feature maps of different shapes")
        return found.pop() if found else None

    @cached_property
    def _root(self) -> Scope:
        """The model in standard operators, without its functions."""
        model = RawModel.over(self._model)
        inline(model, local_functions(model))
        for _, node in Scope(model).walk():
            if (
                node.domain == "com.microsoft"
                and (row := traits(node)).shaped_like
                and not attribute(node, "channels_last")
            ):
                # Shape inference does not know onnxruntime's own operators.
                inputs = [node.input[slot] for slot in row.slots_of_values(node)]
                standard = helper.make_node(row.shaped_like, inputs, node.output, node.name)
                standard.attribute.extend(node.attribute)
                node.CopyFrom(standard)
        return Scope(model)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int | None, ...]]:
        return infer_shapes(self._root.model)

    def _sources(self, scope: Scope, name: str, inputs: int) -> Iterator[FeatureMap]:
        """Go back as far as the layers before, and give what each node that flattens on the way has flattened."""
        pending, seen = [(scope, name, "")], set()
        while pending:
            scope, name, obstacle = step = pending.pop()
            scope, node = scope.home(name), scope.producer(name)
            row = traits(node, any_domain=True)
            if step in seen or node is None or scope.is_constant(name) or row.reads_only_shape:
                continue
            seen.add(step)
            if traits(node).weights and not row.lookup:
                continue
            if node.op_type == "DynamicQuantizeLinear" and name != node.output[0]:  # a scale or a zero point
                continue
            if node.op_type not in _FLATTENERS:
                obstacle = obstacle or ("" if row.keeps_places else f"{node.op_type} node {label(node)}")
                pending += [(scope, source, obstacle) for _, source in data_inputs(node)]
                for child in scope.children.get(id(node), []):
                    pending += [(child, output.name, obstacle) for output in child.graph.output]
            elif operator(_origin(scope, node.input[0])).startswith("Global") or not self._gives_rows(node):
                continue
            elif len(self._shapes.get(node.input[0], ())) == 2 and self._shapes[node.input[0]][1] == inputs:
                pending.append((scope, node.input[0], obstacle))
            elif found := self._flattened_by(scope, node, inputs):
                if obstacle or found.size != inputs:
                    raise UnknownFeatureMap(f"its input is flattened, and then changed by the {obstacle or 'graph'}")
                yield found

    def _gives_rows(self, node: NodeProto) -> bool:
        """Tell whether the node may give one row for each sample, and not a sequence or another feature map."""
        shape = self._shapes.get(node.output[0])
        if shape is None:
            return node.op_type == "Flatten" or self._shapes.get(node.input[-1], (None,))[:1] in ((2,), (None,))
        return len(shape) > 1 and all(size == 1 for size in shape[1:-1])

    def _flattened_by(self, scope: Scope, node: NodeProto, inputs: int) -> FeatureMap | None:
        shape, row = self._shapes.get(node.input[0], ()), (self._shapes.get(node.output[0]) or (None,))[-1] or inputs
        sizes = [size for size in shape[1:] if size]
        whole_samples = len(shape) > 1 and len(sizes) == len(shape) - 1 and math.prod(sizes) == row
        if shape and shape[-1] == row and not (whole_samples and len(shape) > 3):
            return None  # it joins only the axes before the features
        if shape[1:2] == (row,) and node.op_type == "Flatten" and attribute(node, "axis", 1) == 1:
            return None  # one value for each channel
        if not whole_samples:
            raise UnknownFeatureMap(f"the shape of the feature map that {label(node)} flattens is not known")
        origin = _origin(scope, node.input[0])
        order = list(range(len(shape)))
        if origin is not None and origin.op_type == "Transpose":
            order = list(attribute(origin, "perm", order[::-1]))
        if order == [0, *range(2, len(shape)), 1]:
            found = FeatureMap(channels=sizes[-1], kernel=tuple(sizes[:-1]), channels_last=True)
        elif order == sorted(order):
            found = FeatureMap(channels=sizes[0], kernel=tuple(sizes[1:]), channels_last=False)
        else:
            raise UnknownFeatureMap(f"the feature map that {label(node)} flattens is transposed by {order}")
        return found if found.channels < found.size else None


def _origin(scope: Scope, name: str) -> NodeProto | None:
    """Return the last node before this tensor that does more than change values in their places."""
    node = scope.producer(name)
    while node is not None and traits(node, any_domain=True).keeps_places:
        node = scope.producer(next((source for _, source in data_inputs(node) if not scope.is_constant(source)), ""))
    return node
