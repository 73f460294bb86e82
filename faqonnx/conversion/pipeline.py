"""The one way from a model and a chip to a converted model."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping import Mapping
from faqonnx.conversion.result import Choice, Conversion, Damage, LayerConversion
from faqonnx.errors import InputError
from faqonnx.files import PathLike
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.network import find_network
from faqonnx.graph.provenance import Provenance
from faqonnx.graph.rewrite import by_tensor, write_codes
from faqonnx.progress import Progress, silent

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
    return Converter(original).convert(
        chip, method or "balanced", output, reorder=reorder, last=True, progress=progress
    )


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
        last: bool = False,
        progress: Progress = silent,
    ) -> Conversion:
        """The `last` conversion rewrites the converter's own model, which saves a copy of it."""
        if method not in get_args(Method):
            raise InputError(f"There is no method {method}. Choose from {', '.join(get_args(Method))}.")
        digest, placed = self.digest, chip.place(self.network.weights)
        cells = {name: placement.cells(chip.faultmap) for name, placement in placed.items()}
        damages = {
            layer.name: Damage.measure(layer, placed[layer.name], cells[layer.name])
            for layer in self.network.layers
            if layer.name in placed
        }
        progress("Studying the model", 0, None)
        prior = self.prior if method != "nearest" and any(own.faulty for own in cells.values()) else None
        renumbering = prior.renumbering(cells) if prior and reorder else None
        network = self.network if last else find_network(Model.load(self.network.model))
        reports = {weight.name: LayerConversion(weight.name, "protected", weight.size) for weight in network.weights}
        with nullcontext() if output is None else network.model.saved_to(Path(output)):
            if renumbering:
                renumbering.apply(network)
            groups = by_tensor(layer for layer in network.layers if layer.name in cells)
            for done, layers in enumerate(groups):
                progress("Converting", done, len(groups))
                changes = {}
                for layer in layers:
                    codes, own = layer.codes(), cells[layer.name]
                    choice = (
                        prior.balance(layer, codes, own, renumbering) if prior else Choice(own.nearest(codes), method)
                    )
                    reports[layer.name] = damages[layer.name].after(layer.name, codes, choice)
                    changes[layer] = choice.codes
                if any(reports[layer.name].changed for layer in layers):
                    write_codes(changes)
            moved = renumbering.moved if renumbering else 0
            faultmap, mapping = chip.faultmap, chip.mapping
            hardware = faultmap.name, faultmap.digest, mapping.name, mapping.keys, mapping.digest
            provenance = Provenance(
                method, digest, *hardware, [name for name in reports if name not in cells], moved > 0
            )
            provenance.write(network.model)
        path = None if output is None else Path(output)
        return Conversion(network.model, provenance, list(reports.values()), network.float_layers, moved, path)
