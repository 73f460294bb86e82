"""Choosing the task that a model is judged by. To add a task, write it in a file of this folder and list it here."""

from dataclasses import replace

from faqonnx.base.options import require_unused
from faqonnx.data.pictures.boxes import are_boxes
from faqonnx.evaluation.tasks.classify import Classification
from faqonnx.evaluation.tasks.detect.task import Detection, detection_task
from faqonnx.evaluation.tasks.embed import Embedding
from faqonnx.evaluation.tasks.language import Language
from faqonnx.evaluation.tasks.metric import UsersMetric
from faqonnx.evaluation.tasks.regress import Regression
from faqonnx.evaluation.tasks.segment import Segmentation
from faqonnx.evaluation.tasks.task import Example, Task
from faqonnx.evaluation.tasks.unclear import Unclear

# A model's task is the first that recognises it.
TASKS: list[type[Task]] = [
    Detection,
    Segmentation,
    Language,
    Embedding,
    Regression,
    Classification,
]
# The options that only some tasks read.
_OWN_OPTIONS: dict[type[Task], tuple[str, ...]] = {
    Detection: ("head", "label_numbering", "score_threshold", "nms_iou", "match_iou"),
    Segmentation: ("channels", "mask_255"),
    Classification: ("channels",),
}


def choose_task(example: Example) -> Task:
    """The task that the options name, or else the one that the model leaves no doubt about, with any metric of the user's."""
    name = example.options.task
    # Boxes are found beside any pictures of a detection data set, so they say nothing about the model.
    if has_boxes := are_boxes(example.batch.labels):
        example = replace(example, batch=replace(example.batch, labels=None))
    kind = next((each for each in TASKS if (each.name == name if name else each.recognises(example))), Unclear)
    for owner, names in _OWN_OPTIONS.items():
        unused = set(names) - set(_OWN_OPTIONS.get(kind, ()))
        require_unused(example.options, only=unused, because=f"the model is not judged with --task {owner.name}")
    task = (detection_task(example) if kind is Detection else kind)(example)
    if example.options.metric:
        return UsersMetric(example, task)
    if has_boxes and kind is not Detection:
        task.takes_labels = False
        task.notes.append("The labels are boxes, which are not used, since the model is not judged as a detector.")
    return task
