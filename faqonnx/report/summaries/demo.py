"""The summary of `demo`."""

from faqonnx.demo.run import Demo
from faqonnx.report.document import Document, Table
from faqonnx.report.summaries.wording import percent

_AFTERWORD = (
    "To do the same with your own model:",
    "  faqonnx faultmap generate --rate 0.04 --seed 0 -o chip.npz",
    "  faqonnx convert model.onnx --faultmap chip.npz -o model.chip.onnx",
    "  faqonnx evaluate model.chip.onnx --faultmap chip.npz --data test.npz --reference model.onnx",
    "",
    "Digits: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0.",
)


def describe_demo(result: Demo) -> Document:
    facts = [
        ("Model", f"an int8 CNN of {result.weights:,} weights"),
        ("Data", f"{result.samples} handwritten digits that it was not trained on"),
        ("Chip", f"{result.rate * 100:g}% of the bits in its weight memory are stuck"),
    ]
    rows = [
        ["", "Accuracy"],
        ["On a healthy chip", percent(result.fault_free)],
        ["On this chip, unconverted", percent(result.unconverted)],
        ["On this chip, with each weight rounded alone (nearest)", percent(result.nearest)],
        ["On this chip, with faqonnx (balanced, no data)", percent(result.balanced)],
    ]
    return Document("Demo", facts, [Table("Accuracy", rows)], afterword=_AFTERWORD)
