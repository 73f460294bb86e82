"""Whether a conversion notices that its result is far from the original, and records it."""

import pytest
from builders import cnn, pictures

import faqonnx
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import Provenance


def recorded(path):
    return Provenance.read(Model.load(path)).far_from_original


@pytest.mark.parametrize("options", [{"method": "nearest"}, {}, {"data": pictures(64)}])
@pytest.mark.parametrize(("rate", "far"), [(0.001, False), (0.98, True)])
def test_the_file_records_whether_it_is_far_from_the_original(tmp_path, options, rate, far):
    result = faqonnx.convert(cnn(), faqonnx.generate_faultmap(rate, 0), tmp_path / "out.onnx", **options)
    assert recorded(result.output) is result.fidelity.after.is_far is far


def test_outputs_that_were_not_compared_are_not_recorded_as_close(tmp_path):
    result = faqonnx.convert(cnn(), faqonnx.generate_faultmap(0.98, 0), tmp_path / "out.onnx", fidelity=False)
    assert recorded(result.output) is None


def test_hardening_keeps_the_record(tmp_path):
    ruined = faqonnx.convert(cnn(), faqonnx.generate_faultmap(0.98, 0)).model
    assert recorded(faqonnx.harden(ruined, pictures(64), tmp_path / "out.onnx").output) is True
