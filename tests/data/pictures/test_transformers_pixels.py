"""Pictures get the values that transformers gives them. make_transformers_pixels.py stored those."""

import json
from pathlib import Path

import numpy as np
import pytest

from faqonnx import Dataset
from faqonnx.data.pictures.configs import DEFAULTS
from faqonnx.data.signature import Input, Signature

with np.load(Path(__file__).with_name("transformers_pixels.npz")) as stored:
    NOISE, CASES, GRIDS = stored["noise"], json.loads(stored["cases"].item()), stored["grids"]
NAMES = [case["configs"][0]["image_processor_type"].removesuffix("ImageProcessor") for case in CASES]
ANY_SIZE = Signature((Input("x", np.dtype(np.float32), (None, 3, None, None)),), one_by_one=False)


def test_every_processor_that_is_implemented_is_compared():
    assert set(NAMES) == DEFAULTS.keys()


@pytest.mark.parametrize(("case", "grids"), list(zip(CASES, GRIDS, strict=True)), ids=NAMES)
def test_a_config_gives_transformers_pixels_with_and_without_its_defaults(tmp_path, case, grids):
    for config in case["configs"]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        for picture, size, grid in zip((NOISE, NOISE.transpose(1, 0, 2)), case["sizes"], grids, strict=True):
            (batch,) = Dataset.load(picture[None], tmp_path / "config.json").batches(ANY_SIZE)
            (result,) = batch.inputs["x"]
            assert list(result.shape[1:]) == size
            rows, columns = (np.linspace(0, side - 1, grid.shape[1]).astype(int) for side in size)
            np.testing.assert_allclose(result[:, rows][:, :, columns], grid, atol=1e-5)
