"""What a model stores, where it lies on a chip, and what that chip would do to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.base.selection import select_layers
from faqonnx.base.text import split_list
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap, check_buffer
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.mapping.placement import Placement
from faqonnx.conversion.harm import measure_harm
from faqonnx.conversion.original import Original
from faqonnx.conversion.result import Damage, distance
from faqonnx.evaluation.recorded import recorded_hardware
from faqonnx.graph.channels.tracking import find_channels
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.protos import type_name
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network, find_network
from faqonnx.graph.weights.stored import CODE_FORMATS
from faqonnx.release.dumps import DumpComparison, compare_dump, export_buffers


@dataclass(frozen=True)
class LayerInspection:
    """One layer, its place in the buffer, and the chip's damage to it.

    The errors are as in a conversion's summary: of the weights as they are, and once rounded by `nearest`.
    """

    name: str
    operator: str
    storage: str
    filters: int
    inputs: int
    format: str
    start: int | None  # the byte offset into the buffer, before any wrap-around; None if the layer is protected
    bytes: int | None  # of its weights, without padding
    faulty: int | None = None
    error: float | None = None
    error_nearest: float | None = None
    pinned: str | None = None  # why reordering cannot move some or all of its output channels
    harm: float | None = None  # the outputs' relative squared error, if this layer alone is faulty and converted


@dataclass(frozen=True)
class Inspection(Result):
    """What `inspect` found."""

    weights: int
    layers: list[LayerInspection]
    float_layers: list[str]
    other_integers: list[str]  # narrow tensors that are no weights: biases, zero points, masks
    unsupported: list[str]
    mapping: str
    buffer: tuple[int, int]
    converted_for: str | None
    comparisons: list[DumpComparison]
    notes: list[str]
    model_name: str = field(default="", repr=False)
    chip_name: str = field(default="", repr=False)

    @property
    def matches(self) -> bool:
        return not any(comparison.different for comparison in self.comparisons)


@public()
def inspect(
    model: ModelSource,
    faultmap: FaultMap | PathLike | None = None,
    *,
    mapping: Mapping | PathLike | None = None,
    protect: str | Sequence[str] | None = None,
    rows: int = 256,
    columns: int = 256,
    layers: str | Sequence[str] = (),
    export: PathLike | None = None,
    dump: PathLike | None = None,
    fill: int = 0,
    harm: bool = True,
    force: bool = False,
    progress: Progress = silent,
) -> Inspection:
    """List a model's layers, their places in the buffer, and the damage that a fault map does to them.

    `rows` and `columns` give the buffer if no fault map does. `layers` narrows what is listed, exported and compared.
    `export` is a folder for each layer's addresses and bytes. `dump` is a file of the buffer's content from `fill` on,
    to compare the model with. With a fault map, `harm` measures what each layer does to the outputs, which takes a run each.
    """
    network = find_network(Model.load(model))
    layout, protect, notes = recorded_hardware(network.model, mapping, protect)
    chip = None if faultmap is None else FaultMap.load(faultmap)
    buffer = chip.shape if chip else (rows, columns)
    check_buffer(*buffer)
    if (not network.float_layers and not network.refusals) or export or dump or layers or protect:
        network.require_weights()
    placed = layout.place(network.weights, buffer, protect) if network.layers else {}
    names = {weight.name for weight in select_layers(network.weights, split_list(layers), option="--layers")}
    chosen = [layer for layer in network.layers if not names or layer.name in names]
    in_buffer = {layer: placed[layer.name] for layer in chosen if layer.name in placed}
    record = Provenance.read(network.model)
    depends_on_chip = (export or dump) and any(placement.holds != "bytes" for placement in in_buffer.values())
    if depends_on_chip and record and record.faultmap_sha256 != (chip and chip.digest):
        raise InputError(
            f"What this memory must hold depends on its faults, so give the very map that {network.model.name} was made for as"
            " --faultmap. For a chip of several maps, `fleet` writes it beside the artifact, as CHIP.faultmap."
        )
    comparisons = compare_dump(in_buffer, Path(dump), fill, chip) if dump else []
    if export:
        export_buffers(
            network,
            in_buffer,
            chip,
            Path(export),
            force,
            [*network.model.files, chip.path if chip else None, *layout.address_files],
        )
    pinned = find_channels(network).pinned if network.layers else {}
    harms: dict[str, float] = {}
    if harm and chip and in_buffer and not record and not network.refusals and not export and not dump:
        try:
            names = {layer.name for layer in in_buffer}
            harms = measure_harm(Original(network), Chip(chip, layout, tuple(protect)), names, progress)
        except InputError as error:
            notes.append(f"No harm was measured. {error}")
    return Inspection(
        weights=sum(weight.size for weight in network.weights),
        layers=[
            replace(_describe(layer, placed.get(layer.name), chip, pinned.get(layer.name)), harm=harms.get(layer.name))
            for layer in chosen
        ],
        float_layers=network.float_layers,
        other_integers=_other_integers(network),
        unsupported=[str(refusal) for refusal in network.refusals],
        mapping=layout.name,
        buffer=buffer,
        converted_for=record.chip if record else None,
        comparisons=comparisons,
        model_name=network.model.name,
        chip_name=chip.name if chip else "",
        notes=notes,
    )


def _describe(layer: Layer, placement: Placement | None, chip: FaultMap | None, pinned: str | None) -> LayerInspection:
    weight = layer.weight
    row = LayerInspection(
        name=weight.name,
        operator=layer.node.op_type,
        storage=layer.storage.form,
        filters=weight.filters,
        inputs=weight.inputs,
        format=str(weight.format if placement is None else placement.format),
        start=None if placement is None else placement.start,
        bytes=None if placement is None else placement.own_bytes,
        pinned=pinned,
    )
    if placement is None or chip is None:
        return row
    cells, codes = placement.cells(chip), layer.codes()
    damage = Damage.measure(layer, placement, cells)
    try:
        rounded = distance(codes, cells.nearest(codes)) / damage.norm
    except InputError:  # a cell that holds no value: this layer must be protected
        rounded = math.inf
    return replace(row, faulty=damage.faulty, error=damage.error, error_nearest=rounded)


def _other_integers(network: Network) -> list[str]:
    """List the narrow tensors that are no weights. Zero points are left out, since every layer has some."""
    weights = {id(layer.storage.tensor) for layer in network.layers}
    zero_points = {layer.storage.quant_params.zero_point for layer in network.layers}
    return [
        f"{name} ({type_name(tensor.data_type).lower()} {list(tensor.dims)})"
        for scope in network.scope.scopes()
        for name, tensor in scope.tensors.items()
        if type_name(tensor.data_type) in CODE_FORMATS
        and id(tensor) not in weights
        and name not in zero_points
        and math.prod(tensor.dims) > 1
    ]
