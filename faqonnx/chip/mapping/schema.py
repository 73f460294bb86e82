"""Checking the keys and types of a mapping file."""

from dataclasses import fields
from typing import Any

from pydantic import ConfigDict, create_model

from faqonnx.base.errors import InputError
from faqonnx.base.settings import validated
from faqonnx.base.weight import Kind
from faqonnx.chip.mapping.image_keys import ImageKeys
from faqonnx.chip.mapping.layout import Layout

_CLOSED = ConfigDict(extra="forbid")
_LAYOUT: dict[str, Any] = {field.name: (field.type, field.default) for field in fields(Layout)}
_Rule = create_model("Rule", __config__=_CLOSED, match=(str, "*"), kind=(Kind, "conv"), **_LAYOUT)
_OF_THE_IMAGE: dict[str, Any] = dict.fromkeys(("structure", "section", "tables"), (str, "")) | {
    "weights_only": (bool, False),
    "image": (ImageKeys | None, None),
    "derived_bytes": (int, 0),  # this and the next are version 2's, which had no [image]
    "constants": (list[str], []),
}
_File = create_model(
    "Mapping", __config__=_CLOSED, version=(int, 1), layers=(list[dict[str, Any]], []), **_OF_THE_IMAGE, **_LAYOUT
)


def check_keys(keys: dict[str, Any]) -> ImageKeys | None:
    """Refuse unknown keys, values of the wrong type, and rules that name no layers. Return the [image] table."""
    if isinstance(keys.get("layers"), dict):
        raise InputError("[layers] is a list of rules. Write each as [[layers]].")
    image: ImageKeys | None = dict(validated(_File, keys))["image"]
    for number, rule in enumerate(keys.get("layers", []), 1):
        validated(_Rule, rule, f"layers.{number}.")
        if not {"match", "kind"} & rule.keys():
            raise InputError("a [[layers]] rule does not say which layers it is for. Give it `match` or `kind`.")
    return image
