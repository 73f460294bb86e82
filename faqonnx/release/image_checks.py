"""The checks of a compiled image: it is the model's, in every byte, and the chip changes none of it."""

from dataclasses import replace

import numpy as np

from faqonnx.base.errors import InputError, listing
from faqonnx.base.files import PathLike
from faqonnx.base.weight import Array, blocks
from faqonnx.chip.chip import Chip
from faqonnx.chip.compiled import CompiledImage, Region
from faqonnx.chip.mapping.image_keys import ImageKeys
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.mapping.placement import Placement, take_turns
from faqonnx.chip.placed import PlacedModel
from faqonnx.compiler.command import DEFAULT_TIMEOUT, Compiler
from faqonnx.graph.model import Model
from faqonnx.graph.weights.network import Network
from faqonnx.release.checks import Check, decided, undecided
from faqonnx.release.image_contents import check_address, check_learned, check_unlearned


def load_image(
    image: PathLike | None, model: Model, mapping: Mapping, *, section: str | None, compile: str | None, timeout: float
) -> CompiledImage | None:
    """Read the image that is to be judged. With `compile`, also compile the model again, to compare the two."""
    if compile is None and timeout != DEFAULT_TIMEOUT:
        raise InputError("--timeout has no effect without a compiler. Add --compile.")
    if image is None:
        if section or compile:
            raise InputError(f"{'--section' if section else '--compile'} has no effect without an image. Add --image.")
        return None
    if section and mapping.is_learned and mapping.section not in (None, section):
        raise InputError(f"The mapping {mapping.name} is of the section {mapping.section}. Leave out --section.")
    compiled = CompiledImage.load(image, section or mapping.section)
    compiled.require_section(section)
    if compile is None:
        return compiled
    return replace(compiled, rebuilt=Compiler(compile, section or mapping.section, timeout).compile(model))


def check_image(image: CompiledImage, network: Network, on_chip: PlacedModel) -> list[Check]:
    """Check every byte of an image against the model, and those in the faulty memory against the chip.

    The image's first byte lies at the mapping's `base`. The first check is whether it holds the weights.
    """
    chip, mapping, placed = on_chip.chip, on_chip.chip.mapping, on_chip.placements
    _require_image_layout(mapping, placed)
    keys, base = mapping.image or ImageKeys(), mapping.image_base
    main = keys.main_region(image)
    aligned = keys.align(image) if keys.length else main
    in_image, origin = (mapping.place_in_image(network.weights), 0) if mapping.is_learned else (placed, base)
    holds, (weight_bits, unprotected_bits) = _check_weights(aligned, network, in_image, origin, placed)
    checks = [holds, *check_address(image, main, mapping)]
    if keys.length:
        checks += check_learned(image, keys, network, weight_bits)
        checks += _check_regions(image, main, keys, chip)
    else:
        checks.append(check_unlearned(image, mapping, placed, weight_bits))
    return [*checks, _check_read_back(image, main, network, chip, unprotected_bits), *_check_mapping(mapping)]


def check_without_image(network: Network, chip: Chip) -> list[Check]:
    """Say what lies in the faulty memory besides the weights, since only the image shows its bits."""
    mapping = chip.mapping
    if mapping.is_whole_image:
        problem = (
            f"by the mapping {mapping.name} the whole compiled image lies in the faulty memory, and not only its weights."
            " Give the image (gate --image, fleet --compile), or learn the mapping with --weights-only if the loader"
            " puts only those there"
        )
        return [undecided("rest of the image reads back", "no image was given", problem)]
    stuck = (chip.faultmap.stuck0 | chip.faultmap.stuck1).ravel()
    spans = mapping.float_spans(network.weights, chip.protect)
    at_risk = [name for name, span in spans.items() if span.stop > len(stuck) or stuck[span].any()]
    problem = (
        f"the compiler stores {listing(at_risk)} as floats or in wider words, which may meet stuck bits. Give the"
        " compiled image, or --protect them if they are loaded into fault-free memory"
    )
    floats = [undecided("layers stored as floats", f"{len(at_risk):,} may meet a stuck bit", problem)]
    return (floats if at_risk else []) + _check_mapping(mapping)


def image_notes(mapping: Mapping, option: str, *, checked: bool) -> list[str]:
    """What a result must say if its mapping came from a compiler. `option` is the one by which an image is checked."""
    if not mapping.weights_only:
        return []
    if checked:
        return ["The mapping is for weights only, so the image's other bytes are taken to lie in fault-free memory."]
    return [f"The compiled image was not checked ({option}), so it is not known whether it holds these weights."]


def _require_image_layout(mapping: Mapping, placed: dict[str, Placement]) -> None:
    if any(placement.holds != "bytes" for placement in placed.values()):
        raise InputError(
            f"The memory of the mapping {mapping.name} holds levels or check bits, which no compiled image has. Compare a dump"
            " of it with `faqonnx inspect --dump`."
        )
    if take_turns(placed.values()) or any(placement.fills().any() for placement in placed.values()):
        raise InputError(
            f"In the mapping {mapping.name}, weights take turns in the same bytes, so it describes no image."
            " Give a mapping with a place of its own for every weight: `faqonnx mapping learn` finds the compiler's."
        )


def _check_mapping(mapping: Mapping) -> list[Check]:
    """Version 2 only counted the bytes that it could not explain. They may be the high bytes of widened weights."""
    if not (count := mapping.keys.get("derived_bytes", 0)) or not mapping.weights_only:
        return []
    problem = f"the mapping {mapping.name} does not say whether {count:,} bytes that vary are weights. Learn it again"
    return [undecided("mapping has every weight's bits", f"{count:,} bytes unknown", problem)]


def _check_weights(
    image: Region, network: Network, in_image: dict[str, Placement], origin: int, placed: dict[str, Placement]
) -> tuple[Check, Array]:
    """Also return the bits of each byte that belong to any weight, and those that belong to one in `placed`."""
    size = len(image.content)
    layer_bits, first, different = np.zeros((2, size), np.uint8), "", 0
    for layer in network.layers:
        if placement := in_image.get(layer.name):
            codes = layer.codes()
            for filters in blocks(*codes.shape):
                expected = placement.stored_bytes(codes, None, filters)
                wanted = expected.addresses - origin
                places = wanted.clip(0, size - 1)
                present = (places == wanted) & image.present[places]
                for bits in layer_bits[: 1 + (layer.name in placed)]:
                    np.bitwise_or.at(bits, places, expected.masks * present)
                wrong = np.where(present, image.content[places] ^ expected.values, 255) & expected.masks > 0
                different += int(wrong.any(0).sum())
                if wrong.any() and not first:
                    first = f"the first in layer {layer.name}, at its byte {wanted.flat[wrong.argmax()]:,}"
    problem = f"{different:,} of the model's weights are not in the image where the mapping puts them, {first}"
    figure = f"{different:,} differ"
    return decided(
        "image holds the weights", figure, "none may differ", problem if different else "", different
    ), layer_bits


def _in_faulty_memory(image: CompiledImage, main: Region, chip: Chip) -> Region:
    """Return all that the file loads into the bytes of the fault map. A raw file starts at the mapping's `base`."""
    origin = (main.address or 0) - chip.mapping.image_base
    regions = image.regions if main.address is not None else [replace(main, address=0)]
    return replace(image, regions=regions).read(origin, chip.faultmap.stuck0.size)


def _check_regions(image: CompiledImage, main: Region, keys: ImageKeys, chip: Chip) -> list[Check]:
    """The faulty memory must get nothing but what was learned, and all of that must be there to be read back."""
    loaded = _in_faulty_memory(image, main, chip).present
    learned, base = np.zeros_like(loaded), chip.mapping.image_base
    for other in keys.others:
        start = base + (other.address or 0) - (keys.address or 0)
        learned[max(start, 0) : max(start + other.length, 0)] = True
    if main.address is None and learned.any() and not chip.mapping.weights_only:
        problem = "the compiler loads further sections into the faulty memory. Give a file that has them, not a raw one"
        return [undecided("image's regions", "some are left out", problem)]
    learned[base : base + len(main.content)] = True
    if not len(places := np.flatnonzero(loaded & ~learned)):
        return []
    problem = (
        f"the image loads {len(places):,} bytes into the faulty memory that the learned one does not, from byte"
        f" {places[0]:,} of the fault map. Learn the mapping again with the command that builds this image"
    )
    return [undecided("image's regions", f"{len(places):,} bytes unknown", problem)]


def _check_read_back(image: CompiledImage, main: Region, network: Network, chip: Chip, weight_bits: Array) -> Check:
    """Biases, scales, headers and padding must read back too, and no conversion moves them out of a stuck bit's way.

    The weights are checked by their values instead, since a code of sign and magnitude has two forms of zero.
    """
    mapping, faultmap, size = chip.mapping, chip.faultmap, len(main.content)
    base, loaded = mapping.image_base, main.present.copy()
    weight_bits = np.pad(weight_bits[:size], (0, max(size - len(weight_bits), 0)))
    if mapping.weights_only:
        has_weights = weight_bits > 0  # the whole byte counts, since the hardware may use its other bits
        for span in mapping.float_spans(network.weights, chip.protect).values():
            has_weights[span.start - base : span.stop - base] = True
        loaded &= has_weights
    end = size - int(loaded[::-1].argmax()) if loaded.any() else 0
    if base + end > faultmap.stuck0.size:
        raise InputError(
            f"The image {image.name} reaches byte {base + end:,}, but the fault map covers only {faultmap.stuck0.size:,}."
            " Give the map of the whole memory that the image is loaded into."
        )
    memory = _in_faulty_memory(image, main, chip)
    checked_bits = np.where(memory.present & (not mapping.weights_only), np.uint8(255), np.uint8(0))
    checked_bits[base : base + end] = ~weight_bits[:end] * loaded[:end]
    count = loaded.sum() if mapping.weights_only else memory.present.sum()
    stuck0, stuck1 = faultmap.stuck0.ravel(), faultmap.stuck1.ravel()
    places = np.flatnonzero((memory.content & stuck0 | ~memory.content & stuck1) & checked_bits)
    changed, problem = len(places), ""
    if changed:
        row, column = divmod(int(places[0]), faultmap.shape[1])
        problem = (
            f"this chip changes {changed:,} bytes of the image outside the weights, the first being byte {places[0]:,}"
            f" (row {row}, column {column})"
        )
    name = "weights' bytes read back" if mapping.weights_only else "rest of the image reads back"
    return decided(name, f"{changed:,} of {count:,} bytes change on this chip", "none may change", problem, changed)
