"""A campaign's peak memory on 500 and on 5,000 ImageNet-sized pictures.

python benchmarks/campaign_memory.py
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import CASES, FAQONNX, heading, measure, row


def pictures() -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    base = random.standard_normal((10, 3, 224, 224), np.float32)
    while True:
        yield base * np.float32(random.random())


def main(folder: Path) -> None:
    heading("Pictures", "Peak MB")
    for samples in (500, 5000):
        keys = (
            f"model = '{CASES['ResNet-18'].model}'\ndata = '{Path(__file__).resolve()}:pictures'\nsamples = {samples}\n"
        )
        (folder / "campaign.toml").write_text(keys + "[[faults]]\nkind = 'weight'\nlayers = 'last:2'\ncount = 2\n")
        command = ["campaign", "run", folder / "campaign.toml", "-o", folder / str(samples), "--workers", 1]
        row(samples, round(measure([*FAQONNX, *command], 1)[1]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
