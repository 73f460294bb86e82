"""Choosing layers by patterns. Every option and file that names layers goes through `select_layers`."""

import glob
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar

from faqonnx.base.errors import InputError, listing

_BY_POSITION = re.compile(r"(first|last)(?::([1-9]\d{0,8}))?", re.IGNORECASE)


class Named(Protocol):
    """A layer as patterns see it: it has a name of its own, and so has the tensor of its weights."""

    @property
    def name(self) -> str: ...

    @property
    def tensor(self) -> str: ...


Selectable = TypeVar("Selectable", bound=Named)


def select_layers(layers: Sequence[Selectable], patterns: Iterable[str], *, option: str) -> list[Selectable]:
    """Return the layers that any of the patterns picks, once each and in their own order.

    A pattern is `first`, `last`, `first:N`, `last:N`, or a name or glob for a layer or its tensor. One that picks
    nothing is an InputError, whose message begins with `option`.
    """
    chosen = {index for pattern in patterns for index in _picked(layers, pattern, option)}
    return [layers[index] for index in sorted(chosen)]


def literal_pattern(name: str) -> str:
    """Return a pattern that stands for this name, even if the name looks like a glob or like `last`."""
    return f"[{name[0]}]{name[1:]}" if _BY_POSITION.fullmatch(name) else glob.escape(name)


def _picked(layers: Sequence[Named], pattern: str, option: str) -> Sequence[int]:
    """Return the indices of the layers that one pattern picks."""
    is_glob = glob.has_magic(pattern)  # a learned mapping has a plain name for every layer, so those must be quick
    picked: Sequence[int] = [
        index
        for index, layer in enumerate(layers)
        if pattern in (layer.name, layer.tensor)
        or (is_glob and (fnmatchcase(layer.name, pattern) or fnmatchcase(layer.tensor, pattern)))
    ]
    if position := _BY_POSITION.fullmatch(pattern):
        if picked and position[2]:  # TensorFlow's exports have names such as last:1
            raise InputError(
                f"{option} '{pattern}' may be a count or the name in layer {layers[picked[0]].name}. Write"
                f" {literal_pattern(pattern)} for the name, or {pattern.swapcase()} for the count."
            )
        indices, count = range(len(layers)), int(position[2] or 1)
        picked = indices[:count] if position[1].lower() == "first" else indices[-count:]
    if not picked:
        raise InputError(
            f"{option} '{pattern}' matches no layer. Use first, last, first:N, last:N or a glob on these names:"
            f" {listing([layer.name for layer in layers])}."
        )
    return picked
