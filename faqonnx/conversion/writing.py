"""Going through a model's layers, and writing the codes, scales and biases that a method chooses for each."""

from collections.abc import Callable
from functools import partial

import numpy as np

from faqonnx.base.machine import cores
from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array
from faqonnx.chip.cells.protocol import Cells
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.methods.choice import Choice
from faqonnx.conversion.tying import are_twins, may_stay_tied, retied, share_scales
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import find_network
from faqonnx.graph.weights.rewrite import by_tensor, overwrite_codes, stored_with, write_codes
from faqonnx.graph.weights.steps import apply

Report = Callable[[Layer, Array, Choice], None]  # told a layer, its codes, and what was chosen in their place
Counter = Callable[[int, int], None]  # told the steps done, and all steps


def write_layers(draft: Draft, report: Report, progress: Counter) -> None:
    """Write new codes for every layer that lies in the faulty memory."""
    writer, plan = _Writer(draft, report), draft.plan
    writer.write_tied()
    layers = sorted((layer for layer in draft.network.layers if layer.name in draft.cells), key=writer.follows_a_twin)
    # Layers that share a tensor are best written together, so that it is copied only if they now differ.
    groups = [[layer] for layer in layers] if writer.in_turn else by_tensor(layers)
    at_once = 1 if plan.statistics else min(cores(), 4)  # the solver shares one layer out among the cores by itself
    for done in range(0, len(groups), at_once):
        progress(done, len(groups))
        for choices in filter(None, in_threads(writer.choose_group, groups[done : done + at_once])):
            writer.write(choices)


def _chooser(draft: Draft, *, may_refit: bool) -> Callable[[Layer, Array, Cells], Choice]:
    if not draft.plan.statistics:
        return lambda _, codes, cells: Choice(cells.nearest(codes), draft.plan.method)
    from faqonnx.conversion.methods.fitting import Refitter  # so that `nearest` starts without scipy and onnxruntime
    from faqonnx.conversion.methods.rounding import choose

    return partial(choose, draft, refitter=Refitter(draft) if may_refit and draft.plan.refits else None)


class _Writer:
    def __init__(self, draft: Draft, report: Report) -> None:
        self._draft, self._chooser, self._report = draft, _chooser(draft, may_refit=True), report
        # A refit needs the layers before it written, and blocks may need a copy of scales that later layers read.
        has_blocks = any(layer.storage.quant_params.block for layer in draft.network.layers)
        self.in_turn = draft.plan.refits or (has_blocks and draft.plan.statistics is not None)
        self._layers = {layer.name: layer for layer in draft.network.layers}
        self._chosen: set[str] = set()  # the layers that have their codes

    def write_tied(self) -> None:
        """Choose once for layers that are the same weights in the same cells, so that they stay one tensor."""
        draft, choose = self._draft, _chooser(self._draft, may_refit=False)  # it is not their turn to be refitted
        for layers in by_tensor(draft.network.layers) if draft.plan.method != "nearest" else []:
            if not may_stay_tied(draft, layers):
                continue
            leader = max(layers, key=lambda layer: layer.weight.kind != "embedding")  # whose errors can cancel
            draft.fixed_scales |= set() if share_scales(layers) else {leader.name}
            choice = choose(leader, leader.codes(), draft.cells[leader.name])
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

    def follows_a_twin(self, layer: Layer) -> bool:
        """Whether no sample takes the layer's branch, but some take that of a twin, which had better choose for both."""
        has_measured = self._draft.plan.has_measured
        twins = (each.name for each in self._sharing(layer) if are_twins(self._draft, layer, each))
        return not has_measured(layer.name) and any(map(has_measured, twins))

    def choose_group(self, layers: list[Layer]) -> dict[Layer, Choice]:
        """Choose for layers of one tensor. They are looked up by name, since writing others may have changed the graph."""
        return {each: own for layer in layers for each, own in self._choose(self._layers[layer.name]).items()}

    def write(self, choices: dict[Layer, Choice]) -> None:
        """Store what was chosen for layers of one tensor."""
        first = next(iter(choices))
        others = [each for each in self._sharing(first) if each not in choices] if self.in_turn else []
        for_all = self.in_turn and len(choices) > 1 and not others and share_scales(list(choices))
        is_shared = first.storage.is_shared  # then it may get a copy of the tensor, and new nodes
        for layer, choice in choices.items():
            if choice.changes_affine:
                shifts = np.zeros(1) if choice.shifts is None else choice.shifts
                self._draft.affine(layer).write(shifts, np.ones(1) if choice.gains is None else choice.gains)
        write_codes({each: each.codes() for each in others} | {each: own.codes for each, own in choices.items()})
        if is_shared and self.in_turn:
            self._refresh()
        for layer, choice in choices.items():
            if choice.blocks and choice.blocks.write(self._layers[layer.name], for_all=for_all):
                self._refresh()

    def _choose(self, layer: Layer) -> dict[Layer, Choice]:
        """Choose for the layer, and for its twins that can hold the same codes. Return nothing if it stays as it is stored."""
        draft = self._draft
        if layer.name in self._chosen:
            return {}
        codes = draft.codes(layer)
        cells = draft.cells[layer.name].for_rounding(codes)
        choice = self._chooser(layer, codes, cells)
        choices = {layer: (choice := choice._replace(codes=cells.match_check_bits(choice.codes)))}
        for twin in self._sharing(layer):
            is_open = twin.name not in self._chosen and are_twins(draft, layer, twin)
            if is_open and not draft.cells[twin.name].misread(choice.codes).any():
                choices[twin] = choice._replace(blocks=choice.blocks and retied(choice.blocks, twin))
        for each, own in choices.items():
            self._chosen.add(each.name)
            self._report(each, codes, own)
        is_changed = choice.changes_affine or layer.name in draft.pending or not np.array_equal(codes, choice.codes)
        return choices if is_changed else {}

    def _sharing(self, layer: Layer) -> list[Layer]:
        """The layers that are stored in the same tensor, with this one among them."""
        if not layer.storage.is_shared:
            return [layer]
        return [each for each in self._layers.values() if each.storage.tensor is layer.storage.tensor]

    def _refresh(self) -> None:
        self._draft.network = find_network(self._draft.network.model)
        self._layers = {layer.name: layer for layer in self._draft.network.layers}
