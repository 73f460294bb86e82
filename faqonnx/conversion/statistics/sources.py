"""Where a conversion's statistics come from: the user's samples, or made-up ones."""

from contextlib import suppress
from dataclasses import dataclass, field

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.conversion.statistics.made_up import made_up
from faqonnx.conversion.statistics.positions import SeenBefore
from faqonnx.conversion.statistics.prior import Prior
from faqonnx.data.holdout import Holdout
from faqonnx.graph.weights.network import Network

_PRIOR_SAMPLES = 24  # on which the channels' sizes are measured
_SEEN_BYTES = 1 << 29


@dataclass(frozen=True)
class Statistics:
    """What is known of the layers' inputs in the original. It holds for every chip."""

    prior: Prior
    batches: list[dict[str, Array]]  # to refit layers on
    sample_count: int = 0  # about how many different samples of the user's those hold
    seen: SeenBefore = field(default_factory=SeenBefore)


def from_made_up_samples(network: Network, *, is_transformer: bool) -> Statistics:
    with suppress(InputError):  # the model does not run here, or not on made-up inputs
        if batches := made_up(network, for_fitting=is_transformer):
            return Statistics(
                Prior.measure(network, batches[:1] if is_transformer else batches, synthetic=True), batches
            )
    return Statistics(Prior(network, {}, runs=False), [])


def from_data(network: Network, holdout: Holdout, *, is_transformer: bool, keep_seen: bool) -> Statistics:
    """`keep_seen` keeps what the layers' fits see of the original, so that the next chip need not run it again."""
    batches = [batch.inputs for batch in holdout.fitting]
    count = 2 if is_transformer else min(-(-_PRIOR_SAMPLES // holdout.fitting[0].samples), 8)
    prior = Prior.measure(network, batches[:: max(len(batches) // count, 1)][:count], synthetic=False)
    return Statistics(prior, batches, holdout.distinct_samples, SeenBefore(_SEEN_BYTES if keep_seen else 0))
