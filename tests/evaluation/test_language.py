"""The task `language`, against a plain perplexity loop."""

import numpy as np
import onnx
import pytest
from decoders import WORDS, decoder, export, log_probabilities, perplexity, token_ids
from scipy import stats

import faqonnx
from faqonnx import InputError
from faqonnx.runtime import stretches
from faqonnx.runtime.session import Session

WINDOWS = token_ids(12 * 32).reshape(12, 32)


@pytest.mark.parametrize("form", ["plain", "optimum", "merged", "paired", "genai"])
def test_the_figures_are_those_of_a_plain_loop(form):
    original, model = decoder(form), decoder(form, noise=0.1)
    result = faqonnx.evaluate(model, WINDOWS, reference=original)
    ours, theirs = (np.stack([log_probabilities(each, window) for window in WINDOWS]) for each in (model, original))
    divergences = (np.exp(theirs) * (theirs - ours)).sum(2)
    expected = {
        "perplexity": perplexity(model, WINDOWS),
        "reference_perplexity": perplexity(original, WINDOWS),
        "perplexity_ratio": perplexity(model, WINDOWS) / perplexity(original, WINDOWS),
        "kl": divergences.mean(),
        "agreement": (ours.argmax(2) == theirs.argmax(2)).mean(),
    }
    assert (result.task, result.samples, result.nan_samples) == ("language", 12, 0)
    assert result.figures == pytest.approx(expected, rel=1e-4)
    by_window = stats.ttest_1samp(divergences.mean(1), 0).confidence_interval()
    unseen = 3.7 * np.log(WORDS) / divergences.size  # blind guesses that 97.5% confidence allows
    assert by_window.high < result.intervals["kl"][1] < by_window.high + unseen
    assert faqonnx.evaluate(model, WINDOWS).figures == pytest.approx({"perplexity": expected["perplexity"]}, rel=1e-4)


def test_masked_positions_are_not_judged():
    mask = np.ones_like(WINDOWS)
    mask[::2, 20:] = 0
    result = faqonnx.evaluate(decoder(), {"input_ids": WINDOWS * mask, "attention_mask": mask})
    unpadded = [window[kept != 0] for window, kept in zip(WINDOWS, mask, strict=True)]
    assert result.figures["perplexity"] == pytest.approx(perplexity(decoder(), unpadded), rel=1e-4)


@pytest.mark.parametrize("form", ["plain", "merged"])
def test_only_a_causal_decoder_gets_a_perplexity(form):
    for model, problem in ((decoder(form, causal=False), "later tokens"), (decoder(form, classes=9), "vocabulary")):
        assert "perplexity" not in faqonnx.evaluate(model, WINDOWS, reference=model).figures
        with pytest.raises(InputError, match=problem):
            faqonnx.evaluate(model, WINDOWS, task="language")


def test_logits_that_are_no_numbers_give_the_worst_figures():
    broken = decoder()
    table = onnx.numpy_helper.to_array(broken.graph.initializer[0]) * np.float32("nan")
    broken.graph.initializer[0].raw_data = table.tobytes()
    result = faqonnx.evaluate(broken, WINDOWS, reference=decoder())
    assert result.nan_samples == 12 and result.figures["agreement"] == 0
    assert result.figures["perplexity"] == result.figures["kl"] == np.inf


@pytest.fixture
def exported(cli, tmp_path):
    export(tmp_path, decoder("genai"))
    np.save("calibration.npy", token_ids(2000, seed=1))
    (tmp_path / "chips").mkdir()
    for name, rate in (("good", 0.001), ("bad", 0.8)):
        assert cli("faultmap", "generate", "--rate", rate, "-o", f"chips/{name}.npz").code == 0
    return "--data", "text.txt", "--context", 32


def test_the_gate_judges_a_converted_decoder(cli, tmp_path, exported):
    for chip, code in (("good", 0), ("bad", 1)):
        faults = "--faultmap", f"chips/{chip}.npz"
        converted = cli("convert", "model.onnx", *faults, "--method", "nearest", "-o", f"{chip}.onnx")
        assert "KL divergence" in converted.out and "perplexity" not in converted.out
        gate = "gate", f"{chip}.onnx", *faults, "--reference", "model.onnx", *exported
        assert cli(*gate, "--require", "perplexity_ratio<=1.05").code == code
    assert cli(*gate, "--min-cosine", 0.9).code == 2
    export(tmp_path, decoder("genai"), order=np.random.default_rng(0).permutation(WORDS))
    wrong = cli(*gate, "--require", "kl<=0.1")
    assert wrong.code == 2 and "tokenizer" in wrong.err


@pytest.mark.parametrize("form", ["merged", "paired", "genai"])
def test_a_decoder_is_converted_with_probes_or_with_text(tmp_path, form):
    model, text = export(tmp_path, decoder(form))
    chip = faqonnx.generate_faultmap(0.03, 0)
    probed = faqonnx.convert(model, chip)
    assert not any("flat prior" in layer.note for layer in probed.layers)
    calibrated = faqonnx.convert(model, chip, data=text, context=16)
    for fidelity in (probed.fidelity, calibrated.fidelity):
        assert fidelity.after.figures["kl"] < fidelity.before.figures["kl"] / 4
    assert calibrated.fidelity.after.is_conclusive and probed.fidelity.after.is_conclusive  # its own text tells too
    assert calibrated.held_back.figures["kl"] <= calibrated.data_free.figures["kl"]
    with pytest.raises(InputError, match="calibrated or trained on"):
        faqonnx.evaluate(calibrated.model, text, tokenizer=tmp_path, context=16)


def test_fleets_and_sweeps_judge_by_perplexity(cli, exported):
    calibration, limit = ("--calibration-data", "calibration.npy"), ("--require", "perplexity_ratio<=1.02")
    lot = cli("fleet", "model.onnx", "chips", *exported, *calibration, *limit, "-o", "lot", "--workers", 2, "--json")
    assert {chip["chip"]: chip["status"] for chip in lot.json["chips"]} == {"good": "passed", "bad": "failed"}
    sweep = cli("sweep", "model.onnx", *exported, "--rates", 0.05, "--seeds", 1, "--workers", 1)
    assert sweep.code == 0 and "erplexity" in sweep.out


def test_a_fault_is_critical_if_a_next_token_changes(cli, tmp_path, exported):
    export(tmp_path, decoder("genai", noise=0.3))  # so that some next tokens are nearly tied
    faults = '[[faults]]\nkind = "weight"\ncount = 60\nbits = [7]\n'
    (tmp_path / "c.toml").write_text(f'model = "model.onnx"\ndata = "text.txt"\ncontext = 32\nsamples = 4\n{faults}')
    result = cli("campaign", "run", "c.toml", "-o", "run", "--workers", 1, "--json")
    assert result.code == 0, result.err
    assert result.json["sdc_critical"] > 0 and result.json["sdc_safe"] > 0 and not result.json["nan"]


def test_a_ruined_decoder_is_not_called_converted(cli, exported):
    result = cli("convert", "model.onnx", "--faultmap", "chips/bad.npz", *exported, "-o", "bad.onnx")
    assert "FAR" in result.out and "Converted:" not in result.out


def test_quantize_and_split_read_text(cli, tmp_path, exported):
    export(tmp_path, decoder("plain", quantized=False))
    assert cli("quantize", "model.onnx", *exported, "-o", "int8.onnx", "--json").json["samples"] == 31
    assert cli("split", "model.onnx", *exported, "--json").json["input_bytes"] == 32 * 8


def test_a_large_decoder_runs_in_stretches_with_or_without_its_caches(tmp_path, monkeypatch):
    onnx.save(decoder("genai"), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=1024)
    model = faqonnx.Model.load(tmp_path / "model.onnx")
    session = Session.exact(model)
    inputs = session.signature.tokens.completed({"input_ids": WINDOWS[:1]})
    expected = session.run(inputs)
    monkeypatch.setattr(stretches, "STRETCH_WEIGHTS", 100)
    (whole,), (lean,) = (stretches.run_model(model, [inputs], caches=caches) for caches in (True, False))
    for ours, theirs in zip([*whole, lean[0]], [*expected, expected[0]], strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert [output.size for output in lean[1:]] == [0, 0]
