"""The options that say how a model's outputs are judged. Every function that judges them takes these."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from faqonnx.base.errors import InputError
from faqonnx.base.options import Options
from faqonnx.evaluation.tasks.detect.heads import Head

TaskName = Literal["classify", "segment", "detect", "language", "embed", "regress"]
Channels = Literal["first", "last"]
LabelNumbering = Literal["same", "ordered", "minus-1", "plus-1", "to-coco80", "to-coco91"]
Mask255 = Literal["void", "object"]


@dataclass(frozen=True)
class TaskOptions(Options):
    """docs/tasks.md explains each."""

    task: TaskName | None = None  # by default the one that the model leaves no doubt about
    metric: str | Callable[..., Any] | None = None  # the user's own figures: a function, or script.py:function
    head: str | None = None  # how a detector's outputs are laid out
    label_numbering: LabelNumbering | None = (
        None  # from the classes of labelled boxes to the model's, if names do not tell
    )
    score_threshold: float | None = None  # a detector's box counts from this score up
    nms_iou: float | None = None  # of two boxes of one class that overlap more, the weaker is dropped
    match_iou: float | None = None  # a box that overlaps one of the original's this much is the same box
    channels: Channels | None = None  # where a segmenter's classes are, if its shapes do not tell
    mask_255: Mask255 | None = None  # in a labelled mask: a pixel that is not judged, or the class 1 of two

    def __post_init__(self) -> None:
        if self.head is not None:
            Head.named(self.head)
        named = {"task": TaskName, "label_numbering": LabelNumbering, "channels": Channels, "mask_255": Mask255}
        for name, choices in named.items():
            if (value := getattr(self, name)) not in (None, *get_args(choices)):
                raise InputError(
                    f"--{name.replace('_', '-')} {value} is unknown. Choose from {', '.join(get_args(choices))}."
                )
        for name in ("score_threshold", "nms_iou", "match_iou"):
            if (value := getattr(self, name)) is not None and not 0 < value <= 1:
                raise InputError(f"--{name.replace('_', '-')} {value} is out of range. Give a number above 0, up to 1.")
