"""Every 95% bound, simulated where it is hardest: with failures or classes so rare that many data sets have none.

The truth is the figure of a large population, and the data sets are drawn from it. A bound that misses the truth would
pass a model that is just over its limit.
"""

from functools import cache

import numpy as np
import pytest
from builders import Graph
from scipy import stats

from faqonnx.data.batches import Batch
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.tasks.choice import choose_task
from faqonnx.evaluation.tasks.detect.boxes import Boxes
from faqonnx.evaluation.tasks.detect.figures import mean_precisions, share_of_boxes
from faqonnx.evaluation.tasks.detect.truth import Truth
from faqonnx.evaluation.tasks.segment import _mean_ious
from faqonnx.evaluation.tasks.task import Example
from faqonnx.graph.model import Model

POPULATION = 10_000


def assert_hold(truths, estimates_of, size, trials, population=POPULATION):
    """Allow the misses that a bound of exactly 95% would have by chance, with 99.9% confidence."""
    random, misses = np.random.default_rng(0), dict.fromkeys(truths, np.zeros(2))
    for _ in range(trials):
        found = estimates_of(random.integers(population, size=size))
        for name, truth in truths.items():
            low, high = found[name].bounds(0.95)
            misses[name] = misses[name] + (low > truth + 1e-9, high < truth - 1e-9)
    assert np.max(list(misses.values())) <= stats.binom.ppf(0.999, trials, 0.05), misses


def measured(task, ours, theirs, labels=None, metric=None):
    """Return a function that gives each figure's estimate on some of these outputs."""
    graph = Graph()
    model = Model.load(graph.model(graph.Identity(graph.input("n", *theirs.shape[1:]))))
    batch = Batch({"x": theirs}, labels, len(theirs))
    judge = choose_task(Example(model, batch, {"y": theirs}, TaskOptions(task=task, metric=metric)))

    def measure(rows):
        some = Batch({"x": theirs[rows]}, None if labels is None else labels[rows], len(rows))
        return judge.measure(some, *(judge.read(some, {"y": side[rows]}) for side in (ours, theirs)))

    return lambda rows: {figure.name: figure.estimate for figure in judge.figures(measure(rows))}


def values(estimates):
    return {name: estimate.value for name, estimate in estimates.items()}


def rarely_wrong(rate, *shape):
    """Outputs that are near the original's, except that some samples get unrelated ones."""
    random = np.random.default_rng(1)
    theirs, noise, unrelated = random.normal(size=(3, POPULATION, *shape))
    ours = theirs + 0.03 * noise
    ours[: round(rate * POPULATION)] = unrelated[: round(rate * POPULATION)]
    return ours, theirs


def peak_error(outputs, reference_outputs, _):
    return abs(outputs[0] - reference_outputs[0]).max(1)


def correlation(outputs, reference_outputs, _):
    return np.corrcoef(outputs[0][:, 0], reference_outputs[0][:, 0])[0, 1]


@pytest.mark.parametrize(("size", "rate"), [(2, 0.3), (8, 0.2), (100, 0.015), (100, 0.035)])
@pytest.mark.parametrize("task", ["classify", "regress", "embed"])
def test_bounds_on_vectors_hold_when_few_samples_fail(task, size, rate):
    ours, theirs = rarely_wrong(rate, 8)
    noisy = theirs + 0.1 * np.random.default_rng(2).normal(size=theirs.shape)
    labels = {"classify": noisy.argmax(1), "regress": noisy, "embed": None}[task]
    estimates_of = measured(task, ours, theirs, labels, metric=peak_error if task == "embed" else None)
    assert_hold(values(estimates_of(np.arange(POPULATION))), estimates_of, size, trials=100)


def test_the_bound_on_a_users_figure_of_all_samples_holds_when_few_fail():
    estimates_of = measured("embed", *rarely_wrong(0.02, 2), metric=correlation)
    assert_hold({"correlation": estimates_of(np.arange(POPULATION))["correlation"].value}, estimates_of, 50, trials=12)


def test_the_bound_on_pixel_agreement_holds_when_few_pictures_fail():
    ours, theirs = rarely_wrong(0.02, 3, 4, 4)
    estimates_of = measured("segment", ours, theirs)
    assert_hold({"agreement": estimates_of(np.arange(POPULATION))["agreement"].value}, estimates_of, 60, trials=60)


@pytest.mark.parametrize("size", [30, 100, 300])
def test_the_bound_on_a_share_of_boxes_holds_when_crowded_pictures_are_lost(size):
    random = np.random.default_rng(1)
    boxes = random.geometric(0.2, POPULATION) - 1
    hits = boxes * (random.random(POPULATION) > 0.003 * boxes)
    truth = {"recall": hits.sum() / boxes.sum()}
    assert_hold(truth, lambda rows: {"recall": share_of_boxes(hits[rows], boxes[rows])}, size, trials=400)


def class_figures(means, before, after):
    return {"mean": means.mean(after), "drop": means.points_lost(before, after)}


@pytest.mark.parametrize(
    ("classes", "rarest", "lost"), [(21, 0.1, "objects"), (60, 0.02, "objects"), (5, 0.012, "class")]
)
def test_the_bounds_on_miou_and_its_drop_hold_with_rare_classes(classes, rarest, lost):
    random, shape = np.random.default_rng(1), (POPULATION, classes)
    often = np.append(np.minimum(2 / np.arange(1, classes), 1), rarest)
    true, false = ((random.random(shape) < often) * random.lognormal(size, 1, shape) for size in (7, 5))
    both = true * random.beta(2.5, 1, shape)
    kept = both * (random.random(shape) > 0.03 if lost == "objects" else np.arange(classes) < classes - 1)
    false[:, -1] = 0
    ours, theirs = (np.stack([found, found + false, true], 1).round() for found in (kept, both))

    def estimates_of(rows):
        return class_figures(_mean_ious(ours[rows], theirs[rows]), before=1, after=0)

    assert_hold(values(estimates_of(np.arange(POPULATION))), estimates_of, 100, trials=25)


@cache
def detections(classes, pictures):
    """Labels, the original's boxes, and those of a model that loses some. The classes are as uneven as words."""
    random, often = np.random.default_rng(1), 1 / np.arange(1, classes + 1)
    rows = []
    for _ in range(pictures):
        kinds, corners = random.choice(classes, 6, p=often / often.sum()), random.uniform(0, 500, (6, 2))
        corners, ease = np.hstack([corners, corners + 80]), random.uniform(size=6) * [1, 1, 1, 0.4, 0.4, 0.4]
        truth = Truth.of({"boxes": corners[:3], "labels": kinds[:3]}, (640, 640), "")
        seen = corners + random.normal(size=(6, 4)) * (2 + 10 * (1 - ease))[:, None]
        theirs = Boxes(seen.astype("f4"), ease.astype("f4"), kinds.astype("i4")).at(np.argsort(-ease))
        rows.append((truth, theirs.at(slice(0 if random.random() < 0.02 else 6)), theirs))
    return rows


def test_the_bounds_on_map_and_its_drop_hold_with_rare_classes():
    pictures = detections(30, 1500)

    def estimates_of(rows):
        return class_figures(mean_precisions(*zip(*(pictures[row] for row in rows), strict=True)), before=2, after=0)

    assert_hold(values(estimates_of(range(1500))), estimates_of, 50, trials=12, population=1500)


@pytest.mark.parametrize(
    ("task", "name", "limit"), [("embed", "cosine", 0.99), ("embed", "sqnr_db", 20), ("regress", "explained", 0.98)]
)
@pytest.mark.parametrize("is_identical", [False, True])
def test_a_good_model_shows_a_sensible_limit_with_the_hundreds_of_samples_that_it_is_said_to_need(
    task, name, limit, is_identical
):
    ours, theirs = rarely_wrong(0, 8)
    estimates_of = measured(task, theirs if is_identical else ours, theirs)
    needed = estimates_of(np.arange(100))[name].samples_to_show(lambda bounds: bounds[0] >= limit, 0.95)
    enough, fewer = (estimates_of(np.arange(round(needed * factor)))[name].bounds(0.95)[0] for factor in (1.02, 0.9))
    assert needed < 700 and fewer < limit <= enough
