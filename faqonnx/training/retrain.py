"""Fine-tuning a quantized model with one chip's faults in the forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch

from faqonnx.base.digests import settings_digest
from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.placed import PlacedModel
from faqonnx.conversion.options import ConversionOptions, Method
from faqonnx.conversion.original import Original, convertible_network
from faqonnx.conversion.pipeline import convert_for, require_free_scales
from faqonnx.conversion.widening import widened_for
from faqonnx.data.dataset import Batch, Dataset, DataSource
from faqonnx.data.holdout import Holdout
from faqonnx.data.options import DataOptions
from faqonnx.evaluation.comparison import Comparison
from faqonnx.evaluation.reference_outputs import ReferenceOutputs
from faqonnx.evaluation.tasks.classify import check_labels
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.network import find_network
from faqonnx.runtime.session import Session
from faqonnx.training.interpreter import Interpreter, as_tensor
from faqonnx.training.loop import MAX_SAMPLES, MAX_VALUES, Schedule, TeacherBatch, pick_device, train
from faqonnx.training.student import Student

_BATCH_SIZE = 64


@dataclass(frozen=True)
class Retraining(Result):
    """A retrained model, and how close it is to the original before and after training."""

    model: Model = field(repr=False)
    provenance: Provenance = field(repr=False)
    samples: int
    losses: list[float]  # on the samples held back: at the start, and after each epoch
    best_epoch: int
    before: Comparison
    after: Comparison
    device: str
    float_layers: list[str]
    output: Path | None
    notes: list[str]

    def json_keys(self) -> dict[str, Any]:
        return {"chip": self.provenance.chip, "protected": self.provenance.protected} | super().json_keys()


@public(ConversionOptions, DataOptions)
def retrain(
    model: ModelSource,
    faultmap: FaultMap | PathLike,
    data: DataSource,
    output: PathLike | None = None,
    *,
    epochs: int = 5,
    batch_size: int = _BATCH_SIZE,
    speed: float = 1.0,
    seed: int = 0,
    faq: bool = True,
    start: Literal["calibrated", "original"] | None = None,
    mapping: Mapping | PathLike = "tpu",
    protect: str | Sequence[str] = (),
    device: str | None = None,
    force: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Retraining:
    """Distil the original model into the same graph with weights that the chip can hold.

    Without `faq` the forward pass has the raw faults, as in the FAQ paper's baseline, and starts from the original.
    `speed` scales the learning rates. With an `output`, a run that was stopped resumes after its last whole epoch.
    """
    start = start or ("calibrated" if faq else "original")
    if start not in ("calibrated", "original") or not 0 < speed < 1e3:
        raise InputError("Start from calibrated or original, and give a speed above 0; 1 is the usual one.")
    chip, loaded = Chip.load(faultmap, mapping, protect), Model.load(model)
    dataset = Dataset.open(data, DataOptions.among(options))
    original, place = Original(convertible_network(loaded), ConversionOptions.among(options)), pick_device(device)
    if start == "original":  # training itself keeps what `keep` names
        replace(original.options, keep=()).require_effect("nearest", "--start original or --without-faq")
    require_free_scales(original, chip)
    Interpreter(original.network.scope)  # names any operator that it lacks
    path = None if output is None else Path(output)
    if path:
        loaded.check_output(path, force=force, inputs=chip.files + dataset.files)
    holdout, teacher = Holdout.for_training(dataset, loaded, MAX_SAMPLES, MAX_VALUES), Session.exact(loaded)
    if (fixed := teacher.signature.fixed_batch) and batch_size not in (fixed, _BATCH_SIZE):
        raise InputError(f"--batch-size has no effect, because {loaded.name} fixes it at {fixed}. Leave it out.")
    reference = ReferenceOutputs.of(loaded, holdout.held)
    check_labels(loaded, dataset, holdout.fitting + holdout.held, holdout.held[0].rows(reference.outputs[0][0]))
    original = replace(original, holdout=holdout)
    first_method: Method = "calibrated" if start == "calibrated" else "nearest"
    hardware = [chip.faultmap.digest, chip.mapping.digest, chip.protect]
    identity = settings_digest([original.recipe(first_method).digest, hardware, epochs, batch_size, speed, seed, faq])
    checkpoint = path and path.with_name(path.name + ".checkpoint")
    schedule = Schedule(epochs, fixed or batch_size, seed, checkpoint, identity)

    thinned = replace(original, holdout=holdout.thinned_for_calibration() if start == "calibrated" else None)
    converted = convert_for(thinned, chip, first_method, progress=progress)
    network = first = find_network(converted.model)
    if start == "original":
        first = widened_for(thinned, PlacedModel.of(original.network.weights, chip), "nearest").network
    codes = {layer.name: layer.codes() for layer in first.layers}
    healthy = Chip.load(FaultMap.healthy((1, 2)))  # where the protected layers lie
    cells = PlacedModel.of(network.weights, healthy).cells | PlacedModel.of(network.weights, chip).cells
    cells = {name: each.for_rounding(codes[name]) for name, each in cells.items()}
    for layer in original.network.layers if faq else []:
        own = cells[layer.name]
        cells[layer.name] = own.with_format(own.format.scheme_of(layer.codes()))
    student = Student(network, cells, codes, original.options.keep, faq).to(place)
    if not student.trained:
        raise InputError(
            f"{loaded.name} has only layers that share their weights, which are not trained. Use `convert --data`."
        )

    def loss(batch: Batch, _: float) -> torch.Tensor:
        example = TeacherBatch.augmented(batch, teacher, place)
        return example.distillation_loss(student(example.inputs))

    def judge() -> float:
        """Under onnxruntime, so that it is the file that is judged."""
        session, cpu = Session.exact(student.export()), torch.device("cpu")
        outputs = ((batch, [as_tensor(output) for output in session.run(batch.inputs)]) for batch in holdout.held)
        return fmean(
            float(TeacherBatch.from_teacher(batch, teacher, cpu).distillation_loss(ours)) for batch, ours in outputs
        )

    before = reference.compare(student.export(), original.judging)
    losses = train(student, student.optimizer(speed), loss, judge, holdout.fitting, schedule, progress)
    result = student.export()
    method, after = "retrained" if faq else "retrained without FAQ", reference.compare(result, original.judging)
    record = replace(converted.provenance, method=method, far_from_original=after.is_far)
    provenance = record.fitted_on(holdout.fingerprints, holdout.passages).write(result)
    if path:
        result.save(path, force=force)
    schedule.drop_checkpoint()
    return Retraining(
        model=result,
        provenance=provenance,
        samples=len(holdout.fingerprints),
        losses=losses,
        best_epoch=losses.index(min(losses)),
        before=before,
        after=after,
        device=str(place),
        float_layers=network.float_layers,
        output=path,
        notes=dataset.notes,
    )
