"""Finding the inputs on which a branch of an If runs, so that its layers can be watched like any others."""

from collections.abc import Sequence
from itertools import pairwise

from faqonnx.base.weight import Array
from faqonnx.data.tokens import TokenInputs
from faqonnx.graph.model import Model
from faqonnx.graph.scope import Scope, attribute, operator
from faqonnx.runtime.cached import needs_token_by_token
from faqonnx.runtime.layer_runner import LayerRunner
from faqonnx.runtime.session import Session

Feeds = Sequence[dict[str, Array]]

_SINGLE_STEPS = 8  # of a decoder that takes one token at a time; each step holds a cache of its own


def batches_for(scope: Scope, batches: Feeds) -> Feeds:
    """Return those of the model's batches that run this graph. The body of a loop gets none."""
    if (outer := scope.parent) is None:
        return batches
    node = next(node for node in outer.nodes if scope in outer.children.get(id(node), []))
    if operator(node) != "If":
        return []
    reaching = batches_for(outer, batches) if outer.parent else [*batches, *_steps_with_cache(outer, batches)]
    condition, is_then = node.input[0], attribute(node, "then_branch") is scope.graph
    found = LayerRunner(outer, reaching).values([condition]) if reaching else []
    return [batch for batch, values in zip(reaching, found, strict=True) if bool(values[condition].item()) == is_then]


def _steps_with_cache(root: Scope, batches: Feeds) -> Feeds:
    """If the model is a merged decoder, return inputs that continue each batch's text from a cache of its beginning."""
    tokens = TokenInputs.find(root)
    if not tokens or not tokens.can_switch_to_cache(batches[0]):
        return []
    session, steps = Session.exact(Model.over(root.model)), []
    token_by_token = needs_token_by_token(session, batches[0])
    for batch in batches:
        length = batch[tokens.ids].shape[1]
        borders = range(1, min(length, _SINGLE_STEPS + 1) + 1) if token_by_token else sorted({1, length})
        for start, end in pairwise(borders):
            caches = session.run(tokens.step(batch, 0, start, {}), list(tokens.carried))
            steps.append(tokens.step(batch, start, end, dict(zip(tokens.carried.values(), caches, strict=True))))
    return steps
