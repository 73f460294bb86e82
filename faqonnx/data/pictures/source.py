"""A folder of pictures as a form of data."""

from collections.abc import Iterator
from pathlib import Path

from faqonnx.base.errors import InputError
from faqonnx.data.options import DataOptions
from faqonnx.data.pictures.annotations import find_annotations
from faqonnx.data.pictures.folders import list_pictures
from faqonnx.data.pictures.preprocess import Preprocess
from faqonnx.data.source import Chunk, Notes, Request, Source


def open_pictures(folder: Path, steps: Preprocess | None, options: DataOptions) -> Source:
    classes, config, given = (
        Path(each) if each else None for each in (options.classes, options.preprocess, options.labels)
    )
    listing = find_annotations(folder, given, classes) or list_pictures(folder, classes, config)
    notes = Notes(listing.notes)
    if steps is None:
        raise InputError(
            f"{folder} holds pictures. Say how the model wants them: --preprocess imagenet, unit, letterbox or CONFIG.json."
        )

    def chunks(request: Request) -> Iterator[Chunk]:
        files = listing.files if request.places is None else [listing.files[place] for place in request.places]
        label = listing.label if request.labelled else None
        for start in range(0, len(files), request.size):
            for pictures, windows in steps.from_files(
                files[start : start + request.size], request.signature, notes.add
            ):
                yield Chunk({"": pictures}, [steps.label(label(*each)) for each in windows] if label else None)

    return Source(
        str(folder),
        chunks,
        samples=len(listing.files),
        files=[*listing.files, *listing.label_files],
        class_folders=listing.class_folders,
        listed_classes=listing.listed_classes,
        categories=listing.categories,
        length=lambda _: len(listing.files),
        notes=notes,
    )
