"""Reading one picture file as the opaque, upright picture that a viewer shows."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from faqonnx.base.errors import InputError, blame

BAD_JSON = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_NEARLY_WHITE = 240


def read_picture(file: Path, note: Callable[[str], None]) -> Image.Image:
    # Pillow's decoders raise many kinds of exception on damaged files, from SyntaxError to struct.error.
    with blame(f"Cannot read the picture {file}", "Replace or remove it.", Exception):
        with Image.open(file) as opened:
            opened.verify()  # decoding alone passes over a PNG's checksums
        with Image.open(file) as image:
            if image.mode.startswith(("I", "F")):
                raise ValueError("it has more than 8 bits a channel")
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            if not image.has_transparency_data:
                return image if image.mode in ("L", "RGB") else image.convert("RGB")
            return _on_white(image.convert("RGBA"), file, note)


def _on_white(image: Image.Image, file: Path, note: Callable[[str], None]) -> Image.Image:
    """Lay the picture on white. Dropping its alpha channel would show the colour under it, often the drawing's own."""
    alpha = np.asarray(image.getchannel("A"))
    if alpha.min() == 255:
        return image.convert("RGB")
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if np.asarray(flat).min() >= _NEARLY_WHITE:
        raise InputError(
            f"{file} is transparent, and would be blank on a white background. Save it on the background that the"
            " model expects."
        )
    note("Transparent pictures were laid on a white background.")
    return flat
