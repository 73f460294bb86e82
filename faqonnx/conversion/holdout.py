"""Samples to fit on, and samples held back to choose between results."""

import math
from dataclasses import dataclass, replace

from faqonnx.base.errors import InputError
from faqonnx.conversion.fidelity import Baseline, most_compared
from faqonnx.data.batches import spread, thinned
from faqonnx.data.dataset import Batch, Dataset
from faqonnx.data.digest import data_digest
from faqonnx.data.fingerprints import fingerprints
from faqonnx.data.passages import passages
from faqonnx.data.set_aside import SamplePool
from faqonnx.data.signature import Signature
from faqonnx.graph.model import Model

MAX_SAMPLES = 1024
MAX_VALUES = 40_000_000  # in all samples together: 265 pictures of 224 x 224
_MAX_TOKENS = 12288  # of text; every layer's input is held for each token
_HELD_BACK = 8  # one sample in so many


@dataclass(frozen=True)
class Holdout:
    """The data of a calibration or a retraining, with one sample in eight held back from the fitting."""

    dataset: Dataset
    fitting: list[Batch]
    baseline: Baseline  # the batches that are held back, and what the original gives for them
    signature: Signature
    fingerprints: list[str]  # of both sides, since those held back have a say in the result

    @classmethod
    def draw(
        cls, dataset: Dataset, original: Model, most: int | None = None, most_values: int = MAX_VALUES
    ) -> "Holdout":
        """Draw both sides from all over the data.

        By default this is the sample for calibration, which ignores labels. Training says how many samples it takes
        at `most`, and gets their labels too.
        """
        signature, dataset = Signature.of(original), dataset if most else dataset.without_labels()
        tokens = signature.tokens
        if tokens and not most and (tokens.scores_tokens or dataset.source.is_text):
            first = next(dataset.batches(signature, 1))
            most_values = min(most_values, _MAX_TOKENS * first.values // first.rows(first.inputs[tokens.ids]).size)
        pool = SamplePool.draw(dataset, signature, most=most or MAX_SAMPLES, most_values=most_values)
        if not pool.fills_several_batches:
            raise InputError(
                f"{dataset.name} fills only one run of the model, and some samples must be held back to check the"
                " result. Give more, ideally a few hundred samples, or for text some thousand words or a shorter --context."
            )
        prints = list(pool.fingerprints)
        count = min(pool.count // _HELD_BACK, most_compared(signature, pool.samples[0]) or pool.count)
        held = pool.set_aside(max(count, 1)).into_batches(shuffle=True)
        fitting = pool.into_batches()
        return cls(
            dataset=dataset,
            fitting=fitting,
            baseline=Baseline.of(original, held),
            signature=signature,
            fingerprints=prints,
        )

    @property
    def held(self) -> list[Batch]:
        return self.baseline.batches

    @property
    def passages(self) -> list[str]:
        """If the samples are text, the marks by which that is recognised under another context."""
        return passages(self.fitting + self.held, self.signature.tokens)

    @property
    def digest(self) -> str:
        """The data digest of the samples to fit on, followed by those held back."""
        return data_digest(self.fitting + self.held)

    def smaller(self) -> "Holdout":
        """Return as many of the samples as calibration takes, on the same sides of the split."""
        values = sum(array.size for batch in self.fitting for array in batch.inputs.values())
        step = max(math.ceil(len(self.fingerprints) / MAX_SAMPLES), math.ceil(values / MAX_VALUES))
        if step == 1:
            return self
        kept = spread(len(self.held), math.ceil(len(self.held) / step))
        count = math.ceil(sum(batch.samples for batch in self.fitting) / step)
        fitting, baseline = thinned(self.fitting, self.signature, count), self.baseline.subset(kept)
        return replace(
            self,
            fitting=fitting,
            baseline=baseline,
            fingerprints=[fingerprint for batch in fitting + baseline.batches for fingerprint in fingerprints(batch)],
        )
