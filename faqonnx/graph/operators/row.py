"""The columns of the operator table. A slot is the position of one of a node's inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from onnx import NodeProto

from faqonnx.graph.operators import views
from faqonnx.graph.operators.views import Dims, View

# Each name stands for one function in graph/channels/rules.py, except "layer" and "heads", which have files.
ChannelRule = Literal[
    "layer", "elementwise", "quantizer", "concat", "per_channel", "layer_norm", "reduce", "transpose", "slice", "pad",
    "flatten", "reshape", "resize", "heads",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Operand:
    """One input of an operator that is a weight if it is stored. All numbers are slots."""

    slot: int
    views: Callable[[NodeProto, Dims], list[View]]  # how the tensor is seen as filters; see views.py
    integer: bool = False  # the operator takes the codes themselves, not dequantized values
    scale: int | None = None
    zero_point: int | None = None
    bias: int | None = None
    activation: int | None = 0  # what the weights multiply, if that is an input of the node
    activation_scale: int | None = None  # given if the activation arrives as codes too
    activation_zero_point: int | None = None
    packed: bool = False  # several codes to a byte, with scales per block
    block_index: int | None = None  # says which block's scale each input takes, if not its own
    suffix: str = ""  # added to the node's name, to tell its layers apart

    @property
    def on_left(self) -> bool:
        return self.views is views.left_matrix

    @property
    def is_recurrent(self) -> bool:
        return self.views in (views.gates, views.transposed_gates)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """One row of the operator table. The defaults describe an operator of which nothing is known."""

    # The inputs that may be weights.
    weights: tuple[Operand, ...] = ()
    # What the operator does with them. A "gemm" is a matrix product whose output always has two axes.
    family: Literal["convolution", "matmul", "gemm", "attention", "recurrent", "embedding"] | None = None
    # Its weights come as one flat tensor, in a layout that faqonnx cannot read.
    flat_weights: bool = False
    # `faqonnx quantize` quantizes its weights.
    quantizable: bool = False
    # onnxruntime fuses it with the DequantizeLinear nodes before it into sums of integer products.
    fuses_to_integers: bool = False

    # The slot of the output's scale, if the output is codes. The zero point is in the next slot.
    output_scale: int | None = None
    # The ONNX type of that output if no zero point is given. 0 stands for the type of the first input.
    default_output_type: int = 0
    # The slots that hold values, as opposed to their scales and zero points.
    value_slots: range | None = None
    # The slot of an input that only lends its element type.
    type_slot: int | None = None
    # For an operator of onnxruntime's own, a standard one that gives the same shapes from the `value_slots`.
    shaped_like: str = ""

    # The rule by which reordering follows channels through it. Without one, the channels that meet it are pinned.
    channels: ChannelRule | None = None
    # Where the output's values come from, if they are not computed from those of all inputs:
    #   "moved"     the first input's, each at most once, so that weights can be written back through the node
    #   "repeated"  the first input's, some of them several times
    #   "picked"    the first input's, chosen in some other way
    #   "shape"     the first input's shape alone
    #   "generated" a few sizes or limits
    values: Literal["moved", "repeated", "picked", "shape", "generated"] | None = None
    # What happens to codes that run through it without being dequantized:
    #   "same_channels"  they keep the first input's scale and zero point, and each channel stays where it is
    #   "same_scale"     they keep the first input's scale and zero point, but channels may move or mix
    #   "joined"         the codes of several inputs end up in one tensor
    codes: Literal["same_channels", "same_scale", "joined"] | None = None
    # It changes each value in its place, although it is neither elementwise nor a quantizer.
    in_place: bool = False
    # It takes entries of its first input by the indices in its second.
    lookup: bool = False
    softmax: bool = False
    # It starts by adding up its `value_slots`, as at the end of a skip connection.
    adds: bool = False
    # It takes a quantization range from the whole batch, so one sample's result depends on the others.
    batch_range: bool = False
    # The least rounding of its input may change which values come out, or how many.
    chooses: bool = False

    @property
    def output_zero_point(self) -> int | None:
        return None if self.output_scale is None else self.output_scale + 1

    @property
    def moves_values(self) -> bool:
        return self.values == "moved"

    @property
    def copies_values(self) -> bool:
        return self.values in ("moved", "repeated")

    @property
    def reads_only_shape(self) -> bool:
        return self.values == "shape"

    @property
    def is_reshape(self) -> bool:
        return self.channels in ("reshape", "flatten")

    @property
    def keeps_places(self) -> bool:
        """Whether each value of the output lies where the value that it comes from lay."""
        return self.in_place or self.channels in ("elementwise", "quantizer")

    def slots_of_values(self, node: NodeProto) -> list[int]:
        """Return those of the `value_slots` that the node has, or all its slots if the row names none."""
        return [slot for slot in range(len(node.input)) if self.value_slots is None or slot in self.value_slots]
