import html
import re
import subprocess
import sys
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import pytest

import faqonnx
from faqonnx import InputError, generate_faultmap, write_report
from faqonnx.demo.run import MODEL, TEST_DATA
from faqonnx.evaluation.estimates import certain
from faqonnx.release.sweep import Curve, Point
from faqonnx.report.ci import markdown
from faqonnx.report.plots.campaign import campaign_plots
from faqonnx.report.plots.figures import limits_plot
from faqonnx.report.plots.fleet import fleet_plots
from faqonnx.report.plots.frame import tick_names
from faqonnx.report.plots.sweep import sweep_plot
from faqonnx.report.summaries import describe

CHIP = generate_faultmap(0.04, 0)
JUDGED = {"data": TEST_DATA, "reference": MODEL}
CAMPAIGN = {"model": str(MODEL), "data": str(TEST_DATA), "samples": 10, "faults": [{"kind": "weight", "count": 6}]}


@pytest.fixture(scope="module")
def converted():
    return faqonnx.convert(MODEL, CHIP)


@pytest.fixture(scope="module")
def swept():
    return faqonnx.sweep(MODEL, TEST_DATA, [0.01], 1, protect=(), workers=1)


@pytest.fixture
def page(tmp_path):
    def written(result):
        write_report(result, tmp_path / "page.html")
        return (tmp_path / "page.html").read_text()

    return written


def entries(text):
    return {
        html.unescape(name): html.unescape(value) for name, value in re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", text)
    }


def pictures(text):
    return re.findall('alt="(.*?)"', text)


def levels(axes):
    return {line.get_label().split(":")[0]: line.get_ydata()[0] for line in axes.lines if ":" in line.get_label()}


def test_a_report_says_what_it_is_about_and_hides_another_programs_arguments(page, converted, swept, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["host.py", "--token", "secret"])
    for result, data, samples, term in (
        (converted, "none", "64 probes", "Balanced"),
        (faqonnx.evaluate(MODEL, TEST_DATA), TEST_DATA, "600", "Top-1 (accuracy)"),
        (faqonnx.gate(MODEL, CHIP, **JUDGED, max_drop=1), TEST_DATA, "600", "SQNR"),
        (swept, TEST_DATA, "600", "Fault rate"),
        (faqonnx.inspect(MODEL, CHIP), "none", "none", "Mapping"),
    ):
        found = entries(text := page(result))
        assert (found["Model"], found["Data"], found["Samples"]) == (str(MODEL), str(data), samples)
        assert found["Task"] and found[term] and found["Date"].startswith(str(date.today().year))
        assert "Python API" in found["Command"] and "secret" not in text
    assert f"has {CHIP.stuck_bits:,} stuck bits" in page(CHIP)


def test_the_command_is_given_as_a_shell_takes_it(tmp_path):
    (tmp_path / "my model.onnx").write_bytes(MODEL.read_bytes())
    np.savez(tmp_path / "d.npz", **np.load(TEST_DATA))
    arguments = ["evaluate", "my model.onnx", "--data=d.npz", "--report", "a&b.html"]
    subprocess.run([sys.executable, "-m", "faqonnx_cli", *arguments], cwd=tmp_path, check=True, capture_output=True)
    command = entries((tmp_path / "a&b.html").read_text())["Command"]
    assert command == "faqonnx evaluate 'my model.onnx' --data=d.npz --report 'a&b.html'"


def test_the_three_verdicts_look_different_and_only_a_failure_plots_changed_weights(page, converted):
    failed, passed = page(faqonnx.gate(MODEL, CHIP)), page(faqonnx.gate(converted.model, CHIP))
    undecided = page(faqonnx.gate(converted.model, CHIP, **JUDGED, max_drop=0.1))
    assert '"verdict bad">FAILED: this chip changes' in failed and '"verdict good">PASSED' in passed
    assert '"verdict undecided">Could not judge' in undecided and "Undecided" in entries(undecided)
    assert ["Weights that change on the chip" in pictures(text) for text in (failed, passed)] == [True, False]


def test_a_limit_is_drawn_with_the_bound_that_was_judged(converted):
    verdict = faqonnx.gate(converted.model, CHIP, **JUDGED, min_accuracy=0.9, confidence=0.99)
    (axes,) = limits_plot(verdict.scores, verdict.limits).axes
    (check,) = (check for check in verdict.checks if check.name == "accuracy")
    assert (axes.lines[0].get_xdata()[0], axes.collections[0].get_segments()[0][0, 0]) == (0.9, check.bound)


def test_a_picture_is_written_or_refused(tmp_path, converted):
    write_report(faqonnx.gate(converted.model, CHIP), tmp_path / "gate.png")
    write_report(
        faqonnx.fleet(MODEL, [CHIP], folder=tmp_path / "lot", method="nearest", workers=1), tmp_path / "lot.png"
    )
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["gate-faultmap.png", "gate.png", "lot.png"]
    empty = replace(faqonnx.run_campaign(CAMPAIGN, tmp_path / "campaign", workers=1), rows=[])
    with pytest.raises(InputError, match="nothing to plot"):
        write_report(empty, tmp_path / "empty.svg")


def test_a_fleet_shows_troubled_chips_first_and_draws_the_limited_figure(cli):
    for name, rate in (("a", 0.001), ("z", 0.6)):
        generate_faultmap(rate, 0).save(f"{name}.npz")
    options = "--data", TEST_DATA, "--task", "embed", "--require", "sqnr_db>=20", "--min-cosine", 0.99, "--workers", 1
    heading, first, *_ = cli(
        "fleet", MODEL, "a.npz", "z.npz", *options, "-o", "lot", "--report", "r.html"
    ).out.splitlines()
    assert heading.split() == ["Chip", "Status", "Fault", "rate", "Cosine", "SQNR", "Reason"]
    assert first.split()[:2] == ["z", "FAIL"] and "must be at least 20.0 dB" in first
    assert (text := Path("r.html").read_text()).index("Failed chips (1)") < text.index("Chips that pass (1)")
    lot = faqonnx.fleet(MODEL, ["a.npz"], TEST_DATA, "other", min_accuracy=0.9, workers=1)
    assert levels(fleet_plots(lot)["chips"].axes[0]) == {"fault-free": 597 / 600, "limit": 0.9}


def test_a_users_names_stay_text(page, swept):
    name = r"$\bad{$<b>|*x*"
    result = replace(swept, model=name, figure=replace(swept.figure, label=name, title=name))
    assert "<b>" not in (text := page(result)) and name in entries(text)
    assert r"\<b\>\|\*x\*" in (text := markdown(describe(result))) and "<b>" not in text


def test_a_sweep_of_a_figure_that_grows_is_no_percentage(swept):
    figure = replace(swept.figure, title="perplexity", estimate=certain(20, 600), form="{:.2f}", worse="higher")
    points = [Point(0.01, 20.5, 20, 21, [20, 21]), Point(0.1, 9000, 8000, 10000, [8000, 10000])]
    result = replace(swept, figure=figure, fault_free=20, max_drop=5, curves=[Curve("balanced", False, points, 0.01)])
    document, (axes,) = describe(result), sweep_plot(result).axes
    assert document.tables[0].rows[1][1] == "20.50 (20.00 to 21.00)"
    assert "within 5% above the fault-free perplexity" in document.verdict
    assert (levels(axes), axes.get_yscale()) == ({"fault-free": 20, "limit": 21}, "log")


def test_a_later_campaign_report_names_its_own_inputs_and_what_is_critical(cli):
    Path("m.onnx").write_bytes(MODEL.read_bytes())
    faqonnx.run_campaign(CAMPAIGN | {"model": "m.onnx", "task": "embed"}, "runs/one", workers=1)
    assert cli("campaign", "report", "runs/one").code == 0
    found = entries(text := Path("runs/one/report.html").read_text())
    assert (found["Model"], found["Data"], found["Samples"]) == ("m.onnx", str(TEST_DATA), "10")
    assert "is under 0.99" in found["SDC-critical"] and found["SDC"] and "MRAD" not in text


def test_a_group_of_one_fault_neither_tops_nor_flattens_a_plot(tmp_path):
    campaign = faqonnx.run_campaign(CAMPAIGN, tmp_path, workers=1)

    def fault(layer, bit, lost):
        counts = {"masked": 100 - lost, "sdc_safe": 0, "sdc_critical": lost, "correct_change": -lost}
        return campaign.rows[0] | counts | {"layer": layer, "bit": bit}

    rows = [fault("lone", 0, 90), *(fault("mild", 1, n % 2) for n in range(20))]
    rows += [fault("worst", 2, 1 + n % 3) for n in range(20)]
    figures = campaign_plots([replace(campaign, rows=rows, samples=100, accuracy=1.0)])
    by_layer, by_bit = figures["layer"].axes[0], figures["bit"].axes[0]
    assert [label.get_text() for label in by_layer.get_yticklabels()] == ["worst", "mild", "lone"]
    assert 1.95 < by_layer.get_xlim()[1] == by_bit.get_ylim()[1] < 3
    assert len(by_bit.collections) == 3  # an error bar each


def test_long_names_that_differ_only_in_the_middle_stay_apart():
    labels = tick_names([f"/model/backbone/blocks.{n}/attention/output/dense/MatMul" for n in range(12)], 32)
    assert all(f"blocks.{n}/" in label and len(label) <= 32 for n, label in enumerate(labels))
