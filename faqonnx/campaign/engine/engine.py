"""Running faults without running the whole model for each.

A run starts from the fault-free activations at the fault. A sample leaves it at the first cut where its activations
are the fault-free ones again. A fault in a weight changes one output channel, which is mended in place.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.campaign.engine.stages import Stage, Stages
from faqonnx.campaign.engine.tolerance import differing, has_rows, tolerance_for
from faqonnx.campaign.injectors.faults import Fault
from faqonnx.campaign.injectors.patch import CodePatch, FloatPatch, Patch
from faqonnx.campaign.injectors.sites import Site, find_sites
from faqonnx.chip.chip import Chip
from faqonnx.data.dataset import Batch
from faqonnx.data.signature import Signature
from faqonnx.evaluation.tasks.task import Outputs, named_outputs
from faqonnx.graph.flow import downstream
from faqonnx.graph.model import Model
from faqonnx.runtime.outputs import RealValues
from faqonnx.runtime.session import CPU, find_provider

Values = dict[str, Array]
_Place = tuple[tuple[str, ...], tuple[str, ...]]  # the tensors that a fault changes, and those that its patch reads


@dataclass(frozen=True)
class Golden:
    """A batch without faults: its inputs, and the tensors at every cut and output."""

    batch: Batch
    values: Values
    output_names: list[str]
    tolerances: dict[str, Array]  # for each of those tensors and each sample, the difference that counts as none
    separable: bool  # every such tensor has a row for each sample, so a run may take some of them

    @property
    def count(self) -> int:
        """The batch's rows, with its padding."""
        return self.batch.samples + self.batch.padding

    @property
    def outputs(self) -> list[Array]:
        return [self.values[name] for name in self.output_names]


@dataclass(frozen=True)
class Effect:
    """The outputs under a fault, for the `rows` of the batch that ran to the end. There may be none."""

    golden: Golden  # the fault-free run to judge them by
    rows: Array = field(default_factory=lambda: np.zeros(0, int))
    outputs: list[Array] = field(default_factory=list)
    differs: Array = field(default_factory=lambda: np.zeros(0, bool))  # for each row: by more than the tolerance
    suspects: Array = field(default_factory=lambda: np.zeros(0, bool))  # those, and any that a tolerance may hide


@dataclass(frozen=True)
class _Route:
    """The stages that a fault in one place runs through. `sources` are the tensors that it changes first."""

    start: Stage  # from the fault-free tensors to those that the chain starts from
    chain: list[Stage]
    sources: tuple[str, ...]


class Engine:
    """Runs one model under faults. It keeps the stages of the model, and the route from each place that was hit."""

    def __init__(
        self, model: Model, chip: Chip | None, tolerance: float = 0, provider: str = CPU, one_by_one: bool = False
    ) -> None:
        """`tolerance` applies to float32 models alone, as a share of each tensor's RMS.

        Another `provider` than the CPU may round by the size of the batch, or more coarsely than float32. So there
        nothing is patched, a batch stays whole, and each route is judged by its own fault-free run.
        """
        self.model, self.chip, self.real, self._provider = model, chip, RealValues(model), provider
        self._on_cpu, signature = find_provider(provider) == CPU, Signature.of(model)
        self.signature = replace(signature, one_by_one=one_by_one or signature.one_by_one)
        self.scope, self.sites = find_sites(model, chip, unsigns=self._on_cpu)
        self._by_name = {site.name: site for site in self.sites}
        self._stages = Stages(self.scope, (site.node for site in self.sites), provider)
        self._tolerance = 0 if any(site.layer for site in self.sites) else tolerance
        self._route, self._patch = cache(self._plan_route), cache(self._make_patch)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker makes its own sessions."""
        return Engine, (self.model, self.chip, self._tolerance, self._provider, self.signature.one_by_one)

    def named(self, batch: Batch, outputs: list[Array]) -> Outputs:
        """Return a run's outputs as a task reads them."""
        return named_outputs(self.model, batch, self.real(outputs))

    def detect_batching(self, example: Batch) -> None:
        """Run one sample at a time from now on, unless the samples keep rows of their own in every layer and output."""
        if self.signature.fixed_batch or self.signature.one_by_one:
            return
        if any(node.op_type == "NonMaxSuppression" for _, node in self.scope.walk()):
            # Its samples may seem to have a row each, until a fault or a picture gives another number of boxes.
            self.signature = replace(self.signature, one_by_one=True)
            return
        names = [site.output for site in self.sites if self._can_flip(site)]
        stage = self._stages.making(sorted({*names, *self._stages.cuts, *self._stages.outputs}), example.inputs)
        shapes = []
        if all(has_rows(array, example.samples) for array in example.inputs.values()):
            for count in (1, 2):
                inputs = {name: array[:1].repeat(count, 0) for name, array in example.inputs.items()}
                with suppress(InputError):
                    values = self._stages.run(stage, inputs)
                    shapes.append([array.shape[1:] if has_rows(array, count) else count for array in values.values()])
        self._stages.forget(stage)
        self.signature = replace(self.signature, one_by_one=len(shapes) < 2 or shapes[0] != shapes[1])

    def golden(self, batch: Batch) -> Golden:
        """Run a batch without faults."""
        count, values = batch.samples + batch.padding, dict(batch.inputs)
        is_free = not self.signature.fixed_batch and not self.signature.one_by_one  # to take any number of rows
        if count == 1 and is_free and all(has_rows(array, 1) for array in values.values()):
            # A lone row gets kernels that round otherwise.
            values = {name: array.repeat(2, 0) for name, array in values.items()}
            batch, count = replace(batch, inputs=dict(values), padding=1), 2
        for stage in self._whole:
            values |= self._stages.run(stage, values)
        has_batch = count > 1 and all(has_rows(array, count) for array in values.values())
        separable = has_batch and self._on_cpu and not self.signature.fixed_batch
        tolerances = {
            name: tolerance_for(array, count, self._tolerance, robust=True)
            for name, array in values.items()
            if name not in batch.inputs
        }
        return Golden(batch, values, self._stages.outputs, tolerances, separable)

    def feature_maps(self, sites: Sequence[Site], example: Batch) -> dict[Site, Array]:
        """Return one sample of each layer's output. Those after NonMaxSuppression have no fixed size, and are left out."""
        chosen = [name for node in self.scope.ordered if node.op_type == "NonMaxSuppression" for name in node.output]
        unsized = downstream(self.scope, chosen)
        if sites and not (sites := [site for site in sites if site.output not in unsized]):
            raise InputError("After NonMaxSuppression, a layer's output has no fixed size. Choose earlier `layers`.")
        sites = list({site.output: site for site in sites}.values())
        if inner := [site.name for site in sites if not self._can_flip(site)]:
            raise InputError(
                f"The output of {inner[0]} is in a subgraph or is constant, so it cannot be hit. Leave it out of `layers`."
            )
        values = self._stages.run(self._stages.making([site.output for site in sites], example.inputs), example.inputs)
        count = example.samples + example.padding
        if mixed := [site.name for site in sites if count > 1 and not has_rows(values[site.output], count)]:
            raise InputError(
                f"The output of {mixed[0]} mixes the samples of the fixed batch. Export the model for a batch of 1."
            )
        return {site: np.atleast_1d(example.rows(values[site.output])[0]) for site in sites}

    def _can_flip(self, site: Site) -> bool:
        return site.scope is self.scope and not self.scope.is_constant(site.output)

    def run(self, faults: Sequence[Fault], golden: Golden) -> Iterator[Effect]:
        """Yield each fault's effect. Faults in one place should come together."""
        exact = not (self._tolerance and self._on_cpu)
        # A layer has two places: that of its patch, and that of its weights if the patch gives way.
        enter = lru_cache(2)(lambda place: _Entry(self._stages, self._route(place), golden, self._tolerance, exact))
        for fault in faults:
            with np.errstate(all="ignore"):
                if fault.kind != "weight":
                    effect = enter(self.place(fault)).with_flips(fault)
                elif fault.before == fault.after:
                    effect = Effect(golden)
                else:
                    patch = self._patch(site := self._by_name[fault.layer or ""])
                    patched = enter(self.place(fault)).with_patch(patch, fault) if patch else None
                    effect = patched or enter(((site.fed,), ())).with_weight(site, fault)
            yield effect

    @cached_property
    def _whole(self) -> list[Stage]:
        return self._stages.chain(self.scope.inputs, self._stages.cuts)

    def place(self, fault: Fault) -> _Place:
        """Return where the fault enters the model. Faults in one place share their route."""
        if fault.kind != "weight":
            return tuple(flips.tensor for flips in fault.flips), ()
        patch = self._patch(site := self._by_name[fault.layer or ""])
        return ((patch.target,), (patch.source,)) if patch else ((site.fed,), ())

    def _make_patch(self, site: Site) -> Patch | None:
        return (FloatPatch if self._tolerance else CodePatch).of(site) if self._on_cpu else None

    def _plan_route(self, place: _Place) -> _Route:
        (targets, read), stages = place, self._stages
        reached = downstream(self.scope, targets)
        sources = [name for name in targets if name not in downstream(self.scope, set(targets) - {name})]
        held = [*stages.beside(reached, sources), *(name for name in sources if name not in self.scope.tensors), *read]
        known = {*self.scope.inputs, *(name for stage in self._whole for name in stage.outputs)}
        last = downstream(self.scope, targets[-1:])
        stops = [name for name in targets if name not in sources]
        stops += [cut for cut in stages.cuts if cut in last and stages.is_past(cut, targets)]
        start = stages.making(sorted(set(held) - known), known)
        return _Route(start, stages.chain({*held, *sources, *(known - reached)}, stops), tuple(sources))


class _Entry:
    """A batch at the start of a route, from where it can be run under each fault of that place."""

    def __init__(self, stages: Stages, route: _Route, golden: Golden, tolerance: float, exact: bool) -> None:
        """A graph that is cut elsewhere may fuse and round otherwise, so the whole model's run cannot judge a route.

        If `exact`, the route gets a fault-free run of its own. Otherwise the tolerance covers the rounding.
        """
        self.stages, self.route, self.tolerance, scope = stages, route, tolerance, stages.scope
        self.start = start = golden.values | (stages.run(route.start, golden.values) if route.start.outputs else {})
        for name in route.sources:
            if name in scope.tensors:
                start[name] = scope.model.read(scope.tensors[name])
            if name in golden.values:
                start[name] = start[name].copy()  # a patch changes it in place
        values, own = dict(start), dict(golden.values)
        for stage in route.chain if exact else []:
            values |= (made := stages.run(stage, values))
            own |= {name: array for name, array in made.items() if name in own}
            cut = stages.cut_of(stage)
            if cut and not differing(values[cut], golden.values[cut], np.zeros_like(golden.tolerances[cut])).any():
                break
        # A vector as long as the batch may be a shape.
        has_batch = all(has_rows(start[name], golden.count) and start[name].ndim > 1 for name in route.start.outputs)
        self.golden = replace(golden, values=own, separable=golden.separable and has_batch)

    def with_weight(self, site: Site, fault: Fault) -> Effect:
        return self._follow({site.fed: site.with_weight(site.number(fault.index or 0), fault.after or 0)})

    def with_flips(self, fault: Fault) -> Effect:
        masks = {flips.tensor: flips.mask() for flips in fault.flips}
        first = self.route.sources
        changed = {name: _flipped(name, self.start[name].copy(), masks.pop(name), fault.bit) for name in first}
        return self._follow(changed, later=masks, bit=fault.bit)

    def with_patch(self, patch: Patch, fault: Fault) -> Effect | None:
        """Mend the one channel that the faulty weight changes. Return None if the patch cannot."""
        output, (before, after) = self.start[patch.target], patch.site.values(np.array([fault.before, fault.after]))
        number = patch.site.number(fault.index or 0)
        if not (channel := patch.channel(self.start[patch.source], output, number, before, after)):
            return None
        index, values = channel
        old = output[index].copy()
        # One channel's change is measured against that channel, so that a quiet one is not overlooked.
        differs = differing(values, old, tolerance_for(old, self.golden.count, self.tolerance))
        if not differs.any():
            return Effect(self.golden)
        output[index] = values
        try:
            return self._follow({}, differs)
        finally:
            output[index] = old

    def _follow(self, changed: Values, hit: Array | bool = True, later: Values | None = None, bit: int = 0) -> Effect:
        """Run the changed tensors to the outputs, and drop each sample at the first cut where it is masked.

        Only the samples that are `hit` count. In each tensor that is made `later`, its mask says where to flip the `bit`.
        """
        golden, later, values = self.golden, dict(later or {}), dict(changed)
        alive = np.full(golden.count, hit)  # a sample that has left may still run along, but no longer counts
        rows = _rows_to_run(alive, golden)

        def running(array: Array) -> Array:
            return array if len(rows) == golden.count else array[rows]

        def differs_in(name: str, array: Array) -> Array:
            return differing(array, running(golden.values[name]), running(golden.tolerances[name]))

        for stage in self.route.chain:
            values |= {name: running(self.start[name]) for name in stage.inputs if name not in values}
            values |= self.stages.run(stage, values)
            for name in later.keys() & stage.outputs:
                values[name] = _flipped(name, values[name], later.pop(name), bit)
            if (cut := self.stages.cut_of(stage)) and not later:
                alive[rows] &= differs_in(cut, values[cut])
                if not alive.any():
                    return Effect(golden)
                kept = _rows_to_run(alive[rows], golden)
                values, rows = {cut: values[cut] if len(kept) == len(rows) else values[cut][kept]}, rows[kept]
        outputs, differs = [], np.zeros(len(rows), bool)
        for name in golden.output_names:
            outputs.append((values[name] if name in values else running(self.start[name])).copy())
            differs |= differs_in(name, outputs[-1])
        differs &= alive[rows]
        return Effect(golden, rows, outputs, differs, suspects=alive[rows] if self.tolerance else differs)


def _flipped(name: str, array: Array, mask: Array, bit: int) -> Array:
    """Flip this bit of the tensor's values in place, wherever the mask says."""
    if mask.shape not in (array.shape[1:], array.shape) and mask.size != 1:
        raise InputError(
            f"The samples give {name} different shapes, and a fault has fixed positions. Give samples of one shape."
        )
    bits = array.view(f"u{array.itemsize}")
    bits ^= (mask.reshape(()) if mask.size == 1 else mask).astype(bits.dtype) << bit
    return array


def _rows_to_run(alive: Array, golden: Golden) -> Array:
    """Return the rows to go on with: never just one, since a lone row gets kernels that round otherwise."""
    if not golden.separable or len(alive) <= 2:
        return np.arange(len(alive))
    rows = np.flatnonzero(alive)
    return rows if len(rows) > 1 else np.sort([rows[0], (rows[0] + 1) % len(alive)])
