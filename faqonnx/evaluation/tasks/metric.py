"""The user's own figures, beside those of the model's task."""

import inspect
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.scripts import ScriptFunction, users_code
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch, spread
from faqonnx.data.labels import join_labels
from faqonnx.evaluation import estimates
from faqonnx.evaluation.comparison import Comparison
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.tasks.task import Example, Measurements, Outputs, Task

MAX_KEPT_BYTES = 1 << 31
_RESAMPLES = 400
_RUINED_SAMPLES = 50  # each costs a call on all samples for each kind of ruin
_REMEDY = "It takes (outputs, reference_outputs, targets), and returns a dict of numbers, or of arrays with one for each sample."
_ANY = (-math.inf, math.inf)
# What a ruined model might give in place of an output: another sample's, nothing, or the opposite.
_RUINS: tuple[Callable[[Array], Array], ...] = (
    lambda output: np.roll(output, max(len(output) // 2, 1), axis=0),
    np.zeros_like,
    lambda output: ~output if output.dtype == np.bool_ else -output,
)


class _Wrapped(NamedTuple):
    """What the model's own task read, and the outputs themselves."""

    inner: Any
    outputs: list[Array]


class _Arguments(NamedTuple):
    """What the user's function is called with. Each array has a row for each sample."""

    outputs: list[Array]
    reference: list[Array] | None
    targets: Array | None
    inputs: dict[str, Array] | None  # only if it asks for them

    @classmethod
    def joined(cls, parts: Sequence["_Arguments"]) -> "_Arguments":
        outputs, reference, targets, inputs = zip(*parts, strict=True)
        return cls(
            [join_labels(each) for each in zip(*outputs, strict=True)],
            reference[0] and [join_labels(each) for each in zip(*reference, strict=True)],
            None if targets[0] is None else join_labels(targets),
            inputs[0] and {name: join_labels([each[name] for each in inputs]) for name in inputs[0]},
        )

    @property
    def arrays(self) -> list[Array]:
        return [*self.outputs, *(self.reference or ()), *(self.inputs or {}).values()]

    def mapped(self, function: Callable[[Array], Array]) -> "_Arguments":
        return _Arguments(
            list(map(function, self.outputs)),
            self.reference and list(map(function, self.reference)),
            None if self.targets is None else function(self.targets),
            self.inputs and {name: function(array) for name, array in self.inputs.items()},
        )

    def ruined(self, rows: slice = slice(None), which: slice = slice(None)) -> Iterator["_Arguments"]:
        """Yield these arguments with some outputs of some samples ruined, in each way."""
        for ruin in _RUINS:
            outputs = [output.copy() for output in self.outputs]
            for output in outputs[which]:
                output[rows] = ruin(output)[rows]
            yield self._replace(outputs=outputs)


class UsersMetric(Task):
    """Wraps the model's own task, and adds the figures that the user's function gives.

    A function that returns a value for each sample is called batch by batch, and its figures are means. Any other is called
    on all samples at once, and again on resampled ones, so all outputs are kept. Either kind is also called on ruined
    outputs, since its bounds must allow for a failure that the samples missed.
    """

    def __init__(self, example: Example, inner: Task) -> None:
        super().__init__(example)
        self.inner, self.name, self.notes = inner, inner.name, inner.notes
        self._label, self._function = _load(example.options.metric)
        self._takes_inputs = _takes_inputs(self._function)
        self._by_sample: bool | None = None  # known after the first batch
        self._inner_takes_labels = True
        self._kept_bytes = 0
        self._read: dict[str, set[str]] = {}  # for each figure, the outputs that were seen to move it

    def read(self, batch: Batch, outputs: Outputs) -> _Wrapped:
        return _Wrapped(self.inner.read(batch, outputs), list(outputs.values()))

    def measure(self, batch: Batch, ours: _Wrapped, reference: _Wrapped | None) -> dict[str, Array]:
        measured = self._measure_inner(batch, ours, reference)
        inputs = {name: batch.rows(array) for name, array in batch.inputs.items()} if self._takes_inputs else None
        arguments = _Arguments(ours.outputs, reference.outputs if reference else None, batch.labels, inputs)
        if self._by_sample is None:
            self._by_sample = {each.shape for each in self._try(arguments).values()} == {(batch.samples,)}
        if self._by_sample:
            found, ruined = self._call(arguments), list(map(self._try, arguments.ruined()))
            if any(each.shape != (batch.samples,) for each in found.values()):
                raise InputError(f"{self._label} does not always return a value for each sample. {_REMEDY}")
            self._find_outputs_read(arguments, found)
            for name, values in found.items():
                others = [each[name] if np.shape(each.get(name, ())) == values.shape else values for each in ruined]
                measured[f"own {name}"] = np.stack([values, *others], 1)
            return measured

        self._kept_bytes += sum(array.nbytes for array in arguments.arrays)
        if self._kept_bytes > MAX_KEPT_BYTES:
            raise InputError(
                f"{self._label} returns one number for all samples, so all outputs are kept, and they are over"
                f" {MAX_KEPT_BYTES >> 30} GiB. Return a value for each sample, or give fewer samples."
            )
        kept = np.empty(1, object)
        kept[0] = arguments
        return measured | {"kept": kept}

    def figures(self, measurements: Measurements) -> list[Figure]:
        self._kept_bytes = 0
        own = self._of_all_samples(measurements["kept"]) if "kept" in measurements else _means(measurements)
        inner = self.inner.figures(measurements)
        if taken := own.keys() & {figure.name for figure in inner}:
            raise InputError(
                f"{self._label} returns {taken.pop()}, which is a figure of the task {self.name}. Rename it."
            )
        self.headlines = (*own, *self.inner.headlines)
        meaning = f"A figure that {self._label} computes."
        return [
            *(
                Figure(name, name, name, meaning, each, form="{:.5g}", worse="either", outputs=tuple(self._read[name]))
                for name, each in own.items()
            ),
            *(
                replace(each, outputs=tuple(self.inner.judged_outputs)) if each.outputs is None else each
                for each in inner
            ),
        ]

    def compare(self, measurements: Measurements) -> Comparison:
        return self.inner.compare(measurements)

    def changed(self, outputs: Outputs, fault_free: Outputs) -> Array | None:
        return self.inner.changed(outputs, fault_free)

    def require_something_to_lose(self, measurements: Measurements) -> None:
        self.inner.require_something_to_lose(measurements)

    def wrong_answers(self, measurements: Measurements) -> int:
        return self.inner.wrong_answers(measurements)

    def __getstate__(self) -> dict[str, Any]:
        """The function travels with its code, since a worker may not have the script."""
        return vars(self) | {"_function": cloudpickle.dumps(self._function)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with users_code(state["_label"], "Each worker needs the modules that it imports."):
            vars(self).update(state, _function=cloudpickle.loads(state["_function"]))

    def _measure_inner(self, batch: Batch, ours: _Wrapped, reference: _Wrapped | None) -> dict[str, Array]:
        """The targets may mean something only to the user's function. Then the task is measured without them."""
        readings = ours.inner, reference.inner if reference else None
        if self._by_sample is None and batch.labels is not None:
            try:
                return self.inner.measure(batch, *readings)
            except InputError:
                self._inner_takes_labels = False
                self.notes.append(
                    f"The labels fit none of faqonnx's own figures, and only {self._label} is given them."
                )
        return self.inner.measure(batch if self._inner_takes_labels else replace(batch, labels=None), *readings)

    def _of_all_samples(self, kept: Array) -> dict[str, estimates.Estimate]:
        arguments = _Arguments.joined(list(kept))
        samples = len(arguments.outputs[0])
        if any(len(array) != samples for array in arguments.arrays):
            raise InputError(
                f"Not every output or input has a row for each sample, as {self._label} needs. Give --batch-size 1."
            )
        whole = self._call(arguments)
        self._find_outputs_read(arguments, whole)

        @cache
        def resampled(places: bytes) -> dict[str, Array]:
            return self._try(arguments.mapped(lambda array: array[np.frombuffer(places, np.int64)]))

        @cache
        def ruined(count: int) -> list[dict[str, Array]]:
            """The figures with `count` samples ruined, in each way and at several places."""
            starts = spread(samples - count + 1, max(_RUINED_SAMPLES // count, 1))
            return [self._try(each) for start in starts for each in arguments.ruined(slice(start, start + count))]

        def estimate(name: str) -> estimates.Estimate:
            def of(figures: dict[str, Array]) -> float:
                return float(np.mean(figures.get(name, math.nan)))

            def stakes() -> estimates.Interval:
                """A figure such as a median is moved by no single sample, so all are ruined too."""
                moves = [(of(each) - of(whole)) / count for count in (1, samples) for each in ruined(count)]
                return _stakes(np.array(moves))

            return estimates.bootstrap(
                lambda rows: of(resampled(rows.astype(np.int64).tobytes())), samples, _ANY, _RESAMPLES, stakes
            )

        return {name: estimate(name) for name in whole}

    def _find_outputs_read(self, arguments: _Arguments, figures: dict[str, Array]) -> None:
        """A figure judges only those of several outputs whose ruin moves it."""
        outputs = self.judged_outputs
        for name in figures:
            self._read.setdefault(name, set() if outputs[1:] else set(outputs))
        for place, output in enumerate(outputs):
            if all(output in read for read in self._read.values()):
                continue
            for ruined in map(self._try, arguments.ruined(which=slice(place, place + 1))):
                for name in ruined.keys() & figures.keys():
                    if not np.array_equal(ruined[name], figures[name], equal_nan=True):
                        self._read[name].add(output)

    def _try(self, arguments: _Arguments) -> dict[str, Array]:
        """No figures if the function fails, as an AUC does on samples of one class."""
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            return self._call(arguments)
        return {}

    def _call(self, arguments: _Arguments) -> dict[str, Array]:
        *given, inputs = arguments.mapped(np.copy)  # since the original's outputs are used again for the next chip
        with users_code(self._label, _REMEDY), np.errstate(all="ignore"):
            returned = self._function(*given, inputs=inputs) if self._takes_inputs else self._function(*given)
            named = returned if isinstance(returned, Mapping) else {self._function.__name__: returned}
            found = {name: np.asarray(value) for name, value in named.items()}
        for name, value in found.items():
            if not re.fullmatch(r"[^\s<>=]+", str(name)) or value.dtype.kind not in "fiub" or value.ndim > 1:
                raise InputError(f"{self._label} returns '{name}', which is no number with a one-word name. {_REMEDY}")
        if not found:
            raise InputError(f"{self._label} returns no figure. {_REMEDY}")
        return {str(name): value.astype(np.float64) for name, value in found.items()}


def _load(metric: str | Callable[..., Any] | None) -> tuple[str, Callable[..., Any]]:
    if callable(metric):
        return f"The metric {getattr(metric, '__name__', 'function')}", metric
    script = ScriptFunction.parse(str(metric))
    if script is None or not script.path.is_file():
        raise InputError(f"--metric {metric} names no function in a file. Give script.py:function.")
    with users_code(str(metric), _REMEDY):
        return str(metric), script.load()


def _takes_inputs(function: Callable[..., Any]) -> bool:
    try:
        return "inputs" in list(inspect.signature(function).parameters)[3:]
    except (TypeError, ValueError):  # a compiled function may have no signature
        return False


def _means(measurements: Measurements) -> dict[str, estimates.Estimate]:
    """Each sample has its value, and then those that it has when its outputs are ruined."""

    def mean_of(columns: Array) -> estimates.Estimate:
        values = columns[:, 0]
        with np.errstate(invalid="ignore"):
            value = float(values.mean())
            is_moved = _stakes(columns - values[:, None])[0] < math.inf
        if not math.isfinite(value):
            return estimates.certain(value, len(values))
        if not is_moved:
            return estimates.Estimate(value, len(values), lambda _confidence, _count: _ANY)
        fall, rise = _stakes(columns - value)
        return estimates.mean(values, _ANY, ruined=(value - fall, value + rise))

    return {name.removeprefix("own "): mean_of(each) for name, each in measurements.items() if name.startswith("own ")}


def _stakes(moves: Array) -> estimates.Interval:
    """The largest fall and rise among these changes of a figure.

    A side that was never reached is given the other's. A figure that no ruin moves says nothing of ruin, and has no bounds.
    """
    moves = moves[np.isfinite(moves)]
    fall, rise = -float(moves.min(initial=0)), float(moves.max(initial=0))
    return fall or rise or math.inf, rise or fall or math.inf
