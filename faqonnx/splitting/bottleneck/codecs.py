"""The two bottlenecks of the split-computing paper.

At that paper's cuts of ResNet-50 they have the same layers as those of sc2-benchmark, which it uses.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor, nn
from torch.nn import functional

from faqonnx.base.weight import Array
from faqonnx.graph.builder import Builder
from faqonnx.graph.halves import HIGHEST, LOWEST, LinkTensor
from faqonnx.splitting.bottleneck.layers import ChannelsFirst, Gdn, Rescale
from faqonnx.training.operators import straight_through

_CODES, _SCALE = "link/codes", "link/scale"
_LEAST_WIDTH = 64  # of a decoder's hidden layers
_LEAST_SCALE = 1e-12


@dataclass(frozen=True)
class CodecInterface:
    """What a bottleneck takes and what it must give, for one sample."""

    picture: tuple[int, ...]  # as the model takes it
    picture_rms: float
    features: tuple[int, ...]  # channels, height and width at the cut
    mean: Array  # of each of those channels
    deviation: float  # of the features from those means
    floor: float | None  # if the features are rectified

    @classmethod
    def measure(cls, pictures: Array, features: Array) -> "CodecInterface":
        features = features.astype(np.float32)
        mean, lowest = features.mean((0, 2, 3))[:, None, None], float(features.min())
        floor = lowest if np.mean(features == lowest) > 0.01 else None
        size = float(np.sqrt(np.square(pictures, dtype=np.float32).mean()))
        return cls(
            picture=pictures.shape[1:],
            picture_rms=size or 1,
            features=features.shape[1:],
            mean=mean,
            deviation=float((features - mean).std()) or 1,
            floor=floor,
        )

    @property
    def channels_last(self) -> bool:
        return self.picture[2] <= 4 < self.picture[0]

    @property
    def colours(self) -> int:
        return self.picture[2 if self.channels_last else 0]

    @property
    def reduction(self) -> int:
        """The power of two by which the cut is smaller than the picture."""
        return 1 << max(round(math.log2(self.picture[1] / self.features[2 if self.channels_last else 1])), 0)


class Codec(nn.Module, ABC):
    """An encoder and a decoder. What crosses the link is a picture of `channels`, smaller than the input by `stride`."""

    default_channels: int  # as in the split-computing paper

    def __init__(self, interface: CodecInterface, channels: int, stride: int) -> None:
        super().__init__()
        entry = [*([ChannelsFirst()] if interface.channels_last else []), Rescale(1 / interface.picture_rms)]
        self.encoder = nn.Sequential(*entry, *self.encoding(interface, channels, stride))
        self.link_shape = _shape_after(self.encoder, interface.picture)
        wider = stride // interface.reduction
        self.decoder = nn.Sequential(*self.decoding(channels, interface.features[0], interface.features[0] * wider**2))
        self.decoder.extend([nn.PixelShuffle(wider)] if wider > 1 else [])
        rows, columns = np.subtract(interface.features, _shape_after(self.decoder, self.link_shape))[1:].tolist()
        if rows or columns:  # an odd side, or layers without padding
            self.decoder.append(nn.ZeroPad2d((columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)))
        self.decoder.append(Rescale(interface.deviation, interface.mean))
        self.decoder.extend([] if interface.floor is None else [nn.Threshold(interface.floor, interface.floor)])

    def forward(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features at the cut, and the bits that each sample is expected to take; 0 if they are fixed."""
        latent, bits = self.transmit(self.encoder(pictures).float())
        return self.decoder(latent), bits

    @abstractmethod
    def encoding(self, interface: CodecInterface, channels: int, stride: int) -> list[nn.Module]:
        """Return the encoder's layers."""

    @abstractmethod
    def decoding(self, channels: int, features: int, outputs: int) -> list[nn.Module]:
        """Return the decoder's layers, which lead from the link's `channels` to `outputs` channels."""

    @abstractmethod
    def transmit(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent as the decoder receives it, and each sample's expected bits, in a form with gradients."""

    @abstractmethod
    def export_sender(self, head: Builder, latent: str, batch: int | None) -> list[LinkTensor]:
        """Add the nodes that quantize the latent to the head, and return the tensors that it sends."""

    @abstractmethod
    def export_receiver(self, tail: Builder) -> str:
        """Add the nodes that restore the latent to the tail, and return its name."""

    def frequencies(self) -> list[list[int]] | None:
        return None


class ChannelReduction(Codec):
    """Channel reduction and bottleneck quantization (CR+BQ): a few channels, as bytes over each sample's own range."""

    default_channels = 12

    def encoding(self, interface: CodecInterface, channels: int, stride: int) -> list[nn.Module]:
        width, pooled = min(max(2 * interface.features[0], 32), 64), stride >= 8
        step = stride // (4 if pooled else 2)
        kernel = 7 if step > 1 else 3
        layers = _normalised(nn.Conv2d(interface.colours, width, kernel, step, kernel // 2, bias=False))
        layers += [nn.MaxPool2d(3, 2, 1), nn.BatchNorm2d(width), nn.ReLU()] if pooled else []
        return [*layers, nn.Conv2d(width, channels, 2, 2, 1, bias=False)]

    def decoding(self, channels: int, features: int, outputs: int) -> list[nn.Module]:
        width, entry = max(features, _LEAST_WIDTH), nn.BatchNorm2d(channels)
        nn.init.constant_(entry.bias, 2)  # or the ReLU would begin by dropping half of what was sent
        layers: list[nn.Module] = [entry, nn.ReLU()]
        for inputs, padding in ((channels, 1), (width, 1), (width, 0)):
            layers += _normalised(nn.Conv2d(inputs, width, 2, 1, padding, bias=False))
        if outputs == features:
            return [*layers, nn.Conv2d(width, outputs, 2), nn.AvgPool2d(2, 1)]
        # These outputs are spread over a larger picture, whose fine detail an average would wipe out.
        return [*layers, *_normalised(nn.Conv2d(width, width, 2, bias=False)), nn.Conv2d(width, outputs, 2)]

    def transmit(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        low, high = latent.amin((1, 2, 3), keepdim=True), latent.amax((1, 2, 3), keepdim=True)
        scale = ((high - low) / 255).clamp(min=_LEAST_SCALE)
        return straight_through(latent, ((latent - low) / scale).round() * scale + low), latent.new_zeros(len(latent))

    def export_sender(self, head: Builder, latent: str, batch: int | None) -> list[LinkTensor]:
        for operator, name in (("ReduceMin", LOWEST), ("ReduceMax", HIGHEST)):
            if head.model.opset() < 18:
                head.add(operator, latent, output=name, axes=[1, 2, 3])
            else:
                head.add(operator, latent, np.array([1, 2, 3]), output=name)
        step = head.add("Div", head.add("Sub", HIGHEST, LOWEST), np.float32(255))
        head.add("Max", step, np.float32(_LEAST_SCALE), output=_SCALE)
        steps = head.add("Div", head.add("Sub", latent, LOWEST), _SCALE)
        head.add("QuantizeLinear", steps, np.float32(1), np.uint8(0), output=_CODES)
        ranges = [LinkTensor(name, "float32", (batch, 1, 1, 1)) for name in (_SCALE, LOWEST)]
        return [LinkTensor(_CODES, "uint8", (batch, *self.link_shape)), *ranges]

    def export_receiver(self, tail: Builder) -> str:
        return tail.add("Add", tail.add("Mul", tail.add("Cast", _CODES, to=TensorProto.FLOAT), _SCALE), LOWEST)


class Variational(Codec):
    """The VAE: rounded latents, entropy-coded under a learned mixture of logistics for each channel."""

    default_channels = 24

    def __init__(self, interface: CodecInterface, channels: int, stride: int) -> None:
        super().__init__(interface, channels, stride)
        self.centres = nn.Parameter(torch.linspace(-1, 1, 3).repeat(channels, 1, 1, 1))
        self.log_widths, self.log_shares = (nn.Parameter(torch.zeros_like(self.centres)) for _ in range(2))

    def encoding(self, interface: CodecInterface, channels: int, stride: int) -> list[nn.Module]:
        second = 2 if stride > 2 else 1
        first = stride // second
        return [
            nn.Conv2d(interface.colours, 4 * channels, max(5, first + 1), first, max(2, first // 2)),
            Gdn(4 * channels),
            nn.Conv2d(4 * channels, 2 * channels, 5, second, 2),
            Gdn(2 * channels),
            nn.Conv2d(2 * channels, channels, 2),
            Rescale(_LATENT_GAIN),
        ]

    def decoding(self, channels: int, features: int, outputs: int) -> list[nn.Module]:
        first, second = max(2 * features, _LEAST_WIDTH), max(features, _LEAST_WIDTH)
        return [
            Rescale(1 / _LATENT_GAIN),
            nn.Conv2d(channels, first, 2, 1, 1),
            Gdn(first, inverse=True),
            nn.Conv2d(first, second, 2),
            Gdn(second, inverse=True),
            nn.Conv2d(second, outputs, 2, 1, 1),
        ]

    def transmit(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        rounded = straight_through(latent, latent.round().clamp(-128, 127))
        priced = latent + torch.rand_like(latent) - 0.5 if self.training else rounded  # noise makes the rate smooth
        return rounded, -self._probability(priced).log2().sum((1, 2, 3))

    def export_sender(self, head: Builder, latent: str, batch: int | None) -> list[LinkTensor]:
        head.add("QuantizeLinear", latent, np.float32(1), np.uint8(128), output=_CODES)
        return [LinkTensor(_CODES, "uint8", (batch, *self.link_shape))]

    def export_receiver(self, tail: Builder) -> str:
        return tail.add("Sub", tail.add("Cast", _CODES, to=TensorProto.FLOAT), np.float32(128))

    def frequencies(self) -> list[list[int]]:
        """Return how often each code is expected in each channel, as whole numbers so that every host builds the same coder."""
        every = torch.arange(-128.0, 128, device=self.centres.device).expand(1, len(self.centres), 1, -1)
        return (self._probability(every)[0, :, 0] * (1 << 20)).ceil().long().tolist()

    def _probability(self, latent: Tensor) -> Tensor:
        distance, sharpness = (latent[..., None] - self.centres).abs(), (-self.log_widths.clamp(min=-4)).exp()
        within = torch.sigmoid((0.5 - distance) * sharpness) - torch.sigmoid((-0.5 - distance) * sharpness)
        return (within * functional.softmax(self.log_shares, -1)).sum(-1) + 1e-9


_LATENT_GAIN = 8.0  # an untrained encoder's outputs would all round to zero
KINDS: dict[str, type[Codec]] = {"crbq": ChannelReduction, "vae": Variational}


def _normalised(convolution: nn.Conv2d) -> list[nn.Module]:
    return [convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU()]


def _shape_after(layers: nn.Module, sample: tuple[int, ...]) -> tuple[int, ...]:
    with torch.no_grad():
        return tuple(layers.eval()(torch.zeros(1, *sample)).shape[1:])
