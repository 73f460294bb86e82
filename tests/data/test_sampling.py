import pickle
import tracemalloc
from itertools import count

import numpy as np
import onnx
import pytest
from builders import Graph
from PIL import Image

from faqonnx import Dataset, Model
from faqonnx.data.batches import spread
from faqonnx.data.holdout import Holdout
from faqonnx.data.signature import Signature


def taking(*shape):
    graph = Graph()
    return Model.load(graph.model(graph.Identity(graph.input(*shape))))


def numbered(length):
    return np.arange(length, dtype=np.float32).reshape(-1, 1, 1, 1)


def numbers(batches):
    return np.concatenate([batch.rows(batch.inputs["x"]).ravel() for batch in batches]).astype(int)


def stored_as(form, rows, folder):
    if form == "npz":
        np.savez_compressed(folder / "a.npz", names=np.arange(3), x=rows)
        return Dataset.load(folder / "a.npz")
    if form == "test sets":
        for number, part in enumerate(np.array_split(rows, 20)):
            (folder / f"test_data_set_{number}").mkdir()
            onnx.save_tensor(onnx.numpy_helper.from_array(part), folder / f"test_data_set_{number}/input_0.pb")
        return Dataset.load(folder)
    if form == "pictures":
        for number in range(len(rows)):
            Image.new("L", (1, 1), number).save(folder / f"{number:03}.png")
        return Dataset.load(folder, "raw")
    return Dataset.load(
        {"array": rows, "nested": rows[:, None], "script": lambda: iter(np.array_split(rows, 27))}[form]
    )


@pytest.mark.parametrize(
    ("form", "batch"),
    [(form, batch) for form in ("array", "npz", "script", "test sets", "pictures") for batch in ("n", 1, 4)]
    + [("nested", 1)],
)
def test_every_form_of_data_is_sampled_once_in_each_stretch(tmp_path, form, batch):
    dataset = stored_as(form, numbered(190), tmp_path)
    chosen = numbers(dataset.sample(Signature.of(taking(batch, 1, 1, 1)), 38, 1 << 20, 64))
    assert (chosen // 5).tolist() == list(range(38))
    assert chosen.tolist() == spread(190, 38)


@pytest.mark.parametrize("period", [2, 3, 5, 10, 16])
@pytest.mark.parametrize("length", [300, 1999, 2000, 3200, 48_000])
def test_classes_that_repeat_with_a_period_all_get_their_share(length, period):
    counts = np.bincount(np.array(spread(length, 200)) % period, minlength=period)
    assert counts.min() > 200 / period / 3


def test_the_choice_that_campaigns_have_stored_stays():
    assert (spread(100, 10), spread(1000, 4)) == ([3, 17, 25, 32, 48, 54, 69, 71, 86, 90], [11, 406, 531, 800])


def test_a_script_is_sampled_in_bounded_memory_even_if_it_reuses_its_buffer():
    def rows():
        buffer = np.empty((50, 1000), np.float32)
        for start in range(0, 10_000, 50):
            buffer[:] = np.arange(start, start + 50)[:, None]
            yield buffer

    signature = Signature.of(taking("n", 1000))
    tracemalloc.start()
    batches = Dataset.load(rows).sample(signature, 1000, 100_000, 64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (numbers(batches)[::1000] // 100).tolist() == list(range(100))
    assert peak < 4_000_000  # a tenth of the data


def test_a_script_that_never_ends_is_cut_off_with_a_note(monkeypatch):
    monkeypatch.setattr("faqonnx.data.dataset.MAX_COUNTED_SAMPLES", 200)
    dataset = Dataset.load(lambda: (np.float32([[number]]) for number in count()))
    batches = dataset.sample(Signature.of(taking("n", 1)), 100, 1 << 20, 64)
    assert ((numbers(batches) // 2).tolist(), {batch.samples for batch in batches}) == (list(range(100)), {1})
    assert dataset.notes == ["The data had not ended after 200 samples, and only those were drawn from."]


def test_samples_of_several_lengths_stay_whole():
    dataset = Dataset.load(lambda: (np.full((2, 1 + number % 3), number, np.float32) for number in range(60)))
    batches = dataset.sample(Signature.of(taking("n", "length")), 40, 1 << 20, 64)
    assert all((batch.inputs["x"] % 3 + 1 == batch.inputs["x"].shape[1]).all() for batch in batches)
    assert sum(batch.samples for batch in batches) == 40


@pytest.mark.parametrize("batch", ["n", 16])
def test_both_sides_of_a_holdout_meet_every_class_of_sorted_data(batch):
    data = {"x": numbered(20_000), "labels": np.arange(20_000) // 1000}
    calibration = Holdout.for_calibration(Dataset.load(data), taking(batch, 1, 1, 1))
    training = Holdout.for_training(Dataset.load(data), taking(batch, 1, 1, 1), 10_000, 1 << 20)
    for holdout in (calibration, training, training.thinned_for_calibration()):
        fitting, held = numbers(holdout.fitting), numbers(holdout.held)
        assert set(fitting // 2000) == set(held // 2000) == set(range(10))
        assert not set(fitting) & set(held)
    assert all(np.array_equal(each.labels, numbers([each]) // 1000) for each in training.fitting + training.held)


@pytest.mark.parametrize("count", [2, 15, 16, 300])
def test_calibration_holds_back_one_sample_in_eight_in_whatever_order_they_come(count):
    forwards, backwards = (
        Holdout.for_calibration(Dataset.load(numbered(count)[::step]), taking("n", 1, 1, 1)) for step in (1, -1)
    )
    assert len(numbers(forwards.held)) == max(count // 8, 1)
    assert set(numbers(forwards.held)) == set(numbers(backwards.held))


def test_commands_that_draw_different_parts_of_one_file_set_the_same_tenth_aside():
    model, dataset = taking("n", 1, 1, 1), Dataset.load(numbered(2000))
    some, every = (Holdout.with_test(dataset, model, most, 1 << 20, None, validate=most > 500) for most in (500, 2000))
    few, tenth = (set(numbers(each.test.batches(Signature.of(model)))) for each in (some, every))
    assert 160 < len(tenth) < 240
    assert few == tenth & (few | set(numbers(some.fitting)))
    assert sorted([*tenth, *numbers(every.held), *numbers(every.fitting)]) == list(range(2000))
    assert len(numbers(every.held)) == -(-(2000 - len(tenth)) // 16)


def test_any_batch_beside_a_test_set_stands_for_all_of_the_data():
    holdout = Holdout.with_test(Dataset.load(numbered(1900)), taking("n", 1, 1, 1), 1024, 1 << 20, None)
    assert set(numbers(holdout.fitting[:1]) // 380) == set(range(5))


@pytest.mark.parametrize("labels", [np.eye(40), np.zeros((3, 4)), ["cat"] * 40, [[1], [2, 3]], {"boxes": []}, 7.5])
def test_calibration_ignores_labels_of_any_shape(labels):
    model, data = taking("n", 1, 1, 1), {"x": numbered(40), "labels": labels}
    for form in (data, lambda: [data], lambda: [(data["x"], labels)]):
        holdout = Holdout.for_calibration(Dataset.load(form), model)
        assert sorted(numbers(holdout.fitting + holdout.held)) == list(range(40))
        assert all(batch.labels is None for batch in holdout.fitting + holdout.held)


def test_a_worker_gets_the_data_without_its_labels_too(tmp_path):
    np.savez(tmp_path / "a.npz", x=numbered(4), labels=np.eye(4))
    dataset = pickle.loads(pickle.dumps(Dataset.load(tmp_path / "a.npz").without_labels()))
    assert [batch.labels for batch in dataset.batches(Signature.of(taking("n", 1, 1, 1)))] == [None]
