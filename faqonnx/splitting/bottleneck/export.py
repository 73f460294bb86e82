"""A trained bottleneck as ONNX."""

import numpy as np
from onnx import ModelProto, TensorProto, helper
from torch import Tensor, nn

from faqonnx.base.weight import Array
from faqonnx.data.signature import Signature
from faqonnx.graph.builder import Builder
from faqonnx.graph.halves import LinkFormat, SplitModel
from faqonnx.graph.model import Model
from faqonnx.splitting.bottleneck.codecs import Codec, CodecInterface
from faqonnx.splitting.bottleneck.layers import ChannelsFirst, Gdn, Rescale


def export_halves(codec: Codec, interface: CodecInterface, plain: SplitModel) -> SplitModel:
    """Export the encoder as a head, and the decoder followed by the plain tail as a tail."""
    source, batch = plain.head.proto, Signature.of(plain.head).fixed_batch
    head = Builder(Model(ModelProto(ir_version=source.ir_version, opset_import=source.opset_import), None), "encoder/")
    head.scope.graph.name = "encoder"
    head.scope.graph.input.extend(source.graph.input)
    picture = head.scope.graph.input[0]
    for dim, size in zip(picture.type.tensor_type.shape.dim[1:], interface.picture, strict=True):
        dim.dim_value = size
    is_float = picture.type.tensor_type.elem_type == TensorProto.FLOAT
    latent = export_layers(
        head, codec.encoder, picture.name if is_float else head.add("Cast", picture.name, to=TensorProto.FLOAT)
    )
    head.prefix = "link/"
    tensors = codec.export_sender(head, latent, batch)
    head.scope.graph.output.extend(tensor.value_info for tensor in tensors)

    tail = Builder(Model.load(plain.tail), "decoder/")
    features, cut = export_layers(tail, codec.decoder, codec.export_receiver(tail)), tail.scope.graph.input.pop()
    dtype = helper.tensor_dtype_to_np_dtype(cut.type.tensor_type.elem_type)
    if dtype.kind == "f":
        tail.add("Cast", features, to=cut.type.tensor_type.elem_type, output=cut.name)
    else:  # the decoder has learned the codes themselves
        tail.add("QuantizeLinear", features, np.float32(1), np.zeros((), dtype), output=cut.name)
    tail.scope.graph.input.extend(tensor.value_info for tensor in tensors)
    tail.sort()
    LinkFormat(head.model.digest()[:16], tensors, codec.frequencies()).write(head.model, tail.model)
    return SplitModel(head.model, tail.model)


def export_layers(builder: Builder, layers: nn.Sequential, x: str) -> str:
    """Add the layers after the tensor `x`, and return their output. Batch normalisation is folded where it can be."""
    pending = list(layers.eval())
    while pending:
        layer = pending.pop(0)
        if isinstance(layer, nn.Conv2d) and pending and isinstance(pending[0], nn.BatchNorm2d):
            layer = nn.utils.fuse_conv_bn_eval(layer, pending.pop(0))  # type: ignore[arg-type]
        x = _export(builder, layer, x)
    return x


def _export(builder: Builder, layer: nn.Module, x: str) -> str:
    match layer:
        case nn.Conv2d():
            stored = _arrays(layer.weight, layer.bias)
            return builder.add("Conv", x, *stored, name="conv", strides=layer.stride, pads=[*layer.padding] * 2)
        case nn.BatchNorm2d():
            stored = _arrays(layer.weight, layer.bias, layer.running_mean, layer.running_var)
            return builder.add("BatchNormalization", x, *stored, epsilon=layer.eps)
        case nn.MaxPool2d() | nn.AvgPool2d():
            kind, pads = "MaxPool" if isinstance(layer, nn.MaxPool2d) else "AveragePool", [layer.padding] * 4
            return builder.add(kind, x, kernel_shape=[layer.kernel_size] * 2, strides=[layer.stride] * 2, pads=pads)
        case Gdn():
            gamma, beta = _arrays(*layer.terms())
            # Beta is added apart, so that a fault that shrinks the sum to nothing still leaves a divisor.
            norm = builder.add("Add", builder.add("Conv", builder.add("Abs", x), gamma, name="gdn"), beta)
            return builder.add("Mul" if layer.inverse else "Div", x, norm)
        case Rescale():
            x = builder.add("Mul", x, *_arrays(layer.gain))
            return builder.add("Add", x, *_arrays(layer.shift)) if layer.shift.any() else x
        case nn.PixelShuffle():
            return builder.add("DepthToSpace", x, blocksize=layer.upscale_factor, mode="CRD")
        case nn.ZeroPad2d():
            left, right, top, bottom = layer.padding
            return builder.add("Pad", x, np.array([0, 0, top, left, 0, 0, bottom, right]))
        case nn.Threshold():
            return builder.add("Max", x, np.float32(layer.threshold))
        case ChannelsFirst():
            return builder.add("Transpose", x, perm=[0, 3, 1, 2])
    assert isinstance(layer, nn.ReLU), layer
    return builder.add("Relu", x)


def _arrays(*tensors: Tensor | None) -> list[Array]:
    return [tensor.detach().cpu().numpy() for tensor in tensors if tensor is not None]
