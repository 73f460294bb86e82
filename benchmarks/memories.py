"""Top-1 points lost in other memories than plain stuck bits, and with a small fault-free one.

python benchmarks/memories.py crossbar|ecc|unknown|budget [MODEL ...]
"""

import sys
from collections.abc import Callable
from functools import cached_property
from statistics import mean

import numpy as np
from common import CASES, heading, row

import faqonnx
from faqonnx.base.selection import literal_pattern
from faqonnx.data.signature import Signature

CIFAR_SAMPLES = 256
STUCK_CELLS = 0.0904 + 0.0175


class Subject:
    """A network with its test pictures in memory."""

    def __init__(self, name: str) -> None:
        self.name, self.case = name, CASES[name]
        self.model = faqonnx.Model.load(self.case.model)
        self.test = faqonnx.Dataset.load(self.case.test, "imagenet").portable(Signature.of(self.model), False)
        self.healthy = faqonnx.evaluate(self.model, self.test).accuracy

    @cached_property
    def calibration(self) -> dict[str, object]:
        path = self.case.calibration
        return {
            "data": {"images": np.load(path)["images"][:CIFAR_SAMPLES]} if path.is_file() else path,
            "preprocess": "imagenet",
        }

    def converted(self, chip: faqonnx.FaultMap, **options: object) -> faqonnx.Model:
        return faqonnx.convert(self.model, chip, fidelity=False, **options).model

    def lost(self, model: faqonnx.Model, chip: faqonnx.FaultMap, **options: object) -> float:
        found = faqonnx.evaluate(model, self.test, faultmap=chip, **options)
        return 100 * (self.healthy - mean([draw["top1"] for draw in found.draws] or [found.accuracy]))

    def mean_lost(self, chips: list[faqonnx.FaultMap], **options: object) -> float:
        return mean(self.lost(self.converted(chip, **options), chip) for chip in chips)


def crossbar(subjects: list[Subject]) -> None:
    heading("Model", "nearest", "balanced", "calibrated")
    chips = [faqonnx.generate_faultmap(STUCK_CELLS, seed, cell_bits=2) for seed in range(5)]
    for each in subjects:
        methods = {"method": "nearest"}, {}, each.calibration
        row(each.name, *(each.mean_lost(chips, mapping="crossbar", **options) for options in methods))


def ecc(subjects: list[Subject]) -> None:
    heading(
        "Model",
        "Rate",
        *(f"{how}{more}" for how in ("Unconverted", "nearest", "balanced") for more in ("", " with ECC")),
    )
    for each in subjects:
        for rate in (0.01, 0.04, 0.1):
            chips, mappings = (
                [faqonnx.generate_faultmap(rate, seed, columns=288) for seed in range(3)],
                ("linear", "secded"),
            )
            unconverted = [mean(each.lost(each.model, chip, mapping=mapping) for chip in chips) for mapping in mappings]
            converted = [
                each.mean_lost(chips, method=how, mapping=at) for how in ("nearest", "balanced") for at in mappings
            ]
            row(each.name, f"{rate:.0%}", *unconverted, *converted)


def unknown(subjects: list[Subject]) -> None:
    rates = (0, 0.0005, 0.002, 0.005)
    heading("Model", "Known", *(f"{rate:.2%} unknown" for rate in rates))
    for each in subjects:
        for known in (0.04, 0.1):
            model = each.converted(chip := faqonnx.generate_faultmap(known, 0))
            allowing = (
                each.lost(each.converted(chip, unknown_rate=rate), chip, unknown_rate=rate) for rate in rates[1:]
            )
            row(each.name, f"{known:.0%}", *(each.lost(model, chip, unknown_rate=rate) for rate in rates))
            row("Allowing for them", "", "", *allowing)


def budget(subjects: list[Subject]) -> None:
    """The budget is what the first and the last layer take, and then a tenth of the weights."""
    heading("Model", "Rate", "Bytes", "Nothing", "first,last", "Smallest first", "Largest first", "By harm")
    for each in subjects:
        rate = 0.2 if each.name == "ResNet-20" else 0.1
        chips, layers = [faqonnx.generate_faultmap(rate, seed) for seed in range(3)], faqonnx.inspect(each.model).layers
        plain = [each.mean_lost(chips, protect=patterns) for patterns in ((), "first,last")]
        for room in (layers[0].bytes + layers[-1].bytes, sum(layer.bytes for layer in layers) // 10):
            by_size = (
                _filling(room, sorted(layers, key=lambda layer: layer.bytes, reverse=down)) for down in (False, True)
            )
            others = [each.mean_lost(chips, protect=names) for names in by_size]
            row(each.name, f"{rate:.0%}", f"{room:,}", *plain, *others, each.mean_lost(chips, protect_budget=room))


def _filling(room: int, layers: list) -> list[str]:
    names = []
    for layer in layers:
        if layer.bytes <= room:
            names, room = [*names, literal_pattern(layer.name)], room - layer.bytes
    return names


if __name__ == "__main__":
    tables: dict[str, Callable[[list[Subject]], None]] = {
        each.__name__: each for each in (crossbar, ecc, unknown, budget)
    }
    tables[sys.argv[1]]([Subject(name) for name in sys.argv[2:] or CASES])
