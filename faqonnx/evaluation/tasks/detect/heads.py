"""The table of detectors' heads, which `--head` names. A head says what the numbers in a model's outputs mean."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from faqonnx.base.errors import InputError


@dataclass(frozen=True)
class Head:
    """One way of writing boxes into outputs."""

    name: str
    # "table"       one output, with a box and a score for each class in each row
    # "two tables"  one output of boxes, and one with a score for each class
    # "rows"        one output, with a box, one score and one class in each row
    # "lists"       one output each for the boxes, their scores and their classes
    arrangement: Literal["table", "two tables", "rows", "lists"]
    form: Literal["corners", "centres", "grid"]  # a grid's are offsets from a cell, and logarithms of sizes
    scoring: Literal["probabilities", "objectness", "sigmoid", "softmax"] = "probabilities"
    background: int | None = None  # the column of scores that means no object: 0 or -1
    columns: tuple[str, ...] = ("box", "score", "class")  # of "rows"
    shares: bool = False  # of the picture's sides, in place of pixels
    y_first: bool = False
    swapped: bool = False  # score and class change places; or two tables of one shape do
    masks: bool = False  # each row ends in the coefficients of a mask, for an output of prototypes
    duplicates: bool = True  # it finds an object several times, unless its graph removes those boxes

    @classmethod
    def named(cls, name: str) -> "Head":
        """Return a head of the table, changed by any endings of the name, as in `yolov8-seg-shares`."""
        base = max((each for each in HEADS if f"{name}-".startswith(f"{each}-")), key=len, default="")
        endings = name.removeprefix(base).split("-")[1:]
        if not base or not set(endings) <= ENDINGS.keys():
            raise InputError(
                f"--head {name} is unknown. Choose from {', '.join(HEADS)}, with any of the endings"
                f" -{', -'.join(ENDINGS)}."
            )
        head = HEADS[base]
        for ending in endings:
            if (changed := head.ending_in(ending)) is None:
                raise InputError(f"In --head {name}, -{ending} has no effect. Leave it out.")
            head = changed
        return head

    def ending_in(self, ending: str) -> "Head | None":
        """Return the head that this ending makes of this one, or None if it would change nothing."""
        changed = replace(self, **ENDINGS[ending])
        one_output = self.arrangement in ("table", "rows")
        if changed == self or (changed.masks and not one_output) or (changed.swapped and self.arrangement == "table"):
            return None
        return replace(changed, name=f"{self.name}-{ending}")

    def __str__(self) -> str:
        form = {"corners": "corners", "centres": "centres and sizes", "grid": "offsets from a grid"}[self.form]
        scores = {
            "probabilities": "a probability for each class" if "table" in self.arrangement else "a score and a class",
            "objectness": "objectness and a probability for each class",
            "sigmoid": "logits for a sigmoid",
            "softmax": "logits for a softmax",
        }[self.scoring]
        background = {None: "", 0: ", the first for no object", -1: ", the last for no object"}[self.background]
        unit = "shares of the picture" if self.shares else "pixels"
        return f"{form} in {unit}{', y first,' * self.y_first} with {scores}{background}{', and a mask' * self.masks}"


# Where the outputs fit several heads equally well, a guess takes the first.
HEADS = {
    head.name: head
    for head in (
        Head("yolov10", "rows", "corners", duplicates=False),
        Head("rtdetr-rows", "rows", "centres", shares=True, duplicates=False),
        Head("paddle", "rows", "corners", columns=("class", "score", "box"), duplicates=False),
        Head("yolov7-nms", "rows", "corners", columns=("picture", "box", "class", "score"), duplicates=False),
        Head("caffe", "rows", "corners", columns=("picture", "class", "score", "box"), shares=True, duplicates=False),
        Head("yolov8", "table", "centres"),
        Head("rtdetr-table", "table", "centres", shares=True, duplicates=False),
        Head("yolov5", "table", "centres", "objectness"),
        Head("yolox", "table", "grid", "objectness"),
        Head("boxes", "lists", "corners"),
        Head("tensorflow", "lists", "corners", shares=True, y_first=True, swapped=True),
        Head("yolo-nas", "two tables", "corners"),
        Head("ssd", "two tables", "corners", background=0, shares=True),
        Head("rtdetr", "two tables", "centres", "sigmoid", shares=True, duplicates=False),
        Head("detr", "two tables", "centres", "softmax", background=-1, shares=True, duplicates=False),
    )
}
ENDINGS: dict[str, dict[str, Any]] = {
    "seg": {"masks": True},
    "corners": {"form": "corners"},
    "centres": {"form": "centres"},
    "shares": {"shares": True},
    "pixels": {"shares": False},
    "yx": {"y_first": True},
    "xy": {"y_first": False},
    "swapped": {"swapped": True},
}
