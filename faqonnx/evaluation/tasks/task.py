"""What every task provides.

A task reads a model's outputs, measures each sample against its label and against the reference model, and sums those
measurements up as named figures. Limits, sweeps, fleets and reports know figures only by their names.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch
from faqonnx.data.dataset import Dataset
from faqonnx.data.signature import picture_size
from faqonnx.evaluation.comparison import Comparison
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.options import TaskOptions
from faqonnx.graph.model import Model
from faqonnx.graph.operators import quantizes, traits
from faqonnx.graph.scope import Scope

Outputs = dict[str, Array]  # a model's numeric outputs by name, as real values, with a row for each sample
Measurements = Mapping[str, Array]  # by name, each with an entry for each sample

_LAST_OPERATORS = 4


@dataclass(frozen=True)
class Example:
    """A model and its outputs for one batch, from which a task learns how they are laid out."""

    model: Model
    batch: Batch
    outputs: Outputs
    options: TaskOptions
    dataset: Dataset | None = None  # None for samples without labels that come from no file
    run: Callable[[Batch], Outputs] | None = None  # runs the model on other inputs, if a session is at hand
    original: Model | None = None  # the reference, if there is one

    @property
    def data_name(self) -> str:
        return self.dataset.name if self.dataset else "The data"

    @property
    def first_output(self) -> Array:
        return next(iter(self.outputs.values()))

    @cached_property
    def last_operators(self) -> list[str]:
        """The operators that lead to the first output, the last one first, less those that only move or round values."""
        scope, name, found = Scope(self.model), next(iter(self.outputs)), list[str]()
        while (node := scope.producer(name)) is not None and node.input and len(found) < _LAST_OPERATORS:
            if not (quantizes(node) or traits(node).moves_values or node.op_type == "Cast"):
                found.append(node.op_type.removeprefix("QLinear"))
            name = node.input[0]
        return found

    @property
    def picture_size(self) -> tuple[int, int] | None:
        """The height and width of the pictures that the model takes, if it takes any."""
        return picture_size(self.batch.inputs.values())


class Task(ABC):
    """One way of judging outputs. Labels mean whatever the task makes of them."""

    name: str
    headlines: tuple[str, ...]  # the figures that a sweep may follow, the best first
    takes_labels = True  # if not, the data's labels are for another task, and are kept from this one

    def __init__(self, example: Example) -> None:
        self.data_name = example.data_name
        self.notes: list[str] = []  # sentences on what was assumed
        self.judged_outputs = list(example.outputs)  # those that the figures read; a task that reads fewer says so

    @classmethod
    def recognises(cls, example: Example) -> bool:
        """Whether the model leaves no doubt that this is its task."""
        return False

    def read(self, batch: Batch, outputs: Outputs) -> Any:
        """Take from the outputs what the task judges. The reference's is kept from one model to the next."""
        return list(outputs.values())

    @abstractmethod
    def measure(self, batch: Batch, ours: Any, reference: Any | None) -> dict[str, Array]:
        """Measure each sample, from what `read` gave for the model and for the reference, and from `batch.labels`."""

    @abstractmethod
    def figures(self, measurements: Measurements) -> list[Figure]:
        """The figures that these measurements allow, which depends on whether there were labels and a reference."""

    @abstractmethod
    def compare(self, measurements: Measurements) -> Comparison:
        """Sum up measurements that were made against a reference, perhaps on few or made-up samples."""

    def changed(self, outputs: Outputs, fault_free: Outputs) -> Array | None:
        """For each sample, whether the model's answer is another than without faults. A campaign calls that critical.

        None if the model gives no answer that could be told apart.
        """
        return None

    def classes(self, outputs: Outputs) -> Array | None:
        """Each sample's one class, if the task has such a thing. A campaign stores it, and compares it with the label."""
        return None

    def require_something_to_lose(self, measurements: Measurements) -> None:  # noqa: B027
        """Raise InputError if the reference does so badly on this data that no loss could show."""

    def wrong_answers(self, measurements: Measurements) -> int:
        """How many samples are simply wrong, if the task has such a notion. A run may stop once there are too many."""
        return 0


def is_numeric(output: object) -> bool:
    """Whether an output is a tensor of numbers, and no text, sequence or map."""
    return isinstance(output, np.ndarray) and output.dtype.kind in "fiub"


def named_outputs(model: Model, batch: Batch, outputs: list[Array]) -> Outputs:
    """Pick the numeric tensors from all that a run gave."""
    names = [declared.name for declared in model.proto.graph.output]
    if len(names) != len(outputs):
        raise InputError(
            f"The model has {len(names)} outputs, the reference {len(outputs)}. Give the model's original."
        )
    numeric = {name: batch.rows(output) for name, output in zip(names, outputs, strict=True) if is_numeric(output)}
    if not numeric:
        raise InputError("The model has no numeric tensor among its outputs. Export it with its scores as an output.")
    return numeric
