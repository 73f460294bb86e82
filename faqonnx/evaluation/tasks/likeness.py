"""The two figures that compare outputs as plain numbers, which several tasks share: the cosine and the SQNR."""

import math
from collections.abc import Sequence

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.data.batches import spread
from faqonnx.evaluation import estimates
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.tasks.task import Closeness, Measurements, Outputs

_EXCERPT = 64
_FAR_DB = 6  # an error half as large as the outputs
_ALIKE_DB = 20  # outputs that a constant comes this close to are all nearly the same
# The power of an unseen error, over that of the original's outputs. An unrelated output of the same power gives this.
RUINED_NOISE = 2


def measure_likeness(outputs: list[Array], reference: list[Array]) -> dict[str, Array]:
    """For each sample and output: the cosine, the energies of the reference and of the difference, and of their means."""
    require_same_shapes(outputs, reference)
    measured = {}
    for place, pair in enumerate(zip(outputs, reference, strict=True)):
        ours, theirs = (side.reshape(len(side), -1).astype(np.float64) for side in pair)
        with np.errstate(all="ignore"):
            signal, difference = np.vecdot(theirs, theirs), ours - theirs
            noise = np.nan_to_num(np.vecdot(difference, difference), nan=np.inf, posinf=np.inf)
            cosines = np.vecdot(ours, theirs) / np.sqrt(np.vecdot(ours, ours) * signal)
            offsets = [np.nan_to_num(side.sum(1) ** 2 / side.shape[1]) for side in (theirs, difference)]
        if theirs.shape[1] == 1:  # a lone value's mean is the value
            offsets = [np.zeros(len(theirs))] * 2
        cosines = np.where((ours == theirs).all(1), 1, np.nan_to_num(cosines, posinf=0, neginf=0))
        measured[f"likeness {place}"] = np.stack([cosines, np.nan_to_num(signal, posinf=0), noise, *offsets], 1)
        measured[f"excerpt {place}"] = excerpt(theirs)
    return measured


def excerpt(rows: Array) -> Array:
    """A fixed number of each sample's values, from all over it. They show how much the samples differ."""
    values, places = np.zeros((len(rows), _EXCERPT), np.float32), spread(rows.shape[1], _EXCERPT)
    values[:, : len(places)] = np.nan_to_num(rows[:, places]).clip(-1e18, 1e18)
    return values


def _best_constant(excerpts: Array) -> tuple[float, float]:
    """The highest mean cosine and the highest SQNR that one output can have for all of these samples."""
    rows = excerpts.astype(np.float64)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    cosine = float(np.linalg.norm((rows / np.where(lengths, lengths, 1)).mean(0))) if lengths.any() else 1.0
    return cosine, sqnr(np.vecdot(rows, rows), np.square(rows - rows.mean(0)).sum(1)).value


def likeness_figures(measurements: Measurements, names: Sequence[str], vectors: Sequence[str]) -> list[Figure]:
    """Each figure is that of the output where it is lowest, so that a large output cannot hide a small one.

    Of the outputs with these `names`, the `vectors` have a direction.
    The cosine of a lone value is only its sign, which judges nothing.
    """
    outputs = [column.T for name, column in measurements.items() if name.startswith("likeness ")]
    if not outputs:
        return []
    constants = [_best_constant(column) for name, column in measurements.items() if name.startswith("excerpt ")]
    constant_cosine, constant_sqnr = np.min(constants, 0).tolist() if outputs[0].shape[1] > 1 else (None, None)
    return [
        Figure(
            name="cosine",
            label="Cosine",
            title="cosine",
            meaning="The cosine of the angle between a sample's outputs and the original's, averaged. 1 is the same direction.",
            estimate=estimates.lowest([estimates.mean(cosines, ends=(-1, 1)) for cosines, *_ in outputs]),
            form="{:.5f}",
            constant=constant_cosine,
            blind_spot="" if vectors else "the cosine of one value is only its sign. Limit sqnr_db instead",
            outputs=tuple(vectors),
            constants={name: cosine for name, (cosine, _) in zip(names, constants, strict=True)},
        ),
        Figure(
            name="sqnr_db",
            label="SQNR",
            title="SQNR",
            meaning="The power of the original's outputs over the power of the difference. Every 6 dB halve the error.",
            estimate=estimates.lowest([sqnr(signal, noise) for _, signal, noise, *_ in outputs]),
            form="{:.1f} dB",
            constant=constant_sqnr,
            constants={name: decibels for name, (_, decibels) in zip(names, constants, strict=True)},
        ),
    ]


def vector_outputs(outputs: Outputs) -> list[str]:
    return [name for name, output in outputs.items() if output[0].size > 1]


def variation_kept(measurements: Measurements) -> estimates.Estimate | None:
    """One less the error's power over that of the original's variation between samples, for the output where it is lowest.

    No offset inflates it. An output that never varies is held against its power instead. None if no output varies.
    """
    energies = [column.T for name, column in measurements.items() if name.startswith("likeness ")]
    constants = [_best_constant(column)[1] for name, column in measurements.items() if name.startswith("excerpt ")]
    if not np.isfinite(constants).any():
        return None
    ratios = [
        sqnr(signal * (10 ** (-constant / 10) if math.isfinite(constant) else 1), noise)
        for (_, signal, noise, *_), constant in zip(energies, constants, strict=True)
    ]
    return estimates.lowest(ratios).mapped(lambda decibels: 1 - 10 ** min(-decibels / 10, 30))


def numeric_closeness(measurements: Measurements) -> Closeness:
    """By the SQNR, also with each sample's mean taken off, since an offset carries no answer but inflates it."""
    plain, centred, constant = [], [], []
    for name, column in measurements.items():
        if name.startswith("likeness "):
            _, signal, noise, signal_offset, noise_offset = column.T
            plain.append(sqnr(signal, noise).value)
            centred.append(sqnr((signal - signal_offset).clip(0), (noise - noise_offset).clip(0)).value)
        elif name.startswith("excerpt "):
            rows = column[:, column.any(0)].astype(np.float64)
            rows -= rows.mean(1, keepdims=True) if rows.shape[1] > 1 else 0
            constant.append(_best_constant(rows)[1] if len(rows) > 1 else 0)
    worst, varies = min(plain + centred), min(constant) < _ALIKE_DB
    far = worst < max(_FAR_DB, min(constant) if varies else 0)
    return Closeness(score=min(plain), far=far, telling=varies and worst >= min(constant) + 3)


def padded_alike(outputs: list[Array], reference: list[Array]) -> tuple[list[Array], list[Array]]:
    """Fill up outputs whose length varies with zeros, so that whatever one side lacks counts as error."""
    if [(each.ndim, len(each)) for each in outputs] != [(each.ndim, len(each)) for each in reference]:
        require_same_shapes(outputs, reference)
        return outputs, reference

    def padded(array: Array, other: Array) -> Array:
        missing = [(0, max(theirs - own, 0)) for own, theirs in zip(array.shape, other.shape, strict=True)]
        return array if array.shape == other.shape else np.pad(array, missing)

    return list(map(padded, outputs, reference)), list(map(padded, reference, outputs))


def sqnr(signal: Array, noise: Array) -> estimates.Estimate:
    """From each sample's energies. It is infinite if there is no noise at all, but even then its lower bound is not."""

    def decibels(noise_share: float) -> float:
        return math.inf if noise_share == 0 else -10 * math.log10(noise_share)

    if np.isinf(noise).any() or (noise.any() and not signal.any()):
        return estimates.certain(-math.inf, len(noise))
    signal = signal if signal.any() else np.ones(len(signal))
    return estimates.ratio(noise, signal, ends=(0, math.inf), ruined=(0, RUINED_NOISE)).mapped(decibels)


def require_same_shapes(outputs: list[Array], reference: list[Array]) -> None:
    ours, theirs = ([list(output.shape[1:]) for output in side] for side in (outputs, reference))
    if ours != theirs:
        raise InputError(
            f"The model's outputs are {ours} a sample, the reference's {theirs}. Give the model's original."
        )
