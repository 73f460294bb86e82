"""Running faults without running the whole model for each.

A run starts from the fault-free activations at the fault. A sample leaves it at the first cut where its activations
are the fault-free ones again. A fault in a weight changes one output channel, which is mended in place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.campaign.engine.stages import Stage, Stages
from faqonnx.campaign.engine.tolerance import differing, has_rows, tolerance_for
from faqonnx.campaign.injectors.faults import Fault
from faqonnx.campaign.injectors.patch import Channel, CodePatch, FloatPatch, Patch
from faqonnx.campaign.injectors.sites import Site, find_sites
from faqonnx.chip.chip import Chip
from faqonnx.data.dataset import Batch
from faqonnx.data.signature import Signature
from faqonnx.graph.flow import downstream
from faqonnx.graph.model import Model
from faqonnx.runtime.session import CPU, find_provider

Values = dict[str, Array]
_Place = tuple[tuple[str, ...], str]  # the tensors that a fault changes, and the layer if it is one that can be patched


@dataclass(frozen=True)
class Golden:
    """A batch without faults: its inputs, and the tensors at every cut and output."""

    batch: Batch
    values: Values
    tolerances: dict[str, Array]  # for each of those tensors and each sample, the difference that counts as none
    separable: bool  # every such tensor has a row for each sample, so a run may take some of them

    @property
    def count(self) -> int:
        """The batch's rows, with its padding."""
        return self.batch.samples + self.batch.padding


@dataclass(frozen=True)
class Effect:
    """The outputs under a fault, for the `rows` of the batch whose outputs differ."""

    rows: Array
    outputs: list[Array]
    whole: list[Array] | None = None  # the outputs just as the model gave them, if all rows ran to the end


@dataclass(frozen=True)
class _Route:
    """The stages that a fault in one place runs through. `sources` are the tensors that it changes first."""

    start: Stage  # from the fault-free tensors to those that the chain starts from
    chain: list[Stage]
    sources: tuple[str, ...]


class Engine:
    """Runs one model under faults. It keeps the stages of the model, and the route from each place that was hit."""

    def __init__(
        self,
        model: Model,
        chip: Chip | None = None,
        tolerance: float = 0,
        one_by_one: bool = False,
        provider: str = CPU,
    ) -> None:
        """`tolerance` applies to float32 models alone, as a share of each tensor's RMS.

        Another `provider` than the CPU may round by the size of the batch, or more coarsely than float32. So there
        nothing is patched, a batch stays whole, and each route is judged by its own fault-free run.
        """
        self._on_cpu = find_provider(provider) == CPU
        self.signature = Signature.of(model)
        self.signature = replace(self.signature, one_by_one=one_by_one or self.signature.one_by_one)
        self.scope, self.sites = find_sites(model, chip, unsigns=self._on_cpu)
        self._by_name = {site.name: site for site in self.sites}
        self._stages = Stages(self.scope, (site.node for site in self.sites), provider)
        self._tolerance = 0 if any(site.layer for site in self.sites) else tolerance
        # If set, it tells for each sample whether two runs give different answers, which no tolerance may excuse.
        self.answers_changed: Callable[[list[Array], list[Array]], Array | None] | None = None
        self._routes: dict[_Place, _Route] = {}
        self._patches: dict[str, Patch | None] = {}  # by layer

    @property
    def outputs(self) -> list[str]:
        return self._stages.outputs

    def detect_batching(self, example: Batch) -> None:
        """Run one sample at a time from now on, unless the samples keep rows of their own in every layer and output."""
        if self.signature.fixed_batch or self.signature.one_by_one:
            return
        if any(node.op_type == "NonMaxSuppression" for _, node in self.scope.walk()):
            # Its samples may seem to have a row each, until a fault or a picture gives another number of boxes.
            self.signature = replace(self.signature, one_by_one=True)
            return
        names = [
            site.output for site in self.sites if site.scope is self.scope and not self.scope.is_constant(site.output)
        ]
        stage = self._stages.making(sorted({*names, *self._stages.cuts, *self.outputs}), example.inputs)
        shapes = []
        if all(has_rows(array, example.samples) for array in example.inputs.values()):
            for count in (1, 2):
                with suppress(InputError):
                    values = self._stages.run(
                        stage, {name: array[:1].repeat(count, 0) for name, array in example.inputs.items()}
                    )
                    shapes.append([array.shape[1:] if has_rows(array, count) else count for array in values.values()])
        self._stages.forget(stage)
        self.signature = replace(self.signature, one_by_one=len(shapes) < 2 or shapes[0] != shapes[1])

    def golden(self, batch: Batch) -> Golden:
        """Run a batch without faults."""
        count = batch.samples + batch.padding
        values = dict(batch.inputs)
        if (
            count == 1
            and not self.signature.fixed_batch
            and not self.signature.one_by_one
            and all(len(np.atleast_1d(array)) == 1 and array.ndim for array in values.values())
        ):
            values = {
                name: array.repeat(2, 0) for name, array in values.items()
            }  # a lone row gets kernels that round otherwise
            batch, count = replace(batch, inputs=dict(values), padding=1), 2
        for stage in self._whole:
            values |= self._stages.run(stage, values)
        separable = (
            self._on_cpu
            and count > 1
            and not self.signature.fixed_batch
            and all(has_rows(array, count) for array in values.values())
        )
        tolerances = {
            name: tolerance_for(array, count, self._tolerance, robust=True)
            for name, array in values.items()
            if name not in batch.inputs
        }
        return Golden(batch, values, tolerances, separable)

    def feature_maps(self, sites: Sequence[Site], example: Batch) -> dict[Site, Array]:
        """Return one sample of each layer's output. Those after NonMaxSuppression have no fixed size, and are left out."""
        chosen = [name for node in self.scope.ordered if node.op_type == "NonMaxSuppression" for name in node.output]
        unsized = downstream(self.scope, chosen)
        if sites and not (sites := [site for site in sites if site.output not in unsized]):
            raise InputError("After NonMaxSuppression, a layer's output has no fixed size. Choose earlier `layers`.")
        sites = list({site.output: site for site in sites}.values())
        if inner := [
            site.name for site in sites if site.scope is not self.scope or site.scope.is_constant(site.output)
        ]:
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

    def run(self, faults: Sequence[Fault], golden: Golden) -> Iterator[tuple[Golden, Effect]]:
        """Yield each fault's effect, with the fault-free run to judge it by. Faults in one place should come together."""
        place, prepared = None, dict[_Place, tuple[_Route, Values, Golden]]()

        def entering(place: _Place) -> tuple[_Route, Values, Golden]:
            if place not in prepared:
                route = self._routes.get(place) or self._routes.setdefault(place, self._route(place))
                prepared[place] = route, *self._prepare(route, golden)
            return prepared[place]

        for fault in faults:
            if fault.before is not None and fault.before == fault.after:
                yield golden, _NO_EFFECT
                continue
            if (wanted := self.place(fault)) != place:
                place = wanted
                prepared.clear()
            with np.errstate(all="ignore"):
                route, start, own = entering(place)
                if fault.kind != "weight":
                    effect = self._with_flips(fault, route, start, own)
                elif place[1] and (channel := self._channel(fault, start)):
                    effect = self._with_channel(channel, route, start, own)
                else:
                    route, start, own = entering(self._place_of_weights(fault))
                    effect = self._with_weight(fault, route, start, own)
            yield own, effect

    @cached_property
    def _whole(self) -> list[Stage]:
        return self._stages.chain(self.scope.inputs, self._stages.cuts)

    def place(self, fault: Fault) -> _Place:
        """Return where the fault enters the model. Faults in one place share their route."""
        if fault.kind != "weight":
            return tuple(flips.tensor for flips in fault.flips), ""
        site = self._by_name[fault.layer or ""]
        if self._on_cpu and site.name not in self._patches:
            self._patches[site.name] = FloatPatch.of(site) if self._tolerance else CodePatch.of(site)
        patch = self._patches.get(site.name)
        return ((patch.target,), site.name) if patch else self._place_of_weights(fault)

    def _place_of_weights(self, fault: Fault) -> _Place:
        return (self._by_name[fault.layer or ""].fed,), ""

    def _route(self, place: _Place) -> _Route:
        (targets, patched), stages = place, self._stages
        reached = downstream(self.scope, targets)
        sources = [
            name
            for name in targets
            if name not in downstream(self.scope, [other for other in targets if other != name])
        ]
        held = stages.beside(reached, sources) + [name for name in sources if name not in self.scope.tensors]
        held += [patch.source] if patched and (patch := self._patches[patched]) else []
        known = {*self.scope.inputs, *(name for stage in self._whole for name in stage.outputs)}
        last = downstream(self.scope, targets[-1:])
        stops = [name for name in targets if name not in sources] + [
            cut for cut in stages.cuts if cut in last and stages.is_past(cut, targets)
        ]
        start = stages.making(sorted(set(held) - known), known)
        return _Route(start, stages.chain({*held, *sources, *(known - reached)}, stops), tuple(sources))

    def _prepare(self, route: _Route, golden: Golden) -> tuple[Values, Golden]:
        """Return the tensors that a route starts from, and the route's own fault-free run.

        A graph that is cut elsewhere may fuse and round otherwise, so the whole model's run cannot judge it.
        """
        start = golden.values | (self._stages.run(route.start, golden.values) if route.start.outputs else {})
        start |= {
            name: self.scope.model.read(self.scope.tensors[name])
            for name in route.sources
            if name in self.scope.tensors
        }
        start |= {
            name: start[name].copy() for name in route.sources if name in golden.values
        }  # a patch changes it in place
        values, own = dict(start), dict(golden.values)
        for stage in [] if self._tolerance and self._on_cpu else route.chain:  # a tolerance covers the rounding
            values |= (made := self._stages.run(stage, values))
            own |= {name: array for name, array in made.items() if name in own}
            cut = self._cut_of(stage)
            if cut and not differing(values[cut], golden.values[cut], np.zeros_like(golden.tolerances[cut])).any():
                break
        count = golden.count
        rows = all(has_rows(start[name], count) and start[name].ndim > 1 for name in route.start.outputs)  # no shapes
        return start, Golden(golden.batch, own, golden.tolerances, golden.separable and rows)

    def _with_flips(self, fault: Fault, route: _Route, start: Values, golden: Golden) -> Effect:
        masks = {flips.tensor: flips.mask() for flips in fault.flips}

        def flipped(name: str, array: Array, fresh: bool) -> Array:
            mask, bits = masks[name], array.view(f"u{array.itemsize}")
            if mask.shape not in (array.shape[1:], array.shape) and mask.size != 1:
                raise InputError(
                    f"The samples give {name} different shapes, and a fault has fixed positions. Give samples of one shape."
                )
            flips = mask.astype(bits.dtype) << fault.bit
            return np.asarray(np.bitwise_xor(bits, flips, out=bits if fresh else None)).view(array.dtype)

        changed = {name: flipped(name, start[name], False) for name in route.sources}
        later = {name: flipped for name in masks if name not in changed}
        return self._follow(route, start, changed, golden, np.arange(golden.count), later)

    def _with_weight(self, fault: Fault, route: _Route, start: Values, golden: Golden) -> Effect:
        site = self._by_name[fault.layer or ""]
        weights = site.with_weight(site.number(fault.index or 0), fault.after or 0)
        return self._follow(route, start, {site.fed: weights}, golden, np.arange(golden.count), {})

    def _channel(self, fault: Fault, start: Values) -> Channel | None:
        patch = self._patches[fault.layer or ""]
        assert patch
        before, after = patch.site.values(np.array([fault.before, fault.after]))
        return patch.channel(
            start[patch.source], start[patch.target], patch.site.number(fault.index or 0), before, after
        )

    def _with_channel(self, channel: Channel, route: _Route, start: Values, golden: Golden) -> Effect:
        output = start[route.sources[0]]
        old = output[channel.index].copy()
        # One channel's change is measured against that channel, so that a quiet one is not overlooked.
        differs = differing(channel.values, old, tolerance_for(old, golden.count, self._tolerance))
        if not differs.any():
            return _NO_EFFECT
        output[channel.index] = channel.values
        try:
            return self._follow(route, start, {}, golden, np.flatnonzero(np.broadcast_to(differs, golden.count)), {})
        finally:
            output[channel.index] = old

    def _follow(
        self,
        route: _Route,
        start: Values,
        changed: Values,
        golden: Golden,
        rows: Array,
        later: dict[str, Callable[..., Array]],
    ) -> Effect:
        """Run the changed tensors to the outputs, and drop each sample at the first cut where it is masked."""
        count = golden.count
        alive = np.isin(np.arange(count), rows)  # a sample that has left may still run along, but no longer counts
        rows, values = _rows_to_run(rows, count, golden), dict(changed)
        for stage in route.chain:
            for name in stage.inputs:
                if name not in values:
                    values[name] = start[name] if len(rows) == count else start[name][rows]
            values |= self._stages.run(stage, values)
            for name in later.keys() & stage.outputs:
                values[name] = later.pop(name)(name, values[name], True)
            if (cut := self._cut_of(stage)) and not later:
                expected, tolerances = golden.values[cut], golden.tolerances[cut]
                differs = differing(
                    values[cut], *((expected, tolerances) if len(rows) == count else (expected[rows], tolerances[rows]))
                )
                alive[rows] &= differs
                if not alive.any():
                    return _NO_EFFECT
                kept = _rows_to_run(np.flatnonzero(alive[rows]), len(rows), golden)
                values = {cut: values[cut] if len(kept) == len(rows) else values[cut][kept]}
                rows = rows[kept]
        outputs = [
            values[name] if name in values else start[name][rows] if len(rows) < count else start[name]
            for name in self.outputs
        ]
        differs = np.zeros(len(rows), bool)
        for name, output in zip(self.outputs, outputs, strict=True):
            picked = slice(None) if len(rows) == count else rows
            differs |= differing(
                output,
                golden.values[name][picked] if output.ndim else golden.values[name],
                golden.tolerances[name][picked],
            )
        if self._tolerance and self.answers_changed and not differs.all():
            fault_free = [golden.values[name] for name in self.outputs]
            ours = [each if has_rows(each, len(rows)) else each[None] for each in outputs]
            changed_answers = self.answers_changed(
                ours, [each[rows] if has_rows(each, count) else each[None] for each in fault_free]
            )
            differs |= False if changed_answers is None else changed_answers
        differs &= alive[rows]
        return Effect(
            rows[differs],
            [output[differs] if has_rows(output, len(rows)) else output[None].copy() for output in outputs],
            whole=[output.copy() for output in outputs] if len(rows) == count and not golden.separable else None,
        )

    def _cut_of(self, stage: Stage) -> str | None:
        """Return the cut that the stage ends at, if nothing else of it is needed later."""
        return stage.outputs[0] if len(stage.outputs) == 1 and stage.outputs[0] in self._stages.cuts else None


_NO_EFFECT = Effect(np.zeros(0, int), [])


def _rows_to_run(rows: Array, count: int, golden: Golden) -> Array:
    """Return the rows to go on with: never just one, since a lone row gets kernels that round otherwise."""
    if not golden.separable or count <= 2:
        return np.arange(count)
    return rows if len(rows) > 1 else np.sort([rows[0], (rows[0] + 1) % count])
