"""The file that describes a campaign."""

import os
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.settings import read_toml, validated
from faqonnx.base.text import split_list
from faqonnx.data.options import DataOptions
from faqonnx.evaluation.options import TaskOptions

ConfigSource = PathLike | dict[str, Any]
MAX_FAULTS = 2_000_000
DEVICES = {"jetson-nano": 1.0, "agx-orin": 0.2}  # the split-computing paper's BER for each

_listed = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Shares = Annotated[list[Annotated[float, Field(gt=0, le=1)]], _listed, Field(min_length=1)]
_Count = Annotated[int, Field(ge=1, le=MAX_FAULTS)]
_Bits = Annotated[list[Annotated[int, Field(ge=0)]], _listed, Field(min_length=1)]


class _Closed(BaseModel):
    """Settings that refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class _Faults(_Closed):
    """The keys that narrow a [[faults]] table of any kind."""

    layers: str | list[str] | None = None
    head: str | None = None
    bits: _Bits | None = None


class _Sampled(_Faults):
    """The keys that say how many faults to draw at random."""

    count: _Count | None = None
    confidence: Annotated[float, Field(gt=0, lt=1)] | None = None
    margin: Annotated[float, Field(gt=0, lt=1)] | None = None
    precision: Annotated[float, Field(ge=1e-5, lt=0.5)] | None = None

    def ways(self, *others: object) -> int:
        """Count the ways in which the table says which faults to take. Confidence or margin alone counts as several."""
        apart = (self.confidence is None) != (self.margin is None)
        return sum(way is not None for way in (self.count, self.confidence, self.precision, *others)) + 2 * apart


class WeightFaults(_Sampled):
    """A [[faults]] table of single bits in the stored weights."""

    kind: Literal["weight"]
    effect: Literal["flip", "stuck0", "stuck1"] = "flip"

    @model_validator(mode="after")
    def _one_way(self) -> "WeightFaults":
        if self.ways() != 1:
            raise ValueError("Give one of: count; precision; or confidence and margin")
        return self


class FeatureFaults(_Sampled):
    """A [[faults]] table of flipped bits in the layers' outputs."""

    kind: Literal["feature"]
    position: Annotated[list[Annotated[int, Field(ge=0)]], _listed] | None = None
    rate: _Shares | None = None
    trials: _Count = 1

    @model_validator(mode="after")
    def _one_way(self) -> "FeatureFaults":
        if self.ways(self.position, self.rate) != 1 or (self.trials > 1 and not self.rate):
            raise ValueError("Give one of: position; rate, with any trials; count; precision; or confidence and margin")
        return self


class TileFaults(_Faults):
    """A [[faults]] table for the GPU model, in which one streaming multiprocessor (SM) spoils its tiles."""

    kind: Literal["tile"]
    ber: _Shares | None = None
    device: Literal["jetson-nano", "agx-orin"] | None = None
    sms: _Count | None = None
    ner: _Shares
    tile: Annotated[int, Field(ge=1, le=1024)] = 32
    trials: _Count = 1

    @model_validator(mode="after")
    def _one_way(self) -> "TileFaults":
        if sum(way is not None for way in (self.ber, self.device, self.sms)) != 1:
            raise ValueError("Give one of ber, device and sms")
        return self

    @property
    def block_rates(self) -> list[float]:
        return self.ber or [DEVICES[self.device] if self.device else 1 / (self.sms or 1)]


Faults = WeightFaults | FeatureFaults | TileFaults
_KINDS: dict[str, type[Faults]] = {"weight": WeightFaults, "feature": FeatureFaults, "tile": TileFaults}


_FILE_OPTIONS = [each.name for each in fields(DataOptions) if each.type == PathLike | None]
# Each option of reading data or judging outputs is a key, except those that only shape figures which no campaign gives.
_OPTIONS: dict[str, Any] = {
    each.name: (str | None if each.name in _FILE_OPTIONS else each.type, each.default)
    for each in (*fields(DataOptions), *fields(TaskOptions))
    if each.name not in ("metric", "label_numbering", "mask_255")
}


class Config(create_model("_Options", __base__=_Closed, **_OPTIONS)):  # type: ignore[misc]
    """The keys of a campaign's TOML file, which docs/campaigns.md explains."""

    version: Literal[1] = 1
    model: str
    tail: str | None = None
    data: str
    samples: Annotated[int, Field(ge=1)] | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    batch_size: Annotated[int, Field(ge=1)] | None = None
    tolerance: Annotated[float, Field(ge=0, le=0.01)] = 5e-5
    provider: Annotated[str, AfterValidator(lambda name: name.lower().removesuffix("executionprovider"))] = "cpu"
    faultmap: str | None = None
    mapping: str | None = None
    protect: str | list[str] | None = None
    faults: Annotated[list[dict[str, Any]], Field(min_length=1)]

    @classmethod
    def load(cls, source: ConfigSource, start: PathLike = ".") -> "Config":
        """Read a file or its keys, and make the paths absolute. They start from the file's folder, or from `start`."""
        keys = source if isinstance(source, dict) else read_toml(Path(source), "campaign")
        folder = Path(start) if isinstance(source, dict) else Path(source).parent
        try:
            config = validated(cls, keys)
            config.groups()
        except InputError as error:
            raise InputError(f"{'The campaign' if isinstance(source, dict) else source}: {error}") from error
        paths = {key: str((folder / path).absolute()) for key, path in config._paths().items()}
        return cast(Config, config.model_copy(update=paths))

    def relative_to(self, folder: Path) -> dict[str, Any]:
        """Return the keys with paths that start from this folder, so that it can be moved together with its inputs."""
        paths = {key: _relative(Path(path), folder.resolve()) for key, path in self._paths().items()}
        return {**self.model_dump(exclude_none=True), **paths}

    def _paths(self) -> dict[str, str]:
        """Return the keys that name files. A bare word for `preprocess` or `mapping` is a preset."""
        files = "model", "tail", "data", "faultmap", "mapping", *_FILE_OPTIONS
        paths = {key: path for key in files if (path := getattr(self, key))}
        words = {key for key, path in paths.items() if Path(path).name == path and not Path(path).suffix}
        return {key: path for key, path in paths.items() if key not in words & {"preprocess", "mapping"}}

    def groups(self) -> list[Faults]:
        return [faults_from(keys, f"faults.{number}.") for number, keys in enumerate(self.faults, 1)]


def _relative(path: Path, folder: Path) -> str:
    """Return the way up from a resolved folder to the nearest that holds the path, and down by the path's own names.

    A link on the way down stays a link, since it moves with the folder that it is in.
    """
    for parent in path.parents:
        if folder.is_relative_to(shared := parent.resolve()):
            return f"{Path(os.path.relpath(shared, folder)).as_posix()}/{path.relative_to(parent).as_posix()}"
    return f"./{path.name}"  # on another drive, which no relative path reaches


def faults_from(keys: dict[str, Any] | str, where: str = "") -> Faults:
    """Read a [[faults]] table, or the same keys on one line: kind=tile,layers=first:5,bits=30,ber=1,ner=0.1"""
    if isinstance(keys, str):
        keys = _inline(keys)
    if not isinstance(kind := keys.get("kind"), str) or kind not in _KINDS:
        raise InputError(f"{where}kind is missing or unknown. Give {', '.join(_KINDS)}.")
    return validated(_KINDS[kind], keys, where)


def _inline(text: str) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    key = "kind"
    for item in split_list(text):
        key, _, item = item.partition("=") if "=" in item else (key, "", item)  # an item without a key goes on a list
        try:
            value = tomllib.loads(f"value = {item.strip('[]')}")["value"]
        except tomllib.TOMLDecodeError:
            value = item
        values.setdefault({"bit": "bits"}.get(key.strip(), key.strip()), []).append(value)
    return {key: items[0] if len(items) == 1 else items for key, items in values.items()}
