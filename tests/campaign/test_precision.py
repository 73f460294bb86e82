"""Campaigns to a stated precision, against the rates of a model whose every fault has been run."""

import numpy as np
import onnx
import pytest
from builders import Graph

from faqonnx import Campaign, InputError, estimate_campaign, evaluate, replay_fault, run_campaign
from faqonnx.campaign.config import Config
from faqonnx.campaign.inputs import CampaignInputs
from faqonnx.campaign.precision.estimates import Design
from faqonnx.campaign.precision.rounds import next_round, pilot
from faqonnx.campaign.precision.strata import Strata
from faqonnx.campaign.sampling import targets_of
from faqonnx.campaign.statistics import Tally

SAMPLES, WEIGHTS = 16, 12 * 20 + 20 * 4
OUTCOMES = ("masked", "sdc_safe", "sdc_critical", "nan")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, graph = tmp_path_factory.mktemp("precision"), Graph()
    x = graph.Relu(graph.MatMul(graph.input("n", 12), graph.floats(12, 20, fan_in=12)))
    onnx.save(graph.model(graph.MatMul(x, graph.floats(20, 4, fan_in=20))), folder / "model.onnx")
    np.savez(folder / "data.npz", x=np.random.default_rng(0).normal(size=(SAMPLES, 12)).astype(np.float32))
    return {"model": str(folder / "model.onnx"), "data": str(folder / "data.npz")}


@pytest.fixture(scope="module")
def truth(inputs, tmp_path_factory):
    return run_campaign(config(inputs, count=32 * WEIGHTS), tmp_path_factory.mktemp("all"), workers=1)


def config(inputs, kind="weight", **table):
    return inputs | {"faults": [{"kind": kind, **table}]}


def to_precision(sizes, draw, precision):
    """Run the rounds on outcomes that are known already, and return the critical share and its interval."""
    rows, drawn, wanted = [], [0] * len(sizes), pilot(sizes)
    while wanted:
        rows += draw(drawn, wanted)
        drawn, wanted = wanted, next_round(rows, sizes, SAMPLES, precision)
    return Design(rows, {"1": sizes}).mean(rows, np.array([row["sdc_critical"] for row in rows]) / SAMPLES)


def assert_right_on_average_and_mostly_covered(found, true_share):
    estimates = np.array([estimate for estimate, _ in found])
    assert abs(estimates.mean() - true_share) < 3.5 * estimates.std() / np.sqrt(len(found))
    assert sum(low <= true_share <= high for _, (low, high) in found) >= 0.93 * len(found)


def test_the_interval_holds_the_rate_of_all_faults_in_93_of_100_seeds(inputs, truth):
    known = {(row["layer"], row["index"], row["bit"]): row for row in truth.rows}
    loaded = CampaignInputs(Config.load(config(inputs, precision=0.005)))
    targets = targets_of(loaded.engine, loaded.example, 1, loaded.config.groups()[0])

    def with_seed(seed):
        strata = Strata(targets, 0.005, seed)

        def draw(drawn, wanted):
            return [
                known[fault.layer, fault.index, fault.bit] | {"stratum": fault.stratum, "draw": fault.draw}
                for fault in strata.draw(drawn, wanted)
            ]

        return to_precision(strata.sizes, draw, 0.005)

    true_share = sum(row["sdc_critical"] for row in truth.rows) / (32 * WEIGHTS * SAMPLES)
    assert_right_on_average_and_mostly_covered([with_seed(seed) for seed in range(100)], true_share)


@pytest.mark.parametrize(
    "harm",
    [[0, 0, 0, 0, 0.6], [0.004, 0, 0, 0, 0], [0.002] * 4 + [0], [0.998, 0, 0, 0, 0], [0.1, 0, 0.01, 0, 1]],
    ids=["a rare stratum", "rare in one stratum", "rare everywhere", "all but a few", "mixed"],
)
def test_harm_that_a_pilot_would_miss_is_covered_too(harm):
    sizes = [20_000] * 4 + [300]

    def with_seed(seed):
        random = np.random.default_rng(seed)
        fatal = [random.permutation(size) < share * size for size, share in zip(sizes, harm, strict=True)]

        def draw(drawn, wanted):
            return [
                {"group": 1, "stratum": stratum, "draw": place, "masked": 0, "sdc_critical": SAMPLES * each[place]}
                for stratum, each in enumerate(fatal)
                for place in range(drawn[stratum], wanted[stratum])
            ]

        return to_precision(sizes, draw, 0.005)

    assert_right_on_average_and_mostly_covered(
        [with_seed(seed) for seed in range(100)], np.dot(sizes, harm) / sum(sizes)
    )


def test_every_figure_is_that_of_uniform_faults_from_a_part_of_the_runs(inputs, truth, tmp_path):
    keys = config(inputs, precision=0.002)
    found = run_campaign(keys, tmp_path, workers=1)
    low, high = found.total.intervals["sdc_critical"]
    assert high - low <= 0.004
    assert estimate_campaign(keys).faults <= len(found.rows) == found.planned < len(truth.rows) / 3
    assert len({(row["layer"], row["index"], row["bit"]) for row in found.rows}) == len(found.rows)
    assert sum(row["stands_for"] for row in found.rows) == pytest.approx(32 * WEIGHTS)
    for key in (None, "layer"):
        for name, tally in found.by(key).items():
            exact = truth.by(key)[name]
            assert tally.mrad_interval[0] <= exact.mrad <= tally.mrad_interval[1]
            assert all(tally.intervals[each][0] <= exact.share(each) <= tally.intervals[each][1] for each in OUTCOMES)
    assert replay_fault(tmp_path, found.planned - 1).as_recorded


def test_a_precision_that_takes_every_feature_fault_gives_the_exact_rate(inputs, tmp_path):
    exact = run_campaign(config(inputs, "feature", count=32 * 24), tmp_path / "all", workers=1).total
    found = run_campaign(config(inputs, "feature", precision=1e-5), tmp_path / "some", workers=1).total
    assert found.faults == exact.faults
    assert found.intervals["sdc_critical"] == pytest.approx([exact.share("sdc_critical")] * 2)


def test_it_ends_the_same_after_interruptions_and_with_other_workers(inputs, tmp_path):
    keys = inputs | {"faults": [{"kind": "weight", "precision": 0.003}, {"kind": "feature", "count": 9}]}
    straight = run_campaign(keys, tmp_path / "straight", workers=1)

    def stop_after_a_round(stage, done, total):
        if stage == "Injecting" and done == total:
            raise KeyboardInterrupt

    for workers in (1, 2):  # every round starts its own processes, so only one round gets them
        with pytest.raises(KeyboardInterrupt):
            run_campaign(keys, tmp_path / "stopped", workers=workers, progress=stop_after_a_round)
        so_far = Campaign.load(tmp_path / "stopped")
        assert len(so_far.rows) < so_far.planned
    assert run_campaign(keys, tmp_path / "stopped", workers=1).rows == straight.rows


def test_a_precision_goes_with_no_other_way_to_count(inputs, tmp_path):
    with pytest.raises(InputError, match="one of: count; precision"):
        run_campaign(config(inputs, precision=0.01, count=5), tmp_path)
    with pytest.raises(InputError, match="Run a campaign"):
        evaluate(inputs["model"], inputs["data"], feature_faults="kind=feature,precision=0.01")


def test_a_total_weighs_tables_by_their_possible_faults_and_not_by_those_drawn(inputs, truth, tmp_path):
    others = [bit for bit in range(32) if bit != 30]
    tables = [{"kind": "weight", "bits": 30, "precision": 0.02}, {"kind": "weight", "bits": others, "precision": 0.02}]
    result = run_campaign(inputs | {"faults": tables}, tmp_path / "out", workers=1)
    assert result.total.share("sdc_critical") == pytest.approx(truth.total.share("sdc_critical"), abs=0.01)
    assert result.total.sdc_critical / (result.total.faults * SAMPLES) > truth.total.share("sdc_critical") + 0.05


@pytest.mark.parametrize("faults", [1, 2])
@pytest.mark.parametrize("stratum", [0, None])
def test_a_layer_with_a_fault_or_two_has_a_wide_interval(stratum, faults):
    counts = {"masked": 0, "sdc_safe": 0, "nan": 0, "correct_change": 0, "group": 1, "bit": 7, "stratum": stratum}
    rows = [counts | {"draw": draw, "sdc_critical": 225 + draw} for draw in range(40)]
    low, high = Tally.of(rows[:faults], 1000, 0, Design(rows, {"1": [5000]})).intervals["sdc_critical"]
    assert low < 0.13 and high > (0.6 if faults == 1 else 0.35)
