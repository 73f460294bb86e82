import csv
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from builders import cnn, pictures

from faqonnx import InputError, Mapping, Model, convert, evaluate, fleet, gate, generate_faultmap, sweep, write_report
from faqonnx.demo.run import MODEL, TEST_DATA, TRAINING_DATA

RATES = {"a": 0, "b": 0.03, "c": 0.18, "d": 0.7}
ARGUMENTS = ["fleet", MODEL, "chips", "--data", TEST_DATA, "--max-drop", 2, "-o", "lot"]


@pytest.fixture
def chips(cli):
    Path("chips").mkdir()
    for seed, (name, rate) in enumerate(RATES.items()):
        generate_faultmap(rate, seed).save(f"chips/{name}.npz")


def test_each_chip_gets_the_cheapest_method_that_passes_the_gate(cli, chips):
    result = cli(*ARGUMENTS, "--workers", 2, "--json", "--report", "lot.html")
    assert result.code == 0
    assert [(chip["method"], chip["passed"]) for chip in result.json["chips"]] == [("nearest", True)] * 2 + [
        ("balanced", True),
        ("balanced", False),
    ]
    assert result.json["yields"] == {"unconverted": 0.25, "nearest": 0.5, "faqonnx": 0.75}
    assert sorted(path.stem for path in Path("lot").glob("*.onnx")) == ["a", "b", "c"]
    judged = {"reference": MODEL, "data": TEST_DATA, "max_drop": 2}
    assert all(gate(f"lot/{name}.onnx", f"chips/{name}.npz", **judged).passed for name in "abc")
    assert not gate(convert(MODEL, "chips/c.npz", method="nearest").model, "chips/c.npz", **judged).passed
    assert cli(*ARGUMENTS, "--min-yield", 0.8).code == 1
    assert "3 of 4 chips pass" in Path("lot.html").read_text()


def test_a_rerun_notices_what_changed(chips):
    def run(**limits):
        return fleet(MODEL, ["chips"], TEST_DATA, "lot", workers=1, **{"max_drop": 2} | limits)

    first = run()
    assert (run().resumed, run().chips) == (4, first.chips)
    generate_faultmap(0.7, 9).save("chips/a.npz", force=True)
    Path("lot/b.onnx").write_bytes(MODEL.read_bytes())
    second = run()
    assert (second.resumed, second.chips[1:], Path("lot/a.onnx").exists()) == (2, first.chips[1:], False)
    assert run(max_drop=3).resumed == 0
    Path("lot/d.onnx").write_text("mine, beside a chip that failed")
    with pytest.raises(InputError, match="--force"):
        run()


def test_an_unreadable_map_is_reported_in_its_row_and_names_stay_text(cli, chips):
    Path("chips/=cmd.npz").write_text("no")
    assert cli(*ARGUMENTS, "--workers", 1).code == 2
    with Path("lot/manifest.csv").open() as manifest:
        rows = list(csv.DictReader(manifest))
    assert (rows[0]["chip"], "Cannot read" in rows[0]["error"]) == ("'=cmd", True)
    assert [row["artifact"] for row in rows[1:]] == ["a.onnx", "b.onnx", "c.onnx", ""]


def test_what_would_be_lost_or_confused_is_refused(chips):
    with pytest.raises(InputError, match="calibrated or trained on"):
        fleet(MODEL, ["chips"], TEST_DATA, "lot", max_drop=1, calibration_data=TEST_DATA)
    with pytest.raises(InputError, match="Two chips are named A"):
        fleet(MODEL, ["chips", generate_faultmap(0, 0, chip_id="A")], TEST_DATA, "lot", max_drop=1)
    Path("lot").mkdir()
    Path("lot/b.onnx").write_text("mine")
    with pytest.raises(InputError, match="--force"):
        fleet(MODEL, ["chips"], TEST_DATA, "lot", max_drop=1)


def test_calibration_rescues_what_the_other_methods_cannot(tmp_path):
    result = fleet(MODEL, [generate_faultmap(0.45, 0)], TEST_DATA, tmp_path, max_drop=3, calibration_data=TRAINING_DATA)
    assert (result.chips[0].method, result.chips[0].passed) == ("calibrated", True)


def test_after_a_kill_a_rerun_ends_with_the_same_results(cli, chips):
    for seed in range(12):
        generate_faultmap(0.18, 10 + seed).save(f"chips/e{seed}.npz")
    process = subprocess.Popen(
        [sys.executable, "-m", "faqonnx_cli", *map(str, ARGUMENTS), "--workers", "2"], stderr=subprocess.DEVNULL
    )
    while process.poll() is None and not Path("lot/b.onnx").exists():
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -9
    assert cli(*ARGUMENTS).code == cli(*ARGUMENTS[:-1], "whole", "--workers", 1).code == 0
    assert Path("lot/manifest.json").read_text() == Path("whole/manifest.json").read_text()


def test_a_dask_cluster_gives_the_same_results_though_a_worker_is_killed(chips, dask_cluster):
    address, workers = dask_cluster
    maps = ["chips", *(generate_faultmap(0.18, seed, chip_id=f"e{seed}") for seed in range(6))]

    def kill_one(_stage, done, _total):
        if done == 2:
            workers[0].kill()

    remote = fleet(MODEL, maps, TEST_DATA, "remote", max_drop=2, scheduler=address, progress=kill_one)
    assert workers[0].wait() == -9
    assert remote.chips == fleet(MODEL, maps, TEST_DATA, "local", max_drop=2, workers=1).chips


def test_external_data_and_address_files_travel_to_workers(tmp_path):
    onnx.save(onnx.load(MODEL), tmp_path / "m.onnx", save_as_external_data=True, location="m.bin")
    np.savez(tmp_path / "where.npz", a=np.arange(4))
    originals = (
        Model.load(tmp_path / "m.onnx"),
        Mapping.from_keys("own", {"addresses": "where.npz"}, tmp_path / "own.toml"),
    )
    parcel, digests = pickle.dumps(originals), (originals[0].digest(), originals[1].digest)
    for name in ("m.bin", "where.npz"):
        (tmp_path / name).unlink()
    model, mapping = pickle.loads(parcel)
    assert (model.digest(), mapping.digest) == digests


def test_a_sweep_gives_the_evaluators_figures_and_the_highest_safe_rate(tmp_path):
    result = sweep(MODEL, TEST_DATA, [0.7, 0.001, 0.15], 2, max_drop=2, workers=1)
    curves = {(curve.method, curve.protected): curve for curve in result.curves}
    chip = generate_faultmap(0.15, 1)
    expected = evaluate(convert(MODEL, chip, method="nearest", protect="first,last").model, TEST_DATA, faultmap=chip)
    assert curves["nearest", True].points[1].chips[1] == expected.accuracy
    assert [curves[method, False].tolerated_rate for method in ("none", "nearest", "balanced")] == [0.001, 0.001, 0.15]
    write_report(result, tmp_path / "sweep.html")
    assert "up to a fault rate of 15%" in (tmp_path / "sweep.html").read_text()


def test_a_sweep_without_labels_measures_agreement():
    result = sweep(cnn(), pictures(), [0], 1, protect=(), workers=1)
    assert (result.metric, [curve.points[0].mean for curve in result.curves]) == ("agreement", [1, 1, 1])
