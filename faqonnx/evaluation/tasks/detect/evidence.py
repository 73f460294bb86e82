"""What a model's metadata and graph say about its head. No output value is looked at here."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass

from onnx import NodeProto, TensorProto

from faqonnx.data.pictures.boxes import numbered_names
from faqonnx.data.pictures.window import Size
from faqonnx.evaluation.tasks.task import Example
from faqonnx.graph.element_types import element_type
from faqonnx.graph.model import Model
from faqonnx.graph.operators import quantizes, traits
from faqonnx.graph.scope import Scope

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16, 32, 64, 128))
# The rows that a graph makes of the boxes that it has chosen, by the `parts` that it joins.
_ROWS_BY_PARTS = {"..i": "yolov10", "..i.": "yolov10-seg", "i..": "paddle", "i.i.": "yolov7-nms"}


def strides_for(size: Size, cells: float) -> tuple[int, ...] | None:
    """Return the strides of the usual feature maps that have so many cells in all, for a picture of this size."""
    for strides in _STRIDES:
        if cells == sum(-(size[0] // -stride) * -(size[1] // -stride) for stride in strides):
            return strides
    return None


@dataclass(frozen=True)
class Evidence:
    """What is known of a model apart from its outputs' values."""

    names: list[str]  # of its outputs
    size: Size | None  # of its pictures
    metadata: dict[str, str]
    classes: dict[int, str]  # their names, if the model gives them
    has_nms: bool
    chooses: bool  # the graph keeps only its best boxes, by NonMaxSuppression or TopK
    # A letter for each tensor that a Concat joins into the first output: s for a Sigmoid's, i for integers, ? for others.
    parts: str

    @classmethod
    def of(cls, example: Example) -> "Evidence":
        model = example.original or example.model  # a config.json lies beside the original, and not beside an artifact
        scope, names = Scope(example.model), list(example.outputs)
        metadata = {entry.key: entry.value for entry in model.proto.metadata_props}
        operators = " ".join({node.op_type for _, node in scope.walk()})
        has_nms = bool(re.search("NonMaxSuppression|NMS", operators))
        return cls(
            names=names,
            size=example.picture_size,
            metadata=metadata,
            classes=_class_names(model, metadata, is_from_transformers="pred_boxes" in names),
            has_nms=has_nms,
            chooses=has_nms or "TopK" in operators,
            parts=_parts(scope, names[0]),
        )

    @property
    def task(self) -> str:
        """The task that Ultralytics' exporter has recorded, if any."""
        return self.metadata.get("task", "") if self.classes else ""

    @property
    def unread_columns(self) -> str:
        """If the boxes come with values that no head reads, a clause that says so."""
        extra = {"pose": "keypoints", "obb": "an angle"}.get(self.task)
        return f"its metadata gives the task {self.task}, whose boxes have {extra} that no head reads" if extra else ""

    def anchors_per_cell(self, boxes: int) -> int | None:
        """If so many boxes are those of the usual feature maps, how many each cell has."""
        return next((each for each in (1, 3) if self.size and strides_for(self.size, boxes / each)), None)

    def possible_heads(self, last_axis: int) -> list[str]:
        """The heads that such a model can have. If the outputs' shapes fit only one of them, that one is proved.

        `last_axis` is the length of that axis in the first output.
        """
        if {"logits", "pred_boxes"} <= set(self.names):
            return ["detr", "rtdetr"]
        if "detection_boxes" in self.names:
            return ["tensorflow"]
        if self.classes and re.search(
            "rt-?detr", f"{self.metadata.get('head')} {self.metadata.get('description')}", re.I
        ):
            return ["rtdetr-rows", "rtdetr-table"]
        heads = []
        if self.classes:  # the number of columns tells the YOLOs apart
            ends = (
                ["yolov10"]
                if self.chooses or self.metadata.get("end2end") == "True"
                else ["yolov5", "yolov8", "yolov10"]
            )
            heads += [name + ending for name in ends for ending in ("", "-seg")]
        elif self.chooses:
            heads += [name for parts, name in _ROWS_BY_PARTS.items() if re.fullmatch(parts, self.parts)]
        elif self.parts in ("?s", "?s?") and self.anchors_per_cell(last_axis) == 1:
            heads += ["yolov8", "yolov8-seg"]
        is_named = all(re.search(word, " ".join(self.names), re.I) for word in ("box|dets", "score|label"))
        return heads + ["boxes"] * (self.chooses or is_named)


def _class_names(model: Model, metadata: dict[str, str], *, is_from_transformers: bool) -> dict[int, str]:
    """The YOLOs' exporters write a Python dict or list into the model. transformers keeps a config.json beside it.

    Other programs may use the same key or file name for something else, which then names no classes.
    """
    with suppress(OSError, ValueError, SyntaxError, LookupError, TypeError, RecursionError):
        if is_from_transformers and model.path:
            config = model.path.with_name("config.json")
            if not config.exists() and model.path.parent.name == "onnx":  # as in a repository of the Hugging Face Hub
                config = model.path.parent.with_name("config.json")
            return numbered_names(json.loads(config.read_bytes())["id2label"])
        return numbered_names(ast.literal_eval(metadata["names"]))
    return {}


def _parts(scope: Scope, output: str) -> str:
    node = _origin(scope, output)[1]
    if node is None or not node.op_type.endswith("Concat"):
        return ""
    letters = ""
    for slot in traits(node).slots_of_values(node):
        name, maker = _origin(scope, node.input[slot])
        is_integer = element_type(scope, name) in (TensorProto.INT32, TensorProto.INT64)
        letters += "i" if is_integer else "s" if maker and maker.op_type.endswith("Sigmoid") else "?"
    return letters


def _origin(scope: Scope, name: str) -> tuple[str, NodeProto | None]:
    """Follow a tensor back through the nodes that only move, pick or round values, to the one that computes them."""
    while (node := scope.producer(name)) is not None and node.input:
        keeps_values = quantizes(node) or traits(node).codes in ("same_channels", "same_scale")
        if not keeps_values or name != node.output[0]:
            break
        name = node.input[0]
    return name, node
