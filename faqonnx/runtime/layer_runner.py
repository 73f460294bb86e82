"""Running a model one stretch at a time, so that each layer's input can be seen, and the layer changed, before it runs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.machine import cores
from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array
from faqonnx.data.tokens import TokenInputs
from faqonnx.graph.cut import ancestors, extract
from faqonnx.graph.scope import Scope, attribute, input_name, operator
from faqonnx.graph.weights.layer import Layer
from faqonnx.runtime.exact import Change
from faqonnx.runtime.session import Session

TensorNames = tuple[str, str, str]  # codes, scale and zero point; or floats alone
_SPARSE = 12  # to pick fewer than one position in so many is quicker than to move all channels last


@dataclass(frozen=True)
class Activation:
    """A tensor with its channels last, dequantized only where it is looked at."""

    codes: Array
    scale: Array | int
    zero_point: Array | int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def reordered(self, channels: Array) -> "Activation":
        """Return it with its channels in this order. A tensor of another width is only broadcast against them."""
        moves = len(channels) == self.shape[-1] and (channels != np.arange(len(channels))).any()
        return replace(self, codes=self.codes.take(channels, -1)) if moves else self

    def flattened(self) -> "Activation":
        """Return it as [1, positions, channels]."""
        return replace(self, codes=self.codes.reshape(1, -1, self.shape[-1]))

    def turned(self) -> "Activation":
        """Return a copy with its channels first."""
        return replace(self, codes=np.ascontiguousarray(np.moveaxis(self.codes, -1, 0)))

    def at(self, index: tuple[Array, ...], inside: Array | None = None) -> "Activation":
        """Return the values at these positions. Those that are not `inside` are padding, and stand for zero."""
        if np.broadcast(*index).size * _SPARSE > self.codes.size // self.shape[-1]:
            rows = np.ascontiguousarray(self.codes).reshape(-1, self.shape[-1])
            codes = rows.take(np.ravel_multi_index(index, self.shape[:-1]), 0)
        else:
            codes = self.codes[index]
        if inside is not None and not inside.all():
            codes[~inside] = np.mean(self.zero_point)
        return replace(self, codes=codes)

    def real(self, out: Array | None = None) -> Array:
        """Return the real values as float32, all finite."""
        codes = self.codes
        if codes.dtype.kind not in "iu" and not -1e9 < float(codes.min(initial=0)) <= float(codes.max(initial=0)) < 1e9:
            codes = np.nan_to_num(codes.astype(np.float32)).clip(-1e9, 1e9)
        real = np.subtract(codes, np.mean(self.zero_point, dtype=np.float32), out=out, dtype=np.float32)
        if (scale := np.mean(self.scale, dtype=np.float32)) != 1:
            real *= scale
        return np.asarray(real)


class LayerRunner:
    """Runs a model forward on some batches, only as far as the tensors that are asked for.

    For each batch it holds just the tensors that later nodes will need, as codes where the model has codes. The `scope`
    may be a branch of an If, which is then run on all batches: `branches.py` finds those that take it.
    """

    def __init__(
        self,
        scope: Scope,
        batches: Sequence[Mapping[str, Array]],
        change: Change | None = None,
        *,
        caches: bool = False,
    ) -> None:
        """A decoder's cache outputs are large, so they are held, and may be asked for, only with `caches`."""
        self.scope, self._change = scope, change
        self._held = [dict(batch) for batch in batches]
        tokens = None if caches else TokenInputs.find(scope)
        self.left_out = tokens.cache_outputs if tokens else ()
        if scope.parent:  # nothing runs after a branch
            self.left_out = tuple(output.name for output in scope.graph.output)
        self._done: set[str] = set()  # the outputs of the nodes that have run

    @property
    def held(self) -> Collection[str]:
        return self._held[0].keys()

    def has_dropped(self, names: TensorNames) -> bool:
        """Whether the tensor has been made and let go, so that it can no longer be asked for."""
        name = _before_dequantizing(self.scope, *names)[0]
        return (name in self._done or name in self.scope.home(name).inputs) and name not in self.held

    def inputs_of(self, layer: Layer, also: TensorNames | None = None) -> Iterator[list[Activation]]:
        """Yield, for each batch, what the layer's weights multiply, and `also` a tensor laid out like its output."""
        own = activation_tensors(layer)
        assert own
        wanted = [own, *([_before_dequantizing(self.scope, *also)] if also else [])]
        for values in self.values([name for names in wanted for name in names]):
            arrays = [np.atleast_2d(values[names[0]]) for names in wanted]
            arrays = [np.moveaxis(array, 1, -1) if layer.has_channels_first else array for array in arrays]
            arrays[0] = arrays[0].swapaxes(-1, -2) if attribute(layer.node, "transA") else arrays[0]
            yield [
                Activation(codes=array, scale=values.get(scale, 1), zero_point=values.get(zero_point, 0))
                for array, (_, scale, zero_point) in zip(arrays, wanted, strict=True)
            ]

    def seen_by(self, layer: Layer) -> Iterator[Activation]:
        """Yield, for each batch, the values that the layer's weights multiply, or nothing if they cannot be seen."""
        if activation_tensors(layer):
            yield from (activation for (activation,) in self.inputs_of(layer))
        elif layer.operand.is_recurrent:
            yield from self._recurrent_inputs(layer)

    def _recurrent_inputs(self, layer: Layer) -> Iterator[Activation]:
        """W multiplies the sequence. R multiplies the hidden states, which the node gives for every step or for the last."""
        node = layer.node
        name = next(filter(None, node.output[:2]), "") if reads_state(layer) else node.input[0]
        for values in self.values([name]) if name else ():
            array = values[name]
            if reads_state(layer):
                by_step_and_batch = array.ndim == 4 and not attribute(node, "layout")
                directions = 1 if by_step_and_batch else -2 if attribute(node, "layout") else 0
                array = array.take(int(layer.view.suffix == ".reverse"), directions)
            yield Activation(codes=array, scale=1, zero_point=0)

    def values(self, names: Sequence[str]) -> Iterator[dict[str, Array]]:
        """Run up to these tensors, and give each batch's values by name.

        Ask in graph order, since a tensor is dropped once the nodes that use it have run.
        """
        tensors = {name: self.scope.tensor(name) for name in names}
        stored = {name: self.scope.model.read(tensor) for name, tensor in tensors.items() if tensor is not None}
        self._advance([name for name in names if name and name not in stored])
        return (held | stored for held in self._held)

    def _advance(self, wanted: list[str]) -> None:
        scope = self.scope
        nodes, _ = ancestors(scope, wanted, self._held[0])
        if not nodes:
            return
        # Constants and DequantizeLinear run again wherever they are needed, which keeps onnxruntime's integer kernels.
        made = [
            name
            for node in nodes
            if operator(node) != "DequantizeLinear"
            for name in node.output
            if name and not scope.is_constant(name)
        ]
        self._done.update(made)
        needed = set(wanted) | {name for name in [*self._held[0], *made] if self._is_awaited(name)}
        outputs = sorted(needed - self._held[0].keys())
        # Stretches are short, so batches side by side use the cores better than onnxruntime's threads do.
        side_by_side = len(self._held) >= 2 * cores()
        session = Session.exact(extract(scope, self._held[0], outputs), self._change, threads=int(side_by_side))

        def run(place: int) -> None:
            held = self._held[place]
            results = session.run({input.name: held[input.name] for input in session.signature.inputs})
            if not all(isinstance(result, np.ndarray) for result in results):
                raise InputError(f"{scope.model.name} passes sequences between its layers. Convert it without --data.")
            fresh = held | dict(zip(outputs, results, strict=True))
            self._held[place] = {name: fresh[name] for name in needed}

        in_threads(run, range(len(self._held))) if side_by_side else list(map(run, range(len(self._held))))

    def _is_awaited(self, name: str) -> bool:
        """Tell whether a node that has not run yet, or an output, needs this tensor."""
        for use in self.scope.users(name):
            if use.node is None and name in self.left_out:
                continue
            if use.node is None or use.scope is not self.scope:
                return True
            if operator(use.node) == "DequantizeLinear":
                if self._is_awaited(use.node.output[0]):
                    return True
            elif self._done.isdisjoint(use.node.output):
                return True
        return False


def reads_state(layer: Layer) -> bool:
    """Tell whether these are the weights by which a recurrent layer multiplies its own hidden state."""
    return layer.operand.is_recurrent and layer.operand.slot == 2


def activation_tensors(layer: Layer) -> TensorNames | None:
    """Name the codes, scale and zero point (or the floats alone) that the weights multiply, if they can be seen."""
    scope, node, operand = layer.scope, layer.node, layer.operand
    batched = (
        layer.weight.kind == "matmul"
        and layer.weight.filters != layer.storage.operand_shape[layer.view.axis]
        and not operand.packed
    )
    if not layer.activation or scope.is_constant(layer.activation) or batched:
        return None
    source = scope.producer(layer.activation)
    dynamic = source.output[1] if source is not None and operator(source) == "DynamicQuantizeLinear" else ""
    scale, zero_point = (
        input_name(node, operand.activation_scale) or dynamic,
        input_name(node, operand.activation_zero_point),
    )
    return _before_dequantizing(scope, layer.activation, scale, zero_point)


def _before_dequantizing(scope: Scope, name: str, scale: str, zero_point: str) -> TensorNames:
    source = scope.producer(name)
    if source is not None and operator(source) == "DequantizeLinear":
        stored = scope.tensor(source.input[1])
        if stored is not None and np.prod(stored.dims) == 1:
            return source.input[0], source.input[1], input_name(source, 2)
    return name, scale, zero_point
