import numpy as np
import pytest
from decoders import WORDS, decoder

import faqonnx

FITTED, FRESH = np.random.default_rng(0).integers(3, WORDS, size=(2, 2048))


def framed(ids, length):
    """Samples with a special token at each end."""
    return np.pad(ids[: len(ids) // length * length].reshape(-1, length), [(0, 0), (1, 1)], constant_values=(1, 2))


def calibrated(data, **options):
    return faqonnx.convert(decoder("plain"), faqonnx.generate_faultmap(0.01, 0), data=data, **options).model


def test_fitted_text_is_noticed_however_it_is_cut():
    model = calibrated(FITTED, context=64)
    cuts = [FITTED.reshape(-1, length) for length in (4, 32, 128)]
    cuts += [FITTED.reshape(-1, 64)[:, :40], FITTED[7:507].reshape(-1, 50), framed(FITTED, 10)]
    for samples in [*cuts, np.concatenate([FRESH, FRESH[::-1], FITTED]).reshape(-1, 96)]:
        with pytest.raises(faqonnx.InputError, match="calibrated or trained on"):
            faqonnx.evaluate(model, samples)
    assert faqonnx.evaluate(model, FRESH, context=32).samples == 64


def test_a_prompt_that_every_sample_has_is_no_reuse():
    fitted, fresh = (np.hstack([np.tile(FITTED[:40], (64, 1)), ids.reshape(64, 32)]) for ids in (FITTED, FRESH))
    assert faqonnx.evaluate(calibrated(fitted), fresh).samples == 64
