import numpy as np
import onnx
import pytest
from builders import Graph

from faqonnx import InputError, gate, generate_faultmap
from faqonnx.evaluation.tasks.chance import require_fitting_labels


@pytest.mark.parametrize(("positions", "status"), [("t", "passed"), (5, "undecided")])
def test_agreement_passes_no_model_whose_axis_of_classes_is_a_guess(positions, status):
    graph = Graph()
    model = graph.model(graph.MatMul(graph.input("n", positions, 6), graph.dequantized(6, 8)))
    model = onnx.shape_inference.infer_shapes(model)
    x = np.random.default_rng(0).normal(size=(50, 5, 6)).astype(np.float32)
    verdict = gate(model, generate_faultmap(0, 0), data=x, reference=model, task="classify", min_agreement=0.9)
    assert (verdict.status, "--channels" in verdict.problems) == (status, status == "undecided")


def test_two_classes_of_many_that_changed_places_are_refused_but_one_weak_class_is_not():
    labels = np.arange(20).repeat(10)
    require_fitting_labels(labels, np.where(labels == 3, 4, labels), 20, "The data")
    with pytest.raises(InputError, match="labelled 3 for class 4"):
        require_fitting_labels(labels, np.select([labels == 3, labels == 4], [4, 3], labels), 20, "The data")
