"""Write transformers_pixels.npz: what transformers' own image processors make of two pictures.

It needs transformers and pillow, which the tests do not. The stored file is from transformers 5.27.
"""

import json
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

WITH_DEFAULTS = (
    "Beit Bit Blip ChineseCLIP CLIP ConditionalDetr ConvNext DeformableDetr DeiT Detr EfficientNet Levit MobileNetV1"
    " MobileNetV2 MobileViT PoolFormer Pvt RTDetr Segformer Siglip ViT"
)
WITH_KEYS = [
    ("ConvNext", {"size": {"shortest_edge": 224}}),
    ("Detr", {"size": {"shortest_edge": 30, "longest_edge": 35}}),
    ("DeiT", {"do_resize": False, "crop_size": {"height": 50, "width": 50}}),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 2 / 255, "include_top": False}),
]
GRID = 7  # rows and columns of each result that are kept, the first and the last among them


def main():
    noise = np.random.default_rng(0).integers(256, size=(45, 70, 3), dtype=np.uint8)
    cases, grids = [], []
    for name, keys in [*((name, {}) for name in WITH_DEFAULTS.split()), *WITH_KEYS]:
        processor = getattr(transformers, f"{name}ImageProcessorPil")(**keys)
        results = [
            processor(Image.fromarray(picture), return_tensors="np")["pixel_values"][0]
            for picture in (noise, noise.transpose(1, 0, 2))
        ]
        configs = [{"image_processor_type": f"{name}ImageProcessor", **keys}, json.loads(processor.to_json_string())]
        cases.append({"configs": configs, "sizes": [result.shape[1:] for result in results]})
        for result in results:
            rows, columns = (np.linspace(0, side - 1, GRID).astype(int) for side in result.shape[1:])
            grids.append(result[:, rows][:, :, columns])
    np.savez_compressed(
        Path(__file__).with_name("transformers_pixels.npz"),
        noise=noise,
        cases=json.dumps(cases),
        grids=np.float32(grids).reshape(len(cases), 2, 3, GRID, GRID),
    )


if __name__ == "__main__":
    main()
