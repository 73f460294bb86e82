"""H, the second moments of a layer's input: as a few factors where little is known of it, or else as full matrices."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import spotrf, spotri, strtri

from faqonnx.base.weight import Array

_SAFETIES = np.geomspace(1e-6, 1, 7)
_SMALL_BLOCK = 32


@dataclass(frozen=True)
class FactoredHessian:
    """H = I (x) kernel + factors @ factors.T for each group of filters, on errors that are measured in `units`."""

    units: Array  # [groups, 1, inputs]
    kernel: Array  # [taps, taps]
    factors: Array  # [groups, inputs, rank]

    @property
    def rank(self) -> int:
        return int(self.factors.shape[2])

    def whole(self) -> "DenseHessian":
        """Multiply the H of a single group out."""
        factors = self.factors[0]
        on_taps = np.kron(np.eye(len(factors) // len(self.kernel), dtype=np.float32), self.kernel)
        return DenseHessian(self.units, (on_taps + factors @ factors.T)[None, None])

    def times(self, rows: Array, groups: slice = slice(None)) -> Array:
        """Multiply rows [groups, filters, inputs] by H."""
        return np.asarray(_on_taps(rows, self.kernel) + rows @ self.factors[groups] @ self.factors[groups].mT)

    def inverse(self, penalty: float) -> "FactoredInverse":
        """Of H + penalty, by Woodbury's identity."""
        on_taps = np.linalg.inv(self.kernel + penalty * np.eye(len(self.kernel))).astype(np.float32)
        groups, _, rank = self.factors.shape
        pulled = (
            (on_taps @ self.factors.reshape(groups, -1, len(on_taps), rank)).reshape(self.factors.shape)
            if rank
            else self.factors
        )
        core = (self.factors.swapaxes(1, 2) @ pulled).astype(np.float64)
        core += (
            np.eye(rank) * (1 + 1e-6 * np.trace(core, axis1=1, axis2=2) / max(rank, 1))[:, None, None]
        )  # against rounding
        return FactoredInverse(penalty, on_taps, pulled @ inverse_root(core))


@dataclass(frozen=True)
class FactoredInverse:
    """(H + penalty)^-1 = I (x) kernel - factors @ factors.T"""

    penalty: float
    kernel: Array
    factors: Array

    def times(self, rows: Array, groups: slice = slice(None)) -> Array:
        result, factors = _on_taps(rows, self.kernel), self.factors[groups]
        result -= rows @ factors @ factors.swapaxes(1, 2)
        return result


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

    def times(self, rows: Array, blocks: Array) -> Array:
        """Multiply rows [groups, filters, inputs] by the matrix that has these blocks for the modes."""
        return self.join(self.split(rows) @ blocks)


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

    @property
    def matrix(self) -> Array:
        """The H of a single group, if it is `whole`."""
        return np.asarray(self.blocks[0, 0])

    def whole(self) -> "DenseHessian":
        """Multiply the H of a single group out."""
        if self.modes is WHOLE:
            return self
        identity = np.eye(self.units.shape[-1], dtype=np.float32)[None]
        return DenseHessian(self.units, self.times(identity)[None])

    def times(self, rows: Array, groups: slice = slice(None)) -> Array:
        return self.modes.times(rows, self.blocks[groups])

    def inverse(self, penalty: float) -> "DenseInverse":
        if self.rank <= _SMALL_BLOCK:  # there may be thousands, which numpy takes in one call
            shifted = self.blocks + np.eye(self.rank) * (penalty + _SAFETIES[0])
            return DenseInverse(penalty, np.linalg.inv(shifted).astype(np.float32), self.modes)
        inverses = np.empty_like(self.blocks)
        for block in np.ndindex(self.blocks.shape[:2]):
            lower, _ = spotri(lower_root(self.blocks[block], penalty), lower=1, overwrite_c=1)
            np.fill_diagonal(np.add(lower, lower.T, out=inverses[block]), lower.diagonal())
        return DenseInverse(penalty, inverses, self.modes)


@dataclass(frozen=True)
class DenseInverse:
    """(H + penalty)^-1"""

    penalty: float
    blocks: Array
    modes: TapModes

    def times(self, rows: Array, groups: slice = slice(None)) -> Array:
        return self.modes.times(rows, self.blocks[groups])

    @property
    def own_variance(self) -> float:
        """About how much of a typical input the others cannot stand in for. An error in its weight costs that much."""
        return max(1 / float(self.blocks.diagonal(0, 2, 3).mean()) - self.penalty, self.penalty / 8)


Hessian = FactoredHessian | DenseHessian
Inverse = FactoredInverse | DenseInverse


def lower_root(matrix: Array, extra: float = 0) -> Array:
    """Return the lower triangular L with L L' = matrix + extra * I, in float32.

    The matrices here have a diagonal of about 1 and are positive definite, but for rounding. That takes a little more.
    """
    for safety in _SAFETIES * np.trace(matrix) / len(matrix) ** 0.5:
        shifted = matrix.astype(np.float32).T
        shifted[np.diag_indices(len(matrix))] += extra + safety
        root, failed = spotrf(shifted, lower=1, overwrite_a=1)
        if not failed:
            return np.asarray(root)
    raise AssertionError("the second moments of a layer's input are not positive definite")


def inverse_root(matrices: Array) -> Array:
    """R with R R' the inverse of each positive definite matrix."""
    lower = np.linalg.cholesky(matrices).astype(np.float32)
    large = len(lower) == 1 and lower.shape[1] > 64
    return np.asarray(strtri(lower[0], lower=1)[0][None] if large else np.linalg.inv(lower)).swapaxes(1, 2)


def _on_taps(rows: Array, matrix: Array) -> Array:
    result = rows * matrix[0, 0] if len(matrix) == 1 else rows.reshape(-1, len(matrix)) @ matrix
    return np.asarray(result).reshape(rows.shape)
