"""Classification: the first output has a score for each class, for each sample or for each position in it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.options import require_unused
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch
from faqonnx.data.dataset import Dataset
from faqonnx.data.labels import class_numbers
from faqonnx.evaluation import estimates
from faqonnx.evaluation.figure import Figure, against_original
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.tasks.chance import require_fitting_labels
from faqonnx.evaluation.tasks.numeric import NumericTask
from faqonnx.evaluation.tasks.task import Example, Measurements, Outputs
from faqonnx.graph.model import Model

_SIGNAL = 64  # values; an output with fewer may have as many as the input by chance
_LAST = 1 << 30  # the rank of a label among scores that hold NaN


class Classification(NumericTask):
    """A label is a class number."""

    name = "classify"
    headlines = ("top1", "agreement", "cosine")

    def __init__(self, example: Example) -> None:
        super().__init__(example)
        first, source = example.first_output, example.dataset.source if example.dataset else None
        self._gives_classes = (
            (first.dtype.kind != "f" and first[0].size == 1)
            or first.dtype in (np.int64, np.bool_)
            or example.last_operators[:1] == ["ArgMax"]
        )
        self._names_the_class = self._gives_classes and first[0].size == 1 and first.dtype != np.bool_
        self._axis, self._guess = _class_axis(example, has_scores=not self._gives_classes)
        self._classes = None if self._names_the_class else first[0].size
        self._class_folders = source.class_folders if source else None
        self._listed_classes = source.listed_classes if source else None

    @classmethod
    def recognises(cls, example: Example) -> bool:
        """The first output is a class, or a fixed number of scores. Scores for each position must show themselves to be
        logits or probabilities. An output of the input's own shape may as well be a restored signal."""
        first, name = example.first_output, next(iter(example.outputs))
        axes = [size for size in first.shape[1:] if size > 1]
        if not axes or (len(axes) == 1 and example.batch.labels is not None):
            return True
        are_scores = "logit" in name.lower() or example.last_operators[:1] in (["Softmax"], ["LogSoftmax"])
        if len(axes) > 1:
            return len(axes) == 2 and are_scores and example.picture_size is None
        inputs = [example.batch.rows(array)[0] for array in example.batch.inputs.values()]
        return are_scores or first[0].size < _SIGNAL or all(array.size != first[0].size for array in inputs)

    def measure(self, batch: Batch, ours: list[Array], reference: list[Array] | None) -> dict[str, Array]:
        measured: dict[str, Array] = {}
        labels = None if batch.labels is None else class_numbers(batch.labels, self.data_name)
        if labels is not None:
            measured |= {"label": labels, "rank": self._rank(ours[0], labels)}
        if reference is None:
            return measured
        measured |= super().measure(batch, ours, reference)
        if (expected := self._predictions(reference[0])) is not None:
            same = ((self._predictions(ours[0]) == expected) & (expected >= 0)).reshape(len(expected), -1)
            measured |= {"agreement": same.mean(1), "reference answer": expected.ravel()}
        if labels is not None:
            measured["reference rank"] = self._rank(reference[0], labels)
        return measured

    def figures(self, measurements: Measurements) -> list[Figure]:
        figures = self._by_labels(measurements) if "label" in measurements else []
        if (agreement := measurements.get("agreement")) is not None:
            meaning = "How often the model picks the same class as the original."
            commonest = _commonest(measurements["reference answer"])
            figures.append(
                Figure("agreement", "Agreement", "agreement", meaning, estimates.share(agreement), constant=commonest)
            )
        of_first_output = [replace(figure, outputs=(self.judged_outputs[0],), guess=self._guess) for figure in figures]
        return of_first_output + super().figures(measurements)

    def _by_labels(self, measurements: Measurements) -> list[Figure]:
        labels, ranks = measurements["label"], measurements["rank"]
        meaning = "The share of samples whose label is the class with the highest score."
        figures = [
            Figure("top1", "Top-1", "accuracy", meaning, estimates.share(ranks == 0), constant=_commonest(labels))
        ]
        if self._classes:
            meaning = "The share of samples whose label is among the five classes with the highest scores."
            top5 = estimates.share(ranks < 5)
            figures.append(Figure("top5", "Top-5", "top-5 accuracy", meaning, top5, constant=_commonest(labels, 5)))
        if (theirs := measurements.get("reference rank")) is not None:
            figures += against_original(
                figures[0], estimates.share(theirs == 0), estimates.points_lost(theirs == 0, ranks == 0)
            )
        return figures

    def changed(self, outputs: Outputs, fault_free: Outputs) -> Array | None:
        ours, expected = (self._predictions(next(iter(side.values()))) for side in (outputs, fault_free))
        if ours is None or expected is None:
            return None
        return np.asarray((ours != expected).reshape(len(ours), -1).any(1) if ours.shape == expected.shape else True)

    def classes(self, outputs: Outputs) -> Array | None:
        found = self._predictions(next(iter(outputs.values())))
        return found.ravel() if found is not None and found.size == len(found) else None

    def require_something_to_lose(self, measurements: Measurements) -> None:
        if "reference rank" in measurements:
            labels, answers = measurements["label"], measurements["reference answer"]
            require_fitting_labels(labels, answers, self._classes, self.data_name)

    def wrong_answers(self, measurements: Measurements) -> int:
        return int(np.count_nonzero(measurements.get("rank", ())))

    def _predictions(self, output: Array) -> Array | None:
        """The best class for each sample, or for each position of a sequence or picture. It is -1 where a score is NaN."""
        if self._gives_classes:
            return output.astype(np.int64)
        if self._axis is None:  # one score: a logit or a probability would need a threshold that is not known
            return None
        return np.where(np.isnan(output).any(self._axis), -1, output.argmax(self._axis))

    def _rank(self, output: Array, labels: Array) -> Array:
        """How many classes come before the label's. Ties go to the lower class, as in argmax, and NaN ranks last."""
        scores = output.reshape(len(output), -1)
        if len(scores) == len(labels) and self._names_the_class:
            return np.asarray(scores[:, 0] != labels, np.int64)
        classes = scores.shape[1]
        if len(scores) != len(labels) or classes < 2 or classes not in output.shape[1:]:
            raise InputError(
                f"{self.data_name} has labels, but the model's first output is {list(output.shape[1:])} a sample, not one"
                " score per class. Leave the labels out, and judge the model with --reference."
            )
        self._require_classes(labels, classes)
        own = np.take_along_axis(scores, labels[:, None], 1)
        ahead = (scores > own) | (scores == own) & (np.arange(classes) < labels[:, None])
        return np.where(np.isnan(scores).any(1), _LAST, ahead.sum(1))

    def _require_classes(self, labels: Array, classes: int) -> None:
        if self._class_folders not in (None, classes):
            raise InputError(
                f"{self.data_name} has {self._class_folders} class folders, but the model has {classes} classes."
                " List all classes in the model's order, one a line, and pass that file as --classes."
            )
        if self._listed_classes not in (None, classes):
            raise InputError(
                f"The class list for {self.data_name} has {self._listed_classes} lines, but the model has"
                f" {classes} classes. List exactly the model's classes, without a heading."
            )
        if (outside := labels[(labels < 0) | (labels >= classes)]).size:
            raise InputError(
                f"{self.data_name} has the label {outside[0]}, but the model's classes are 0 to {classes - 1}."
                " Number the labels from 0, as the model does."
            )


def _commonest(classes: Array, count: int = 1) -> float | None:
    """The share that the `count` commonest classes have."""
    sizes = np.sort(np.unique(classes, return_counts=True)[1])
    return float(sizes[-count:].sum() / len(classes)) if len(classes) > 1 else None


def _class_axis(example: Example, *, has_scores: bool) -> tuple[int | None, str]:
    """The first output's axis of classes, if it has one, and a clause that says so if it is only guessed."""
    first, channels = example.first_output, example.options.channels
    axes = [axis for axis in range(1, first.ndim) if first.shape[axis] > 1] if has_scores else []
    if first.ndim < 3 or not axes:
        require_unused(example.options, only=["channels"], because="the classes can only be in one place")
    if channels:
        return 1 if channels == "first" else first.ndim - 1, ""
    if len(axes) < 2:
        return next(iter(axes), None), ""
    *others, usual = axes[::-1] if len(axes) == 3 else axes  # [classes, height, width], or [positions, classes]
    if all(_counts_positions(example, axis) for axis in others) and not _counts_positions(example, usual):
        return usual, ""
    return usual, (
        f"the model's first output is {list(first.shape[1:])} a sample, which does not tell where its classes are."
        " Give --channels first or --channels last"
    )


def _counts_positions(example: Example, axis: int) -> bool:
    """Whether this axis of the first output has an open length, or that of the token ids."""
    name, length = next(iter(example.outputs)), example.first_output.shape[axis]
    ids = [array for array in example.batch.inputs.values() if array.ndim == 2 and array.dtype.kind in "iu"]
    shapes = (each.type.tensor_type.shape.dim for each in example.model.proto.graph.output if each.name == name)
    is_open = any(len(shape) == example.first_output.ndim and shape[axis].dim_value < 1 for shape in shapes)
    return is_open or any(array.shape[1] == length for array in ids)


def check_labels(model: Model, dataset: Dataset, batches: Sequence[Batch], first_output: Array) -> None:
    """Check, before any training, that the labels are classes of a model whose first output has rows like these."""
    task = Classification(Example(model, batches[0], {"scores": first_output}, TaskOptions(), dataset))
    for batch in batches:
        task.measure(batch, [first_output[:1].repeat(batch.samples, 0)], None)
