"""A rerun gives what a fresh run gives, and loses no file that the fleet did not write."""

import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
from builders import cnn, pictures

from faqonnx import InputError, fleet, generate_faultmap
from faqonnx.release import binning

DATA = pictures(32, seed=3)
JUDGED = {"require": "sqnr_db>=14", "confidence": 0, "workers": 1}
CHIP = generate_faultmap(0.001, 0, chip_id="a", voltage=0.7)
TWO_VOLTAGES = [CHIP, replace(CHIP, voltage=0.8)]
STORED = Path(__file__).parents[1] / "stored"

pytestmark = pytest.mark.usefixtures("cli")


def run(maps=(CHIP,), folder="lot", model=None, **options):
    return fleet(model or cnn(), list(maps), DATA, folder, **JUDGED | options)


def contents(folder="lot"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_a_map_that_the_fleet_wrote_stays_if_it_is_given_as_an_input():
    run(TWO_VOLTAGES)
    joined = contents()["a.faultmap"]
    assert run(["lot/a.faultmap"], force=True).passed
    assert contents()["a.faultmap"] == joined
    with pytest.raises(InputError, match="one of the inputs"):
        run(["lot/a.faultmap", TWO_VOLTAGES[1]], force=True)


@pytest.mark.parametrize(
    "name", ["a.onnx", "a.onnx.data", "a.image", "a.faultmap", "a.onnx.withdrawn", "manifest.json"]
)
@pytest.mark.parametrize("after_a_run", [False, True])
def test_a_users_file_outlasts_every_run_even_with_force(name, after_a_run):
    Path("lot").mkdir()
    if after_a_run:
        run(TWO_VOLTAGES, method="nearest")
    Path("lot", name).write_text("mine")
    for maps, limit in ((TWO_VOLTAGES, 14), ([CHIP], 1000)):
        run(maps, method="nearest", require=f"sqnr_db>={limit}", force=True)
        assert b"mine" in contents().values()
    assert "a.onnx" not in contents()


def test_edited_external_data_is_withdrawn_with_its_model():
    onnx.save(onnx.load_from_string(cnn().SerializeToString()), "m.onnx", save_as_external_data=True, size_threshold=0)
    run(model="m.onnx", method="nearest")
    first = contents()
    Path("lot/a.onnx.data").write_text("mine")
    assert run(model="m.onnx", method="nearest").resumed == 0
    assert contents() == first | {"a.onnx.withdrawn": first["a.onnx"], "a.onnx.data.withdrawn": b"mine"}


def test_a_manifest_with_a_key_of_the_users_is_not_taken_for_the_fleets():
    run(method="nearest")
    manifest = Path("lot/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"sold": ["a"]}, indent=2))
    with pytest.raises(InputError, match="--force"):
        run(method="nearest")


def test_a_rerun_writes_a_missing_file_again_and_follows_all_that_a_map_records():
    run(TWO_VOLTAGES)
    first = contents()
    Path("lot/a.faultmap").unlink()
    assert (run(TWO_VOLTAGES).resumed, contents()) == (0, first)
    assert [run([replace(CHIP, voltage=each)]).chips[0].voltage for each in (0.7, 0.9)] == [0.7, 0.9]


def test_a_metric_is_asked_again_since_it_may_read_anything():
    Path("own.py").write_text("def own(outputs, *_): return {'error': [float(open('error').read())] * len(outputs[0])}")
    for error in (1, 2):
        Path("error").write_text(str(error))
        assert run(metric="own.py:own", require="error<=5").chips[0].figures["error"] == error


def test_a_metric_function_reaches_the_workers_or_the_message_says_why_not():
    chips, lock = [CHIP, replace(CHIP, chip_id="b")], threading.Lock()
    options = {"require": "error<=5", "method": "nearest"}
    assert (
        run(chips, metric=lambda o, r, _: {"error": abs(o[0] - r[0]).max(1)}, **options, workers=2).count("passed") == 2
    )
    options["metric"] = lambda o, r, _: lock and {"error": abs(o[0] - r[0]).max(1)}
    with pytest.raises(InputError, match="--workers 1"):
        run(chips, **options, workers=2)
    assert run(chips, **options).count("passed") == 2


def test_a_chip_that_cannot_be_judged_any_more_loses_its_place_but_not_its_file():
    CHIP.save("a.npz")
    run(["a.npz"], method="nearest")
    shipped = contents()["a.onnx"]
    Path("a.npz").write_text("cut short")
    assert run(["a.npz"], method="nearest").strays == ["a.onnx.withdrawn"]
    assert (contents()["a.onnx.withdrawn"], "a.onnx" in contents()) == (shipped, False)


def test_other_limits_judge_the_same_artifact_and_other_options_make_another(monkeypatch):
    run()
    run(folder="fresh", require="sqnr_db>=13")
    with monkeypatch.context() as patch:
        patch.setattr(binning, "convert_for", None)
        run(require="sqnr_db>=13")
    assert contents() == contents("fresh")
    run(require="sqnr_db>=13", reorder=False)
    assert contents()["a.onnx"] != contents("fresh")["a.onnx"]


@pytest.mark.parametrize("release", ["08decc0", "c42f381"])
def test_an_earlier_releases_artifact_is_no_second_chance(release):
    shutil.copytree(STORED / release, "old")

    def judge(folder, limit):
        options = JUDGED | {"require": f"sqnr_db>={limit}"}
        return fleet("old/model.onnx", ["old/chips/b.npz"], "old/test.npz", folder, **options).chips[0]

    todays, kept = judge("fresh", 0).figures["sqnr_db"], judge("old/lot", 0).figures["sqnr_db"]
    between = (todays + kept) / 2
    assert judge("old/lot", between).passed == judge("fresh", between).passed


def test_a_rerun_follows_the_content_of_its_files_and_not_their_places():
    Path("a.toml").write_text('placement = "follow"')
    Path("b.toml").write_text('placement = "follow"\nalign = 64')
    for folder in ("here", "there"):
        Path(folder).mkdir()
        shutil.copy("a.toml", f"{folder}/m.toml")
    assert [run(mapping=f"{folder}/m.toml", method="nearest").resumed for folder in ("here", "there")] == [0, 1]
    shutil.copy("b.toml", "there/m.toml")
    assert run(mapping="there/m.toml", method="nearest").resumed == 0


def test_every_option_has_a_say_in_what_is_resumed():
    options = {}
    for change in ({}, {"keep": "bias"}, {"protect": "first"}, {"unknown_rate": 1e-4}, {"draws": 1}, {"task": "embed"}):
        assert run(**(options := options | change)).resumed == 0
    assert run(**options).resumed == 1
