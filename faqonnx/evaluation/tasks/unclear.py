"""A model whose task is not known. Its outputs can only be compared as plain numbers, which passes no model."""

from dataclasses import replace

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.tasks.numeric import NumericTask
from faqonnx.evaluation.tasks.task import Example, Measurements


class Unclear(NumericTask):
    """A detector that has lost nearly all its boxes can still have a cosine of 0.97, so these figures pass no model."""

    name = "unclear"
    headlines = ("cosine",)

    def __init__(self, example: Example, problem: str = "") -> None:
        """`problem` is a clause that says why there is no task, if that is more than the outputs' shapes."""
        super().__init__(example)
        shapes = ", ".join(str(list(output.shape[1:])) for output in list(example.outputs.values())[:4])
        self._problem = problem or (
            f"outputs of {shapes} a sample do not tell what the model is for. Give --task classify, segment, detect,"
            " language, embed or regress, or your own --metric"
        )
        if not example.options.metric:
            self.notes.append(f"The outputs are compared only as numbers, since {self._problem}.")

    def measure(self, batch: Batch, ours: list[Array], reference: list[Array] | None) -> dict[str, Array]:
        if batch.labels is not None:
            raise InputError(f"{self.data_name} has labels, but {self._problem}.")
        return super().measure(batch, ours, reference)

    def figures(self, measurements: Measurements) -> list[Figure]:
        return [replace(figure, blind_spot=self._problem) for figure in super().figures(measurements)]
