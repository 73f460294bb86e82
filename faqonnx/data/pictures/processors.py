"""What the image processors of Hugging Face transformers do, read from a preprocessor_config.json."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from faqonnx.base.errors import InputError, listing
from faqonnx.data.pictures.window import Size, Window

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_OPENAI = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_BICUBIC = {"resample": Image.Resampling.BICUBIC}
_BY_EDGE = {"default_to_square": False}  # a lone number as the size is the shorter side
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_CLIP = {**_OPENAI, **_BICUBIC, **_BY_EDGE, **_CROPPED, "size": 224}
_MOBILENET = {**_HALVES, **_BY_EDGE, **_CROPPED, "size": 256}
_DETR = {**_IMAGENET, **_BY_EDGE, "size": 800, "max_size": 1333}
_COMMON = {
    "do_resize": True,
    "default_to_square": True,
    "resample": Image.Resampling.BILINEAR,
    "do_center_crop": False,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
}

# Each processor's defaults, for the keys that a config leaves out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {**_HALVES, **_BICUBIC, "size": 224, "crop_size": 224},
    "Bit": _CLIP,
    "Blip": {**_OPENAI, **_BICUBIC, "size": 384},
    "ChineseCLIP": _CLIP,
    "CLIP": _CLIP,
    "ConditionalDetr": _DETR,
    "ConvNext": {**_HALVES, **_BICUBIC, **_BY_EDGE, "size": 384, "crop_pct": 0.875},
    "DeformableDetr": _DETR,
    "DeiT": {**_HALVES, **_BICUBIC, **_CROPPED, "size": 256},
    "Detr": _DETR,
    "EfficientNet": {
        **_HALVES,
        **_BICUBIC,
        "size": 346,
        "crop_size": 289,
        "rescale_offset": False,
        "include_top": True,
    },
    "Levit": {**_IMAGENET, **_BICUBIC, **_BY_EDGE, **_CROPPED, "size": 224},
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": {**_BICUBIC, **_BY_EDGE, **_CROPPED, "size": 224, "crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": {**_IMAGENET, **_BICUBIC, **_BY_EDGE, **_CROPPED, "size": 224, "crop_pct": 0.9},
    "Pvt": {**_IMAGENET, **_BICUBIC, "size": 224},
    "RTDetr": {**_IMAGENET, **_BY_EDGE, "size": (640, 640), "do_normalize": False},
    "Segformer": {**_IMAGENET, "size": 512},
    "Siglip": {**_HALVES, **_BICUBIC, **_BY_EDGE, "size": (224, 224)},
    "ViT": {**_HALVES, "size": 224},
}
# The steps that a processor lacks, whatever its config says.
_LACKING = {"MobileViT": "do_normalize", "Segformer": "do_center_crop"} | {
    name: "do_center_crop" for name in DEFAULTS if name.endswith("Detr")
}
_EVERYWHERE = {*_COMMON, "size", "crop_size", "image_mean", "image_std"}
_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
# These concern labels, files or devices, or pad a batch to its largest picture. No picture's values depend on them.
_HARMLESS = {
    *_TYPE_KEYS,
    *("processor_class", "_processor_class", "_valid_processor_keys", "transformers_version", "image_seq_length"),
    *("data_format", "input_data_format", "device", "disable_grouping", "return_tensors", "do_convert_rgb"),
    *("do_reduce_labels", "reduce_labels", "format", "do_convert_annotations", "return_segmentation_masks"),
    *("do_pad", "pad_and_return_pixel_mask"),
}


@dataclass(frozen=True)
class Framing:
    """A resize, to an exact size or by the shorter side, and then a centre crop. Either may be left out."""

    resample: Image.Resampling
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


@dataclass(frozen=True)
class Processor:
    """A config with its processor's defaults filled in."""

    name: str | None  # None if the config names no processor; then its keys alone say what to do
    keys: dict[str, Any]

    @classmethod
    def read(cls, config: dict[str, Any], source: str) -> "Processor":
        # In transformers, null switches a step off rather than leaving it at its default.
        given: dict[str, Any] = {
            key: False for key in config if key.startswith("do_") or key in ("include_top", "crop_pct")
        }
        given = given | {key: value for key, value in config.items() if value is not None}
        named = next((given[key] for key in _TYPE_KEYS if key in given), None)
        name = named and re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", named)
        remedy = "Preprocess the pictures with transformers, and give arrays or a script."
        if named and name not in DEFAULTS:
            raise InputError(f"{source} is for {named}, which is not implemented. {remedy}")
        defaults = _COMMON | (DEFAULTS[name] if name else _unnamed_defaults(given))
        if name == "MobileViT" and given.get("do_flip_channels") is True:
            del given["do_flip_channels"]  # the first name of do_flip_channel_order, which is on anyway
        known = _EVERYWHERE | _HARMLESS | defaults.keys()
        # A step that is switched off needs no implementing, but transformers would flip the channels all the same.
        unknown = [key for key in given if key not in known and (given[key] is not False or key == "do_flip_channels")]
        if unknown:
            raise InputError(
                f"{source} sets {listing(unknown)}, which is not implemented for {named or 'it'}. {remedy}"
            )
        return cls(name, defaults | given | ({_LACKING[name]: False} if name in _LACKING else {}))

    @property
    def reduces_labels(self) -> bool:
        """`reduce_labels` is the key's first name."""
        return bool(self.keys.get("do_reduce_labels") or self.keys.get("reduce_labels"))

    @property
    def rescale(self) -> float:
        return float(self.keys["rescale_factor"]) if self.keys["do_rescale"] else 1

    @property
    def offset(self) -> float:
        return -1 if self.keys["do_rescale"] and self.keys.get("rescale_offset") else 0

    @property
    def mean(self) -> list[float]:
        return list(map(float, np.ravel(self.keys["image_mean"] if self.keys["do_normalize"] else 0)))

    @property
    def std(self) -> list[float]:
        """EfficientNet's `include_top` divides by the deviation once more."""
        times = bool(self.keys["do_normalize"]) + bool(self.keys.get("include_top"))
        return [float(each) ** times for each in np.ravel(self.keys["image_std"] if times else 1)]

    @property
    def framing(self) -> Framing:
        crop = _pair(self.keys["crop_size"]) if self.keys["do_center_crop"] else None
        framing = Framing(Image.Resampling(self.keys["resample"]), crop=crop)
        if not self.keys["do_resize"]:
            return framing
        size, share = self.keys["size"], self.keys.get("crop_pct")
        if share and share < 0:
            raise ValueError("its crop_pct must be positive")
        if isinstance(size, int) and not self.keys["default_to_square"]:
            size = {"shortest_edge": size, "longest_edge": self.keys.get("max_size")}
        if not isinstance(size, dict) or not size.get("shortest_edge"):
            height, width = _pair(size)
            if share and self.name != "PoolFormer":
                raise ValueError("with a crop_pct, its size must be a shortest_edge")
            if share and height == width:
                return replace(framing, shortest=int(height / share))
            return replace(framing, exact=(int(height / (share or 1)), int(width / (share or 1))))
        edge = _pair(size["shortest_edge"])[0]
        if self.name == "Levit":
            return replace(framing, shortest=int(256 / 224 * edge))
        if share and self.name == "PoolFormer":
            return replace(framing, shortest=int(edge / share))
        if share and edge >= 384:  # ConvNeXt's processor, which ResNets use too, keeps the whole picture from here up
            return replace(framing, exact=(edge, edge))
        if share:
            if crop not in (None, (edge, edge)):
                raise ValueError("a crop_size beside its crop_pct is not implemented")
            return replace(framing, shortest=int(edge / share), crop=(edge, edge))
        longest = _pair(size["longest_edge"])[0] if size.get("longest_edge") else None
        crop = crop or (None if self.name or longest else (edge, edge))
        return replace(framing, shortest=edge, longest=longest, crop=crop)


def _unnamed_defaults(given: dict[str, Any]) -> dict[str, Any]:
    if not {"image_mean", "do_normalize", "do_rescale"} & given.keys():
        raise ValueError("it has neither mean nor image_mean, and names no image_processor_type")
    return {
        "do_resize": "size" in given,
        "do_normalize": "image_mean" in given,
        "default_to_square": not (given.get("do_center_crop") or given.get("crop_pct")),
        "crop_pct": None,
        "do_flip_channel_order": False,
    }


def _pair(size: Any) -> Size:
    if isinstance(size, dict):
        if not {"height", "width"} <= size.keys():
            raise ValueError(f"a size given by {listing(list(size))} is not implemented")
        size = size["height"], size["width"]
    height, width = map(int, (size, size) if isinstance(size, int) else size)
    if min(height, width) < 1:
        raise ValueError("its sizes must be positive")
    return height, width
