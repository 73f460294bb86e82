"""The one way from a model and a chip to a converted model. `_rewrite` shows its three stages."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.base.threads import in_threads
from faqonnx.base.unused import require_unused
from faqonnx.base.weight import Array
from faqonnx.chip.cells.protocol import Cells
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.harm import Budget, spend
from faqonnx.conversion.methods.method import Choice, Chooser
from faqonnx.conversion.options import ConversionOptions, Method, choose_method
from faqonnx.conversion.original import Original
from faqonnx.conversion.result import Conversion, Damage, Fidelity, LayerConversion, Likeness
from faqonnx.conversion.widening import plan_widening
from faqonnx.conversion.writing import write_layers
from faqonnx.data.options import DataOptions
from faqonnx.evaluation.options import TaskOptions
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network, find_network

if TYPE_CHECKING:
    from faqonnx.data.dataset import DataSource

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
    reading, judging, settings = (
        DataOptions.among(options),
        TaskOptions.among(options),
        ConversionOptions.among(options),
    )
    if data is None:
        require_unused(reading, because="there is no --data")
    require_unused(reading, judging, only=_OF_LABELS, because="a conversion compares with the original alone")
    if data is None and not fidelity:
        require_unused(judging, because="--no-fidelity compares no outputs")
    method = choose_method(method, has_data=data is not None, option="--data")
    settings.require_effect(method)
    chip, original = Chip.load(faultmap, mapping, protect), Original(Model.load(model), settings, judging)
    inputs, budget = chip.files, None if protect_budget is None else Budget.parse(protect_budget)
    if data is not None:
        from faqonnx.conversion.holdout import Holdout
        from faqonnx.data.dataset import Dataset

        original.holdout = Holdout.draw(Dataset.open(data, reading), original.network.model)
        inputs += original.holdout.dataset.files
    if judging != TaskOptions():
        if original.baseline is None:
            require_unused(judging, because="the model does not run on made-up inputs, and there is no --data")
        else:
            original.baseline.task(original.network.model, judging)  # refuses options that do not fit the model
    if output is not None:
        original.network.model.check_output(output, force=force, inputs=inputs)
    path = None if output is None else Path(output)
    notes = chip.mapping.notes + chip.notes(original.network.weights)
    chip = spend(budget, original, chip, progress)
    original.require_free_scales(chip)
    if budget:
        spent = chip.protected_bytes(original.network.weights)
        notes.append(
            f"The protected layers were chosen by their harm, and take {spent:,} of {budget.of(original.source_bytes):,} bytes."
        )
    model_name, data_name = original.network.model.name, original.holdout.dataset.name if original.holdout else ""
    result = convert_for(original, chip, method, path, in_place=True, fidelity=fidelity, progress=progress)
    return replace(result, model_name=model_name, data_name=data_name, notes=[*notes, *result.notes])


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
    before = job.likeness(original.network.model, on_chip=True) if fidelity else None
    if plan := plan_widening(original, chip, method):
        original = original.widened(plan)
        job = _Job.of(original, chip, progress)
    if method == "calibrated":
        result = _better_with_or_without_data(job)
        with _saved(result.model, output):
            result = _recorded(job, result, before)
    else:
        network = original.network if in_place and not plan and not original.is_fitted(method) else job.copy()
        with _saved(network.model, output):
            result = _recorded(job, _rewrite(job, method, network), before)
    if plan:
        widths = f"To use the whole range of the cells, {len(plan):,} of the layers became int16, at opset 21 or later."
        result = replace(result, notes=[*result.notes, widths])
    if tensors < len(result.layers) and (copies := _stored_tensors(find_network(result.model)) - tensors) > 0:
        parted = (
            f"Layers that shared their weights meet different cells, so the file has {copies:,} more of those tensors."
        )
        result = replace(result, notes=[*result.notes, parted])
    return replace(result, output=output)


def _saved(model: Model, output: Path | None) -> AbstractContextManager[None]:
    return model.saved_to(output) if output else nullcontext()


def _recorded(job: "_Job", result: Conversion, before: Likeness | str | None) -> Conversion:
    """Compare the outputs with the original's, and write into the model what was done and what came of it."""
    after = result.held_back or (None if before is None else job.likeness(result.model, on_chip=False))
    if isinstance(before, Likeness) and isinstance(after, Likeness):
        inputs: Literal["probes", "held-back samples"] = "held-back samples" if job.original.holdout else "probes"
        result = replace(result, fidelity=Fidelity(inputs, before, after))
    elif before is not None:
        reason = after if isinstance(before, Likeness) else before
        result = replace(result, notes=[*result.notes, f"The outputs could not be compared. {reason}"])
    record = replace(result.provenance, far_from_original=after.is_far if isinstance(after, Likeness) else None)
    return replace(result, provenance=record.write(result.model))


def _rewrite(job: "_Job", method: Method, network: Network) -> Conversion:
    """Take a copy of the original through the three stages."""
    job.progress("Studying the model", 0, None)
    cells, source_sha256 = job.cells if method == "nearest" else job.cells_in_scheme, job.original.digest
    draft = Draft(job.original, network, cells, method, job.addressed)
    # On a chip without faults there is nothing to gain, and `nearest` changes nothing.
    has_faults = job.original.options.unknown_rate or any(each.faulty for each in cells.values())
    effective = method if has_faults or job.original.floats else "nearest"
    reports = {weight.name: LayerConversion(weight.name, "protected", weight.size) for weight in network.weights}

    # 1. Transform the model, so that its weights meet cells that suit them.
    if effective != "nearest":
        from faqonnx.conversion.transforms import TRANSFORMS

        for transform in TRANSFORMS:
            transform(draft)

    # 2. Measure what the method needs to know of each layer's input.
    chooser = _chooser("calibrated" if job.original.is_fitted(effective) else effective)(draft)

    # 3. Choose each layer's codes and write them, layer by layer.
    def report(layer: Layer, codes: Array, choice: Choice) -> None:
        scheme = cells[layer.name].format
        if scheme.fallback and not scheme.low <= choice.codes.min() <= choice.codes.max() <= scheme.high:
            draft.layer_notes[layer.name].append(
                f"some codes leave its scheme's range, {scheme.low} to {scheme.high}, of which their cells hold none"
            )
        note = "; ".join(filter(None, [choice.note, *draft.layer_notes[layer.name]]))
        reports[layer.name] = job.damages[layer.name].report(layer, codes, choice, note)

    write_layers(draft, chooser, report, partial(job.progress, f"Converting ({method})"))

    return Conversion(
        model=network.model,
        faultmap=job.chip.faultmap,
        provenance=_provenance(draft, job.chip, source_sha256),
        layers=list(reports.values()),
        float_layers=network.float_layers,
        channels_moved=draft.channels_moved,
        output=None,
        notes=draft.notes,
    )


def _stored_tensors(network: Network) -> int:
    return len({id(layer.storage.tensor) for layer in network.layers})


def _chooser(method: Method) -> type[Chooser]:
    """A method's class has its name, and lies in the file of its name. It is imported only when it is used."""
    chooser: type[Chooser] = getattr(import_module(f"faqonnx.conversion.methods.{method}"), method.capitalize())
    return chooser


def _provenance(draft: Draft, chip: Chip, source_sha256: str) -> Provenance:
    return Provenance(
        method=draft.method,
        source_sha256=source_sha256,
        chip=chip.faultmap.name,
        faultmap_sha256=chip.faultmap.digest,
        mapping=chip.mapping.name,
        mapping_keys=chip.mapping.keys,
        mapping_sha256=chip.mapping.digest,
        protected=[weight.name for weight in draft.network.weights if weight.name not in draft.cells],
        reordered=draft.channels_moved > 0,
        keep=draft.original.options.kept,
        unknown_rate=draft.original.options.unknown_rate,
        source_bytes=draft.original.source_bytes,
        covers=list(chip.faultmap.joined),
    )


def _better_with_or_without_data(job: "_Job") -> Conversion:
    """Calibration can fit its samples too closely, so the held-back ones choose between it and `balanced`."""
    holdout, baseline = job.original.holdout, job.original.baseline
    assert holdout and baseline
    result = _rewrite(job, "calibrated", job.copy())
    likeness, without_data = baseline.compare(result.model, job.original.judging), None
    if not _may_go_uncompared(job, likeness):
        data_free = _rewrite(job, "balanced", job.copy())
        without_data = baseline.compare(data_free.model, job.original.judging)
        result, likeness = (result, likeness) if likeness.score >= without_data.score else (data_free, without_data)
    return replace(
        result,
        provenance=result.provenance.fitted_on(holdout.fingerprints, holdout.passages),
        samples=len(holdout.fingerprints),
        held_back=likeness,
        data_free=without_data,
        notes=[*result.notes, *holdout.dataset.notes],
    )


def _may_go_uncompared(job: "_Job", calibrated: Likeness) -> bool:
    """Whether `balanced` would take long, and nothing suggests that it could do better."""
    original = job.original
    if original.is_transformer or not original.has_ample_data:
        return original.has_ample_data
    if sum(weight.size for weight in original.network.weights) <= _QUICK_WEIGHTS:
        return False

    def rounded(layer: Layer) -> Array | None:
        return job.cells[layer.name].nearest(layer.codes()) if layer.name in job.cells else None

    assert original.baseline
    return calibrated.score > original.baseline.compare(original.network.model, original.judging, rounded).score


@dataclass(frozen=True)
class _Job:
    """An original and a chip: the cells that each layer meets, and what they do to it unconverted."""

    original: Original
    chip: Chip
    cells: dict[str, Cells]
    damages: dict[str, Damage]
    addressed: set[str]  # the layers whose mapping gives each weight's address
    progress: Progress

    @classmethod
    def of(cls, original: Original, chip: Chip, progress: Progress) -> "_Job":
        placed, layers = chip.place(original.network.weights), {layer.name: layer for layer in original.network.layers}
        cells = {name: placement.cells(chip.faultmap) for name, placement in placed.items()}

        def measure(name: str | None) -> Any:
            return original.digest if name is None else Damage.measure(layers[name], placed[name], cells[name])

        # External data takes as long to hash as to measure, so the two run side by side.
        _, *damages = in_threads(measure, [None, *placed])
        addressed = {name for name, placement in placed.items() if placement.extent is None}
        return cls(original, chip, cells, dict(zip(placed, damages, strict=True)), addressed, progress)

    @cached_property
    def cells_in_scheme(self) -> dict[str, Cells]:
        """The cells, to round each layer into the range that its quantization scheme has."""
        layers = {layer.name: layer for layer in self.original.network.layers}
        return {
            name: each.rounding_to(each.format.scheme_of(layers[name].codes())) for name, each in self.cells.items()
        }

    def copy(self) -> Network:
        return find_network(Model.load(self.original.network.model))

    def likeness(self, model: Model, *, on_chip: bool) -> Likeness | str:
        """How close the model's outputs are to the original's, or a sentence that says why that is unknown."""
        self.progress("Comparing outputs", 0, None)

        def read_back(layer: Layer) -> Array | None:
            return self.cells[layer.name].read_back(layer.codes()) if layer.name in self.cells else None

        if (baseline := self.original.baseline) is None:
            return "The model does not run on made-up inputs: give --data, or use `faqonnx evaluate`."
        try:
            return baseline.compare(model, self.original.judging, read_back if on_chip else None)
        except InputError as error:
            return str(error)
