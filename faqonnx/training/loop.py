"""The training loop: seeded, resumable, and keeping the best epoch."""

import copy
import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from faqonnx.base.errors import InputError, blame
from faqonnx.base.files import written_whole
from faqonnx.base.progress import Progress
from faqonnx.data.dataset import Batch
from faqonnx.data.labels import class_numbers, join_labels
from faqonnx.data.signature import is_pictures
from faqonnx.runtime.session import Session
from faqonnx.training.interpreter import as_tensor

MAX_SAMPLES, MAX_VALUES = 200_000, 1 << 28  # they are held in memory: 1 GB
_TEMPERATURE = 2.0
_LABEL_WEIGHT = 0.25
_PLAIN_SHARE = 0.25  # of the batches
_WARM_UP = 0.05


@dataclass(frozen=True)
class TeacherBatch:
    """A batch, and the original model's outputs for it."""

    inputs: dict[str, Tensor]
    labels: Tensor | None
    expected: list[Tensor]
    label_weight: float = _LABEL_WEIGHT

    @classmethod
    def from_teacher(cls, batch: Batch, teacher: Session, device: torch.device) -> "TeacherBatch":
        """Run the teacher on the batch as it is."""
        labels = None
        if batch.labels is not None:
            padded = np.resize(class_numbers(batch.labels, "The data"), batch.samples + batch.padding)
            labels = torch.from_numpy(padded).to(device)
        inputs = {name: as_tensor(array).to(device) for name, array in batch.inputs.items()}
        return cls(inputs, labels, [as_tensor(output).to(device) for output in teacher.run(batch.inputs)])

    @classmethod
    def augmented(cls, batch: Batch, teacher: Session, device: torch.device) -> "TeacherBatch":
        """Make a batch whose samples are usually blended (mixup), and whose pictures are shifted and mirrored.

        That keeps a few thousand samples from being learned by heart. Whatever it does to a sample, the original
        model still says what the outputs should be. Only the labels no longer hold.
        """
        random = np.random.default_rng(int(torch.randint(1 << 62, ())))
        if random.random() < _PLAIN_SHARE or any(array.dtype.kind != "f" for array in batch.inputs.values()):
            return cls.from_teacher(batch, teacher, device)
        share, inputs = random.uniform(0.7, 1), {}
        for name, array in batch.inputs.items():
            if is_pictures(array.shape):
                axes = (1, 2) if array.shape[3] < array.shape[1] else (2, 3)
                array = np.roll(array, [round(array.shape[axis] * random.uniform(-1, 1) / 8) for axis in axes], axes)
                array = np.flip(array, axes[1]) if random.random() < 0.5 else array
            neighbours = np.roll(array, 1, 0 if array.ndim else None)
            inputs[name] = np.asarray(share * array + (1 - share) * neighbours, order="C")
        return replace(cls.from_teacher(replace(batch, inputs=inputs), teacher, device), label_weight=0)

    def distillation_loss(self, outputs: Sequence[Tensor]) -> Tensor:
        """Return how far these outputs are from the teacher's.

        With labels, the first output is taken as a classifier's scores. Without, all float outputs are compared.
        """
        if self.labels is None:
            pairs = [pair for pair in zip(outputs, self.expected, strict=True) if pair[1].is_floating_point()]
            return torch.stack(
                [functional.mse_loss(ours, theirs) / (theirs.square().mean() + 1e-12) for ours, theirs in pairs]
            ).mean()
        ours, theirs = outputs[0].flatten(1), self.expected[0].flatten(1)
        if theirs.min() >= 0 and torch.allclose(theirs.sum(1), torch.ones(()), atol=0.1):  # probabilities
            ours, theirs = (ours + 1e-3).log(), (theirs + 1e-3).log()
        student, teacher = (functional.log_softmax(logits / _TEMPERATURE, 1) for logits in (ours, theirs))
        divergence = functional.kl_div(student, teacher, reduction="batchmean", log_target=True) * _TEMPERATURE**2
        return divergence + self.label_weight * functional.cross_entropy(ours, self.labels)


@dataclass(frozen=True)
class Schedule:
    """How long and in what order to train, and where to keep the checkpoint that a stopped run resumes from."""

    epochs: int
    batch_size: int
    seed: int
    checkpoint: Path | None
    identity: str  # of the inputs and settings, so that another run's checkpoint is not taken up

    def __post_init__(self) -> None:
        if self.epochs < 1 or self.batch_size < 1 or not 0 <= self.seed < 1 << 63:
            raise InputError("Give at least one epoch, a batch size of 1 or more, and a seed from 0 to 2^63 - 1.")

    def drop_checkpoint(self) -> None:
        if self.checkpoint:
            self.checkpoint.unlink()


def pick_device(name: str | None) -> torch.device:
    with blame(
        f"The device {name} cannot be used", "Give cpu, or cuda if there is a GPU.", RuntimeError, AssertionError
    ):
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device


def train(
    module: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Callable[[Batch, float], Tensor],
    judge: Callable[[], float],
    batches: Sequence[Batch],
    schedule: Schedule,
    progress: Progress,
) -> list[float]:
    """Train the module, and leave it as it was at the epoch with the lowest validation loss.

    `judge` computes that loss, and its values at the start and after each epoch are returned.
    `loss` gives a batch's training loss, and is also told how much of the training is done, from 0 to 1.
    """
    rates = [group["lr"] for group in optimizer.param_groups]
    state = _resumed(schedule, module, optimizer) or {"history": [judge()], "best": copy.deepcopy(module.state_dict())}
    history: list[float] = state["history"]
    for epoch in range(len(history) - 1, schedule.epochs):
        random = np.random.default_rng([schedule.seed, epoch])
        torch.manual_seed(random.integers(1 << 62))
        module.train()
        steps = 0
        for share, batch in _shuffled(batches, schedule.batch_size, random):
            done = (epoch + share) / schedule.epochs
            progress(f"Training, epoch {epoch + 1} of {schedule.epochs}", round(1000 * done), 1000)
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min(done / _WARM_UP + 0.02, 1) * (1 + math.cos(math.pi * done)) / 2
            optimizer.zero_grad()
            torch.autograd.backward(loss(batch, done))
            if nn.utils.clip_grad_norm_(module.parameters(), 1e3).isfinite():
                optimizer.step()
                steps += 1
        if not steps:
            raise InputError(
                "Every gradient is NaN or infinite, so nothing can be learned. Look for such values in the model."
            )
        module.eval()
        history.append(judge())
        if history[-1] < min(history[:-1]):
            state["best"] = copy.deepcopy(module.state_dict())
        if schedule.checkpoint:
            state |= {"identity": schedule.identity, "module": module.state_dict(), "optimizer": optimizer.state_dict()}
            _save_checkpoint(schedule.checkpoint, state)
    module.load_state_dict(state["best"])
    module.eval()
    return history


def _save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Replace the checkpoint. If that fails, the one before it stays."""
    content = io.BytesIO()  # writing to a file, torch would hide a full disk behind a RuntimeError of its own
    torch.save(state, content)
    try:
        with written_whole(path) as file:
            file.write(content.getbuffer())
    except InputError as error:
        raise InputError(
            f"{error} It needs {content.tell() / 1e6:,.1f} MB. The same command then resumes after the last saved epoch."
        ) from error


def _resumed(schedule: Schedule, module: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Load any checkpoint into the module and the optimizer, and return all that it holds."""
    path = schedule.checkpoint
    if path is None or not path.exists():
        return {}
    try:
        state: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        identity = state["identity"]
    except Exception as error:  # torch's own message advises loading it unsafely
        raise InputError(
            f"Cannot resume from {path}, which is no whole checkpoint. Delete it to start afresh."
        ) from error
    if identity != schedule.identity:
        raise InputError(
            f"{path} is from a run with other inputs or settings. Repeat that run, or delete it to start afresh."
        )
    module.load_state_dict(state["module"])
    optimizer.load_state_dict(state["optimizer"])
    return state


def _shuffled(batches: Sequence[Batch], size: int, random: np.random.Generator) -> Iterator[tuple[float, Batch]]:
    """Yield new batches of samples of one shape, each with the share of the epoch before it."""
    alike: dict[object, list[tuple[Batch, int]]] = defaultdict(list)
    for batch in batches:
        shapes = tuple(batch.rows(array).shape[1:] for array in batch.inputs.values())
        alike[shapes] += [(batch, row) for row in range(batch.samples)]
    plans = [
        [samples[place] for place in places]
        for samples in alike.values()
        for places in np.resize(random.permutation(len(samples)), (-(-len(samples) // size), size))
    ]
    for done, place in enumerate(random.permutation(len(plans))):
        plan = plans[place]
        first = plan[0][0]
        if any(first.rows(array).ndim > array.ndim for array in first.inputs.values()):  # its first axis is no batch
            yield done / len(plans), first
            continue
        inputs = {name: np.stack([batch.inputs[name][row] for batch, row in plan]) for name in first.inputs}
        labels = [batch.labels[row : row + 1] for batch, row in plan if batch.labels is not None]
        yield done / len(plans), Batch(inputs, join_labels(labels) if len(labels) == size else None, size)
