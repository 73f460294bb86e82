"""Fine-tuning a quantized model with one chip's faults in the forward pass."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.conversion.holdout import Holdout
from faqonnx.conversion.options import ConversionOptions
from faqonnx.conversion.original import Original
from faqonnx.conversion.pipeline import convert_for
from faqonnx.conversion.result import Likeness
from faqonnx.conversion.widening import plan_widening
from faqonnx.data.dataset import Batch, Dataset, DataSource
from faqonnx.data.options import DataOptions
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.tasks.classify import check_labels
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.network import find_network
from faqonnx.runtime.session import Session
from faqonnx.training.interpreter import Interpreter, as_tensor
from faqonnx.training.loop import MAX_SAMPLES, MAX_VALUES, Example, Schedule, pick_device, train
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
    before: Likeness
    after: Likeness
    device: str
    float_layers: list[str]
    output: Path | None
    notes: list[str]

    def json_keys(self) -> dict[str, Any]:
        own = self.named(
            "samples", "losses", "best_epoch", "before", "after", "device", "float_layers", "output", "notes"
        )
        return {"chip": self.provenance.chip, "protected": self.provenance.protected} | own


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
    chip, loaded, dataset = (
        Chip.load(faultmap, mapping, protect),
        Model.load(model),
        Dataset.open(data, DataOptions.among(options)),
    )
    original, place = Original(loaded, ConversionOptions.among(options), TaskOptions()), pick_device(device)
    if start == "original":  # training itself keeps what `keep` names
        replace(original.options, keep=()).require_effect("nearest", "--start original or --without-faq")
    original.require_free_scales(chip)
    Interpreter(original.network.scope)  # names any operator that it lacks
    path = None if output is None else Path(output)
    if path:
        loaded.check_output(path, force=force, inputs=chip.files + dataset.files)
    holdout, teacher = Holdout.draw(dataset, loaded, MAX_SAMPLES, MAX_VALUES), Session.exact(loaded)
    if (fixed := teacher.signature.fixed_batch) and batch_size not in (fixed, _BATCH_SIZE):
        raise InputError(f"--batch-size has no effect, because {loaded.name} fixes it at {fixed}. Leave it out.")
    check_labels(loaded, dataset, holdout.fitting + holdout.held, holdout.held[0].rows(holdout.baseline.outputs[0][0]))
    original.holdout = holdout.smaller()
    identity = [
        original.digest,
        chip.faultmap.digest,
        chip.mapping.digest,
        chip.protect,
        holdout.digest,
        original.options.kept,
    ]
    settings = [epochs, batch_size, speed, seed, faq, start, original.options.reorder]
    if original.options.unknown_rate:
        settings.append(original.options.unknown_rate)
    checkpoint = path and path.with_name(path.name + ".checkpoint")
    schedule = Schedule(epochs, fixed or batch_size, seed, checkpoint, json.dumps(identity + settings))

    converted = convert_for(original, chip, "calibrated" if start == "calibrated" else "nearest", progress=progress)
    network = find_network(converted.model)
    first = network if start == "calibrated" else original.widened(plan_widening(original, chip, "nearest")).network
    codes = {layer.name: layer.codes() for layer in first.layers}
    healthy = Chip.load(FaultMap(np.zeros((1, 2), np.uint8), np.zeros((1, 2), np.uint8)))
    cells = {
        name: placed.cells(each.faultmap).aimed_at(codes[name])
        for each in (healthy, chip)
        for name, placed in each.place(network.weights).items()
    }
    for layer in original.network.layers if faq else []:
        own = cells[layer.name]
        cells[layer.name] = own.rounding_to(own.format.scheme_of(layer.codes()))
    student = Student(network, cells, codes, original.options.kept, faq).to(place)
    if not student.trained:
        raise InputError(
            f"{loaded.name} has only layers that share their weights, which are not trained. Use `convert --data`."
        )

    def loss(batch: Batch, _: float) -> torch.Tensor:
        example = Example.augmented(batch, teacher, place)
        return example.distillation_loss(student(example.inputs))

    def judge() -> float:
        """Under onnxruntime, so that it is the file that is judged."""
        session, cpu = Session.exact(student.export()), torch.device("cpu")
        outputs = ((batch, [as_tensor(output) for output in session.run(batch.inputs)]) for batch in holdout.held)
        return fmean(
            float(Example.from_teacher(batch, teacher, cpu).distillation_loss(ours)) for batch, ours in outputs
        )

    before = holdout.baseline.compare(student.export(), original.judging)
    losses = train(student, student.optimizer(speed), loss, judge, holdout.fitting, schedule, progress)
    result = student.export()
    method, after = "retrained" if faq else "retrained without FAQ", holdout.baseline.compare(result, original.judging)
    provenance = (
        replace(converted.provenance, method=method, far_from_original=after.is_far)
        .fitted_on(holdout.fingerprints, holdout.passages)
        .write(result)
    )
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
