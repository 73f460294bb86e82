"""A model that runs under one fault configuration, for `evaluate`."""

from typing import Any

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.campaign.config import faults_from
from faqonnx.campaign.engine.engine import Engine
from faqonnx.campaign.sampling import draw_faults
from faqonnx.chip.chip import Chip
from faqonnx.data.dataset import Batch, Dataset
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import fitted_samples


class FaultyRun:
    """Runs like a session, with the one fault that `--feature-faults` describes in force for every sample."""

    def __init__(
        self, model: Model, chip: Chip | None, faults: str | dict[str, Any], seed: int, dataset: Dataset, provider: str
    ) -> None:
        group, self._engine = faults_from(faults, "--feature-faults: "), Engine(model, chip, provider=provider)
        if getattr(group, "precision", None):
            raise InputError("--feature-faults: a precision takes many faults, and evaluate runs one. Run a campaign.")
        self._engine.detect_batching(next(dataset.batches(self._engine.signature)))
        self.signature, self.real, self.fitted = self._engine.signature, self._engine.real, fitted_samples(model)
        self.faults = draw_faults(self._engine, next(dataset.batches(self.signature)), 1, group, abs(seed))
        if len(self.faults) != 1:
            raise InputError(
                f"--feature-faults describes {len(self.faults):,} faults, and evaluate runs one."
                " Give one value each for bits and the rates, or run a campaign."
            )

    def run(self, inputs: dict[str, Array]) -> list[Array]:
        lengths = {len(array) if array.ndim else 1 for array in inputs.values()}
        count = lengths.pop() if len(lengths) == 1 else 1
        effect = next(self._engine.run(self.faults, self._engine.golden(Batch(inputs, None, count))))
        golden, outputs = effect.golden, effect.outputs
        if len(effect.rows) < golden.count:
            outputs = [output.copy() for output in golden.outputs]
            for output, faulty in zip(outputs, effect.outputs, strict=False):
                output[effect.rows[effect.differs]] = faulty[effect.differs]
        return [output[:count] if golden.batch.padding else output for output in outputs]
