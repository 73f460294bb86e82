"""Time every command and its Python function, on networks that nothing was tuned on.

Each time is compared with a floor: the least work that the job needs, as floors.py does it. With --short, only the rows
and columns of the table in docs/results.md are printed.

pip install ".[models]" transformers
python benchmarks/speed.py [--short] [VGG11 ResNet-50 ViT-B DistilBERT faultmaps growth]
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import floors
import numpy as np
from common import CASES, FAQONNX, heading, measure, row
from unseen import MAKERS, unseen

import faqonnx

CUTS = {"VGG11": "/features/features.3/MaxPool", "ResNet-50": "/layer1/layer1.2/Relu_2"}  # these get every command
SHORT = {  # the jobs that --short runs for each network
    "ResNet-50": (
        *("convert nearest", "convert", "evaluate", "gate", "gate with data"),
        *("quantize", "retrain", "fleet", "campaign run"),
    ),
    "ViT-B": ("convert",),
}
PARTS = [*MAKERS, "faultmaps", "growth"]
_LONG = 3  # seconds; what takes longer is timed once


@dataclass(frozen=True)
class Job:
    """One piece of work, as a command, as a Python function and as its floor."""

    name: str
    floor: tuple  # a function of floors.py, and its arguments
    command: list
    function: Callable[..., object]
    options: dict = field(default_factory=dict)  # of both the command and the function

    def report(self, input_name: str, output: Path, *, short: bool) -> None:
        """Time the job and print its row. A short row leaves out the Python function."""
        flags = [part for key, value in self.options.items() for part in (f"--{key.replace('_', '-')}", value)]
        floor, *arguments = self.floor
        command = best(lambda: measure([*FAQONNX, *self.command, *flags], 1), output)
        process = best(lambda: measure([sys.executable, floors.__file__, floor.__name__, *arguments], 1), output)
        passes = f" x {arguments[2]}" if floor is floors.run else ""
        cells = [f"`{self.name}`", input_name, floor.__name__ + passes, command, f"{command / process:.1f}"]
        if not short:
            function = best(lambda: self.function(**self.options), output)
            call = best(lambda: floor(*map(str, arguments)), output)
            cells += [function, f"{function / call:.1f}"]
        row(*cells)


def best(run: Callable[[], object], output: Path) -> float:
    times: list[float] = []
    while len(times) < 3 and sum(times) < _LONG:
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def chips(folder: Path, count: int, rate: float = 0.01, side: int = 256) -> list[Path]:
    paths = [folder / f"chip {side} {rate} {seed}.npz" for seed in range(count)]
    for seed, path in enumerate(paths):
        faqonnx.generate_faultmap(rate, seed, rows=side, columns=side).save(path, force=True)
    return paths


def campaign(folder: Path, model: Path, data: Path, faults: int, more: str = "") -> Path:
    keys = f"model = '{model}'\ndata = '{data}'\n{more}\n[[faults]]\nkind = 'weight'\ncount = {faults}\n"
    (folder / "campaign.toml").write_text(keys)
    return folder / "campaign.toml"


def model_jobs(name: str, folder: Path, out: Path) -> Iterator[Job]:
    case, lot, file, artifact = unseen(name), chips(folder, 4), out / "out.onnx", folder / "artifact.onnx"
    int8, on_chip, test = case.int8, {"faultmap": lot[0]}, {"data": case.test}
    faqonnx.convert(int8, lot[0], artifact, method="nearest", force=True)

    def job(title: str, floor: tuple, model: Path, **options: object) -> Job:
        command = title.split()[0]
        return Job(title, floor, [command, model], lambda **given: getattr(faqonnx, command)(model, **given), options)

    def run(passes: int, data: Path = case.test, model: Path = int8) -> tuple:
        return floors.run, model, data, passes

    yield job("convert nearest", (floors.load, int8, file), int8, method="nearest", output=file, **on_chip)
    yield job("convert", (floors.load, int8, file), int8, output=file, **on_chip)
    yield job("evaluate", run(2), artifact, reference=int8, **on_chip, **test)
    if name not in CUTS:
        return
    fitting = {"data": case.calibration, "output": file}
    yield job("convert calibrated", run(2, case.calibration), int8, **fitting, **on_chip)
    yield job("inspect", (floors.load, int8), int8, **on_chip)
    yield job("gate", (floors.load, artifact), artifact, **on_chip)
    yield job("gate with data", run(2), artifact, reference=int8, min_cosine=0, **on_chip, **test)
    yield job("quantize", (floors.quantize, case.float, case.calibration, file), case.float, **fitting)
    yield job("split", (floors.load, case.float, file), case.float, at=CUTS[name], output=out)
    yield job("harden", run(1, case.calibration, case.float), case.float, **fitting)
    training = floors.train, case.float, case.calibration
    yield job("retrain", training, int8, epochs=1, batch_size=16, start="original", **fitting, **on_chip)
    yield job(
        "bottleneck",
        training,
        case.float,
        at=CUTS[name],
        epochs=1,
        batch_size=16,
        speed=0.1,
        data=case.calibration,
        output=out,
    )
    command = ["sweep", int8, "--rates", 0.01]
    yield Job(
        "sweep",
        run(7),
        command,
        lambda **given: faqonnx.sweep(int8, rates=[0.01], **given),
        {"seeds": 2, "protect": ""} | test,
    )
    command = ["fleet", int8, *lot, "-o", out]
    yield Job(
        "fleet",
        run(9),
        command,
        lambda **given: faqonnx.fleet(int8, lot, folder=out, **given),
        {"min_cosine": 0} | test,
    )
    config = campaign(folder, int8, case.test, 24)
    yield Job(
        "campaign run", run(25), ["campaign", "run", config, "-o", out], lambda: faqonnx.run_campaign(config, out)
    )


def faultmap_jobs(side: int, folder: Path, out: Path) -> Iterator[Job]:
    (chip,), file, log = chips(folder, 1, 0.001, side), out / "chip.npz", folder / "log.csv"
    addresses = np.random.default_rng(0).choice(side * side, side * side // 125, replace=False)
    np.savetxt(log, np.c_[addresses, addresses % 8, addresses % 2], "%d", ",", header="address,bit,value", comments="")
    size, copy = {"rows": side, "columns": side}, (floors.arrays, chip, file)
    for name, arguments, function, options in (
        (
            "generate",
            [],
            lambda **given: faqonnx.generate_faultmap(**given).save(file),
            {"rate": 0.001, "seed": 0} | size,
        ),
        ("import", [log], lambda **given: faqonnx.import_faultmap(log, **given).save(file), size),
        ("merge", [chip, chip], lambda: faqonnx.merge_faultmaps([chip, chip]).save(file), {}),
    ):
        yield Job(f"faultmap {name}", copy, ["faultmap", name, *arguments, "-o", file], function, options)
    yield Job("faultmap show", copy[:2], ["faultmap", "show", chip], lambda: faqonnx.FaultMap.load(chip).to_json())


def growth(folder: Path, out: Path) -> None:
    """Whole commands at the usual size and at ten times that."""
    case, (chip,), data = CASES["ResNet-20"], chips(folder, 1), folder / "data.npz"

    def samples(count: int) -> list:
        np.savez(data, **{name: array[:count] for name, array in np.load(case.test).items()})
        return ["--data", data, "--preprocess", "imagenet"]

    def converting(name: str, method: str) -> list:
        return ["convert", unseen(name).int8, "--faultmap", chip, "--method", method, "-o", out / "out.onnx"]

    def injecting(faults: int) -> list:
        return [
            "campaign",
            "run",
            campaign(folder, case.model, case.test, faults, "preprocess = 'imagenet'\nsamples = 64"),
            "-o",
            out,
        ]

    heading("Command", "Size", "Seconds", "Peak MB", "Ten times", "Seconds", "Peak MB")
    for name, sizes, command in (
        ("convert nearest", ("VGG11", "ViT-B"), lambda name: converting(name, "nearest")),
        ("convert", ("VGG11", "ViT-B"), lambda name: converting(name, "balanced")),
        ("evaluate, samples", (1000, 10000), lambda count: ["evaluate", case.model, *samples(count)]),
        (
            "fleet, chips",
            (20, 200),
            lambda count: ["fleet", case.model, *chips(folder, count), *samples(200), "--max-drop", 50, "-o", out],
        ),
        ("campaign run, faults", (500, 5000), injecting),
    ):
        cells = []
        for size in sizes:
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            seconds, peak = measure([*FAQONNX, *command(size)], 1)
            cells += [size, seconds, round(peak)]
        row(f"`{name}`", *cells)


def main(parts: list[str], folder: Path, *, short: bool) -> None:
    out = folder / "out"
    if "growth" in parts:  # first, since a child's peak memory is never under this process's own
        growth(folder, out)
    if parts == ["growth"]:
        return
    of_function = () if short else ("Function, seconds", "Times the floor")
    heading("Command", "Input", "Floor", "Command, seconds", "Times the floor", *of_function)
    for name in filter(MAKERS.__contains__, parts):
        for job in model_jobs(name, folder, out):
            if not short or job.name in SHORT[name]:
                job.report(name, out, short=short)
    for side in (256, 4096) if "faultmaps" in parts else ():
        for job in faultmap_jobs(side, folder, out):
            job.report(f"{side} x {side}", out, short=short)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time the commands and their Python functions.")
    parser.add_argument("parts", nargs="*", help="the networks or tables to time; the default is all")
    parser.add_argument("--short", action="store_true", help="print only the table of docs/results.md")
    asked = parser.parse_args()
    known = list(SHORT) if asked.short else PARTS
    if unknown := [part for part in asked.parts if part not in known]:
        parser.error(f"cannot time {unknown[0]}. Choose from {', '.join(known)}.")
    with tempfile.TemporaryDirectory() as scratch:
        main(asked.parts or known, Path(scratch), short=asked.short)
