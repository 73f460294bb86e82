"""The outputs that a conversion without data is checked against."""

from faqonnx.base.errors import InputError
from faqonnx.conversion.statistics.made_up import made_up
from faqonnx.data.dataset import Batch
from faqonnx.data.holdout import most_compared
from faqonnx.data.signature import Signature
from faqonnx.evaluation.reference_outputs import ReferenceOutputs
from faqonnx.graph.weights.network import Network


def outputs_on_probes(network: Network) -> ReferenceOutputs | None:
    """Run other probes than those that the prior is measured on. None if the model does not run on them."""
    try:
        batches, signature = [], Signature.of(network.model)
        for inputs in made_up(network, seed=1):
            arrays = [inputs[signature.tokens.ids]] if signature.tokens else inputs.values()
            lengths = {len(array) if array.ndim else 1 for array in arrays}
            batches.append(Batch(inputs, None, lengths.pop() if len(lengths) == 1 else 1))
        if batches and (most := most_compared(signature, batches[0])):
            batches = batches[: max(most // 2 // batches[0].samples, 1)]
        return ReferenceOutputs.of(network.model, batches, synthetic=True) if batches else None
    except InputError:
        return None
