"""Learning where a compiler puts each weight, from the images that it makes of copies of a model with other weights."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from faqonnx.base.errors import InputError, listing
from faqonnx.base.files import PathLike, check_output
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.base.weight import Array, NumberFormat, Weight, structure_digest
from faqonnx.chip.mapping.layout import Layout
from faqonnx.chip.mapping.mapping import FORMAT_VERSION, Mapping
from faqonnx.compiler.command import Compiler
from faqonnx.compiler.found import Found
from faqonnx.compiler.mapping_file import MappingFile
from faqonnx.compiler.single_bits import BitSearch
from faqonnx.compiler.trials import FIRST_TRIALS, HALF_SIZE, REAL, WITH_METADATA, Trials
from faqonnx.compiler.whole_bytes import ByteIndex
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network, find_network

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


@dataclass(frozen=True)
class Learning(Result):
    """A learned mapping, and what was found in the image."""

    mapping: Mapping = field(repr=False)
    output: Path
    compilations: int
    layers: int  # that were found as integers
    irregular_layers: int  # those of them that need a table of addresses
    forms: list[str]  # in which they are stored, in words
    image_bytes: int
    weight_bytes: int
    derived_bytes: int  # that vary between compilations but are no weights, such as sums and checksums
    absent_layers: list[str]
    stored_as_floats: list[str]  # quantized layers that the compiler dequantizes
    float_layers: list[str]  # layers that the model itself has as floats


@public()
def learn_mapping(
    model: ModelSource,
    compile: str,
    output: PathLike,
    *,
    section: str | None = None,
    weights_only: bool = False,
    base: int = 0,
    bits: int | None = None,
    timeout: float = 600,
    force: bool = False,
    progress: Progress = silent,
) -> Learning:
    """Write the mapping of the compiler that `compile` runs. The real model is among the trials, so it confirms it.

    The image's first byte lies at `base` in the fault map. With `weights_only`, only its weights lie in the faulty
    memory. `bits` is the width at which the compiler stores weights, if that is less than their tensors' own.
    """
    network, compiler = find_network(Model.load(model)), Compiler(compile, section, timeout)
    network.require_weights()
    Layout(base=base, bits=bits)  # refuses values that no mapping takes
    _require_width(network, bits)
    given = {"section": section, "weights_only": weights_only, "base": base, "bits": bits}
    keys = {"version": FORMAT_VERSION, "structure": structure_digest(network.weights)}
    file = MappingFile(Path(output), keys | {key: value for key, value in given.items() if value})
    for path in (file.path, file.tables_path):
        check_output(path, force=force, inputs=network.model.files)
    with tempfile.TemporaryDirectory(prefix="faqonnx-") as folder:
        trials = Trials(network.model, compiler, bits, Path(folder), progress)
        trials.add_first()
        search = _Search(network, trials, file)
        search.run()
    file.write(network.weights)
    placed = [rule["fields"] for rule in file.rules.values() if "fields" in rule]
    return Learning(
        mapping=Mapping.load(file.path),
        output=file.path,
        compilations=len(trials.sizes),
        layers=len(placed),
        irregular_layers=sum(any("table" in each for each in fields) for fields in placed),
        forms=list(dict.fromkeys(search.forms.values())),
        image_bytes=trials.sizes[REAL],
        weight_bytes=int(search.is_weight.sum()),
        derived_bytes=search.unexplained,
        absent_layers=[name for name, rule in file.rules.items() if rule.keys() == {"protected"}],
        stored_as_floats=[name for name, rule in file.rules.items() if "floats" in rule],
        float_layers=network.float_layers,
    )


class _Search:
    """Accounts for every layer, and for every byte of the image that changes with the weights."""

    def __init__(self, network: Network, trials: Trials, file: MappingFile) -> None:
        self._layers, self._trials, self._file = network.layers, trials, file
        self.is_weight = np.zeros(trials.image_size, bool)
        self.forms: dict[str, str] = {}
        self._varying: Array = np.zeros_like(self.is_weight)

    def run(self) -> None:
        self._search_bytes()
        # Too many unexplained bytes may be further bits of the layers that were found, such as an extended sign.
        all_integers = [layer for layer in self._layers if layer.name in self.forms]
        if doubtful := self._missing or (all_integers if self._too_much_derived else []):
            self._search_bits(doubtful)
        if self._missing:
            raise InputError(
                f"The weights of {_names(self._missing)} have no fixed bits in the image. The compiler may compress,"
                f" requantize or transform them, or move them by their values. Turn that off.{self._hint}"
            )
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

    @property
    def unexplained(self) -> int:
        return int(np.count_nonzero(self._varying & ~self.is_weight))

    def _search_bytes(self) -> None:
        self._trials.progress("Finding the weights", 0, None)
        index = ByteIndex(self._trials)
        self._varying = index.varying
        for layer in self._layers:
            if found := index.find(layer.weight):
                self._note(layer.weight, found)
            elif (floats := index.find_floats(layer)) is not None:
                self.is_weight[floats] = True
                self._file.rules[layer.name] = {"protected": True, "floats": [int(floats.min()), int(floats.max()) + 1]}
        sizes = [self._trials.sizes[trial] for trial in FIRST_TRIALS if trial != WITH_METADATA]
        if self._missing and min(sizes) < max(sizes):
            raise InputError(
                f"The image has from {min(sizes):,} to {max(sizes):,} bytes, by the values of the weights. So the compiler"
                f" compresses or merges them, and those of {_names(self._missing)} have no fixed place. Turn that off."
            )
        for trial, cause in _CAUSES.items():
            if spoiled := [layer for layer in self._missing if index.matches_from(layer.weight, trial + 1)]:
                raise InputError(f"The compiler {cause.format(_names(spoiled))}")
        self._note_absent(self.unexplained)

    def _search_bits(self, layers: list[Layer]) -> None:
        shared = {layer.name for layer in layers if layer.storage.is_shared}
        search = BitSearch(self._trials, [layer.weight for layer in layers], shared)
        for done, layer in enumerate(layers):
            self._trials.progress("Finding the bits", done, len(layers))
            if found := search.find(layer.weight):
                self._note(layer.weight, found)
        self._note_absent(int(np.count_nonzero(search.varying & ~self.is_weight[: len(search.varying)])))

    def _note(self, weight: Weight, found: Found) -> None:
        self._file.add(weight, found)
        for run in found.runs:
            for bit in {0, run.width // 2, run.width - 1}:  # a run touches three bytes at the most
                self.is_weight[run.addresses + np.uint32(bit) >> 3] = True
        copies = sum(run.low == 0 for run in found.runs)
        pieces = len({run.low for run in found.runs})
        traits = [
            str(found.format),
            "inverted" if any(run.inverted for run in found.runs) else "",
            f"in {pieces} pieces" if pieces > 1 else "",
            f"{copies} copies" if copies > 1 else "",
        ]
        self.forms[weight.name] = ", ".join(filter(None, traits))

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
        needed = max(_bits_needed(layer) for layer in self._missing)
        narrower = needed < min(self._trials.format(layer.weight).bits for layer in self._missing) - 1
        return f" These weights fit into {needed} bits: if the compiler packs them so, give --bits." if narrower else ""


def _require_width(network: Network, bits: int | None) -> None:
    for layer in network.layers if bits else []:
        if not _bits_needed(layer) <= (bits or 0) <= layer.weight.format.bits:
            raise InputError(
                f"Layer {layer.name} needs {_bits_needed(layer)} bits, and its tensor has {layer.weight.format.bits}."
                " Give --bits within that, or leave it out."
            )


def _bits_needed(layer: Layer) -> int:
    codes = layer.codes()
    return NumberFormat.narrowest(int(codes.min()), int(codes.max()), layer.weight.format.signed).bits


def _names(layers: list[Layer]) -> str:
    return listing([layer.name for layer in layers])
