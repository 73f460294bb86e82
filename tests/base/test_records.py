import json
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import pytest

from faqonnx import InputError, Model
from faqonnx.base.records import RecordFormat
from faqonnx.graph.records.provenance import Provenance

CONVERTED = Path(__file__).parents[1] / "stored/08decc0/converted.onnx"


@dataclass(frozen=True)
class Part:
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class Example:
    name: str
    status: Literal["good", "bad"]
    rate: float | None = None
    parts: list[Part] = field(default_factory=list)


FORMAT = RecordFormat(
    Example,
    remedy="Make it again.",
    version=3,
    migrations={
        1: lambda keys: keys | {"name": keys["title"]},
        2: lambda keys: keys | {"status": "good" if keys["passed"] else "bad"},
    },
)
LEAST = {"format": 3, "name": "a", "status": "good"}


def test_a_record_comes_back_with_its_types():
    record = Example(name="a", status="bad", rate=0.5, parts=[Part((None, 3))])
    assert FORMAT.loads(FORMAT.dumps(record), "It") == record


@pytest.mark.parametrize(
    "keys",
    [
        LEAST,
        LEAST | {"unknown": [1]},
        {"format": 2, "name": "a", "passed": True},
        {"format": 1, "title": "a", "passed": True},
    ],
)
def test_earlier_versions_missing_options_and_unknown_keys_are_no_damage(keys):
    assert FORMAT.loads(json.dumps(keys), "It") == Example(name="a", status="good")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "no JSON object"),
        (json.dumps(LEAST | {"format": "3"}), "no version"),
        (json.dumps({"format": 3, "name": "a"}), "status is missing"),
        (json.dumps({"format": 1}), "title is missing"),
        (json.dumps(LEAST | {"status": "fine"}), "'fine' - at `..status`"),
        (json.dumps(LEAST | {"parts": [{"shape": [True]}]}), r"got `bool` - at `..parts\[0\].shape"),
    ],
)
def test_damage_is_named(text, cause):
    with pytest.raises(InputError, match=rf"It is damaged \(.*{cause}.*\). Make it again."):
        FORMAT.loads(text, "It")


def test_a_later_version_is_refused_whatever_it_holds():
    with pytest.raises(InputError, match=r"version 4 .* up to version 3\. Upgrade"):
        FORMAT.loads('{"format": 4}', "It")


def test_a_provenance_of_the_first_release_gains_the_later_keys():
    model = Model.load(CONVERTED)
    record = Provenance.read(model)
    assert record.keep == []
    assert record.data_sha256 == replace(record, data_samples="").fitted_on(record.data_samples.split()).data_sha256
    replace(record, keep=["bias"]).write(model)
    assert Provenance.read(model).keep == ["bias"]


def test_reading_a_models_record_does_not_import_pydantic():
    script = (
        "import sys, faqonnx; from faqonnx.graph.records.provenance import Provenance;"
        " print(Provenance.read(faqonnx.Model.load(sys.argv[1])).chip, 'pydantic' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, CONVERTED], text=True).split() == ["b", "False"]
