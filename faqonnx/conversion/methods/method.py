"""What every method provides."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from faqonnx.base.weight import Array
from faqonnx.chip.cells.protocol import Cells
from faqonnx.conversion.draft import Draft
from faqonnx.graph.weights.blocks import Blocks
from faqonnx.graph.weights.layer import Layer


class Choice(NamedTuple):
    """One layer's new codes, the method that gave them, and why if that is not the full one."""

    codes: Array
    method: str
    note: str = ""
    blocks: Blocks | None = None  # the new scales and zero points, if the layer has them in blocks
    gains: Array | None = None  # by which the filters' scales have been multiplied


class Chooser(ABC):
    """A method at work on one draft. Making it measures whatever the method needs to know of the layers' inputs."""

    in_order = False  # whether each layer must be written before the next one is chosen

    def __init__(self, draft: Draft) -> None:
        self.draft = draft

    def layers_at_once(self) -> int:
        """How many layers may be chosen side by side. The solver shares one layer out among the cores by itself."""
        return 1

    def has_seen(self, layer: Layer) -> bool:
        """Whether the layer's input was measured."""
        return False

    @abstractmethod
    def choose(self, layer: Layer, codes: Array, cells: Cells) -> Choice:
        """Choose codes that the cells can hold, in place of the given ones."""

    def choose_early(self, layer: Layer, codes: Array, cells: Cells) -> Choice:
        """Choose for a layer out of its turn, since a layer before it shares its weights."""
        return self.choose(layer, codes, cells)
