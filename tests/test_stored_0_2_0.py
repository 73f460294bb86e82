"""What release 0.2.0 stored opens, whole, in every later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import contains, recorded_figures

import faqonnx


@pytest.fixture(autouse=True)
def stored(cli):
    shutil.copytree(Path(__file__).with_name("stored") / "c42f381", Path(), dirs_exist_ok=True)


def test_fault_maps_keep_their_faults_names_voltages_and_cells():
    for path, recorded in json.loads(Path("faultmaps.json").read_text()).items():
        faultmap = faqonnx.FaultMap.load(path)
        assert {key: getattr(faultmap, key) for key in recorded} == recorded


@pytest.mark.parametrize(
    ("model", "faultmap", "mapping"),
    [("learned.onnx", "chips/b.npz", "learned.toml"), ("crossbar.onnx", "crossbar.npz", "crossbar")],
)
def test_a_converted_model_still_matches_its_chip_and_its_mapping(model, faultmap, mapping):
    checks = {check.name: check.passed for check in faqonnx.gate(model, faultmap, mapping=mapping).checks}
    assert all(checks[name] for name in ("weights read back", "recorded chip", "recorded mapping", "recorded contents"))
    on_chip = faqonnx.evaluate(model, "test.npz", faultmap=faultmap, mapping=mapping, reference=model)
    assert (on_chip.agreement, on_chip.sqnr_db) == (1, np.inf)


def test_a_learned_mapping_still_finds_each_weight_in_its_image():
    verdict = faqonnx.gate("learned.onnx", "chips/b.npz", mapping="learned.toml", image="learned.bin")
    assert {check.name: check.value for check in verdict.checks}["image holds the weights"] == 0
    assert verdict.status != "failed"


def test_a_fleet_carries_on_in_its_folder_with_the_same_chips_and_voltages(cli):
    def rows():
        chips = json.loads(Path("lot/manifest.json").read_text())["chips"]
        return [(chip["chip"], chip["status"], chip["voltage"], chip["artifact"]) for chip in chips]

    recorded = rows()
    result = cli("fleet", "model.onnx", "chips", "--data", "test.npz", "--max-drop", 20, "-o", "lot", "--workers", 1)
    assert result.code == 0
    assert rows() == recorded
    assert faqonnx.FaultMap.load("lot/a.faultmap").voltage == 0.7


def test_a_finished_campaign_gives_its_figures_and_replays(cli):
    assert contains(cli("campaign", "report", "finished", "--json").json, recorded_figures("finished"))
    assert all(faqonnx.replay_fault("finished", fault).as_recorded for fault in (0, 13))


def test_a_campaign_that_was_interrupted_before_its_precision_ends_as_the_finished_one_did(cli):
    assert len(faqonnx.Campaign.load("interrupted").rows) == 6
    result = cli("campaign", "run", "campaign.toml", "-o", "interrupted", "--workers", 1, "--json")
    assert contains(result.json, recorded_figures("interrupted"))
