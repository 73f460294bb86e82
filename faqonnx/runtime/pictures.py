"""Turning pictures into a model's input."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from faqonnx.errors import InputError, blame
from faqonnx.files import PathLike
from faqonnx.runtime.signature import Signature
from faqonnx.weight import Array


@dataclass(frozen=True)
class Preprocess:
    """input = (pixel * rescale - mean) / std, after resizing and a centre crop."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    rescale: float = 1 / 255
    size: tuple[int, int] | None = None  # (height, width), for a model that leaves them open
    crop: float = 1.0  # the share of the resized picture's side that is kept
    squash: bool = False  # resize without keeping the aspect ratio
    resample: Image.Resampling = Image.Resampling.BILINEAR
    bgr: bool = False

    @classmethod
    def load(cls, source: PathLike) -> "Preprocess":
        if isinstance(source, str) and source.lower() in PRESETS:
            return PRESETS[source.lower()]
        remedy = f"Give {', '.join(PRESETS)}, a timm config.json or a Hugging Face preprocessor_config.json."
        with blame(
            f"Cannot use --preprocess {source}", remedy, OSError, ValueError, LookupError, TypeError, AttributeError
        ):
            config = json.loads(Path(source).read_bytes())
            config = config.get("pretrained_cfg", config)
            recipe = _from_timm(config) if "mean" in config else _from_hugging_face(config)
            if (
                not np.isfinite(np.array([*recipe.mean, recipe.rescale], float)).all()
                or min(*recipe.std, recipe.crop, recipe.rescale) <= 0
            ):
                raise ValueError("its deviation, crop and rescale factor must be positive")
            if max(recipe.mean) > 255 * recipe.rescale:
                raise ValueError("its mean is above the brightest pixel; divide the mean and the deviation by 255")
            return recipe

    def from_array(self, pictures: Array, signature: Signature, source: str) -> Array:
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
        if pictures.shape[1:] != (*(size or pictures.shape[1:3]), channels):
            images = (Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture) for picture in pictures)
            pictures = np.stack([self._fit(image, channels, size) for image in images])
        return self._normalise(pictures, signature)

    def from_files(self, files: Sequence[Path], signature: Signature) -> Array:
        _, channels, size = self._wanted(signature)
        pictures: list[Array] = []
        for file in files:
            problem = f"Cannot read the picture {file}"
            with (
                blame(problem, "Replace or remove it.", OSError, ValueError, Image.DecompressionBombError),
                Image.open(file) as image,
            ):
                if image.mode.startswith(("I", "F")):
                    raise ValueError("it has more than 8 bits a channel")
                ImageOps.exif_transpose(image, in_place=True)
                pictures.append(self._fit(image, channels, size))
            if pictures[-1].shape != pictures[0].shape:
                raise InputError(
                    f"{file} differs in size from {files[0]}, and the model names none. Give --preprocess a config with a size."
                )
        return self._normalise(np.stack(pictures), signature)

    def _wanted(self, signature: Signature) -> tuple[bool, int, tuple[int, int] | None]:
        """Whether the model takes channels last, how many, and at what size."""
        input, *others = signature.inputs
        shape = input.shape or (None,) * 4
        if others or len(shape) != 4 or (shape[1] not in (1, 3, None) and shape[3] not in (1, 3)):
            inputs = ", ".join(map(str, signature.inputs))
            raise InputError(f"The model takes {inputs}, not one batch of pictures. Give arrays, without --preprocess.")
        last = shape[3] in (1, 3) and shape[1] not in (1, 3)
        channels, height, width = (shape[3], *shape[1:3]) if last else shape[1:]
        return last, channels or 3, (height, width) if height and width else self.size

    def _fit(self, image: Image.Image, channels: int, size: tuple[int, int] | None) -> Array:
        mode = "L" if channels == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        if size and image.size != size[::-1]:
            height, width = size
            factors = [int(wanted / self.crop) / have for wanted, have in zip((width, height), image.size, strict=True)]
            factors = factors if self.squash else [max(factors)] * 2
            resized = [int(have * factor + 1e-6) for have, factor in zip(image.size, factors, strict=True)]
            left, top = round((resized[0] - width) / 2), round((resized[1] - height) / 2)
            image = image.resize((resized[0], resized[1]), self.resample).crop((left, top, left + width, top + height))
        return np.asarray(image).reshape(image.height, image.width, channels)

    def _normalise(self, pictures: Array, signature: Signature) -> Array:
        last, channels, _ = self._wanted(signature)
        input = signature.inputs[0]
        if input.dtype.kind != "f":
            if self != PRESETS["raw"]:
                raise InputError(f"The input {input} takes integers, which cannot be normalised. Use --preprocess raw.")
            return pictures if last else pictures.transpose(0, 3, 1, 2)
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise InputError(
                f"--preprocess is for {len(self.mean)} channels, but {input} has {channels}. Use unit or a config."
            )
        planes = np.ascontiguousarray(pictures.transpose(0, 3, 1, 2)[:, :: -1 if self.bgr else 1]).astype(np.float32)
        planes /= np.float32(1 / self.rescale)
        planes -= np.array(self.mean, np.float32)[:, None, None]
        planes /= np.array(self.std, np.float32)[:, None, None]
        return planes.transpose(0, 2, 3, 1) if last else planes


PRESETS = {
    "imagenet": Preprocess((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), crop=0.875),
    "unit": Preprocess(),
    "raw": Preprocess(rescale=1),
}


def _from_timm(config: dict[str, Any]) -> Preprocess:
    return Preprocess(
        np.ravel(config["mean"]).tolist(),
        np.ravel(config["std"]).tolist(),
        size=_size(config["input_size"][-2:]) if "input_size" in config else None,
        crop=config.get("crop_pct") or 0.875,
        squash=config.get("crop_mode") == "squash",
        resample=Image.Resampling[config.get("interpolation", "bilinear").upper()],
    )


def _from_hugging_face(config: dict[str, Any]) -> Preprocess:
    if not {"image_mean", "do_normalize", "do_rescale"} & config.keys():
        raise ValueError("it has neither mean nor image_mean")
    normalise, size = config.get("do_normalize", "image_mean" in config), config.get("size")
    resized = _size(size) if size else None
    cropped = _size(config["crop_size"]) if config.get("do_center_crop") and "crop_size" in config else None
    # ConvNeXt's processor, which ResNets use too, crops by crop_pct below 384 pixels and squashes from there up.
    share = config.get("crop_pct") if resized and resized[0] < 384 else None
    by_edge = "shortest_edge" in size and "crop_pct" not in config if isinstance(size, dict) else bool(cropped)
    return Preprocess(
        np.ravel(config["image_mean"] if normalise else 0.0).tolist(),
        np.ravel(config["image_std"] if normalise else 1.0).tolist(),
        config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1,
        size=cropped or resized,
        crop=share or (cropped[0] / resized[0] if cropped and resized else 1.0),
        squash=not share and not by_edge,
        resample=Image.Resampling(config.get("resample", 2)),
        bgr=config.get("do_flip_channel_order", False),
    )


def _size(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    height, width = (size, size) if isinstance(size, int) else size
    return int(height), int(width)
