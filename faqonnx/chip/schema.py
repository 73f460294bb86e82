"""Checking the keys and types of a mapping file."""

import json
from dataclasses import fields
from typing import Any

from pydantic import ConfigDict, ValidationError, create_model

from faqonnx.chip.layout import Layout
from faqonnx.errors import InputError
from faqonnx.weight import Kind

_STRICT = ConfigDict(extra="forbid", strict=True)
_LAYOUT: dict[str, Any] = {field.name: (field.type, field.default) for field in fields(Layout)}
_Rule: Any = create_model("Rule", __config__=_STRICT, match=(str, "*"), kind=(Kind, "conv"), **_LAYOUT)
_File = create_model("Mapping", __config__=_STRICT, version=(int, 1), layers=(list[_Rule], []), **_LAYOUT)


def check_keys(keys: dict[str, Any]) -> None:
    try:
        _File.model_validate_json(json.dumps(keys, default=str))  # JSON mode is strict, yet takes a list for a tuple
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = ".".join(str(part + 1 if isinstance(part, int) else part) for part in error["loc"])
        if error["type"] == "extra_forbidden":
            known = ", ".join(_Rule.model_fields if len(error["loc"]) > 1 else _File.model_fields)
            raise InputError(f"the key {key} is unknown. The keys are {known}.") from invalid
        raise InputError(f"{key} is not valid. {error['msg']}.") from invalid
    if any(not {"match", "kind"} & rule.keys() for rule in keys.get("layers", [])):
        raise InputError("a [[layers]] rule does not say which layers it is for. Give it `match` or `kind`.")
