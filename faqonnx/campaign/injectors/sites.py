"""Where faults can land: each layer's weights and its output, in a private copy of the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import NodeProto, TensorProto

from faqonnx.base.errors import InputError
from faqonnx.base.selection import select_layers
from faqonnx.base.weight import Array, NumberFormat
from faqonnx.chip.cells.protocol import Cells
from faqonnx.chip.chip import Chip
from faqonnx.chip.placed import PlacedModel
from faqonnx.evaluation.on_chip import read_back
from faqonnx.graph.cut import ancestors
from faqonnx.graph.halves import on_device
from faqonnx.graph.model import Model
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import Scope, attribute, input_name, label, operator
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import find_network
from faqonnx.graph.weights.steps import apply, restore
from faqonnx.runtime.exact import exact_copy
from faqonnx.runtime.session import host_saturates
from faqonnx.runtime.unsigned import unsign_pairs

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)


@dataclass(frozen=True, eq=False)
class Site:
    """One layer into which faults can be injected.

    A float layer's weights are numbered in the order in which its tensor stores them. A quantized layer's are numbered
    in the order of its codes [filters, inputs].
    """

    name: str
    scope: Scope
    node: NodeProto
    fed: str  # the private copy's initializer, which a faulty one stands in for
    layer: Layer | None = None  # in the private copy, if quantized
    original: Layer | None = None
    cells: Cells | None = None

    @property
    def tensor(self) -> str:
        """The name of the weights in the user's model."""
        return self.original.weight.tensor if self.original else self.fed

    @cached_property
    def stored(self) -> Array:
        return self.scope.model.read(self.scope.home(self.fed).tensors[self.fed])

    @property
    def size(self) -> int:
        return self.layer.weight.size if self.layer else int(np.prod(self.scope.home(self.fed).tensors[self.fed].dims))

    @property
    def bits(self) -> int:
        return self._format.bits if self.layer else 8 * self.stored.itemsize

    def memory(self, indices: Array) -> Array:
        """Return the bits that stand for these weights in memory."""
        if self.layer:
            return self._format.encode(self.codes.ravel()[indices] - self._offset).astype(np.int64)
        return self.stored.ravel()[indices].view(f"u{self.stored.itemsize}").astype(np.int64)

    def values(self, memory: Array) -> Array:
        """Return the codes or floats that these bits in memory stand for."""
        if self.layer:
            return self._format.decode(memory.astype(f"u{self._format.dtype.itemsize}"))
        return memory.astype(f"u{self.stored.itemsize}").view(self.stored.dtype)

    def stuck(self, indices: Array) -> Array:
        """Return a mask for each of these weights of the bits that are stuck on the chip, and so cannot flip."""
        if not self.cells:
            return np.zeros(len(indices), np.int64)
        assert self.original
        return self.cells.fixed_bits(*np.divmod(indices, self.original.weight.inputs))

    @cached_property
    def stored_indices(self) -> Array | None:
        """Each weight's flat index in the user's tensor, or None if that is its own number.

        Packed codes count one by one.
        """
        if not self.original or self.original.operand.packed:
            return None
        numbers = np.arange(self.original.storage.read().size).reshape(self.original.storage.tensor.dims)
        return apply([step for step in self.original.steps if step.moves], numbers).ravel()

    def number(self, stored_index: int) -> int:
        """Return the number of the weight that has this flat index in the user's tensor."""
        return stored_index if self.stored_indices is None else int(self._by_stored_index[stored_index])

    def with_weight(self, number: int, memory: int) -> Array:
        """Return the tensor to feed to the model, with one weight's bits replaced by `memory`."""
        value = self.values(np.array([memory]))[0]
        weights = (self.codes if self.layer else self.stored).copy()
        weights.flat[number] = int(value) + self._offset if self.layer else value
        steps = self.layer.steps if self.layer else []
        return np.ascontiguousarray(restore(steps, self.stored, weights), self.stored.dtype)

    @cached_property
    def output(self) -> str:
        """The name of the layer's result. Where a quantized model requantizes it, this names the codes."""
        name = candidate = next(iter(self.used_outputs), self.node.output[0])
        while len(uses := self.scope.users(candidate)) == 1 and (node := uses[0].node) is not None and self.layer:
            if operator(node) == "QuantizeLinear":
                return node.output[0]
            if operator(node) not in ("Relu", "Clip"):
                break
            candidate = node.output[0]
        return name

    @property
    def used_outputs(self) -> list[str]:
        """The outputs that something reads. A recurrent layer has several, and often only its last state is read."""
        return [name for name in self.node.output if name and self.scope.users(name)]

    @property
    def channel_axis(self) -> int:
        return 0 if traits(self.node).family == "convolution" else -1

    def filter_axis(self, shape: tuple[int, ...]) -> int | None:
        """Return the axis that runs over the filters in a whole output of this shape, or None if none surely does."""
        axis = 1 if traits(self.node).family == "convolution" and not attribute(self.node, "channels_last") else -1
        on_left = self.scope.is_constant(self.node.input[0]) and (axis == 1 or "Gather" not in self.node.op_type)
        filters = [self.layer.weight.filters] if self.layer else self.scope.home(self.fed).tensors[self.fed].dims
        return axis if len(shape) > 1 and not on_left and shape[axis] in filters else None

    @cached_property
    def codes(self) -> Array:
        """A quantized layer's codes [filters, inputs] in the private copy."""
        assert self.layer
        return np.ascontiguousarray(self.layer.codes(), np.int32)

    @cached_property
    def _by_stored_index(self) -> Array:
        assert self.stored_indices is not None
        order = np.zeros(self.stored_indices.max() + 1, np.int64)
        order[self.stored_indices] = np.arange(len(self.stored_indices))
        return order

    @property
    def _format(self) -> NumberFormat:
        assert self.original
        return self.cells.format if self.cells else self.original.weight.format

    @property
    def _offset(self) -> int:
        """What the private copy adds to the codes. Faults act on the codes before that, or the sign bit would invert."""
        assert self.layer and self.original
        return 128 * (self.original.weight.format.signed and not self.layer.weight.format.signed)


def find_sites(model: Model, chip: Chip | None, *, unsigns: bool = False) -> tuple[Scope, list[Site]]:
    """Make a private copy of the model with any chip's faults in force. Return its scope and its layers in order.

    If it `unsigns`, some int8 activations become uint8, as `unsign_pairs` explains. A flipped bit means the same in both.
    """
    network = on_device(model)
    if network.refusals or not (network.layers or network.float_layers):
        network.require_weights()
    on_chip = read_back(network, chip) if chip else lambda _: None
    copy = exact_copy(
        model, lambda layer: layer.codes() if (read := on_chip(layer)) is None else read, unsigned=host_saturates()
    )
    _hoist_initializers(copy)
    if unsigns:
        unsign_pairs(copy)
    private, originals = find_network(copy), {layer.name: layer for layer in network.layers}
    cells = PlacedModel.of(network.weights, chip).cells if chip else {}
    sites = [
        Site(layer.name, layer.scope, layer.node, layer.weight.tensor, layer, original, cells.get(layer.name))
        for layer in private.layers
        if (original := originals.get(layer.name))
    ]
    sites += _float_sites(private.scope, set(network.float_layers))
    order = {id(node): place for place, (_, node) in enumerate(private.scope.walk())}
    return private.scope, sorted(sites, key=lambda site: order[id(site.node)])


def _float_sites(root: Scope, layers: set[str]) -> Iterator[Site]:
    """Yield those of these layers whose weights come from one stored tensor, which is at most moved about or cast."""
    for scope, node in root.walk():
        for operand in traits(node).weights:
            name, layer = input_name(node, operand.slot), label(node) + operand.suffix
            while scope.tensor(name) is None and (source := scope.producer(name)) is not None:
                if not traits(source).moves_values and source.op_type != "Cast":
                    break
                name = source.input[0]
            if layer in layers and (tensor := scope.tensor(name)) is not None and tensor.data_type in _FLOAT_TYPES:
                yield Site(layer, scope, node, name)


def select(sites: Sequence[Site], scope: Scope, layers: Sequence[str], head: str | None, where: str) -> list[Site]:
    """Return the sites that the patterns in `layers` pick, or all if there are none.

    `head` names a tensor, and keeps only the layers that it depends on. `where` begins each error message.
    """
    if not sites:
        raise InputError(
            f"{scope.model.name} has no layer with float32, float16 or quantized weights. Export it with such."
        )
    chosen = select_layers(sites, layers, option=f"{where}layers:") if layers else list(sites)
    if head is not None:
        _, before = ancestors(scope, [head])
        chosen = [
            site
            for site in chosen
            if site.fed in before and (site.scope is not scope or not before.isdisjoint(site.used_outputs))
        ]
    if not chosen:
        raise InputError(f"{where}head: no chosen layer comes before a tensor named '{head}'. Give a tensor's name.")
    return chosen


def _hoist_initializers(model: Model) -> None:
    """Move the subgraphs' tensors to the main graph, where they can be fed. The subgraphs still see them."""
    root, *inner = Scope(model).scopes()
    for scope in inner:
        for place, tensor in reversed(list(enumerate(scope.graph.initializer))):
            namesakes = sum(tensor.name in other.tensors or tensor.name in other.producers for other in (root, *inner))
            if namesakes == 1 and all(value.name != tensor.name for value in scope.graph.input):
                root.graph.initializer.append(tensor)
                del scope.graph.initializer[place]
