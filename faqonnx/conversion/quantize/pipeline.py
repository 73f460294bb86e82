"""From a float model to a quantized one: as QDQ or in blocks, for any chip or for one."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from faqonnx.base.errors import InputError, blame, listing
from faqonnx.base.files import PathLike
from faqonnx.base.options import public, require_unused
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.conversion.floats import FloatTwin
from faqonnx.conversion.options import ConversionOptions
from faqonnx.conversion.quantize.for_chip import convert_from_floats
from faqonnx.conversion.quantize.in_blocks import BLOCK_SIZES, quantized_in_blocks
from faqonnx.conversion.quantize.prepare import flattened
from faqonnx.conversion.quantize.schemes import Activations, quantized_as_qdq
from faqonnx.conversion.result import Conversion
from faqonnx.data.dataset import Dataset, DataSource
from faqonnx.data.options import DataOptions
from faqonnx.data.signature import Signature
from faqonnx.evaluation.comparison import Comparison
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.records.provenance import forget_conversion, is_hardened
from faqonnx.graph.weights.network import find_network


@dataclass(frozen=True)
class Quantization(Result):
    """A quantized model, and how close it stays to the float one."""

    model: Model = field(repr=False)
    bits: int  # of the layers' weights as they are stored; embeddings have 8
    activations: str  # those that are quantized: all, layer inputs, or none
    layers: int
    weights: int
    samples: int = 0
    sqnr_db: float | None = None  # of the worst output against the float model's; None if no output could be measured
    float_layers: list[str] = field(default_factory=list)
    output: Path | None = None
    notes: list[str] = field(default_factory=list)
    block: int | None = None
    likeness: Comparison | None = None  # to the float model, of a model in blocks or for one chip
    conversion: Conversion | None = None  # what was done for the chip, if one was given


@public(DataOptions, ConversionOptions)
def quantize(
    model: ModelSource,
    data: DataSource,
    output: PathLike | None = None,
    *,
    bits: int | None = None,
    block: int | None = None,
    per_channel: bool = True,
    activations: Activations | None = None,
    faultmap: FaultMap | PathLike | None = None,
    mapping: Mapping | PathLike | None = None,
    protect: str | Sequence[str] = (),
    force: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Quantization:
    """Make a QDQ model with signed weights of 8 or 4 bits and uint8 activations, whose ranges come from `data`.

    `activations` says which are quantized: "all", "layer-inputs", "equalized" or "none". By default they are as many
    as the model survives.

    With `block`, make MatMulNBits of 4 bits, or of 8 or 2, and float activations. With `faultmap`, choose the codes for
    that chip, as `convert` does with data, but from the float weights. The further `options` are those of `DataOptions`
    and `ConversionOptions`.

    The result is judged against the float model. If it is broken and cannot be mended, nothing is written.
    """
    bits, conversion_options = bits or (4 if block else 8), ConversionOptions.among(options)
    _require_scheme(bits, block, per_channel, activations)
    if faultmap is None and (mapping or protect or conversion_options != ConversionOptions()):
        raise InputError(
            "--mapping, --protect, --keep, --no-reorder and unknown_rate are for a chip, but there is none. Add --faultmap."
        )
    reading = DataOptions.among(options)
    require_unused(reading, only=("labels", "classes"), because="quantization reads no labels")
    chip = None if faultmap is None else Chip.load(faultmap, mapping, protect)
    given, dataset = Model.load(model), Dataset.open(data, reading).without_labels()
    dataset, path = dataset.tokenized_for(Signature.of(given)), None if output is None else Path(output)
    if path:
        given.check_output(path, force=force, inputs=[*dataset.files, *(chip.files if chip else [])])
    original = flattened(given)
    _require_float(original)
    if block:
        model, twin = quantized_in_blocks(original, bits, block), FloatTwin(original)
        result = _described(model, original, "none", block)
    else:
        # For a chip the activations are judged with 8-bit weights, since narrower ones are yet to be chosen.
        remedy = "Check that it runs on this data, or try --per-tensor."
        with (
            tempfile.TemporaryDirectory(prefix="faqonnx-") as folder,
            blame(f"onnxruntime cannot quantize {original.name}", remedy, Exception),
        ):
            best = quantized_as_qdq(
                original, dataset, activations, 8 if chip else bits, per_channel, Path(folder), progress
            )
            model = best.narrowed(bits, per_channel) if chip and bits < 8 else best.model
        result = _described(model, original, best.activations, block)
        result = replace(result, samples=best.samples, sqnr_db=best.sqnr_db, notes=[*result.notes, *best.notes])
    if chip:
        twin = twin if block else FloatTwin.of_qdq(model, best.source)
        conversion = convert_from_floats(model, twin, given, chip, dataset, conversion_options, path, progress)
        notes = [*chip.mapping.notes, *result.notes]
        return replace(_fitted(result, conversion), output=path, notes=notes, conversion=conversion)
    if block:  # the codes are fitted just the same, for a healthy chip
        healthy = Chip.load(FaultMap.healthy((1, 1)))
        result = _fitted(
            result, convert_from_floats(model, twin, original, healthy, dataset, ConversionOptions(), None, progress)
        )
        if result.likeness and result.likeness.is_far:
            raise InputError(
                f"{original.name} does not survive quantization to {bits} bits in blocks of {block}:"
                f" {result.likeness.in_words}. Nothing was written. Use more bits, or give more data."
            )
        forget_conversion(result.model)
    if path:
        result.model.save(path, force=force)
    return replace(result, output=path, notes=[*dataset.notes, *result.notes])


def _described(model: Model, original: Model, activations: Activations, block: int | None) -> Quantization:
    """Read the layers from the quantized model. It must have some, and all must be fit for conversion."""
    network = find_network(model)
    if network.refusals:
        raise network.refusals[0]
    if not network.layers:
        raise InputError(
            f"No layer of {original.name} can be quantized: {listing(network.float_layers)} would stay in float."
            " Export the model with standard operators, each of which reads its weights from an initializer."
        )
    inner = [layer.name for layer in network.layers if layer.scope.parent and not block]
    note = f"The inputs of {listing(inner)} stay in float, since ranges cannot be measured in an If, Loop or Scan."
    weights = [weight for weight in network.weights if weight.kind != "embedding"] or network.weights
    return Quantization(
        model=model,
        bits=max(weight.format.bits for weight in weights),
        activations=activations if activations in ("all", "none") else "layer inputs",
        layers=len(network.layers),
        weights=sum(weight.size for weight in network.weights),
        float_layers=network.float_layers,
        notes=[note] if inner else [],
        block=block,
    )


def _fitted(rounded: Quantization, conversion: Conversion) -> Quantization:
    """Put the fitted model in the place of the one whose weights were simply rounded."""
    held_back = conversion.held_back
    sqnr_db = held_back.sqnr_db if held_back else None
    return replace(rounded, model=conversion.model, samples=conversion.samples, sqnr_db=sqnr_db, likeness=held_back)


def _require_scheme(bits: int, block: int | None, per_channel: bool, activations: str | None) -> None:
    if bits not in (8, 4, *([2] if block else [])):
        raise InputError(f"Weights of {bits} bits cannot be made. Choose 8 or 4, or with --block also 2.")
    if block is not None and block not in BLOCK_SIZES:
        raise InputError(
            f"--block {block} is no size that onnxruntime takes. Give {listing(list(map(str, BLOCK_SIZES)))}."
        )
    if block and not per_channel:
        raise InputError("With --block each block has a scale of its own. Leave out --per-tensor.")
    if activations not in (None, *get_args(Activations)):
        raise InputError(f"--activations {activations} is unknown. Choose from {listing(get_args(Activations))}.")
    if block and activations:
        raise InputError("With --block the activations stay in float. Leave out --activations.")


def _require_float(model: Model) -> None:
    network = find_network(model)
    if network.layers or network.refusals:
        raise InputError(f"{model.name} is quantized already. Give the float model, or go on to `faqonnx convert`.")
    if is_hardened(model):
        raise InputError(f"{model.name} is hardened, and its guards would be rounded too. Quantize first, then harden.")
    if not network.float_layers:
        network.require_weights()
