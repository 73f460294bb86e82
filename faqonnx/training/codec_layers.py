"""The layers that encoders and decoders are made of, and their form in ONNX."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from faqonnx.graph.builder import Builder
from faqonnx.weight import Array


class Gdn(nn.Module):
    """Generalised divisive normalisation, in its simple form: x / (beta + gamma |x|), or times that if `inverse`."""

    def __init__(self, channels: int, inverse: bool = False) -> None:
        super().__init__()
        self.inverse = inverse
        # Their square roots are trained, which keeps both positive.
        self.gamma_root = nn.Parameter((0.1 * torch.eye(channels) + 1e-4).sqrt()[..., None, None])
        self.beta_root = nn.Parameter(torch.ones(channels, 1, 1))

    def terms(self) -> tuple[Tensor, Tensor]:
        return self.gamma_root.square(), self.beta_root.square() + 1e-3

    def forward(self, x: Tensor) -> Tensor:
        gamma, beta = self.terms()
        norm = functional.conv2d(x.abs(), gamma, beta.flatten())
        return x * norm if self.inverse else x / norm


class Rescale(nn.Module):
    """Fixed, so that the trained layers work on values of ordinary size whatever the model's units."""

    gain: Tensor
    shift: Tensor

    def __init__(self, gain: float, shift: Array | float = 0) -> None:
        super().__init__()
        self.register_buffer("gain", torch.tensor(gain, dtype=torch.float32))
        self.register_buffer("shift", torch.tensor(shift, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        return x.float() * self.gain + self.shift


class ChannelsFirst(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2)


def export_layers(builder: Builder, layers: nn.Sequential, x: str) -> str:
    """Batch normalisation is folded into a convolution just before it."""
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
            stored = (_array(each) for each in (layer.weight, layer.bias) if each is not None)
            return builder.add("Conv", x, *stored, name="conv", strides=layer.stride, pads=[*layer.padding] * 2)
        case nn.BatchNorm2d():
            stored = (
                _array(each)
                for each in (layer.weight, layer.bias, layer.running_mean, layer.running_var)
                if each is not None
            )
            return builder.add("BatchNormalization", x, *stored, epsilon=layer.eps)
        case nn.MaxPool2d() | nn.AvgPool2d():
            window: dict[str, Any] = {
                "kernel_shape": [layer.kernel_size] * 2,
                "strides": [layer.stride] * 2,
                "pads": [layer.padding] * 4,
            }
            return builder.add("MaxPool" if isinstance(layer, nn.MaxPool2d) else "AveragePool", x, **window)
        case Gdn():
            gamma, beta = map(_array, layer.terms())
            # Beta is added apart, so that a guard that zeroes the sum leaves nothing to be divided by zero.
            norm = builder.add("Add", builder.add("Conv", builder.add("Abs", x), gamma, name="gdn"), beta)
            return builder.add("Mul" if layer.inverse else "Div", x, norm)
        case Rescale():
            x = builder.add("Mul", x, _array(layer.gain))
            return builder.add("Add", x, _array(layer.shift)) if layer.shift.any() else x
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


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy()
