"""Following a graph's edges as far as they lead."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def reachable(starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]) -> set[Vertex]:
    """Return the starts, their neighbours, the neighbours of those, and so on."""
    found, pending = set[Vertex](), list(starts)
    while pending:
        if (vertex := pending.pop()) not in found:
            found.add(vertex)
            pending += neighbours(vertex)
    return found
