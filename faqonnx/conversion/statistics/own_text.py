"""Text that a decoder writes itself. It brings out the model's activations nearly as real text does."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array, blocks
from faqonnx.data.batches import Batch
from faqonnx.data.probes import by_zipf
from faqonnx.data.tokens import TokenInputs
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.tasks.language import Language, logits_name
from faqonnx.evaluation.tasks.task import Example, named_outputs
from faqonnx.graph.weights.network import Network
from faqonnx.runtime.session import Session

_PASSAGE = 64  # tokens that are written in one go; the cache, which is copied at each step, grows with it
_PHRASE = 8  # the same for a model without a cache, which has to read all again for each token
_SAMPLE, _BATCH = 256, 512  # tokens
_MOST_PREPACKED = 1 << 28  # weights; a larger model runs from its file, which is slower but takes no memory of its own
_CACHE_ERROR = 0.1  # how far the logits with a cache may lie from those without, as a share of their spread


def own_text(
    network: Network, probe: dict[str, Array], positions: int, random: np.random.Generator
) -> list[dict[str, Array]]:
    """Return batches with about so many tokens in all, or none if the model is no causal decoder that needs only text."""
    tokens = TokenInputs.find(network.scope)
    if tokens is None or not tokens.scores_tokens or probe.keys() - {tokens.ids, *tokens.companions}:
        return []
    session = Session.exact(network.model, lean=sum(weight.size for weight in network.weights) > _MOST_PREPACKED)

    def run(batch: Batch) -> dict[str, Array]:
        return named_outputs(network.model, batch, session.real(session.run_without_caches(batch.inputs)))

    ids = probe[tokens.ids][: tokens.batch or 2, : tokens.length or 8]
    batch = Batch(tokens.completed({tokens.ids: ids}), None, len(ids))
    example = Example(network.model, batch, run(batch), TaskOptions(), run=run)
    if not Language.recognises(example) or (name := logits_name(example, tokens)) is None:
        return []
    words = min(tokens.vocabulary or 1 << 62, example.outputs[name].shape[2])
    length = tokens.length or min(_SAMPLE, tokens.longest or _SAMPLE, positions // 4)
    shape = tokens.batch or max(min(_BATCH, positions) // length, 1), length

    def first_tokens(*shape: int) -> Array:
        return by_zipf(words, shape, random, flat=max(words // 100, 1)).astype(ids.dtype)

    def pick(logits: Array) -> Array:
        return _sampled(logits[..., :words], random)

    writer = _CachedWriter(session, tokens, name)
    if writer.works(ids, example.outputs[name]):
        passage = min(_PASSAGE, length, positions // 8)
        text = writer.write(first_tokens(-(-max(positions, shape[0] * length) // passage), passage), pick).ravel()
        parts = text[: len(text) // (shape[0] * length) * shape[0] * length].reshape(-1, *shape)
    else:
        parts = first_tokens(max(positions // 2 // (shape[0] * length), 1), *shape)
        for part in parts:
            for place in range(1, min(_PHRASE, length)):
                logits = run(Batch(tokens.completed({tokens.ids: part}), None, len(part)))[name]
                part[:, place::_PHRASE] = pick(logits[:, place - 1 : -1 : _PHRASE])
    return [tokens.completed({tokens.ids: part}) for part in parts]


class _CachedWriter:
    """Runs a decoder one token at a time. Its cache outputs are taken to come in the order of its cache inputs."""

    def __init__(self, session: Session, tokens: TokenInputs, logits: str) -> None:
        self._session, self._tokens = session, tokens
        self._past = [name for name, each in tokens.companions.items() if each.role == "cache"]
        self._outputs = [logits, *(name for name in session.output_shapes if name in tokens.cache_outputs)]

    def works(self, ids: Array, expected: Array) -> bool:
        """Whether it gives the logits that the model gives for the whole text at once."""
        if not self._past or len(self._past) != len(self._outputs) - 1 or self._tokens.batch or self._tokens.length:
            return False
        cache: dict[str, Array] = {}
        with suppress(InputError, IndexError):  # the latter if an output is no cache of that shape
            found = np.stack([self._step(ids[:, place], cache) for place in range(3)], 1).astype(np.float32)
            return bool((found - expected[:, :3]).std() <= _CACHE_ERROR * expected[:, :3].astype(np.float32).std())
        return False

    def write(self, text: Array, pick: Callable[[Array], Array]) -> Array:
        """Replace all but the first token of each row."""
        cache: dict[str, Array] = {}
        for place in range(1, text.shape[1]):
            text[:, place] = pick(self._step(text[:, place - 1], cache))
        return text

    def _step(self, ids: Array, cache: dict[str, Array]) -> Array:
        given = self._tokens.completed(cache | {self._tokens.ids: ids[:, None].copy()})
        logits, *present = self._session.run(given, self._outputs)
        cache |= zip(self._past, present, strict=True)
        return logits[:, -1]


def _sampled(logits: Array, random: np.random.Generator) -> Array:
    """Draw a token for each row of logits, with the probabilities that they give."""
    rows = logits.reshape(-1, logits.shape[-1])
    chosen, draws = np.empty(len(rows), np.int64), random.random(len(rows), np.float32)
    for part in blocks(*rows.shape, 1 << 18):
        values = np.nan_to_num(rows[part].astype(np.float32), copy=False)
        values -= values.max(1, keepdims=True)
        totals = np.exp(values, out=values).cumsum(1)
        chosen[part] = (totals < draws[part, None] * totals[:, -1:]).sum(1)
    return chosen.reshape(logits.shape[:-1])
