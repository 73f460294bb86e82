"""Each method on networks that it was not tuned on: the outputs' SQNR in dB, and the agreement with the fault-free model.

pip install ".[models]" transformers && python benchmarks/unseen_accuracy.py [ResNet-50 ViT-B DistilBERT] [RATE% ...]
"""

import sys
from statistics import mean

from common import heading, row
from unseen import unseen

import faqonnx

METHODS = ("nearest", "balanced", "calibrated")
CHIPS = {"DistilBERT": 3}  # for the methods without data: two logits vary much from chip to chip


def main(names: list[str], rates: list[float]) -> None:
    heading("Model", "Rate", *METHODS)
    for name in names:
        case = unseen(name)
        for rate in rates:
            cells = []
            for method in METHODS:
                data, found = case.calibration if method == "calibrated" else None, []
                for chip in (
                    faqonnx.generate_faultmap(rate, seed) for seed in range(1 if data else CHIPS.get(name, 1))
                ):
                    model = faqonnx.convert(case.int8, chip, method=method, data=data).model
                    found.append(faqonnx.evaluate(model, case.test, faultmap=chip, reference=case.int8))
                cells.append(
                    f"{mean(each.sqnr_db for each in found):.1f} dB, {mean(each.agreement for each in found):.0%}"
                )
            row(name, f"{rate:.1%}", *cells)


if __name__ == "__main__":
    main(
        [each for each in sys.argv[1:] if not each.endswith("%")] or ["ResNet-50", "ViT-B", "DistilBERT"],
        [float(each[:-1]) / 100 for each in sys.argv[1:] if each.endswith("%")] or [0.001, 0.01, 0.04],
    )
