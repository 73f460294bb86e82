"""`retrain` with its defaults on ResNet-20, for one chip with 40% of its bits stuck.

python benchmarks/retraining.py
"""

import time

from common import CASES, heading, row

import faqonnx


def main() -> None:
    case, chip = CASES["ResNet-20"], faqonnx.generate_faultmap(0.4, 0)
    test, training = (faqonnx.Dataset.load(path, "imagenet") for path in (case.test, case.calibration))
    healthy = faqonnx.evaluate(case.model, test).accuracy
    heading("Command", "Points lost", "Seconds")
    for name, make in {"convert --data": faqonnx.convert, "retrain": faqonnx.retrain}.items():
        start = time.perf_counter()
        model = make(case.model, chip, data=training).model
        seconds = time.perf_counter() - start
        row(f"`{name}`", 100 * (healthy - faqonnx.evaluate(model, test, faultmap=chip).accuracy), round(seconds))


if __name__ == "__main__":
    main()
