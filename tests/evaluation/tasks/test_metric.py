from pathlib import Path

import numpy as np
import pytest
from builders import run
from scipy import stats

from faqonnx import InputError, convert, evaluate, fleet, gate, generate_faultmap
from faqonnx.demo.run import MODEL, TEST_DATA

DATA = dict(np.load(TEST_DATA))
SCRIPT = """
import numpy as np

def margin(outputs, reference_outputs, targets):
    return {"margin": np.take_along_axis(outputs[0], targets[:, None], 1)[:, 0] - outputs[0].mean(1)}

def worst_recall(outputs, reference_outputs, targets):
    right = outputs[0].argmax(1) == targets
    return min(right[targets == each].mean() for each in range(10))
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "own.py").write_text(SCRIPT)
    return tmp_path / "own.py"


def test_a_value_for_each_sample_gives_their_mean_and_its_interval(script):
    scores = run(MODEL, DATA["input"]).astype(float)
    margins = scores[np.arange(len(scores)), DATA["labels"]] - scores.mean(1)
    result = evaluate(MODEL, TEST_DATA, metric=f"{script}:margin")
    assert result.figures["margin"] == pytest.approx(margins.mean(), rel=1e-3)
    expected = stats.t.interval(0.95, len(margins) - 1, margins.mean(), stats.sem(margins))
    unseen = 3.7 * 2 * margins.max() / len(margins)  # the pull of the negated samples that 97.5% confidence allows
    low, high = result.intervals["margin"]
    assert expected[0] - unseen < low < expected[0] and high == pytest.approx(expected[1], abs=stats.sem(margins) / 2)


def test_one_number_is_computed_on_all_samples_at_once(script):
    right = run(MODEL, DATA["input"]).argmax(1) == DATA["labels"]
    result = evaluate(MODEL, TEST_DATA, metric=f"{script}:worst_recall", batch_size=7)
    low, high = result.intervals["worst_recall"]
    assert low < result.figures["worst_recall"] <= high
    assert result.figures["worst_recall"] == min(right[DATA["labels"] == each].mean() for each in range(10))


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: "good", "no number"),
        (lambda *_: {}, "no figure"),
        (lambda *_: {"top1": 1}, "Rename"),
        ("missing.py:f", "names no function"),
    ],
)
def test_a_broken_metric_is_named(metric, cause):
    with pytest.raises(InputError, match=cause):
        evaluate(MODEL, TEST_DATA, metric=metric)


@pytest.mark.parametrize(
    ("value", "limit"), [("float('nan')", "own>=0"), ("float('nan')", "own<=0"), ("0.5", "own>0.5")]
)
def test_a_figure_that_is_nan_or_just_misses_fails(cli, value, limit):
    Path("own.py").write_text(f"def own(*_): return {value}")
    generate_faultmap(0, 0).save("chip.npz")
    judged = ["--data", TEST_DATA, "--metric", "own.py:own", "--require", limit]
    assert cli("gate", MODEL, "--faultmap", "chip.npz", *judged).code == 1


def test_a_config_names_its_metric_and_an_option_replaces_only_its_own_limit(cli, script):
    Path("ci").mkdir()
    Path("ci/gate.toml").write_text('metric = "../own.py:margin"\nrequire = ["margin >= 1e6", "top1>=90%"]')
    generate_faultmap(0, 0).save("chip.npz")
    command = ["gate", MODEL, "--faultmap", "chip.npz", "--data", TEST_DATA, "--config", "ci/gate.toml", "--json"]
    assert cli(*command).code == 1
    result = cli(*command, "--require", "margin>=1")
    limits = {check["name"]: check["limit"] for check in result.json["checks"]}
    assert (result.code, limits["margin"], limits["accuracy"]) == (0, "at least 1", "at least 90.00%")


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("top1", "in quotes"),
        ("top1<=0.9", "would pass a ruined"),
        ("top1>=90", "0.9 is 90%"),
        ("kl<=1", "no figure kl"),
    ],
)
def test_a_limit_that_cannot_be_meant_is_refused(cli, limit, cause):
    generate_faultmap(0, 0).save("chip.npz")
    result = cli("gate", MODEL, "--faultmap", "chip.npz", "--data", TEST_DATA, "--require", limit)
    assert (result.code, cause in result.err) == (2, True)


def test_a_cluster_needs_no_copy_of_the_script_and_an_edit_judges_the_lot_again(script, tmp_path, dask_cluster):
    chips = [generate_faultmap(0.01, 0, chip_id="a"), generate_faultmap(0.9, 1, chip_id="b")]
    judged = {"metric": f"{script}:worst_recall", "require": "worst_recall>=0.5", "folder": tmp_path / "lot"}
    lot = fleet(MODEL, chips, TEST_DATA, **judged, scheduler=dask_cluster[0])
    assert [(chip.status, chip.figures["worst_recall"] > 0.5) for chip in lot.chips] == [
        ("passed", True),
        ("failed", False),
    ]
    assert "worst_recall" in (tmp_path / "lot/manifest.csv").read_text().splitlines()[0].split(",")
    assert fleet(MODEL, chips, TEST_DATA, **judged, workers=1).resumed == 2
    script.write_text(SCRIPT.replace("min(", "max("))
    assert fleet(MODEL, chips, TEST_DATA, **judged, workers=1).resumed == 0


@pytest.mark.parametrize(
    ("value", "limit"),
    [("0", "own<=0.0001"), ("1", "own>=0.9999"), ("100", "own>=99.99"), ("outputs[0].max()", "own<=1e9")],
)
def test_a_figure_without_spread_is_not_taken_for_certain(cli, value, limit):
    Path("own.py").write_text(f"def own(outputs, *_): return {value}")
    generate_faultmap(0, 0).save("chip.npz")
    command = [
        "gate",
        MODEL,
        "--faultmap",
        "chip.npz",
        "--data",
        TEST_DATA,
        "--metric",
        "own.py:own",
        "--require",
        limit,
    ]
    assert (cli(*command).code, cli(*command, "--confidence", "0").code) == (2, 0)


@pytest.mark.parametrize(
    ("limit", "cause"), [("lost>=20", "Not even the original"), ("kept>=95%", "own unit"), ("agreement>=0", "above 0")]
)
def test_a_slip_in_a_limit_passes_no_ruined_chip(limit, cause, tmp_path):
    def own(outputs, reference, _):
        kept = 100.0 * (outputs[0].argmax(1) == reference[0].argmax(1))
        return {"kept": kept, "lost": 100 - kept}

    chip, judged = generate_faultmap(0.8, 0), {"data": TEST_DATA, "metric": own, "require": limit}
    with pytest.raises(InputError, match=cause):
        gate(convert(MODEL, chip).model, chip, reference=MODEL, **judged)
    with pytest.raises(InputError, match=cause):
        fleet(MODEL, [chip], folder=tmp_path, workers=1, **judged)


@pytest.mark.parametrize("summed", [False, True])
def test_a_metric_that_asks_for_the_inputs_gets_those_of_its_samples(summed):
    def weighted(outputs, reference_outputs, targets, inputs):
        values = outputs[0].max(1) * inputs["input"].mean((1, 2, 3))
        return values.mean() if summed else values

    expected = (run(MODEL, DATA["input"]).max(1) * DATA["input"].mean((1, 2, 3))).mean()
    result = evaluate(MODEL, TEST_DATA, metric=weighted, batch_size=77)
    low, high = result.intervals["weighted"]
    assert low < result.figures["weighted"] == pytest.approx(expected, rel=1e-3) and expected < high
