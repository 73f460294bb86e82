import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from builders import Graph, error, pictures, run

import faqonnx
from faqonnx import InputError
from faqonnx.demo.run import MODEL, TEST_DATA, TRAINING_DATA
from faqonnx.graph.builder import Builder
from faqonnx.splitting.bottleneck.codecs import KINDS, CodecInterface
from faqonnx.splitting.bottleneck.export import export_layers

CUT = "/5/Relu_output_0"


def small(batch="n", opset=17, channels_last=False):
    graph = Graph()
    x = (
        graph.Transpose(graph.input(batch, 8, 8, 3), perm=[0, 3, 1, 2])
        if channels_last
        else graph.input(batch, 3, 8, 8)
    )
    hidden = graph.Relu(graph.conv(x, 3, 4), name="cut")
    return graph.model(graph.Gemm(graph.Flatten(hidden), graph.floats(5, 256), graph.floats(5), transB=1), opset=opset)


def interface(picture, features):
    return CodecInterface(picture, 2.0, features, np.ones((features[0], 1, 1), np.float32), 3.0, 0.0)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """torch's threads spin while they wait for each other, which takes many times longer if other tests hold a core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module", params=KINDS)
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return faqonnx.bottleneck(
        MODEL, CUT, TRAINING_DATA, folder, kind=request.param, channels=8, epochs=5, test_data=TEST_DATA
    )


def test_the_two_files_and_the_link_keep_the_accuracy_without_torch(trained):
    program = """
import sys; sys.modules["torch"] = None
import faqonnx, numpy, onnxruntime
files, data = [f"{sys.argv[1]}/{half}.onnx" for half in ("head", "tail")], numpy.load(sys.argv[2])
(head, tail), (sender, receiver) = map(onnxruntime.InferenceSession, files), map(faqonnx.Link, files)
messages = [sender.encode(head.run(None, {"input": x[None]})) for x in data["input"]]
answers = [tail.run(None, receiver.decode(message))[0].argmax() for message in messages]
print(numpy.mean(answers == data["labels"]), numpy.mean([len(message) for message in messages]))
"""
    accuracy, size = map(
        float, subprocess.check_output([sys.executable, "-c", program, trained.output, TEST_DATA]).split()
    )
    assert 0.9 < trained.accuracy == pytest.approx(accuracy, abs=0.01)
    assert trained.cut_bytes / 8 > trained.bytes_per_sample == pytest.approx(size, abs=1)
    assert faqonnx.evaluate(trained.output, TEST_DATA).accuracy == pytest.approx(trained.accuracy, abs=0.004)
    assert sorted(path.name for path in trained.output.iterdir()) == ["head.onnx", "tail.onnx"]
    for path in trained.output.iterdir():
        onnx.checker.check_model(path, full_check=True)
    with pytest.raises(InputError, match="trained on"):
        faqonnx.evaluate(trained.output, TRAINING_DATA)


def test_hardening_keeps_one_huge_value_from_wiping_out_the_link(trained):
    hardened = faqonnx.harden(trained.model, TRAINING_DATA, test_data=TEST_DATA)
    assert hardened.saturating_link == (trained.kind == "crbq") and hardened.agreement > 0.98
    fault = "kind=tile,layers=first,bits=30,ber=1,ner=0.02"
    before, after = (
        faqonnx.evaluate(each.model, TEST_DATA, feature_faults=fault).accuracy for each in (trained, hardened)
    )
    assert before < 0.7 < 0.9 < after


def test_an_encoder_can_be_quantized_and_converted(trained):
    chip = faqonnx.generate_faultmap(0.02, 0)
    head = faqonnx.convert(faqonnx.quantize(trained.model.head, TRAINING_DATA).model, chip).model
    assert faqonnx.evaluate(head, TEST_DATA, tail=trained.model.tail, faultmap=chip).accuracy > trained.accuracy - 0.05


def test_each_sample_spans_the_codes_until_the_range_is_fixed():
    result = faqonnx.bottleneck(small(), "cut", pictures(200), channels=2, epochs=1)
    hardened = faqonnx.harden(result.model, pictures(200), layers="first")
    assert hardened.test_samples == result.test_samples > 0  # the same samples were set aside
    x = pictures(2, seed=1) * np.float32([1, 0.01]).reshape(2, 1, 1, 1)
    sessions = (onnxruntime.InferenceSession(each.model.head.proto.SerializeToString()) for each in (result, hardened))
    (codes, scale, _), (_, fixed, _) = (session.run(None, {"x": x}) for session in sessions)
    assert codes.min((1, 2, 3)).tolist() == [0, 0] and codes.max((1, 2, 3)).tolist() == [255, 255]
    assert scale[1] < scale[0] <= fixed[0] == fixed[1]


def test_a_higher_beta_sends_fewer_bytes():
    gentle, harsh = (
        faqonnx.bottleneck(small(), "cut", pictures(400), beta=beta, channels=8, epochs=3) for beta in (0, 20)
    )
    assert harsh.bytes_per_sample < 0.7 * gentle.bytes_per_sample


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("picture", "features", "stride"),
    [((3, 32, 32), (8, 32, 32), 2), ((45, 64, 3), (8, 5, 8), 8), ((1, 64, 64), (8, 15, 15), 16)],
)
def test_the_exported_layers_compute_what_torch_does(kind, picture, features, stride):
    torch.manual_seed(0)
    codec, x = KINDS[kind](interface(picture, features), 3, stride), torch.randn(2, *picture)
    codec.train()(x + 1)  # moves the running statistics
    layers, graph = torch.nn.Sequential(*codec.encoder, *codec.decoder).eval(), Graph()
    builder = Builder(faqonnx.Model.load(graph.model(graph.Identity(graph.input(2, *picture)), opset=13)))
    builder.scope.graph.output[0].name = export_layers(builder, layers, "x")
    assert layers(x).shape[1:] == features
    assert error(run(builder.model, x.numpy()), layers(x).detach().numpy()) < 1e-5


@pytest.mark.parametrize(
    ("kind", "features", "link"), [("crbq", (512, 28, 28), (12, 29, 29)), ("vae", (256, 56, 56), (24, 55, 55))]
)
def test_at_the_papers_cuts_of_resnet50_the_link_has_the_papers_shape(kind, features, link):
    codec, channels = KINDS[kind], KINDS[kind].default_channels
    assert codec(interface((3, 224, 224), features), channels, 224 // features[1]).link_shape == link


@pytest.mark.parametrize("model", [small(4), small(opset=11), small(opset=21), small(channels_last=True)])
def test_a_seed_gives_one_result_on_any_form_of_model(model):
    x = (
        pictures(100)
        if model.graph.input[0].type.tensor_type.shape.dim[1].dim_value == 3
        else pictures(100).transpose(0, 2, 3, 1)
    )
    first, second = (faqonnx.bottleneck(model, "cut", x, channels=3, epochs=2, batch_size=4) for _ in range(2))
    assert first.losses[-1] < first.losses[0] and first.model.head.proto == second.model.head.proto


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"at": "Flatten2_out"}, "Cut among its convolutions"),
        ({"kind": "crbq", "beta": 1}, "only vae"),
        ({"channels": 0}, "1 to 512 channels"),
        ({"stride": 3}, "power of two"),
        ({"seed": 1 << 70}, "a seed from"),
        ({"epochs": 0}, "at least one epoch"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        faqonnx.bottleneck(small(), data=pictures(100), output=tmp_path / "out", **{"at": "cut"} | settings)
    assert not list(tmp_path.iterdir())


def test_a_run_that_diverges_writes_no_model(tmp_path):
    with pytest.raises(InputError, match="diverged"):
        faqonnx.bottleneck(small(), "cut", pictures(100), tmp_path, kind="vae", epochs=1, speed=900)
    assert not list(tmp_path.iterdir())
