"""SmolLM2-135M on faulty chips: perplexity over that of the stock int4 file on a healthy one, and the command's cost.

pip install onnxruntime-genai transformers torch, and export the model twice:

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -e cpu -p int4 -o INT4 \\
        --extra_options hf_token=false     # and with -p fp32 -o FLOAT
    python benchmarks/language.py INT4 FLOAT
"""

import sys
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
from common import FAQONNX, SHARED, heading, measure, row

import faqonnx
from faqonnx.data.text import Tokenizer

WINDOWS, TOKENS, SEEDS = 16, 256, range(2)
TEXT = ["--data", SHARED / "data/wikitext2_calibration.txt"]


def main(int4: Path, floats: Path, scratch: Path) -> None:
    stock, chip, output = int4 / "model.onnx", scratch / "chip.npz", scratch / "model.onnx"
    ids = Tokenizer(int4 / "tokenizer.json").encode((SHARED / "data/wikitext2_test.txt").read_text())
    test = {"input_ids": np.reshape(ids[: WINDOWS * TOKENS], (WINDOWS, TOKENS))}
    healthy = faqonnx.evaluate(stock, test).figures["perplexity"]
    from_float = ["quantize", floats / "model.onnx", "--block", 32, *TEXT]
    cases = [
        (0.01, "No data", ["convert", stock]),
        (0.04, "No data", ["convert", stock]),
        (0.04, "With text", ["convert", stock, *TEXT]),
        (0.04, "From float, with text", from_float),
        (0.1, "From float, with text", from_float),
    ]
    print(f"The stock file's perplexity is {healthy:.1f}.")
    heading("Stuck bits", "How", "Perplexity ratio", "Seconds", "Peak GB")
    for rate, how, command in cases:
        runs = []
        for seed in SEEDS:
            faqonnx.generate_faultmap(rate, seed).save(chip, force=True)
            seconds, peak = measure([*FAQONNX, *command, "--faultmap", chip, "-o", output, "--force"], 1)
            runs.append(
                (faqonnx.evaluate(output, test, faultmap=chip).figures["perplexity"] / healthy, seconds, peak / 1e3)
            )
        ratio, seconds, peak = map(mean, zip(*runs, strict=True))
        row(f"{rate:.0%}", how, f"{ratio:.3f}", round(seconds), peak)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(folder))
