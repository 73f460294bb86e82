"""Replacing a model's head by a trained encoder and decoder, so that few bytes cross the link."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from faqonnx.base.digests import settings_digest
from faqonnx.base.errors import InputError, blame, require_extra
from faqonnx.base.files import PathLike, make_folder
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.base.weight import Array
from faqonnx.data.dataset import Dataset, DataSource
from faqonnx.data.holdout import Holdout
from faqonnx.data.options import DataOptions
from faqonnx.data.signature import Signature
from faqonnx.evaluation.evaluator import Evaluator
from faqonnx.evaluation.options import TaskOptions
from faqonnx.graph.builder import with_opset
from faqonnx.graph.halves import SplitModel
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.records.provenance import record_fitted
from faqonnx.runtime.session import Session
from faqonnx.splitting.bottleneck.codecs import KINDS, CodecInterface
from faqonnx.splitting.bottleneck.export import export_halves
from faqonnx.splitting.bottleneck.teacher import Teacher
from faqonnx.splitting.cuts import split
from faqonnx.splitting.link import Link
from faqonnx.training.loop import MAX_SAMPLES, MAX_VALUES, Schedule, pick_device

MAX_CHANNELS = 512
_OPSET = 13


@dataclass(frozen=True)
class Bottleneck(Result):
    """A trained bottleneck. Its figures are measured on the exported halves, with real messages between them."""

    model: SplitModel = field(repr=False)
    kind: str
    at: str
    link_shape: list[int]
    beta: float | None
    samples: int
    losses: list[float]  # on the samples held back: at the start, and after each epoch
    best_epoch: int
    device: str
    test_samples: int
    accuracy: float | None
    original_accuracy: float | None
    agreement: float | None
    bytes_per_sample: float
    cut_bytes: int  # what the cut would send without a bottleneck
    input_bytes: int
    output: Path | None
    notes: list[str] = field(default_factory=list)  # on what was skipped or assumed in reading the data


@public(DataOptions)
def bottleneck(
    model: ModelSource,
    at: str,
    data: DataSource,
    output: PathLike | None = None,
    *,
    kind: Literal["crbq", "vae"] | None = None,
    channels: int | None = None,
    beta: float | None = None,
    stride: int | None = None,
    epochs: int = 10,
    batch_size: int = 32,
    speed: float = 1.0,
    seed: int = 0,
    test_data: DataSource | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Bottleneck:
    """Train an encoder and a decoder to stand in for the model up to the tensor `at`.

    The encoder becomes the head, and the decoder goes before the rest of the model, which stays as it is.
    The kind is `vae` if `beta` is given, and otherwise `crbq`. The result is judged on `test_data`, or else on a tenth
    of `data` that is set aside. With an `output`, a run that was stopped resumes after its last whole epoch.
    """
    kind = kind or ("crbq" if beta is None else "vae")
    if kind not in KINDS or (kind == "crbq" and beta is not None):
        raise InputError("The kinds are crbq and vae, and only vae takes --beta.")
    channels = KINDS[kind].default_channels if channels is None else channels
    beta = 0.08 if beta is None and kind == "vae" else beta
    if not 1 <= channels <= MAX_CHANNELS or not 0 <= (beta or 0) < 1e6 or not 0 < speed < 1e3:
        raise InputError(f"Give 1 to {MAX_CHANNELS} channels, a beta of 0 or more, and a speed above 0.")
    if kind == "vae":
        require_extra("constriction", "coder")
    original = with_opset(Model.load(model), _OPSET)
    dataset, place = Dataset.open(data, DataOptions.among(options), beside=test_data), pick_device(device)
    plain = split(original, at, data=dataset)
    cut, signature = plain.cut.tensors[0], Signature.of(original)
    if [len(input.shape or ()) for input in signature.inputs] != [4] or len(plain.cut.shapes[0]) != 4:
        raise InputError(
            f"A bottleneck needs one input of pictures and a cut of [samples, channels, height, width], but {original.name}"
            f" takes {', '.join(map(str, signature.inputs))} and {cut} is {plain.cut.shapes[0]}. Cut among its convolutions."
        )
    test = None if test_data is None else Dataset.open(test_data, DataOptions.among(options), beside=data)
    folder = None if output is None else Path(output)
    holdout = Holdout.with_test(dataset, original, MAX_SAMPLES, MAX_VALUES, test, validate=True)
    if not holdout.test:
        raise InputError(f"{dataset.name} leaves no sample to judge the result by. Give more, or add --test-data.")
    teacher = Teacher(original, plain.model, holdout, place)
    stride = _checked_stride(teacher.interface, stride)
    inputs = {"model": original.digest(), "cut": cut, "data": holdout.digest}
    shape = {"kind": kind, "channels": channels, "beta": beta, "stride": stride}
    pace = {"epochs": epochs, "batch_size": batch_size, "speed": speed, "seed": seed}
    schedule = Schedule(
        epochs=epochs,
        batch_size=signature.fixed_batch or batch_size,
        seed=seed,
        checkpoint=folder and folder / "checkpoint",
        identity=settings_digest(inputs | shape | pace),
    )
    torch.manual_seed(seed)
    with blame(f"The pictures of {dataset.name} are too small for this bottleneck", "Lower --stride.", RuntimeError):
        codec = KINDS[kind](teacher.interface, channels, stride)
    if folder:
        plain.model.check_output(folder, force=force, inputs=holdout.files)
        make_folder(folder)

    losses = teacher.teach(codec, beta or 0, speed, schedule, progress)
    if not any(loss < 2 * losses[0] for loss in losses[1:]):
        schedule.drop_checkpoint()
        raise InputError(
            f"The training diverged: its loss went from {losses[0]:.3g} to {losses[-1]:.3g}. Lower --speed."
        )
    halves = export_halves(codec, teacher.interface, plain.model)
    record_fitted(halves.tail, holdout.fingerprints + holdout.passages)  # not in the head, which a device stores
    if folder:
        halves.save(folder, force=force)
    schedule.drop_checkpoint()
    linked = _LinkedHalves(halves)
    scores = Evaluator(original, holdout.test, Session.exact(original), TaskOptions()).score(linked, progress)
    return Bottleneck(
        model=halves,
        kind=kind,
        at=cut,
        link_shape=list(codec.link_shape),
        beta=beta,
        samples=len(holdout.fingerprints),
        losses=losses,
        best_epoch=losses.index(min(losses)),
        device=str(place),
        test_samples=scores.samples,
        accuracy=scores.values.get("top1"),
        original_accuracy=scores.values.get("reference_top1"),
        agreement=scores.values.get("agreement"),
        bytes_per_sample=linked.bytes_per_sample,
        cut_bytes=plain.cut.bytes,
        input_bytes=plain.input_bytes,
        output=folder,
        notes=holdout.notes,
    )


def _checked_stride(interface: CodecInterface, stride: int | None) -> int:
    least, side = max(interface.reduction, 2), interface.picture[1]
    stride = least if stride is None else stride
    if stride < least or stride & stride - 1 or 2 * stride > side:
        raise InputError(
            f"The link cannot be {stride} times smaller than pictures of {side}. Give a --stride that is a power of two from"
            f" {least} to {side // 2}, or cut earlier."
        )
    return stride


class _LinkedHalves:
    """Runs like a session: the head, real messages, and the tail.

    Each sample goes through the link as a message of its own, unless the model fixes its batch.
    """

    def __init__(self, halves: SplitModel) -> None:
        self._head, self._tail, self._link = Session.exact(halves.head), Session.exact(halves.tail), Link(halves.head)
        self.signature, self.fitted, self.real = self._head.signature, set[str](), self._tail.real
        self._sent = self._rows = 0

    @property
    def bytes_per_sample(self) -> float:
        return self._sent / self._rows

    def run(self, inputs: dict[str, Array]) -> list[Array]:
        outputs = self._head.run(inputs)
        rows = len(outputs[0])
        parts = [np.split(output, 1 if self.signature.fixed_batch else rows) for output in outputs]
        messages = [self._link.encode(sample) for sample in zip(*parts, strict=True)]
        self._sent, self._rows = self._sent + sum(map(len, messages)), self._rows + rows
        received = [self._link.decode(message) for message in messages]
        return self._tail.run({name: np.concatenate([each[name] for each in received]) for name in received[0]})
