"""PyTorch modules that compute with the weights that a faulty chip would hold, for training on that chip."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.weight import Array, Kind, NumberFormat, Weight
from faqonnx.chip.cells.protocol import Cells
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.placed import PlacedModel
from faqonnx.training.operators import straight_through


class FaultAwareRound(nn.Module):
    """Rounds real codes [filters, inputs] to what the chip will compute with. Gradients pass straight through.

    With `faq` that is the nearest code that each cell reproduces. Without, it is the plain code with its bits stuck.
    """

    def __init__(self, cells: Cells, faq: bool = True) -> None:
        super().__init__()
        cells.require_usable()
        self.cells, self._project = cells, cells.projection(slice(None)) if faq else None

    def codes(self, real: Tensor) -> Array:
        """Return the integer codes that the chip computes with for these real ones."""
        values, format = real.detach().float().cpu().numpy(), self.cells.format
        if self._project:
            return self.cells.match_check_bits(self._project(values))
        return self.cells.read_back(np.rint(values).clip(format.low, format.high).astype(format.dtype))

    def forward(self, real: Tensor) -> Tensor:
        return straight_through(real, torch.from_numpy(self.codes(real).astype(np.float32)).to(real))


class FaultAwareWeight(nn.Module):
    """A parametrization that quantizes a float weight for the chip, with one symmetric scale per filter."""

    scale: Tensor

    def __init__(self, weight: Tensor, round: FaultAwareRound) -> None:
        super().__init__()
        self.round = round
        largest = weight.detach().flatten(1).abs().amax(1, keepdim=True).clamp(min=1e-12)
        self.register_buffer("scale", largest / round.cells.format.high)

    def forward(self, weight: Tensor) -> Tensor:
        quantized: Tensor = self.round(weight.flatten(1) / self.scale) * self.scale
        return quantized.reshape(weight.shape)


@public()
def make_fault_aware(
    module: nn.Module,
    faultmap: FaultMap | PathLike,
    *,
    mapping: Mapping | PathLike = "tpu",
    protect: str | Sequence[str] = (),
    bits: int = 8,
    faq: bool = True,
) -> dict[str, FaultAwareWeight]:
    """Make every Conv and Linear layer of a PyTorch model compute as it would on the chip, in place.

    Layers are named and ordered as in `named_modules`. The result gives each one's codes and scale for export.
    """
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear)
    }
    if not layers or not 2 <= bits <= 16:
        raise InputError("Give a module with Conv or Linear layers, and a width of 2 to 16 bits.")
    weights, format = [], NumberFormat.full(bits, True)
    for name, layer in layers.items():
        (filters, channels, *kernel), groups = layer.weight.shape, getattr(layer, "groups", 1)
        kind: Kind = "matmul" if not kernel else "conv" if groups == 1 else "depthwise" if channels == 1 else "grouped"
        weights.append(Weight(name, f"{name}.weight", kind, format, filters, channels, tuple(kernel), groups))
    made = {}
    for name, cells in PlacedModel.of(weights, Chip.load(faultmap, mapping, protect)).cells.items():
        made[name] = FaultAwareWeight(layers[name].weight, FaultAwareRound(cells, faq))
        parametrize.register_parametrization(layers[name], "weight", made[name])
    return made
