"""Quantizing for one chip: a conversion that aims at the float weights."""

from pathlib import Path

from faqonnx.base.progress import Progress
from faqonnx.chip.chip import Chip
from faqonnx.conversion.floats import FloatTwin
from faqonnx.conversion.options import ConversionOptions
from faqonnx.conversion.original import Original, convertible_network
from faqonnx.conversion.pipeline import convert_for, require_free_scales
from faqonnx.conversion.result import Conversion
from faqonnx.data.dataset import Dataset
from faqonnx.data.holdout import Holdout
from faqonnx.graph.model import Model


def convert_from_floats(
    quantized: Model,
    floats: FloatTwin,
    source: Model,
    chip: Chip,
    dataset: Dataset,
    options: ConversionOptions,
    output: Path | None,
    progress: Progress,
) -> Conversion:
    """`quantized` gives the graph and each weight's range. `source` is the user's model, which the record names."""
    holdout = Holdout.for_calibration(dataset, floats.model)
    original = Original(convertible_network(quantized), options, holdout=holdout, floats=floats, source=source)
    require_free_scales(original, chip)
    return convert_for(original, chip, "calibrated", output, fidelity=True, progress=progress)
