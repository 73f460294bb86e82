"""The hardware and the limits that `gate` and `fleet` judge by, from their options and from a config file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.settings import read_toml, validated
from faqonnx.base.text import split_list
from faqonnx.chip.mapping.mapping import PRESETS, Mapping
from faqonnx.chip.unknown import UnknownFaults
from faqonnx.conversion.harm import Budget
from faqonnx.evaluation.options import TaskOptions
from faqonnx.release.limits import Limits, split_limits
from faqonnx.release.requirement import Requirement


@dataclass(frozen=True)
class GateSettings:
    """All that a config file can say."""

    mapping: Mapping
    protect: tuple[str, ...]
    limits: Limits
    judging: TaskOptions
    unknown: UnknownFaults
    budget: Budget | None  # of the fault-free memory, if each artifact chooses what to keep there

    @classmethod
    def load(
        cls,
        config: PathLike | None,
        mapping: Mapping | PathLike | None,
        protect: str | Sequence[str] | None,
        options: dict[str, Any],
    ) -> "GateSettings":
        """What is given directly wins over the file; for `require`, figure by figure."""
        keys = {} if config is None else _read_config(Path(config))
        given = {name: value for name, value in options.items() if value is not None}
        replaced = {each.figure.lower() for each in Limits.among(given).requirements}
        kept = [
            text
            for text in split_limits(keys.get("require", ()))
            if Requirement.parse(text).figure.lower() not in replaced
        ]
        keys |= given | {"require": (*kept, *split_limits(given.get("require", ())))}
        limits = Limits.among(keys)
        if "confidence" in keys and not limits.requirements:
            raise InputError("--confidence has no limit to apply to. Add one, such as --max-drop.")
        if (unknown := UnknownFaults.among(keys)).count and not limits.requirements:
            raise InputError("Unknown faults are judged by their effect on the outputs. Add --data and a limit.")
        return cls(
            mapping=Mapping.load(mapping or keys.get("mapping")),
            protect=tuple(split_list(keys.get("protect", ()) if protect is None else protect)),
            limits=limits,
            judging=TaskOptions.among(keys),
            unknown=unknown,
            budget=Budget.parse(keys["protect_budget"]) if "protect_budget" in keys else None,
        )


def _read_config(path: Path) -> dict[str, Any]:
    from pydantic import ConfigDict, create_model

    types = {
        name: kind for group in (Limits, TaskOptions, UnknownFaults) for name, kind in get_type_hints(group).items()
    }
    types |= {"require": list[str] | str, "metric": str, "protect_budget": int | str}
    known: dict[str, Any] = {name: (kind, None) for name, kind in types.items()}
    schema = create_model(
        "Gate", __config__=ConfigDict(extra="forbid"), mapping=(str, ""), protect=(list[str] | str, ""), **known
    )
    keys = {key.replace("-", "_"): value for key, value in read_toml(path, "config").items()}
    if isinstance(keys.get("require"), dict):
        raise InputError(f'{path}: require is a list of limits. Write it as require = ["box_f1 >= 0.9"].')
    try:
        validated(schema, keys)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if "mapping" in keys and not (PRESETS / f"{keys['mapping'].lower()}.toml").is_file():
        keys["mapping"] = path.parent / keys["mapping"]
    if "metric" in keys:
        keys["metric"] = str(path.parent / keys["metric"])
    return keys
