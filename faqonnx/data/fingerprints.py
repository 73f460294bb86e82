"""Recognising the samples that a model was fitted on, in whatever file or order they come back."""

import base64
import hashlib
from collections.abc import Iterable, Iterator

from faqonnx.base.errors import InputError
from faqonnx.data.dataset import Batch
from faqonnx.data.passages import PassageSearch
from faqonnx.data.tokens import TokenInputs

_BYTES = 6  # eight letters a sample; a false match among a million samples has odds of about 1 in 30,000


def fingerprints(batch: Batch) -> list[str]:
    """Return a short digest of each sample's inputs, as the model receives them."""
    digests = [hashlib.sha256() for _ in range(batch.samples)]
    for name in sorted(batch.inputs):
        for digest, row in zip(digests, batch.rows(batch.inputs[name]), strict=False):
            digest.update(row.tobytes())
    return [base64.b64encode(digest.digest()[:_BYTES]).decode() for digest in digests]


def refuse_fitted(
    batches: Iterable[Batch], fitted: set[str], source: str, tokens: TokenInputs | None = None
) -> Iterator[Batch]:
    """Yield the same batches, but raise an InputError at the first sample with one of these fingerprints.

    If the samples are text, also raise it at the end if they had many of the passages among `fitted`.
    """
    count, search = 0, tokens and PassageSearch(fitted, tokens)
    for batch in batches:
        for place, fingerprint in enumerate(fingerprints(batch) if fitted else []):
            if fingerprint in fitted:
                raise InputError(
                    f"Sample {count + place + 1} of {source} is one that the model was calibrated or trained on, so it"
                    " cannot judge it. Give data that is kept apart from that."
                )
        count += batch.samples
        if search:
            search.add(batch)
        yield batch
    if search and search.is_reused:
        raise InputError(
            f"{source} has text that the model was calibrated or trained on, though cut into other samples, so it cannot"
            " judge it. Give text that is kept apart from that."
        )


def require_unfitted(batches: Iterable[Batch], fitted: set[str], source: str, tokens: TokenInputs | None) -> None:
    """Make the check of `refuse_fitted` on all batches at once, before any work is done."""
    for _ in refuse_fitted(batches, fitted, source, tokens):
        pass
