"""The digests by which a campaign knows its inputs again. They are of contents, so the files may move.

A stored digest cannot be converted without the inputs. So each version's way of computing them stays here: a campaign
is checked by the version that it has, and `run` then stores the present one.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from pydantic import BaseModel

from faqonnx.base.digests import settings_digest
from faqonnx.campaign.config import Config
from faqonnx.chip.chip import Chip
from faqonnx.data.dataset import Batch
from faqonnx.data.digest import DataDigest
from faqonnx.data.fingerprints import fingerprints
from faqonnx.data.labels import class_numbers
from faqonnx.data.options import DataOptions
from faqonnx.graph.model import Model

DIGEST_VERSION = 2

# These keys of the first release always count, so that a changed default is noticed. Never add to them: a later key
# counts only when it differs from its default, which keeps the digests of the campaigns that began without it.
_FIRST_CONFIG_KEYS = ("seed", "batch_size", "tolerance")
_FIRST_FAULT_KEYS = {
    "weight": ("layers", "head", "bits", "count", "confidence", "margin", "kind", "effect"),
    "feature": ("layers", "head", "bits", "count", "confidence", "margin", "kind", "position", "rate", "trials"),
    "tile": ("layers", "head", "bits", "kind", "ber", "device", "sms", "ner", "tile", "trials"),
}
# What these keys say is covered by the other digests, or by the tables of faults.
_COVERED_KEYS = {"version", "model", "tail", "data", "samples", "faultmap", "mapping", "protect", "faults"}
_COVERED_KEYS |= {each.name for each in fields(DataOptions)}


def input_digests(
    *, model: Model, batches: Iterable[Batch], chip: Chip | None, config: Config, version: int = DIGEST_VERSION
) -> dict[str, str]:
    """Return a digest for each input, under the name that a message calls it by."""
    hardware = (chip.faultmap.digest, chip.mapping.digest, tuple(chip.protect)) if chip else None
    if version == 1:
        return {
            "model": model.digest(),
            "data": _data_digest_of_version_1(batches),
            "chip": repr(hardware) if hardware else "",
            "config": hashlib.sha256(repr(_deciding_keys(config)).encode()).hexdigest(),
        }
    data, sizes = DataDigest(), []
    for batch in batches:
        data.add(batch)
        sizes.append(batch.samples)
    return {
        "model": model.digest(),
        "data": data.hexdigest(),
        "batching": settings_digest(sizes),  # results are stored by shard, and a shard is so many batches
        "chip": settings_digest(hardware),
        "config": settings_digest(_deciding_keys(config)),
    }


def _deciding_keys(config: Config) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the keys that decide a campaign's results: those at the top of its file, and those of each table."""
    top = {key: value for key, value in _counted(config, _FIRST_CONFIG_KEYS).items() if key not in _COVERED_KEYS}
    tables = [_counted(group, _FIRST_FAULT_KEYS.get(group.kind, ())) for group in config.groups()]
    return top, [{key: value for key, value in table.items() if value is not None} for table in tables]


def _counted(settings: BaseModel, always: tuple[str, ...]) -> dict[str, Any]:
    return {key: getattr(settings, key) for key in always} | settings.model_dump(exclude_defaults=True)


def _data_digest_of_version_1(batches: Iterable[Batch]) -> str:
    digest = hashlib.sha256()
    for batch in batches:
        labels = None if batch.labels is None else class_numbers(batch.labels, "The data").tolist()
        digest.update(repr((fingerprints(batch), labels)).encode())
    return digest.hexdigest()
