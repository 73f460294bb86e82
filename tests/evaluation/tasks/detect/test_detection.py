"""Detectors are judged by their boxes, whatever their head."""

import io
import pickle
from contextlib import redirect_stdout

import numpy as np
import onnx
import pytest
from builders import Graph, pictures, run
from detectors import SIDE, replaying, with_nms
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import faqonnx
from faqonnx import InputError
from faqonnx.data.batches import Batch
from faqonnx.evaluation.options import TaskOptions
from faqonnx.evaluation.scores import Scores
from faqonnx.evaluation.tasks.choice import choose_task
from faqonnx.evaluation.tasks.detect.boxes import Boxes
from faqonnx.evaluation.tasks.detect.figures import share_of_boxes
from faqonnx.evaluation.tasks.detect.precision import Ranking
from faqonnx.evaluation.tasks.detect.truth import Truth
from faqonnx.evaluation.tasks.task import Example
from faqonnx.report.plots.boxes import boxes_plot

CORNERS = np.array([[4, 6, 20, 30], [30, 8, 60, 24], [24, 40, 44, 62]], np.float32)
CLASSES, SCORES = np.array([0, 2, 1]), np.array([0.9, 0.7, 0.5], np.float32)
CENTRED = np.hstack([(CORNERS[:, :2] + CORNERS[:, 2:]) / 2, CORNERS[:, 2:] - CORNERS[:, :2]])
CELLS = np.array([(x, y, stride) for stride in (8, 16, 32) for y, x in np.ndindex(SIDE // stride, SIDE // stride)])


def dense(count, objectness, found=3):
    """The three boxes, and a weaker duplicate of the first, among boxes of nothing."""
    random = np.random.default_rng(0)
    table = np.hstack([random.uniform(2, 60, (count, 2)), random.uniform(2, 20, (count, 2)), np.zeros((count, 4))])
    table[:, 5:] = random.uniform(0.1, 0.4, (count, 3)) if objectness else 0
    for row, box in enumerate([*range(found), 0][: found and found + 1]):
        score = SCORES[box] * (0.9 if row == found else 1)
        table[row] = [*CENTRED[box], score, *np.eye(3)[CLASSES[box]] * (1 if objectness else score)]
    return (table if objectness else np.delete(table, 4, 1)).astype(np.float32)


def yolox():
    table = dense(len(CELLS), objectness=True)
    table[:, :2], table[:, 2:4] = table[:, :2] / CELLS[:, 2:] - CELLS[:, :2], np.log(table[:, 2:4] / CELLS[:, 2:])
    return [table]


def detr(softmax):
    logits, boxes = np.full((30, 3 + softmax), -12, np.float32), dense(30, False)[:, :4] / SIDE
    logits[:, 3:] = 0
    logits[range(3), CLASSES] = np.log(SCORES / (1 - SCORES))
    return [logits, boxes]


def padded(*columns):
    return np.pad(np.column_stack(columns), ((0, 7), (0, 0)))


HEADS = {
    "yolov5": [dense(3 * len(CELLS), objectness=True)],
    "yolov5 with other anchors": [dense(50, objectness=True)],
    "yolox decoded": [dense(len(CELLS), objectness=True)],
    "yolov6": [np.insert(dense(len(CELLS), objectness=False), 4, 1, axis=1)],
    "ultralytics rt-detr": [
        np.maximum(np.delete(dense(41, False), 3, 0) / ([SIDE] * 4 + [1] * 3), [0] * 5 + [0.05] * 2)
    ],
    "yolov8": [dense(len(CELLS), objectness=False).T],
    "yolov8 transposed": [dense(len(CELLS), objectness=False)],
    "yolov8 in shares": [(dense(len(CELLS), objectness=False) / ([SIDE] * 4 + [1] * 3)).T],
    "yolox": yolox(),
    "end to end": [padded(CORNERS, SCORES, CLASSES)],
    "class before score": [padded(CORNERS, CLASSES, SCORES)],
    "detr": detr(softmax=True),
    "rt-detr": detr(softmax=False),
    "boxes and a table": [dense(len(CELLS), False)[:, 4:], dense(len(CELLS), False)[:, :4]],
    "scores first": [padded(SCORES)[:, 0], padded(CLASSES)[:, 0], padded(CORNERS)],
    "tensorflow": [padded(CORNERS[:, [1, 0, 3, 2]] / SIDE), padded(CLASSES)[:, 0], padded(SCORES)[:, 0], np.array([3])],
    "scores beside corners": [padded(CORNERS, SCORES), padded(CLASSES)[:, 0]],
}

TOLD = {"ultralytics rt-detr": "detect"}  # only its Concat shows it to be a detector, and these graphs have none


def repeated(outputs, count=4):
    return [np.repeat(output[None], count, 0).astype(np.float32) for output in outputs]


def labelled(pixels, classes=CLASSES, corners=CORNERS):
    return lambda: [(pixels, [{"boxes": corners, "labels": classes}] * len(pixels))]


def scores_of(ours, theirs, **options):
    model, pixels = replaying(*theirs)
    batch, named = (
        Batch({"x": pixels}, None, len(pixels)),
        [dict(zip("abcd", side, strict=False)) for side in (ours, theirs)],
    )
    scores = Scores(choose_task(Example(faqonnx.Model.load(model), batch, named[1], TaskOptions(**options))))
    scores.add(batch, named[0], scores.task.read(batch, named[1]))
    return scores


@pytest.mark.parametrize("head", HEADS)
def test_each_head_gives_the_boxes_that_were_put_in(head):
    model, pixels = replaying(*repeated(HEADS[head]))
    result = faqonnx.evaluate(model, labelled(pixels), reference=model, task=TOLD.get(head))
    assert result.task == "detect"
    assert not {"agreement", "cosine", "sqnr_db"} & result.figures.keys()
    assert [result.figures[name] for name in ("box_f1", "map", "drop")] == pytest.approx([1, 1, 0])
    found = result.scores.measurements["boxes"][0].above(0.25)
    np.testing.assert_allclose(found.corners, CORNERS, atol=1e-3)
    np.testing.assert_allclose(found.scores, SCORES, atol=1e-3)
    assert found.classes.tolist() == CLASSES.tolist()


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, 0])
def test_a_ruined_model_keeps_no_box(head, value):
    theirs = repeated(HEADS[head])
    scores = scores_of([np.full_like(output, value) for output in theirs], theirs, task=TOLD.get(head))
    assert scores.values["box_f1"] == 0
    assert scores.task.compare(scores.measurements).is_far


def test_a_layout_is_learned_from_the_first_picture_that_has_boxes():
    outputs = repeated(HEADS["class before score"])
    outputs[0][:2] = 0
    model, pixels = replaying(*outputs)
    result = faqonnx.evaluate(model, pixels, reference=model, batch_size=1)
    assert result.scores.measurements["counts"][:, 2].tolist() == [0, 0, 3, 3]
    assert result.scores.task.examples(result.scores.measurements)[0].original.classes.tolist() == CLASSES.tolist()


def test_boxes_may_begin_outside_the_picture():
    outputs = repeated([np.tile([-48, -48, 80, 80, 0.9, 1], (30, 1))])
    assert "head is yolov10," in scores_of(outputs, outputs).task.notes[0]


def test_lost_added_and_renamed_boxes_are_counted_and_drawn():
    theirs = repeated(HEADS["end to end"])
    ours = theirs[0].copy()
    ours[0, 1:] = 0
    ours[1, 0, 5] = 1
    ours[2, 3] = [0, 40, 10, 60, 0.3, 0]
    ours[3, :3, :4] += 1
    scores = pickle.loads(pickle.dumps(scores_of([ours], theirs)))
    assert scores.values == pytest.approx({"box_f1": 18 / 23, "box_recall": 9 / 12, "box_precision": 9 / 11})
    assert scores.task.changed({"a": ours}, {"a": theirs[0]}).tolist() == [True, True, True, False]
    assert [each.sample for each in scores.task.examples(scores.measurements)] == [0, 1, 2]
    assert boxes_plot(scores).axes[1].get_title("left") == "On the chip: 1 kept, 2 lost, 0 added"


def test_closeness_tells_apart_models_that_keep_every_box():
    theirs = repeated(HEADS["end to end"])
    sides = [scores_of([theirs[0] + np.float32([shift] * 4 + [0, 0])], theirs) for shift in (0, 0.1, 0.2)]
    exact, near, further = (each.task.compare(each.measurements).score for each in sides)
    assert exact == pytest.approx(1) and exact > near > further


@pytest.mark.parametrize("form", ["separate", "rows"])
def test_graphs_that_end_in_nms_give_any_number_of_boxes(form):
    model, data = with_nms(form), pictures(12)
    data[0] = 0
    expected = [len(run(model, picture[None])) for picture in data]
    result = faqonnx.evaluate(model, data, reference=model, batch_size=4)
    assert expected[0] == 0 and len(set(expected)) > 2
    assert result.scores.measurements["counts"].tolist() == [[count] * 3 for count in expected]


@pytest.mark.parametrize("form", ["separate", "rows"])
def test_faults_may_change_the_number_of_boxes(form, tmp_path):
    model, data = with_nms(form), pictures(6)
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "data.npy", data)
    hit = faqonnx.evaluate(
        model,
        data,
        reference=model,
        feature_faults={"kind": "feature", "bits": [31], "rate": 1.0, "trials": 1},
    )
    model.graph.initializer[0].raw_data = (-onnx.numpy_helper.to_array(model.graph.initializer[0])).tobytes()
    assert hit.scores.measurements["counts"][:, 1].tolist() == [len(run(model, picture[None])) for picture in data]

    (tmp_path / "campaign.toml").write_text(
        'model = "model.onnx"\ndata = "data.npy"\n[[faults]]\nkind = "weight"\nlayers = ["head"]\nbits = [31]\ncount = 9\n'
    )
    faqonnx.run_campaign(tmp_path / "campaign.toml", tmp_path / "results", workers=1)
    model, critical = with_nms(form), 0
    for fault in range(1, 9):
        replay = faqonnx.replay_fault(tmp_path / "results", fault)
        faulty, weights = with_nms(form), onnx.numpy_helper.to_array(model.graph.initializer[0]).copy()
        weights.flat[replay.fault.index] *= -1
        faulty.graph.initializer[0].raw_data = weights.tobytes()
        counts_differ = np.array([len(run(faulty, each[None])) != len(run(model, each[None])) for each in data])
        assert replay.as_recorded and (replay.outcomes.codes[counts_differ] == 2).all()
        critical += counts_differ.sum()
    assert critical


def test_letters_and_masks_are_not_taken_for_boxes():
    random = np.random.default_rng(0)
    for output in (random.dirichlet(np.ones(37), (4, 60)), np.eye(7)[random.integers(3, size=(4, 16, 16))] * 0.9):
        assert scores_of([output], [output]).task.name != "detect"


def test_an_original_with_nothing_to_lose_judges_nothing():
    empty = scores_of(*[repeated([dense(3 * len(CELLS), objectness=True, found=0)])] * 2)
    assert not empty.task.compare(empty.measurements).is_conclusive and not empty.figures
    with pytest.raises(InputError, match="finds no box"):
        model, pixels = replaying(*repeated([dense(3 * len(CELLS), objectness=True, found=0)]))
        faqonnx.evaluate(model, pixels, reference=model)
    model, pixels = replaying(*repeated(HEADS["yolov5"]))
    scores = faqonnx.evaluate(model, labelled(pixels, corners=CORNERS / 8), reference=model).scores
    with pytest.raises(InputError, match=r"mAP50 of 0\.0%"):
        scores.task.require_something_to_lose(scores.measurements)


def test_a_detector_that_cannot_be_read_is_left_to_the_users_metric():
    random = np.random.default_rng(0)
    model, pixels = replaying(random.normal(size=(4, 100)), random.normal(size=(4, 100, 4)))
    with pytest.raises(InputError, match=r"seems to be a detector.*--metric"):
        faqonnx.evaluate(model, pixels, reference=model)
    for task in (None, "detect"):
        result = faqonnx.evaluate(
            model, pixels, reference=model, task=task, metric=lambda ours, *_: {"first": ours[0][:, 0]}
        )
        assert result.figures["first"] == pytest.approx(pixels[:, 0, 0, 0].mean())


def test_a_classifier_ignores_the_boxes_of_its_pictures():
    graph = Graph()
    model = graph.model(graph.MatMul(graph.Flatten(graph.input("n", 3, 8, 8)), graph.floats(192, 6)))
    result = faqonnx.evaluate(model, labelled(pictures(4)), reference=model)
    assert (result.task, result.agreement, result.accuracy) == ("classify", 1, None)


def test_quantized_outputs_are_read_as_their_real_values():
    model, pixels = replaying(*repeated(HEADS["yolov8 in shares"]))
    output = model.graph.output[0]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1 / 255), "scale"))
    model.graph.node.append(onnx.helper.make_node("QuantizeLinear", [output.name, "scale"], ["codes"]))
    output.name, output.type.tensor_type.elem_type = "codes", onnx.TensorProto.UINT8
    found = faqonnx.evaluate(model, labelled(pixels)).scores.measurements["boxes"][0]
    np.testing.assert_allclose(found.corners, CORNERS, atol=0.25)


def test_coco_ids_are_matched_with_eighty_classes():
    model, pixels = replaying(*repeated([padded(CORNERS, SCORES, [0, 11, 79])]))
    result = faqonnx.evaluate(model, labelled(pixels, classes=[1, 13, 90]))
    assert result.figures["map"] == pytest.approx(1)
    assert "--label-numbering to-coco80" in result.scores.figures["map"].guess


def test_bounds_count_pictures_where_their_boxes_go_together():
    boxes = np.full(20, 10)
    perfect, scattered = share_of_boxes(boxes, boxes), share_of_boxes(boxes - 1, boxes)
    together = share_of_boxes(np.where(np.arange(20) < 2, 0, 10), boxes)
    assert perfect.bounds(0.95) == pytest.approx((0.05 ** (1 / 20), 1), abs=0.01)
    assert together.value == scattered.value == 0.9
    assert together.bounds(0.95)[0] < scattered.bounds(0.95)[0] < perfect.bounds(0.95)[0]


def coco_map(found, truths):
    def sized(box):
        return [*map(float, box[:2]), *map(float, box[2:] - box[:2])]

    labels = [
        {"image_id": picture, "category_id": int(kind), "bbox": sized(box), "iscrowd": int(crowd), "area": 50}
        for picture, truth in enumerate(truths)
        for box, kind, crowd in zip(truth.corners, truth.classes, truth.crowds, strict=True)
    ]
    results = [
        {"image_id": picture, "category_id": int(kind), "bbox": sized(box), "score": float(score)}
        for picture, boxes in enumerate(found)
        for box, score, kind in zip(*boxes, strict=True)
    ]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": picture} for picture in range(len(truths))],
        "categories": [{"id": kind} for kind in range(6)],
        "annotations": [label | {"id": place + 1} for place, label in enumerate(labels)],
    }
    with redirect_stdout(io.StringIO()):
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[:2]


def test_map_is_that_of_pycocotools_also_for_a_resample():
    random, found, truths = np.random.default_rng(0), [], []
    for count in random.integers(0, 6, 70):
        corners = np.tile(random.uniform(0, 40, (count, 2)), 2) + np.array([0, 0, 20, 20])
        label = {"boxes": corners, "labels": random.integers(0, 5, count), "iscrowd": random.random(count) < 0.15}
        truths.append(Truth.of(label, (SIDE, SIDE), "The data"))
        classes = np.where(
            random.random(3 * count) < 0.7, np.tile(label["labels"], 3), random.integers(0, 6, 3 * count)
        )
        moved = np.tile(corners, (3, 1)) + random.normal(0, 2, (3 * count, 4))
        found.append(Boxes(moved, -np.sort(-random.random(3 * count)), classes))
    ranking = Ranking(found, truths)
    for rows in (np.arange(70), random.integers(70, size=70), np.array([1, 1, 2])):
        expected = coco_map([found[row] for row in rows], [truths[row] for row in rows])
        np.testing.assert_allclose(ranking.mean_precisions(np.bincount(rows, minlength=70)), expected, atol=1e-9)
