"""A model cut into stages, so that a run can start at a fault and stop where its effect has died out."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx import NodeProto

from faqonnx.graph.cut import ancestors, extract
from faqonnx.graph.scope import Scope, operator
from faqonnx.runtime.session import Session
from faqonnx.weight import Array

_SPARE_SESSIONS = 16  # beyond one for each cut


@dataclass(frozen=True)
class Stage:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Stages:
    """DequantizeLinear belongs to whichever stage reads it, which keeps onnxruntime's integer kernels."""

    def __init__(self, scope: Scope, layers: Iterable[NodeProto]) -> None:
        self.scope = scope
        self.outputs = [output.name for output in scope.graph.output]
        self.cuts = self._find_cuts({id(node) for node in layers})
        self._longest = 0  # of the chains so far, whose sessions must all stay alive
        self._sessions: OrderedDict[Stage, Session] = OrderedDict()

    def run(self, stage: Stage, values: Mapping[str, Array]) -> dict[str, Array]:
        inputs = {name: values[name] for name in stage.inputs}
        if stage not in self._sessions:
            self._sessions[stage] = Session(extract(self.scope, inputs, stage.outputs))
            if len(self._sessions) > 2 * len(self.cuts) + _SPARE_SESSIONS + self._longest:
                self._sessions.popitem(last=False)
        self._sessions.move_to_end(stage)
        return dict(zip(stage.outputs, self._sessions[stage].run(inputs), strict=True))

    def forget(self, stage: Stage) -> None:
        self._sessions.pop(stage, None)

    def is_past(self, cut: str, tensors: Collection[str]) -> bool:
        """Whether nothing after the cut reads these tensors, as a second layer with tied weights would."""
        return (ancestors(self.scope, self.outputs, [cut])[1] - {cut}).isdisjoint(tensors)

    def making(self, outputs: Sequence[str], given: Collection[str]) -> Stage:
        _, names = ancestors(self.scope, outputs, given)
        return Stage(tuple(sorted(names & set(given))), tuple(outputs))

    def chain(self, given: Collection[str], stops: Sequence[str]) -> list[Stage]:
        """One stage to each stop and a last to the outputs. Each also gives whatever the later ones need of it."""
        known, stages = set(given), []
        for wanted in [*([stop] for stop in stops), self.outputs]:
            if wanted := [name for name in wanted if name not in known]:
                nodes, _ = ancestors(self.scope, wanted, known)
                made = {name for node in nodes if not self._is_free(node) for name in node.output if name} | set(wanted)
                _, later = ancestors(self.scope, self.outputs, known | made)
                stages.append(self.making(sorted(made & later | set(wanted)), known))
                known |= set(stages[-1].outputs)
        self._longest = max(self._longest, len(stages))
        return stages

    def downstream(self, names: Collection[str]) -> set[str]:
        """These tensors, and all that depend on them."""
        reached = set(names)
        for node in self.scope.ordered:
            if not reached.isdisjoint(self.scope.needs(node)):
                reached.update(filter(None, node.output))
        return reached

    def beside(self, reached: set[str], sources: Collection[str]) -> list[str]:
        """What the nodes that make `reached` from `sources` take from elsewhere, but for constants."""
        nodes, _ = ancestors(self.scope, [name for name in self.outputs if name in reached], sources)
        needed = [name for node in nodes if not reached.isdisjoint(node.output) for name in self.scope.needs(node)]
        return sorted({held for name in needed + self.outputs if name not in reached for held in self._held_for(name)})

    def _is_free(self, node: NodeProto) -> bool:
        return operator(node) == "DequantizeLinear" or self.scope.is_constant(node.output[0])

    def _held_for(self, name: str) -> list[str]:
        node = self.scope.producers.get(name)
        if self.scope.is_constant(name):
            return []
        if node is not None and operator(node) == "DequantizeLinear" and name not in self.outputs:
            return [held for source in node.input if source for held in self._held_for(source)]
        return [name]

    def _find_cuts(self, layers: set[int]) -> list[str]:
        """The tensors, just before a layer, through which alone all earlier layers reach the outputs."""
        nodes = [node for node in self.scope.ordered if not self._is_free(node)]
        last_use = {
            held: place
            for place, node in enumerate(nodes)
            for name in self.scope.needs(node)
            for held in self._held_for(name)
        }
        for name in self.outputs:
            source = self.scope.producers.get(name)
            last_use[source.input[0] if source is not None and operator(source) == "DequantizeLinear" else name] = len(
                nodes
            )
        after_layers = self.downstream([name for node in nodes if id(node) in layers for name in node.output if name])
        live: set[str] = set()
        cuts: list[str] = []
        for place, node in enumerate(nodes):
            live = {name for name in live if last_use.get(name, -1) >= place}
            if len(live) == 1 and (id(node) in layers or operator(node) == "DynamicQuantizeLinear"):
                cuts += live
            live |= after_layers.intersection(node.output)
        return list(dict.fromkeys(cuts))
