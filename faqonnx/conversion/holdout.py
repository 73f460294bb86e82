"""The earlier name of `faqonnx.data.holdout`."""

from faqonnx.data import holdout


class Holdout(holdout.Holdout):
    draw = holdout.Holdout.for_calibration
