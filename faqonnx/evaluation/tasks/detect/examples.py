"""A few pictures for a report, with the original's boxes and the model's."""

from dataclasses import dataclass, field

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch
from faqonnx.data.signature import pictures_among
from faqonnx.evaluation.tasks.detect.boxes import Boxes

EXAMPLES = 3
_SIDE = 320  # pixels, at most


@dataclass(frozen=True)
class BoxExample:
    """A small picture, and the boxes that count on it."""

    picture: Array  # uint8 [height, width, 3]
    size: tuple[int, int]  # the height and width of the model's input, in whose pixels the boxes are
    sample: int  # its place in the data, from 0
    original: Boxes
    model: Boxes
    kept: Array  # for each of the original's boxes, whether the model has it too
    true: Array  # for each of the model's boxes, whether the original has it too


@dataclass
class Gallery:
    """Makes a thumbnail only of a picture that is among the worst so far, which few pictures of a long run are."""

    bgr: bool = False
    _first: bytes | None = None
    _worst: list[tuple[int, int]] = field(default_factory=list)

    def thumbnail(self, batch: Batch, row: int, losses: tuple[int, int]) -> Array | None:
        """`losses` has the number of boxes that are lost, and then the number of all boxes."""
        if (pictures := pictures_among(batch.inputs.values())) is None:
            return None
        picture = pictures[row]
        if (mark := picture[::7, ::7].tobytes()) == self._first or self._first is None:  # the next model's run begins
            self._first, self._worst = mark, []
        if len(self._worst) == EXAMPLES and losses <= self._worst[0]:
            return None
        self._worst = sorted([*self._worst, losses])[-EXAMPLES:]
        step = -(max(picture.shape) // -_SIDE)
        small = picture[::step, ::step, [0, 0, 0] if picture.shape[2] < 3 else [2, 1, 0] if self.bgr else [0, 1, 2]]
        small = small.astype(np.float32) - small.min()
        return np.asarray(small * (255 / (small.max() or 1)), np.uint8)
