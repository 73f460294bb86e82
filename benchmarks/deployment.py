"""From a learned mapping to a vendor's own runtime: ResNet-20 with 10% of its weights' bits stuck, converted without data.

python benchmarks/deployment.py [--python PYTHON] [--pictures 1000] [TOOLCHAIN ...]

PYTHON has the packages that the scripts in compilers/ name. faqonnx has no part in the last steps: numpy forces the stuck
bits in the compiled file, and the vendor's runtime runs it.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from common import CASES, SHARED, heading, row
from onnx.numpy_helper import from_array, to_array

import faqonnx

CASE, WEIGHTS = CASES["ResNet-20"], 268_336
RATE, ROWS, COLUMNS = 0.1, 2048, 256  # 512 KiB, which holds each image
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class Toolchain:
    script: str
    packages: tuple[str, ...]
    section: str | None = None  # of an ELF image
    model: Path = CASE.model


TOOLCHAINS = {
    "openvino": Toolchain("openvino_ir.py", ("openvino",)),
    "ort": Toolchain("ort_format.py", ("onnxruntime",)),
    "c": Toolchain("compiled_c.py", ("emx-onnx-cgen",), ".rodata"),
    "litert": Toolchain(
        "litert.py", ("ai-edge-litert", "onnx2tf"), model=SHARED / "models/resnet20_cifar10.qoperator_u8.onnx"
    ),
}


def output_of(*command: object) -> str:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@dataclass(frozen=True)
class Vendor:
    """One toolchain at work in a folder. Nothing here uses faqonnx."""

    toolchain: Toolchain
    python: str
    folder: Path

    @property
    def command(self) -> list[str]:
        return [self.python, str(Path(__file__).resolve().parent / "compilers" / self.toolchain.script)]

    def versions(self) -> str:
        code = "import sys, importlib.metadata as m; print(', '.join(f'{p} {m.version(p)}' for p in sys.argv[1:]))"
        return output_of(self.python, "-c", code, *self.toolchain.packages).strip()

    def compile(self, model: Path) -> Path:
        image = self.folder / f"{model.stem}.bin"
        output_of(*self.command, "compile", model, image)
        return image

    def top1(self, image: Path, inputs: np.ndarray, labels: np.ndarray) -> float:
        np.save(self.folder / "inputs.npy", inputs)
        output_of(*self.command, "run", image, self.folder / "inputs.npy", self.folder / "logits.npy")
        return 100 * float(np.mean(np.load(self.folder / "logits.npy").argmax(1) == labels))

    def memory(self, image: Path) -> np.ndarray:
        """The part of the file that lies in the faulty memory. Writing to it changes the file."""
        content = np.memmap(image, np.uint8)
        if not self.toolchain.section:
            return content
        lines = map(str.split, output_of("objdump", "-h", image).splitlines())
        _, _, size, _, _, offset, _ = next(words for words in lines if self.toolchain.section in words)
        return content[int(offset, 16) :][: int(size, 16)]

    def weight_addresses(self, model: Path, image: Path) -> np.ndarray:
        """Find the weights without a mapping: flip bits in every weight, and see in which bytes just those bits flip.

        It is done twice, because other bytes can change from one compilation to the next.
        """
        is_weight = np.ones(len(self.memory(image)), bool)
        for flips in (0x55, 0x33):
            twin = onnx.load(model)
            for tensor in twin.graph.initializer:
                if len(tensor.dims) > 1:
                    tensor.CopyFrom(from_array(to_array(tensor) ^ flips, tensor.name))
            onnx.save(twin, self.folder / "twin.onnx")
            is_weight &= self.memory(image) ^ self.memory(self.compile(self.folder / "twin.onnx")) == flips
        if is_weight.sum() != WEIGHTS:
            raise SystemExit(f"{is_weight.sum():,} bytes of {image.name} follow its {WEIGHTS:,} weights.")
        return np.flatnonzero(is_weight)

    def force_stuck_bits(self, model: Path, image: Path, chip: Path) -> None:
        addresses, memory = self.weight_addresses(model, image), self.memory(image)
        with np.load(chip) as masks:
            stuck0, stuck1 = (masks[name].ravel()[addresses] for name in ("stuck0", "stuck1"))
        memory[addresses] = memory[addresses] & ~stuck0 | stuck1
        memory.flush()


def deploy(vendor: Vendor, inputs: np.ndarray, labels: np.ndarray, seed: int) -> None:
    """Print one row of the table."""
    mapping, chip, converted = (vendor.folder / name for name in ("npu.toml", "chip.npz", "converted.onnx"))
    original, section = vendor.toolchain.model, vendor.toolchain.section
    command = shlex.join(vendor.command) + " compile {model} {image}"
    learning = faqonnx.learn_mapping(original, command, mapping, section=section, weights_only=True)
    faqonnx.generate_faultmap(RATE, seed, rows=ROWS, columns=COLUMNS).save(chip)
    faqonnx.convert(original, chip, mapping=mapping).model.save(converted)

    images = {model: vendor.compile(model) for model in (original, converted)}
    verdicts = [
        faqonnx.gate(model, chip, mapping=mapping, image=image, section=section, compile=command).status
        for model, image in images.items()
    ]
    scores = [vendor.top1(images[original], inputs, labels)]
    for model, image in images.items():
        vendor.force_stuck_bits(model, image, chip)
        scores.append(vendor.top1(image, inputs, labels))
    size = sum(file.stat().st_size for file in vendor.folder.glob("npu.*"))
    row(
        vendor.versions(),
        learning.compilations,
        f"{size:,}",
        *(f"{score:.1f}" for score in scores),
        ", ".join(verdicts),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("toolchains", nargs="*", default=list(TOOLCHAINS), help=f"Any of {', '.join(TOOLCHAINS)}.")
    parser.add_argument("--python", default=sys.executable, help="The interpreter that has the vendors' packages.")
    parser.add_argument("--pictures", type=int, default=1000, help="How many test pictures to run.")
    parser.add_argument("--seed", type=int, default=0, help="The chip's seed.")
    parser.add_argument("--model", type=Path, help="Another 8-bit quantization of ResNet-20.")
    given = parser.parse_args()
    if unknown := set(given.toolchains) - set(TOOLCHAINS):
        parser.error(f"There is no toolchain {', '.join(sorted(unknown))}.")
    with np.load(CASE.test) as test:
        pictures, labels = test["images"][: given.pictures], test["labels"][: given.pictures]
    inputs = ((pictures / np.float32(255) - MEAN) / DEVIATION).transpose(0, 3, 1, 2)

    heading(
        "Toolchain", "Compilations", "Mapping, bytes", "Fault-free", "Unconverted", "Converted", "Gate before, after"
    )
    for name in given.toolchains:
        toolchain = replace(TOOLCHAINS[name], model=given.model) if given.model else TOOLCHAINS[name]
        with tempfile.TemporaryDirectory() as folder:
            deploy(Vendor(toolchain, given.python, Path(folder)), inputs, labels, given.seed)


if __name__ == "__main__":
    main()
