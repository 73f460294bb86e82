"""All that decides a conversion's result, but for the chip."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from faqonnx.base.digests import settings_digest
from faqonnx.chip.placed import PlacedModel
from faqonnx.conversion.options import ConversionOptions, Method
from faqonnx.evaluation.options import TaskOptions
from faqonnx.graph.records.provenance import Provenance

if TYPE_CHECKING:
    from faqonnx.data.holdout import Holdout

_OWN_KEYS = ("reorder", "keep", "unknown_rate")  # the options that a record has keys for; any others share one


@dataclass(frozen=True)
class Recipe:
    """A model's record, a fleet's resumption and a training's checkpoint all take the options from here, whole."""

    source_sha256: str
    method: Method
    options: ConversionOptions
    judging: TaskOptions  # by which the held-back samples choose between methods
    holdout: "Holdout | None"

    @property
    def digest(self) -> str:
        """Equal digests give equal models for one chip, under the same software. The user's metric has no say in them."""
        judging, data = replace(self.judging, metric=None), self.holdout and self.holdout.digest
        return settings_digest([self.source_sha256, self.method, self.options, judging, data])

    def provenance(self, placed: PlacedModel, *, reordered: bool, source_bytes: int) -> Provenance:
        """Return the record of a conversion by this recipe."""
        faultmap, mapping = placed.chip.faultmap, placed.chip.mapping
        record = Provenance(
            method=self.method,
            source_sha256=self.source_sha256,
            chip=faultmap.name,
            faultmap_sha256=faultmap.digest,
            mapping=mapping.name,
            mapping_keys=mapping.keys,
            mapping_sha256=mapping.digest,
            protected=placed.protected,
            reordered=reordered,
            keep=list(self.options.keep),
            unknown_rate=self.options.unknown_rate,
            further_options={name: value for name, value in self.options.given.items() if name not in _OWN_KEYS},
            source_bytes=source_bytes,
            covers=list(faultmap.joined),
        )
        return record.fitted_on(self.holdout.fingerprints, self.holdout.passages) if self.holdout else record
