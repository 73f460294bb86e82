"""The checks of a compiled image: it holds the model's weights, and the chip changes nothing else in it."""

import numpy as np

from faqonnx.base.errors import InputError, listing
from faqonnx.base.weight import Array, blocks
from faqonnx.chip.chip import Chip
from faqonnx.chip.compiled import CompiledImage
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.image import BufferImage
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.mapping.placement import Placement, take_turns
from faqonnx.compiler.constants import missing_constants
from faqonnx.graph.weights.network import Network
from faqonnx.release.checks import Check


def check_image(image: CompiledImage, network: Network, chip: Chip) -> list[Check]:
    """The image's first byte lies at the mapping's `base`. All of it lies in the faulty memory, unless `weights_only`."""
    mapping, placed, capacity = chip.mapping, chip.place(network.weights), chip.faultmap.stuck0.size
    if not all(placement.holds_bytes for placement in placed.values()):
        raise InputError(
            f"The memory of the mapping {mapping.name} holds levels or check bits, which no compiled image has. Compare a dump"
            " of it with `faqonnx inspect --dump`."
        )
    if take_turns(placed.values()) or any(placement.fills().any() for placement in placed.values()):
        raise InputError(
            f"In the mapping {mapping.name}, weights take turns in the same bytes, so it describes no image."
            " Give a mapping with a place of its own for every weight: `faqonnx mapping learn` finds the compiler's."
        )
    base, end = mapping.image_base, mapping.image_base + len(image.content)
    floats = mapping.float_spans(network.weights, chip.protect).values()
    if (needed := max((span.stop for span in floats), default=0) if mapping.weights_only else end) > capacity:
        raise InputError(
            f"The image {image.name} reaches byte {needed:,}, but the fault map covers only {capacity:,}."
            " Give the map of the whole memory that the image is loaded into."
        )
    content, loaded = np.zeros(capacity, np.uint8), np.zeros(capacity, bool)
    content[base:end], loaded[base:end] = (each[: max(capacity - base, 0)] for each in (image.content, image.present))
    holds, weight_bits = _check_weights(content, loaded, network, placed)
    if mapping.weights_only:
        has_weights = weight_bits > 0  # the whole byte counts, since the hardware may use its other bits
        for span in floats:
            has_weights[span] = True
        loaded &= has_weights
    name = "weights' bytes read back" if mapping.weights_only else "rest of the image reads back"
    constants = [_check_constants(image, network, names)] if (names := mapping.keys.get("constants")) else []
    return [holds, *constants, _check_bytes(name, content, loaded, chip.faultmap, weight_bits)]


def check_without_image(network: Network, chip: Chip) -> list[Check]:
    """Layers that the compiler stores as floats lie in the faulty memory too, and only the image shows their bits."""
    stuck0, stuck1 = chip.faultmap.stuck0.ravel(), chip.faultmap.stuck1.ravel()
    spans = chip.mapping.float_spans(network.weights, chip.protect)
    at_risk = [name for name, span in spans.items() if span.stop > len(stuck0) or (stuck0[span] | stuck1[span]).any()]
    check = Check(
        name="layers stored as floats",
        passed=False,
        undecided=True,
        figure=f"{len(at_risk):,} may meet a stuck bit",
        limit="none may change",
        problem=f"the compiler stores {listing(at_risk)} as floats, which may meet stuck bits. Give the compiled image,"
        " or --protect them if they are loaded into fault-free memory",
    )
    return [check] if at_risk else []


def image_notes(mapping: Mapping, option: str, *, checked: bool) -> list[str]:
    """What a result must say if its mapping came from a compiler. `option` is the one by which an image is checked."""
    if checked:
        derived = mapping.keys.get("derived_bytes", 0)
        among = f", among them {derived:,} bytes that vary with the weights, such as sums," if derived else ""
        note = (
            f"The mapping is for weights only, so the image's other bytes{among} are taken to lie in fault-free memory."
        )
        uncompared = "The image's scales and biases were not compared with the model's, only its weights."
        return [note] * mapping.weights_only + [uncompared] * ("constants" not in mapping.keys)
    rest = "" if mapping.weights_only else ", or whether a stuck bit hits the rest of it"
    note = f"The compiled image was not checked ({option}), so it is not known whether it holds these weights{rest}."
    return [note] if mapping.is_learned else []


def _check_weights(
    content: Array, loaded: Array, network: Network, placed: dict[str, Placement]
) -> tuple[Check, Array]:
    """Also return the bits of each byte that belong to weights."""
    weight_bits, first, different = np.zeros(len(content), np.uint8), "", 0
    for layer in network.layers:
        if placement := placed.get(layer.name):
            codes = layer.codes()
            for filters in blocks(*codes.shape):
                expected = BufferImage.of(placement, codes, filters)
                np.bitwise_or.at(weight_bits, expected.addresses, expected.masks)
                missing = ~loaded[expected.addresses] & (expected.masks > 0)
                wrong = missing | ((content[expected.addresses] ^ expected.values) & expected.masks > 0)
                different += int(wrong.any(0).sum())
                if wrong.any() and not first:
                    first = f"the first in layer {layer.name}, at byte {expected.addresses.flat[wrong.argmax()]:,}"
    problem = f"{different:,} of the model's weights are not in the image where the mapping puts them, {first}"
    return Check(
        name="image holds the weights",
        passed=not different,
        figure=f"{different:,} differ",
        limit="none may differ",
        value=different,
        problem=problem if different else "",
    ), weight_bits


def _check_constants(image: CompiledImage, network: Network, names: list[str]) -> Check:
    missing = missing_constants(image.content.tobytes(), network, names)
    return Check(
        name="image holds the scales and biases",
        passed=not missing,
        figure=f"{len(missing):,} of {len(names):,} tensors differ",
        limit="none may differ",
        value=len(missing),
        problem=f"the image lacks this model's {listing(missing)}, so it is not compiled from it" if missing else "",
    )


def _check_bytes(name: str, content: Array, loaded: Array, faultmap: FaultMap, weight_bits: Array) -> Check:
    """Biases, scales, headers and padding must read back too, and no conversion moves them out of a stuck bit's way.

    The weights are checked by their values instead, since a code of sign and magnitude has two forms of zero.
    """
    stuck0, stuck1 = faultmap.stuck0.ravel(), faultmap.stuck1.ravel()
    places = np.flatnonzero((content & stuck0 | ~content & stuck1) * loaded & ~weight_bits)
    changed, problem = len(places), ""
    if changed:
        row, column = divmod(int(places[0]), faultmap.shape[1])
        problem = (
            f"this chip changes {changed:,} bytes of the image outside the weights, the first being byte {places[0]:,}"
            f" (row {row}, column {column})"
        )
    return Check(
        name=name,
        passed=not changed,
        figure=f"{changed:,} of {int(loaded.sum()):,} bytes change on this chip",
        limit="none may change",
        value=changed,
        problem=problem,
    )
