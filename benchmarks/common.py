"""What the benchmarks share: the networks and data in ../shared, and timing whole processes."""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

SHARED = Path(__file__).resolve().parents[2] / "shared"
RECIPES = Path(__file__).resolve().parents[1] / "models"
CACHE = Path(os.environ.get("FAQONNX_CACHE") or Path.home() / ".cache" / "faqonnx")
FAQONNX = [sys.executable, "-m", "faqonnx_cli"]


@dataclass(frozen=True)
class Case:
    model: Path
    test: Path
    calibration: Path


_CIFAR = SHARED / "data/cifar10_test.npz", SHARED / "data/cifar10_train_10k.npz"
_IMAGENET = SHARED / "data/imagenet_sample/test", SHARED / "data/imagenet_sample/calibration"
CASES = {
    "ResNet-20": Case(SHARED / "models/resnet20_cifar10.qdq.onnx", *_CIFAR),
    "ResNet-18": Case(SHARED / "models/resnet18_imagenet.qdq.onnx", *_IMAGENET),
    "MobileNetV2": Case(SHARED / "models/mobilenetv2_imagenet.qdq.onnx", *_IMAGENET),
}


def built(name: str, data: Path) -> tuple[Path, Path]:
    """A network of models/build.py, as float and int8."""
    subprocess.run([sys.executable, RECIPES / "build.py", name, "--data", data], check=True, stdout=subprocess.DEVNULL)
    return CACHE / f"{name}.onnx", CACHE / f"{name}.int8.onnx"


def measure(command: list[object], repeats: int = 5) -> tuple[float, float]:
    """The best wall time in seconds, and the peak memory in MB."""
    times, peaks = [], []
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        times.append(time.perf_counter() - start)
        peaks.append(usage.ru_maxrss * 1024 / 1e6)
        if status:
            raise SystemExit(f"{command} failed")
    return min(times), max(peaks)


def row(*cells: object) -> None:
    """One row of a Markdown table."""
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def heading(*names: str) -> None:
    row(*names)
    row(*["---"] * len(names))


def english() -> list[str]:
    """Sentences that every Python has, those of its language reference, in a fixed random order."""
    text = " ".join(" ".join(topics.values()).split())
    return (
        np.random.default_rng(0)
        .permutation(sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,]{30,250}\.", text))))
        .tolist()
    )
