"""The result of comparing a layer with a dump."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    """How one layer's weights compare with a dump of the real buffer. The counts are of weights."""

    layer: str
    compared: int  # weights that the dump covers
    weights: int
    different: int
    first_difference: str = ""
