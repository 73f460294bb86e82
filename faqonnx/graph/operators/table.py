"""The operator table, which has one row of traits for each operator. `row.py` explains the columns.

An operator without a row is safe: the channels that meet it are pinned, and quantized weights that pass through it stop
the conversion by name.
"""

import sys
from dataclasses import replace

from onnx import NodeProto, TensorProto

from faqonnx.graph.operators import views
from faqonnx.graph.operators.row import Operand, Traits
from faqonnx.graph.scope import operator


def _either_side(right: Operand) -> tuple[Operand, ...]:
    """Return the operands of a matrix product, which may have its weights on the left as well."""
    assert right.activation is not None
    left = Operand(
        slot=right.activation,
        views=views.left_matrix,
        integer=right.integer,
        scale=right.activation_scale,
        zero_point=right.activation_zero_point,
        activation=None,
        suffix=":A",
    )
    return right, left


# Operands that several rows share.
_KERNEL = Operand(slot=1, views=views.convolution, bias=2)
_MATRIX = Operand(slot=1, views=views.right_matrix)
_INTEGER = replace(_MATRIX, integer=True, zero_point=3, activation_zero_point=2)
_QLINEAR = replace(_INTEGER, slot=3, scale=4, zero_point=5, activation_scale=1)
_EMBEDDING = Operand(slot=0, views=views.embedding, activation=None)
_W = Operand(slot=1, views=views.gates, activation=None, suffix=":W")
_R = replace(_W, slot=2, suffix=":R")
_BERT_TABLES = tuple(
    replace(_EMBEDDING, slot=slot, suffix=suffix)
    for slot, suffix in {2: ":word", 3: ":position", 4: ":segment"}.items()
)

# Rows that several operators share.
_ELEMENTWISE = Traits(channels="elementwise")
_RECURRENT = Traits(weights=(_W, _R), family="recurrent", quantizable=True)
_MOVE = Traits(values="moved", codes="same_scale")
_KEEPS_SCALE = Traits(codes="same_scale")
_ONE_INPUT = Traits(value_slots=range(1), shaped_like="Identity")
_QLINEAR_UNARY = replace(_ONE_INPUT, output_scale=3)
_QLINEAR_BINARY = Traits(output_scale=6, value_slots=range(0, 4, 3), channels="elementwise")

# fmt: off
TABLE: dict[str, Traits] = {
    # Convolutions
    "Conv": Traits(weights=(_KERNEL,), family="convolution", channels="layer", quantizable=True, fuses_to_integers=True),
    "ConvTranspose": Traits(
        weights=(replace(_KERNEL, views=views.transposed_convolution),),
        family="convolution", channels="layer", quantizable=True,
    ),
    "ConvInteger": Traits(weights=(replace(_INTEGER, views=views.convolution),), family="convolution", channels="layer"),
    "QLinearConv": Traits(
        weights=(replace(_QLINEAR, views=views.convolution, bias=8),),
        family="convolution", channels="layer", output_scale=6,
    ),
    "FusedConv": Traits(weights=(_KERNEL,), family="convolution", shaped_like="Conv", value_slots=range(2)),
    "QLinearConvTranspose": Traits(family="convolution", output_scale=6),

    # Matrix products
    "Gemm": Traits(
        weights=_either_side(replace(_MATRIX, bias=2)),
        family="gemm", channels="layer", quantizable=True, fuses_to_integers=True,
    ),
    "FusedGemm": Traits(
        weights=_either_side(replace(_MATRIX, bias=2)), family="gemm", shaped_like="Gemm", value_slots=range(2),
    ),
    "QGemm": Traits(
        weights=_either_side(replace(_QLINEAR, bias=6)),
        family="gemm", channels="layer", output_scale=7, default_output_type=TensorProto.FLOAT,
        shaped_like="Gemm", value_slots=range(0, 4, 3),
    ),
    "MatMul": Traits(
        weights=_either_side(_MATRIX), family="matmul", channels="layer", quantizable=True, fuses_to_integers=True,
    ),
    "FusedMatMul": Traits(weights=_either_side(_MATRIX), family="matmul"),
    "QLinearMatMul": Traits(weights=_either_side(_QLINEAR), family="matmul", channels="layer", output_scale=6),
    "MatMulInteger": Traits(weights=_either_side(_INTEGER), family="matmul", channels="layer"),
    "MatMulIntegerToFloat": Traits(
        weights=_either_side(
            replace(_MATRIX, integer=True, scale=3, zero_point=5, bias=6, activation_scale=2, activation_zero_point=4)
        ),
        family="matmul", channels="layer", shaped_like="MatMul", value_slots=range(2),
    ),
    "DynamicQuantizeMatMul": Traits(
        weights=(replace(_MATRIX, integer=True, scale=2, zero_point=3, bias=4),),
        family="matmul", channels="layer", shaped_like="MatMul", value_slots=range(2), batch_range=True,
    ),
    "MatMulNBits": Traits(
        weights=(
            Operand(slot=1, views=views.blocks, integer=True, scale=2, zero_point=3, bias=5, packed=True, block_index=4),
        ),
        family="matmul", channels="layer",
    ),
    "MatMulBnb4": Traits(family="matmul", flat_weights=True),
    "MatMulFpQ4": Traits(family="matmul", flat_weights=True),
    "Attention": Traits(weights=(replace(_MATRIX, bias=2),), family="attention"),
    "GroupQueryAttention": Traits(channels="heads"),
    "MultiHeadAttention": Traits(channels="heads"),
    "QAttention": Traits(
        weights=(
            replace(_MATRIX, integer=True, scale=4, zero_point=7, bias=2, activation_scale=3, activation_zero_point=6),
        ),
        family="attention",
    ),

    # Recurrent layers
    "RNN": _RECURRENT,
    "GRU": _RECURRENT,
    "LSTM": _RECURRENT,
    "DynamicQuantizeLSTM": Traits(
        weights=(
            replace(_W, views=views.transposed_gates, integer=True, scale=8, zero_point=9),
            replace(_R, views=views.transposed_gates, integer=True, scale=10, zero_point=11),
        ),
        family="recurrent", batch_range=True,
    ),

    # Embeddings and other lookups
    "Gather": replace(_MOVE, weights=(_EMBEDDING,), family="embedding", channels="layer", lookup=True),
    "GatherBlockQuantized": Traits(
        weights=(replace(_EMBEDDING, integer=True, scale=2, zero_point=3, packed=True),), family="embedding",
    ),
    "EmbedLayerNormalization": Traits(weights=_BERT_TABLES, family="embedding"),
    "QEmbedLayerNormalization": Traits(
        weights=tuple(
            replace(table, integer=True, scale=table.slot + 6, zero_point=table.slot + 11) for table in _BERT_TABLES
        ),
        family="embedding",
    ),
    "GatherElements": Traits(values="picked", codes="same_scale", lookup=True),
    "GatherND": Traits(values="picked", codes="same_scale", lookup=True),

    # Quantizers
    "QuantizeLinear": replace(_ONE_INPUT, channels="quantizer", output_scale=1, default_output_type=TensorProto.UINT8),
    "DequantizeLinear": replace(_ONE_INPUT, channels="quantizer"),
    "DynamicQuantizeLinear": Traits(channels="quantizer", batch_range=True),

    # Elementwise operators
    **dict.fromkeys((
        "LeakyRelu", "PRelu", "ThresholdedRelu", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid", "HardSwish", "Swish",
        "Mish", "Tanh", "Softplus", "Softsign", "FastGelu", "BiasGelu", "Erf", "Exp", "Log", "Sqrt", "Abs", "Neg",
        "Sign", "Sin", "Cos", "Reciprocal", "Round", "Floor", "Sub", "Mul", "Div", "Pow", "Sum", "Mean", "Equal",
        "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "IsNaN", "IsInf", "Not", "And", "Or",
    ), _ELEMENTWISE),
    "Add": replace(_ELEMENTWISE, adds=True),
    "Identity": replace(_ELEMENTWISE, values="moved", codes="same_channels"),
    "Cast": replace(_ELEMENTWISE, codes="same_channels"),
    "CastLike": replace(_ELEMENTWISE, values="picked", type_slot=1),
    "Clip": replace(_ELEMENTWISE, codes="same_channels"),
    "Relu": replace(_ELEMENTWISE, codes="same_channels"),
    "Ceil": replace(_ELEMENTWISE, chooses=True),
    "Min": replace(_ELEMENTWISE, codes="joined"),
    "Max": replace(_ELEMENTWISE, codes="joined"),
    "Where": replace(_ELEMENTWISE, codes="joined", value_slots=range(1, 3)),
    "Gelu": replace(_ONE_INPUT, channels="elementwise"),
    "QuickGelu": replace(_ONE_INPUT, channels="elementwise"),
    "QLinearAdd": replace(_QLINEAR_BINARY, shaped_like="Add", adds=True),
    "QLinearMul": replace(_QLINEAR_BINARY, shaped_like="Mul"),
    "QLinearSigmoid": replace(_QLINEAR_UNARY, channels="elementwise"),
    "QLinearLeakyRelu": replace(_QLINEAR_UNARY, channels="elementwise"),
    "QLinearWhere": Traits(output_scale=7),
    "Dropout": Traits(in_place=True),

    # Pools, normalisations and reductions
    "MaxPool": Traits(channels="per_channel", codes="same_channels"),
    "GlobalMaxPool": Traits(channels="per_channel", codes="same_channels"),
    "NhwcMaxPool": _KEEPS_SCALE,
    "AveragePool": Traits(channels="per_channel"),
    "GlobalAveragePool": Traits(channels="per_channel"),
    "LpPool": Traits(channels="per_channel"),
    "QLinearAveragePool": replace(_QLINEAR_UNARY, channels="per_channel", shaped_like="AveragePool"),
    "QLinearGlobalAveragePool": replace(_QLINEAR_UNARY, channels="per_channel", shaped_like="GlobalAveragePool"),
    "BatchNormalization": Traits(channels="per_channel", in_place=True),
    "InstanceNormalization": Traits(channels="per_channel"),
    "LayerNormalization": Traits(channels="layer_norm", in_place=True),
    "RMSNormalization": Traits(channels="layer_norm"),
    "SkipLayerNormalization": Traits(adds=True, value_slots=range(2)),
    "SkipSimplifiedLayerNormalization": Traits(adds=True, value_slots=range(2)),
    "LpNormalization": Traits(in_place=True),
    "Softmax": Traits(softmax=True),
    "BiasSoftmax": Traits(softmax=True),
    "QLinearSoftmax": replace(_QLINEAR_UNARY, softmax=True),
    "ReduceMean": replace(_KEEPS_SCALE, channels="reduce"),
    "ReduceMax": replace(_KEEPS_SCALE, channels="reduce"),
    "ReduceMin": _KEEPS_SCALE,
    "ReduceSum": Traits(channels="reduce"),
    "QLinearReduceMean": Traits(output_scale=3),

    # Operators that rearrange values
    "Reshape": replace(_MOVE, channels="reshape"),
    "Squeeze": replace(_MOVE, channels="reshape"),
    "Unsqueeze": replace(_MOVE, channels="reshape"),
    "Flatten": replace(_MOVE, channels="flatten"),
    "Transpose": replace(_MOVE, channels="transpose"),
    "Slice": replace(_MOVE, channels="slice"),
    "Split": _MOVE,
    "Expand": Traits(values="repeated", codes="same_scale"),
    "Tile": Traits(values="repeated", codes="same_scale"),
    "Concat": Traits(channels="concat", codes="joined"),
    "QLinearConcat": Traits(channels="concat", output_scale=0, shaped_like="Concat", value_slots=range(2, sys.maxsize, 3)),
    "Pad": replace(_KEEPS_SCALE, channels="pad"),
    "Resize": replace(_KEEPS_SCALE, channels="resize"),
    "Upsample": replace(_KEEPS_SCALE, channels="resize"),
    "DepthToSpace": _KEEPS_SCALE,
    "SpaceToDepth": _KEEPS_SCALE,
    "ReverseSequence": _KEEPS_SCALE,
    "SequenceAt": Traits(values="picked"),
    "SplitToSequence": Traits(values="picked"),

    # Choices and sizes
    "TopK": Traits(codes="same_scale", chooses=True),
    "Compress": Traits(values="picked", codes="same_scale", chooses=True),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Unique"), Traits(chooses=True)),
    "Shape": Traits(values="shape"),
    "Size": Traits(values="shape"),
    "SequenceLength": Traits(values="generated"),
    "ConstantOfShape": Traits(values="generated"),
    "Range": Traits(values="generated", chooses=True),
}

# Whole families of operators are known by how their names begin, so that a new member is refused and never skipped.
_OPAQUE_PREFIXES = (
    "Einsum", "DeformConv", "MatMul", "Gemm", "QMoE", "MoE", "QOrdered", "NhwcConv", "NhwcFusedConv", "ConvTranspose",
    "QLinearConv", "TransposeMatMul", "FusedMatMul", "SparseToDenseMatMul", "PackedAttention", "AttnLSTM",
    "LongformerAttention", "DecoderAttention", "DecoderMaskedSelfAttention", "CausalConv",
)
# fmt: on
_FOREIGN_QUANTIZERS = ("Quant", "BipolarQuant", "IntQuant", "FloatQuant", "FakeQuantize", "FixNeuron")
_UNKNOWN = Traits()


def traits(node: NodeProto | None, *, any_domain: bool = False) -> Traits:
    """Return the row of the node's operator, or a row of defaults if it has none.

    An operator of an unknown domain has no row. With `any_domain`, it gets that of the known operator of the same name.
    """
    return TABLE.get(node.op_type if any_domain and node is not None else operator(node), _UNKNOWN)


def data_inputs(node: NodeProto) -> list[tuple[int, str]]:
    """Return the slots and names of the node's inputs, less one that only lends its type."""
    type_slot = traits(node, any_domain=True).type_slot
    return [(slot, name) for slot, name in enumerate(node.input) if name and slot != type_slot]


def has_opaque_weights(node: NodeProto) -> bool:
    """Tell whether the operator's name says that it multiplies by weights. Ask this where its row lists none."""
    return node.op_type.startswith(_OPAQUE_PREFIXES)


def quantizes(node: NodeProto) -> bool:
    """Tell whether the node's output is quantized, as codes or as the values that they stand for."""
    return node.op_type in _FOREIGN_QUANTIZERS or node.op_type.endswith(("QuantizeLinear", "equantizeLinear"))
