"""The record, in a model's metadata, of what it was made from and for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from faqonnx import __version__
from faqonnx.base.digests import SampleDigest
from faqonnx.base.records import RecordFormat
from faqonnx.graph.model import Model
from faqonnx.graph.records.contents import contents_digest
from faqonnx.graph.records.metadata import REMEDY, read_names, read_record, write_names, write_record

KEY, _HARDENED_KEY, _FITTED_KEY = "faqonnx", "faqonnx.hardened", "faqonnx.fitted"
_DATA_DIGEST_VERSION = 2  # the data digest of the samples without labels; version 1 hashed `data_samples` as it is


@dataclass(frozen=True)
class Provenance:
    """How a model was converted, from which original, and for which chip. docs/formats.md explains each key."""

    method: str
    source_sha256: str
    chip: str
    faultmap_sha256: str
    mapping: str
    mapping_keys: dict[str, Any]
    mapping_sha256: str
    protected: list[str]  # the layers' names
    reordered: bool
    data_sha256: str | None = None
    data_samples: str = ""  # a short digest of each sample that the model was fitted on
    version: str = __version__
    contents_sha256: str | None = None  # of the model as it was written; the first release did not record it
    keep: list[str] = field(default_factory=list)  # what the conversion was told to leave unchanged: bias, scales
    data_digest_version: int = 1
    unknown_rate: float = 0.0  # of stuck bits beyond the fault map, that the conversion allowed for
    source_bytes: int | None = None  # of the original's weights, which a crossbar may have widened since
    covers: list[str] = field(default_factory=list)  # digests of the maps that were joined into the one it was made for
    far_from_original: bool | None = None  # so far that the model is probably of no use; None if they were not compared
    data_passages: str = ""  # of the text that it was fitted on; see data/passages.py
    opsets: dict[str, int] = field(default_factory=dict)  # by domain; they give the nodes in the contents their meaning
    further_options: dict[str, Any] = field(default_factory=dict)  # given to the conversion, and without a key above

    def is_for(self, faultmap_sha256: str) -> bool:
        """Whether the model was converted for the map with this digest, or for one that it was joined into."""
        return faultmap_sha256 in (self.faultmap_sha256, *self.covers)

    @classmethod
    def read(cls, model: Model) -> "Provenance | None":
        """Return the model's record, or None if it has not been converted."""
        record = read_record(model, KEY, _FORMAT)
        if record and record.data_sha256 and record.data_digest_version < _DATA_DIGEST_VERSION:
            return record.fitted_on([])
        return record

    def has_opsets_of(self, model: Model) -> bool:
        return self.opsets.items() <= _opsets(model).items()

    def fitted_on(self, fingerprints: Sequence[str], passages: Sequence[str] = ()) -> "Provenance":
        """Return the record with these samples added to those that the model was fitted on."""
        samples = dict.fromkeys([*self.data_samples.split(), *fingerprints])
        return replace(
            self,
            data_samples=" ".join(samples),
            data_passages=" ".join(dict.fromkeys([*self.data_passages.split(), *passages])),
            data_sha256=SampleDigest(samples).hexdigest(),
            data_digest_version=_DATA_DIGEST_VERSION,
        )

    def write(self, model: Model) -> "Provenance":
        """Record this in a model that is otherwise finished, with the digest of its contents. Return that record."""
        record = replace(self, contents_sha256=contents_digest(model), opsets=_opsets(model))
        write_record(model, KEY, _FORMAT, record)
        return record


class _Format(RecordFormat[Provenance]):
    def keys(self, record: Provenance) -> dict[str, Any]:
        """An option that was not given leaves no trace, so that adding one changes no model's bytes."""
        return {key: value for key, value in super().keys(record).items() if value or key != "further_options"}


_FORMAT = _Format(Provenance, remedy=REMEDY)


def _opsets(model: Model) -> dict[str, int]:
    """Only those that a node at the top level uses, since tools drop the others."""
    used = {"", *(node.domain for node in model.proto.graph.node)}
    return {opset.domain: opset.version for opset in model.proto.opset_import if opset.domain in used}


def carry_provenance(source: Model, rewritten: Model) -> None:
    """Keep the record true in a rewritten copy of a converted model. A source that was changed by others stays marked."""
    record = Provenance.read(source)
    if record and record.contents_sha256 == contents_digest(source) and record.has_opsets_of(source):
        record.write(rewritten)


def fitted_samples(model: Model) -> set[str]:
    """Return the fingerprints and passages of all samples that the model was calibrated, trained or hardened on."""
    record = Provenance.read(model)
    marks = [*record.data_samples.split(), *record.data_passages.split()] if record else []
    return {*marks, *(read_names(model, _FITTED_KEY) or ())}


def record_fitted(model: Model, fingerprints: Sequence[str]) -> None:
    """Add to the samples that must not judge the model, for a command that writes no provenance."""
    if fingerprints:
        write_names(model, _FITTED_KEY, dict.fromkeys([*(read_names(model, _FITTED_KEY) or ()), *fingerprints]))


def forget_conversion(model: Model) -> None:
    """Make a model that was fitted for a healthy chip an original again. Its samples still must not judge it."""
    record_fitted(model, sorted(fitted_samples(model)))
    entries = model.proto.metadata_props
    del entries[next(place for place, entry in enumerate(entries) if entry.key == KEY)]


def is_hardened(model: Model) -> bool:
    return read_names(model, _HARDENED_KEY) is not None


def record_hardened(model: Model, layers: Sequence[str]) -> None:
    write_names(model, _HARDENED_KEY, layers)
