"""Finding weights that take whole bytes. Such a byte has its weight's value in each of the first eight trials."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
from onnx import TensorProto, helper

from faqonnx.base.weight import Array, NumberFormat, Weight
from faqonnx.compiler.found import MOST_COPIES, Found, Run, copies_of, formats_to_try, stored_byte
from faqonnx.compiler.index import WordIndex
from faqonnx.compiler.trials import Trials
from faqonnx.graph.weights.layer import Layer

_SAMPLE = 256  # weights, by which a form is ruled out quickly
_BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16).name
_FLOAT_BYTES = {"<f4": 2, "<f2": 1, ">f4": 1, ">f2": 0, _BFLOAT16: 0}  # each type, and its byte that varies most


class ByteSearch:
    """Looks for layers among the bytes of the image that change with the weights, by some of the first trials."""

    def __init__(self, trials: Trials, numbers: range, varying: Array) -> None:
        self._trials, self._numbers, self._index = trials, numbers, WordIndex(trials, numbers, varying)

    def find(self, weight: Weight) -> Found | None:
        """Return None unless each byte of every weight is a byte of the image."""
        if self._trials.format(weight).bits % 8:
            return None
        for format in formats_to_try(self._trials.format(weight)):
            runs = [self._runs(weight, format, low) for low in range(0, format.bits, 8)]
            if all(runs):
                return Found(format, [run for some in runs for run in some]).joined()
        return None

    def find_floats(self, layer: Layer) -> Array | None:
        """Return the addresses of the bytes in which the image holds the layer as floats, in every form that it has."""
        weight, one = layer.weight, np.ones(1, np.float32)
        shape = weight.filters, weight.inputs
        zeros, scales = (np.broadcast_to(each, shape).ravel() for each in (layer.zero_points(), layer.scales()))
        copies = []
        for (dtype, byte), (zero, scale) in product(
            _FLOAT_BYTES.items(), [(zeros, scales), (zeros, one), (0 * one, one)]
        ):
            if (found := self._locate(weight, partial(_float_byte, dtype, zero, scale))) is not None:
                addresses = found.reshape(-1, 1).astype(np.int64) - byte + np.arange(np.dtype(dtype).itemsize)
                copies.append(addresses.ravel().clip(0, self._trials.image_size - 1))
        return np.concatenate(copies) if copies else None

    def has_shifted(self, layer: Layer) -> bool:
        """Whether the image holds the layer's codes negated, or less their zero points, which no mapping describes."""
        weight = layer.weight
        zeros = np.broadcast_to(layer.zero_points(), (weight.filters, weight.inputs)).ravel().astype(np.int32)
        forms = [(-1, zeros), (-1, 0 * zeros), *([(1, zeros)] if (zeros % 128).any() else [])]
        return any(self._locate(weight, partial(_shifted_byte, *form)) is not None for form in forms)

    def finds_most(self, weight: Weight) -> bool:
        """Whether most of a layer's weights are bytes of the image."""
        for format in formats_to_try(self._trials.format(weight)):
            for inverted in _likely_inversions(format, 0) if format.bits == 8 else ():
                _, first, end = self._matches(weight, partial(stored_byte, format, 0, inverted), _SAMPLE)
                if np.mean(first < end) > 0.5:
                    return True
        return False

    def _runs(self, weight: Weight, format: NumberFormat, low: int) -> list[Run]:
        """Return a run for each copy of the weights' byte that starts at bit `low`."""
        return [
            Run(low=low, width=8, inverted=inverted << low, addresses=copy << 3)
            for inverted in _likely_inversions(format, low)
            if (copies := self._locate(weight, partial(stored_byte, format, low, inverted))) is not None
            for copy in copies
        ]

    def _locate(self, weight: Weight, stored: Callable[[Array], Array]) -> Array | None:
        """Return the byte addresses [copies, weights] of what `stored` makes of the codes, if none is missing."""
        for count in (_SAMPLE, None):
            addresses, first, end = self._matches(weight, stored, count)
            if (first == end).any() or (end - first).max() > MOST_COPIES:
                return None
        return copies_of(addresses, first, end)

    def _matches(self, weight: Weight, stored: Callable[[Array], Array], count: int | None) -> tuple[Array, ...]:
        codes = (self._trials.codes[trial][weight.name][:count] for trial in self._numbers)
        return self._index.matches([stored(each)[:, None] for each in codes])


def _likely_inversions(format: NumberFormat, low: int) -> list[int]:
    """None, all bits, and either of those with the sign bit the other way. The search by bits finds any other."""
    return [0, 255, 128, 127] if low + 8 == format.bits else [0, 255]


def _float_byte(dtype: str, zeros: Array, scales: Array, codes: Array) -> Array:
    floats = ((codes - zeros[: len(codes)]) * scales[: len(codes)]).astype(dtype)
    return np.asarray(floats.view(np.uint8)[_FLOAT_BYTES[dtype] :: floats.itemsize])


def _shifted_byte(sign: int, zeros: Array, codes: Array) -> Array:
    return np.asarray(sign * (codes - zeros[: len(codes)])).astype(np.uint8)
