import csv
import pickle
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import pytest
from builders import cnn, pictures

from faqonnx import InputError, Mapping, Model, convert, evaluate, fleet, gate, generate_faultmap, sweep, write_report
from faqonnx.demo.run import MODEL, TEST_DATA, TRAINING_DATA

RATES = {"a": 0, "b": 0.03, "c": 0.18, "d": 0.7}
ARGUMENTS = ["fleet", MODEL, "chips", "--data", TEST_DATA, "--max-drop", 2, "-o", "lot"]


def save_chips():
    Path("chips").mkdir()
    for seed, (name, rate) in enumerate(RATES.items()):
        generate_faultmap(rate, seed).save(f"chips/{name}.npz")


def run(**settings):
    return fleet(MODEL, ["chips"], TEST_DATA, "lot", **{"max_drop": 2, "workers": 1} | settings)


@pytest.fixture
def chips(cli):
    save_chips()


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("first")):
        save_chips()
        return folder, run()


@pytest.fixture
def finished_lot(cli, first_run):
    """The chips, and a copy of the lot that `run` makes of them. Gives that run's result."""
    folder, result = first_run
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    return result


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_each_chip_gets_the_best_method_and_nearest_is_only_compared(cli, chips):
    result = cli(*ARGUMENTS, "--workers", 2, "--json", "--report", "lot.html")
    assert result.code == 0
    assert [(chip["method"], chip["passed"]) for chip in result.json["chips"]] == [("balanced", True)] * 3 + [
        ("balanced", False)
    ]
    assert onnx.load("lot/b.onnx") == convert(MODEL, "chips/b.npz").model.proto
    assert result.json["yields"] == {"unconverted": 0.25, "nearest": 0.5, "faqonnx": 0.75}
    assert sorted(path.stem for path in Path("lot").glob("*.onnx")) == ["a", "b", "c"]
    judged = {"reference": MODEL, "data": TEST_DATA, "max_drop": 2}
    assert all(gate(f"lot/{name}.onnx", f"chips/{name}.npz", **judged).passed for name in "abc")
    assert not gate(convert(MODEL, "chips/c.npz", method="nearest").model, "chips/c.npz", **judged).passed
    assert cli(*ARGUMENTS, "--min-yield", 0.8).code == 1
    assert "3 of 4 chips pass" in Path("lot.html").read_text()


def test_a_rerun_notices_what_changed(finished_lot):
    first, again = finished_lot, run()
    assert (again.resumed, again.chips) == (4, first.chips)
    generate_faultmap(0.7, 9).save("chips/a.npz", force=True)
    Path("lot/b.onnx").write_bytes(MODEL.read_bytes())
    second = run()
    assert (second.resumed, second.chips[1:], Path("lot/a.onnx").exists()) == (2, first.chips[1:], False)
    assert run(max_drop=3).resumed == 0
    Path("lot/d.onnx").write_text("mine, beside a chip that failed")
    with pytest.raises(InputError, match="--force"):
        run()


def test_an_unreadable_map_is_reported_in_its_row_and_names_stay_text(cli, finished_lot):
    Path("chips/=cmd.npz").write_text("no")
    assert cli(*ARGUMENTS, "--workers", 1).code == 2
    with Path("lot/manifest.csv").open() as manifest:
        rows = list(csv.DictReader(manifest))
    assert (rows[0]["chip"], "Cannot read" in rows[0]["error"]) == ("'=cmd", True)
    assert [row["artifact"] for row in rows[1:]] == ["a.onnx", "b.onnx", "c.onnx", ""]


def test_what_would_be_lost_or_confused_is_refused(chips):
    with pytest.raises(InputError, match="calibrated or trained on"):
        fleet(MODEL, ["chips"], TEST_DATA, "lot", max_drop=1, calibration_data=TEST_DATA)
    with pytest.raises(InputError, match="Two chips are named a"):
        fleet(MODEL, ["chips", generate_faultmap(0, 0, chip_id="A")], TEST_DATA, "lot", max_drop=1)
    Path("lot").mkdir()
    Path("lot/b.onnx").write_text("mine")
    with pytest.raises(InputError, match="--force"):
        fleet(MODEL, ["chips"], TEST_DATA, "lot", max_drop=1)


def test_calibration_rescues_what_the_other_methods_cannot(tmp_path):
    result = fleet(MODEL, [generate_faultmap(0.45, 0)], TEST_DATA, tmp_path, max_drop=3, calibration_data=TRAINING_DATA)
    assert (result.chips[0].method, result.chips[0].passed) == ("calibrated", True)


def test_after_a_kill_a_rerun_ends_with_the_same_results(cli, chips):
    for seed in range(5):
        generate_faultmap(0.18, 10 + seed).save(f"chips/e{seed}.npz")
    process = subprocess.Popen(
        [sys.executable, "-m", "faqonnx_cli", *map(str, ARGUMENTS), "--workers", "2"], stderr=subprocess.DEVNULL
    )
    while process.poll() is None and not Path("lot/b.onnx").exists():
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -9
    assert cli(*ARGUMENTS, "--workers", 1).code == cli(*ARGUMENTS[:-1], "whole", "--workers", 1).code == 0
    assert Path("lot/manifest.json").read_text() == Path("whole/manifest.json").read_text()


def test_a_dask_cluster_gives_the_same_results_though_a_worker_is_killed(finished_lot, dask_cluster):
    address, workers = dask_cluster
    maps = ["chips", *(generate_faultmap(0.18, seed, chip_id=f"e{seed}") for seed in range(3))]

    def kill_one(_stage, done, _total):
        if done == 2:
            workers[0].kill()

    remote = fleet(MODEL, maps, TEST_DATA, "remote", max_drop=2, scheduler=address, progress=kill_one)
    assert workers[0].wait() == -9
    assert remote.chips == fleet(MODEL, maps, TEST_DATA, "lot", max_drop=2, workers=1).chips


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


def test_a_chip_that_the_data_cannot_judge_is_undecided_and_gets_no_artifact(cli, chips):
    np.savez("few.npz", **{name: values[:100] for name, values in np.load(TEST_DATA).items()})
    maps = "chips/a.npz", "chips/d.npz"
    command = "fleet", MODEL, *maps, "--data", "few.npz", "--max-drop", 1, "-o", "lot", "--workers", 1, "--json"
    result = cli(*command)
    first, last = result.json["chips"]
    assert (result.code, first["status"], first["samples_needed"], last["status"]) == (2, "undecided", 300, "failed")
    assert (result.json["yields"]["faqonnx"], list(Path("lot").glob("*.onnx"))) == (0, [])
    assert cli(*command, "--min-yield", 0.9).code == 1
    assert cli(*command, "--confidence", 0).json["chips"][0]["artifact"] == "a.onnx"


def test_a_fleet_converts_without_data_and_claims_no_yield(cli, chips):
    Path("chips/._a.npz").write_bytes(b"resource fork")
    for ruinous in ("c", "d"):
        Path(f"chips/{ruinous}.npz").unlink()
    command = "fleet", MODEL, "chips", "-o", "lot", "--method", "nearest", "--workers", 1, "--report", "lot.html"
    assert "2 of 2 chips are converted. Their accuracy was not checked" in cli(*command).out
    result = cli(*command, "--json")
    assert (result.code, set(result.json["yields"].values())) == (0, {None})
    assert {(chip["status"], chip["passed"]) for chip in result.json["chips"]} == {("unchecked", False)}
    assert onnx.load("lot/b.onnx") == convert(MODEL, "chips/b.npz", method="nearest").model.proto
    assert cli(*command, "--max-drop", 1).code == cli(*command, "--min-yield", 0.5).code == 2


def test_a_finished_lot_stays_until_its_successor_is_whole(finished_lot):
    def interrupt(_stage, done, _total):
        if done == 3:
            raise KeyboardInterrupt

    finished = contents("lot")
    with pytest.raises(InputError, match="Cannot reach the Dask scheduler"):
        run(method="nearest", scheduler="nonsense://127.0.0.1:1", workers=None)
    with pytest.raises(KeyboardInterrupt):
        run(method="nearest", progress=interrupt)
    assert contents("lot") == finished
    assert run(method="nearest").resumed == 3
    fleet(MODEL, ["chips"], TEST_DATA, "fresh", max_drop=2, workers=1, method="nearest")
    assert contents("lot") == contents("fresh") != finished


def test_a_second_fleet_in_the_same_folder_is_refused_while_the_first_works(chips):
    def start_another(*_):
        with pytest.raises(InputError, match="Another fleet"):
            fleet(MODEL, ["chips"], folder="lot", method="nearest", workers=1)
        refusals.append(True)

    refusals = []
    fleet(MODEL, ["chips"], folder="lot", method="nearest", workers=1, progress=start_another)
    assert len(refusals) == 4


@pytest.mark.parametrize("name", ["manifest.csv", "manifest.json"])
@pytest.mark.parametrize("after_a_run", [False, True])
def test_a_manifest_that_a_user_wrote_or_edited_is_kept(chips, name, after_a_run):
    settings = {"folder": "lot", "method": "nearest", "workers": 1}
    Path("lot").mkdir()
    if after_a_run:
        fleet(MODEL, ["chips/b.npz"], **settings)
    with Path("lot", name).open("a") as manifest:
        manifest.write("a,sold\n")
    before = contents("lot")
    with pytest.raises(InputError, match=f"{name} exists.*--force"):
        fleet(MODEL, ["chips/b.npz"], **settings)
    assert contents("lot") == before
    assert fleet(MODEL, ["chips/b.npz"], force=True, **settings).passed


def test_chips_with_long_names_each_get_their_own_artifact(tmp_path):
    names = ["芯" * 90, "芯" * 91, "w" * 90, "w" * 200, "w" * 201]
    maps = [generate_faultmap(0.001, seed, chip_id=name) for seed, name in enumerate(names)]
    result = fleet(MODEL, maps, folder=tmp_path, method="nearest", workers=1)
    assert all(gate(tmp_path / row.artifact, chip).passed for row, chip in zip(result.chips, maps, strict=True))


def test_a_rerun_loses_neither_a_users_model_nor_an_artifact_that_it_cannot_decide(cli, finished_lot):
    shipped = Path("lot/a.onnx").read_bytes()
    Path("lot/b.onnx").write_text("mine")
    np.savez("few.npz", **{name: values[:20] for name, values in np.load(TEST_DATA).items()})
    assert cli(*ARGUMENTS, "--workers", 1, "--data", "few.npz").code == 2
    assert (Path("lot/a.onnx.withdrawn").read_bytes(), Path("lot/b.onnx.withdrawn").read_text()) == (shipped, "mine")


def test_a_forgotten_option_or_a_mistyped_path_leaves_a_judged_lot_alone(cli, finished_lot):
    finished = contents("lot")
    assert "unjudged" in cli("fleet", MODEL, "chips", "-o", "lot").err
    assert "There is no chipz" in cli("fleet", MODEL, "chipz", *ARGUMENTS[3:]).err
    assert contents("lot") == finished
    generate_faultmap(1, 0).save("dead.npz")
    result = cli("fleet", MODEL, "dead.npz", "-o", "unjudged")
    assert (result.code, "are FAR from the original's" in result.out) == (2, True)
    assert not list(Path("unjudged").glob("*.onnx"))


def test_the_conversions_options_reach_every_chip(tmp_path):
    chip = generate_faultmap(0.1, 0)
    fleet(MODEL, [chip], folder=tmp_path, calibration_data=TRAINING_DATA, keep="bias,scales")
    before, after = (
        [tensor for tensor in onnx.load(path).graph.initializer if tensor.data_type != onnx.TensorProto.INT8]
        for path in (MODEL, tmp_path / "chip.onnx")
    )
    assert before == after
