"""Scoring any number of models on one set of data, against one reference."""

from collections.abc import Collection, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from faqonnx.base.progress import Progress, silent
from faqonnx.base.weight import Array
from faqonnx.data.dataset import Batch, Dataset, prefetched
from faqonnx.data.digest import DataDigest
from faqonnx.data.fingerprints import fingerprints, refuse_fitted
from faqonnx.data.signature import Signature
from faqonnx.evaluation.coverage import Coverage, find_coverage
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.scores import Scores
from faqonnx.evaluation.tasks.choice import choose_task
from faqonnx.evaluation.tasks.task import Example, Outputs, Task, named_outputs
from faqonnx.graph.model import Model
from faqonnx.runtime.cached import WithCache, needs_token_by_token
from faqonnx.runtime.session import Session

_KEPT_BYTES = 1 << 28  # of the reference's outputs; beyond that it runs again


class Runner(Protocol):
    """A session, or something that runs like one."""

    @property
    def signature(self) -> Signature: ...

    @property
    def fitted(self) -> set[str]:
        """The fingerprints of the samples that must not judge it."""

    def run(self, inputs: dict[str, Array], /) -> list[Array]: ...

    def real(self, outputs: list[Array], /) -> list[Array]: ...


class Evaluator:
    """Runs models that have the outputs of `model`, and scores them by its task.

    `digest` identifies the data, once `score` has been asked for it.
    """

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        reference: Session | None,
        options: TaskOptions,
        *,
        batch_size: int | None = None,
    ) -> None:
        self.dataset, self.digest = dataset, ""
        self._model, self._options, self._batch_size = model, options, batch_size
        self._reference: Session | WithCache | None = reference
        self._task: Task | None = None
        self._distinct: int | None = None
        self._kept: list[Any] = []  # what the task read from the reference, for the first batches
        self._room = 0  # the bytes that may still be kept
        self._token_by_token: bool | None = None  # how a merged decoder's cache is run; None for other models
        self._of_cache: Evaluator | None = None  # scores that branch, against the reference's
        self._coverages: dict[frozenset[str], Coverage] = {}

    def score_reference(self) -> Scores:
        """Score the reference against itself, and keep its outputs for the models that follow."""
        assert self._reference
        self._room = _KEPT_BYTES
        return self.score(self._reference, digest=True)

    def score(
        self, runner: Runner, progress: Progress = silent, *, digest: bool = False, most_wrong: int | None = None
    ) -> Scores:
        """Score one model. This stops early, with fewer samples, once more than `most_wrong` of them were wrong."""
        scores, hashed, seen = None, DataDigest(), set[str]()
        for place, batch in enumerate(prefetched(self._batches(runner))):
            progress("Evaluating", scores.samples if scores else 0, self.dataset.source.samples)
            outputs = self._run(runner, batch)
            expected = None
            if self._reference and place >= len(self._kept):
                expected = outputs if runner is self._reference else self._run(self._reference, batch)
            if self._task is None:
                self._task = self._choose_task(self._reference or runner, batch, expected or outputs)
            scores = scores or Scores(self._task)
            scores.add(batch, outputs, self._reference_answers(place, batch, expected))
            if digest:
                hashed.add(batch)
                seen.update(fingerprints(batch))
            if most_wrong is not None and scores.wrong > most_wrong:
                return scores
        assert scores  # data without samples is refused
        if digest:
            self.digest, self._distinct = hashed.hexdigest(), len(seen)
        scores.distinct = self._distinct
        return scores

    def score_branches(self, session: Session, progress: Progress = silent, **how: Any) -> list[Scores]:
        """Score a model as `score` does. A merged decoder is scored twice: without a cache, and with one."""
        scores = self.score(session, progress, **how)
        if self._token_by_token is None:
            return [scores]
        if self._of_cache is None:
            twin = copy(self)
            twin._kept, twin._room = [], _KEPT_BYTES if self._kept else 0
            if isinstance(self._reference, Session):
                twin._reference = WithCache(self._reference, self._token_by_token)
            self._of_cache = twin
        cached = self._of_cache.score(WithCache(session, self._token_by_token), progress)
        scores.branch, cached.branch = "without a cache", "with a cache"
        return [scores, cached]

    def coverage(self, outputs: Collection[str]) -> Coverage:
        """Find which of the model's layers have a say in these outputs, on this data. Score a model first."""
        if (key := frozenset(outputs)) not in self._coverages:
            self._coverages[key] = find_coverage(self._model, key, partial(self._differ, key))
        return self._coverages[key]

    def __getstate__(self) -> dict[str, Any]:
        """Once there is a task, it carries the user's metric to a worker."""
        return vars(self) | {"_options": replace(self._options, metric=None) if self._task else self._options}

    def _batches(self, runner: Runner) -> Iterator[Batch]:
        signature = runner.signature.shared_with(self._reference.signature) if self._reference else runner.signature
        batches = self.dataset.batches(signature, self._batch_size)
        return refuse_fitted(batches, runner.fitted, self.dataset.name, signature.tokens)

    def _choose_task(self, runner: Runner, batch: Batch, outputs: Outputs) -> Task:
        """Learn from the first batch how the model is run and judged."""
        run, tokens = None, runner.signature.tokens
        if isinstance(runner, Session):
            run = partial(self._run, runner)
            if tokens and tokens.can_switch_to_cache(batch.inputs):
                self._token_by_token = needs_token_by_token(runner, batch.inputs)
        original = self._reference.source if isinstance(self._reference, Session) else None
        return choose_task(Example(self._model, batch, outputs, self._options, self.dataset, run, original))

    def _differ(self, outputs: Collection[str], one: Session, other: Session) -> bool:
        pairs: list[tuple[Runner, Runner]] = [(one, other)]
        if self._token_by_token is not None:
            pairs.append((WithCache(one, self._token_by_token), WithCache(other, self._token_by_token)))
        for batch in self._batches(one):
            for pair in pairs:
                ours, theirs = (self._run(runner, batch) for runner in pair)
                if not all(np.array_equal(ours[name], theirs[name], equal_nan=True) for name in outputs):
                    return True
        return False

    def _run(self, runner: Runner, batch: Batch) -> Outputs:
        run = runner.run_without_caches if isinstance(runner, Session) else runner.run
        outputs, tokens = named_outputs(self._model, batch, runner.real(run(batch.inputs))), runner.signature.tokens
        return {name: output for name, output in outputs.items() if not tokens or name not in tokens.cache_outputs}

    def _reference_answers(self, place: int, batch: Batch, expected: Outputs | None) -> Any:
        """What the task reads from the reference's outputs for this batch, or None if there is no reference."""
        if expected is None:
            return self._kept[place] if self._reference else None
        assert self._task
        answers = self._task.read(batch, expected)
        if place == len(self._kept) and self._room > 0:
            self._room -= _bytes_in(answers)
            if self._room >= 0:
                self._kept.append(answers)
        return answers


def _bytes_in(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_bytes_in, value))
    return value.nbytes if isinstance(value, np.ndarray) else 0
