"""A model's accuracy, on healthy hardware or on one faulty chip."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping import Mapping
from faqonnx.errors import InputError
from faqonnx.files import PathLike
from faqonnx.graph.layer import Layer
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.network import Network, find_network
from faqonnx.graph.provenance import Provenance
from faqonnx.progress import Progress, silent
from faqonnx.results import Result
from faqonnx.runtime.bench import Bench
from faqonnx.runtime.dataset import Dataset, DataSource
from faqonnx.runtime.exact import Change
from faqonnx.runtime.metrics import Interval, wilson_interval
from faqonnx.runtime.recorded import recorded_hardware
from faqonnx.runtime.session import CPU, Session, find_provider
from faqonnx.weight import Array


@dataclass(frozen=True)
class Evaluation(Result):
    """Shares are from 0 to 1, with 95% Wilson intervals. A figure is None without the labels or reference that it needs."""

    samples: int
    accuracy: float | None
    accuracy_interval: Interval | None
    top5: float | None
    top5_interval: Interval | None
    agreement: float | None
    cosine: float | None
    sqnr_db: float | None
    reference_accuracy: float | None
    nan_samples: int
    provider: str
    chip: str | None = None
    mapping: str | None = None
    protected: list[str] = field(default_factory=list)
    float_layers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def figures(self) -> dict[str, Any]:
        return self.named(*(field.name for field in fields(self)))


def evaluate(
    model: ModelSource,
    data: DataSource,
    *,
    faultmap: FaultMap | PathLike | None = None,
    reference: ModelSource | None = None,
    mapping: Mapping | PathLike | None = None,
    protect: str | Sequence[str] | None = None,
    preprocess: PathLike | None = None,
    classes: PathLike | None = None,
    provider: str = CPU,
    batch_size: int | None = None,
    progress: Progress = silent,
) -> Evaluation:
    """Run a model, with the weights that the chip would read if `faultmap` is given. `reference` runs without faults.

    `mapping` and `protect` default to what a converted model records.
    """
    provider, dataset, network = (
        find_provider(provider),
        Dataset.load(data, preprocess, classes),
        find_network(Model.load(model)),
    )
    hardware: dict[str, Any] = {"float_layers": network.float_layers}
    if faultmap is not None:
        chip, notes = recorded_chip(network.model, faultmap, mapping, protect)
        placed = chip.place(network.weights) if network.layers else {}
        protected = [layer.name for layer in network.layers if layer.name not in placed]
        hardware |= {"chip": chip.faultmap.name, "mapping": chip.mapping.name, "protected": protected, "notes": notes}
        session = on_chip(network, chip, provider)
    elif mapping is not None or protect:
        raise InputError("--mapping and --protect describe a faulty chip, but none is given. Add --faultmap.")
    else:
        session = Session.exact(network.model, provider=provider)
    original = None if reference is None else Session.exact(Model.load(reference), provider=provider)
    bench = Bench(dataset, original, batch_size=batch_size)
    scores = bench.score(session, progress)
    top1, top5 = (None if (hits := scores.correct(top)) is None else float(hits.mean()) for top in (1, 5))
    if top1 is None and original is None:
        raise InputError(
            f"{dataset.name} has no labels to judge by. Add labels, or compare with the original: --reference."
        )
    intervals = [None if share is None else wilson_interval(share, scores.samples) for share in (top1, top5)]
    likeness = scores.agreement, scores.cosine, scores.sqnr_db, bench.expected.accuracy
    return Evaluation(
        scores.samples, top1, intervals[0], top5, intervals[1], *likeness, scores.nan_samples, provider, **hardware
    )


def on_chip(network: Network, chip: Chip, provider: str = CPU) -> Session:
    return Session.exact(network.model, read_back(network, chip), provider=provider)


def read_back(network: Network, chip: Chip) -> Change:
    """Gives each layer the codes that the chip reads for it."""
    network.require_weights()
    placed = chip.place(network.weights)

    def change(layer: Layer) -> Array | None:
        if layer.name not in placed:
            return None
        codes = layer.codes()
        placed[layer.name].require_fit(codes)
        read = placed[layer.name].cells(chip.faultmap).read_back(codes)
        return None if np.array_equal(read, codes) else read

    return change


def recorded_chip(
    model: Model, faultmap: FaultMap | PathLike, mapping: Mapping | PathLike | None, protect: str | Sequence[str] | None
) -> tuple[Chip, list[str]]:
    """The chip, with the hardware that the model records wherever none is given, and notes that say so."""
    layout, patterns, notes = recorded_hardware(model, mapping, protect)
    chip, record = Chip.load(faultmap, layout, patterns), Provenance.read(model)
    if record and record.faultmap_sha256 != chip.faultmap.digest:
        notes.append(f"The model was converted for another fault map, that of {record.chip}.")
    return chip, notes
