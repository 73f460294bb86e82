"""A converted ONNX model whose codes, biases and scales can be trained."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from faqonnx.base.weight import Array
from faqonnx.chip.cells.protocol import Cells
from faqonnx.graph.model import Model
from faqonnx.graph.weights.affine import Affine
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network, find_network
from faqonnx.graph.weights.rewrite import write_codes
from faqonnx.graph.weights.steps import apply
from faqonnx.training.fault_aware import FaultAwareRound
from faqonnx.training.interpreter import Interpreter, as_tensor

# Adam's step, as a share of a layer's typical code, of a filter's norm, and of its scale.
_CODE_RATE, _SHIFT_RATE, _GAIN_RATE = 3e-3, 1.5e-3, 1.5e-3
_SHORT_FILTER = 576  # inputs. Adam moves all of a filter's weights together, so longer ones take shorter steps.


class Student(nn.Module):
    """The model under training, which runs with its weights as the chip reads them.

    Layers that share a tensor are not trained.
    """

    def __init__(
        self, network: Network, cells: dict[str, Cells], start: Mapping[str, Array], keep: Collection[str], faq: bool
    ) -> None:
        super().__init__()
        self.network, self.keep = network, keep
        self.interpreter = Interpreter(network.scope)
        self.trained = [
            _TrainedLayer(self._affine(layer), start[layer.name], FaultAwareRound(cells[layer.name], faq))
            for layer in network.layers
            if not layer.storage.is_shared
        ]
        self.registered = nn.ModuleList(self.trained)

    def forward(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        stand_ins = {name: tensor for layer in self.trained for name, tensor in layer.tensors().items()}
        return self.interpreter.forward({**inputs, **stand_ins})

    def optimizer(self, speed: float) -> torch.optim.Optimizer:
        groups = [{"params": [layer.codes], "lr": speed * _CODE_RATE * layer.code_step} for layer in self.trained]
        groups.append({"params": [layer.shifts for layer in self.trained], "lr": speed * _SHIFT_RATE})
        groups.append({"params": [layer.log_gains for layer in self.trained], "lr": speed * _GAIN_RATE})
        return torch.optim.Adam(groups, eps=1e-12, foreach=True)

    def export(self) -> Model:
        """Return the same graph with the trained values. Every weight of it reads back unchanged from the chip."""
        network = find_network(Model.load(self.network.model))
        layers = {layer.name: layer for layer in network.layers}
        for trained in self.trained:
            layer = layers[trained.affine.layer.name]
            self._affine(layer).write(*(values.detach().cpu().numpy() for values in trained.shifts_and_gains()))
            write_codes({layer: trained.round.cells.nearest(trained.round.codes(trained.codes))})
        return network.model

    def _affine(self, layer: Layer) -> Affine:
        return Affine.of(layer, keep_bias="bias" in self.keep, keep_scales="scales" in self.keep)


class _TrainedLayer(nn.Module):
    """One layer's parameters: its codes as real numbers, and a shift of the bias and a gain for each filter."""

    def __init__(self, affine: Affine, codes: Array, round: FaultAwareRound) -> None:
        super().__init__()
        self.affine, self.round = affine, round
        layer, storage = affine.layer, affine.layer.storage
        self.codes = nn.Parameter(as_tensor(np.ascontiguousarray(codes)))
        typical = max(float(np.sqrt(np.mean((codes - layer.zero_points()) ** 2))), 1)
        shortening = 1 if layer.weight.kind == "embedding" else min(math.sqrt(_SHORT_FILTER / layer.weight.inputs), 1)
        self.code_step = typical * shortening
        self.shifts, self.log_gains = (nn.Parameter(torch.zeros(layer.weight.filters)) for _ in range(2))
        # The codes enter the graph where they are taken as integers, in whatever layout they have there.
        anchored = apply(storage.steps[: storage.code_reader_step], storage.read())
        places = apply(layer.steps[storage.code_reader_step :], np.arange(anchored.size).reshape(anchored.shape))
        self._shape, self._name = anchored.shape, storage.chain[storage.code_reader].source
        arrays = {"anchored": anchored.ravel(), "places": places.ravel(), "norms": np.linalg.norm(layer.real(), axis=1)}
        arrays["least"] = affine.smallest_gains()
        arrays["step"] = np.ones(1) if affine.bias_step is None else affine.bias_step
        self._names = {}  # of the stored tensors that are trained, by their role
        for role in ("bias", "bias_scale", "scale"):
            if (tensor := getattr(affine, role)) is not None:
                self._names[role] = next(name for name, own in layer.scope.tensors.items() if own is tensor)
                arrays[role] = layer.scope.model.read(tensor).astype(np.float32)
        for name, array in arrays.items():
            self.register_buffer(name, as_tensor(array), persistent=False)

    def shifts_and_gains(self) -> tuple[Tensor, Tensor]:
        gains = self.log_gains.clamp(-math.log(8), math.log(8)).exp().maximum(self.get_buffer("least"))
        return self.shifts * self.get_buffer("norms"), gains if "scale" in self._names else torch.ones_like(gains)

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that stand in for the stored ones in the forward pass. `Affine.write` stores the same."""
        format, held = self.round.cells.format, self.get_buffer
        self.codes.data.clamp_(format.low - 0.5, format.high + 0.5)
        codes = held("anchored").index_copy(0, held("places"), self.round(self.codes).ravel())
        tensors, (shifts, gains) = {self._name: codes.reshape(self._shape)}, self.shifts_and_gains()
        for role, name in self._names.items():
            old = held(role).ravel()
            if role != "bias":
                new = old * gains
            else:  # an integer bias counts in units of the scale
                new = old + shifts if self.affine.bias_step is None else (old + shifts / held("step")) / gains
            tensors[name] = new.reshape(held(role).shape)
        return tensors
