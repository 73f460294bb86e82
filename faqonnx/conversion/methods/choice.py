"""What a method returns for one layer. Only `conversion/writing.py` puts it into the model."""

from typing import NamedTuple

from faqonnx.base.weight import Array
from faqonnx.graph.weights.blocks import Blocks


class Choice(NamedTuple):
    """One layer's new codes, scales and biases, the method that gave them, and why if that is not the full one."""

    codes: Array
    method: str
    note: str = ""
    blocks: Blocks | None = None  # the new scales and zero points, if the layer has them in blocks
    gains: Array | None = None  # by which the filters' scales are to be multiplied
    shifts: Array | None = None  # to be added to the filters' real biases

    @property
    def changes_affine(self) -> bool:
        return self.gains is not None or self.shifts is not None
