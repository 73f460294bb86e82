"""Top-1 points lost against the fault-free int8 model, as the mean of five chips with no layer protected.

python benchmarks/accuracy.py
"""

from statistics import mean

from common import CASES, heading, row

import faqonnx

RATES = {"ResNet-20": [0.04, 0.1, 0.2], "ResNet-18": [0.04, 0.1], "MobileNetV2": [0.01, 0.04]}
SEEDS = range(5)


def main() -> None:
    heading("Model", "Fault-free", "Rate", "nearest (the paper)", "balanced")
    for name, rates in RATES.items():
        model, test = CASES[name].model, faqonnx.Dataset.load(CASES[name].test, "imagenet")
        healthy = 100 * faqonnx.evaluate(model, test).accuracy
        for rate in rates:
            chips = [faqonnx.generate_faultmap(rate, seed) for seed in SEEDS]
            lost = [
                mean(
                    healthy
                    - 100
                    * faqonnx.evaluate(faqonnx.convert(model, chip, method=method).model, test, faultmap=chip).accuracy
                    for chip in chips
                )
                for method in ("nearest", "balanced")
            ]
            row(name, healthy, f"{rate:.0%}", *lost)


if __name__ == "__main__":
    main()
