"""Distilling a model's head into a bottleneck."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from faqonnx.base.errors import InputError
from faqonnx.base.progress import Progress
from faqonnx.data.dataset import Batch
from faqonnx.data.holdout import Holdout
from faqonnx.evaluation.tasks.classify import check_labels
from faqonnx.graph.builder import with_outputs
from faqonnx.graph.halves import SplitModel
from faqonnx.graph.model import Model
from faqonnx.graph.scope import Scope
from faqonnx.runtime.session import Session
from faqonnx.splitting.bottleneck.codecs import Codec, CodecInterface
from faqonnx.training.interpreter import Interpreter
from faqonnx.training.loop import Schedule, TeacherBatch, train

_RATE, _PRIOR_RATE = 1e-2, 3e-2
_HEAD_ALONE = 0.7  # the share of the training that only matches the cut, which takes half the time
_OUTPUT_WEIGHT = 0.05  # of the loss at the model's outputs, beside that at the cut


class Teacher:
    """The original model and the data, which together train a bottleneck to give the tensor at the cut."""

    def __init__(self, original: Model, plain: SplitModel, holdout: Holdout, device: torch.device) -> None:
        """`plain` is the original, cut where the decoder is to end. Some samples must be held back."""
        self._fitting, self._held, dataset = holdout.fitting, holdout.held, holdout.dataset
        batches = self._fitting + self._held
        self._cut, self._picture, self._device = plain.link[0], next(iter(batches[0].inputs)), device
        self._tail = Interpreter(Scope(plain.tail)).to(device)
        self._whole, self._head = Session.exact(with_outputs(original, [self._cut])), Session.exact(plain.head)
        if len({batch.inputs[self._picture].shape[1:] for batch in batches}) > 1:
            raise InputError(
                f"{dataset.name} has pictures of several sizes, and a bottleneck is built for one. Resize them."
            )
        answers, *_, features = zip(*(self._whole.run(batch.inputs) for batch in self._held), strict=True)
        check_labels(original, dataset, batches, self._held[0].rows(answers[0]))
        pictures = [batch.inputs[self._picture] for batch in self._held]
        self.interface = CodecInterface.measure(np.concatenate(pictures), np.concatenate(features))

    def teach(self, codec: Codec, beta: float, speed: float, schedule: Schedule, progress: Progress) -> list[float]:
        """Train the codec, and return its loss on the held-back samples at the start and after each epoch."""
        codec.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        layers = {"params": [*codec.encoder.parameters(), *codec.decoder.parameters()], "lr": speed * _RATE}
        prior = {"params": list(codec.parameters(recurse=False)), "lr": speed * _PRIOR_RATE}

        def loss(batch: Batch, done: float) -> Tensor:
            source = self._head if done < _HEAD_ALONE else self._whole
            return self._loss(codec, beta, TeacherBatch.augmented(batch, source, self._device))

        @torch.no_grad()
        def judge() -> float:
            examples = (TeacherBatch.from_teacher(batch, self._whole, self._device) for batch in self._held)
            return fmean(float(self._loss(codec, beta, example)) for example in examples)

        optimizer = torch.optim.Adam([layers, prior], fused=True)
        return train(codec.eval(), optimizer, loss, judge, self._fitting, schedule, progress)

    def _loss(self, codec: Codec, beta: float, example: TeacherBatch) -> Tensor:
        *answers, features = example.expected
        given, bits = codec(example.inputs[self._picture].contiguous(memory_format=torch.channels_last))
        distortion: Tensor = functional.mse_loss(given, features) / self.interface.deviation**2
        if answers:
            outputs = self._tail({self._cut: given})
            distortion = distortion + _OUTPUT_WEIGHT * replace(example, expected=answers).distillation_loss(outputs)
        rate: Tensor = bits.mean() / math.prod(self.interface.features)
        return distortion + beta * rate
