import numpy as np
import pytest
from scipy import stats

from faqonnx.evaluation import estimates


def points_lost(lost, won, samples):
    return estimates.points_lost(np.arange(samples) < lost, np.arange(samples) >= samples - won)


@pytest.mark.parametrize(("hits", "samples"), [(0, 50), (1, 50), (937, 1000), (20, 20)])
def test_a_share_has_the_exact_interval(hits, samples):
    expected = stats.binomtest(hits, samples).proportion_ci(method="exact")
    assert estimates.share(np.arange(samples) < hits).bounds(0.975) == pytest.approx(expected)


@pytest.mark.parametrize(("hits", "samples"), [(0, 300), (1, 50), (937, 1000), (100, 100)])
def test_a_mean_of_zeros_and_ones_has_nearly_the_exact_interval(hits, samples):
    expected = stats.binomtest(hits, samples).proportion_ci(method="exact")
    found = estimates.mean(1.0 * (np.arange(samples) < hits), (0, 1)).interval
    assert found == pytest.approx(tuple(expected), abs=(expected.high - expected.low) / 30)


def test_a_means_bound_is_that_of_random_weights_on_the_samples_and_one_more_at_the_end():
    random = np.random.default_rng(0)
    values = random.uniform(0.8, 1, 60)
    expected = np.quantile(random.dirichlet(np.ones(61), 50_000) @ np.append(values, -1), 0.05)
    assert estimates.mean(values, (-1, 1)).bounds(0.95)[0] == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("samples", [100, 300, 1000])
@pytest.mark.parametrize(("losses", "wins"), [(0.01, 0), (0.024, 0), (0.015, 0.005), (0.05, 0.04), (0.09, 0.01)])
def test_the_bound_on_a_drop_is_too_low_in_at_most_five_of_a_hundred_data_sets(samples, losses, wins):
    """The odds of every likely outcome are added up, so nothing is left to chance."""
    lost, won = (counts.ravel() for counts in np.indices((min(samples // 2, 140), min(samples // 2, 80))))
    odds = stats.binom.pmf(lost, samples, losses) * stats.binom.pmf(won, samples - lost, wins / (1 - losses))
    likely = odds > 1e-7
    bounds = [points_lost(*pair, samples).bounds(0.95)[1] for pair in zip(lost[likely], won[likely], strict=True)]
    assert odds[likely].sum() > 0.999
    assert odds[likely][np.array(bounds) < 100 * (losses - wins)].sum() <= 0.05


def test_the_samples_that_are_said_to_be_needed_suffice_and_far_fewer_do_not():
    needed = points_lost(3, 2, 200).samples_to_show(lambda bounds: bounds[1] <= 1, 0.95)
    enough, half = (points_lost(3 * times, 2 * times, 200 * times) for times in (-(-needed // 200), needed // 400))
    assert enough.bounds(0.95)[1] <= 1 < half.bounds(0.95)[1]
    assert estimates.share(np.ones(10)).samples_to_show(lambda bounds: bounds[0] >= 1, 0.95) is None


def test_a_bootstraps_lower_bound_holds_about_as_often_as_it_claims():
    random = np.random.default_rng(0)

    def lower_bound(values):
        return estimates.bootstrap(lambda rows: values[rows].mean(), len(values), (-9, 9), 200).bounds(0.95)[0]

    assert 0.92 <= np.mean([lower_bound(random.normal(size=8)) <= 0 for _ in range(400)]) <= 0.99
