"""Turning pictures into a model's input."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.labels import are_whole_numbers
from faqonnx.data.pictures.files import read_picture
from faqonnx.data.pictures.window import Framing, Letterbox, Size, Window
from faqonnx.data.signature import Signature

Note = Callable[[str], None]  # takes a sentence on something that was assumed
_YOLO_SIZE = 640
_VOID = 255  # in the masks of transformers


@dataclass(frozen=True)
class Preprocess:
    """How pictures become an input: a resize, a crop or padding, then (pixel * rescale + offset - mean) / std."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    rescale: float = 1 / 255
    size: tuple[int, int] | None = None  # (height, width), for a model that leaves them open
    crop: float = 1.0  # the share of the resized picture's side that is kept
    squash: bool = False  # resize without keeping the aspect ratio
    resample: Image.Resampling = Image.Resampling.BILINEAR
    bgr: bool = False
    offset: float = 0
    framing: Framing | None = None  # transformers' steps, in place of crop and squash
    always_resizes: bool = False  # also a picture that has the model's size already
    letterbox: Letterbox | None = None  # pad the whole picture to the size, in place of any crop
    pad_value: int = 114
    reduce_labels: bool = False  # masks mark unlabelled pixels with 0, and number the classes from 1

    def from_array(self, pictures: Array, signature: Signature, source: str, note: Note) -> Array:
        shape = list(pictures.shape[1:])
        pictures = pictures[..., None] if pictures.ndim == 3 and pictures.shape[2] > 4 else pictures
        if pictures.ndim == 4 and pictures.shape[3] not in (1, 3) and pictures.shape[1] in (1, 3):
            pictures = pictures.transpose(0, 2, 3, 1)
        if pictures.dtype != np.uint8 or pictures.ndim != 4 or pictures.shape[3] not in (1, 3) or 0 in shape:
            raise InputError(
                f"{source} holds {pictures.dtype} samples of shape {shape}, but --preprocess takes uint8"
                " pictures [count, height, width, 1 or 3]. Leave it out if the data is preprocessed already."
            )
        _, channels, size = self._wanted(signature)
        framed = self.always_resizes or (self.framing and not size)
        if framed or pictures.shape[1:] != (*(size or pictures.shape[1:3]), channels):
            images = (Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture) for picture in pictures)
            pictures = np.stack([self._fit(image, channels, size, source, note)[0] for image in images])
        return self._normalise(pictures, signature)

    def from_files(
        self, files: Sequence[Path], signature: Signature, note: Note
    ) -> Iterator[tuple[Array, list[tuple[Path, Window]]]]:
        """Yield the pictures in order, with each one's file and window: as one array, unless they come out in several sizes."""
        _, channels, size = self._wanted(signature)
        pictures: list[tuple[Array, Window]] = []
        for file in files:
            pictures.append(self._fit(read_picture(file, note), channels, size, str(file), note))
            if pictures[-1][0].shape != pictures[0][0].shape and not self.always_resizes:
                raise InputError(
                    f"{file} differs in size from {files[0]}, and the model names none. Give --preprocess a config with a size."
                )
        for _, alike in groupby(pictures, lambda picture: picture[0].shape):
            arrays, windows = zip(*alike, strict=True)
            own, files = files[: len(arrays)], files[len(arrays) :]
            yield self._normalise(np.stack(arrays), signature), list(zip(own, windows, strict=True))

    def label(self, label: Any) -> Any:
        """Number a mask's classes as the model does, with -1 for pixels that are not judged. Other labels stay as they are."""
        if not self.reduce_labels or np.ndim(label) < 2 or not are_whole_numbers(mask := np.asarray(label)):
            return label
        return np.where((mask <= 0) | (mask == _VOID), -1, mask.astype(np.int32) - 1)

    def _wanted(self, signature: Signature) -> tuple[bool, int, tuple[int, int] | None]:
        """Return whether the model takes channels last, how many, and at what size."""
        input = signature.picture
        declared = (input and input.shape) or (None,) * 4
        shape = (None, *declared[-3:])  # a model may take one picture, with no batch axis
        has_colours = 3 in shape[1::2] if len(declared) == 3 else shape[1] in (1, 3, None) or shape[3] in (1, 3)
        if input is None or not has_colours:
            inputs = ", ".join(map(str, signature.inputs))
            raise InputError(f"The model takes {inputs}, not one batch of pictures. Give arrays, without --preprocess.")
        last = shape[3] in (1, 3) and shape[1] not in (1, 3)
        channels, height, width = (shape[3], *shape[1:3]) if last else shape[1:]
        return last, channels or 3, (height, width) if height and width else self.size

    def _fit(
        self, image: Image.Image, channels: int, size: Size | None, source: str, note: Note
    ) -> tuple[Array, Window]:
        mode = "L" if channels == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        window = self._window((image.height, image.width), size, source, note)
        fill = self.pad_value if self.letterbox else 0
        return window.picture(image, self.resample, fill=fill, smooth=not self.letterbox), window

    def _window(self, original: Size, size: Size | None, source: str, note: Note) -> Window:
        if self.letterbox:
            if size is None:
                note(
                    f"The model leaves the pictures' size open, and they were letterboxed to {_YOLO_SIZE} x {_YOLO_SIZE}."
                )
            return Window.letterbox(original, size or (_YOLO_SIZE, _YOLO_SIZE), self.letterbox)
        if self.framing and (self.always_resizes or original != size):
            return _framed(original, self.framing, size, source, note)
        if size is None or size == original:
            return Window(original, original, original)
        factors = [int(wanted / self.crop) / have for wanted, have in zip(size, original, strict=True)]
        factors = factors if self.squash else [max(factors)] * 2
        height, width = (int(have * factor + 1e-6) for have, factor in zip(original, factors, strict=True))
        return Window(original, (height, width), size, round((height - size[0]) / 2), round((width - size[1]) / 2))

    def _normalise(self, pictures: Array, signature: Signature) -> Array:
        last, channels, _ = self._wanted(signature)
        input = signature.picture
        assert input
        if input.dtype.kind != "f":
            only_padded = self.letterbox and input.dtype == np.uint8 and (set(self.mean), set(self.std)) == ({0}, {1})
            if self == RAW or only_padded:
                pictures = pictures[..., ::-1] if self.bgr else pictures
                if input.dtype == np.int8:  # the darkest pixel is the lowest code
                    pictures = (pictures.astype(np.int16) - 128).astype(np.int8)
                return pictures if last else pictures.transpose(0, 3, 1, 2)
            if input.quantization is None:
                raise InputError(
                    f"The input {input} takes integers, and the graph gives no scale for them. Use --preprocess raw."
                )
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise InputError(
                f"--preprocess is for {len(self.mean)} channels, but {input} has {channels}. Use unit or a config."
            )
        planes = np.ascontiguousarray(pictures.transpose(0, 3, 1, 2)[:, :: -1 if self.bgr else 1]).astype(np.float32)
        planes /= np.float32(1 / self.rescale)
        planes -= np.array(self.mean, np.float32)[:, None, None] - np.float32(self.offset)
        planes /= np.array(self.std, np.float32)[:, None, None]
        planes = planes if input.dtype.kind == "f" else input.codes(planes)
        return planes.transpose(0, 2, 3, 1) if last else planes


RAW = Preprocess(rescale=1)


def _framed(original: Size, framing: Framing, size: Size | None, source: str, note: Note) -> Window:
    scaled = framing.scaled_to(size) if size else framing
    if size and framing.size and scaled != framing:
        note(
            f"The preprocessing config is for pictures of {framing.size[0]} x {framing.size[1]}, and was scaled to the"
            f" model's {size[0]} x {size[1]}."
        )
    window = scaled.window(original)
    if size and window.size != size:
        raise InputError(
            f"The preprocessing config leaves {source} at {window.size[0]} x {window.size[1]}, but the model takes"
            f" {size[0]} x {size[1]}. Give pictures of that size, or a config that resizes to it."
        )
    return window
