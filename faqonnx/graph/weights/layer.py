"""A quantized layer: where its codes are stored, and what they stand for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import NodeProto, TensorProto

from faqonnx.base.weight import Array, NumberFormat, Weight
from faqonnx.graph.operators import Operand, View, traits
from faqonnx.graph.protos import type_name
from faqonnx.graph.scope import Scope, attribute, input_name
from faqonnx.graph.weights.steps import Step, apply, shape_after, unpack


@dataclass(frozen=True)
class QuantParams:
    """The scale and zero point by which codes stand for real values: real = (code - zero point) * scale.

    It holds the tensors' names and reads their values when asked, since a conversion may rewrite them.
    """

    scope: Scope
    shape: tuple[int, ...]  # of the codes, where the scale meets them
    scale: str = ""
    zero_point: str = ""
    axis: int | None = None  # None: plain broadcasting
    block: int = 0
    packed_bits: int = 0  # set if zero points come several to a byte
    default_zero_point: int = 0
    block_index: str = ""  # the tensor that gives each code's block, where blocks are not runs of neighbours

    def scales(self) -> Array:
        scale = self.scope.constant(self.scale) if self.scale else None
        return np.ones((), np.float32) if scale is None else self.expand(scale.astype(np.float32))

    def zero_points(self) -> Array:
        return self.expand(self.stored_zero_points())

    def stored_zero_points(self) -> Array:
        """Return them as float32, unpacked but not yet spread over the codes."""
        zero = self.scope.constant(self.zero_point) if self.zero_point else None
        if zero is None:
            return np.array(self.default_zero_point, np.float32)
        if self.packed_bits and zero.dtype == np.uint8:
            shape = self._blocked_shape
            zero = unpack(self.packed_bits).forward(zero.reshape(*shape[:-1], -1))[..., : shape[-1]]
        return zero.astype(np.float32)

    def expand(self, values: Array) -> Array:
        """Shape scales or zero points so that they broadcast against the codes."""
        if values.size == 1:
            return values.reshape(())
        if self.axis is None:
            return values
        axis = self.axis % len(self.shape)
        if self.block:
            return values.reshape(self._blocked_shape).take(self._blocks(self.shape[axis]), axis)
        if values.ndim == 1:
            return values.reshape([-1 if other == axis else 1 for other in range(len(self.shape))])
        return values if values.ndim == len(self.shape) else np.expand_dims(values, -2)

    def _blocks(self, length: int) -> Array:
        """Return the block of each code along the axis. Any padding at its end counts for nothing."""
        index = self.scope.constant(self.block_index) if self.block_index else None
        return np.arange(length) // self.block if index is None else np.resize(index, length)

    @property
    def _blocked_shape(self) -> tuple[int, ...]:
        axis = (self.axis or 0) % len(self.shape)
        return (*self.shape[:axis], -(-self.shape[axis] // self.block), *self.shape[axis + 1 :])


@dataclass(frozen=True)
class ChainEntry:
    """One node on the way from a stored tensor to its layer, and the input slot by which the weights enter it."""

    scope: Scope
    node: NodeProto
    slot: int

    @property
    def source(self) -> str:
        return self.node.input[self.slot]


@dataclass(frozen=True, eq=False)
class Storage:
    """The way from a stored tensor to one input of a layer's node.

    `chain` lists the nodes on that way, and ends with the layer's own. `steps` do to an array what those nodes do to
    the codes.
    """

    chain: tuple[ChainEntry, ...]
    steps: tuple[Step, ...]
    format: NumberFormat
    code_type: int  # the ONNX type of the codes
    code_reader: int  # the index in `chain` of the node that takes the codes as integers
    code_reader_step: int  # how many steps come before that node
    quant_params: QuantParams
    quant_params_step: int  # how many steps come before the codes meet their scales
    tensor: TensorProto

    @property
    def home(self) -> Scope:
        """The scope that stores the tensor."""
        return self.chain[0].scope.home(self.chain[0].source)

    @property
    def form(self) -> str:
        """The chain in words, as `inspect` shows it."""
        place = "Constant" if self.chain[0].source in self.home.producers else "initializer"
        place = "external data" if self.tensor.data_location == TensorProto.EXTERNAL else place
        stored = f"{type_name(self.tensor.data_type).lower()} {'subgraph ' if self.home.parent else ''}{place}"
        return " > ".join([stored, *(entry.node.op_type for entry in self.chain)])

    @property
    def reader(self) -> ChainEntry:
        """The node that takes the codes as integers."""
        return self.chain[self.code_reader]

    @property
    def operand_shape(self) -> tuple[int, ...]:
        """The shape in which the weights arrive at the layer's node."""
        return shape_after(self.steps[self.quant_params_step :], self.quant_params.shape)

    def read(self) -> Array:
        return self.home.model.read(self.tensor)

    @cached_property
    def is_shared(self) -> bool:
        """Whether anything but this layer depends on the stored tensor."""
        return any(len(users(entry)) > 1 for entry in self.chain)


@dataclass(frozen=True, eq=False)
class Layer:
    """One matrix of quantized weights in the graph: its description, its node's operand, and where it is stored."""

    weight: Weight
    operand: Operand
    storage: Storage
    view: View

    @property
    def name(self) -> str:
        return self.weight.name

    @property
    def node(self) -> NodeProto:
        return self.storage.chain[-1].node

    @property
    def scope(self) -> Scope:
        return self.storage.chain[-1].scope

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps that turn the stored tensor into the codes [filters, inputs]."""
        return self.storage.steps + self.view.steps

    @property
    def activation(self) -> str:
        """The name of the tensor that the weights multiply, or an empty string if that is no input of the node."""
        return input_name(self.node, self.operand.activation)

    @property
    def has_channels_first(self) -> bool:
        """Whether its input and output have their channels on the axis after the batch's, and not on the last."""
        return bool(self.weight.kernel) and not attribute(self.node, "channels_last", 0)

    def codes(self) -> Array:
        """Return the codes [filters, inputs]. They are often a view of the stored tensor, so do not change them."""
        return apply(self.steps, self.storage.read())

    def scales(self) -> Array:
        """Return the scales as float32, shaped to broadcast against the codes."""
        return self.as_matrix(self.storage.quant_params.scales())

    def zero_points(self) -> Array:
        return self.as_matrix(self.storage.quant_params.zero_points())

    def real(self) -> Array:
        """Return the real values that the codes stand for."""
        return np.asarray((self.codes() - self.zero_points()) * self.scales())

    def as_matrix(self, values: Array) -> Array:
        """Carry values that broadcast against the codes where they meet their scales to [filters or 1, inputs or 1]."""
        storage = self.storage
        matrix = apply(self.steps[storage.quant_params_step :], np.broadcast_to(values, storage.quant_params.shape))
        return matrix[tuple(slice(None if stride else 1) for stride in matrix.strides)]


def users(entry: ChainEntry) -> list[NodeProto | None]:
    """Return the nodes that read the values which enter this one. Asking for their shape does not count."""
    nodes = [use.node for use in entry.scope.users(entry.source)]
    return [node for node in nodes if not traits(node, any_domain=True).reads_only_shape]
