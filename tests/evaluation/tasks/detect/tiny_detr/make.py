"""Write the files of this folder: a tiny DETR with seeded random weights, from transformers' own classes.

boxes.json has the boxes that transformers itself finds in the pictures, as COCO labels. This script needs torch,
transformers and pillow, which the test does not. The stored files are from transformers 5.27.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from PIL import Image

HERE = Path(__file__).parent
NAMES = ["ant", "bee", "cat"]
PICTURES, HEIGHT, WIDTH, SIDE = 24, 12, 16, 32  # the processor stretches each picture to a square


def detr(pixels):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", out_features=["stage2"]
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.DetrConfig(
        backbone_config=backbone,
        d_model=16,
        num_queries=6,
        id2label=dict(enumerate(NAMES)),
        attn_implementation="eager",
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
    )
    model = transformers.DetrForObjectDetection(config).eval()
    for weights in model.parameters():  # with the usual small weights, every query would give the same box
        if weights.ndim > 1:
            weights.normal_(0, 1.2 * weights[0].numel() ** -0.5)
    model.model.query_position_embeddings.weight.normal_(0, 2)
    # Centre and spread the logits, so that each class is found, and some queries find nothing.
    logits, head = model(pixels).logits.flatten(0, 1), model.class_labels_classifier
    gain = 2 / logits.std(0)
    head.weight *= gain[:, None]
    head.bias.copy_((head.bias - logits.mean(0)) * gain + torch.tensor([0, 0, 0, 2]))
    return model


def export(model, pixels):
    """onnxruntime folds the constants, which keeps the file small."""
    with tempfile.TemporaryDirectory() as folder:
        names = {"input_names": ["pixel_values"], "output_names": ["logits", "pred_boxes"]}
        torch.onnx.export(model, (pixels[:1],), f"{folder}/all.onnx", opset_version=17, dynamo=False, **names)
        onnx.utils.extract_model(f"{folder}/all.onnx", f"{folder}/head.onnx", *names.values())
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(HERE / "model.onnx")
        onnxruntime.InferenceSession(f"{folder}/head.onnx", options)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    patches = np.random.default_rng(0).integers(256, size=(2 * PICTURES, HEIGHT // 4, WIDTH // 4, 3), dtype=np.uint8)
    pictures = patches.repeat(4, 1).repeat(4, 2)
    np.savez_compressed(HERE / "pictures.npz", test=pictures[:PICTURES], calibration=pictures[PICTURES:])
    processor = transformers.DetrImageProcessorPil(size={"height": SIDE, "width": SIDE})
    processor.save_pretrained(HERE)
    pixels = processor(list(map(Image.fromarray, pictures[:PICTURES])), return_tensors="pt")["pixel_values"]
    model = detr(pixels)
    model.config.save_pretrained(HERE)
    found = processor.post_process_object_detection(model(pixels), 0.25, [(HEIGHT, WIDTH)] * PICTURES)
    labels = {
        "images": [{"id": at, "file_name": f"{at:02}.png", "width": WIDTH, "height": HEIGHT} for at in range(PICTURES)],
        "categories": [{"id": number + 1, "name": name} for number, name in enumerate(NAMES)],
        "annotations": [
            {"image_id": at, "category_id": kind + 1, "bbox": np.round([x, y, right - x, bottom - y], 3).tolist()}
            for at, boxes in enumerate(found)
            for kind, (x, y, right, bottom) in zip(
                boxes["labels"].tolist(), boxes["boxes"].numpy().clip(0, [WIDTH, HEIGHT] * 2).tolist(), strict=True
            )
        ],
    }
    (HERE / "boxes.json").write_text(json.dumps(labels) + "\n")
    export(model, pixels)


if __name__ == "__main__":
    main()
