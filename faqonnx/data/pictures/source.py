"""A folder of pictures as a form of data."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from faqonnx.base.errors import InputError
from faqonnx.data.options import DataOptions
from faqonnx.data.pictures.annotations import find_annotations
from faqonnx.data.pictures.folders import Listing, list_pictures
from faqonnx.data.pictures.preprocess import Preprocess
from faqonnx.data.pictures.window import Window
from faqonnx.data.source import Chunk, Notes, Request, Source


def open_pictures(folder: Path, recipe: Preprocess | None, options: DataOptions) -> Source:
    classes, config, given = (
        Path(each) if each else None for each in (options.classes, options.preprocess, options.labels)
    )
    annotated = find_annotations(folder, given, classes)
    listing = Listing(annotated.files, notes=annotated.notes) if annotated else list_pictures(folder, classes, config)
    files, labels, notes = listing.files, listing.labels, Notes(listing.notes)
    if recipe is None:
        raise InputError(
            f"{folder} holds pictures. Say how the model wants them: --preprocess imagenet, unit, letterbox or CONFIG.json."
        )

    def labels_of(places: Sequence[int], windows: list[Window]) -> list[Any] | None:
        if annotated:
            pairs = zip(places, windows, strict=True)
            return [recipe.label(annotated.label(files[place], window)) for place, window in pairs]
        return [labels[place] for place in places] if labels else None

    def chunks(request: Request) -> Iterator[Chunk]:
        if request.labelled and listing.label_error:
            raise InputError(listing.label_error)
        places = range(len(files)) if request.places is None else request.places
        for start in range(0, len(places), request.size):
            part = places[start : start + request.size]
            for pictures, windows in recipe.from_files([files[place] for place in part], request.signature, notes.add):
                own, part = part[: len(pictures)], part[len(pictures) :]
                yield Chunk({"": pictures}, labels_of(own, windows) if request.labelled else None)

    return Source(
        str(folder),
        chunks,
        samples=len(files),
        files=[*files, *(annotated.label_files if annotated else ())],
        class_folders=listing.class_folders,
        listed_classes=listing.listed_classes,
        categories=annotated.categories if annotated else None,
        length=lambda _: len(files),
        notes=notes,
    )
