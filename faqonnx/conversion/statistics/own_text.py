"""Text that a decoder writes itself. It brings out the model's activations nearly as real text does."""

from collections.abc import Iterator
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

    if _cache_works(session, tokens, name, ids, example.outputs[name]):
        passage = min(_PASSAGE, length, positions // 8)
        text = first_tokens(-(-max(positions, shape[0] * length) // passage), passage)
        for place, logits in enumerate(_next_logits(session, tokens, name, text[:, :-1]), 1):
            text[:, place] = _sampled(logits[..., :words], random)
        parts = text.ravel()[: text.size // (shape[0] * length) * shape[0] * length].reshape(-1, *shape)
    else:
        parts = first_tokens(max(positions // 2 // (shape[0] * length), 1), *shape)
        for part in parts:
            for place in range(1, min(_PHRASE, length)):
                logits = run(Batch(tokens.completed({tokens.ids: part}), None, len(part)))[name]
                part[:, place::_PHRASE] = _sampled(logits[:, place - 1 : -1 : _PHRASE, :words], random)
    return [tokens.completed({tokens.ids: part}) for part in parts]


def _next_logits(session: Session, tokens: TokenInputs, name: str, text: Array) -> Iterator[Array]:
    """Run a decoder with its cache, and yield the logits after each token. A token is read only when its turn comes.

    The cache's outputs are taken to come in the order of its inputs.
    """
    past = [each for each, companion in tokens.companions.items() if companion.role == "cache"]
    outputs = [name, *(each for each in session.output_shapes if each in tokens.cache_outputs)]
    cache: dict[str, Array] = {}
    for ids in text.T if past and len(past) == len(outputs) - 1 else ():
        logits, *present = session.run(tokens.completed(cache | {tokens.ids: ids[:, None].copy()}), outputs)
        cache = dict(zip(past, present, strict=True))
        yield logits[:, -1]


def _cache_works(session: Session, tokens: TokenInputs, name: str, ids: Array, expected: Array) -> bool:
    """Whether the decoder gives the same logits with a cache as for the whole text at once."""
    with suppress(InputError, IndexError):  # the latter if an output is no cache of that shape
        if not tokens.batch and not tokens.length and (found := list(_next_logits(session, tokens, name, ids[:, :3]))):
            expected = expected[:, :3].astype(np.float32)
            return bool((np.stack(found, 1) - expected).std() <= _CACHE_ERROR * expected.std())
    return False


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
