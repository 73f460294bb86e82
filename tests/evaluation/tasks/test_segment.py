import json

import numpy as np
import pytest
from builders import Graph, pictures, run
from PIL import Image

from faqonnx import InputError, convert, evaluate, gate, generate_faultmap

X = pictures(40) + np.random.default_rng(1).normal(size=(40, 3, 8, 8)).astype(np.float32) / 4
CLASSES = 5


def segmenter(seed=0, last=False, blur=0.0):
    graph = Graph(seed)
    weights = graph.dequantized(CLASSES, 3, 1, 1)
    scores = graph.Conv(graph.input("n", 3, 8, 8), weights, graph.floats(CLASSES) * np.float32(blur))
    return graph.model(graph.Transpose(scores, perm=[0, 2, 3, 1]) if last else scores)


def mean_iou(ours, truth):
    judged = truth != 255
    pairs = [(ours[judged] == each, truth[judged] == each) for each in range(CLASSES)]
    return np.mean([(one & other).sum() / (one | other).sum() for one, other in pairs if (one | other).any()])


@pytest.mark.parametrize("last", [False, True])
def test_the_figures_are_those_of_the_masks_wherever_the_classes_are(last):
    model, original = segmenter(last=last, blur=0.2), segmenter(last=last)
    ours, theirs = (run(each, X).argmax(3 if last else 1) for each in (model, original))
    result = evaluate(model, X, reference=original)
    assert result.task == "segment"
    assert 0.5 < result.agreement == pytest.approx((ours == theirs).mean()) != 1
    assert result.figures["miou"] == pytest.approx(mean_iou(ours, theirs))


def test_masks_are_labels_and_255_is_not_judged():
    model, original = segmenter(blur=0.2), segmenter()
    ours, theirs = (run(each, X).argmax(1) for each in (model, original))
    labels = theirs.astype(np.uint8)
    labels[:, 0], labels[:, 1, :3] = 255, 0
    figures = evaluate(model, {"x": X, "labels": labels}, reference=original).figures
    assert figures["miou"] == pytest.approx(mean_iou(ours, labels))
    assert figures["drop"] == pytest.approx(100 * (mean_iou(theirs, labels) - mean_iou(ours, labels)))
    assert "top1" not in figures


def test_masks_of_the_pictures_size_judge_a_smaller_output():
    labels = run(segmenter(), X).argmax(1).repeat(2, 1).repeat(2, 2)
    assert evaluate(segmenter(), {"x": X, "labels": labels}).figures["miou"] == 1


def test_the_gate_tells_a_working_segmenter_from_a_ruined_one():
    verdicts = []
    for rate in (0.001, 0.9):
        chip = generate_faultmap(rate, 0)
        converted = convert(segmenter(), chip).model
        verdicts.append(gate(converted, chip, data=X, reference=segmenter(), require="miou>=0.8").status)
    assert verdicts == ["passed", "failed"]


def test_an_original_that_sees_one_class_everywhere_judges_nothing():
    model = segmenter(blur=1000)
    with pytest.raises(InputError, match="nothing to lose"):
        gate(model, generate_faultmap(0, 0), data=X, reference=model, min_agreement=0.9)


def two_classes(last="Identity"):
    graph = Graph()
    scores = graph.Conv(graph.input("n", 3, 8, 8), graph.dequantized(2 if last == "Identity" else 1, 3, 1, 1))
    return graph.model(getattr(graph, last)(scores))


def with_masks(labels, model, **options):
    judged = {"data": {"x": X, "labels": labels}, "require": "miou>=0.7", "task": "segment"}
    return gate(model, generate_faultmap(0, 0), **judged, **options)


@pytest.mark.parametrize(("meaning", "other"), [("void", "object"), ("object", "void")])
def test_255_has_one_meaning_in_all_masks_and_a_guess_of_it_passes_no_model(meaning, other):
    labels = run(two_classes(), X).argmax(1).astype(np.uint8)
    if meaning == "void":  # every other picture has no object left
        labels[::2][labels[::2] == 1] = labels[:, :3] = 255
    else:
        labels *= 255
    assert evaluate(two_classes(), {"x": X, "labels": labels}).figures["miou"] == 1
    guessed = with_masks(labels, two_classes())
    assert (guessed.status, "--mask-255" in guessed.problems) == ("undecided", True)
    assert with_masks(labels, two_classes(), mask_255=meaning).passed
    assert not with_masks(labels, two_classes(), mask_255=other).passed


def test_a_meaning_of_255_that_can_have_no_effect_is_refused():
    with pytest.raises(InputError, match="has no masks"):
        evaluate(segmenter(), X, reference=segmenter(), mask_255="void")
    with pytest.raises(InputError, match="two classes"):
        with_masks(run(segmenter(), X).argmax(1), segmenter(), mask_255="object")


@pytest.mark.parametrize(("last", "status"), [("Sigmoid", "passed"), ("Abs", "undecided")])
def test_one_score_passes_a_model_only_if_its_threshold_is_known(last, status):
    model = two_classes(last)
    assert with_masks((run(model, X)[:, 0] > 0.5).astype(np.uint8), model).status == status


@pytest.mark.parametrize("key", ["do_reduce_labels", "reduce_labels"])
@pytest.mark.parametrize("form", ["folder", "arrays"])
def test_a_processor_that_reduces_labels_numbers_the_masks_from_one(tmp_path, key, form):
    pixels = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    masks = (
        run(segmenter(), (pixels.transpose(0, 3, 1, 2) / 255 - 0.5).astype(np.float32)).argmax(1).astype(np.uint8) + 1
    )
    masks[:, 0], masks[:, 1] = 0, 255
    for name, arrays in (("images", pixels), ("masks", masks)):
        (tmp_path / name).mkdir()
        for place, array in enumerate(arrays):
            Image.fromarray(array).save(tmp_path / name / f"{place}.png")
    (config := tmp_path / "config.json").write_text(json.dumps({"image_mean": 0.5, "image_std": 1, key: True}))
    data = tmp_path if form == "folder" else {"images": pixels, "labels": masks}
    assert evaluate(segmenter(), data, preprocess=config).figures["miou"] == 1
