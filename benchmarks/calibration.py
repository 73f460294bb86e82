"""The time of a calibration, as a command and for each further chip of a fleet, beside another checkout's command.

python benchmarks/calibration.py OTHER_CHECKOUT [DETECTOR.onnx]

The other checkout runs with this Python's libraries. A detector is quantized, and takes pictures from 0 to 1.
"""

import sys
import tempfile
from pathlib import Path

from common import CASES, FAQONNX, heading, measure, row
from unseen import unseen

import faqonnx

PICTURES = CASES["ResNet-18"].calibration
FEW_CHIPS, MORE_CHIPS = 2, 6


def main(other: str, *detectors: str) -> None:
    models = {name: (CASES[name].model, "imagenet") for name in ("ResNet-18", "MobileNetV2")}
    models |= {"ResNet-50": (unseen("ResNet-50").int8, "imagenet")} | {
        Path(each).stem: (each, "unit") for each in detectors
    }
    heading("Model", "The other, seconds", "Seconds", "Ratio", "Each further chip, seconds", "Ratio", "Peak MB")
    for name, (model, preprocess) in models.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "faqonnx_cli").symlink_to(Path(other).resolve() / "cli")
            chips = [folder / f"chip{seed}.npz" for seed in range(MORE_CHIPS)]
            for seed, chip in enumerate(chips):
                faqonnx.generate_faultmap(0.1, seed).save(chip)
            convert = ["convert", model, "--faultmap", chips[0], "-o", folder / "out.onnx", "--force"]
            convert += ["--data", PICTURES, "--preprocess", preprocess]
            theirs, _ = measure(["env", "-C", folder, f"PYTHONPATH={Path(other).resolve()}", *FAQONNX, *convert], 1)
            ours, _ = measure([*FAQONNX, *convert], 2)
            fleet = [*FAQONNX, "fleet", model, "--calibration-data", PICTURES, "--preprocess", preprocess]
            (few, _), (more, peak) = (
                measure([*fleet, *chips[:count], "-o", folder / str(count)], 1) for count in (FEW_CHIPS, MORE_CHIPS)
            )
            further = (more - few) / (MORE_CHIPS - FEW_CHIPS)
            row(name, theirs, ours, ours / theirs, further, further / theirs, round(peak))


if __name__ == "__main__":
    main(*sys.argv[1:])
