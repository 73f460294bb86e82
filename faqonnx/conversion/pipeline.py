"""The one way from a model and a chip to a converted model."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from faqonnx.chip.cells import Cells
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping import Mapping
from faqonnx.conversion.result import Conversion, LayerConversion, distance
from faqonnx.errors import InputError
from faqonnx.files import PathLike
from faqonnx.graph.layer import Layer
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.network import find_network
from faqonnx.graph.provenance import Provenance
from faqonnx.graph.rewrite import by_tensor, write_codes
from faqonnx.progress import Progress, silent
from faqonnx.weight import Array, blocks

if TYPE_CHECKING:  # `nearest` starts faster without onnxruntime and scipy
    from faqonnx.conversion.balanced import Prior

Method = Literal["nearest", "balanced"]


def convert(
    model: ModelSource,
    faultmap: FaultMap | PathLike,
    output: PathLike | None = None,
    *,
    method: Method | None = None,
    mapping: Mapping | PathLike = "tpu",
    protect: str | Sequence[str] = (),
    reorder: bool = True,
    force: bool = False,
    progress: Progress = silent,
) -> Conversion:
    """Rewrite a quantized model so that every weight reads back unchanged on one chip.

    The result holds the new model, which is also saved if `output` is given. The inputs are left as they are.
    """
    chip, original = Chip.load(faultmap, mapping, protect), Model.load(model)
    if output is not None:
        original.check_output(output, force=force, inputs=chip.files)
    return Converter(original).convert(chip, method or "balanced", output, reorder=reorder, progress=progress)


class Converter:
    """Converts one model for any number of chips. What does not depend on the chip is worked out once."""

    def __init__(self, original: Model) -> None:
        if record := Provenance.read(original):
            raise InputError(
                f"{original.name} is already converted, for the chip {record.chip}, and the errors of a second"
                " conversion would add up. Convert the original model instead."
            )
        self.network = find_network(original)
        self.network.require_weights()

    @cached_property
    def digest(self) -> str:
        return self.network.model.digest()

    @cached_property
    def prior(self) -> "Prior":
        from faqonnx.conversion.balanced import Prior

        return Prior.probed(self.network)

    def convert(
        self,
        chip: Chip,
        method: Method,
        output: PathLike | None = None,
        *,
        reorder: bool = True,
        progress: Progress = silent,
    ) -> Conversion:
        if method not in get_args(Method):
            raise InputError(f"There is no method {method}. Choose from {', '.join(get_args(Method))}.")
        originals = {layer.name: layer for layer in self.network.layers}
        placed = chip.place(self.network.weights)
        cells = {name: placement.cells(chip.faultmap) for name, placement in placed.items()}
        for own in cells.values():
            own.require_usable()
        prior = self.prior if method != "nearest" and any(own.faulty for own in cells.values()) else None
        renumbering = prior.renumbering(cells) if prior and reorder else None
        network = find_network(Model.load(self.network.model))
        reports = {name: LayerConversion(name, "protected", layer.weight.size) for name, layer in originals.items()}
        with nullcontext() if output is None else network.model.saved_to(Path(output)):
            if renumbering:
                renumbering.apply(network)
            groups = by_tensor(layer for layer in network.layers if layer.name in cells)
            for done, layers in enumerate(groups):
                progress("Converting", done, len(groups))
                changes = {}
                for layer in layers:
                    codes, own = layer.codes(), cells[layer.name]
                    placed[layer.name].require_fit(codes)
                    new, used, note = (
                        prior.balance(layer, codes, own, renumbering) if prior else (own.nearest(codes), method, "")
                    )
                    reports[layer.name] = _report(originals[layer.name], own, codes, new, used, note, bool(renumbering))
                    changes[layer] = new
                if any(reports[layer.name].changed for layer in layers):
                    write_codes(changes)
            provenance = Provenance(
                method,
                self.digest,
                chip.faultmap.name,
                chip.faultmap.digest,
                chip.mapping.name,
                chip.mapping.keys,
                chip.mapping.digest,
                [name for name in originals if name not in cells],
                bool(renumbering and renumbering.moved),
            )
            provenance.write(network.model)
        moved, path = renumbering.moved if renumbering else 0, None if output is None else Path(output)
        return Conversion(network.model, provenance, list(reports.values()), network.float_layers, moved, path)


def _report(
    original: Layer, cells: Cells, codes: Array, new: Array, method: str, note: str, moved: bool
) -> LayerConversion:
    unmoved = original.codes() if moved else codes
    signal = distance(unmoved, original.zero_points()) or codes.size**0.5
    before, after = distance(unmoved, cells.read_back(unmoved)) / signal, distance(codes, new) / signal
    changed = sum(
        int(np.count_nonzero(codes[part] != new[part])) for part in blocks(len(codes), codes.shape[1], 1 << 24)
    )
    return LayerConversion(original.name, method, codes.size, cells.faulty, changed, before, after, note)
