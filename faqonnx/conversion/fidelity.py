"""How close a model's outputs are to the original's, on inputs that it was not fitted on."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from onnx import ValueInfoProto

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.conversion.result import Likeness
from faqonnx.conversion.statistics.made_up import made_up
from faqonnx.data.dataset import Batch
from faqonnx.data.signature import Signature
from faqonnx.data.tokens import TokenInputs
from faqonnx.evaluation.last_layers import is_lost, last_layers
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.scores import Scores
from faqonnx.evaluation.tasks.choice import choose_task
from faqonnx.evaluation.tasks.task import Example, Outputs, Task, named_outputs
from faqonnx.evaluation.tasks.unclear import Unclear
from faqonnx.graph.model import Model
from faqonnx.graph.scope import Scope
from faqonnx.graph.weights.network import Network
from faqonnx.runtime.cached import WithCache, needs_token_by_token
from faqonnx.runtime.exact import Change
from faqonnx.runtime.outputs import LEFT_OUT, RealValues
from faqonnx.runtime.session import Session
from faqonnx.runtime.stretches import run_model

_MAX_LOGITS = 1 << 25  # of a decoder, in all samples that are compared


def most_compared(signature: Signature, batch: Batch) -> int | None:
    """How many samples like these may have their logits held. None unless the model scores a whole vocabulary."""
    if not (tokens := signature.tokens) or not tokens.scores_tokens or not tokens.vocabulary:
        return None
    return max(_MAX_LOGITS // (batch.inputs[tokens.ids].shape[1] * tokens.vocabulary), 1)


@dataclass(frozen=True)
class Baseline:
    """A few batches, and what the original model gives for each."""

    batches: list[Batch]
    outputs: list[list[Array]]
    axes: dict[str, int]  # of the channels, in the result of each last layer
    results: list[dict[str, Array]]  # of those layers
    with_cache: list[list[Array]]  # the outputs of a merged decoder's second branch; empty for other models
    token_by_token: bool  # how that branch is run
    synthetic: bool = False

    @classmethod
    def of(cls, original: Model, batches: Sequence[Batch], *, synthetic: bool = False) -> "Baseline":
        scope, feeds = Scope(original), [batch.inputs for batch in batches]
        tokens, axes = TokenInputs.find(scope), last_layers(scope)
        if tokens and tokens.scores_tokens and len(axes) == 1:  # that is the logits, which are too large to hold twice
            axes = {}
        outputs, results = _run(original, feeds, axes, caches=True)
        with_cache, token_by_token = [], False
        if tokens and tokens.can_switch_to_cache(feeds[0]):
            session = Session.exact(original)
            token_by_token = needs_token_by_token(session, feeds[0])
            with_cache = list(map(WithCache(session, token_by_token).run, feeds))
        return cls(list(batches), outputs, axes, results, with_cache, token_by_token, synthetic)

    @classmethod
    def made_up(cls, network: Network) -> "Baseline | None":
        """Run other probes than those that the prior is measured on. None if the model does not run on them."""
        with suppress(InputError):
            batches, tokens = [], Signature.of(network.model).tokens
            for inputs in made_up(network, seed=1):
                lengths = {
                    len(array) if array.ndim else 1 for array in ([inputs[tokens.ids]] if tokens else inputs.values())
                }
                batches.append(Batch(inputs, None, lengths.pop() if len(lengths) == 1 else 1))
            if batches and (most := most_compared(Signature.of(network.model), batches[0])):
                batches = batches[: max(most // 2 // batches[0].samples, 1)]
            return cls.of(network.model, batches, synthetic=True) if batches else None
        return None

    @property
    def feeds(self) -> list[dict[str, Array]]:
        return [batch.inputs for batch in self.batches]

    def subset(self, places: Sequence[int]) -> "Baseline":
        """Return the baseline of these of its batches."""
        parts: dict[str, Any] = {
            name: [values[place] for place in places]
            for name in ("batches", "outputs", "results", "with_cache")
            if (values := getattr(self, name))
        }
        return replace(self, **parts)

    def task(self, model: Model, options: TaskOptions) -> Task:
        """Return the task that the outputs are compared by."""
        batch = replace(self.batches[0], labels=None)
        example, tokens = (
            Example(model, batch, self._named(model, self.outputs[:1])[0], options),
            Signature.of(model).tokens,
        )
        is_one_step = (
            tokens and tokens.scores_tokens and tokens.length == 1
        )  # no token follows, so there is no perplexity
        return Unclear(example) if is_one_step and options == TaskOptions() else choose_task(example)

    def compare(self, model: Model, options: TaskOptions, change: Change | None = None) -> Likeness:
        """`change` gives layers other codes than the model stores, such as those that a chip reads.

        Of a merged decoder's two branches, the worse one counts.
        """
        task, (outputs, results) = self.task(model, options), _run(model, self.feeds, self.axes, change, caches=False)
        branches = [self._likeness(task, model, outputs, self.outputs)]
        if self.with_cache:
            runner = WithCache(Session.exact(model, change), self.token_by_token)
            branches.append(self._likeness(task, model, list(map(runner.run, self.feeds)), self.with_cache))
        worst = min(branches, key=lambda likeness: (not likeness.is_far, likeness.score))
        if worst.telling and len(self.axes) == 1:  # the task sees all that there is
            return worst
        lost = (
            is_lost([each[name] for each in results], [each[name] for each in self.results], axis)
            for name, axis in self.axes.items()
        )
        return replace(worst, is_far=worst.is_far or any(lost))

    def _named(self, model: Model, side: list[list[Array]]) -> list[Outputs]:
        """The real values of the outputs for the first batches, without a decoder's caches."""
        real, tokens = RealValues(model), Signature.of(model).tokens
        is_cache = [bool(tokens and output.name in tokens.cache_outputs) for output in model.proto.graph.output]
        kept = (
            [LEFT_OUT if cache else each for each, cache in zip(outputs, is_cache, strict=True)] for outputs in side
        )
        return [named_outputs(model, batch, real(outputs)) for batch, outputs in zip(self.batches, kept, strict=False)]

    def _likeness(self, task: Task, model: Model, ours: list[list[Array]], expected: list[list[Array]]) -> Likeness:
        scores, batches = Scores(task), [replace(batch, labels=None) for batch in self.batches]
        for batch, outputs, reference in zip(
            batches, self._named(model, ours), self._named(model, expected), strict=True
        ):
            scores.add(batch, outputs, task.read(batch, reference))
        closeness = task.compare(scores.measurements)
        # Made-up tokens are no text, so they have no perplexity to speak of.
        figures = [figure for name, figure in scores.figures.items() if not (self.synthetic and "perplexity" in name)]
        return Likeness(
            samples=scores.samples,
            task=task.name,
            figures={figure.name: figure.value for figure in figures},
            in_words=", ".join(f"{figure.title} {figure.form.format(figure.value)}" for figure in figures),
            score=closeness.score,
            is_far=closeness.is_far,
            telling=closeness.is_conclusive,
            meanings={figure.label: figure.meaning for figure in figures},
        )


def _run(
    model: Model, feeds: list[dict[str, Array]], inner: Collection[str], change: Change | None = None, *, caches: bool
) -> tuple[list[list[Array]], list[dict[str, Array]]]:
    """Return for each batch the model's outputs, and by name these `inner` tensors."""
    own = [output.name for output in model.proto.graph.output]
    if added := [name for name in inner if name not in own]:
        model = Model.load(model)
        model.proto.graph.output.extend(ValueInfoProto(name=name) for name in added)
    found, places = run_model(model, feeds, change, caches=caches), {name: (own + added).index(name) for name in inner}
    results = [{name: batch[place] for name, place in places.items()} for batch in found]
    return [batch[: len(own)] for batch in found], results
