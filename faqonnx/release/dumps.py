"""Checking a mapping against the device: each layer's bytes written out, or compared with a dump."""

import re
from pathlib import Path

import numpy as np

from faqonnx.base.errors import InputError, blame
from faqonnx.base.files import check_output, make_folder, written_whole
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.image import BufferImage, Comparison
from faqonnx.chip.mapping.placement import Placement, take_turns
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network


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
        arrays = BufferImage.of(placed[layer], layer.codes(), faultmap=chip).arrays() | {
            "layer": np.array(layer.name),
            "version": np.array(1),
        }
        with written_whole(path) as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)


def compare_dump(placed: dict[Layer, Placement], path: Path, fill: int, chip: FaultMap | None) -> list[Comparison]:
    """Compare each layer's bytes with a dump of the buffer that starts at this fill."""
    if take_turns(placed.values()):
        raise InputError(
            "Under this mapping the layers take turns in the buffer. Name the one that the dump holds with --layers."
        )
    with blame(f"Cannot read the dump {path}", "Give a file of the buffer's raw bytes.", OSError, ValueError):
        dump = np.memmap(path, np.uint8, "r")
    comparisons = [
        BufferImage.of(placement, layer.codes(), faultmap=chip).compare(dump, fill, chip)
        for layer, placement in placed.items()
    ]
    if not any(comparison.compared for comparison in comparisons):
        raise InputError(f"No weight of these layers lies within the dump {path}. Check --layers and --fill.")
    return comparisons
