"""A conversion's options are named once, and a method leaves the writing to the writer."""

from dataclasses import dataclass, replace

import pytest
from builders import cnn, pictures

from faqonnx import Dataset, InputError, Model, generate_faultmap
from faqonnx.chip.chip import Chip
from faqonnx.chip.placed import PlacedModel
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.methods.fitting import Refitter
from faqonnx.conversion.methods.plan import Plan
from faqonnx.conversion.methods.rounding import choose
from faqonnx.conversion.options import ConversionOptions
from faqonnx.conversion.original import Original, convertible_network
from faqonnx.conversion.pipeline import convert_for
from faqonnx.data.holdout import Holdout
from faqonnx.graph.records.provenance import Provenance

CHIP = Chip.load(generate_faultmap(0.1, 0))


@dataclass(frozen=True)
class WithEffort(ConversionOptions):
    effort: int = 1


def original(options=None, seed=0):
    model = Model.load(cnn())
    holdout = Holdout.for_calibration(Dataset.load(pictures(32, seed)), model)
    return Original(convertible_network(model), options or ConversionOptions(), holdout=holdout)


def test_the_digest_changes_with_the_method_the_data_and_any_option():
    others = [
        original(seed=1),
        original(ConversionOptions(reorder=False)),
        *(original(WithEffort(effort=n)) for n in (1, 2)),
    ]
    digests = {each.recipe("calibrated").digest for each in (original(), original(), *others)}
    assert len(digests | {original().recipe("balanced").digest}) == len(others) + 2


def test_a_new_option_is_recorded_if_it_is_given_and_refused_where_it_has_no_effect():
    plain = replace(original(), holdout=None)
    before, unused, given = (
        convert_for(replace(plain, options=options), CHIP, "nearest").model
        for options in (ConversionOptions(), WithEffort(), WithEffort(effort=2))
    )
    assert before.proto == unused.proto
    assert Provenance.read(given).further_options == {"effort": 2}
    with pytest.raises(InputError, match="--effort would have no effect"):
        WithEffort(effort=2).require_effect("nearest")


def test_choosing_scales_and_biases_leaves_the_model_as_it_is():
    source = original()
    cells = PlacedModel.of(source.network.weights, CHIP).cells
    draft = Draft(source, source.copy_network(), cells, Plan.of(source, "calibrated"))
    layer = draft.network.layers[1]
    choice = choose(draft, layer, layer.codes(), cells[layer.name], Refitter(draft))
    assert (choice.gains != 1).any() and choice.shifts.any()
    assert draft.network.model.proto == source.network.model.proto
