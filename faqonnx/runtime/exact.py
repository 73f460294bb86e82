"""A private copy of a model, made to compute the same on every host, with whatever weights a chip would read."""

from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np
from onnx import TensorProto
from onnx.helper import np_dtype_to_tensor_dtype

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array, NumberFormat
from faqonnx.graph.cut import prune
from faqonnx.graph.element_types import element_type
from faqonnx.graph.model import Model
from faqonnx.graph.operators import Operand
from faqonnx.graph.protos import type_name
from faqonnx.graph.scope import set_input
from faqonnx.graph.weights.layer import Layer, Storage
from faqonnx.graph.weights.network import find_network
from faqonnx.graph.weights.rewrite import add_initializer, reroute
from faqonnx.graph.weights.steps import apply, restore
from faqonnx.runtime.fusion import without_functions
from faqonnx.runtime.unsigned import has_signed_left, shift_computed_operands

Change = Callable[[Layer], Array | None]


def exact_copy(
    model: Model, change: Change | None = None, *, unsigned: bool = True, signed: Collection[str] = ()
) -> Model:
    """Return the copy. `change` may give a layer other codes, which go in after any Clip or QuantizeLinear, as a chip's
    memory holds them.

    On x86 without VNNI, onnxruntime's uint8 x int8 kernels saturate and its uint8 x uint8 ones do not. So `unsigned`
    adds 128 to int8 weights and their zero points, after `change`, which leaves their real values as they are. It
    spares the nodes named in `signed`.
    """
    network = find_network(Model.load(model))
    storages: dict[Storage, list[Layer]] = defaultdict(list)
    for layer in network.layers:
        storages[layer.storage].append(layer)
    for storage, layers in storages.items():
        changes = {layer: codes for layer in layers if change and (codes := change(layer)) is not None}
        shift = unsigned and layers[0].node.name not in signed and _may_saturate(layers[0])
        if any(_overflows(layer, codes) for layer, codes in changes.items()):
            _replace_by_floats(storage, {layer: changes.get(layer, layer.codes()) for layer in layers})
        elif changes or shift:
            _replace_codes(storage, layers[0].operand, changes, shift)
        for field in layers[0].node.attribute:
            if field.name == "accuracy_level":  # lower levels quantize the activations, each host in its own way
                field.i = 1
    prune(network.model)
    copy = network.model
    if unsigned:
        copy = without_functions(copy)
        nodes = [layer.node for layer in network.layers if not layer.operand.on_left]
        nodes += [node for node in network.scope.nodes if node.name in signed]
        shift_computed_operands(copy, {name for node in nodes for name in node.output if name})
    return copy


def _may_saturate(layer: Layer) -> bool:
    if layer.storage.code_type != TensorProto.INT8 or layer.weight.kind == "embedding" or layer.operand.on_left:
        return False
    if not layer.operand.integer:
        return layer.storage.reader.node.op_type == "DequantizeLinear"
    return not has_signed_left(layer.scope, layer.node, layer.operand)


def _overflows(layer: Layer, codes: Array) -> bool:
    """A crossbar's cells may add up to more than the tensor can hold."""
    room = NumberFormat.full(layer.weight.format.bits, layer.weight.format.signed)
    return codes.dtype != room.dtype and not room.low <= codes.min() <= codes.max() <= room.high


def _replace_by_floats(storage: Storage, codes: dict[Layer, Array]) -> None:
    first, operand = next(iter(codes)), np.zeros(storage.operand_shape, np.float32)
    if storage.code_reader == len(storage.chain) - 1:
        raise InputError(
            f"Layer {first.name}: the chip reads values that {first.node.op_type} cannot take, so it cannot be simulated."
            " Export the model as QDQ, or protect this layer."
        )
    for layer, own in codes.items():
        operand = restore(layer.view.steps, operand, (own - layer.zero_points()) * layer.scales())
    like = TensorProto(data_type=element_type(first.scope, storage.quant_params.scale) or TensorProto.FLOAT)
    reroute(storage.chain[-1:], add_initializer(first.scope, like, first.weight.tensor, operand))


def _replace_codes(storage: Storage, operand: Operand, changes: dict[Layer, Array], shift: bool) -> None:
    """Feed the node that reads the codes from a new initializer, with the changes made and 128 added if `shift`."""
    codes = apply(storage.steps[: storage.code_reader_step], storage.read())
    for layer, new in changes.items():
        codes = restore(layer.steps[storage.code_reader_step :], codes, new)
    scope, params, is_dequantizer = (
        storage.reader.scope,
        storage.quant_params,
        storage.reader.node.op_type == "DequantizeLinear",
    )
    widen = is_dequantizer and type_name(storage.code_type)[-1] in "24"  # to bytes, so that numpy can stand in for them
    code_type = TensorProto.UINT8 if shift else np_dtype_to_tensor_dtype(codes.dtype) if widen else storage.code_type
    like = TensorProto(data_type=code_type, data_location=storage.tensor.data_location)
    name = add_initializer(scope, like, storage.reader.source, _shifted(codes) if shift else codes)
    node = reroute(storage.chain[storage.code_reader :], name)
    if (shift or widen) and (slot := 2 if is_dequantizer else operand.zero_point) is not None:
        zero = scope.constant(params.zero_point) if params.zero_point else None
        if zero is None:
            scale = scope.constant(params.scale) if is_dequantizer else None
            zero = np.zeros(() if scale is None else scale.shape, np.int8)
        zero = _shifted(zero) if shift else zero
        set_input(node, slot, add_initializer(scope, TensorProto(data_type=code_type), f"{name}_zero_point", zero))


def _shifted(codes: Array) -> Array:
    return np.asarray(codes.astype(np.uint8) ^ 0x80)
