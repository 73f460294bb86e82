"""Going through a model's layers, and writing the codes that a method chooses for each."""

from collections.abc import Callable

import numpy as np

from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.methods.method import Choice, Chooser
from faqonnx.conversion.tying import are_twins, may_stay_tied, retied, share_scales
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import find_network
from faqonnx.graph.weights.rewrite import by_tensor, overwrite_codes, stored_with, write_codes
from faqonnx.graph.weights.steps import apply

Report = Callable[[Layer, Array, Choice], None]  # told a layer, its codes, and what was chosen in their place
Counter = Callable[[int, int], None]  # told the steps done, and all steps


def write_layers(draft: Draft, chooser: Chooser, report: Report, progress: Counter) -> None:
    """Write new codes for every layer that lies in the faulty memory."""
    writer = _Writer(draft, chooser, report)
    writer.write_tied()
    names = [layer.name for layer in draft.network.layers if layer.name in draft.cells]
    write = writer.write_in_order if chooser.in_order else writer.write_by_tensor
    write(sorted(names, key=writer.follows_a_twin), progress)


class _Writer:
    def __init__(self, draft: Draft, chooser: Chooser, report: Report) -> None:
        self._draft, self._chooser, self._report = draft, chooser, report
        self._layers = {layer.name: layer for layer in draft.network.layers}
        self._chosen: set[str] = set()  # the layers that have their codes

    def write_tied(self) -> None:
        """Choose once for layers that are the same weights in the same cells, so that they stay one tensor."""
        draft = self._draft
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
                self._chosen |= {layer.name for layer in layers}

    def follows_a_twin(self, name: str) -> bool:
        """Whether no sample takes the layer's branch, but some take that of a twin, which had better choose for both."""
        layer, has_seen = self._layers[name], self._chooser.has_seen
        twins = (each for each in self._sharing(layer) if are_twins(self._draft, layer, each))
        return not has_seen(layer) and any(map(has_seen, twins))

    def write_by_tensor(self, names: list[str], progress: Counter) -> None:
        """Layers that share a tensor are written together, so that it is copied only if they now differ."""

        def choose_all(layers: list[Layer]) -> dict[Layer, Array]:
            return {each: choice.codes for layer in layers for each, choice in self._choose(layer).items()}

        groups, at_once = by_tensor(self._layers[name] for name in names), self._chooser.layers_at_once()
        for done in range(0, len(groups), at_once):
            progress(done, len(groups))
            for changes in filter(None, in_threads(choose_all, groups[done : done + at_once])):
                write_codes(changes)

    def write_in_order(self, names: list[str], progress: Counter) -> None:
        for done, name in enumerate(names):
            progress(done, len(names))
            layer = self._layers[name]
            if not (choices := self._choose(layer)):
                continue
            others = [each for each in self._sharing(layer) if each not in choices]
            for_all = len(choices) > 1 and not others and share_scales(list(choices))
            is_shared = layer.storage.is_shared  # then it may get a copy of the tensor, and new nodes
            write_codes({each: each.codes() for each in others} | {each: own.codes for each, own in choices.items()})
            if is_shared:
                self._refresh()
            for each, choice in choices.items():
                if choice.blocks and choice.blocks.write(self._layers[each.name], for_all=for_all):
                    self._refresh()

    def _choose(self, layer: Layer) -> dict[Layer, Choice]:
        """Choose for the layer, and for its twins that can hold the same codes. Return nothing if it stays as it is stored."""
        draft = self._draft
        if layer.name in self._chosen:
            return {}
        codes = draft.codes(layer)
        cells = draft.cells[layer.name].aimed_at(codes)
        choice = self._chooser.choose(layer, codes, cells)
        choices = {layer: (choice := choice._replace(codes=cells.settled(choice.codes)))}
        for twin in self._sharing(layer):
            is_open = twin.name not in self._chosen and are_twins(draft, layer, twin)
            if is_open and not draft.cells[twin.name].misread(choice.codes).any():
                choices[twin] = choice._replace(blocks=choice.blocks and retied(choice.blocks, twin))
        for each, own in choices.items():
            self._chosen.add(each.name)
            self._report(each, codes, own)
        return choices if layer.name in draft.pending or not np.array_equal(codes, choice.codes) else {}

    def _sharing(self, layer: Layer) -> list[Layer]:
        """The layers that are stored in the same tensor, with this one among them."""
        if not layer.storage.is_shared:
            return [layer]
        return [each for each in self._layers.values() if each.storage.tensor is layer.storage.tensor]

    def _refresh(self) -> None:
        self._draft.network = find_network(self._draft.network.model)
        self._layers = {layer.name: layer for layer in self._draft.network.layers}
