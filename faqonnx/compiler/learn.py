"""Learning where a compiler puts each weight, from the images that it makes of copies of a model with other weights."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike, check_output
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.base.weight import structure_digest
from faqonnx.chip.mapping.layout import Layout
from faqonnx.chip.mapping.mapping import FORMAT_VERSION, Mapping
from faqonnx.compiler.accounting import Accounting
from faqonnx.compiler.command import DEFAULT_TIMEOUT, Compiler
from faqonnx.compiler.mapping_file import MappingFile
from faqonnx.compiler.search import Search, bits_needed
from faqonnx.compiler.trials import Trials
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.weights.network import Network, find_network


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
    derived_bytes: int  # that vary with the weights or constants in no known form, such as a checksum
    constants: int  # tensors whose addresses were found
    load_address: int | None  # None for a raw image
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
    timeout: float = DEFAULT_TIMEOUT,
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
        accounting = Accounting(network, trials)
        search = Search(network, trials, file, accounting)
        search.run()
        image, derived_bytes = accounting.finish(search.weight_bits)
    file.write(network.weights, image)
    placed = [rule["fields"] for rule in file.rules.values() if "fields" in rule]
    return Learning(
        mapping=Mapping.load(file.path),
        output=file.path,
        compilations=trials.compilations,
        layers=len(placed),
        irregular_layers=sum(any("table" in each for each in fields) for fields in placed),
        forms=list(dict.fromkeys(search.forms.values())),
        image_bytes=image.length,
        weight_bytes=int(np.count_nonzero((search.weight_bits | search.float_bytes)[: image.length])),
        derived_bytes=derived_bytes,
        constants=len({each.of for each in image.values if each.form == "constant"}),
        load_address=image.address,
        absent_layers=[name for name, rule in file.rules.items() if rule.get("protected") and "floats" not in rule],
        stored_as_floats=[name for name, rule in file.rules.items() if "floats" in rule],
        float_layers=network.float_layers,
    )


def _require_width(network: Network, bits: int | None) -> None:
    for layer in network.layers if bits else []:
        if not bits_needed(layer) <= (bits or 0) <= layer.weight.format.bits:
            raise InputError(
                f"Layer {layer.name} needs {bits_needed(layer)} bits, and its tensor has {layer.weight.format.bits}."
                " Give --bits within that, or leave it out."
            )
