"""What `--preprocess` names: a preset, a config of timm, or one of an image processor of Hugging Face transformers.

transformers itself is not used. It takes seconds to import, and does not tell where a picture's boxes and mask go.
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL import Image

from faqonnx.base.errors import InputError, blame, listing
from faqonnx.base.files import PathLike
from faqonnx.data.pictures.files import BAD_JSON
from faqonnx.data.pictures.preprocess import RAW, Preprocess
from faqonnx.data.pictures.window import Framing, Letterbox, Size

PRESETS = {
    "imagenet": Preprocess((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), crop=0.875),
    "unit": Preprocess(),
    "raw": RAW,
    "letterbox": Preprocess(letterbox="center"),
    "yolox": Preprocess(rescale=1, bgr=True, letterbox="corner"),
}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": PRESETS["imagenet"].mean, "image_std": PRESETS["imagenet"].std}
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


def load_preprocess(source: PathLike) -> Preprocess:
    """Return a preset by its name, or read a config. Either kind of config may have our keys `letterbox` and `pad_value`."""
    if isinstance(source, str) and source.lower() in PRESETS:
        return PRESETS[source.lower()]
    remedy = f"Give {', '.join(PRESETS)}, a timm config.json or a Hugging Face preprocessor_config.json."
    with blame(f"Cannot use --preprocess {source}", remedy, *BAD_JSON):
        config = json.loads(Path(source).read_bytes())
        config = config.get("pretrained_cfg", config)
        place, pad_value = config.pop("letterbox", False), config.pop("pad_value", Preprocess.pad_value)
        if place:
            config.setdefault("do_rescale", True)
        steps = _from_timm(config) if "mean" in config else _from_transformers(config, str(source))
        if place and (place not in (True, *get_args(Letterbox)) or pad_value not in range(256)):
            raise ValueError("its letterbox must be center or corner, and its pad_value from 0 to 255")
        is_finite = np.isfinite(np.array([*steps.mean, steps.rescale], float)).all()
        if not is_finite or min(*steps.std, steps.crop, steps.rescale) <= 0:
            raise ValueError("its mean must be finite, and its deviation, crop and rescale factor positive")
        if max(steps.mean) > 255 * steps.rescale:
            raise ValueError("its mean is above the brightest pixel; divide the mean and the deviation by 255")
    letterbox: Letterbox = "corner" if place == "corner" else "center"
    return replace(steps, letterbox=letterbox, pad_value=int(pad_value)) if place else steps


def _from_timm(config: dict[str, Any]) -> Preprocess:
    if config.get("crop_mode") not in (None, "center", "squash"):
        raise ValueError(f"its crop_mode {config['crop_mode']} is not implemented")
    height, width = config["input_size"][-2:] if "input_size" in config else (0, 0)
    return Preprocess(
        np.ravel(config["mean"]).tolist(),
        np.ravel(config["std"]).tolist(),
        size=(int(height), int(width)) if height and width else None,
        crop=config.get("crop_pct") or 0.875,
        squash=config.get("crop_mode") == "squash",
        resample=Image.Resampling[config.get("interpolation", "bilinear").upper()],
    )


def _from_transformers(config: dict[str, Any], source: str) -> Preprocess:
    name, keys = _with_defaults(config, source)
    framing = _framing(name, keys)
    divisions = bool(keys["do_normalize"]) + bool(keys.get("include_top"))  # EfficientNet's top divides once more
    return Preprocess(
        mean=list(map(float, np.ravel(keys["image_mean"] if keys["do_normalize"] else 0))),
        std=[float(each) ** divisions for each in np.ravel(keys["image_std"] if divisions else 1)],
        rescale=float(keys["rescale_factor"]) if keys["do_rescale"] else 1,
        offset=-1 if keys["do_rescale"] and keys.get("rescale_offset") else 0,
        size=framing.size,
        resample=Image.Resampling(keys["resample"]),
        bgr=bool(keys.get("do_flip_channel_order")),
        # A config that names no processor and says nothing of sizes leaves them to the model, as `unit` does.
        framing=framing if name or {"size", "do_resize", "do_center_crop"} & config.keys() else None,
        always_resizes=name is not None,
        reduce_labels=bool(keys.get("do_reduce_labels") or keys.get("reduce_labels")),  # the second is its older name
    )


def _with_defaults(config: dict[str, Any], source: str) -> tuple[str | None, dict[str, Any]]:
    """Return the processor that a config names, if any, and its keys with that processor's defaults filled in."""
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
        raise InputError(f"{source} sets {listing(unknown)}, which is not implemented for {named or 'it'}. {remedy}")
    return name, defaults | given | ({_LACKING[name]: False} if name in _LACKING else {})


def _framing(name: str | None, keys: dict[str, Any]) -> Framing:
    crop = _pair(keys["crop_size"]) if keys["do_center_crop"] else None
    if not keys["do_resize"]:
        return Framing(crop=crop)
    size, share = keys["size"], keys.get("crop_pct")
    if share and share < 0:
        raise ValueError("its crop_pct must be positive")
    if isinstance(size, int) and not keys["default_to_square"]:
        size = {"shortest_edge": size, "longest_edge": keys.get("max_size")}
    if not isinstance(size, dict) or not size.get("shortest_edge"):
        height, width = _pair(size)
        if share and name != "PoolFormer":
            raise ValueError("with a crop_pct, its size must be a shortest_edge")
        if share and height == width:
            return Framing(shortest=int(height / share), crop=crop)
        return Framing(exact=(int(height / (share or 1)), int(width / (share or 1))), crop=crop)
    edge = _pair(size["shortest_edge"])[0]
    if name == "Levit":
        return Framing(shortest=int(256 / 224 * edge), crop=crop)
    if share and name == "PoolFormer":
        return Framing(shortest=int(edge / share), crop=crop)
    if share and edge >= 384:  # ConvNeXt's processor, which ResNets use too, keeps the whole picture from here up
        return Framing(exact=(edge, edge), crop=crop)
    if share:
        if crop not in (None, (edge, edge)):
            raise ValueError("a crop_size beside its crop_pct is not implemented")
        return Framing(shortest=int(edge / share), crop=(edge, edge))
    longest = _pair(size["longest_edge"])[0] if size.get("longest_edge") else None
    crop = crop or (None if name or longest else (edge, edge))
    return Framing(shortest=edge, longest=longest, crop=crop)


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
    if isinstance(size, str | float):
        raise ValueError(f"its size {size!r} is not written as a whole number")
    height, width = map(int, (size, size) if isinstance(size, int) else size)
    if min(height, width) < 1:
        raise ValueError("its sizes must be positive")
    return height, width
