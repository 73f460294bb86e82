"""Finding weights that take whole bytes. Such a byte has its weight's value in each of the first eight trials."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
from onnx import TensorProto, helper

from faqonnx.base.weight import Array, NumberFormat, Weight, blocks
from faqonnx.compiler.found import MOST_COPIES, Found, Run, copies_of, formats_to_try, stored_byte
from faqonnx.compiler.trials import FIRST_TRIALS, PLAIN_TRIALS, Trials
from faqonnx.graph.weights.layer import Layer

_SAMPLE = 256  # weights, by which a form is ruled out quickly
_BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16).name
_FLOAT_BYTES = {"<f4": 2, "<f2": 1, ">f4": 1, ">f2": 0, _BFLOAT16: 0}  # each type, and its byte that varies most


class ByteIndex:
    """The bytes of the image that change with the weights, sorted by their signatures."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self.varying, found = np.zeros(trials.image_size, np.uint8), []
        for part in blocks(trials.image_size, 1, 1 << 20):
            all_bytes = trials.image_signatures(FIRST_TRIALS, part)
            first, *others = all_bytes.view(np.uint8).reshape(-1, 8).T[PLAIN_TRIALS.start :]
            for other in others:
                self.varying[part] |= first ^ other  # the bits that change
            found.append(all_bytes[self.varying[part] > 0])
        self._signatures = np.concatenate(found)
        del found
        self._addresses = np.flatnonzero(self.varying).astype(np.uint32)[np.argsort(self._signatures)]
        self._signatures.sort()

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
        """Return the addresses of the bytes in which the image holds the layer as floats, scaled or not."""
        weight, one = layer.weight, np.ones(1, np.float32)
        shape = weight.filters, weight.inputs
        zeros, scales = (np.broadcast_to(each, shape).ravel() for each in (layer.zero_points(), layer.scales()))
        for (dtype, byte), (zero, scale) in product(
            _FLOAT_BYTES.items(), [(zeros, scales), (zeros, one), (0 * one, one)]
        ):
            if (found := self._locate(weight, partial(_float_byte, dtype, zero, scale))) is not None:
                addresses = found.reshape(-1, 1).astype(np.int64) - byte + np.arange(np.dtype(dtype).itemsize)
                return np.asarray(addresses.ravel().clip(0, self._trials.image_size - 1))
        return None

    def has_shifted(self, layer: Layer) -> bool:
        """Whether the image holds the layer's codes negated, or less their zero points, which no mapping describes."""
        weight = layer.weight
        zeros = np.broadcast_to(layer.zero_points(), (weight.filters, weight.inputs)).ravel().astype(np.int32)
        forms = [(-1, zeros), (-1, 0 * zeros), *([(1, zeros)] if (zeros % 128).any() else [])]
        return any(self._locate(weight, partial(_shifted_byte, *form)) is not None for form in forms)

    def matches_from(self, weight: Weight, trial: int) -> bool:
        """Whether most of a layer's weights would be found if the trials before this one did not count."""
        ignored = np.uint64((1 << 8 * trial) - 1)
        for format in formats_to_try(self._trials.format(weight)):
            for inverted in _likely_inversions(format, 0):
                wanted = self._trials.weight_signatures(weight, partial(stored_byte, format, 0, inverted), _SAMPLE)
                first, end = self._range(wanted & ~ignored, wanted | ignored)
                if format.bits == 8 and np.mean(first < end) > 0.5:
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
            wanted = self._trials.weight_signatures(weight, stored, count)
            order = np.argsort(wanted)  # sorted queries are several times faster
            first, end = self._range(wanted := wanted[order], wanted)
            if (first == end).any() or (end - first).max() > MOST_COPIES:
                return None
        found = copies_of(self._addresses, first, end)
        addresses = np.empty_like(found)
        addresses[:, order] = found
        return addresses

    def _range(self, lowest: Array, highest: Array) -> tuple[Array, Array]:
        return np.searchsorted(self._signatures, lowest), np.searchsorted(self._signatures, highest, "right")


def _likely_inversions(format: NumberFormat, low: int) -> list[int]:
    """None, all bits, and either of those with the sign bit the other way. The search by bits finds any other."""
    return [0, 255, 128, 127] if low + 8 == format.bits else [0, 255]


def _float_byte(dtype: str, zeros: Array, scales: Array, codes: Array) -> Array:
    floats = ((codes - zeros[: len(codes)]) * scales[: len(codes)]).astype(dtype)
    return np.asarray(floats.view(np.uint8)[_FLOAT_BYTES[dtype] :: floats.itemsize])


def _shifted_byte(sign: int, zeros: Array, codes: Array) -> Array:
    return np.asarray(sign * (codes - zeros[: len(codes)])).astype(np.uint8)
