"""Retraining keeps what a conversion keeps: the scheme's range, a true record, and options that have an effect."""

import pytest
from builders import cnn, codes_of, pictures

from faqonnx import InputError, Model, generate_faultmap, retrain
from faqonnx.graph.records.provenance import Provenance

SMALL = {"epochs": 1, "batch_size": 16, "start": "original"}


@pytest.mark.parametrize(("rate", "far"), [(0.001, False), (0.98, True)])
def test_the_file_records_whether_the_trained_model_is_far_from_the_original(tmp_path, rate, far):
    result = retrain(cnn(), generate_faultmap(rate, 0), pictures(64), tmp_path / "out.onnx", **SMALL)
    assert Provenance.read(Model.load(result.output)).far_from_original is far


def test_a_symmetric_model_stays_symmetric():
    model = retrain(cnn(), generate_faultmap(0.1, 0), pictures(64), **SMALL).model
    assert min(codes.min() for codes in codes_of(model).values()) == -127


@pytest.mark.parametrize("options", [{"reorder": False}, {"unknown_rate": 0.01}])
def test_an_option_that_would_have_no_effect_is_an_error(options):
    with pytest.raises(InputError, match="no effect with --start original"):
        retrain(cnn(), generate_faultmap(0.1, 0), pictures(64), **SMALL, **options)
