"""What a layer's input is taken to look like when there is no data."""

from dataclasses import dataclass

import numpy as np

from faqonnx.base.weight import Array, Weight
from faqonnx.conversion.methods.hessian import FactoredHessian

_NEIGHBOUR_CORRELATION = 0.7  # between inputs one tap apart; without it ResNet-20 loses 3.8 dB
_SHRINKAGE = 0.25  # how far each channel's measured moments are drawn to the layer's average
_TRUSTED_COVARIANCE = 0.85  # the rest is left on the diagonal, since probes correlate otherwise than real inputs
_FACTORS, _DIRECTIONS = 48, 64  # the ranks over the channels and of H, which bound the solver's time
_OUTLIER_POWER = 4  # times the 90th percentile of the channels' powers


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
        """From inputs [samples, channels]. A channel that is silent on these may not be on others, hence the shrinkage."""
        mean = samples.mean(0)
        centred = (samples - mean) / np.float32(np.sqrt(len(samples)))
        variance = np.einsum("sc,sc->c", centred, centred)
        typical = typical_power(variance)[0] + 1e-3 * np.mean(mean**2)
        if not 1e-20 < typical < 1e20:
            return cls.flat(len(mean), 1)
        vectors, values = eigen(principal_factors(centred, _FACTORS))
        factors = vectors * np.float32(np.sqrt(values * _TRUSTED_COVARIANCE * (1 - _SHRINKAGE)))
        residual = (1 - _SHRINKAGE) * variance + _SHRINKAGE * typical - (factors**2).sum(1)
        return cls((1 - _SHRINKAGE) * mean + _SHRINKAGE * mean.mean(), residual, factors)

    @property
    def variance(self) -> Array:
        return np.asarray(self.residual + (self.factors**2).sum(1))

    def take(self, order: Array) -> "Moments":
        return Moments(self.mean[order], self.residual[order], self.factors[order])

    def hessian(self, weight: Weight) -> FactoredHessian:
        """H = covariance (x) kernel correlation, plus the means, which all taps share."""
        modes, powers = kernel_modes(weight.kernel)
        residual = self.residual.reshape(weight.groups, -1, 1)
        floor = np.mean(residual / self.variance.reshape(residual.shape))  # so that H's diagonal is about 1
        units = np.sqrt(residual / floor)
        factors = principal_factors((self.factors.reshape(*residual.shape[:2], -1) / units).swapaxes(1, 2), _FACTORS)
        # The inputs' own means are only estimates, so errors should also cancel under a mean that all channels share.
        means = (
            np.stack([self.mean, np.full_like(self.mean, self.mean.mean())], -1).reshape(*residual.shape[:2], 2) / units
        )
        # H's factors are those of the channels times the patterns on the taps. Only the strongest are kept.
        on_channels = np.concatenate(
            [means * np.sqrt(weight.taps), *(factors * np.sqrt(power) for power in powers)], -1
        )
        mode = np.concatenate([[0, 0], np.repeat(np.arange(weight.taps), factors.shape[-1])])
        chosen = np.argsort(-np.square(on_channels).sum((0, 1)), kind="stable")[:_DIRECTIONS]
        strongest = on_channels[:, :, None, chosen].astype(np.float32) * modes[:, mode[chosen]].astype(np.float32)
        arrays = (
            np.repeat(units, weight.taps, 1).swapaxes(1, 2),
            floor * (modes * powers) @ modes.T,
            strongest.reshape(weight.groups, weight.inputs, -1),
        )
        units, kernel, factors = (np.ascontiguousarray(array, np.float32) for array in arrays)
        return FactoredHessian(units, kernel, factors)


def typical_power(powers: Array) -> Array:
    """The mean over the last axis, but for the few outlier channels that would dominate it in a transformer."""
    return np.asarray(
        np.minimum(powers, _OUTLIER_POWER * np.quantile(powers, 0.9, axis=-1, keepdims=True)).mean(-1, keepdims=True),
        np.float32,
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
    transposed = samples.swapaxes(-1, -2)
    if min(samples.shape[-2:]) > count:
        basis = samples @ np.random.default_rng(0).standard_normal((samples.shape[-1], count), np.float32)
        basis = samples @ eigen(transposed @ eigen(basis)[0])[0]
        return np.asarray(transposed @ eigen(basis)[0])
    if samples.shape[-2] < samples.shape[-1]:
        return transposed
    values, vectors = np.linalg.eigh((transposed @ samples).astype(np.float64))
    return np.asarray(vectors * np.sqrt(np.maximum(values, 0))[..., None, :], np.float32)


def eigen(factors: Array) -> tuple[Array, Array]:
    """The eigenvectors and eigenvalues of F F', for a stack of F. A direction that F lacks comes back as zeros."""
    exact = factors.astype(np.float64)
    values, mixes = np.linalg.eigh(exact.swapaxes(-1, -2) @ exact)
    values = np.where(values > 1e-10 * values[..., -1:], values, 0)
    return (exact @ mixes / np.sqrt(np.where(values, values, np.inf))[..., None, :]).astype(np.float32), values
