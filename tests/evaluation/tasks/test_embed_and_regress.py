import numpy as np
import pytest
from builders import Graph, pictures, run

from faqonnx import InputError, evaluate, gate, generate_faultmap

HEALTHY = generate_faultmap(0, 0)


def encoder(shift=0.0):
    graph = Graph()
    x, _ = graph.input("n", "t", 6), graph.input("n", "t", dtype=np.int64, name="attention_mask")
    hidden = graph.Add(graph.MatMul(x, graph.dequantized(6, 8)), graph.floats(8) * np.float32(shift))
    return graph.model(graph.LayerNormalization(hidden, np.ones(8, np.float32)))


def denoiser(gain=1.0):
    graph = Graph()
    return graph.model(
        graph.Mul(graph.Conv(graph.input("n", 3, 8, 8), graph.dequantized(3, 3, 1, 1)), np.float32(gain))
    )


def test_an_embedding_is_pooled_over_the_positions_that_are_not_masked():
    random = np.random.default_rng(0)
    x, mask = random.normal(size=(20, 5, 6)).astype(np.float32), (np.arange(5) < random.integers(1, 6, (20, 1))) * 1
    ours, theirs = ((run(each, x, mask) * mask[..., None]).sum(1) for each in (encoder(0.1), encoder()))
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    result = evaluate(encoder(0.1), {"x": x, "attention_mask": mask}, reference=encoder())
    assert (result.task, result.agreement, result.cosine) == ("embed", None, pytest.approx(cosines.mean()))


def test_a_denoiser_has_no_agreement_and_passes_only_once_its_task_is_given():
    judged = {"data": pictures(40), "reference": denoiser()}
    assert set(evaluate(denoiser(1.01), **judged).figures) == {"cosine", "sqnr_db"}
    with pytest.raises(InputError, match="no figure agreement"):
        gate(denoiser(1.01), HEALTHY, **judged, min_agreement=0.5, task="regress")
    few = gate(denoiser(1.01), HEALTHY, **judged, require="sqnr_db>=20", task="regress")
    assert (few.status, "That takes about 610 samples" in few.problems) == ("undecided", True)
    judged["data"] = pictures(610)
    unknown = gate(denoiser(1.01), HEALTHY, **judged, require="sqnr_db>=20")
    assert (unknown.status, "--task" in unknown.problems) == ("undecided", True)
    assert gate(denoiser(1.01), HEALTHY, **judged, require="sqnr_db>=20", task="regress").passed
    assert gate(denoiser(1.01), HEALTHY, **judged, require="sqnr_db>=39", task="regress", confidence=0).passed
    assert gate(denoiser(1.01), HEALTHY, **judged, require="sqnr_db>=41", task="regress").status == "failed"


def test_real_labels_give_the_rmse():
    x = pictures(20)
    result = evaluate(denoiser(), {"x": x, "labels": run(denoiser(), x) + 0.25})
    assert (result.task, result.figures) == ("regress", {"rmse": pytest.approx(0.25)})


def test_samples_may_differ_in_length():
    def filter_with(gain):
        graph = Graph()
        return graph.model(graph.Mul(graph.input(1, "t"), np.float32(gain)))

    def clips():
        return (np.random.default_rng(size).normal(size=(1, size)).astype(np.float32) for size in range(100, 110))

    assert evaluate(filter_with(1.1), clips, reference=filter_with(1), task="regress").sqnr_db == pytest.approx(
        20, 1e-4
    )
    assert evaluate(filter_with(1.1), clips, reference=filter_with(1)).agreement is None


def test_an_output_with_a_large_offset_cannot_hide_its_ruin_behind_another():
    def regressor(gain):
        graph = Graph()
        x = graph.input("n", 4)
        return graph.model(graph.Identity(x), graph.Add(graph.Mul(x, np.float32(gain)), np.float32(1000)))

    x = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    figures = evaluate(regressor(0), x, reference=regressor(1), task="regress").figures
    assert figures["sqnr_db"] > 55 and figures["explained"] == pytest.approx(0, abs=0.05)
