"""Which values a memory test wrote. A stuck bit shows only where the test wrote the other value."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array

Tested = Literal["zeros", "ones", "both"]
MAX_WORD_BYTES = 1 << 14  # above the least common multiple of all the widths that a log may have


@dataclass(frozen=True, eq=False)
class Written:
    """The values that were written to each bit of a word. The words lie end to end from the buffer's first byte.

    `masks` is uint8 [2, bytes of the word]: the bits to which a 0 was written, and those to which a 1 was.
    """

    masks: Array

    @classmethod
    def everywhere(cls, tested: Tested | None) -> "Written":
        """Return the record of a test that wrote these values to every bit. With None, nothing is known."""
        if tested not in (None, *get_args(Tested)):
            raise InputError(f"Give zeros, ones or both as the values that were tested, not {tested}.")
        return cls(np.array([[0xFF if tested in (value, "both") else 0] for value in ("zeros", "ones")], np.uint8))

    @classmethod
    def of_pattern(cls, word: bytes) -> "Written":
        """Return the record of a test that filled the buffer with this word."""
        ones = np.frombuffer(word, np.uint8)
        return cls(np.stack([~ones, ones]))

    def __or__(self, other: "Written") -> "Written":
        width = math.lcm(self.masks.shape[1], other.masks.shape[1])
        first, second = (np.tile(each.masks, width // each.masks.shape[1]) for each in (self, other))
        return Written(first | second)

    def missing(self, bits: int) -> list[str]:
        """Return which of "zeros" and "ones" were not written to all of the low `bits` bits of each byte."""
        used = (1 << bits) - 1
        return [value for value, mask in zip(("zeros", "ones"), self.masks, strict=True) if (~mask & used).any()]
