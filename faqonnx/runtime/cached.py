"""Running a merged decoder by its second branch, the one that reads a cache and makes every token but the first."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.signature import Signature
from faqonnx.runtime.outputs import LEFT_OUT
from faqonnx.runtime.session import Session

_PROMPT = 2  # tokens for the first branch. With one, an output for each token looks like one for the whole text
_TRIAL_TOKENS = 8
# Dynamic quantization rounds each run by its own range, so two right ways to run a text differ too. A third is right if
# it differs no more than twice as much, and within these shares of the outputs' norm.
_LEAST_ROUNDING, _MOST_ROUNDING = 1e-4, 0.1


@dataclass(frozen=True)
class WithCache:
    """Runs like a session. The first tokens of each sample fill the cache, and the others continue from it."""

    session: Session
    token_by_token: bool  # as in use, and much slower than all the remaining tokens in one run

    @property
    def signature(self) -> Signature:
        return self.session.signature

    @property
    def fitted(self) -> set[str]:
        return self.session.fitted

    def real(self, outputs: list[Array]) -> list[Array]:
        return self.session.real(outputs)

    def run(self, inputs: dict[str, Array]) -> list[Array]:
        tokens = self.signature.tokens
        assert tokens
        length = inputs[tokens.ids].shape[1]
        prompt = max(min(_PROMPT, length - 1), 1)
        steps = list(pairwise(sorted({0, prompt, length, *(range(prompt, length) if self.token_by_token else ())})))
        results, caches = list[dict[str, Array]](), dict[str, Array]()
        for start, end in steps:
            feeds = tokens.step(inputs, start, end, caches)
            result = dict(zip(self.session.output_shapes, self.session.run(feeds), strict=True))
            # The cache of an encoder's states is made once, and comes back empty from the later steps.
            caches |= {past: cache for present, past in tokens.carried.items() if (cache := result.pop(present)).size}
            results.append(result)

        def joined(name: str) -> Array:
            parts = [result[name] for result in results]
            per_token = [part.shape[1:2] for part in parts] == [(end - start,) for start, end in steps]
            return np.concatenate(parts, 1) if per_token else parts[-1]

        return [LEFT_OUT if name in tokens.carried else joined(name) for name in self.session.output_shapes]


def needs_token_by_token(session: Session, inputs: dict[str, Array]) -> bool:
    """Find by a trial whether the branch goes wrong on several tokens at once, as one that was traced with one may."""
    tokens = session.signature.tokens
    assert tokens
    short = tokens.step(inputs, 0, min(inputs[tokens.ids].shape[1], _TRIAL_TOKENS), {})
    stepwise = WithCache(session, token_by_token=True).run(short)

    def distance(outputs: list[Array]) -> float:
        pairs = [(ours, theirs) for ours, theirs in zip(outputs, stepwise, strict=True) if theirs is not LEFT_OUT]
        with np.errstate(all="ignore"):
            gaps = [np.linalg.norm(ours - theirs.astype(float)) / np.linalg.norm(theirs) for ours, theirs in pairs]
        return float(np.max(gaps))

    with suppress(InputError, ValueError):  # it does not run, or gives other shapes
        rounding = np.clip(2 * distance(session.run(short)), _LEAST_ROUNDING, _MOST_ROUNDING)
        return not distance(WithCache(session, token_by_token=False).run(short)) <= rounding
    return True
