import numpy as np
import pytest
import torch
from builders import Graph, cnn, codes_of, error, pictures, quantized, reads_back, run

from faqonnx import InputError, convert, evaluate, generate_faultmap, make_fault_aware, retrain
from faqonnx.demo.run import MODEL, TEST_DATA, TRAINING_DATA

CHIP = generate_faultmap(0.4, 0)
SMALL = {"epochs": 2, "batch_size": 16, "start": "original"}
torch.set_num_threads(1)


def test_retraining_with_faq_recovers_more_than_the_papers_baseline():
    models = [retrain(MODEL, CHIP, TRAINING_DATA, faq=faq, start="original", epochs=2).model for faq in (True, False)]
    assert all(reads_back(codes, CHIP) for model in models for codes in codes_of(model).values())
    models.append(convert(MODEL, CHIP, method="nearest").model)
    with_faq, without, nearest = (evaluate(model, TEST_DATA, faultmap=CHIP).accuracy for model in models)
    assert with_faq > max(without, nearest + 0.4)


@pytest.mark.parametrize("form", [("qdq", True, True), ("qoperator", False, False), ("dynamic", False, False)], ids=str)
def test_without_labels_it_improves_on_calibration_and_keeps_the_graph(form):
    result = retrain(cnn(*form), CHIP, pictures(256), epochs=10, batch_size=16, protect="last")
    assert result.best_epoch > 0
    calibrated, fresh = convert(cnn(*form), CHIP, data=pictures(256), protect="last").model, pictures(512, seed=5)
    expected = run(cnn(*form), fresh)
    assert error(run(result.model, fresh), expected) < error(run(calibrated, fresh), expected)
    assert result.model.proto.graph.node == cnn(*form).graph.node
    assert [reads_back(codes, CHIP) for codes in codes_of(result.model).values()] == [True] * 9 + [False]


def test_a_stopped_run_resumes_to_the_same_model_and_refuses_other_settings(tmp_path):
    def stop(stage, *_):
        if "epoch 2" in stage:
            raise KeyboardInterrupt

    output, stages = tmp_path / "out.onnx", set()
    with pytest.raises(KeyboardInterrupt):
        retrain(cnn(), CHIP, pictures(64), output, progress=stop, **SMALL)
    with pytest.raises(InputError, match="other inputs or settings"):
        retrain(cnn(), CHIP, pictures(64, seed=1), output, **SMALL)
    resumed = retrain(cnn(), CHIP, pictures(64), output, progress=lambda stage, *_: stages.add(stage), **SMALL)
    assert "Training, epoch 1 of 2" not in stages
    assert resumed.model.proto == retrain(cnn(), CHIP, pictures(64), **SMALL).model.proto
    assert list(tmp_path.iterdir()) == [output]


def test_the_start_is_kept_if_no_epoch_does_better():
    result = retrain(cnn(), generate_faultmap(0.001, 0), pictures(64), speed=300, **SMALL)
    assert (result.best_epoch, result.after) == (0, result.before)


def test_the_public_layer_gives_reproducible_weights_and_passes_gradients():
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(144, 2))
    made = make_fault_aware(module, CHIP, protect="last")
    module(torch.from_numpy(pictures())).sum().backward()
    assert list(made) == ["0"]
    assert reads_back(np.rint((module[0].weight.flatten(1) / made["0"].scale).detach().numpy()).astype(np.int8), CHIP)
    assert module[0].parametrizations.weight.original.grad.abs().sum() > 0


def test_long_filters_do_not_diverge():
    graph, x = Graph(), np.random.default_rng(0).uniform(size=(400, 8192)).astype(np.float32)
    weights = graph.floats(8, 8192)
    weights[:, 0] = 0.2  # so that the other codes are small
    model = quantized(graph.model(graph.Gemm(graph.input("n", 8192), weights, transB=1)), {"x": x})
    losses = retrain(model, generate_faultmap(0.04, 0), x, start="original", epochs=1, batch_size=8).losses
    assert losses[1] < losses[0]
