"""Checking a mapping against the device: each layer's bytes written out, or compared with a dump."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from faqonnx.base.errors import InputError, blame
from faqonnx.base.files import check_output, make_folder, written_whole
from faqonnx.base.weight import Array
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.placement import Placement, take_turns
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network


@dataclass(frozen=True)
class DumpComparison:
    """How one layer's weights compare with a dump of the real buffer. The counts are of weights."""

    layer: str
    compared: int  # weights that the dump covers
    weights: int
    different: int
    first_difference: str = ""


def export_buffers(
    network: Network,
    placed: dict[Layer, Placement],
    chip: FaultMap | None,
    folder: Path,
    force: bool,
    inputs: list[Path | None],
) -> None:
    """Write one .npz file for each layer, with the addresses and bytes of its weights."""
    make_folder(folder)
    paths = {
        layer: folder / f"{place:03}_{re.sub(r'[^A-Za-z0-9.]+', '_', layer.name).strip('_')[:80]}.npz"
        for place, layer in enumerate(network.layers)
        if layer in placed
    }
    for path in paths.values():
        check_output(path, force=force, inputs=inputs)
    for layer, path in paths.items():
        arrays = buffer_arrays(placed[layer], layer.codes(), chip)
        with written_whole(path) as file:
            np.savez_compressed(file, allow_pickle=False, **arrays, layer=layer.name, version=1)


def buffer_arrays(placement: Placement, codes: Array, chip: FaultMap | None) -> dict[str, Array]:
    """Return what the buffer holds of one layer in each fill. docs/mappings.md describes the arrays."""
    (addresses, values, masks), fills = placement.stored_bytes(codes, chip), placement.fills()
    content, used = np.zeros((2, fills.max() + 1, *placement.memory), np.uint8)
    for array, bits in ((content, values), (used, masks)):
        np.bitwise_or.at(array.reshape(len(array), -1), (fills, addresses), bits)
    levels = {"levels": np.moveaxis(values, 0, -1)} if placement.holds == "levels" else {}
    return levels | {"address": addresses[0], "fill": fills, "bytes": content, "used": used}


def compare_dump(placed: dict[Layer, Placement], path: Path, fill: int, chip: FaultMap | None) -> list[DumpComparison]:
    """Compare each layer's bytes with a dump of the buffer that starts at this fill."""
    if take_turns(placed.values()):
        raise InputError(
            "Under this mapping the layers take turns in the buffer. Name the one that the dump holds with --layers."
        )
    with blame(f"Cannot read the dump {path}", "Give a file of the buffer's raw bytes.", OSError, ValueError):
        dump = np.memmap(path, np.uint8, "r")
    comparisons = [_compare(placement, layer.codes(), dump, fill, chip) for layer, placement in placed.items()]
    if not any(comparison.compared for comparison in comparisons):
        raise InputError(f"No weight of these layers lies within the dump {path}. Check --layers and --fill.")
    return comparisons


def _compare(placement: Placement, codes: Array, dump: Array, first_fill: int, chip: FaultMap | None) -> DumpComparison:
    """Compare with a dump that holds one fill after another. Bits that are known to be stuck are left out."""
    addresses, values, masks = placement.stored_bytes(codes, chip)
    name, size, fills = placement.weight.name, math.prod(placement.memory), placement.fills() - first_fill
    places = fills * size + addresses
    covered = (places >= 0) & (places < len(dump))
    if len(dump) % size and (~covered & (fills == len(dump) // size)).any():
        raise InputError(f"The dump ends at byte {len(dump)}, before layer {name} does. Give whole fills.")
    if chip:
        masks = masks & ~(chip.stuck0 | chip.stuck1).take(addresses)
    found = dump.take(places, mode="clip")
    wrong = covered & ((found ^ values) & masks > 0)
    at = np.unravel_index(np.argmax(wrong), wrong.shape)
    first = f"weight {at[2]} of filter {at[1]}: byte {places[at]} is {found[at]:#04x}, not {values[at]:#04x}"
    return DumpComparison(
        name, int(covered.any(0).sum()), codes.size, int(wrong.any(0).sum()), first if wrong[at] else ""
    )
