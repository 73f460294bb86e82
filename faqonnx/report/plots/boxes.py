"""Pictures with the original's boxes beside the model's."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Plot
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from faqonnx.base.weight import Array
from faqonnx.evaluation.scores import Scores
from faqonnx.evaluation.tasks.detect.boxes import Boxes
from faqonnx.evaluation.tasks.detect.examples import BoxExample
from faqonnx.evaluation.tasks.detect.task import Detection
from faqonnx.evaluation.tasks.metric import UsersMetric
from faqonnx.report.plots.frame import COLOURS

_SHARED: dict[str, Any] = {"color": COLOURS[5], "linestyle": "-"}
_LOST: dict[str, Any] = {"color": COLOURS[1], "linestyle": "-"}
_ADDED: dict[str, Any] = {"color": COLOURS[4], "linestyle": "--"}
_MOST_DRAWN, _MOST_NAMED = 40, 6  # of a picture's boxes


def boxes_plot(scores: Scores | None, *, on_chip: bool = True) -> Plot | None:
    """Draw the pictures that lost most boxes. None unless a detector was compared with its original."""
    if scores is None:
        return None
    task = scores.task.inner if isinstance(scores.task, UsersMetric) else scores.task
    if not isinstance(task, Detection) or not (examples := task.examples(scores.measurements)):
        return None
    (height, width), side = examples[0].size, "On the chip" if on_chip else "This model"
    plot = Plot((7.2, 0.8 + len(examples) * (0.3 + 3.4 * min(height / width, 1))), layout="constrained")
    lost = any(not example.kept.all() for example in examples)
    plot.suptitle(f"The pictures {'that lost' if lost else 'with'} most boxes", x=0.01, ha="left", fontweight="bold")
    for (left, right), example in zip(plot.subplots(len(examples), 2, squeeze=False), examples, strict=True):
        _draw(left, example, example.original, example.kept, _LOST)
        _draw(right, example, example.model, example.true, _ADDED)
        count, kept = len(example.kept), int(example.kept.sum())
        left.set_title(
            f"Picture {example.sample + 1:,}, original: {count} box{'es' * (count != 1)}", loc="left", fontsize=10
        )
        right.set_title(
            f"{side}: {kept} kept, {count - kept} lost, {len(example.true) - kept} added", loc="left", fontsize=10
        )
    styles = {"In both": _SHARED, "Lost": _LOST, "Added": _ADDED}
    lines = [
        Line2D([], [], label=name, color=each["color"], linestyle=each["linestyle"]) for name, each in styles.items()
    ]
    plot.axes[-2].legend(handles=lines, loc="upper left", bbox_to_anchor=(0, 0), ncols=3, frameon=False, fontsize=8)
    return plot


def _draw(axes: Axes, example: BoxExample, boxes: Boxes, shared: Array, unshared: dict[str, Any]) -> None:
    height, width = example.size
    axes.imshow(example.picture, extent=(0, width, height, 0))
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    for place, (x1, y1, x2, y2) in enumerate(boxes.corners[:_MOST_DRAWN].clip(0, (width, height, width, height))):
        style = _SHARED if shared[place] else unshared
        colour = style["color"]
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, lw=1.4, ec=colour, ls=style["linestyle"]))
        if place < _MOST_NAMED:
            words = f"class {boxes.classes[place]}, {boxes.scores[place]:.0%}"
            axes.text(x1, y1, words, va="top", fontsize=6, clip_on=True, bbox={"fc": colour, "lw": 0, "pad": 1})
