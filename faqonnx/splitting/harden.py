"""Making a model withstand faults in its arithmetic."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx.inliner import inline_local_functions

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.base.text import split_list
from faqonnx.campaign.injectors.sites import Site, find_sites, select
from faqonnx.data.dataset import Batch, Dataset, DataSource
from faqonnx.data.holdout import Holdout
from faqonnx.data.options import DataOptions
from faqonnx.evaluation.estimates import Interval, wilson_interval
from faqonnx.evaluation.evaluator import Evaluator
from faqonnx.evaluation.options import TaskOptions
from faqonnx.graph.builder import Builder, with_opset, with_outputs
from faqonnx.graph.cut import prune
from faqonnx.graph.halves import LOWEST, LinkFormat, SplitModel, SplitSource, as_whole, load_parts
from faqonnx.graph.model import Model
from faqonnx.graph.records.provenance import carry_provenance, is_hardened, record_fitted, record_hardened
from faqonnx.runtime.session import Session
from faqonnx.splitting.guards import ChannelRanges, fix_link_range, insert_guard

MAX_SAMPLES, MAX_VALUES = 4096, 1 << 26  # 445 pictures of 224 x 224
_OPSET = 11  # for Round
_TIMING_SECONDS = 0.3


@dataclass(frozen=True)
class Hardening(Result):
    """A guarded model, and what its guards cost.

    The accuracies and the agreement are measured without faults, on samples that nothing was fitted on. They are None
    if there are no such samples.
    """

    model: Model | SplitModel = field(repr=False)
    guarded: list[str]
    unguarded: list[str]  # chosen, but with an output that is in a subgraph, constant or infinite
    saturating_link: bool
    samples: int
    test_samples: int
    accuracy_before: float | None
    accuracy_after: float | None
    agreement: float | None
    seconds_before: float  # for each sample
    seconds_after: float
    output: Path | None
    notes: list[str] = field(default_factory=list)  # on what was skipped or assumed in reading the data

    @property
    def agreement_interval(self) -> Interval | None:
        return None if self.agreement is None else wilson_interval(self.agreement, self.test_samples)


@public(DataOptions)
def harden(
    model: SplitSource,
    data: DataSource,
    output: PathLike | None = None,
    *,
    layers: str | Sequence[str] = (),
    test_data: DataSource | None = None,
    force: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Hardening:
    """Guard each layer's output, or those of `layers`; of a split model, the head's. `data` sets the ranges.

    The result is judged on `test_data`, or else on a tenth of `data` that is set aside.
    """
    original = load_parts(model)
    head = original.head if isinstance(original, SplitModel) else original
    if is_hardened(head):
        raise InputError(f"{head.name} is hardened already. Harden the original, with all the layers that you want.")
    reading = DataOptions.among(options)
    whole, test = as_whole(original), None if test_data is None else Dataset.open(test_data, reading, beside=data)
    holdout = Holdout.with_test(Dataset.open(data, reading, beside=test_data), whole, MAX_SAMPLES, MAX_VALUES, test)
    if output is not None:
        original.check_output(output, force=force, inputs=[*holdout.files, *head.files])

    hardened, guards = _guarded(head, split_list(layers), holdout.fitting, progress)
    record_fitted(hardened, holdout.fingerprints + holdout.passages)
    carry_provenance(head, hardened)
    result = replace(original, head=hardened) if isinstance(original, SplitModel) else hardened
    before, after = Session.exact(whole), Session.exact(as_whole(result))
    scores = None
    gives_answers = result is not hardened or not LinkFormat.read(head)  # a lone head does not
    if holdout.test and gives_answers:
        scores = Evaluator(whole, holdout.test, before, TaskOptions()).score(after, progress)
    figures = scores.values if scores else {}
    seconds_before, seconds_after = _run_times([before, after], max(holdout.fitting, key=lambda batch: batch.samples))
    if output is not None:
        result.save(output, force=force)
    return Hardening(
        model=result,
        **guards,
        samples=len(holdout.fingerprints),
        test_samples=scores.samples if scores else 0,
        accuracy_before=figures.get("reference_top1"),
        accuracy_after=figures.get("top1"),
        agreement=figures.get("agreement"),
        seconds_before=seconds_before,
        seconds_after=seconds_after,
        output=None if output is None else Path(output),
        notes=holdout.notes,
    )


def _guarded(model: Model, layers: list[str], batches: list[Batch], progress: Progress) -> tuple[Model, dict[str, Any]]:
    """Return a copy with guards, whose ranges are measured on these batches, and what a `Hardening` says of them."""
    copy = with_opset(model, _OPSET)
    copy.proto = inline_local_functions(copy.proto) if copy.proto.functions else copy.proto
    scope, sites = find_sites(copy, None)
    sites = select(sites, scope, layers, None, "--")
    outputs = {
        name: site
        for site in sites
        for name in (site.output, *site.used_outputs[1:])
        if site.scope is scope and not scope.is_constant(name)
    }
    ranged = scope.producers.get(LOWEST) if LinkFormat.read(model) else None
    latent = [] if ranged is None else [ranged.input[0]]
    ranges, builder = _measure(copy, dict.fromkeys(latent) | outputs, batches, progress), Builder(copy)
    for tensor in filter(ranges.__contains__, outputs):
        insert_guard(builder, tensor, ranges[tensor])
    if latent:
        fix_link_range(builder, ranges[latent[0]].extremes.min(), ranges[latent[0]].extremes.max())
    builder.sort()
    prune(copy)
    guarded = [site.name for site in sites if site.output in outputs and site.output in ranges]
    record_hardened(copy, guarded)
    unguarded = [site.name for site in sites if site.name not in guarded]
    return copy, {"guarded": guarded, "unguarded": unguarded, "saturating_link": bool(latent)}


def _measure(
    model: Model, tensors: dict[str, Site | None], batches: list[Batch], progress: Progress
) -> dict[str, ChannelRanges]:
    """Run the batches, and return the ranges of each of these tensors that stays finite."""
    own = [output.name for output in model.proto.graph.output]
    watched = with_outputs(model, [name for name in tensors if name not in own])
    session, ranges = Session.exact(watched), dict[str, ChannelRanges]()
    for done, batch in enumerate(batches):
        progress("Measuring ranges", done, len(batches))
        values = dict(zip(session.output_shapes, session.run(batch.inputs), strict=True))
        for name, site in tensors.items():
            if name not in ranges:
                ranges[name] = ChannelRanges(values[name], site.filter_axis(values[name].shape) if site else None)
            ranges[name].add(values[name], batch.samples + batch.padding, done % 2)
    return {name: measured for name, measured in ranges.items() if np.isfinite(measured.extremes).all()}


def _run_times(sessions: list[Session], batch: Batch) -> list[float]:
    """Return each session's best time for one sample. They take turns, so that other work slows all alike."""
    rounds: list[list[float]] = []
    while len(rounds) < 3 or (np.sum(rounds) < _TIMING_SECONDS and len(rounds) < 200):
        rounds.append([])
        for session in sessions:
            start = time.perf_counter()
            session.run(batch.inputs)
            rounds[-1].append(time.perf_counter() - start)
    return list((np.min(rounds, 0) / (batch.samples + batch.padding)).tolist())
