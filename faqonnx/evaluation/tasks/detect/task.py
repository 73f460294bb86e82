"""Detection: the outputs give boxes, each with a class and a score."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from faqonnx.base.errors import InputError, listing
from faqonnx.base.options import require_unused
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch
from faqonnx.data.labels import object_array
from faqonnx.data.pictures.folders import Categories
from faqonnx.data.pictures.window import Size
from faqonnx.data.signature import Signature, picture_size
from faqonnx.evaluation.comparison import Comparison
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.tasks.detect.boxes import MASK_IOU, Boxes, best_boxes, match, shared_masks, soft_match
from faqonnx.evaluation.tasks.detect.choice import choose_head, is_detector
from faqonnx.evaluation.tasks.detect.evidence import Evidence
from faqonnx.evaluation.tasks.detect.examples import EXAMPLES, BoxExample, Gallery
from faqonnx.evaluation.tasks.detect.figures import against_labels, against_reference
from faqonnx.evaluation.tasks.detect.layout import Layout, Mismatch
from faqonnx.evaluation.tasks.detect.truth import Truth, fit_only_transposed, in_models_classes
from faqonnx.evaluation.tasks.task import Example, Measurements, Outputs, Task
from faqonnx.evaluation.tasks.unclear import Unclear

_SCORE_THRESHOLD, _NMS_IOU, _MATCH_IOU = 0.25, 0.45, 0.5  # unless the options give others
_LOWEST_SCORE = 0.001  # of a box that mAP ranks, as in Ultralytics' validation
_LEAST_MAP50 = 0.05  # of a reference that fits its labels
_FAR = 0.5  # box F1
_FEWEST_BOXES = 5  # to compare by; a detector may see one or two in noise
_OWN_METRIC = "Judge it by a function of your own: --metric script.py:function."
_MASKS_UNJUDGED = "the limits judge only the boxes, and not the masks. Add --require 'mask_f1>=0.85', with --reference"


class Detections(NamedTuple):
    """Each picture's boxes. Until the head is settled, the outputs themselves are kept in their place."""

    found: list[Boxes]
    masks: list[Array]  # for each picture, those of the boxes that count; empty if the head has none
    outputs: list[Array]


class Detection(Task):
    """A label is a dict of `boxes` and their `labels`, as in torchvision. docs/detection.md has the rest."""

    name = "detect"
    headlines = ("mask_f1", "map", "box_f1")

    def __init__(self, example: Example) -> None:
        super().__init__(example)
        self._given, self._evidence = replace(example.options, metric=None), Evidence.of(example)
        self._threshold = self._given.score_threshold or _SCORE_THRESHOLD
        self._match_iou = self._given.match_iou or _MATCH_IOU
        self._fixed_batch = 1 if example.batch.whole else Signature.of(example.model).fixed_batch or 1
        source = example.dataset and example.dataset.source
        self._gallery = Gallery(bgr=bool(source and source.bgr))
        self._judges_data = example.dataset is not None and not example.options.metric
        categories = (source and source.categories) or Categories({})
        if self._given.label_numbering and categories.of_model:
            raise InputError("--classes and --label-numbering both say how the labels are numbered. Give only one.")
        self._categories = replace(categories, of_model=categories.of_model or self._evidence.classes)
        self._has_data = example.dataset is not None
        self._choose(list(example.outputs.values()), example.batch.samples)

    @classmethod
    def recognises(cls, example: Example) -> bool:
        outputs = list(example.outputs.values())
        return bool(example.options.head) or is_detector(Evidence.of(example), outputs, example.batch.samples)

    def read(self, batch: Batch, outputs: Outputs) -> Detections:
        if not self._choice.is_settled:
            return Detections([], [], list(outputs.values()))
        return self._decode(list(outputs.values()), batch.samples, _size_of(batch))

    def measure(self, batch: Batch, ours: Detections, reference: Detections | None) -> dict[str, Array]:
        if reference is None:
            require_unused(self._given, only=("score_threshold", "match_iou"), because="there is no --reference")
        if batch.labels is None and self._has_data:
            require_unused(self._given, only=["label_numbering"], because=f"{self.data_name} has no labelled boxes")
        size, measured = _size_of(batch), dict[str, Array]()
        self._settle((reference or ours).outputs, batch.samples)
        ours = self._decode(ours.outputs, batch.samples, size) if ours.outputs else ours
        if reference and reference.outputs:
            reference = self._decode(reference.outputs, batch.samples, size)
        if batch.labels is not None:
            measured["truth"] = object_array([Truth.of(label, size, self.data_name) for label in batch.labels])
            measured["boxes"] = object_array(ours.found)
            measured |= {"reference boxes": object_array(reference.found)} if reference else {}
        if reference:
            pairs = list(zip(ours.found, reference.found, strict=True))
            counts, examples = zip(*(self._counted(batch, row, *pair) for row, pair in enumerate(pairs)), strict=True)
            measured |= {"counts": np.array(counts), "example": object_array(list(examples))}
            measured["soft"] = np.array([soft_match(*pair) for pair in pairs])
            measured["masks"] = np.zeros(batch.samples, int)
            for row, masks in enumerate(zip(ours.masks, reference.masks, strict=True)):
                found, theirs = (side.above(self._threshold) for side in pairs[row])
                measured["masks"][row] = shared_masks(found, theirs, masks, size, self._match_iou)
        return measured

    def figures(self, measurements: Measurements) -> list[Figure]:
        if self._judges_data:  # a conversion goes on, since its probes need show no box
            self._require_boxes(measurements)
        head = self._layout.head
        by_labels, problem = self._against_labels(measurements)
        if self._choice.source == "guessed":
            guess = f"the head is a guess from the outputs' values: {head}. If that is right, add --head {head.name}"
            problem = f"{guess}. Also, {problem}" if problem else guess
        counts = measurements.get("counts", np.zeros((0, 3), int))
        figures = [*against_reference(counts, self._match_iou), *by_labels]
        if not head.masks:
            return [replace(figure, guess=problem) for figure in figures]
        figures = [replace(figure, guess=problem, blind_spot=_MASKS_UNJUDGED) for figure in figures]
        if counts[:, 2].any():
            f1 = against_reference(np.column_stack([measurements["masks"], counts[:, 1:]]), self._match_iou)[0]
            meaning = f"As box F1, but a box is shared only if its mask overlaps the original's by {MASK_IOU:g} too."
            figures.append(
                replace(f1, name="mask_f1", label="Mask F1", title="mask F1", meaning=meaning, blind_spot="")
            )
        return figures

    def compare(self, measurements: Measurements) -> Comparison:
        matched, ours, theirs = measurements["counts"].sum(0)
        shared, total = measurements["soft"].sum(0)
        return Comparison(
            score=float(shared / total) if total else 1.0,
            is_far=bool(theirs >= _FEWEST_BOXES and 2 * matched < _FAR * (ours + theirs)),
            is_conclusive=bool(theirs >= _FEWEST_BOXES),
        )

    def changed(self, outputs: Outputs, fault_free: Outputs) -> Array:
        """A box is lost, added or of another class."""
        if self._layout.one_list and self._fixed_batch > 1:
            raise InputError("The model lists the boxes of a whole batch together. Export it for a batch of 1.")
        sides = list(outputs.values()), list(fault_free.values())
        pictures = 1 if self._layout.one_list else len(sides[1][self._layout.boxes.output])
        self._settle(sides[1], pictures)
        size = self._evidence.size or (1, 1)
        pairs = zip(*(self._decode(side, pictures, size, counting_only=True).found for side in sides), strict=True)
        return np.array([not np.concatenate(match(ours, theirs, self._match_iou)).all() for ours, theirs in pairs])

    def require_something_to_lose(self, measurements: Measurements) -> None:
        self._require_boxes(measurements)
        if "reference boxes" in measurements:
            theirs = next(each for each in self._against_labels(measurements)[0] if each.name == "reference_map50")
            if theirs.value < _LEAST_MAP50:
                raise InputError(
                    f"The original scores an mAP50 of {theirs.value:.1%} on {self.data_name}, so there is nothing to"
                    " lose. Check the preprocessing, and that the labels are of these pictures and of its classes."
                )

    def examples(self, measurements: Measurements) -> list[BoxExample]:
        """The pictures that lost most boxes, or else that have most. There are none without a reference."""
        made = [replace(each, sample=place) for place, each in enumerate(measurements.get("example", ())) if each]
        return sorted(made, key=lambda each: _losses(each.kept, each.true), reverse=True)[:EXAMPLES]

    def _require_boxes(self, measurements: Measurements) -> None:
        if "counts" in measurements and not measurements["counts"][:, 2].any():
            raise InputError(
                f"The original finds no box in {self.data_name} that scores {self._threshold:g} or more, so"
                " there is nothing to lose. Check the preprocessing, and give pictures that show its classes."
            )

    @property
    def _layout(self) -> Layout:
        return self._choice.layout

    def _choose(self, outputs: list[Array], pictures: int) -> None:
        self._choice = choose_head(self._given.head, self._evidence, outputs, pictures)
        head, evidence = self._layout.head, self._evidence
        self._nms_iou: float | None = self._given.nms_iou or _NMS_IOU
        if not head.duplicates or evidence.has_nms or (head.arrangement == "lists" and evidence.chooses):
            require_unused(self._given, only=["nms_iou"], because=f"the model ({head.name}) removes its own duplicates")
            self._nms_iou = None
        self.judged_outputs[:] = [name for place, name in enumerate(evidence.names) if place in self._layout.used]
        source = {
            "stated": "",
            "proved": ", by its metadata or graph",
            "guessed": f", by a guess that passes no model until --head {head.name} confirms it",
        }[self._choice.source]
        note = f"The model's head is {head.name}{source}: {head}. Boxes count from a score of {self._threshold:g}."
        unused = [name for name in evidence.names if name not in self.judged_outputs]
        self.notes[:1] = [note + (f" The outputs {listing(unused)} are not judged." if unused else "")]

    def _settle(self, outputs: list[Array], pictures: int) -> None:
        """The first pictures may hold no boxes. Then the head is chosen anew, up to the first of the original's that do."""
        if outputs and not self._choice.is_settled:
            try:
                self._choose(outputs, pictures)
            except Mismatch as reason:
                raise InputError(f"The model is a detector, but {reason}. {_OWN_METRIC}") from reason

    def _decode(self, outputs: list[Array], pictures: int, size: Size, *, counting_only: bool = False) -> Detections:
        decoded = Detections([], [], [])
        floor = self._threshold if counting_only else min(_LOWEST_SCORE, self._threshold)
        with np.errstate(all="ignore"):
            for picture, own in enumerate(self._layout.by_picture(outputs, pictures)):
                candidates, rows = self._layout.candidates(own, picture, size, floor)
                boxes, places = best_boxes(candidates, nms_iou=self._nms_iou, threshold=self._threshold)
                decoded.found.append(boxes)
                if self._layout.head.masks and not counting_only:
                    decoded.masks.append(self._layout.masks(own, rows[places[boxes.scores >= self._threshold]]))
        return decoded

    def _counted(self, batch: Batch, row: int, ours: Boxes, theirs: Boxes) -> tuple[list[int], BoxExample | None]:
        """Count the boxes that match, the model's and the original's."""
        ours, theirs = ours.above(self._threshold), theirs.above(self._threshold)
        true, kept = match(ours, theirs, self._match_iou)
        example = None
        if (picture := self._gallery.thumbnail(batch, row, _losses(kept, true))) is not None:
            example = BoxExample(picture, _size_of(batch), sample=0, original=theirs, model=ours, kept=kept, true=true)
        return [int(kept.sum()), len(true), len(kept)], example

    def _against_labels(self, measurements: Measurements) -> tuple[list[Figure], str]:
        """Return the figures, and any problem with the labels' classes."""
        if (labels := measurements.get("truth")) is None:
            return [], ""
        if all(truth.crowds.all() for truth in labels):
            raise InputError(f"The labels of {self.data_name} hold no box. Give pictures that show something.")
        ours, theirs = list(measurements["boxes"]), list(measurements.get("reference boxes", ()))
        sure, head = [boxes.above(self._threshold) for boxes in theirs or ours], self._layout.head
        if fit_only_transposed(list(labels), sure):
            raise InputError(
                f"The boxes fit the labels of {self.data_name} only with x and y exchanged."
                f" Give --head {head.name}-{'xy' if head.y_first else 'yx'}."
            )
        truths, problem = in_models_classes(list(labels), sure, self._categories, self._given.label_numbering)
        if problem and (note := f"These figures pass no model, since {problem}.") not in self.notes:
            self.notes.append(note)
        return against_labels(truths, ours, theirs), problem


class UnreadDetector(Unclear):
    """A detector whose boxes cannot be read. Only the user's own metric can judge it."""

    def __init__(self, example: Example, cause: Mismatch) -> None:
        super().__init__(example, f"the model seems to be a detector, and {cause}. Give your own --metric")
        if example.dataset is not None and not example.options.metric:  # a conversion needs no verdict, and goes on
            raise InputError(f"The model seems to be a detector, but {cause}. {_OWN_METRIC}")
        unused = ("score_threshold", "nms_iou", "match_iou", "label_numbering")
        require_unused(example.options, only=unused, because="the model's boxes cannot be read")
        self._shapes_vary = Evidence.of(example).has_nms

    def measure(self, batch: Batch, ours: list[Array], reference: list[Array] | None) -> dict[str, Array]:
        return super().measure(batch, ours, None if self._shapes_vary else reference)

    def compare(self, measurements: Measurements) -> Comparison:
        if self._shapes_vary:
            return Comparison(score=0, is_far=False, is_conclusive=False)
        return replace(super().compare(measurements), is_conclusive=False)


def detection_task(example: Example) -> Callable[[Example], Task]:
    """What makes the task for a model that is a detector."""
    try:
        choose_head(example.options.head, Evidence.of(example), list(example.outputs.values()), example.batch.samples)
    except Mismatch as cause:
        return partial(UnreadDetector, cause=cause)
    return Detection


def _losses(kept: Array, true: Array) -> tuple[int, int]:
    return int((~kept).sum()), len(kept) + len(true)


def _size_of(batch: Batch) -> Size:
    return picture_size(batch.inputs.values()) or (1, 1)
