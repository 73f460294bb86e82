"""The original's outputs for a few batches, against which a rewritten model is checked."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from faqonnx.base.weight import Array
from faqonnx.data.dataset import Batch
from faqonnx.data.signature import Signature
from faqonnx.data.tokens import TokenInputs
from faqonnx.evaluation.comparison import Comparison
from faqonnx.evaluation.last_layers import is_lost, last_layers
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.scores import Scores
from faqonnx.evaluation.tasks.choice import choose_task
from faqonnx.evaluation.tasks.task import Example, Outputs, Task, named_outputs
from faqonnx.evaluation.tasks.unclear import Unclear
from faqonnx.graph.builder import with_outputs
from faqonnx.graph.model import Model
from faqonnx.graph.scope import Scope
from faqonnx.runtime.cached import WithCache, needs_token_by_token
from faqonnx.runtime.exact import Change
from faqonnx.runtime.outputs import LEFT_OUT, RealValues
from faqonnx.runtime.session import Session
from faqonnx.runtime.stretches import run_model


@dataclass(frozen=True)
class ReferenceOutputs:
    """A few batches, and what the original model gives for each."""

    batches: list[Batch]
    outputs: list[list[Array]]
    axes: dict[str, int]  # of the channels, in the result of each last layer
    results: list[dict[str, Array]]  # of those layers
    with_cache: list[list[Array]]  # the outputs of a merged decoder's second branch; empty for other models
    token_by_token: bool  # how that branch is run
    synthetic: bool = False

    @classmethod
    def of(cls, original: Model, batches: Sequence[Batch], *, synthetic: bool = False) -> "ReferenceOutputs":
        scope, feeds = Scope(original), [batch.inputs for batch in batches]
        tokens, axes = TokenInputs.find(scope), last_layers(scope)
        if tokens and tokens.scores_tokens and len(axes) == 1:  # that is the logits, which are too large to hold twice
            axes = {}
        outputs, results = run_watching(original, feeds, axes, caches=True)
        with_cache, token_by_token = [], False
        if tokens and tokens.can_switch_to_cache(feeds[0]):
            session = Session.exact(original)
            token_by_token = needs_token_by_token(session, feeds[0])
            with_cache = list(map(WithCache(session, token_by_token).run, feeds))
        return cls(list(batches), outputs, axes, results, with_cache, token_by_token, synthetic)

    @property
    def feeds(self) -> list[dict[str, Array]]:
        return [batch.inputs for batch in self.batches]

    def task(self, model: Model, options: TaskOptions) -> Task:
        """Return the task that the outputs are compared by."""
        first = self._named(model, self.outputs[:1])[0]
        example = Example(model, replace(self.batches[0], labels=None), first, options)
        tokens = Signature.of(model).tokens
        if tokens and tokens.scores_tokens and tokens.length == 1 and options == TaskOptions():
            return Unclear(example)  # no token follows, so there is no perplexity
        return choose_task(example)

    def compare(self, model: Model, options: TaskOptions, change: Change | None = None) -> Comparison:
        """`change` gives layers other codes than the model stores, such as those that a chip reads.

        Of a merged decoder's two branches, the worse one counts.
        """
        task = self.task(model, options)
        outputs, results = run_watching(model, self.feeds, self.axes, change)
        branches = [self._compare_branch(task, model, outputs, self.outputs)]
        if self.with_cache:
            runner = WithCache(Session.exact(model, change), self.token_by_token)
            branches.append(self._compare_branch(task, model, list(map(runner.run, self.feeds)), self.with_cache))
        worst = min(branches, key=lambda branch: (not branch.is_far, branch.score))
        if worst.is_conclusive and len(self.axes) == 1:  # the task sees all that there is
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

    def _compare_branch(
        self, task: Task, model: Model, ours: list[list[Array]], theirs: list[list[Array]]
    ) -> Comparison:
        scores = Scores(task)
        for batch, found, expected in zip(
            self.batches, self._named(model, ours), self._named(model, theirs), strict=True
        ):
            scores.add(replace(batch, labels=None), found, task.read(batch, expected))
        comparison = task.compare(scores.measurements)
        # Made-up tokens are no text, so they have no perplexity to speak of.
        figures = [figure for name, figure in scores.figures.items() if not (self.synthetic and "perplexity" in name)]
        return replace(
            comparison,
            samples=scores.samples,
            task=task.name,
            figures={figure.name: figure.value for figure in figures},
            in_words=", ".join(f"{figure.title} {figure.form.format(figure.value)}" for figure in figures),
            meanings={figure.label: figure.meaning for figure in figures},
        )


def run_watching(
    model: Model,
    feeds: list[dict[str, Array]],
    watched: Collection[str],
    change: Change | None = None,
    *,
    caches: bool = False,
) -> tuple[list[list[Array]], list[dict[str, Array]]]:
    """Return for each batch the model's outputs, and by name the `watched` tensors."""
    own = [output.name for output in model.proto.graph.output]
    added = [name for name in dict.fromkeys(watched) if name not in own]
    found = run_model(with_outputs(model, added) if added else model, feeds, change, caches=caches)
    results = [{name: batch[(own + added).index(name)] for name in watched} for batch in found]
    return [batch[: len(own)] for batch in found], results
