"""transformers' DETR from its export to the gate. tiny_detr/make.py made it, and the labels are its own float boxes."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import faqonnx

STORED = Path(__file__).with_name("tiny_detr")
PREPROCESS = STORED / "preprocessor_config.json"
PICTURES = dict(np.load(STORED / "pictures.npz"))
CHIP = faqonnx.generate_faultmap(0.01, 0)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for number, picture in enumerate(PICTURES["test"]):
        Image.fromarray(picture).save(folder / f"{number:02}.png")
    return {"data": folder, "labels": STORED / "boxes.json", "preprocess": PREPROCESS}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The quantized model, with the config.json that proves its head beside it, and its conversion."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copy(STORED / "config.json", folder)
    quantized, converted = folder / "quantized.onnx", folder / "converted.onnx"
    faqonnx.quantize(STORED / "model.onnx", PICTURES["calibration"], quantized, preprocess=PREPROCESS)
    faqonnx.convert(quantized, CHIP, converted, data=PICTURES["calibration"], preprocess=PREPROCESS)
    return quantized, converted


def independent_maps(model):
    """Return mAP and mAP50 by Pillow, onnxruntime, numpy and pycocotools alone."""
    options, config = onnxruntime.SessionOptions(), json.loads(PREPROCESS.read_text())
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, results = onnxruntime.InferenceSession(model, options), []
    for number, picture in enumerate(map(Image.fromarray, PICTURES["test"])):
        resized = np.asarray(picture.resize((32, 32), Image.Resampling.BILINEAR))
        pixels = np.float32((resized / 255 - config["image_mean"]) / config["image_std"]).transpose(2, 0, 1)
        (logits,), (boxes,) = session.run(["logits", "pred_boxes"], {"pixel_values": pixels[None]})
        for scores, box in zip(np.exp(logits) / np.exp(logits).sum(1, keepdims=True), boxes, strict=True):
            start, end = ((box[:2] + side * box[2:]).clip(0, 1) * picture.size for side in (-0.5, 0.5))
            found = {"category_id": scores[:-1].argmax() + 1, "score": scores[:-1].max()}
            results += [found | {"image_id": number, "bbox": [*start, *end - start]}] * int(found["score"] >= 0.001)
    labels = COCO()
    labels.dataset = json.loads((STORED / "boxes.json").read_text()) | {"info": {}}
    for number, label in enumerate(labels.dataset["annotations"], 1):
        label |= {"id": number, "iscrowd": 0, "area": 1}
    labels.createIndex()
    evaluation = COCOeval(labels, labels.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[:2].tolist()


def test_the_float_model_gives_the_boxes_that_transformers_finds(labelled):
    result = faqonnx.evaluate(STORED / "model.onnx", **labelled)
    assert result.figures["map"] == pytest.approx(1)
    assert not result.scores.figures["map"].guess


def test_the_figures_on_the_chip_are_those_of_pycocotools(models, labelled):
    quantized, converted = models
    figures = faqonnx.evaluate(converted, faultmap=CHIP, reference=quantized, **labelled).figures
    assert [figures["map"], figures["map50"]] == pytest.approx(independent_maps(converted), abs=0.01)
    assert [figures["reference_map"], figures["reference_map50"]] == pytest.approx(
        independent_maps(quantized), abs=0.01
    )
    assert 0.3 < figures["map"] < 0.99  # a perfect score would compare nothing


def test_the_gate_passes_the_conversion_and_fails_the_original(models, labelled):
    quantized, converted = models
    options = {"reference": quantized, "require": "box_f1>=0.75", **labelled}
    assert faqonnx.gate(converted, CHIP, **options).status == "passed"
    assert faqonnx.evaluate(quantized, faultmap=CHIP, reference=quantized, **labelled).figures["box_f1"] < 0.75
    assert faqonnx.gate(quantized, CHIP, **options).status == "failed"
