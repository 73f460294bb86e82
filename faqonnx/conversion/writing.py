"""Going through a model's layers, and writing the codes that a method chooses for each."""

from collections.abc import Callable

import numpy as np

from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.methods.method import Choice, Chooser
from faqonnx.conversion.tying import may_stay_tied, retied, share_scales
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import find_network
from faqonnx.graph.weights.rewrite import by_tensor, overwrite_codes, stored_with, write_codes
from faqonnx.graph.weights.steps import apply

Report = Callable[[Layer, Array, Choice], None]  # told a layer, its codes, and what was chosen in their place
Counter = Callable[[int, int], None]  # told the steps done, and all steps


def write_layers(draft: Draft, chooser: Chooser, report: Report, progress: Counter) -> None:
    """Write new codes for every layer that lies in the faulty memory."""
    writer = _Writer(draft, chooser, report)
    tied = writer.write_tied()
    names = [layer.name for layer in draft.network.layers if layer.name in draft.cells and layer.name not in tied]
    (writer.write_in_order if chooser.in_order else writer.write_by_tensor)(names, progress)


class _Writer:
    def __init__(self, draft: Draft, chooser: Chooser, report: Report) -> None:
        self._draft, self._chooser, self._report = draft, chooser, report
        self._layers = {layer.name: layer for layer in draft.network.layers}

    def write_tied(self) -> set[str]:
        """Choose once for layers that are the same weights in the same cells, so that they stay one tensor."""
        draft, written = self._draft, set()
        for layers in by_tensor(draft.network.layers) if draft.method != "nearest" else []:
            if not may_stay_tied(draft, layers):
                continue
            leader = max(layers, key=lambda layer: layer.weight.kind != "embedding")  # whose errors can cancel
            draft.fixed_scales |= set() if share_scales(layers) else {leader.name}
            choice = self._chooser.choose_early(leader, leader.codes(), draft.cells[leader.name])
            draft.fixed_scales.discard(leader.name)
            stored = stored_with(leader, leader.storage.read(), choice.codes)
            seen = {layer: apply(layer.steps, stored) for layer in layers}
            if not any(draft.cells[layer.name].misread(codes).any() for layer, codes in seen.items()):
                for layer, codes in seen.items():
                    blocks = choice.blocks and retied(choice.blocks, layer)
                    note = choice.note if layer is leader else f"it shares its weights and cells with {leader.name}"
                    self._report(layer, layer.codes(), Choice(codes, choice.method, note, blocks))
                overwrite_codes(leader, choice.codes)
                if choice.blocks and choice.blocks.write(leader, for_all=True):
                    self._refresh()
                written |= {layer.name for layer in layers}
        return written

    def write_by_tensor(self, names: list[str], progress: Counter) -> None:
        """Layers that share a tensor are written together, so that it is copied only if they now differ."""

        def choose_all(layers: list[Layer]) -> dict[Layer, Array]:
            return {layer: choice.codes for layer in layers if (choice := self._choose(layer))}

        groups, at_once = by_tensor(self._layers[name] for name in names), self._chooser.layers_at_once()
        for done in range(0, len(groups), at_once):
            progress(done, len(groups))
            for changes in filter(None, in_threads(choose_all, groups[done : done + at_once])):
                write_codes(changes)

    def write_in_order(self, names: list[str], progress: Counter) -> None:
        for done, name in enumerate(names):
            progress(done, len(names))
            layer = self._layers[name]
            if (choice := self._choose(layer)) is None:
                continue
            if layer.storage.is_shared:  # it may get a copy of the tensor, and new nodes
                others = [each for each in self._layers.values() if each.storage.tensor is layer.storage.tensor]
                write_codes({each: each.codes() for each in others if each is not layer} | {layer: choice.codes})
                self._refresh()
            else:
                write_codes({layer: choice.codes})
            if choice.blocks and choice.blocks.write(self._layers[name]):
                self._refresh()

    def _choose(self, layer: Layer) -> Choice | None:
        """Return None if the layer stays as it is stored."""
        codes = self._draft.codes(layer)
        cells = self._draft.cells[layer.name].aimed_at(codes)
        choice = self._chooser.choose(layer, codes, cells)
        choice = choice._replace(codes=cells.settled(choice.codes))
        self._report(layer, codes, choice)
        return choice if layer.name in self._draft.pending or not np.array_equal(codes, choice.codes) else None

    def _refresh(self) -> None:
        self._draft.network = find_network(self._draft.network.model)
        self._layers = {layer.name: layer for layer in self._draft.network.layers}
