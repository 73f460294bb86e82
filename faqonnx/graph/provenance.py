"""The record, in a converted model's metadata, of what it was made from and for."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from faqonnx import __version__
from faqonnx.errors import InputError, blame
from faqonnx.graph.model import Model

FORMAT_VERSION = 1
KEY = "faqonnx"


@dataclass(frozen=True)
class Provenance:
    method: str
    source_sha256: str
    chip: str
    faultmap_sha256: str
    mapping: str
    mapping_keys: dict[str, Any]
    mapping_sha256: str
    protected: list[str]  # the layers' names
    reordered: bool
    data_sha256: str | None = None
    data_samples: str = ""  # a short digest of each sample that the model was fitted on
    version: str = __version__

    @classmethod
    def read(cls, model: Model) -> "Provenance | None":
        text = next((entry.value for entry in model.proto.metadata_props if entry.key == KEY), None)
        if text is None:
            return None
        problem = f"{model.name}: the record of its conversion is damaged"
        with blame(problem, "Convert the original again.", ValueError, KeyError, TypeError, RecursionError):
            record = json.loads(text)
            if record["format"] != FORMAT_VERSION:
                raise InputError(f"{model.name} was converted by a later faqonnx. Upgrade faqonnx to read it.")
            return cls(**{field.name: record[field.name] for field in fields(cls)})

    def fitted_on(self, fingerprints: Sequence[str]) -> "Provenance":
        samples = " ".join(dict.fromkeys([*self.data_samples.split(), *fingerprints]))
        return replace(self, data_sha256=hashlib.sha256(samples.encode()).hexdigest(), data_samples=samples)

    def write(self, model: Model) -> None:
        entries = model.proto.metadata_props
        entry = next((entry for entry in entries if entry.key == KEY), None) or entries.add(key=KEY)
        entry.value = json.dumps({"format": FORMAT_VERSION, **asdict(self)})
