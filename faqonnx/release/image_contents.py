"""Whether an image is the model's own in all but the weights: its address, its length, and each other byte."""

from dataclasses import replace

import numpy as np

from faqonnx.base.errors import listing
from faqonnx.base.weight import Array
from faqonnx.chip.compiled import CompiledImage, Region
from faqonnx.chip.mapping.image_keys import ImageKeys, RegionKeys, StoredValues, fixed_digest, unpack_ranges
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.mapping.placement import Placement
from faqonnx.compiler.values import expected_bytes, unvaried_digest
from faqonnx.graph.weights.network import Network
from faqonnx.release.checks import Check, decided, undecided

_REST = "rest of the image is the model's"
_COMPILE = "add --compile, to compare the image with a new one"
_SHIFTS = range(-128, 129)  # by which alignment may move what lies beside the metadata
_ROOM_FOR_ENTRY = 128  # the bytes that a file format may spend on an entry of metadata, besides its text


_IRREPRODUCIBLE = undecided(
    _REST,
    "differs with each build",
    "the compiler makes another image of the same file each time, so this one cannot be compared. Make its builds"
    " reproducible and learn the mapping again, or use `faqonnx fleet --compile`, which judges the image that it makes",
)


def check_address(image: CompiledImage, main: Region, mapping: Mapping) -> list[Check]:
    """A raw file names no address, so it is loaded at the mapping's `base` on the user's word."""
    name, found = "image's load address", main.address
    if found is None:
        return []
    wanted = mapping.image.address if mapping.image else None
    if wanted is None and found != mapping.image_base:
        problem = (
            f"the image loads at {found:#x}, and the mapping {mapping.name} does not say which address its base stands"
            " for. Learn it again from such a file, or give it `address` under [image]"
        )
        return [undecided(name, f"{found:#x}", problem)]
    wanted = found if wanted is None else wanted
    problem = f"the image loads at {found:#x}, but the mapping is for one that loads at {wanted:#x}"
    return [decided(name, f"{found:#x}", f"{wanted:#x}", "" if found == wanted else problem)]


def check_learned(image: CompiledImage, keys: ImageKeys, network: Network, weight_bits: Array) -> list[Check]:
    """Compare the image with what learning recorded of the compiler's."""
    aligned = keys.align(image)
    values, value_bytes = _check_values(aligned, keys, network)
    length = _check_length(image, keys, network)
    if not length.passed:  # nothing else is then sure to be in its place
        return [length, values]
    incidental = unpack_ranges(keys.incidental, len(weight_bits))
    rest_bits = np.where(value_bytes | incidental, np.uint8(0), ~weight_bits)
    unvarying = incidental | (rest_bits == 255) & ~unpack_ranges(keys.derived, len(weight_bits))
    # A raw file cannot hold another memory. It need not, if nothing in that varies with the model.
    regions = [
        (region, part)
        for region, part in keys.regions
        if region is keys or aligned.address is not None or not unvarying[part].all()
    ]
    if image.rebuilt:
        wanted = np.zeros_like(rest_bits)
        for _, part in regions:
            wanted[part] = np.where(incidental[part], np.uint8(0), ~weight_bits[part])
        for checksum in keys.checksums:  # it has been computed, and may cover a time stamp
            wanted[checksum.place] = 0
        grown = replace(keys, length=len(keys.main_region(image).content))
        rest = _check_rebuilt(grown.align(image), grown.align(image.rebuilt), keys.stretch(image, wanted))
        return [length, values, _IRREPRODUCIBLE if keys.irreproducible and not rest.passed else rest]
    if keys.irreproducible:
        return [length, values, _IRREPRODUCIBLE]
    added = len(keys.main_region(image).content) - keys.length
    rest = _check_fixed(aligned, keys, regions, network, rest_bits, added)
    elsewhere = sum(int(region.present.sum()) for region in image.regions) - int(aligned.present.sum()) - added
    if rest.passed and elsewhere > 0:
        rest = replace(rest, figure=f"{rest.figure}; {elsewhere:,} for other memories are no part of the learned image")
    return [length, values, rest]


def check_unlearned(image: CompiledImage, mapping: Mapping, placed: dict[str, Placement], weight_bits: Array) -> Check:
    """A mapping that only places the weights proves an image that has nothing else, or that was compiled again."""
    keys = mapping.image or ImageKeys()
    main, known = keys.main_region(image), weight_bits > 0
    if image.rebuilt:
        return _check_rebuilt(_all_regions(image), _all_regions(image.rebuilt), np.array(255, np.uint8))
    for extent in (placement.extent for placement in placed.values()):
        if extent and not extent.banks:  # a layer's padding, which adds nothing to its sums if it is zero
            part = slice(max(extent.start - mapping.image_base, 0), max(extent.stop - mapping.image_base, 0))
            known[part] |= main.content[part] == 0
    count = int(_all_regions(image).present.sum() - (main.present & known).sum())
    if mapping.is_learned:
        problem = f"the mapping {mapping.name} records neither the image's length nor its other bytes. Learn it again"
    elif count:
        problem = (
            f"the mapping {mapping.name} does not say what {count:,} bytes of the image are, such as scales and biases."
            f" Use `faqonnx mapping learn`, or {_COMPILE}"
        )
    else:
        return decided(_REST, "it has only weights", "none may differ", "")
    return undecided(_REST, f"{count:,} bytes unknown", problem)


def _check_length(image: CompiledImage, keys: ImageKeys, network: Network) -> Check:
    """An image that holds the model's metadata is longer by about the record of the conversion."""
    name, content = "image's length", keys.main_region(image).content
    texts = [entry.value.encode() for entry in network.model.proto.metadata_props]
    shortest = longest = keys.length
    if keys.tail is not None and image.rebuilt:
        shortest = longest = len(keys.main_region(image.rebuilt).content)
    elif keys.tail is not None:
        longest += sum(2 * len(text) + _ROOM_FOR_ENTRY for text in texts)
    figure, limit = f"{len(content):,} bytes", f"{shortest:,}" + f" to {longest:,}" * (longest > shortest)
    problem = "" if shortest <= len(content) <= longest else f"the image has {figure}, but the compiler's has {limit}"
    return decided(name, figure, limit, problem)


def _check_values(image: Region, keys: ImageKeys, network: Network) -> tuple[Check, Array]:
    """Also return whether each byte is part of a value."""
    # A model that lacks a tensor is not the one that was learned, which the check of the rest reports.
    expected, value_bytes = expected_bytes(network, keys.values), np.zeros(len(image.content), bool)

    def is_there(stored: StoredValues, shift: int) -> bool:
        places = (stored.places(len(expected[stored])) + shift).clip(0, len(value_bytes) - 1)
        return bool(image.present[places].all()) and np.array_equal(image.content[places], expected[stored])

    moving = [stored for stored in expected if stored.moves]
    shift = next((shift for shift in _SHIFTS if all(is_there(stored, shift) for stored in moving)), 0)
    wrong = [
        stored.of if stored.form == "constant" else f"{stored.of} ({stored.form.replace('_', ' ')})"
        for stored in expected
        if not is_there(stored, shift * stored.moves)
    ]
    for stored, values in expected.items():
        value_bytes[stored.places(len(values)).clip(0, len(value_bytes) - 1)] = True
    for checksum in keys.checksums:
        value_bytes[checksum.place] = True
        wrong += [] if checksum.holds(image.content) else ["checksum"]
    problem = f"the image lacks this model's {listing(wrong)} where the compiler puts them" if wrong else ""
    figure = f"{len(wrong):,} of {len(keys.values) + len(keys.checksums):,} differ"
    return decided("image holds the scales and biases", figure, "none may differ", problem), value_bytes


def _check_fixed(
    image: Region,
    keys: ImageKeys,
    regions: list[tuple[RegionKeys, slice]],
    network: Network,
    rest_bits: Array,
    added: int,
) -> Check:
    """The bytes that never varied must be as they were. Those that vary in an unknown way cannot be compared.

    Nor can the bytes that were `added` for the model's metadata.
    """
    if unvaried_digest(network.model, keys.constants) != keys.model_sha256:
        problem = (
            "the model has other nodes or constants than the one that the mapping was learned from, so the rest of its"
            f" image is not known. Learn it again from this model's original, or {_COMPILE}"
        )
        return undecided(_REST, "not known for this model", problem)
    derived, incidental = (unpack_ranges(each, len(rest_bits)) for each in (keys.derived, keys.incidental))
    fixed_bits, compared = np.where(derived, np.uint8(0), rest_bits), 0
    for region, part in regions:
        is_whole = (image.present[part] | incidental[part]).all()
        if not is_whole or fixed_digest(image.content[part], fixed_bits[part]) != region.sha256:
            where = "" if region.address is None else f" at {region.address:#x}"
            problem = (
                f"the image{where} {'differs in' if is_whole else 'lacks'} bytes that never varied in learning, such as"
                " headers and code. If the compiler or the firmware has changed, learn the mapping again"
            )
            return decided(_REST, "fixed bytes differ", "none may differ", problem)
        compared += int(np.count_nonzero(fixed_bits[part]))
    if count := int(derived.sum()) + added:
        problem = (
            f"{count:,} bytes of the image follow from the model in no known form, so they may be stale: {_COMPILE}"
        )
        return undecided(_REST, f"{count:,} derived bytes unknown", problem)
    free = int(np.count_nonzero(incidental & image.present))
    figure = f"{compared:,} fixed bytes are equal" + f"; {free:,} vary with the build" * (free > 0)
    return decided(_REST, figure, "none may differ", "")


def _check_rebuilt(image: Region, rebuilt: Region, rest_bits: Array) -> Check:
    if len(image.content) != len(rebuilt.content):
        problem = f"the image has {len(image.content):,} bytes, but the compiler's has {len(rebuilt.content):,}"
        return decided(_REST, "lengths differ", "none may differ", problem)
    differing = np.flatnonzero(
        np.where(image.present, image.content ^ rebuilt.content, 255) * rebuilt.present & rest_bits
    )
    problem = ""
    if len(differing):
        problem = f"the image differs from a new one of this model, first in its byte {differing[0]:,}"
    return decided(_REST, f"{len(differing):,} bytes differ from a new image", "none may differ", problem)


def _all_regions(image: CompiledImage) -> Region:
    contents, present = zip(*((region.content, region.present) for region in image.regions), strict=True)
    return Region(None, np.concatenate(contents), np.concatenate(present))
