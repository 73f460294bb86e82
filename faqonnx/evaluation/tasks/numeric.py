"""Comparing outputs as plain numbers, by the cosine and the SQNR, which most tasks do."""

import math
from typing import Any, NamedTuple

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.batches import Batch, spread
from faqonnx.evaluation import estimates
from faqonnx.evaluation.comparison import Comparison
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.tasks.task import Example, Measurements, Task

_EXCERPT = 64
FAR_DB = 6  # an error half as large as the outputs
_ALIKE_DB = 20  # outputs that a constant comes this close to are all nearly the same
# The power of an unseen error, over that of the original's outputs. An unrelated output of the same power gives this.
RUINED_NOISE = 2


class OutputSums(NamedTuple):
    """One output against the reference's, with an entry for each sample."""

    cosines: Array
    signal: Array  # the energy of the reference
    noise: Array  # and of the difference
    signal_offset: Array  # the parts of those that lie in the sample's mean
    noise_offset: Array
    excerpts: Array  # of the reference

    @classmethod
    def of(cls, output: Array, reference: Array) -> "OutputSums":
        ours, theirs = (side.reshape(len(side), -1).astype(np.float64) for side in (output, reference))
        with np.errstate(all="ignore"):
            signal, difference = np.vecdot(theirs, theirs), ours - theirs
            noise = np.nan_to_num(np.vecdot(difference, difference), nan=np.inf, posinf=np.inf)
            cosines = np.vecdot(ours, theirs) / np.sqrt(np.vecdot(ours, ours) * signal)
            offsets = [np.nan_to_num(side.sum(1) ** 2 / side.shape[1]) for side in (theirs, difference)]
        if theirs.shape[1] == 1:  # a lone value's mean is the value
            offsets = [np.zeros(len(theirs))] * 2
        cosines = np.where((ours == theirs).all(1), 1, np.nan_to_num(cosines, posinf=0, neginf=0))
        return cls(cosines, np.nan_to_num(signal, posinf=0), noise, offsets[0], offsets[1], excerpt(theirs))


class NumericTask(Task):
    """It compares each of its `judged_outputs` with the reference's. A subclass adds the figures of its own."""

    def __init__(self, example: Example) -> None:
        super().__init__(example)
        # The cosine of a lone value is only its sign, which judges nothing.
        self._vectors = [name for name, output in example.outputs.items() if output[0].size > 1]

    def measure(self, batch: Batch, ours: Any, reference: Any | None) -> dict[str, Array]:
        """Here both sides are lists of the judged outputs."""
        if reference is None:
            return {}
        outputs = zip(self.judged_outputs, output_sums(ours, reference), strict=True)
        return {f"{field} of {name}": column for name, sums in outputs for field, column in sums._asdict().items()}

    def figures(self, measurements: Measurements) -> list[Figure]:
        """Each figure is that of the output where it is lowest, so that a large output cannot hide a small one."""
        if not (outputs := self._sums(measurements)):
            return []
        constants = [best_constant(each.excerpts) for each in outputs]
        constant_cosine, constant_sqnr = np.min(constants, 0).tolist() if len(outputs[0].signal) > 1 else (None, None)
        return [
            Figure(
                name="cosine",
                label="Cosine",
                title="cosine",
                meaning="The cosine of the angle between a sample's outputs and the original's, averaged. 1 is the same direction.",
                estimate=estimates.lowest([estimates.mean(each.cosines, ends=(-1, 1)) for each in outputs]),
                form="{:.5f}",
                constant=constant_cosine,
                blind_spot="" if self._vectors else "the cosine of one value is only its sign. Limit sqnr_db instead",
                outputs=tuple(self._vectors),
                constants={name: cosine for name, (cosine, _) in zip(self.judged_outputs, constants, strict=True)},
            ),
            Figure(
                name="sqnr_db",
                label="SQNR",
                title="SQNR",
                meaning="The power of the original's outputs over the power of the difference. Every 6 dB halve the error.",
                estimate=estimates.lowest([sqnr(each.signal, each.noise) for each in outputs]),
                form="{:.1f} dB",
                constant=constant_sqnr,
                constants={name: decibels for name, (_, decibels) in zip(self.judged_outputs, constants, strict=True)},
            ),
        ]

    def compare(self, measurements: Measurements) -> Comparison:
        """By the SQNR, also with each sample's mean taken off, since an offset carries no answer but inflates it."""
        plain, centred, constant = [], [], []
        for _, signal, noise, signal_offset, noise_offset, excerpts in self._sums(measurements):
            plain.append(sqnr(signal, noise).value)
            centred.append(sqnr((signal - signal_offset).clip(0), (noise - noise_offset).clip(0)).value)
            rows = excerpts[:, excerpts.any(0)].astype(np.float64)
            rows -= rows.mean(1, keepdims=True) if rows.shape[1] > 1 else 0
            constant.append(best_constant(rows)[1] if len(rows) > 1 else 0)
        worst, varies = min(plain + centred), min(constant) < _ALIKE_DB
        is_far = worst < max(FAR_DB, min(constant) if varies else 0)
        return Comparison(score=min(plain), is_far=is_far, is_conclusive=varies and worst >= min(constant) + 3)

    def _sums(self, measurements: Measurements) -> list[OutputSums]:
        """There are none without a reference."""
        names = [name for name in self.judged_outputs if f"signal of {name}" in measurements]
        return [OutputSums(*(measurements[f"{field} of {name}"] for field in OutputSums._fields)) for name in names]


def output_sums(outputs: list[Array], reference: list[Array]) -> list[OutputSums]:
    ours, theirs = ([list(output.shape[1:]) for output in side] for side in (outputs, reference))
    if ours != theirs:
        raise InputError(
            f"The model's outputs are {ours} a sample, the reference's {theirs}. Give the model's original."
        )
    return [OutputSums.of(*pair) for pair in zip(outputs, reference, strict=True)]


def excerpt(rows: Array) -> Array:
    """A fixed number of each sample's values, from all over it. They show how much the samples differ."""
    values, places = np.zeros((len(rows), _EXCERPT), np.float32), spread(rows.shape[1], _EXCERPT)
    values[:, : len(places)] = np.nan_to_num(rows[:, places]).clip(-1e18, 1e18)
    return values


def best_constant(excerpts: Array) -> tuple[float, float]:
    """The highest mean cosine and the highest SQNR that one output can have for all of these samples."""
    rows = excerpts.astype(np.float64)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    cosine = float(np.linalg.norm((rows / np.where(lengths, lengths, 1)).mean(0))) if lengths.any() else 1.0
    return cosine, sqnr(np.vecdot(rows, rows), np.square(rows - rows.mean(0)).sum(1)).value


def sqnr(signal: Array, noise: Array) -> estimates.Estimate:
    """From each sample's energies. It is infinite if there is no noise at all, but even then its lower bound is not."""

    def decibels(noise_share: float) -> float:
        return math.inf if noise_share == 0 else -10 * math.log10(noise_share)

    if np.isinf(noise).any() or (noise.any() and not signal.any()):
        return estimates.certain(-math.inf, len(noise))
    signal = signal if signal.any() else np.ones(len(signal))
    return estimates.ratio(noise, signal, ends=(0, math.inf), ruined=(0, RUINED_NOISE)).mapped(decibels)
