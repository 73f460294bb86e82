"""What each tuned constant of the conversion is worth: the dB of output accuracy that are gained or lost without it.

    python benchmarks/ablation.py LOG [--decoder INT4] [--chips 0 1 2] [--only PATTERN]

Each variant is converted for the same chips as the baseline, and compared with the original on samples of the
calibration data that it was not fitted on. Runs are appended to LOG, and those that it holds are not repeated.
INT4 is SmolLM2, exported as benchmarks/language.py says.
"""

import argparse
import json
import re
import time
from collections import defaultdict
from contextlib import nullcontext
from functools import cache
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
from common import CASES, SHARED, heading, row

import faqonnx
from faqonnx.base.machine import use_one_core
from faqonnx.data.signature import Signature
from faqonnx.data.text import Tokenizer

RATES = {"ResNet-20": 0.2, "ResNet-18": 0.1, "MobileNetV2": 0.04, "SmolLM2": 0.04}
BLOCKS, TOKENS = 2, 256  # of SmolLM2's 30 blocks, and in each window of text
BALANCED, CALIBRATED = ([(name, method) for name in CASES] for method in ("balanced", "calibrated"))
TEXT = [("SmolLM2", "calibrated")]
PICTURES = BALANCED + CALIBRATED

# The constant under faqonnx.conversion, the value that switches it off, and the runs that it touches.
VARIANTS = {
    "statistics.positions._SMALL_MAP": (0, CALIBRATED),
    "statistics.streams._INPUTS_PER_SAMPLE": (np.inf, CALIBRATED[1:]),
    "statistics.covariance._OUTLIER_NORM": (1e9, TEXT),
    "methods.gains._RESPONSE_RANGE": ((1, 1), BALANCED),
    "methods.solver._TEMPLATE_SHARE": (0, PICTURES),
    "methods.gains._STEPS": (np.ones(1, np.float32), PICTURES),
    "transforms.importance._EVEN_SHARE_OF_BLOCKS": (1e6, TEXT),
    "transforms.importance._LEAST_ENERGY": (1e6, TEXT),
    "transforms.assignment._MAX_PASSES": (1, PICTURES),
    "methods.gains._LARGE_WEIGHTS": (0, PICTURES),
    "methods.gains._PLAIN_GAINS": (np.ones(1, np.float32), PICTURES),
    "methods.solver._SHORT_FILTER": (0, PICTURES),
    "methods.solver._RELAXATION": (1.0, PICTURES),
    "methods.solver._TEMPLATE_MOST": (np.inf, PICTURES),
    "statistics.moments._NEIGHBOUR_CORRELATION": (0.0, BALANCED),
    "statistics.moments._SHRINKAGE": (0.01, BALANCED),
    "statistics.moments._TRUSTED_COVARIANCE": (1, BALANCED),
    "statistics.moments._DIRECTIONS": (16, BALANCED),
    "statistics.moments._OUTLIER_POWER": (1e9, PICTURES + TEXT),
    "methods.regression._LARGE_DAMPING": (np.inf, CALIBRATED),
    "methods.regression._LEAST_DAMPING": (0, CALIBRATED),
    "methods.regression._DAMPING_FOR_FEW_ROWS": (0, CALIBRATED),
    "methods.regression._DAMPING_FOR_FEW_SAMPLES": (0, CALIBRATED),
    "methods.regression._DAMPING_ALONG_TAPS": (0, CALIBRATED),
    "methods.regression._REPAIR_DAMPING": (0, CALIBRATED),
    "methods.regression._POWER_SHRINKAGE": (0.01, CALIBRATED + TEXT),
    "methods.regression._TOKEN_LEAST_DAMPING": (0, TEXT),
    "methods.regression._TOKEN_DAMPING_FOR_FEW_ROWS": (0, TEXT),
    "methods.regression._TOKEN_REPAIR_DAMPING": (0, TEXT),
    "methods.rounding._PENALTIES": (np.ones(8), BALANCED),
    "methods.fitting._ROWS_PER_INPUT": (16, CALIBRATED),
    "methods.block_solver._SWEEPS": (1, TEXT),
    "methods.block_solver._SWEEP_OFFSET": (0, TEXT),
}


@cache
def pictures(name):
    """Return the model, the samples to fit on, and batches of others to judge by."""
    case = CASES[name]
    fitted, judged = (256, 256) if case.calibration.is_file() else (80, 48)
    signature = Signature.of(faqonnx.Model.load(case.model))
    batches = faqonnx.Dataset.load(case.calibration, "imagenet").without_labels().batches(signature, 16)
    batches = [batch.inputs for batch, _ in zip(batches, range((fitted + judged) // 16), strict=False)]
    [key] = batches[0]
    samples = np.random.default_rng(0).permutation(np.concatenate([batch[key] for batch in batches]))
    return onnx.load(case.model), samples[:fitted], [{key: part} for part in np.split(samples[fitted:], judged // 16)]


@cache
def text(folder):
    """Likewise for the decoder, cut to its first blocks. Its output is then the normalised state after them."""
    model = onnx.load(folder / "model.onnx")
    last = next(node.output[0] for node in model.graph.node if node.output[0].startswith(f"/model/layers.{BLOCKS}/"))
    caches = [f"{block}.{kind}" for block in range(BLOCKS) for kind in ("key", "value")]
    model = onnx.utils.Extractor(model).extract_model(
        ["input_ids", "attention_mask", *(f"past_key_values.{each}" for each in caches)],
        [last, *(f"present.{each}" for each in caches)],
    )
    ids = Tokenizer(folder / "tokenizer.json").encode((SHARED / "data/wikitext2_calibration.txt").read_text())
    windows = np.random.default_rng(0).permutation(np.reshape(ids[: len(ids) // TOKENS * TOKENS], (-1, TOKENS)))
    tokens = Signature.of(faqonnx.Model.load(model)).tokens
    return model, {"input_ids": windows[:16]}, [tokens.completed({"input_ids": windows[-4:]})]


def outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return np.concatenate([session.run(None, feed)[0] for feed in feeds]).astype(np.float64)


def measure(name, method, chip, decoder):
    """Convert for one chip, and return the outputs' signal-to-error ratio in dB, and the conversion's CPU seconds."""
    model, samples, feeds = text(decoder) if name == "SmolLM2" else pictures(name)
    start = time.process_time()
    result = faqonnx.convert(
        model,
        faqonnx.generate_faultmap(RATES[name], chip),
        data=samples if method == "calibrated" else None,
        protect="first" if name == "SmolLM2" else (),  # the embedding, whose errors would hide those of two blocks
        fidelity=False,
    )
    seconds, expected = time.process_time() - start, outputs(model, feeds)
    error = outputs(result.model.proto, feeds) - expected
    return 10 * np.log10(expected.var() / np.square(error).mean()), seconds


def read(log):
    """Return the dB of each run, by its variant, model, method and chip."""
    lines = log.read_text().splitlines() if log.exists() else []
    return {tuple(line[:4]): line[4] for line in map(json.loads, lines)}


def run(log, chips, only, decoder):
    use_one_core()
    for chip, (variant, (value, columns)) in product(chips, VARIANTS.items()):
        for name, method in columns:
            if not re.search(only, f"{variant} {name} {method}") or (name == "SmolLM2" and not decoder):
                continue
            for each in ("baseline", variant):
                if (each, name, method, chip) in read(log):
                    continue
                with nullcontext() if each == "baseline" else patch(f"faqonnx.conversion.{variant}", value):
                    figures = measure(name, method, chip, decoder)
                with log.open("a") as file:
                    print(json.dumps([each, name, method, chip, *figures]), file=file)


def report(log):
    """Print each variant's mean change in dB, with the number of chips, and the spread of one chip's change."""
    runs, changes, columns = read(log), defaultdict(list), PICTURES + TEXT
    for (variant, name, method, chip), decibels in runs.items():
        if variant != "baseline":
            changes[variant, (name, method)].append(decibels - runs["baseline", name, method, chip])
    heading("Without", *map(", ".join, columns))
    for variant in dict.fromkeys(variant for variant, _ in changes):
        cells = (changes.get((variant, column)) for column in columns)
        row(variant, *(f"{np.mean(cell):+.2f} ({len(cell)})" if cell else "" for cell in cells))
    variances = (
        [np.var(cell, ddof=1) for (_, own), cell in changes.items() if own == column and len(cell) > 1]
        for column in columns
    )
    row("Standard deviation of one chip", *(float(np.sqrt(np.mean(each))) if each else "" for each in variances))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("--decoder", type=Path)
    parser.add_argument("--chips", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--only", default="", help='a pattern to find in "CONSTANT MODEL METHOD"')
    arguments = parser.parse_args()
    run(arguments.log, arguments.chips, arguments.only, arguments.decoder)
    report(arguments.log)
