"""Replacing a model's head by a trained encoder and decoder, so that few bytes cross the link."""

import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
from onnx import ModelProto, TensorProto, helper
from torch import Tensor
from torch.nn import functional

from faqonnx.conversion.split import split
from faqonnx.errors import InputError, blame
from faqonnx.files import PathLike, make_folder
from faqonnx.graph.builder import Builder, with_opset, with_outputs
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.provenance import record_fitted
from faqonnx.graph.scope import Scope
from faqonnx.graph.split import LinkFormat, SplitModel
from faqonnx.progress import Progress, silent
from faqonnx.results import Result
from faqonnx.runtime.dataset import Batch, Dataset, DataSource
from faqonnx.runtime.link import Link
from faqonnx.runtime.metrics import Scores, check_labels
from faqonnx.runtime.reserve import Reserve
from faqonnx.runtime.session import Session
from faqonnx.runtime.signature import Signature
from faqonnx.training.codec_layers import export_layers
from faqonnx.training.codecs import KINDS, Codec, Ends
from faqonnx.training.interpreter import Interpreter
from faqonnx.training.loop import MAX_SAMPLES, MAX_VALUES, Example, Schedule, pick_device, train

MAX_CHANNELS = 512
_OPSET = 13
_RATE, _PRIOR_RATE = 1e-2, 3e-2
_HEAD_ALONE = 0.7  # the share of the training that only matches the cut, which takes half the time
_OUTPUT_WEIGHT = 0.05  # of the loss at the model's outputs, beside that at the cut
_HELD_BACK, _MOST_HELD = 16, 8  # one batch in so many chooses the best epoch, up to so many


@dataclass(frozen=True)
class Bottleneck(Result):
    """The accuracies, the agreement and the bytes come from the two files and the bytes between them."""

    model: SplitModel = field(repr=False)
    kind: str
    at: str
    link_shape: list[int]
    beta: float | None
    samples: int
    losses: list[float]  # on the samples held back: at the start, and after each epoch
    device: str
    test_samples: int
    accuracy: float | None
    original_accuracy: float | None
    agreement: float | None
    bytes_per_sample: float
    cut_bytes: int  # what the cut would send without a bottleneck
    output: Path | None

    def figures(self) -> dict[str, Any]:
        return self.named(*(name for name in vars(self) if name != "model"))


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
    preprocess: PathLike | None = None,
    classes: PathLike | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Bottleneck:
    """The encoder becomes the head. The decoder learns to give the tensor `at`, and goes before the frozen tail.

    The kind is `vae` if `beta` is given, and otherwise `crbq`. The result is judged on `test_data`, or else on a tenth
    of `data` that is set aside. With an `output`, a run that was stopped resumes after its last whole epoch.
    """
    kind = kind or ("crbq" if beta is None else "vae")
    if kind not in KINDS or (kind == "crbq" and beta is not None):
        raise InputError("The kinds are crbq and vae, and only vae takes --beta.")
    channels, beta = KINDS[kind][1] if channels is None else channels, 0.08 if beta is None and kind == "vae" else beta
    if not 1 <= channels <= MAX_CHANNELS or not 0 <= (beta or 0) < 1e6 or not 0 < speed < 1e3:
        raise InputError(f"Give 1 to {MAX_CHANNELS} channels, a beta of 0 or more, and a speed above 0.")
    original, dataset, place = (
        with_opset(Model.load(model), _OPSET),
        Dataset.load(data, preprocess, classes),
        pick_device(device),
    )
    plain = split(original, at, data=dataset)
    cut, signature = plain.cut.tensors[0], Signature.of(original)
    if [len(input.shape or ()) for input in signature.inputs] != [4] or len(plain.cut.shapes[0]) != 4:
        raise InputError(
            f"A bottleneck needs one input of pictures and a cut of [samples, channels, height, width], but {original.name}"
            f" takes {', '.join(map(str, signature.inputs))} and {cut} is {plain.cut.shapes[0]}. Cut among its convolutions."
        )
    tail = Interpreter(Scope(plain.model.tail)).to(place)
    test = None if test_data is None else Dataset.load(test_data, preprocess, classes)
    reserve, folder = (
        Reserve.draw(original, dataset, test, MAX_SAMPLES, MAX_VALUES),
        None if output is None else Path(output),
    )
    if not reserve.judging:
        raise InputError(f"{dataset.name} leaves no sample to judge the result by. Give more, or add --test-data.")
    if len({array.shape[1:] for batch in reserve.fitting for array in batch.inputs.values()}) > 1:
        raise InputError(
            f"{dataset.name} has pictures of several sizes, and a bottleneck is built for one. Resize them."
        )
    if folder:
        plain.model.check_output(folder, force=force, inputs=reserve.files)

    teacher, picture = Session.exact(with_outputs(original, [cut])), signature.inputs[0].name
    head_teacher = Session.exact(plain.model.head)
    held = reserve.fitting[1::_HELD_BACK][:_MOST_HELD]
    fitting = [batch for batch in reserve.fitting if not any(batch is other for other in held)]
    taught = [teacher.run(batch.inputs) for batch in held]
    check_labels(dataset, reserve.fitting, held[0].rows(taught[0][0]))
    ends = Ends.measure(
        np.concatenate([batch.inputs[picture] for batch in held]), np.concatenate([each[-1] for each in taught])
    )
    stride = max(ends.reduction, 2) if stride is None else stride
    if stride < max(ends.reduction, 2) or stride & stride - 1 or 2 * stride > ends.picture[1]:
        raise InputError(
            f"The link cannot be {stride} times smaller than a picture of {ends.picture[1]}, when the cut is {ends.reduction} times"
            " smaller. Give a --stride that is a power of two, at least 2 and at least that, or cut earlier."
        )
    settings = [kind, channels, beta, stride, epochs, batch_size, speed, seed]
    identity = json.dumps(
        [original.digest(), cut, hashlib.sha256("".join(reserve.fingerprints).encode()).hexdigest(), *settings]
    )
    schedule = Schedule(epochs, signature.fixed_batch or batch_size, seed, folder and folder / "checkpoint", identity)
    torch.manual_seed(seed)
    with blame(f"The pictures of {dataset.name} are too small for this bottleneck", "Lower --stride.", RuntimeError):
        codec = KINDS[kind][0](ends, channels, stride)
    codec.to(place, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def loss(example: Example) -> Tensor:
        *expected, wanted = example.expected
        given, bits = codec(example.inputs[picture].contiguous(memory_format=torch.channels_last))
        total: Tensor = functional.mse_loss(given, wanted) / ends.spread**2 + (beta or 0) * bits.mean() / math.prod(
            ends.features
        )
        if expected:
            total = total + _OUTPUT_WEIGHT * replace(example, expected=expected).distillation_loss(tail({cut: given}))
        return total

    def training_loss(batch: Batch, done: float) -> Tensor:
        return loss(Example.varied(batch, head_teacher if done < _HEAD_ALONE else teacher, place))

    def judge() -> float:
        with torch.no_grad():
            return fmean(float(loss(Example.taught(batch, teacher, place))) for batch in held)

    layers = [*codec.encoder.parameters(), *codec.decoder.parameters()]
    groups = [
        {"params": layers, "lr": speed * _RATE},
        {"params": list(codec.parameters(recurse=False)), "lr": speed * _PRIOR_RATE},
    ]
    if folder:
        make_folder(folder)
    optimizer = torch.optim.Adam(groups, fused=True)
    losses = train(
        codec.eval(),
        optimizer,
        training_loss,
        judge,
        fitting,
        schedule,
        progress,
    )
    halves = _export(codec, ends, plain.model)
    record_fitted(halves.tail, reserve.fingerprints)  # not in the head, which a device must store
    if folder and schedule.checkpoint:
        halves.save(folder, force=force)
        schedule.checkpoint.unlink()
    figures = _judge(halves, original, reserve.judging, progress)
    return Bottleneck(
        halves,
        kind,
        cut,
        list(codec.link_shape),
        beta,
        len(reserve.fingerprints),
        losses,
        str(place),
        *figures,
        plain.cut.bytes,
        folder,
    )


def _export(codec: Codec, ends: Ends, plain: SplitModel) -> SplitModel:
    source, batch = plain.head.proto, Signature.of(plain.head).fixed_batch
    head = Builder(
        Model(ModelProto(ir_version=source.ir_version, opset_import=source.opset_import), None, {}), "encoder/"
    )
    head.scope.graph.name = "encoder"
    head.scope.graph.input.extend(source.graph.input)
    picture = head.scope.graph.input[0]
    for dim, size in zip(picture.type.tensor_type.shape.dim[1:], ends.picture, strict=True):
        dim.dim_value = size
    is_float = picture.type.tensor_type.elem_type == TensorProto.FLOAT
    latent = export_layers(
        head, codec.encoder, picture.name if is_float else head.add("Cast", picture.name, to=TensorProto.FLOAT)
    )
    head.prefix = "link/"
    tensors = codec.export_sender(head, latent, batch)
    head.scope.graph.output.extend(tensor.value_info for tensor in tensors)

    tail = Builder(Model.load(plain.tail), "decoder/")
    features, cut = export_layers(tail, codec.decoder, codec.export_receiver(tail)), tail.scope.graph.input.pop()
    dtype = helper.tensor_dtype_to_np_dtype(cut.type.tensor_type.elem_type)
    if dtype.kind == "f":
        tail.add("Cast", features, to=cut.type.tensor_type.elem_type, output=cut.name)
    else:  # the decoder has learned the codes themselves
        tail.add("QuantizeLinear", features, np.float32(1), np.zeros((), dtype), output=cut.name)
    tail.scope.graph.input.extend(tensor.value_info for tensor in tensors)
    tail.sort()
    LinkFormat(head.model.digest()[:16], tensors, codec.frequencies()).write(head.model, tail.model)
    return SplitModel(head.model, tail.model)


def _judge(
    halves: SplitModel, original: Model, dataset: Dataset, progress: Progress
) -> tuple[int, float | None, float | None, float | None, float]:
    """Each sample goes through the link as a message of its own, unless the model fixes its batch."""
    head, tail, reference, link = (
        Session.exact(halves.head),
        Session.exact(halves.tail),
        Session.exact(original),
        Link(halves.head),
    )
    scores, expected, sent, rows = Scores(dataset), Scores(dataset), 0, 0
    for batch in dataset.batches(head.signature):
        progress("Evaluating", scores.samples, dataset.source.samples)
        outputs, count = head.run(batch.inputs), batch.samples + batch.padding
        parts = [np.split(output, 1 if head.signature.fixed_batch else count) for output in outputs]
        messages = [link.encode(sample) for sample in zip(*parts, strict=True)]
        received, answers = [link.decode(message) for message in messages], reference.run(batch.inputs)
        scores.add(
            batch, tail.run({name: np.concatenate([each[name] for each in received]) for name in halves.link}), answers
        )
        expected.add(batch, answers)
        sent, rows = sent + sum(map(len, messages)), rows + count
    return scores.samples, scores.accuracy, expected.accuracy, scores.agreement, sent / rows
