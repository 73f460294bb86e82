"""Accounting for every layer, and for every bit of the images that changes with the weights."""

import numpy as np

from faqonnx.base.errors import InputError, listing
from faqonnx.base.weight import Array, NumberFormat
from faqonnx.compiler.accounting import Accounting
from faqonnx.compiler.found import Found
from faqonnx.compiler.mapping_file import MappingFile
from faqonnx.compiler.single_bits import BitSearch
from faqonnx.compiler.trials import FIRST_TRIALS, HALF_SIZE, PLAIN_TRIALS, REAL, WITH_METADATA, Trials
from faqonnx.compiler.whole_bytes import ByteSearch
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network

_DERIVED_IN_ALL, _DERIVED_PER_FILTER, _DERIVED_PER_BLOCK = 256, 16, 4  # bytes that sums and checksums may take
# What it means if a layer is found once this trial, and those before it, are left out.
_CAUSES = {
    REAL: "puts the real weights of {} elsewhere than random ones, or changes them. So it requantizes, merges, skips"
    " or moves weights by their values. Turn that off.",
    HALF_SIZE: "requantizes {}: it changes weights by the size of the largest, and would undo a conversion. Have it"
    " keep the model's own codes and scales.",
    WITH_METADATA: "moves {} by the length of the model's metadata, where each conversion writes its record. Have the"
    " command drop metadata_props before it compiles.",
}


class Search:
    """Fills in a mapping file's rules, or raises InputError with the reason why no mapping describes the compiler."""

    def __init__(self, network: Network, trials: Trials, file: MappingFile, accounting: Accounting) -> None:
        self._layers, self._trials, self._file, self._accounting = network.layers, trials, file, accounting
        self.weight_bits = np.zeros(trials.image_size, np.uint8)  # of the layers that are stored as integers
        self.float_bytes = np.zeros(trials.image_size, bool)
        self._spans: dict[str, tuple[int, int]] = {}  # the first and the last byte of each such layer
        self.forms: dict[str, str] = {}
        self._varying = trials.varying_bits(PLAIN_TRIALS)[: trials.image_size]

    def run(self) -> None:
        self._search_bytes()
        if self._missing:
            self._search_bits(self._missing)
        if self._missing:
            raise InputError(
                f"The weights of {_names(self._missing)} have no fixed bits in the image. The compiler may compress,"
                f" requantize, offset or transform them, or move them by their values. Turn that off.{self._hint}"
            )
        self._accounting.find_layer_values(self._varying & ~self.weight_bits)
        # Unexplained bytes may be further bits of a layer that was found, such as an extended sign.
        room = np.inf if self._too_much_derived else 2 * self.unexplained  # a sign may not have varied
        if incomplete := [layer for layer in self._layers if layer.name in self.forms and layer.weight.size <= room]:
            self._search_bits(incomplete)
        if self._too_much_derived:
            raise InputError(
                f"{self.unexplained:,} further bytes of the image change with the weights, too many for sums. It may hold"
                " a second copy in an unknown form. Compile without that copy."
            )
        if not self.forms:
            raise InputError(
                "The image holds no layer as integers: the compiler leaves them out or stores them as floats. Give the"
                " file or --section that has the weights, and have the compiler keep them quantized."
            )
        self._note_other_regions()

    @property
    def unexplained(self) -> int:
        return int(np.count_nonzero(self._varying & self._open_bits))

    @property
    def _open_bits(self) -> Array:
        taken = self.float_bytes | self._accounting.explained()[: len(self.float_bytes)]
        return np.where(taken, np.uint8(0), ~self.weight_bits)

    def _search_bytes(self) -> None:
        self._trials.progress("Finding the weights", 0, None)
        search = ByteSearch(self._trials, FIRST_TRIALS, self._varying)
        for layer in self._layers:
            if found := search.find(layer.weight):
                self._note(layer, found)
        # A small layer's second copy could pass for sums, so each form that a compiler is likely to give it is tried.
        others = int(np.count_nonzero(self._varying & ~self.weight_bits))
        for layer in (layer for layer in self._layers if layer.weight.size <= others):
            if (floats := search.find_floats(layer)) is not None:
                self.float_bytes[floats] = True
                rule = self._file.rules.setdefault(layer.name, {"protected": True})
                rule["floats"] = [int(floats.min()), int(floats.max()) + 1]
            if search.has_shifted(layer):
                raise InputError(
                    f"The compiler stores {layer.name} negated, or less its zero point, which no mapping describes."
                    " Turn that off, or quantize the weights symmetrically."
                )
        sizes = [self._trials.sizes[trial] for trial in FIRST_TRIALS if trial != WITH_METADATA]
        if self._missing and min(sizes) < max(sizes):
            raise InputError(
                f"The image has from {min(sizes):,} to {max(sizes):,} bytes, by the values of the weights. So the compiler"
                f" compresses or merges them, and those of {_names(self._missing)} have no fixed place. Turn that off."
            )
        for trial, cause in _CAUSES.items():
            search = ByteSearch(self._trials, FIRST_TRIALS[trial + 1 :], self._varying & ~self.weight_bits)
            if affected := [layer for layer in self._missing if search.finds_most(layer.weight)]:
                raise InputError(f"The compiler {cause.format(_names(affected))}")
        self._note_absent(int(np.count_nonzero((self._varying & ~self.weight_bits > 0) & ~self.float_bytes)))

    def _search_bits(self, layers: list[Layer]) -> None:
        shared = {layer.name for layer in layers if layer.storage.is_shared}
        search = BitSearch(self._trials, [layer.weight for layer in layers], shared, self._open_bits)
        for done, layer in enumerate(layers):
            self._trials.progress("Finding the bits", done, len(layers))
            if found := search.find(layer.weight):
                self._note(layer, found)
        open_bits = self._open_bits
        self._note_absent(int(np.count_nonzero(search.varying & open_bits[: len(search.varying)])))
        for layer in layers:
            if layer.name in self.forms and search.has_unknown_copy(layer.weight, open_bits):
                raise InputError(
                    f"The image holds a second copy of {layer.name} in an unknown form. Compile without it."
                )

    def _note(self, layer: Layer, found: Found) -> None:
        weight, format = layer.weight, found.format
        if (copies := found.copies) is None:
            raise InputError(f"The image holds a second copy of {weight.name} in an unknown form. Compile without it.")
        # No trial has the lowest code, which some compilers clip, unless the real model does. Narrow weights need it.
        untried = format.bits >= 8 and self._trials.codes[REAL][weight.name].min() > format.middle - format.sign_bit
        self._file.add(weight, found, symmetric=bool(untried))
        for run in found.runs:
            masks = (1 << run.width) - 1 << (run.addresses & 7)
            for byte in range(int(masks.max()).bit_length() + 7 >> 3):
                places = np.minimum((run.addresses >> 3) + byte, len(self.weight_bits) - 1)
                np.bitwise_or.at(self.weight_bits, places, (masks >> 8 * byte).astype(np.uint8))
        ends = [int(extreme(run.addresses)) >> 3 for run in found.runs for extreme in (np.min, np.max)]
        self._spans[weight.name] = min(ends), max(ends)
        self._note_zero_extension(weight.name, found)
        pieces = len({run.low for run in found.runs})
        traits = [
            str(found.format),
            "inverted" if any(run.inverted for run in found.runs) else "",
            f"in {pieces} pieces" if pieces > 1 else "",
            f"{copies} copies" if copies > 1 else "",
        ]
        self.forms[weight.name] = ", ".join(filter(None, traits))

    def _note_zero_extension(self, name: str, found: Found) -> None:
        """Unsigned weights in wider words have high bytes that never vary. Like floats, those must read back as they are."""
        if found.format.signed and found.format.encoding != "offset_binary":
            return
        first, last = self._spans[name]
        step = int(np.gcd.reduce([np.gcd.reduce((run.addresses >> 3) - first) for run in found.runs]))
        if step in (2, 4) and not self._varying[first + 1 : last : step].any():
            span = [max(first - step + 1, 0), last + step]
            self._file.rules[name].setdefault("floats", span)

    def _note_other_regions(self) -> None:
        """What lies in another memory or section than the faulty one is protected."""
        length = self._trials.keys.length
        for name, rule in self._file.rules.items():
            if rule.get("floats", [0])[0] >= length:
                del rule["floats"]
            first, last = self._spans.get(name, (0, 0))
            if first < length <= last:
                raise InputError(f"Layer {name} lies in two memories or sections. Link all of it into one.")
            rule |= {"protected": True} if first >= length else {}
        if all(self._spans[name][0] >= length for name in self.forms):
            raise InputError("The weights lie in another section of the ELF file. Name that one with --section.")

    def _note_absent(self, unexplained: int) -> None:
        """A layer cannot hide in bytes that have less than a bit for each of its weights."""
        for layer in self._missing:
            if 8 * unexplained < layer.weight.size:
                self._file.rules[layer.name] = {"protected": True}

    @property
    def _missing(self) -> list[Layer]:
        return [layer for layer in self._layers if layer.name not in self._file.rules]

    @property
    def _too_much_derived(self) -> bool:
        blocked = [layer for layer in self._layers if layer.storage.quant_params.block]
        blocks = sum(layer.weight.size // layer.storage.quant_params.block for layer in blocked)
        filters = sum(layer.weight.filters for layer in self._layers)
        return self.unexplained > _DERIVED_IN_ALL + _DERIVED_PER_FILTER * filters + _DERIVED_PER_BLOCK * blocks

    @property
    def _hint(self) -> str:
        needed = max(bits_needed(layer) for layer in self._missing)
        narrower = needed < min(self._trials.format(layer.weight).bits for layer in self._missing) - 1
        return f" These weights fit into {needed} bits: if the compiler packs them so, give --bits." if narrower else ""


def bits_needed(layer: Layer) -> int:
    codes = layer.codes()
    return NumberFormat.narrowest(int(codes.min()), int(codes.max()), layer.weight.format.signed).bits


def _names(layers: list[Layer]) -> str:
    return listing([layer.name for layer in layers])
