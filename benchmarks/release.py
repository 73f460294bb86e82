"""`fleet` beside `convert` and `gate` in a loop.

python benchmarks/release.py
"""

import tempfile
from pathlib import Path

from common import CASES, FAQONNX, heading, measure, row

import faqonnx
from faqonnx.demo.run import MODEL, TEST_DATA

CHIPS = 24


def chips(folder: Path, count: int, rate: float) -> list[Path]:
    folder.mkdir()
    for seed in range(count):
        faqonnx.generate_faultmap(rate, seed).save(folder / f"{seed}.npz")
    return sorted(folder.iterdir())


def main(folder: Path) -> None:
    maps, out = chips(folder / "chips", CHIPS, 0.04), folder / "out.onnx"
    heading("Job", "Seconds", "Beside", "Its seconds", "Ratio")
    case = CASES["ResNet-20"]
    judged = ["--data", case.test, "--preprocess", "imagenet", "--max-drop", 1]
    ours = measure([*FAQONNX, "fleet", case.model, *maps, *judged, "-o", folder / "lot"], 1)[0] / CHIPS
    loop = measure([*FAQONNX, "convert", case.model, "--faultmap", maps[0], "-o", out, "--force"], 1)[0]
    loop += measure([*FAQONNX, "gate", out, "--faultmap", maps[0], "--reference", case.model, *judged], 1)[0]
    row(f"`fleet`, per chip of {CHIPS}, ResNet-20 on 10,000 pictures", ours, "`convert` and `gate`", loop, ours / loop)

    print()
    heading("Chips, on the demo's model", "Seconds", "Peak MB of the largest process")
    for count in (100, 1000):
        command = [
            "fleet",
            MODEL,
            chips(folder / f"chips{count}", count, 0.02)[0].parent,
            "--data",
            TEST_DATA,
            "--max-drop",
            1,
        ]
        seconds, peak = measure([*FAQONNX, *command, "-o", folder / f"lot{count}"], 1)
        row(count, seconds, round(peak))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
