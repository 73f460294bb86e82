"""Rewrites that leave the model's function as it is, but let its weights meet cells that suit them.

A transform is a function that changes a `Draft`. To add one, write it in a file of this folder and list it here. It
changes weights through `Draft.change_codes`, and leaves alone what `draft.original.options.keep` names. The tests hold
every transform in this list to that, and to leaving the outputs as they are.
"""

from collections.abc import Callable

from faqonnx.conversion.draft import Draft
from faqonnx.conversion.transforms.reorder import reorder

TRANSFORMS: list[Callable[[Draft], None]] = [reorder]  # in the order in which they run; `reorder` must be first
