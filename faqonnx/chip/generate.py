"""Random chips."""

import numpy as np

from faqonnx.chip.faultmap import FaultMap, check_buffer
from faqonnx.errors import InputError
from faqonnx.weight import blocks


def generate_faultmap(
    rate: float, seed: int, *, rows: int = 256, columns: int = 256, chip_id: str | None = None
) -> FaultMap:
    """The paper's chip: each bit is stuck with probability `rate`, at 0 or 1 with equal odds."""
    if not 0 <= rate <= 1:
        raise InputError(f"The fault rate {rate} is not a probability. Give a number from 0 to 1: 0.04 is 4%.")
    if seed < 0:
        raise InputError(f"The seed {seed} is negative. Give a whole number from 0 up.")
    check_buffer(rows, columns)
    random = np.random.default_rng(seed)

    def draw(probability: float) -> np.typing.NDArray[np.uint8]:
        parts = (random.random(8 * (part.stop - part.start)) < probability for part in blocks(rows * columns, 8))
        return np.concatenate([np.packbits(part, bitorder="little") for part in parts]).reshape(rows, columns)

    stuck, high = draw(rate), draw(0.5)
    return FaultMap(stuck & ~high, stuck & high, chip_id)
