"""Finding where a model can be cut into a head and a tail, and cutting it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from faqonnx.base.errors import InputError, listing
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.results import Result
from faqonnx.data.dataset import DataSource
from faqonnx.data.options import DataOptions
from faqonnx.graph.cut import ancestors
from faqonnx.graph.flow import Head, as_codes, cut_points
from faqonnx.graph.halves import LinkFormat, SplitModel
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.operators import traits
from faqonnx.graph.records.provenance import Provenance, is_hardened
from faqonnx.graph.scope import Scope
from faqonnx.splitting.trace import Cut, Trace


@dataclass(frozen=True)
class Cuts(Result):
    """The places where a model can be cut, and the bytes of one sample's input to compare them with."""

    input_bytes: int
    cuts: list[Cut]


@dataclass(frozen=True)
class Splitting(Result):
    """A model that has been cut in two, and what its cut sends."""

    model: SplitModel = field(repr=False)
    input_bytes: int
    cut: Cut
    output: Path | None

    def json_keys(self) -> dict[str, Any]:
        return vars(self.cut) | self.named("input_bytes", "output")


@public(DataOptions)
def list_cuts(model: ModelSource, *, data: DataSource | None = None, **options: Any) -> Cuts:
    """List the places where one tensor carries all that the layers have computed.

    Masks and other inputs may cross beside it. `data` gives a sample to size the tensors by; without it one is made up.
    """
    scope = Scope(_uncut(model))
    layers = {id(node) for node in scope.nodes if traits(node).weights and any(map(scope.is_constant, node.input[:4]))}
    places = dict.fromkeys(as_codes(scope, name) for name, _ in cut_points(scope, layers))
    head, stages = Head(scope), []  # each place lies after the one before it, so one head grows through them all
    for name in filter(head.needed_tensors.__contains__, places):
        passed = head.extend([name])
        cut = [name, *(other for other in head.crossing if other != name)]
        stages.append((passed, cut if head.has_two_sides else []))
    trace = Trace(scope, {name for _, cut in stages for name in cut}, data, DataOptions.among(options))
    work = accumulate(trace.work(passed) for passed, _ in stages)
    cuts = [
        trace.cut(cut, head_work)
        for (_, cut), head_work in zip(stages, work, strict=True)
        if cut and all(isinstance(trace.values[name], np.ndarray) for name in cut)
    ]
    return Cuts(trace.input_bytes, cuts)


@public(DataOptions)
def split(
    model: ModelSource,
    at: str | Sequence[str],
    output: PathLike | None = None,
    *,
    data: DataSource | None = None,
    force: bool = False,
    **options: Any,
) -> Splitting:
    """Cut a model into a head that ends at the tensors `at` and a tail. A quantized model is cut at its codes."""
    original = _uncut(model)
    scope = Scope(original)
    names = _separating(scope, [at] if isinstance(at, str) else at)
    trace = Trace(scope, set(names), data, DataOptions.among(options))
    # This must never change: a head that is deployed already has to fit a tail that is split from the original later.
    pair = hashlib.sha256(repr((original.digest(), names)).encode()).hexdigest()[:16]
    halves = SplitModel.at(original, LinkFormat(pair, [trace.link_tensor(name) for name in names]))
    if output is not None:
        halves.check_output(output, force=force, inputs=trace.files)
        halves.save(output, force=force)
    return Splitting(
        model=halves,
        input_bytes=trace.input_bytes,
        cut=trace.cut(names, trace.work(ancestors(scope, names)[0])),
        output=None if output is None else Path(output),
    )


def _uncut(source: ModelSource) -> Model:
    model = Model.load(source)
    if LinkFormat.read(model):
        raise InputError(f"{model.name} is a head or a tail already. Split the original.")
    if record := Provenance.read(model):
        raise InputError(
            f"{model.name} is converted for the chip {record.chip}, which will hold only the head."
            " Split the original, and then convert its head."
        )
    if is_hardened(model):
        raise InputError(
            f"{model.name} is hardened, and a cut could part a layer from its guard. Split first, then harden."
        )
    return model


def _separating(scope: Scope, wanted: Sequence[str]) -> list[str]:
    """Return the tensors that the user named, or raise an InputError unless they separate the model in two."""
    model, hint = scope.model.name, "`faqonnx split` without --at lists the cuts."
    nodes = {node.name: node.output[0] for node in scope.nodes if node.name}
    names = [name if name in scope.producers or name in scope.inputs else nodes.get(name, name) for name in wanted]
    for name in names:
        if name not in scope.inputs and (name not in scope.producers or scope.is_constant(name)):
            near = get_close_matches(name, [each for each in scope.producers if not scope.is_constant(each)], 3)
            raise InputError(
                f"{model} computes no tensor '{name}'{f'; nearest are {listing(near)}' if near else ''}. {hint}"
            )
    names = list(dict.fromkeys(as_codes(scope, name) for name in names))
    head = Head(scope)
    head.extend(names)
    crosses = head.crossing
    if others := [name for name in crosses if name not in names]:
        raise InputError(
            f"The cut at {listing(names)} does not separate {model}: {listing(others, 20)} would cross it too."
            f" Add --at for each of them, or cut elsewhere: {hint}"
        )
    names = [name for name in names if name in crosses]
    if not (head.has_two_sides and any(name in scope.producers for name in names)):
        raise InputError(f"The cut at {listing(wanted)} leaves nothing of {model} on one side. {hint}")
    return names
