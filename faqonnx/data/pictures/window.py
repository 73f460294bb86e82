"""Where a picture lies in the model's input. Its pixels, its boxes and its mask all go through the same window."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PIL import Image

from faqonnx.base.weight import Array

Size = tuple[int, int]  # height, width
Letterbox = Literal["center", "corner"]


@dataclass(frozen=True)
class Window:
    """A picture of the `original` size is `resized`, and then `size` is cut out of it, from `top` and `left`.

    A window that reaches beyond the picture pads it.
    """

    original: Size
    resized: Size
    size: Size
    top: int = 0
    left: int = 0

    @classmethod
    def letterbox(cls, original: Size, size: Size, place: Letterbox) -> "Window":
        """Fit the whole picture in. Ultralytics rounds its size and centres it. YOLOX rounds down, in the corner."""
        factor = min(size[0] / original[0], size[1] / original[1])
        height, width = (max(round(side * factor) if place == "center" else int(side * factor), 1) for side in original)
        if place == "corner":
            return cls(original, (height, width), size)
        return cls(original, (height, width), size, top=-((size[0] - height) // 2), left=-((size[1] - width) // 2))

    def picture(self, image: Image.Image, resample: Image.Resampling, *, fill: int = 0, smooth: bool = True) -> Array:
        """Pillow smooths a picture that it shrinks. OpenCV, with which the YOLOs are trained, does not."""
        height, width = self.resized
        if not smooth and height < image.height:
            steps = (image.width / width, 0, 0, 0, image.height / height, 0)
            image = image.transform((width, height), Image.Transform.AFFINE, steps, Image.Resampling.BILINEAR)
        elif self.resized != self.original:
            image = image.resize((width, height), resample)
        return self._cut(np.asarray(image).reshape(height, width, -1), fill)

    def mask(self, classes: Array) -> Array:
        """Each pixel takes the class under its centre. Padding gets -1, which is not judged."""
        sides = zip(classes.shape, self.resized, strict=True)
        return self._cut(classes[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sides))], -1)

    def boxes(self, corners: Array) -> Array:
        """Turn rows of x1, y1, x2, y2, as shares of the picture's sides, into pixels of the input, cut to its edges."""
        moved = corners * np.tile(self.resized[::-1], 2) - np.tile((self.left, self.top), 2)
        return np.asarray(moved.clip(0, np.tile(self.size[::-1], 2)))

    def _cut(self, array: Array, fill: int) -> Array:
        if (self.size, self.top, self.left) == (self.resized, 0, 0):
            return array
        top, left = max(-self.top, 0), max(-self.left, 0)
        part = array[max(self.top, 0) : self.top + self.size[0], max(self.left, 0) : self.left + self.size[1]]
        result = np.full((*self.size, *array.shape[2:]), fill, array.dtype)
        result[top : top + part.shape[0], left : left + part.shape[1]] = part
        return result


@dataclass(frozen=True)
class Framing:
    """A resize, to an exact size or by the shorter side, and then a centre crop. Either may be left out."""

    exact: Size | None = None
    shortest: int | None = None
    longest: int | None = None  # a limit that overrides `shortest`
    crop: Size | None = None

    @property
    def size(self) -> Size | None:
        """The size of the result, unless it depends on the picture."""
        return self.crop or self.exact

    def scaled_to(self, size: Size) -> "Framing":
        """Keep the same share of the picture, at another size. A framing that cannot do so stays as it is."""
        if self.size is None or self.size == size or not (self.exact or self.shortest):
            return self
        height, width = (wanted / own for wanted, own in zip(size, self.size, strict=True))
        return replace(
            self,
            exact=self.exact and (round(self.exact[0] * height), round(self.exact[1] * width)),
            shortest=self.shortest and round(self.shortest * max(height, width)),
            longest=self.longest and round(self.longest * max(height, width)),
            crop=self.crop and size,
        )

    def window(self, original: Size) -> Window:
        resized = self.exact or self._in_proportion(*original)
        size = self.crop or resized
        return Window(original, resized, size, top=(resized[0] - size[0]) // 2, left=(resized[1] - size[1]) // 2)

    def _in_proportion(self, height: int, width: int) -> Size:
        if self.shortest is None:
            return height, width
        short, long = sorted((height, width))
        wanted: float = self.shortest
        if self.longest and long / short * wanted > self.longest:
            wanted = self.longest * short / long
        if round(wanted) == short:
            return height, width
        short, long = max(round(wanted), 1), int(wanted * long / short)
        return (long, short) if width < height else (short, long)
