"""H, the second moments of a layer's input: as a few factors where little is known of it, or else as full matrices."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg.lapack import spotrf, spotri, strtri

from faqonnx.base.weight import Array

_JITTERS = np.geomspace(1e-6, 1, 7)  # added to a diagonal, where rounding has left a matrix not quite positive definite
_SMALL_BLOCK = 32  # inputs; there may be thousands of such blocks, which numpy inverts in one call


@dataclass(frozen=True)
class FactoredHessian:
    """H = I (x) kernel + sign * factors @ factors.T for each group of filters, on errors that are measured in `units`."""

    units: Array  # [groups, 1, inputs]
    kernel: Array  # [taps, taps]
    factors: Array  # [groups, inputs, rank]
    sign: int = 1  # -1 in an inverse

    @property
    def rank(self) -> int:
        return int(self.factors.shape[2])

    def times(self, rows: Array, groups: slice = slice(None)) -> Array:
        """Multiply rows [groups, filters, inputs] by H."""
        kernel, factors = self.kernel, self.factors[groups]
        result = rows * kernel[0, 0] if len(kernel) == 1 else rows.reshape(-1, len(kernel)) @ kernel
        result = result.reshape(rows.shape)
        result += (rows @ factors * self.sign) @ factors.mT
        return np.asarray(result)

    def inverse(self, penalty: float) -> "FactoredHessian":
        """Return the inverse of H + penalty, by Woodbury's identity."""
        on_taps = np.linalg.inv(self.kernel + penalty * np.eye(len(self.kernel))).astype(np.float32)
        groups, inputs, rank = self.factors.shape
        pulled = on_taps @ self.factors.reshape(groups, inputs // len(on_taps), len(on_taps), rank)
        pulled = pulled.reshape(self.factors.shape)
        core = (self.factors.mT @ pulled).astype(np.float64)
        core += np.eye(rank) * (1 + _JITTERS[0] * np.trace(core, axis1=1, axis2=2) / max(rank, 1))[:, None, None]
        lower = np.linalg.cholesky(core).astype(np.float32)
        root = strtri(lower[0], lower=1)[0][None] if groups == 1 and rank > 64 else np.linalg.inv(lower)
        return FactoredHessian(self.units, on_taps, pulled @ root.mT, sign=-1)


@dataclass(frozen=True)
class TapModes:
    """Patterns over a kernel's taps, in which neighbouring inputs hardly correlate. H then has a block for each.

    `WHOLE` has the one pattern, and leaves a filter in one piece.
    """

    patterns: Array  # [taps, modes], orthonormal

    def split(self, rows: Array) -> Array:
        """Turn [groups, filters, channels x taps] into [groups, modes, filters, channels]."""
        if (taps := len(self.patterns)) == 1:
            return rows[:, None]
        return (self.patterns.T @ rows.reshape(-1, taps).T).reshape(taps, *rows.shape[:2], -1).swapaxes(0, 1)

    def join(self, parts: Array) -> Array:
        """Undo `split`."""
        groups, taps, filters, _ = parts.shape
        if taps == 1:
            return parts[:, 0]
        return (parts.swapaxes(0, 1).reshape(taps, -1).T @ self.patterns.T).reshape(groups, filters, -1)


WHOLE = TapModes(np.ones((1, 1), np.float32))


@dataclass(frozen=True)
class DenseHessian:
    """H as a full matrix for each group of filters and each mode, on errors that are measured in `units`."""

    units: Array  # [groups, 1, inputs]
    blocks: Array  # [groups, modes, width, width]
    modes: TapModes = WHOLE

    @property
    def rank(self) -> int:
        return int(self.blocks.shape[-1])

    def times(self, rows: Array, groups: slice = slice(None)) -> Array:
        """Multiply rows [groups, filters, inputs] by H."""
        return self.modes.join(self.modes.split(rows) @ self.blocks[groups])

    def inverse(self, penalty: float) -> "DenseHessian":
        """Return the inverse of H + penalty."""
        if self.rank <= _SMALL_BLOCK:
            shifted = self.blocks + np.eye(self.rank) * (penalty + _JITTERS[0])
            return replace(self, blocks=np.linalg.inv(shifted).astype(np.float32))
        inverses = np.empty_like(self.blocks)
        for block in np.ndindex(self.blocks.shape[:2]):
            lower, _ = spotri(lower_root(self.blocks[block], penalty), lower=1, overwrite_c=1)
            np.fill_diagonal(np.add(lower, lower.T, out=inverses[block]), lower.diagonal())
        return replace(self, blocks=inverses)


Hessian = FactoredHessian | DenseHessian


def as_matrix(hessian: Hessian) -> Array:
    """Multiply the H of a single group out."""
    if isinstance(hessian, DenseHessian) and hessian.modes is WHOLE:
        return np.asarray(hessian.blocks[0, 0])
    return np.asarray(hessian.times(np.eye(hessian.units.shape[-1], dtype=np.float32)[None])[0])


def lower_root(matrix: Array, extra: float = 0) -> Array:
    """Return the lower triangular L with L L' = matrix + extra * I, in float32, under the least jitter that works."""
    for jitter in _JITTERS * np.trace(matrix) / len(matrix) ** 0.5:
        shifted = matrix.astype(np.float32).T
        shifted[np.diag_indices(len(matrix))] += extra + jitter
        root, failed = spotrf(shifted, lower=1, overwrite_a=1)
        if not failed:
            return np.asarray(root)
    raise AssertionError("the second moments of a layer's input are not positive definite")
