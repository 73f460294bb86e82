"""What release 0.1.0 stored opens, whole, in every later one."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from builders import contains, recorded_figures, run

import faqonnx


@pytest.fixture(autouse=True)
def stored(cli):
    shutil.copytree(Path(__file__).with_name("stored") / "08decc0", Path(), dirs_exist_ok=True)
    for folder in ("finished", "interrupted"):
        with closing(sqlite3.connect(f"{folder}/campaign.sqlite")) as connection, connection:
            connection.execute("UPDATE settings SET value = replace(value, 'INPUTS', ?)", (Path.cwd().as_posix(),))


def test_fault_maps_and_mappings_keep_their_digests():
    chips = json.loads(Path("lot/manifest.json").read_text())["chips"]
    assert [faqonnx.FaultMap.load(chip["faultmap"]).digest for chip in chips] == [
        chip["faultmap_sha256"] for chip in chips
    ]
    assert faqonnx.gate("converted.onnx", "chips/b.npz", mapping="mapping.toml").passed


@pytest.mark.parametrize("model", ["converted.onnx", "external.onnx", "nvdla.onnx"])
def test_a_converted_model_reads_back_under_the_mapping_that_it_records(model):
    on_chip = faqonnx.evaluate(model, "test.npz", faultmap="chips/b.npz", reference=model)
    assert (on_chip.agreement, on_chip.sqnr_db) == (1, np.inf)
    assert faqonnx.inspect(model).converted_for == "b"
    with pytest.raises(faqonnx.InputError, match="already converted"):
        faqonnx.convert(model, "chips/a.npz")


@pytest.mark.parametrize("model", ["converted.onnx", "hardened.onnx", "vae"])
def test_the_samples_that_a_model_was_fitted_on_are_still_recognised(model):
    with pytest.raises(faqonnx.InputError, match="calibrated or trained on"):
        faqonnx.evaluate(model, "train.npz", reference="float.onnx")


def test_a_hardened_model_is_known_as_one():
    assert faqonnx.evaluate("hardened.onnx", "test.npz", reference="float.onnx").agreement > 0.95
    with pytest.raises(faqonnx.InputError, match="hardened already"):
        faqonnx.harden("hardened.onnx", "train.npz")


def test_a_split_model_and_its_link_messages_open():
    assert faqonnx.evaluate("split", "test.npz", reference="model.onnx").agreement == 1
    sent = run(Path("split/head.onnx"), np.load("test.npz")["x"][:2])
    for folder, expected in (("split", sent), ("vae", np.load("vae/sent.npy"))):
        (received,) = faqonnx.Link(f"{folder}/tail.onnx").decode(Path(folder, "message.bin").read_bytes()).values()
        assert np.array_equal(received, expected)


def test_a_fleet_carries_on_in_its_folder_and_keeps_the_artifact_that_it_would_make_again(cli):
    artifact = Path("lot/b.onnx").read_bytes()
    result = cli("fleet", "model.onnx", "chips", "--data", "test.npz", "--max-drop", 20, "-o", "lot", "--workers", 1)
    assert result.code == 0
    assert [chip["passed"] for chip in json.loads(Path("lot/manifest.json").read_text())["chips"]] == [
        True,
        True,
        False,
    ]
    assert Path("lot/b.onnx").read_bytes() == artifact


def test_a_finished_campaign_gives_its_figures_and_replays(cli):
    assert contains(cli("campaign", "report", "finished", "--json").json, recorded_figures("finished"))
    assert all(faqonnx.replay_fault("finished", fault).as_recorded for fault in (0, 13))


def test_an_interrupted_campaign_ends_as_the_finished_one_did(cli):
    assert len(faqonnx.Campaign.load("interrupted").rows) == 12
    result = cli("campaign", "run", "campaign.toml", "-o", "interrupted", "--workers", 1, "--json")
    assert contains(result.json, recorded_figures("interrupted"))
