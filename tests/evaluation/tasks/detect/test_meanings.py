"""A detector passes only if its head and its labels' classes are known, and all of its outputs are judged."""

import json
import re

import numpy as np
import onnx
import pytest
from builders import Graph
from PIL import Image

import faqonnx
from faqonnx import InputError

SIDE, CELLS, NAMES = 64, 84, ["red", "green", "blue"]
ULTRALYTICS = {"task": "detect", "names": str(dict(enumerate(NAMES)))}
HEALTHY = faqonnx.generate_faultmap(0, 0)
CENTRES = np.float32(
    [
        [(x + 0.5) * step, (y + 0.5) * step, step, step]
        for step in (8, 16, 32)
        for y, x in np.ndindex(*[SIDE // step] * 2)
    ]
)
TO_CORNERS = np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])


def detector(kind="yolov8", *, metadata=None, found=(1, 1, 1), mask=1, int8=False, nested=False):
    """A model that finds the squares of each colour that `found` keeps. `mask` is the sign of its prototypes."""
    graph = Graph()
    x = graph.input(*[1] * (kind != "no batch axis"), 3, SIDE, SIDE, dtype=np.int8 if int8 else np.float32)
    x = graph.DequantizeLinear(x, np.float32(1 / 255), np.int8(-128)) if int8 else x
    cells = graph.AveragePool(graph.Reshape(x, np.array([1, 3, SIDE, SIDE])), kernel_shape=[8, 8], strides=[8, 8])

    def layer(weights, bias):
        codes = np.int8(weights).reshape(-1, 3, 1, 1)
        return graph.Conv(cells, graph.DequantizeLinear(codes, np.float32(0.1)), np.float32([bias] * len(codes)))

    def per_cell(planes):
        return graph.Pad(graph.Reshape(planes, np.array([1, -1, 64])), np.array([0, 0, 0, 0, 0, CELLS - 64]))

    scores, outputs = per_cell(graph.Sigmoid(layer(np.diag(found) * 120, -6))), {}
    if kind in ("no batch axis", "sizes"):
        best, rows = graph.TopK(graph.ReduceMax(scores, np.array([0, 1]), keepdims=0), np.array([5]), outputs=2)
        boxes = graph.Gather(CENTRES @ TO_CORNERS, rows)
        if kind == "sizes":
            sizes = graph.Cast(graph.input(1, 2, dtype=np.int64, name="orig_target_sizes"), to=1)
            boxes = graph.Mul(graph.Div(boxes, np.float32(SIDE)), graph.Tile(sizes, np.array([1, 2])))
        classes = graph.ArgMax(graph.Squeeze(graph.Gather(scores, rows, axis=2), np.array([0])), keepdims=0)
        outputs = {"labels": graph.Cast(classes, to=1), "boxes": boxes, "scores": best}
    else:
        parts = [CENTRES.T[None], graph.Abs(scores) if kind == "unproved" else scores]
        if kind == "angle":
            parts.append(per_cell(layer([[0, 0, 0]], 0.5)))
            parts = [graph.Concat(*parts[:2], axis=1), parts[2]] if nested else parts
        if kind == "masks":
            parts.append(per_cell(layer([[10, 10, 10]] * 2, -0.5)))
        outputs["output0"] = graph.Concat(*parts, axis=1)
        if kind == "masks":
            outputs["output1"] = layer([[10 * mask] * 3] * 2, 0)
        if kind == "further output":
            outputs["depth"] = graph.Flatten(layer([[1, 2, 3]], 0))
    graph.nodes += [onnx.helper.make_node("Identity", [source], [name]) for name, source in outputs.items()]
    model = graph.model(*outputs)
    onnx.helper.set_model_props(model, metadata or {})
    return model


@pytest.fixture(scope="module")
def squares():
    """Pictures with a square of each colour, and each square's column and row."""
    random = np.random.default_rng(0)
    places = np.array([np.divmod(random.choice(64, 3, replace=False), 8) for _ in range(12)]).transpose(0, 2, 1)
    pictures = np.zeros((12, 8, 8, 3), np.uint8)
    for picture, cells in zip(pictures, places, strict=True):
        picture[cells[:, 1], cells[:, 0], range(3)] = 255
    return pictures.repeat(8, 1).repeat(8, 2), places


@pytest.fixture
def folder(squares, tmp_path):
    (tmp_path / "images").mkdir()
    for number, picture in enumerate(squares[0]):
        Image.fromarray(picture).save(tmp_path / "images" / f"{number}.png")
    return tmp_path / "images"


def coco(folder, places, ids):
    content = {
        "images": [
            {"id": each, "file_name": f"{each}.png", "width": SIDE, "height": SIDE} for each in range(len(places))
        ],
        "categories": [{"id": number, "name": name.title()} for number, name in zip(ids, NAMES, strict=True)],
        "annotations": [
            {"image_id": picture, "category_id": number, "bbox": [8 * x, 8 * y, 8, 8]}
            for picture, cells in enumerate(places.tolist())
            for number, (x, y) in zip(ids, cells, strict=True)
        ],
    }
    (folder.parent / "boxes.json").write_text(json.dumps(content))
    return folder.parent / "boxes.json"


def yolo(folder, places, ids):
    (folder.parent / "labels").mkdir()
    for picture, cells in enumerate((places + 0.5) / 8):
        lines = [f"{number} {x} {y} 0.125 0.125" for number, (x, y) in zip(ids, cells, strict=True)]
        (folder.parent / "labels" / f"{picture}.txt").write_text("\n".join(lines))


def gate(model, reference, data, **options):
    """Return whether it passes, and what keeps it from that."""
    options = {"require": "box_f1>=0.9", "preprocess": "unit", "confidence": 0} | options
    result = faqonnx.gate(model, HEALTHY, reference=reference, data=data, **options)
    return result.status, " ".join(check.problem for check in result.checks)


@pytest.mark.parametrize(
    ("kind", "metadata"), [("yolov8", None), ("unproved", ULTRALYTICS), ("no batch axis", None), ("sizes", None)]
)
def test_a_head_that_the_graph_or_the_metadata_proves_needs_no_option(kind, metadata, folder, squares):
    good, damaged = (detector(kind, metadata=metadata, found=found) for found in ((1, 1, 1), (1, 0, 1)))
    assert gate(good, good, folder)[0] == "passed"
    assert gate(damaged, good, folder)[0] == "failed"
    labels = coco(folder, squares[1], (1, 2, 3))
    assert faqonnx.evaluate(good, folder, preprocess="unit", labels=labels).figures["map"] == pytest.approx(1)


def test_a_guessed_head_fails_models_and_passes_none_until_it_is_stated(squares):
    good, data = detector("unproved"), squares[0]
    assert gate(detector("unproved", found=(0, 0, 0)), good, data)[0] == "failed"
    status, problem = gate(good, good, data)
    assert status not in ("passed", "failed")
    assert gate(good, good, data, head=re.search(r"--head ([\w-]+)", problem)[1])[0] == "passed"


@pytest.mark.parametrize(
    "head", ["yolov5", "yolov10", "detr", "boxes", "yolov8-seg", "yolov8-shares", "yolov8-corners"]
)
def test_a_head_that_contradicts_the_outputs_is_an_error(head, squares):
    with pytest.raises(InputError, match=r"contradicts.*They fit --head yolov8:"):
        gate(detector(), detector(), squares[0], head=head)


@pytest.mark.parametrize("head", [None, "yolov8"])
@pytest.mark.parametrize("metadata", [None, ULTRALYTICS | {"task": "obb"}])
@pytest.mark.parametrize("nested", [False, True])
def test_an_angle_is_not_taken_for_a_score(head, metadata, nested, squares):
    good, blind = (detector("angle", metadata=metadata, nested=nested, found=found) for found in ((1, 1, 1), (0, 0, 0)))
    with pytest.raises(InputError, match="--metric"):
        gate(blind, good, squares[0], head=head)


def test_one_stride_does_not_stand_for_all(squares):
    graph = Graph()
    x, outputs = graph.input(1, 3, SIDE, SIDE), []
    for stride in (8, 16, 32):
        cells = graph.AveragePool(x, kernel_shape=[stride] * 2, strides=[stride] * 2)
        for width in (1, 1, 4):
            outputs.append(graph.Reshape(graph.Sigmoid(graph.conv(cells, 3, width, 1)), np.array([1, -1, width])))
    with pytest.raises(InputError, match="seems to be a detector"):
        faqonnx.evaluate(graph.model(*outputs), squares[0], reference=graph.model(*outputs), preprocess="unit")


def test_a_layer_that_feeds_only_an_unread_output_is_not_passed(squares):
    model = detector("further output")
    assert gate(model, model, squares[0])[0] not in ("passed", "failed")


@pytest.mark.parametrize("metadata", [None, ULTRALYTICS | {"task": "segment"}])
def test_a_segmenting_yolo_passes_only_with_its_masks(metadata, squares):
    good, inverted = (detector("masks", metadata=metadata, mask=mask) for mask in (1, -1))
    status, problem = gate(inverted, good, squares[0])
    assert status not in ("passed", "failed") and "mask_f1" in problem
    assert gate(inverted, good, squares[0], require="mask_f1>=0.9")[0] == "failed"
    assert gate(good, good, squares[0], require="mask_f1>=0.9")[0] == "passed"


def test_a_config_beside_the_original_tells_softmax_from_sigmoid(squares, tmp_path):
    graph = Graph()
    level = graph.ReduceMean(graph.input(1, 3, SIDE, SIDE))
    logits = np.float32([[[5, 0, 0]] + [[-5, -5, 5]] * 29])
    for name, table in {"logits": logits, "pred_boxes": np.float32([[[0.5, 0.5, 0.2, 0.2]] * 30])}.items():
        graph.nodes.append(onnx.helper.make_node("Add", [graph.Squeeze(level), graph.stored(table)], [name]))
    onnx.save(model := graph.model("logits", "pred_boxes"), tmp_path / "model.onnx")

    def doubt():
        result = faqonnx.evaluate(model, squares[0], reference=tmp_path / "model.onnx", preprocess="unit")
        assert result.scores.measurements["counts"][:, 2].tolist() == [1] * 12
        return result.scores.figures["box_f1"].guess

    assert "--head detr" in doubt()
    (tmp_path / "config.json").write_text('{"id2label": {"0": "cat", "1": "dog"}}')
    assert not doubt()


@pytest.mark.parametrize("form", ["coco", "data.yaml", "classes.txt"])
@pytest.mark.parametrize("named_by", ["metadata", "classes"])
def test_labels_go_by_their_names(form, named_by, folder, squares):
    options = {"labels": coco(folder, squares[1], (2, 1, 0))} if form == "coco" else {}
    if form != "coco":
        yolo(folder, squares[1], (2, 1, 0))
        (folder.parent / form).write_text(
            "names: [blue, green, red]" if form == "data.yaml" else "Blue\r\ngreen\r\nred"
        )
    if named_by == "classes":
        options["classes"] = folder.parent / "ours.txt"
        options["classes"].write_text("\n".join(NAMES))
    metadata = ULTRALYTICS if named_by == "metadata" else None
    good, damaged = (detector(metadata=metadata, found=found) for found in ((1, 1, 1), (0, 1, 0)))
    result = faqonnx.evaluate(damaged, folder, reference=good, preprocess="unit", **options)
    assert result.figures["drop"] == pytest.approx(200 / 3, abs=5)  # a box that scores nearly nothing may still hit
    assert gate(good, good, folder, require="drop<=1", **options)[0] == "passed"


def test_a_guessed_numbering_passes_no_model_until_it_is_stated(folder, squares):
    model, options = detector(), {"labels": coco(folder, squares[1], (3, 5, 9)), "require": "drop<=1"}
    status, problem = gate(model, model, folder, **options)
    assert status not in ("passed", "failed") and "--label-numbering ordered" in problem
    assert gate(model, model, folder, label_numbering="ordered", **options)[0] == "passed"


@pytest.mark.parametrize("stated", [None, "same"])
def test_labels_in_another_order_pass_no_model(stated, folder, squares):
    yolo(folder, squares[1], (2, 1, 0))
    status, problem = gate(detector(found=(0, 1, 0)), detector(), folder, require="drop<=6", label_numbering=stated)
    assert status != "passed" and "class order" in problem


def test_x_and_y_are_exchanged_only_by_the_head(folder, squares):
    yolo(folder, squares[1][..., ::-1], (0, 1, 2))
    with pytest.raises(InputError, match="--head yolov8-yx"):
        gate(detector(), detector(), folder, require="map>=0.9")
    assert gate(detector(), detector(), folder, require="map>=0.9", head="yolov8-yx")[0] == "passed"


@pytest.mark.parametrize("preprocess", ["raw", "unit", "letterbox"])
def test_an_int8_input_takes_pictures(preprocess, squares):
    result = faqonnx.evaluate(detector(int8=True), squares[0], reference=detector(int8=True), preprocess=preprocess)
    assert result.scores.measurements["counts"].tolist() == [[3, 3, 3]] * 12


@pytest.mark.parametrize(
    ("kind", "options"),
    [("sizes", {"nms_iou": 0.45}), ("yolov8", {"label_numbering": "same"}), ("yolov8", {"head": "yolov8-pixels"})],
)
def test_an_option_without_effect_is_an_error(kind, options, squares):
    with pytest.raises(InputError, match="no effect"):
        gate(detector(kind), detector(kind), squares[0], **options)


def test_keypoints_are_not_taken_for_an_outline(folder, squares):
    yolo(folder, squares[1], (0, 1, 2))
    (folder.parent / "labels" / "0.txt").write_text("0 0.5 0.5 0.2 0.2 0.48 0.47 0.53 0.55")
    with pytest.raises(InputError, match="keypoints"):
        faqonnx.evaluate(detector(), folder, preprocess="unit")
