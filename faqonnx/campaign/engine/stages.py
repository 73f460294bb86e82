"""A model cut into stages, so that a run can start at a fault and stop where its effect has died out."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx import NodeProto

from faqonnx.base.weight import Array
from faqonnx.graph.cut import ancestors, extract
from faqonnx.graph.flow import cut_points, held_for, is_free
from faqonnx.graph.scope import Scope, operator
from faqonnx.runtime.session import Session

_SPARE_SESSIONS = 16  # beyond one for each cut


@dataclass(frozen=True)
class Stage:
    """The part of a model that computes these outputs from these inputs."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Stages:
    """Plans the stages of one model, and keeps the sessions of those that ran most recently."""

    def __init__(self, scope: Scope, layers: Iterable[NodeProto], provider: str) -> None:
        self.scope, self._provider = scope, provider
        self.outputs = [output.name for output in scope.graph.output]
        ids = {id(node) for node in layers}
        before_layers = (
            cut for cut, node in cut_points(scope, ids) if id(node) in ids or operator(node) == "DynamicQuantizeLinear"
        )
        self.cuts = list(dict.fromkeys(before_layers))
        self._longest = 0  # of the chains so far, whose sessions must all stay alive
        self._sessions: OrderedDict[Stage, Session] = OrderedDict()

    def run(self, stage: Stage, values: Mapping[str, Array]) -> dict[str, Array]:
        inputs = {name: values[name] for name in stage.inputs}
        if stage not in self._sessions:
            self._sessions[stage] = Session(extract(self.scope, inputs, stage.outputs), provider=self._provider)
            if len(self._sessions) > 2 * len(self.cuts) + _SPARE_SESSIONS + self._longest:
                self._sessions.popitem(last=False)
        self._sessions.move_to_end(stage)
        return dict(zip(stage.outputs, self._sessions[stage].run(inputs), strict=True))

    def forget(self, stage: Stage) -> None:
        self._sessions.pop(stage, None)

    def cut_of(self, stage: Stage) -> str | None:
        """Return the cut that the stage ends at, if nothing else of it is needed later."""
        return stage.outputs[0] if len(stage.outputs) == 1 and stage.outputs[0] in self.cuts else None

    def is_past(self, cut: str, tensors: Collection[str]) -> bool:
        """Whether nothing after the cut reads these tensors, as a second layer with tied weights would."""
        return (ancestors(self.scope, self.outputs, [cut])[1] - {cut}).isdisjoint(tensors)

    def making(self, outputs: Sequence[str], given: Collection[str]) -> Stage:
        """Plan the stage that computes these outputs from whichever of the given tensors it needs."""
        _, names = ancestors(self.scope, outputs, given)
        return Stage(tuple(sorted(names & set(given))), tuple(outputs))

    def chain(self, given: Collection[str], stops: Sequence[str]) -> list[Stage]:
        """Plan one stage to each stop and a last to the outputs. Each also gives what the later ones need of it."""
        known, stages = set(given), []
        for wanted in [*([stop] for stop in stops), self.outputs]:
            if wanted := [name for name in wanted if name not in known]:
                nodes, _ = ancestors(self.scope, wanted, known)
                made = {name for node in nodes if not is_free(self.scope, node) for name in node.output if name}
                made.update(wanted)
                _, later = ancestors(self.scope, self.outputs, known | made)
                stages.append(self.making(sorted(made & later | set(wanted)), known))
                known |= set(stages[-1].outputs)
        self._longest = max(self._longest, len(stages))
        return stages

    def beside(self, reached: set[str], sources: Collection[str]) -> list[str]:
        """Return the other tensors, constants apart, that are needed to compute `reached` from `sources`."""
        nodes, _ = ancestors(self.scope, [name for name in self.outputs if name in reached], sources)
        needed = [name for node in nodes if not reached.isdisjoint(node.output) for name in self.scope.needs(node)]
        return sorted(
            {held for name in needed + self.outputs if name not in reached for held in held_for(self.scope, name)}
        )
