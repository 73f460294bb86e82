"""Writing down where the layers were found: as loops where that is regular, and as a table otherwise."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from faqonnx.base.files import written_together
from faqonnx.base.selection import literal_pattern
from faqonnx.base.weight import Array, Weight
from faqonnx.chip.mapping.fields import fit_loops
from faqonnx.chip.mapping.image_keys import ImageKeys
from faqonnx.compiler.found import Found, Run


@dataclass
class MappingFile:
    """The keys of the whole file, each layer's keys by its name, and the tables that those name."""

    path: Path
    keys: dict[str, Any]
    rules: dict[str, dict[str, Any]] = field(default_factory=dict)
    tables: dict[str, Array] = field(default_factory=dict)

    @property
    def tables_path(self) -> Path:
        return self.path.with_name(f"{self.path.stem}.tables.npz")

    def add(self, weight: Weight, found: Found, *, symmetric: bool) -> None:
        code: dict[str, Any] = {} if found.format.encoding == "native" else {"code": found.format.encoding}
        code |= {"symmetric": True} if symmetric else {}
        fields = [self._field(weight, run) for run in found.runs]
        self.rules[weight.name] = self.rules.get(weight.name, {}) | code | {"fields": fields}

    def write(self, weights: list[Weight], image: ImageKeys) -> None:
        fields = [each for rule in self.rules.values() for each in rule.get("fields", ())]
        tables = {each["table"]: self.tables[each["table"]] for each in fields if "table" in each}
        lines = _lines(self.keys | ({"tables": self.tables_path.name} if tables else {}))
        for weight in weights:
            lines += ["", "[[layers]]", *_lines({"match": literal_pattern(weight.name)} | self.rules[weight.name])]
        lines += ["", "[image]", *_lines(asdict(image))]
        with written_together([self.path, self.tables_path] if tables else [self.path]) as files:
            files[self.path].write("\n".join([*lines, ""]).encode())
            if tables:
                np.savez_compressed(files[self.tables_path], allow_pickle=False, **tables)

    def _field(self, weight: Weight, run: Run) -> dict[str, Any]:
        """A table holds the step from each weight to the next, which compresses well, and which bit planes share."""
        start = int(run.addresses[0])
        keys: dict[str, Any] = {"low": run.low, "width": run.width, "start": start}
        keys |= {"inverted": run.inverted} if run.inverted else {}
        offsets = run.addresses.view(np.int32).reshape(weight.filters, weight.inputs) - np.int32(start)
        filters, inputs = fit_loops(offsets[:, 0]), fit_loops(offsets[0])
        if filters is not None and inputs is not None and np.array_equal(offsets, offsets[:, :1] + offsets[0]):
            return keys | {"filters": filters, "inputs": inputs}
        steps = np.diff(offsets.ravel(), prepend=np.int32(0)).reshape(offsets.shape)
        name = f"{weight.filters}x{weight.inputs}-{hashlib.sha256(steps.data).hexdigest()[:16]}"
        self.tables[name] = steps
        return keys | {"table": name}


def _lines(keys: dict[str, Any]) -> list[str]:
    """Return TOML. Its strings, numbers and arrays of them are written as in JSON. Empty keys are left out."""
    lines = []
    for key, value in keys.items():
        if value in (None, "", ()) or value is False:
            continue
        if key == "address":
            lines.append(f"{key} = {value:#x}")
        elif key in ("fields", "values", "others", "checksums"):
            lines += [f"{key} = [", *(f"  {{ {', '.join(_lines(each))} }}," for each in value), "]"]
        else:
            lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    return lines
