"""Embedding: each sample becomes a vector, whose direction is what counts."""

import re

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch
from faqonnx.evaluation.tasks.numeric import NumericTask, output_sums
from faqonnx.evaluation.tasks.task import Example, Outputs

_NAMES = re.compile(r"embed|hidden_state|pooler|pooled", re.IGNORECASE)
_NORMS = ("LpNormalization", "LayerNormalization", "SkipLayerNormalization", "RMSNormalization")
_CRITICAL_COSINE = 0.99


class Embedding(NumericTask):
    """A first output with a vector for each position is pooled: it is averaged over the positions that are not masked.

    Further outputs may be anything, such as heat maps, so they are compared whole.
    """

    name = "embed"
    headlines = ("cosine",)

    def __init__(self, example: Example) -> None:
        super().__init__(example)
        self.judged_outputs = self._vectors = [
            name for name in self._vectors if example.outputs[name].dtype.kind == "f"
        ]
        if not self.judged_outputs:
            raise InputError("The model has no output that is a vector of real numbers, as --task embed needs.")
        if example.batch.labels is not None and not example.options.metric:
            self.notes.append("The labels are not used, since an embedding is compared with the original's.")

    @classmethod
    def recognises(cls, example: Example) -> bool:
        """The first output is named like an embedding, or is normalised like one."""
        first = example.first_output
        if first.dtype.kind != "f" or first[0].size < 2 or first.ndim > 3:
            return False
        has_unit_length = first.shape[-1] > 2 and np.allclose(np.linalg.norm(first, axis=-1), 1, atol=0.02)
        is_normalised = any(kind in _NORMS for kind in example.last_operators[:1]) or (
            has_unit_length and example.last_operators[:1] in (["Div"], ["Mul"])
        )
        return is_normalised or bool(_NAMES.search(next(iter(example.outputs))))

    def read(self, batch: Batch, outputs: Outputs) -> list[Array]:
        masks = [
            batch.rows(array) for name, array in batch.inputs.items() if "mask" in name.lower() and array.ndim == 2
        ]
        return self._embeddings(outputs, masks)

    def changed(self, outputs: Outputs, fault_free: Outputs) -> Array:
        """A campaign's engine keeps no masks, so here all positions are pooled."""
        sums = output_sums(self._embeddings(outputs, []), self._embeddings(fault_free, []))
        turned = [each.cosines < _CRITICAL_COSINE for each in sums]
        return np.asarray(np.any(np.broadcast_arrays(*turned), 0))

    def _embeddings(self, outputs: Outputs, masks: list[Array]) -> list[Array]:
        first, *others = (outputs[name] for name in self.judged_outputs)
        return [_pooled(first, masks), *(_masked(output, masks) for output in others)]


def _masked(output: Array, masks: list[Array]) -> Array:
    """An output for each position gets zeros where that is padding."""
    mask = next((mask for mask in masks if output.ndim == 3 and mask.shape == output.shape[:2]), None)
    return output if mask is None else np.where(mask[..., None] != 0, output, 0)


def _pooled(output: Array, masks: list[Array]) -> Array:
    """[samples, positions, width] is averaged over its positions, and [samples, width, height, ...] over its picture."""
    with np.errstate(all="ignore"):
        if output.ndim != 3 or output.shape[2] == 1:
            return np.asarray(output.reshape(*output.shape[:2], -1).mean(2, np.float64))
        mask = (
            next((mask for mask in masks if mask.shape == output.shape[:2]), np.ones(output.shape[:2]))[..., None] != 0
        )
        return np.asarray(output.sum(1, np.float64, where=mask) / np.maximum(mask.sum(1), 1))
