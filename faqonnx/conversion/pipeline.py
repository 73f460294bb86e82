"""The one way from a model and a chip to a converted model. `_rewrite` shows its three stages."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.options import public, require_unused
from faqonnx.base.progress import Progress, silent
from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array
from faqonnx.chip.cells.protocol import Cells
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.placed import PlacedModel
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.harm import Budget, spend
from faqonnx.conversion.methods.choice import Choice
from faqonnx.conversion.methods.plan import Plan
from faqonnx.conversion.options import ConversionOptions, Method, choose_method
from faqonnx.conversion.original import Original, convertible_network
from faqonnx.conversion.result import Conversion, Damage, Fidelity, LayerConversion
from faqonnx.conversion.widening import widened_for
from faqonnx.conversion.writing import write_layers
from faqonnx.data.options import DataOptions
from faqonnx.evaluation.comparison import Comparison
from faqonnx.evaluation.options import TaskOptions
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.weights.affine import Affine
from faqonnx.graph.weights.blocks import Blocks, has_free_scales
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network, find_network

if TYPE_CHECKING:  # a conversion without data starts without their readers
    from faqonnx.data.dataset import DataSource
    from faqonnx.data.holdout import Holdout

_AMPLE_SAMPLES = 50  # with fewer, calibration may fit them so closely that `balanced` does better
_QUICK_WEIGHTS = 1 << 20  # `balanced` converts so many in under a second
_OF_LABELS = ("labels", "classes", "label_numbering", "mask_255", "metric")


@public(ConversionOptions, DataOptions, TaskOptions)
def convert(
    model: ModelSource,
    faultmap: FaultMap | PathLike,
    output: PathLike | None = None,
    *,
    method: Method | None = None,
    data: "DataSource | None" = None,
    mapping: Mapping | PathLike | None = None,
    protect: str | Sequence[str] = (),
    protect_budget: str | int | None = None,
    fidelity: bool = True,
    force: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Conversion:
    """Rewrite a quantized model so that every weight reads back unchanged on one chip.

    The method is `calibrated` with `data` and `balanced` without. The result holds the new model, which is also saved
    if `output` is given. The inputs are left as they are. `fidelity` compares the outputs with the original's.
    `protect_budget` is the size of a fault-free memory, such as "5%" or 4096, for the layers that do the most harm. The
    further `options` are those of `ConversionOptions`, `DataOptions` and `TaskOptions`.
    """
    reading, judging = DataOptions.among(options), TaskOptions.among(options)
    settings = ConversionOptions.among(options)
    if data is None:
        require_unused(reading, because="there is no --data")
    require_unused(reading, judging, only=_OF_LABELS, because="a conversion compares with the original alone")
    if data is None and not fidelity:
        require_unused(judging, because="--no-fidelity compares no outputs")
    method = choose_method(method, has_data=data is not None, option="--data")
    settings.require_effect(method)
    chip, network = Chip.load(faultmap, mapping, protect), convertible_network(Model.load(model))
    budget = None if protect_budget is None else Budget.parse(protect_budget)
    holdout = None
    if data is not None:
        from faqonnx.data.dataset import Dataset
        from faqonnx.data.holdout import Holdout

        holdout = Holdout.for_calibration(Dataset.open(data, reading), network.model)
    original = Original(network, settings, judging, holdout)
    if judging != TaskOptions():
        if original.reference is None:
            require_unused(judging, because="the model does not run on made-up inputs, and there is no --data")
        else:
            original.reference.task(network.model, judging)  # refuses options that do not fit the model
    path = None if output is None else Path(output)
    if path:
        network.model.check_output(path, force=force, inputs=chip.files + (holdout.files if holdout else []))
    notes = chip.mapping.notes + chip.notes(network.weights)
    chip = spend(budget, original, chip, progress)
    require_free_scales(original, chip)
    if budget:
        spent, room = PlacedModel.of(network.weights, chip).protected_bytes, budget.of(original.source_bytes)
        notes.append(f"The protected layers were chosen by their harm, and take {spent:,} of {room:,} bytes.")
    model_name, data_name = network.model.name, holdout.dataset.name if holdout else ""
    result = convert_for(original, chip, method, path, in_place=True, fidelity=fidelity, progress=progress)
    return replace(result, model_name=model_name, data_name=data_name, notes=[*notes, *result.notes])


def require_free_scales(original: Original, chip: Chip) -> None:
    """Raise InputError if there are unknown faults to allow for, but no scale that could do so."""
    if not original.options.unknown_rate:
        return
    placed, kept = PlacedModel.of(original.network.weights, chip), original.options.keep

    def is_free(layer: Layer) -> bool:
        if Blocks.of(layer):
            return has_free_scales(layer)
        return layer.weight.kind != "embedding" and Affine.of(layer, keep_bias="bias" in kept).scale is not None

    if "scales" in kept or not any(is_free(layer) for layer in original.network.layers if layer.name in placed):
        raise InputError(
            "--unknown-rate would have no effect: it acts on the scales of single filters or blocks, and no layer in"
            " the faulty memory has such scales that may change. Quantize per channel and give no --keep, or leave it out."
        )


def convert_for(
    original: Original,
    chip: Chip,
    method: Method,
    output: Path | None = None,
    *,
    in_place: bool = False,
    fidelity: bool = False,
    progress: Progress = silent,
) -> Conversion:
    """Convert an original for one chip. The last use of an original may be `in_place`, which saves a copy of the model."""
    job, tensors = _Job.of(original, chip, progress), _stored_tensors(original.network)
    before = job.compare(original.network.model, on_chip=True) if fidelity else None
    if (wide := widened_for(original, job.placed, method)) is not original:
        job = _Job.of(wide, chip, progress)
    if method == "calibrated":
        result = _better_with_or_without_data(job)
        with _saved(result.model, output):
            result = _recorded(job, result, before)
    else:
        plan = job.plan(method)  # one that refits runs the original beside the draft
        network = original.network if in_place and wide is original and not plan.refits else wide.copy_network()
        with _saved(network.model, output):
            result = _recorded(job, _rewrite(job, plan, network), before)
    notes = list(result.notes)
    if count := len(wide.spreads):
        notes.append(
            f"To use the whole range of the cells, {count:,} of the layers became int16, at opset 21 or later."
        )
    if tensors < len(result.layers) and (copies := _stored_tensors(find_network(result.model)) - tensors) > 0:
        notes.append(
            f"Layers that shared their weights meet different cells, so the file has {copies:,} more of those tensors."
        )
    return replace(result, output=output, notes=notes)


def _saved(model: Model, output: Path | None) -> AbstractContextManager[None]:
    return model.saved_to(output) if output else nullcontext()


def _recorded(job: "_Job", result: Conversion, before: Comparison | str | None) -> Conversion:
    """Compare the outputs with the original's, and write into the model what was done and what came of it."""
    after = result.held_back or (None if before is None else job.compare(result.model, on_chip=False))
    if isinstance(before, Comparison) and isinstance(after, Comparison):
        inputs: Literal["probes", "held-back samples"] = "held-back samples" if job.original.holdout else "probes"
        result = replace(result, fidelity=Fidelity(inputs, before, after))
    elif before is not None:
        reason = after if isinstance(before, Comparison) else before
        result = replace(result, notes=[*result.notes, f"The outputs could not be compared. {reason}"])
    record = replace(result.provenance, far_from_original=after.is_far if isinstance(after, Comparison) else None)
    return replace(result, provenance=record.write(result.model))


def _rewrite(job: "_Job", plan: Plan, network: Network) -> Conversion:
    """Transform a copy of the original, so that its weights meet cells that suit them. Then choose and write its codes."""
    original, placed = job.original, job.placed
    cells = placed.cells if plan.method == "nearest" else job.cells_in_scheme
    draft = Draft(original, network, cells, plan, placed.addressed)
    reports = {weight.name: LayerConversion(weight.name, "protected", weight.size) for weight in network.weights}
    if plan.statistics:
        from faqonnx.conversion.transforms import TRANSFORMS

        for transform in TRANSFORMS:
            transform(draft)

    def report(layer: Layer, codes: Array, choice: Choice) -> None:
        scheme = cells[layer.name].format
        if scheme.fallback and not scheme.low <= choice.codes.min() <= choice.codes.max() <= scheme.high:
            draft.layer_notes[layer.name].append(
                f"some codes leave its scheme's range, {scheme.low} to {scheme.high}, of which their cells hold none"
            )
        note = "; ".join(filter(None, [choice.note, *draft.layer_notes[layer.name]]))
        reports[layer.name] = job.damages[layer.name].report(layer, codes, choice, note)

    write_layers(draft, report, partial(job.progress, f"Converting ({plan.method})"))
    recipe = original.recipe(plan.method)
    return Conversion(
        model=network.model,
        faultmap=placed.chip.faultmap,
        provenance=recipe.provenance(placed, reordered=draft.channels_moved > 0, source_bytes=original.source_bytes),
        layers=list(reports.values()),
        float_layers=network.float_layers,
        channels_moved=draft.channels_moved,
        notes=draft.notes,
    )


def _stored_tensors(network: Network) -> int:
    return len({id(layer.storage.tensor) for layer in network.layers})


def _better_with_or_without_data(job: "_Job") -> Conversion:
    """Calibration can fit its samples too closely, so the held-back ones choose between it and `balanced`."""
    holdout, reference = job.original.holdout, job.original.reference
    assert holdout and reference
    result = _rewrite(job, job.plan("calibrated"), job.original.copy_network())
    comparison, without_data = reference.compare(result.model, job.original.judging), None
    if _should_try_without_data(job, holdout, comparison):
        data_free = _rewrite(job, job.plan("balanced"), job.original.copy_network())
        without_data = reference.compare(data_free.model, job.original.judging)
        if not comparison.score >= without_data.score:
            result, comparison = data_free, without_data
    return replace(
        result,
        samples=len(holdout.fingerprints),
        held_back=comparison,
        data_free=without_data,
        notes=[*result.notes, *holdout.notes],
    )


def _should_try_without_data(job: "_Job", holdout: "Holdout", calibrated: Comparison) -> bool:
    """It should if the data is scarce, if `balanced` is quick, or if calibration does no better than plain rounding."""
    from faqonnx.conversion.statistics.made_up import POSITIONS

    original, cells, tokens = job.original, job.placed.cells, holdout.signature.tokens
    if original.is_transformer:
        return not tokens or 2 * sum(batch.inputs[tokens.ids].size for batch in holdout.fitting) < POSITIONS
    weights = sum(weight.size for weight in original.network.weights)
    if holdout.distinct_samples < _AMPLE_SAMPLES or weights <= _QUICK_WEIGHTS:
        return True

    def rounded(layer: Layer) -> Array | None:
        return cells[layer.name].nearest(layer.codes()) if layer.name in cells else None

    assert original.reference
    return not calibrated.score > original.reference.compare(original.network.model, original.judging, rounded).score


@dataclass(frozen=True)
class _Job:
    """An original and a chip: the cells that each layer meets, and what they do to it unconverted."""

    original: Original
    placed: PlacedModel
    damages: dict[str, Damage]
    progress: Progress

    @classmethod
    def of(cls, original: Original, chip: Chip, progress: Progress) -> "_Job":
        placed = PlacedModel.of(original.network.weights, chip, original.options.unknown_rate)
        cells, layers = placed.cells, {layer.name: layer for layer in original.network.layers}

        def measure(name: str | None) -> Any:
            if name is None:
                return original.digest
            return Damage.measure(layers[name], placed.placements[name], cells[name])

        # External data takes as long to hash as to measure, so the two run side by side.
        _, *damages = in_threads(measure, [None, *cells])
        return cls(original, placed, dict(zip(cells, damages, strict=True)), progress)

    def plan(self, method: Method) -> Plan:
        """On a chip without faults there is nothing to gain, unless from float weights, and the nearest codes are the same."""
        self.progress("Studying the model", 0, None)
        has_faults = self.placed.unknown_rate or any(each.faulty for each in self.placed.cells.values())
        return Plan.of(self.original, method) if has_faults or self.original.floats else Plan(method)

    @cached_property
    def cells_in_scheme(self) -> dict[str, Cells]:
        """The cells, to round each layer into the range that its quantization scheme has."""
        cells, layers = self.placed.cells, {layer.name: layer for layer in self.original.network.layers}
        return {name: each.with_format(each.format.scheme_of(layers[name].codes())) for name, each in cells.items()}

    def compare(self, model: Model, *, on_chip: bool) -> Comparison | str:
        """How close the model's outputs are to the original's, or a sentence that says why that is unknown."""
        self.progress("Comparing outputs", 0, None)

        def read_back(layer: Layer) -> Array | None:
            return self.placed.cells[layer.name].read_back(layer.codes()) if layer.name in self.placed else None

        if (reference := self.original.reference) is None:
            return "The model does not run on made-up inputs: give --data, or use `faqonnx evaluate`."
        try:
            return reference.compare(model, self.original.judging, read_back if on_chip else None)
        except InputError as error:
            return str(error)
