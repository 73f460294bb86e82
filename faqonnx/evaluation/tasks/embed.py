"""Embedding: each sample becomes a vector, whose direction is what counts."""

import re

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.tasks.likeness import likeness_figures, measure_likeness, numeric_closeness
from faqonnx.evaluation.tasks.task import Closeness, Example, Measurements, Outputs, Task

_NAMES = re.compile(r"embed|hidden_state|pooler|pooled", re.IGNORECASE)
_NORMS = ("LpNormalization", "LayerNormalization", "SkipLayerNormalization", "RMSNormalization")
_CRITICAL_COSINE = 0.99


class Embedding(Task):
    """A first output with a vector for each position is pooled: it is averaged over the positions that are not masked.

    Further outputs may be anything, such as heat maps, so they are compared whole.
    """

    name = "embed"
    headlines = ("cosine",)

    def __init__(self, example: Example) -> None:
        super().__init__(example)
        self.judged_outputs = list(_embeddings(example.outputs))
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
        return _vectors(outputs, masks)

    def measure(self, batch: Batch, ours: list[Array], reference: list[Array] | None) -> dict[str, Array]:
        return {} if reference is None else measure_likeness(ours, reference)

    def figures(self, measurements: Measurements) -> list[Figure]:
        return likeness_figures(measurements, self.judged_outputs, self.judged_outputs)

    def closeness(self, measurements: Measurements) -> Closeness:
        return numeric_closeness(measurements)

    def changed(self, outputs: Outputs, fault_free: Outputs) -> Array:
        """A campaign's engine keeps no masks, so here all positions are pooled."""
        measured = measure_likeness(_vectors(outputs, []), _vectors(fault_free, []))
        turned = [column[:, 0] < _CRITICAL_COSINE for name, column in measured.items() if name.startswith("likeness ")]
        return np.asarray(np.any(np.broadcast_arrays(*turned), 0))


def _embeddings(outputs: Outputs) -> Outputs:
    return {name: output for name, output in outputs.items() if output.dtype.kind == "f" and output[0].size > 1}


def _vectors(outputs: Outputs, masks: list[Array]) -> list[Array]:
    first, *others = _embeddings(outputs).values()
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
