"""The samples that stand in for data: a decoder's own text, and probes for any other model."""

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.conversion.statistics.own_text import own_text
from faqonnx.data.probes import probes
from faqonnx.graph.weights.network import Network

POSITIONS = 6144  # that a transformer is fitted on
_JUDGED_POSITIONS = 256  # of a decoder, which has a score for every word at each


def made_up(network: Network, *, for_fitting: bool = False, seed: int = 0) -> list[dict[str, Array]]:
    """Return batches of inputs, or none if the model takes what cannot be made up. Fitting takes many more."""
    batches = probes(network, seed, positions=POSITIONS if for_fitting else 0)
    positions = POSITIONS if for_fitting else _JUDGED_POSITIONS
    return (batches and own_text(network, batches[0], positions, np.random.default_rng(seed))) or batches
