import numpy as np
import pytest
from builders import cnn, error, pictures, run
from onnx import numpy_helper

from faqonnx import Model, convert, evaluate, generate_faultmap
from faqonnx.chip.chip import Chip
from faqonnx.chip.placed import PlacedModel
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.methods.plan import Plan
from faqonnx.conversion.options import ConversionOptions
from faqonnx.conversion.original import Original
from faqonnx.conversion.transforms import TRANSFORMS
from faqonnx.graph.weights.network import find_network
from faqonnx.graph.weights.rewrite import write_codes

CHIP = generate_faultmap(0.15, 0)


def transformed(count, keep=()):
    original = Original(find_network(Model.load(cnn())), ConversionOptions(keep=keep))
    cells = PlacedModel.of(original.network.weights, Chip.load(CHIP)).cells
    draft = Draft(original, original.copy_network(), cells, Plan.of(original, "balanced"))
    for transform in TRANSFORMS[:count]:
        transform(draft)
    for layer in draft.network.layers:
        write_codes({layer: draft.codes(layer)})
    return draft.network.model.proto


@pytest.mark.parametrize("count", range(1, len(TRANSFORMS) + 1))
def test_it_changes_the_weights_but_not_the_outputs(count):
    assert transformed(count) != transformed(count - 1)
    assert error(run(transformed(count), pictures()), run(cnn(), pictures())) < 0.01


def test_none_changes_a_bias_or_scale_that_is_to_be_kept():
    before, after = (
        {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer if len(tensor.dims) < 2}
        for model in (cnn(), transformed(len(TRANSFORMS), "bias,scales"))
    )
    assert all(np.array_equal(before[name], after[name]) for name in before)


def test_calibration_starts_from_the_codes_that_a_transform_gave(monkeypatch):
    def negate_last_layer(draft):
        draft.change_codes(draft.network.layers[-1], np.negative)

    chip, data = generate_faultmap(0.001, 0), pictures(64)
    monkeypatch.setattr("faqonnx.conversion.transforms.TRANSFORMS", [negate_last_layer])
    assert evaluate(convert(cnn(), chip, data=data).model, pictures(seed=1), reference=cnn()).cosine < 0
