"""From a float model to a quantized one: as QDQ or in blocks, for any chip or for one."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from faqonnx.base.errors import InputError, blame, listing
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.base.unused import require_unused
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.conversion.options import ConversionOptions
from faqonnx.conversion.quantize.for_chip import FloatTwin, converted
from faqonnx.conversion.quantize.in_blocks import BLOCK_SIZES, quantized_in_blocks
from faqonnx.conversion.quantize.prepare import flattened
from faqonnx.conversion.quantize.schemes import NONE, Search, notes_on
from faqonnx.conversion.result import Conversion, Likeness
from faqonnx.data.dataset import Dataset, DataSource
from faqonnx.data.options import DataOptions
from faqonnx.data.signature import Signature
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.records.provenance import forget_conversion, is_hardened
from faqonnx.graph.weights.network import Network, find_network


@dataclass(frozen=True)
class Quantization(Result):
    """A quantized model, and how close it stays to the float one."""

    model: Model = field(repr=False)
    bits: int  # of the layers' weights as they are stored; embeddings have 8
    activations: str  # those that are quantized: all, layer inputs, or none
    layers: int
    weights: int
    samples: int
    sqnr_db: float | None  # of the worst output against the float model's; None if no output could be measured
    float_layers: list[str]
    output: Path | None
    notes: list[str] = field(default_factory=list)
    block: int | None = None
    likeness: Likeness | None = None  # to the float model, of a model in blocks or for one chip
    conversion: Conversion | None = None  # what was done for the chip, if one was given


class _Rounded(NamedTuple):
    """A model whose weights are simply rounded, and what is known of it."""

    model: Model
    twin: FloatTwin | None  # only for a chip
    activations: str
    samples: int
    notes: list[str]
    sqnr_db: float | None = None
    likeness: Likeness | None = None


@public(DataOptions, ConversionOptions)
def quantize(
    model: ModelSource,
    data: DataSource,
    output: PathLike | None = None,
    *,
    bits: int | None = None,
    block: int | None = None,
    per_channel: bool = True,
    faultmap: FaultMap | PathLike | None = None,
    mapping: Mapping | PathLike | None = None,
    protect: str | Sequence[str] = (),
    force: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Quantization:
    """Make a QDQ model with signed weights of 8 or 4 bits and uint8 activations, whose ranges come from `data`.

    With `block`, make MatMulNBits of 4 bits, or of 8 or 2, and float activations. With `faultmap`, choose the codes for
    that chip, as `convert` does with data, but from the float weights. The further `options` are those of `DataOptions`
    and `ConversionOptions`.

    The result is judged against the float model. If it is broken and cannot be mended, nothing is written.
    """
    bits, conversion_options = bits or (4 if block else 8), ConversionOptions.among(options)
    _require_scheme(bits, block, per_channel)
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
        rounded = _in_blocks(original, dataset, bits, block, progress, for_chip=bool(chip))
    else:
        rounded = _as_qdq(original, dataset, bits, per_channel, progress, for_chip=bool(chip))
    network, conversion = find_network(rounded.model), None
    if chip and rounded.twin:
        conversion = converted(rounded.model, rounded.twin, given, chip, dataset, conversion_options, path, progress)
    elif path:
        rounded.model.save(path, force=force)
    likeness = conversion.held_back if conversion else rounded.likeness
    widths = [weight.format.bits for weight in network.weights if weight.kind != "embedding"]
    return Quantization(
        model=conversion.model if conversion else rounded.model,
        bits=max(widths or [weight.format.bits for weight in network.weights]),
        activations=rounded.activations,
        layers=len(network.layers),
        weights=sum(weight.size for weight in network.weights),
        samples=conversion.samples if conversion else rounded.samples,
        sqnr_db=likeness.sqnr_db if likeness else rounded.sqnr_db,
        float_layers=network.float_layers,
        output=path,
        notes=[*(chip.mapping.notes if chip else dataset.notes), *rounded.notes],
        block=block,
        likeness=likeness,
        conversion=conversion,
    )


def _as_qdq(
    original: Model, dataset: Dataset, bits: int, per_channel: bool, progress: Progress, *, for_chip: bool
) -> _Rounded:
    """For a chip, the activations' scheme is judged with 8-bit weights, since narrower ones are yet to be chosen."""
    remedy = "Check that it runs on this data, or try --per-tensor."
    with (
        tempfile.TemporaryDirectory(prefix="faqonnx-") as folder,
        blame(f"onnxruntime cannot quantize {original.name}", remedy, Exception),
    ):
        search = Search(
            original, dataset, Path(folder), progress, bits=8 if for_chip else bits, per_channel=per_channel
        )
        best = search.best()
        model = search.narrowed(best, bits) if for_chip and bits < 8 else best.model
    network = _require_layers(model, original)
    return _Rounded(
        model=model,
        twin=FloatTwin.of_qdq(model, best.source) if for_chip else None,
        activations=best.activations,
        samples=best.samples,
        notes=[*search.notes, *notes_on(best, network, 8 if for_chip else bits)],
        sqnr_db=None if for_chip else best.fidelity.sqnr_db,
    )


def _in_blocks(
    original: Model, dataset: Dataset, bits: int, block: int, progress: Progress, *, for_chip: bool
) -> _Rounded:
    """Without a chip the codes are fitted just the same, for a healthy one."""
    model, twin = quantized_in_blocks(original, bits, block), FloatTwin(original)
    _require_layers(model, original)
    if for_chip:
        return _Rounded(model=model, twin=twin, activations=NONE, samples=0, notes=[])
    healthy = Chip.load(FaultMap.healthy((1, 1)))
    fitted = converted(model, twin, original, healthy, dataset, ConversionOptions(), None, progress)
    if fitted.held_back and fitted.held_back.is_far:
        raise InputError(
            f"{original.name} does not survive quantization to {bits} bits in blocks of {block}: {fitted.held_back.in_words}."
            " Nothing was written. Use more bits, or give more data."
        )
    forget_conversion(fitted.model)
    return _Rounded(
        model=fitted.model, twin=None, activations=NONE, samples=fitted.samples, notes=[], likeness=fitted.held_back
    )


def _require_scheme(bits: int, block: int | None, per_channel: bool) -> None:
    if bits not in (8, 4, *([2] if block else [])):
        raise InputError(f"Weights of {bits} bits cannot be made. Choose 8 or 4, or with --block also 2.")
    if block is not None and block not in BLOCK_SIZES:
        raise InputError(
            f"--block {block} is no size that onnxruntime takes. Give {listing(list(map(str, BLOCK_SIZES)))}."
        )
    if block and not per_channel:
        raise InputError("With --block each block has a scale of its own. Leave out --per-tensor.")


def _require_layers(model: Model, original: Model) -> Network:
    network = find_network(model)
    if network.refusals:
        raise network.refusals[0]
    if not network.layers:
        raise InputError(
            f"No layer of {original.name} can be quantized: {listing(network.float_layers)} would stay in float."
            " Export the model with standard operators, each of which reads its weights from an initializer."
        )
    return network


def _require_float(model: Model) -> None:
    network = find_network(model)
    if network.layers or network.refusals:
        raise InputError(f"{model.name} is quantized already. Give the float model, or go on to `faqonnx convert`.")
    if is_hardened(model):
        raise InputError(f"{model.name} is hardened, and its guards would be rounded too. Quantize first, then harden.")
    if not network.float_layers:
        network.require_weights()
