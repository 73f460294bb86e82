"""Who makes and who uses each tensor of a graph and of the subgraphs in it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from faqonnx.base.errors import InputError, blame
from faqonnx.base.weight import Array
from faqonnx.graph.protos import subgraphs
from faqonnx.graph.raw_model import RawModel

KNOWN_DOMAINS = ("", "ai.onnx", "com.microsoft")
# As the end of a Slice, onnxruntime reads these as "as far as the axis goes", also when it steps backwards.
_OPEN_ENDS = (np.iinfo(np.int32).max, np.iinfo(np.int64).max)


class Use(NamedTuple):
    """One place where a tensor is read: an input slot of a node, or one of a graph's outputs."""

    scope: "Scope"
    node: NodeProto | None  # None stands for the graph's outputs
    slot: int


class Scope:
    """An index of one graph's tensors and nodes, with a child for each subgraph.

    A name that the graph does not define belongs to a graph around it. The index does not follow changes to the graph.
    """

    def __init__(self, model: RawModel, graph: GraphProto | None = None, parent: "Scope | None" = None) -> None:
        self.model = model
        self.graph = model.proto.graph if graph is None else graph
        self.parent = parent
        self.nodes = list(self.graph.node)
        self.tensors = {tensor.name: tensor for tensor in self.graph.initializer}
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.input_values = [value for value in self.graph.input if value.name not in self.tensors]
        self.inputs = [value.name for value in self.input_values]
        self.uses: dict[str, list[Use]] = defaultdict(list)
        self.children: dict[int, list[Scope]] = {}
        self._last_suffixes: dict[str, int] = {}
        for node in self.nodes:
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                self.tensors[node.output[0]] = node.attribute[0].t
        for node in self.nodes:
            for slot, name in enumerate(node.input):
                self.home(name).uses[name].append(Use(self, node, slot))
            if graphs := subgraphs(node):
                self.children[id(node)] = [Scope(model, graph, self) for graph in graphs]
        for slot, output in enumerate(self.graph.output):
            self.home(output.name).uses[output.name].append(Use(self, None, slot))

    def home(self, name: str) -> "Scope":
        """Return the scope that defines this name."""
        if self.parent is None or name in self.producers or name in self.tensors or name in self.inputs:
            return self
        return self.parent.home(name)

    def tensor(self, name: str) -> TensorProto | None:
        """Return the initializer or Constant tensor of this name, if there is one."""
        return self.home(name).tensors.get(name)

    def producer(self, name: str) -> NodeProto | None:
        return self.home(name).producers.get(name)

    def users(self, name: str) -> list[Use]:
        return self.home(name).uses.get(name, [])

    def behind(self, name: str, passes: Callable[[NodeProto], bool]) -> tuple["Scope", str, list[NodeProto]]:
        """Go back by the first inputs of the nodes that `passes` accepts, and return where that ends and those nodes."""
        scope, passed = self, list[NodeProto]()
        while (node := scope.producer(name)) is not None and passes(node):
            scope, name, passed = scope.home(name), node.input[0], [node, *passed]
        return scope.home(name), name, passed

    def walk(self) -> Iterator[tuple["Scope", NodeProto]]:
        """Yield every node, also of subgraphs, after those that it depends on and otherwise in the file's order."""
        for node in self.ordered:
            for child in self.children.get(id(node), []):
                yield from child.walk()
            yield self, node

    def scopes(self) -> Iterator["Scope"]:
        """Yield this scope and all the scopes within it."""
        yield self
        for children in self.children.values():
            for child in children:
                yield from child.scopes()

    def needs(self, node: NodeProto) -> list[str]:
        """Return the node's inputs, and the tensors that its subgraphs take from around them."""
        inner = [name for child in self.children.get(id(node), []) for name in child.captured]
        return [name for name in node.input if name] + inner

    @cached_property
    def captured(self) -> list[str]:
        """The tensors that this subgraph takes from the graphs around it."""
        names = [name for node in self.nodes for name in self.needs(node)] + [out.name for out in self.graph.output]
        return [name for name in names if self.home(name) is not self]

    @cached_property
    def ordered(self) -> list[NodeProto]:
        """The nodes, each after those that it depends on. Runtimes accept any order, so some files are not sorted."""
        done: dict[int, NodeProto] = {}
        entered: set[int] = set()
        stack = self.nodes[::-1]
        while stack:
            node = stack[-1]
            sources = (self.producers.get(name) for name in self.needs(node))
            waiting = [source for source in sources if source is not None and id(source) not in done]
            if waiting and id(node) in entered:
                raise InputError(
                    f"{self.model.name}: the node {label(node)} depends on itself. Export the model again."
                )
            entered.add(id(node))
            stack += waiting
            if not waiting:
                done.setdefault(id(node), stack.pop())
        return list(done.values())

    @cached_property
    def places(self) -> dict[int, int]:
        """Each node's place in `ordered`, by its id."""
        return {id(node): place for place, node in enumerate(self.ordered)}

    @property
    def stored_types(self) -> dict[str, tuple[int, Sequence[int]]]:
        """The element type and the shape of each stored tensor, sparse ones included."""
        sparse = {each.values.name: (each.values.data_type, each.dims) for each in self.graph.sparse_initializer}
        return {**{name: (tensor.data_type, tensor.dims) for name, tensor in self.tensors.items()}, **sparse}

    @cached_property
    def _constants(self) -> set[str]:
        names = set(self.stored_types)
        for node in self.ordered:
            if not node.op_type.startswith("Random") and all(
                name in names or (self.home(name) is not self and self.is_constant(name)) for name in self.needs(node)
            ):
                names.update(node.output)
        return names

    def is_constant(self, name: str) -> bool:
        """Tell whether the tensor is stored, or computed from stored tensors alone."""
        return name in self.home(name)._constants

    def constant(self, name: str) -> Array | None:
        """Return the value of a tensor, or None if it depends on the model's inputs."""
        if (tensor := self.tensor(name)) is not None:
            return self.model.read(tensor)
        node = self.producer(name)
        if node is None or not self.is_constant(name):
            return None
        problem = f"{self.model.name}: cannot compute the constant {name}"
        with blame(problem, "Fold the model's constants first.", Exception):
            feeds = {source: self.home(name).constant(source) for source in node.input if source}
            if operator(node) == "Slice":  # ONNX's evaluator and onnxruntime disagree on some backward slices
                values = np.asarray(feeds[node.input[0]])
                return values[slice_index(self.home(name), node, values.shape)]
            from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

            standard = helper.make_node(node.op_type, node.input, node.output)
            standard.attribute.extend(node.attribute)
            results = ReferenceEvaluator(standard, opsets={"": self.model.opset()}).run(None, feeds)
            return np.asarray(results[list(node.output).index(name)])  # type: ignore[index]

    def argument(self, node: NodeProto, slot: int, name: str, default: Any = None) -> Any:
        """Return an argument that later opsets pass as an input and earlier ones as an attribute.

        The result is None if the argument is computed at run time.
        """
        if source := input_name(node, slot):
            value = self.constant(source)
            return None if value is None else value.tolist()
        return attribute(node, name, default)

    def unused_name(self, stem: str) -> str:
        """Reserve and return a name that no tensor or node of the model has."""
        root = self
        while root.parent:
            root = root.parent
        name = stem
        while name in root.names:
            root._last_suffixes[stem] = root._last_suffixes.get(stem, 1) + 1
            name = f"{stem}_{root._last_suffixes[stem]}"
        root.names.add(name)
        return name

    @cached_property
    def names(self) -> set[str]:
        return {
            name
            for scope in self.scopes()
            for name in (*scope.tensors, *scope.producers, *scope.inputs, *(node.name for node in scope.nodes))
        }


def operator(node: NodeProto | None) -> str:
    """Return the operator's name, with its domain unless that is one whose operators are known."""
    if node is None:
        return ""
    return node.op_type if node.domain in KNOWN_DOMAINS else f"{node.domain}.{node.op_type}"


def label(node: NodeProto) -> str:
    """Return the name by which users know the node: its own, or else its output's."""
    return node.name or (node.output[0] if node.output else node.op_type)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(field) for field in node.attribute if field.name == name), default)


def input_name(node: NodeProto, slot: int | None) -> str:
    """Return the name of the tensor in this slot, or an empty string if there is none."""
    return node.input[slot] if slot is not None and slot < len(node.input) else ""


def set_input(node: NodeProto, slot: int, name: str) -> None:
    node.input.extend([""] * (slot + 1 - len(node.input)))
    node.input[slot] = name


def insert_before(scope: Scope, node: NodeProto, new: NodeProto) -> NodeProto:
    """Put a copy of the new node into the graph, and return that copy."""
    place = next(place for place, other in enumerate(scope.graph.node) if other is node)
    scope.graph.node.insert(place, new)
    return scope.graph.node[place]


def slices(scope: Scope, node: NodeProto) -> dict[int, slice]:
    """Return a Slice node's ranges by axis, as onnxruntime reads them. Pass each through `clamped` before use.

    The axes are as the node gives them, so they may be negative. A ValueError says that an argument is not constant.
    """
    starts, ends = scope.argument(node, 1, "starts"), scope.argument(node, 2, "ends")
    axes, steps = scope.argument(node, 3, "axes", []), scope.argument(node, 4, "steps", [])
    if None in (starts, ends, axes, steps):
        raise ValueError("the ranges of a Slice are computed at run time")
    return {
        axis: slice(start, None if end in _OPEN_ENDS else end, step)
        for axis, start, end, step in zip(
            axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
        )
    }


def slice_index(scope: Scope, node: NodeProto, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Return the index that takes from an array of this shape what the Slice node takes."""
    index = [slice(None)] * len(shape)
    for axis, part in slices(scope, node).items():
        index[axis] = clamped(part, shape[axis])
    return tuple(index)


def clamped(part: slice, length: int) -> slice:
    """Fit the range to an axis of this length.

    Python clamps as ONNX does in every case but one: stepping backwards from before the first entry, it takes nothing,
    whereas ONNX starts at the first entry.
    """
    return slice(max(part.start, -length), part.stop, part.step)
