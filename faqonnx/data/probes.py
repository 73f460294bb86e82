"""Synthetic inputs for a model.

Much of what an activation looks like comes from the weights and not from the data: which channels are large, which
are dead, which move together. Made-up inputs bring that out, for any operator that onnxruntime runs.
"""

import math
import re

import numpy as np
from onnx import ValueInfoProto

from faqonnx.base.weight import Array
from faqonnx.data.lookups import stored_scales, table_rows
from faqonnx.data.signature import Input, Signature, is_pictures
from faqonnx.graph.scope import Scope
from faqonnx.graph.weights.network import Network

_ELEMENTS = 1 << 20  # in all probes together: six pictures of 224 x 224
_MAX_SAMPLES = 64
_TOKENS = 2048
_VALUES_PER_POSITION = 768  # a patch of a picture
_SPARE_TOKENS = 4096  # the first ids, among which they are looked for
_DECODER_BATCH = 8  # few enough that a caller can take only some of the batches, for their logits are large
_OPEN_SIDE, _OPEN_LENGTH = 128, 32  # for pictures and sequences whose size the model leaves open
_WAVEFORM_LENGTH = 4096  # a speech model's first layers need a few hundred samples for one frame
_USUAL_RANGE = (-2.5, 2.5)  # of standardised data


def probes(network: Network, seed: int = 0, positions: int = 0) -> list[dict[str, Array]]:
    """Batches of inputs for the model, or none if it takes what cannot be made up.

    There are a few, or enough for about so many `positions` of a transformer.
    """
    signature, random = Signature.of(network.model), np.random.default_rng(seed)
    declared = {value.name: value for value in network.scope.graph.input}
    tokens = signature.tokens
    drawn = [input for input in signature.inputs if not tokens or input.name not in tokens.companions]
    if (picture := signature.picture) and is_pictures(_shape(declared[picture.name], 1, _OPEN_LENGTH)):
        drawn = [picture]
    length = _WAVEFORM_LENGTH if not tokens and any(map(_is_waveform, drawn)) else _OPEN_LENGTH
    shapes = {input.name: _shape(declared[input.name], signature.fixed_batch or 1, length) for input in drawn}
    elements = sum(map(math.prod, shapes.values()))
    has_tokens = any(table_rows(network.scope, name) for name in shapes)
    if not shapes or elements > 64 * _ELEMENTS or any(input.dtype.kind not in "fiub" for input in signature.inputs):
        return []
    wanted = len(shapes) * (positions or _TOKENS) if has_tokens else positions * _VALUES_PER_POSITION or _ELEMENTS
    runs = min(max(wanted // max(elements, 1), 2), _MAX_SAMPLES * (4 if positions else 1))
    together = 1 if signature.fixed_batch else max(min(runs, _ELEMENTS // 8 // max(elements, 1)), 1)
    if tokens and (tokens.scores_tokens or positions):
        together = min(together, _DECODER_BATCH)
    shapes = {name: _shape(declared[name], signature.fixed_batch or together, length) for name in shapes}
    batches = [
        {input.name: _probe(network.scope, input, shapes[input.name], random) for input in drawn}
        for _ in range(runs // together)
    ]
    if tokens and tokens.vocabulary and positions:
        words = _trained_tokens(network, tokens.vocabulary)
        for ids in (batch[tokens.ids] for batch in batches):
            ids[:] = words[by_zipf(len(words), ids.shape, random, flat=10)]
            ids[:, [0, -1]] = _special_ids(words, len(ids), random)
    return list(map(tokens.completed if tokens else signature.with_sizes, batches))


def by_zipf(words: int, shape: tuple[int, ...], random: np.random.Generator, *, flat: int) -> Array:
    """Draw ranks below `words` as often as text has its words. The first `flat` or so are about equally likely."""
    return np.asarray(flat * (1 + words / flat) ** random.random(shape) - flat, np.int64).clip(0, words - 1)


def _trained_tokens(network: Network, words: int) -> Array:
    """Return the ids in their order, which is about that of their frequency, less the spare ones that BERT starts with.

    A spare token was never trained, so its embedding is much like its neighbour's.
    """
    tables = (layer for layer in network.layers if layer.weight.kind == "embedding" and layer.weight.inputs == words)
    floats = (tensor for tensor in network.scope.tensors.values() if len(tensor.dims) == 2 and tensor.dims[0] == words)
    if layer := next(tables, None):
        start = layer.codes()[:, :_SPARE_TOKENS].T
    elif (tensor := next(floats, None)) is not None:
        start = network.model.read(tensor)[:_SPARE_TOKENS]
    else:
        return np.arange(words)
    steps = np.linalg.norm(np.diff(start.astype(np.float32), axis=0), axis=1)
    to_neighbour = np.minimum(np.r_[steps, np.inf], np.r_[np.inf, steps])
    return np.delete(
        np.arange(words), np.flatnonzero(to_neighbour < np.quantile(to_neighbour, 0.75, method="lower") / 2)
    )


def _special_ids(words: Array, count: int, random: np.random.Generator) -> Array:
    """Return ids for an encoder's first and last position. They draw much of its attention, so they should be the real ones.

    A vocabulary that starts with a hundred spare tokens has them at 101 and 102. Others have them among their first four.
    """
    if len(words) > 100 and words[10] > 100:
        return np.tile([101, 102], (count, 1))
    return random.integers([0, 1], [3, 4], (count, 2)).clip(0, int(words[-1]))


def _is_waveform(input: Input) -> bool:
    """Whether it is one channel of real values, of any length."""
    return input.dtype.kind == "f" and input.shape is not None and input.shape[1:] in ((None,), (1, None))


def _shape(value: ValueInfoProto, batch: int, length: int) -> tuple[int, ...]:
    """Choose a size for each axis that the model leaves open."""
    dims = value.type.tensor_type.shape.dim
    sizes = {1: 3} if len(dims) == 4 and dims[3].dim_value not in (1, 3) else {}  # a picture's colours
    sizes |= {axis: 0 for axis, dim in enumerate(dims) if re.fullmatch(r"past[^+]*", dim.dim_param)}  # an empty cache
    sizes |= {0: batch} | {axis: dim.dim_value for axis, dim in enumerate(dims) if dim.dim_value > 0}
    return tuple(sizes.get(axis, _OPEN_SIDE if len(dims) == 4 else length) for axis in range(len(dims)))


def _probe(scope: Scope, input: Input, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    if rows := table_rows(scope, input.name):
        return random.integers(rows, size=shape).astype(input.dtype)
    if not math.prod(shape) or (input.dtype.kind != "f" and input.dtype not in (np.uint8, np.int8)):
        return np.ones(shape, input.dtype)  # a mask, a length or a flag
    low, high = _range(scope, input)
    if is_pictures(shape):
        channels_last = shape[3] < shape[1]
        height, width, channels = shape[1:] if channels_last else (*shape[2:], shape[1])
        values = _pictures(shape[0], channels, height, width, random)
        values = values.transpose(0, 2, 3, 1) if channels_last else values
    else:
        values = 0.7 * random.standard_normal(shape, np.float32)
    return np.asarray((low + high) / 2 + (high - low) / 2 * np.clip(values / 2, -1, 1), input.dtype, order="C")


def _pictures(count: int, channels: int, height: int, width: int, random: np.random.Generator) -> Array:
    """Overlapping patches of colour with sharp edges, under a fine grain; about unit variance."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1.5 / max(height, width)

    def fields(number: int, smoothness: float) -> Array:
        noise = random.standard_normal((count, number, *frequency.shape, 2), np.float32).view(np.complex64)[..., 0]
        smooth = np.fft.irfft2(noise / (frequency**smoothness).astype(np.float32), (height, width))
        return np.asarray(smooth / smooth.std())

    layers = 5
    colours = random.normal(size=(count, 1, layers)) + 0.5 * random.normal(size=(count, channels, layers))
    patches = colours.astype(np.float32) @ np.tanh(10 * fields(layers, 2.5)).reshape(count, layers, -1)
    return np.asarray(patches.reshape(count, channels, height, width) / layers**0.5 + 0.3 * fields(1, 1.2))


def _range(scope: Scope, input: Input) -> tuple[float, float]:
    """The values that the model was quantized for, if it says."""
    if input.dtype.kind != "f":
        return float(np.iinfo(input.dtype).min), float(np.iinfo(input.dtype).max)
    for scale, zero in stored_scales(scope, input.name, "QuantizeLinear"):
        if zero.dtype.kind in "iu":
            ends = np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max
            low, high = (float(np.mean((end - zero.astype(np.float32)) * scale)) for end in ends)
            return low, high
    return _USUAL_RANGE
