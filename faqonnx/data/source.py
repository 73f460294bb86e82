"""What every form of data provides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from faqonnx.data.batches import Batch
from faqonnx.data.pictures.folders import Categories
from faqonnx.data.signature import Signature


class Notes(list[str]):
    """Sentences on what was skipped or assumed, each said once however often the data is read."""

    def add(self, sentence: str) -> None:
        if sentence not in self:
            self.append(sentence)


@dataclass(frozen=True)
class Chunk:
    """Some samples as a source gives them, before they are checked and cut into batches."""

    arrays: Mapping[str, Any]
    labels: Any = None
    whole: bool = False  # the inputs of one run, never split


@dataclass(frozen=True)
class Request:
    """What to read from a source."""

    signature: Signature
    size: int  # the samples wanted at a time
    places: Sequence[int] | None = None  # only these samples, in rising order; asked only of a source with a `length`
    labelled: bool = True


@dataclass(frozen=True)
class Source:
    """One form of data: a function that reads it in chunks, and what is known of it without reading."""

    name: str
    chunks: Callable[[Request], Iterator[Chunk]] | list[Batch]  # a list holds batches that fit their model already
    samples: int | None = None  # for progress bars; `length` is exact, since it knows which arrays the model takes
    files: Sequence[Path] = ()
    class_folders: int | None = None  # set if labels are the places of that many subfolders, with no class list
    listed_classes: int | None = None
    categories: Categories | None = None  # set if the labels are boxes from files
    length: Callable[[Signature], int | None] | None = None  # it gives None if the samples must be counted
    may_be_endless: bool = False
    is_text: bool = False
    bgr: bool = False  # the order of its pictures' colours
    notes: Notes = field(default_factory=Notes)
