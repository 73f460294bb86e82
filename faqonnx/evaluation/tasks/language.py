"""Language: a decoder scores every word of its vocabulary as the next token, at each position."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array, blocks
from faqonnx.data.batches import Batch
from faqonnx.data.signature import Signature
from faqonnx.data.tokens import TokenInputs
from faqonnx.evaluation import estimates
from faqonnx.evaluation.comparison import Comparison
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.scores import NOT_FINITE
from faqonnx.evaluation.tasks.causality import sees_later_tokens
from faqonnx.evaluation.tasks.task import Example, Measurements, Outputs, Task

_NO_LOGITS = re.compile(r"embed|hidden", re.IGNORECASE)
_FAR_KL = math.log(2)  # about where the perplexity doubles
_BLOCK = 1 << 17  # logits at a time, which stay in the processor's cache
_NUMBER = "{:.5g}"
_CHECK_TEXT = "Check that the tokenizer is the model's own, and give ordinary text that the model knows, or more of it."


class Logits(NamedTuple):
    """The logits, and for each position [samples, tokens] the best token and the log of the softmax's denominator."""

    logits: Array
    best: Array
    log_total: Array


class Language(Task):
    """The target at each position is the token that follows it. A position is judged if neither of the two is masked."""

    name = "language"
    headlines = ("perplexity",)

    def __init__(self, example: Example) -> None:
        super().__init__(example)
        tokens = Signature.of(example.model).tokens
        if tokens is None or (output := logits_name(example, tokens)) is None:
            raise InputError(
                "--task language needs a model that takes token ids [samples, tokens], and gives logits [samples, tokens,"
                f" vocabulary]. This one's first output is {list(example.first_output.shape[1:])} a sample."
                " Export it with the logits of all positions, or give another --task."
            )
        if example.options.task and sees_later_tokens(example, tokens, output):
            raise InputError(
                "The model's scores at a position depend on later tokens, so it is no causal decoder, and has no"
                " perplexity. For a masked language model, give --task classify."
            )
        self._ids, self._mask, self._output = tokens.ids, tokens.mask, output
        self.judged_outputs = [output]
        self._vocabulary = example.outputs[output].shape[2]
        if example.batch.labels is not None and not example.options.metric:
            self.notes.append("The labels are not used, since a decoder's targets are the next tokens.")

    @classmethod
    def recognises(cls, example: Example) -> bool:
        """An output is as wide as the vocabulary, and a trial shows that no position sees the tokens after it."""
        if not any(output.ndim == 3 for output in example.outputs.values()):
            return False
        tokens = Signature.of(example.model).tokens
        if tokens is None or not (tokens.vocabulary or tokens.cache_outputs):
            return False
        output = logits_name(example, tokens)
        return output is not None and not sees_later_tokens(example, tokens, output)

    def read(self, batch: Batch, outputs: Outputs) -> Logits:
        logits = outputs[self._output]
        rows = logits.reshape(-1, logits.shape[2])
        best, log_total = np.empty(len(rows), np.int32), np.empty(len(rows))
        with np.errstate(all="ignore"):
            for block, values in _blocks(rows):
                best[block] = values.argmax(1)
                top = np.take_along_axis(values, best[block, None], 1)
                shifted = values - top
                log_total[block] = top[:, 0] + np.log(np.exp(shifted, out=shifted).sum(1), dtype=np.float64)
        best[~np.isfinite(log_total)] = -1
        return Logits(logits, best.reshape(logits.shape[:2]), log_total.reshape(logits.shape[:2]))

    def measure(self, batch: Batch, ours: Logits, reference: Logits | None) -> dict[str, Array]:
        ids = batch.rows(batch.inputs[self._ids])
        present = (
            batch.rows(batch.inputs[self._mask])[:, -ids.shape[1] :] != 0 if self._mask else np.ones_like(ids, bool)
        )
        judged = present[:, :-1] & present[:, 1:]
        targets = np.where(judged, ids[:, 1:], 0)
        if (outside := targets[(targets < 0) | (targets >= self._vocabulary)]).size:
            raise InputError(
                f"{self.data_name} has the token id {outside[0]}, but the model scores 0 to {self._vocabulary - 1}."
                " Use the model's own tokenizer, and mask any padding."
            )

        def total(values: Array) -> Array:
            """What is not a number is the worst there can be."""
            return np.asarray(np.where(np.isnan(values), np.inf, values).sum(1, where=judged))

        measured = {
            "tokens": judged.sum(1),
            "targets": targets[judged].astype(np.int32),
            "loss": total(_losses(ours, targets)),
            NOT_FINITE: (present & (ours.best < 0)).any(1),
        }
        if reference is None:
            return measured
        if reference.logits.shape != ours.logits.shape:
            raise InputError("The model and the reference have different vocabularies. Give the model's original.")
        answers = reference.best[:, :-1]
        return measured | {
            "reference loss": total(_losses(reference, targets)),
            "reference answers": answers[judged],
            "reference chances": np.exp(-_losses(reference, answers))[judged].astype(np.float32),
            "divergence": total(_divergences(ours, reference)[:, :-1]),
            "same": (judged & (ours.best[:, :-1] == answers) & (answers >= 0)).sum(1),
        }

    def figures(self, measurements: Measurements) -> list[Figure]:
        tokens, loss, blind = measurements["tokens"], measurements["loss"], self._blind_loss(measurements)
        meaning = "How many tokens the model hesitates between, in effect: exp of its mean loss on each next token."
        perplexity = self._per_token(loss, tokens, least=0).mapped(_exp)
        figures = [
            Figure("perplexity", "Perplexity", "perplexity", meaning, perplexity, _NUMBER, _exp(blind), "higher")
        ]
        if not self._reads_the_text(measurements) and (note := self._misfit(measurements)) not in self.notes:
            self.notes.append(note)
        if (theirs := measurements.get("reference loss")) is None:
            return figures
        room = max(blind - theirs.sum() / tokens.sum(), 0)  # what a model loses by ignoring its input
        with np.errstate(invalid="ignore"):
            growth = self._per_token(loss - theirs, tokens, least=-math.inf)
        commonest = np.unique(measurements["reference answers"], return_counts=True)[1].max() / tokens.sum()
        return [
            *figures,
            Figure(
                name="reference_perplexity",
                label="Reference perplexity",
                title="original's perplexity",
                meaning="The perplexity of the original, without faults.",
                estimate=self._per_token(theirs, tokens, least=0).mapped(_exp),
                form=_NUMBER,
                worse="higher",
            ),
            Figure(
                name="perplexity_ratio",
                label="Perplexity ratio",
                title="perplexity ratio",
                meaning="The model's perplexity over the original's, on the same tokens. 1 is no loss.",
                estimate=growth.mapped(_exp),
                form=_NUMBER,
                constant=_exp(room),
                worse="higher",
            ),
            Figure(
                name="kl",
                label="KL divergence",
                title="KL divergence",
                meaning="How far the next token's probabilities lie from the original's, in nats a token. 0 is the same.",
                estimate=self._per_token(measurements["divergence"], tokens, least=0),
                form="{:.4g}",
                constant=_least_constant_kl(measurements["reference answers"], measurements["reference chances"]),
                worse="higher",
            ),
            Figure(
                name="agreement",
                label="Next-token agreement",
                title="agreement",
                meaning="How often the model's likeliest next token is the original's.",
                estimate=_agreement(measurements["same"], tokens),
                constant=float(commonest),
            ),
        ]

    def compare(self, measurements: Measurements) -> Comparison:
        kl = float(measurements["divergence"].sum() / max(measurements["tokens"].sum(), 1))
        return Comparison(score=-kl, is_far=kl > _FAR_KL, is_conclusive=self._reads_the_text(measurements))

    def changed(self, outputs: Outputs, fault_free: Outputs) -> Array:
        """A campaign's engine keeps no masks, so here all positions count."""
        ours, expected = (side[self._output].argmax(-1) for side in (outputs, fault_free))
        return np.asarray((ours != expected).any(1))

    def require_something_to_lose(self, measurements: Measurements) -> None:
        if "reference loss" in measurements and not self._reads_the_text(measurements):
            raise InputError(self._misfit(measurements))

    def _per_token(self, sums: Array, tokens: Array, least: float) -> estimates.Estimate:
        """The tokens of one sample are not independent, so the bounds go by whole samples.

        An unseen failure turns one token into a blind guess, or does as much harm as in the worst sample that was seen.
        """
        if not np.isfinite(sums).all():
            return estimates.certain(math.inf, len(sums))
        sums, tokens = sums[tokens > 0], tokens[tokens > 0]
        value, guess = sums.sum() / tokens.sum(), math.log(self._vocabulary) / tokens.mean()
        return estimates.ratio(sums, tokens, ends=(least, math.inf), ruined=(value, value + guess))

    def _reads_the_text(self, measurements: Measurements) -> bool:
        """Whether the original, or the model if there is none, does better than one that ignores its input."""
        loss = measurements.get("reference loss", measurements["loss"])
        return bool(self._blind_loss(measurements) > loss.sum() / measurements["tokens"].sum())

    def _misfit(self, measurements: Measurements) -> str:
        loss = measurements.get("reference loss", measurements["loss"]).sum() / measurements["tokens"].sum()
        whose, so = "original's", "there is nothing to lose"
        if "reference loss" not in measurements:
            whose, so = "model's", "it is ruined, or the text does not fit it"
        return (
            f"The {whose} perplexity on {self.data_name} is {_exp(loss):,.0f}, and guessing by the tokens' frequencies"
            f" gives {_exp(self._blind_loss(measurements)):,.0f}, so {so}. {_CHECK_TEXT}"
        )

    def _blind_loss(self, measurements: Measurements) -> float:
        """The loss of guessing each token by the frequencies of all the others, with Witten and Bell's smoothing.

        Those frequencies give the text's topic away, which a ruined model does not know. So ln 2 is added, which doubles
        the perplexity, but at most up to ln(vocabulary / 4): a guess that takes all tokens alike must stay clearly worse.
        """
        counts = np.unique(measurements["targets"], return_counts=True)[1]
        if not len(counts):
            raise InputError(f"{self.data_name} has no token that follows another. Give samples of two tokens or more.")
        chances = (counts - 1 + len(counts) / self._vocabulary) / (counts.sum() - 1 + len(counts))
        loss = float(-np.average(np.log(chances), weights=counts))
        return max(loss, min(loss + math.log(2), math.log(self._vocabulary / 4)))


def _least_constant_kl(answers: Array, chances: Array) -> float:
    """A lower bound on the KL of any model that ignores its input, from the original's likeliest tokens and their chances.

    Telling only that token from all others can only lower the KL, and the constant that does best then is known.
    """
    chances = np.nan_to_num(chances.astype(np.float64)).clip(1e-12, 1 - 1e-12)
    weights = np.bincount(np.unique(answers, return_inverse=True)[1], chances)
    surprise = -weights @ np.log(weights / weights.sum()) / len(chances)
    return max(float(surprise + np.mean(chances * np.log(chances) + (1 - chances) * np.log1p(-chances))), 0)


def logits_name(example: Example, tokens: TokenInputs) -> str | None:
    """The output with a score for each word at each position. A table or a head may be padded to a round size."""
    shape, words = example.batch.rows(example.batch.inputs[tokens.ids]).shape, tokens.vocabulary
    for name, output in example.outputs.items():
        if output.dtype.kind != "f" or output.ndim != 3 or output.shape[:2] != shape or _NO_LOGITS.search(name):
            continue
        if abs(output.shape[2] - words) <= words / 10 if words else "logit" in name.lower() or example.options.task:
            return name
    return None


def _blocks(rows: Array) -> Iterator[tuple[slice, Array]]:
    return ((block, rows[block].astype(np.float32, copy=False)) for block in blocks(len(rows), rows.shape[1], _BLOCK))


def _losses(side: Logits, targets: Array) -> Array:
    """The negative log of each target's probability."""
    with np.errstate(invalid="ignore"):
        own = np.take_along_axis(side.logits[:, :-1], targets[..., None], 2)[..., 0]
        return np.asarray(side.log_total[:, :-1] - own)


def _divergences(ours: Logits, reference: Logits) -> Array:
    """KL(reference || ours) at each position."""
    width, found = ours.logits.shape[2], np.empty(ours.best.size)
    totals = [side.log_total.reshape(-1, 1).astype(np.float32) for side in (ours, reference)]
    with np.errstate(all="ignore"):
        for block, theirs in _blocks(reference.logits.reshape(-1, width)):
            expected = theirs - totals[1][block]
            gaps = expected - (ours.logits.reshape(-1, width)[block] - totals[0][block])
            chances = np.exp(expected, out=expected)
            found[block] = np.vecdot(chances, gaps)
            if np.isnan(found[block]).any():  # a token that the original rules out adds nothing
                found[block] = (chances * gaps).sum(1, where=chances != 0)
    return np.asarray(np.maximum(found, 0).reshape(ours.best.shape))


def _agreement(same: Array, tokens: Array) -> estimates.Estimate:
    """An unseen failure changes one token of a sample, or as many as in the worst sample that was seen."""
    value, one = same.sum() / tokens.sum(), 1 / tokens[tokens > 0].mean()
    return estimates.ratio(same[tokens > 0], tokens[tokens > 0], ends=(0, 1), ruined=(value - one, value + one))


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)
