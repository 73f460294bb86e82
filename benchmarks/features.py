"""Time the features beyond a classifier's conversion, as commands and as functions, at one size and at ten times that.

python benchmarks/features.py [--detector INT8.onnx] [--decoder MODEL.onnx] [--only WORD]

The detector takes pictures from 0 to 1, and the decoder has its tokenizer.json beside it.
"""

import argparse
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from common import CASES, FAQONNX, SHARED, heading, measure, row

import faqonnx

MODELS = ("ResNet-20", "MobileNetV2")  # with 0.3 and 3.5 million weights
SMALL = CASES["ResNet-20"]
COMPILE = shlex.join([sys.executable, str(Path(__file__).resolve().parent / "compilers/ort_format.py"), "compile"])
SIDE = 4096  # of the buffer that the logs describe


@dataclass(frozen=True)
class Call:
    """One command, and the function that does the same. The `options` are those of both."""

    command: list
    function: Callable[..., object]
    options: dict = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, model: Path, **options: object) -> "Call":
        return cls([name, model], lambda **given: getattr(faqonnx, name)(model, **given), options)

    def seconds(self, out: Path) -> tuple[float, float]:
        """Return the command's time and the function's."""
        flags = [
            [f"--{key.replace('_', '-')}", value][: 1 if value is True else 2] for key, value in self.options.items()
        ]
        emptied(out)
        seconds, _ = measure([*FAQONNX, *self.command, *(part for flag in flags for part in flag)], 1)
        emptied(out)
        start = time.perf_counter()
        self.function(**self.options)
        return seconds, time.perf_counter() - start


def emptied(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


Feature = tuple[str, tuple, Callable[..., Call]]  # its name, two sizes, and the call for a size


def on_models(folder: Path, out: Path) -> Iterator[Feature]:
    def chip(rate: float, **keys: int) -> Path:
        faqonnx.generate_faultmap(rate, 0, **keys).save(folder / "chip.npz", force=True)
        return folder / "chip.npz"

    def converting(rate: float, keys: dict, **options: object) -> Callable[[str], Call]:
        return lambda name: Call.of(
            "convert", CASES[name].model, faultmap=chip(rate, **keys), output=out / "out.onnx", **options
        )

    def learning(name: str) -> Call:
        model, keys = CASES[name].model, {"compile": COMPILE + " {model} {image}", "weights_only": True}
        keys |= {"output": out / "npu.toml"}
        return Call(["mapping", "learn", model], lambda **given: faqonnx.learn_mapping(model, **given), keys)

    def gating_image(name: str) -> Call:
        mapping, artifact, image = (folder / f"{name}.{end}" for end in ("toml", "onnx", "image"))
        faqonnx.learn_mapping(CASES[name].model, COMPILE + " {model} {image}", mapping, weights_only=True)
        on_chip = {"faultmap": chip(0.04, rows=2048, columns=2048), "mapping": mapping}
        faqonnx.convert(CASES[name].model, output=artifact, **on_chip)
        measure([*shlex.split(COMPILE), artifact, image], 1)
        return Call.of("gate", artifact, image=image, **on_chip)

    yield "convert, crossbar", MODELS, converting(0.1079, {"cell_bits": 2}, mapping="crossbar")
    yield "convert, secded", MODELS, converting(0.04, {"columns": 288}, mapping="secded")
    yield "convert --unknown-rate", MODELS, converting(0.04, {}, unknown_rate=0.001)
    yield "convert --protect-budget", MODELS, converting(0.04, {}, protect_budget="10%")
    yield "inspect --faultmap", MODELS, lambda name: Call.of("inspect", CASES[name].model, faultmap=chip(0.04))
    yield "mapping learn", MODELS, learning
    yield "gate --image", MODELS, gating_image


def on_data(folder: Path, out: Path, detector: Path | None, decoder: Path | None) -> Iterator[Feature]:
    faqonnx.generate_faultmap(0.001, 0).save(chip := folder / "few faults.npz")

    def cifar(count: int) -> dict:
        np.savez(folder / "data.npz", **{name: array[:count] for name, array in np.load(SMALL.test).items()})
        return {"data": folder / "data.npz", "preprocess": "imagenet"}

    def pictures(count: int) -> dict:
        emptied(folder / "pictures")
        for picture in sorted(CASES["ResNet-18"].test.glob("*.[jJ]*"))[:count]:
            shutil.copy(picture, folder / "pictures")
        return {"data": folder / "pictures", "preprocess": "unit"}

    def text(letters: int) -> dict:
        (folder / "text.txt").write_text((SHARED / "data/wikitext2_test.txt").read_text()[:letters])
        return {"data": folder / "text.txt"}

    def judging(model: Path, data: Callable[[int], dict], **options: object) -> Callable[[int], Call]:
        return lambda size: Call.of("evaluate", model, reference=model, faultmap=chip, **data(size), **options)

    def quantizing(count: int) -> Call:
        model = SHARED / "models/resnet20_cifar10.fp32.onnx"
        return Call.of("quantize", model, faultmap=chip, output=out / "out.onnx", **cifar(count))

    def injecting(precision: float) -> Call:
        keys = f"model = '{SMALL.model}'\ndata = '{SMALL.test}'\npreprocess = 'imagenet'\nsamples = 32\n"
        (config := folder / "campaign.toml").write_text(f"{keys}[[faults]]\nkind = 'weight'\nprecision = {precision}")
        return Call(["campaign", "run", config, "-o", out], lambda: faqonnx.run_campaign(config, out))

    yield "evaluate --unknown-rate, pictures", (1000, 10000), judging(SMALL.model, cifar, unknown_rate=0.001)
    yield "evaluate --task embed, pictures", (1000, 10000), judging(SMALL.model, cifar, task="embed")
    if detector:
        yield "evaluate a detector, pictures", (30, 300), judging(detector, pictures)
    if decoder:
        yield "evaluate a decoder, letters", (3000, 30000), judging(decoder, text)
    yield "quantize --faultmap, pictures", (100, 1000), quantizing
    yield "campaign run, precision", (0.005, 0.0005), injecting


def on_logs(folder: Path, out: Path) -> Iterator[Feature]:
    def importing(line: Callable[[int], str], heading: str = "", **options: object) -> Callable[[int], Call]:
        def call(count: int) -> Call:
            addresses = np.random.default_rng(0).choice(SIDE * SIDE // 4, count, replace=False) * 4
            (log := folder / "log.txt").write_text(heading + "".join(map(line, addresses.tolist())))
            keys, file = {"rows": SIDE, "columns": SIDE} | options, out / "chip.npz"
            command = ["faultmap", "import", log, "-o", file]
            return Call(command, lambda **given: faqonnx.import_faultmap(log, **given).save(file), keys)

        return call

    table = importing(
        lambda at: f"{at:#x},{at % 7},{at % 3 % 2},0.{6 + at % 3}\n", "address,bit,value,vdd\n", voltage="0.7"
    )
    yield "faultmap import --voltage, rows", (100_000, 1_000_000), table
    console = importing(lambda at: f"Mem error @ {at:#010x}: found FFFFFFFB, expected FFFFFFFF\n")
    yield "faultmap import, console lines", (100_000, 1_000_000), console


def main(folder: Path, given: argparse.Namespace) -> None:
    out = folder / "out"
    heading("Feature", "Size", "Command", "Function", "Ten times", "Command", "Function")
    features = [*on_logs(folder, out), *on_models(folder, out), *on_data(folder, out, given.detector, given.decoder)]
    for name, sizes, call in (feature for feature in features if given.only in feature[0]):
        cells = []
        for size in sizes:
            cells += [str(size), *call(size).seconds(out)]
        row(name, *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time the features at two sizes.")
    parser.add_argument("--detector", type=Path)
    parser.add_argument("--decoder", type=Path)
    parser.add_argument("--only", default="", help="time only the features whose names have this in them")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args())
