"""What a layer's input is taken to look like when there is no data."""

from dataclasses import dataclass

import numpy as np

from faqonnx.conversion.solver import Curvature
from faqonnx.weight import Array, Weight

_NEIGHBOUR_CORRELATION = 0.7  # between inputs one tap apart
_DOUBT = 0.25  # how far each channel's measured moments are drawn to the layer's average
_TRUSTED_COVARIANCE = 0.85
_FACTORS = 32
_DIRECTIONS = 64


@dataclass(frozen=True)
class Moments:
    """Of a layer's input channels. Their covariance is diag(residual) + factors @ factors.T."""

    mean: Array
    residual: Array
    factors: Array  # [channels, few]

    @classmethod
    def flat(cls, channels: int, mean: float) -> "Moments":
        """Independent channels that are all alike."""
        return cls(
            np.full(channels, mean, np.float32), np.ones(channels, np.float32), np.zeros((channels, 0), np.float32)
        )

    @classmethod
    def measure(cls, samples: Array) -> "Moments":
        """From inputs [samples, channels]. A channel that is silent on these may not be on others, hence the doubt."""
        mean = samples.mean(0)
        centred = (samples - mean) / np.float32(np.sqrt(len(samples)))
        variance = np.einsum("sc,sc->c", centred, centred)
        typical = variance.mean() + 1e-3 * np.mean(mean**2)
        if not 1e-20 < typical < 1e20:
            return cls.flat(len(mean), 1)
        factors = principal_factors(centred, _FACTORS) * np.float32(np.sqrt(_TRUSTED_COVARIANCE * (1 - _DOUBT)))
        residual = (1 - _DOUBT) * variance + _DOUBT * typical - (factors**2).sum(1)
        return cls((1 - _DOUBT) * mean + _DOUBT * mean.mean(), residual, factors)

    @property
    def variance(self) -> Array:
        return np.asarray(self.residual + (self.factors**2).sum(1))

    def take(self, order: Array) -> "Moments":
        return Moments(self.mean[order], self.residual[order], self.factors[order])

    def curvature(self, weight: Weight) -> Curvature:
        """H = covariance (x) kernel correlation, plus the means, which all taps share."""
        modes, powers = kernel_modes(weight.kernel)
        residual = self.residual.reshape(weight.groups, -1, 1)
        floor = np.mean(residual / self.variance.reshape(residual.shape))  # so that H's diagonal is about 1
        units = np.sqrt(residual / floor)
        factors = self.factors.reshape(*residual.shape[:2], -1) / units
        # The inputs' own means are only estimates, so errors should also cancel under a mean that all channels share.
        means = (
            np.stack([self.mean, np.full_like(self.mean, self.mean.mean())], -1).reshape(*residual.shape[:2], 2) / units
        )
        shared = _eigen(np.concatenate([factors * np.sqrt(powers[0]), means * np.sqrt(weight.taps)], -1))
        vectors, values = _eigen(factors)
        candidates = [(0, *shared), *((mode, vectors, values * powers[mode]) for mode in range(1, weight.taps))]
        gains = np.concatenate([values for _, _, values in candidates], -1)
        chosen = np.argsort(-gains.mean(0), kind="stable")[:_DIRECTIONS]
        mode = np.concatenate([np.full(values.shape[-1], mode) for mode, _, values in candidates])[chosen]
        on_channels = np.concatenate([vectors for _, vectors, _ in candidates], -1)[..., chosen]
        directions = (on_channels[:, :, None] * modes[:, mode].astype(np.float32)).reshape(
            weight.groups, weight.inputs, -1
        )
        floors = np.broadcast_to(floor * powers[mode], (weight.groups, 1, len(chosen)))
        arrays = np.repeat(units, weight.taps, 1).swapaxes(1, 2), floor * (modes * powers) @ modes.T, directions
        return Curvature(
            *(np.ascontiguousarray(array, np.float32) for array in (*arrays, floors + gains[:, None, chosen], floors))
        )


def kernel_modes(kernel: tuple[int, ...]) -> tuple[Array, Array]:
    """Cosine patterns over the taps, as columns with the constant one first, and how much of the input each carries."""
    basis: Array = np.ones((1, 1))
    correlation = basis
    for size in kernel:
        taps = np.arange(size)
        cosines = np.cos(np.pi * np.outer(taps + 0.5, taps) / size)
        basis = np.kron(basis, cosines / np.linalg.norm(cosines, axis=0))
        correlation = np.kron(correlation, _NEIGHBOUR_CORRELATION ** np.abs(taps - taps[:, None]))
    return basis, (basis * (correlation @ basis)).sum(0)


def principal_factors(samples: Array, count: int) -> Array:
    """F [columns, count] with F F' the strongest part of samples' samples, by a randomised subspace iteration."""
    if min(samples.shape) > count:
        basis = samples @ np.random.default_rng(0).standard_normal((samples.shape[1], count), np.float32)
        basis = samples @ _eigen(samples.T @ _eigen(basis)[0])[0]
        samples = _eigen(basis)[0].T @ samples
    vectors, values = _eigen(samples.T)
    return np.asarray(vectors * np.sqrt(values), np.float32)


def _eigen(factors: Array) -> tuple[Array, Array]:
    """The eigenvectors and eigenvalues of F F', for a stack of F. A direction that F lacks comes back as zeros."""
    exact = factors.astype(np.float64)
    if factors.shape[-2] <= factors.shape[-1]:
        values, vectors = np.linalg.eigh(exact @ exact.swapaxes(-1, -2))
        return vectors.astype(np.float32), np.maximum(values, 0)
    values, mixes = np.linalg.eigh(exact.swapaxes(-1, -2) @ exact)
    values = np.where(values > 1e-10 * values[..., -1:], values, 0)
    return (exact @ mixes / np.sqrt(np.where(values, values, np.inf))[..., None, :]).astype(np.float32), values
