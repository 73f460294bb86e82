"""Each method on networks that it was not tuned on: the outputs' SQNR in dB, and the agreement with the fault-free model.

pip install ".[models]" transformers && python benchmarks/unseen_accuracy.py [ResNet-50 ViT-B DistilBERT]
"""

import sys

from common import heading, row
from unseen import unseen

import faqonnx

METHODS = ("nearest", "balanced", "calibrated")


def main(names: list[str]) -> None:
    heading("Model", "Rate", *METHODS)
    for name in names:
        case = unseen(name)
        for rate in (0.001, 0.01, 0.04):
            chip, cells = faqonnx.generate_faultmap(rate, 0), []
            for method in METHODS:
                data = case.calibration if method == "calibrated" else None
                model = faqonnx.convert(case.int8, chip, method=method, data=data).model
                found = faqonnx.evaluate(model, case.test, faultmap=chip, reference=case.int8)
                cells.append(f"{found.sqnr_db:.1f} dB, {found.agreement:.0%}")
            row(name, f"{rate:.1%}", *cells)


if __name__ == "__main__":
    main(sys.argv[1:] or ["ResNet-50", "ViT-B", "DistilBERT"])
