"""A campaign's file outlives changes to its tables, its digests and the keys of its config."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from faqonnx import Campaign, InputError, replay_fault, run_campaign
from faqonnx.campaign import config
from faqonnx.campaign.digests import input_digests
from faqonnx.graph.model import Model

KEYS = {"model": "model.onnx", "data": "test.npz", "faults": [{"kind": "weight", "count": 5}]}


@pytest.fixture(autouse=True)
def stored(cli):
    shutil.copytree(Path(__file__).parents[1] / "stored/08decc0", Path(), dirs_exist_ok=True)


def execute(folder, *statements):
    with closing(sqlite3.connect(f"{folder}/campaign.sqlite")) as connection, connection:
        return [connection.execute(statement).fetchall() for statement in statements][-1]


def test_a_campaign_of_version_2_with_the_first_digests_resumes_and_gets_the_present_ones():
    execute("interrupted", """INSERT INTO settings VALUES ('sampling', '"first"')""", "PRAGMA user_version = 2")
    for _ in range(2):
        assert run_campaign("campaign.toml", "interrupted", workers=1).rows == Campaign.load("finished").rows
        settings = dict(execute("interrupted", "SELECT key, value FROM settings"))
        assert (settings["digest_version"], "batching" in json.loads(settings["digests"])) == ("2", True)


def test_extra_columns_and_settings_do_no_harm_and_an_optional_column_may_be_missing():
    execute(
        "interrupted",
        "ALTER TABLE faults ADD COLUMN masked",
        "ALTER TABLE faults DROP COLUMN effect",
        "ALTER TABLE results ADD COLUMN remark",
        "ALTER TABLE settings ADD COLUMN remark",
        "INSERT INTO settings (key, value) VALUES ('owner', '1')",
    )
    assert run_campaign("campaign.toml", "interrupted", workers=1).rows == Campaign.load("finished").rows
    assert replay_fault("interrupted", 13).as_recorded


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("PRAGMA user_version = 4", "later faqonnx"),
        ("INSERT INTO settings VALUES ('digest_version', '3')", "later faqonnx"),
        ("DELETE FROM settings WHERE key = 'shard'", "damaged .the key shard is missing"),
    ],
)
def test_a_later_or_damaged_campaign_is_refused(change, cause):
    execute("interrupted", change)
    with pytest.raises(InputError, match=cause):
        run_campaign("campaign.toml", "interrupted", workers=1)


@pytest.mark.parametrize("version", [1, 2])
def test_a_later_optional_key_counts_only_when_it_is_used(monkeypatch, version):
    class LaterConfig(config.Config):
        pilot: int = 100

    class LaterFaults(config.WeightFaults):
        strata: str = "bit"

    def digest(schema, keys):
        model = Model.load("model.onnx")
        return input_digests(model=model, batches=[], chip=None, config=schema.load(keys), version=version)["config"]

    before = digest(config.Config, KEYS)
    monkeypatch.setitem(config._KINDS, "weight", LaterFaults)
    assert digest(LaterConfig, KEYS) == digest(LaterConfig, KEYS | {"pilot": 100, "seed": 0}) == before
    assert digest(LaterConfig, KEYS | {"pilot": 5}) != before
    assert digest(LaterConfig, KEYS | {"faults": [KEYS["faults"][0] | {"strata": "sign"}]}) != before


def test_the_same_samples_in_other_batches_are_refused_since_shards_would_overlap():
    np.save("x.npy", np.load("test.npz")["x"][:12])
    script = "import numpy as np\ndef rows():\n    yield from np.split(np.load('x.npy'), {})"
    Path("data.py").write_text(script.format(2))
    run_campaign(KEYS | {"data": "data.py:rows"}, "out", workers=1)
    Path("data.py").write_text(script.format(3))
    with pytest.raises(InputError, match="batches of other sizes"):
        run_campaign(KEYS | {"data": "data.py:rows"}, "out", workers=1)
