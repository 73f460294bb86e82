"""How close a model's outputs are to the original's, on inputs that it was not fitted on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.conversion.result import Likeness
from faqonnx.conversion.statistics.made_up import made_up
from faqonnx.data.dataset import Batch
from faqonnx.data.signature import Signature
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.scores import Scores
from faqonnx.evaluation.tasks.choice import choose_task
from faqonnx.evaluation.tasks.task import Example, named_outputs
from faqonnx.graph.model import Model
from faqonnx.graph.weights.network import Network
from faqonnx.runtime.exact import Change
from faqonnx.runtime.outputs import LEFT_OUT, RealValues
from faqonnx.runtime.stretches import run_model

_MAX_LOGITS = 1 << 25  # of a decoder, in all samples that are compared


def most_compared(signature: Signature, batch: Batch) -> int | None:
    """How many samples like these may have their logits held. None unless the model scores a whole vocabulary."""
    if not (tokens := signature.tokens) or not tokens.scores_tokens or not tokens.vocabulary:
        return None
    return max(_MAX_LOGITS // (batch.inputs[tokens.ids].shape[1] * tokens.vocabulary), 1)


@dataclass(frozen=True)
class Baseline:
    """A few batches, and the original model's outputs for them."""

    batches: list[Batch]
    outputs: list[list[Array]]
    synthetic: bool = False

    @classmethod
    def of(cls, original: Model, batches: Sequence[Batch], *, synthetic: bool = False) -> "Baseline":
        return cls(list(batches), run_model(original, [batch.inputs for batch in batches]), synthetic)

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

    def compare(self, model: Model, options: TaskOptions, change: Change | None = None) -> Likeness:
        """`change` gives layers other codes than the model stores, such as those that a chip reads."""
        real, batches = RealValues(model), [replace(batch, labels=None) for batch in self.batches]
        found = run_model(model, self.feeds, change, caches=False)
        without_caches = [
            [LEFT_OUT if own is LEFT_OUT else theirs for own, theirs in zip(found[0], outputs, strict=True)]
            for outputs in self.outputs
        ]
        ours, expected = (
            [named_outputs(model, batch, real(outputs)) for batch, outputs in zip(batches, side, strict=True)]
            for side in (found, without_caches)
        )
        scores = Scores(task := choose_task(Example(model, batches[0], expected[0], options)))
        for batch, outputs, reference in zip(batches, ours, expected, strict=True):
            scores.add(batch, outputs, task.read(batch, reference))
        closeness = task.closeness(scores.measurements)
        # Made-up tokens are no text, so they have no perplexity to speak of.
        figures = [figure for name, figure in scores.figures.items() if not (self.synthetic and "perplexity" in name)]
        return Likeness(
            samples=scores.samples,
            task=task.name,
            figures={figure.name: figure.value for figure in figures},
            in_words=", ".join(f"{figure.title} {figure.form.format(figure.value)}" for figure in figures),
            score=closeness.score,
            is_far=closeness.far,
            telling=closeness.telling,
            meanings={figure.label: figure.meaning for figure in figures},
        )
