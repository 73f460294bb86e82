"""H, the second moments of a layer's input: as a few factors for convolutions, or whole for a transformer's layers."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import spotrf, spotri, strtri

from faqonnx.base.weight import Array

_SAFETIES = np.geomspace(1e-6, 1, 7)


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
        return DenseHessian(self.units, on_taps + factors @ factors.T)

    def loss(self, errors: Array, groups: slice = slice(None)) -> Array:
        """[groups, filters] for errors [groups, filters, inputs] in units."""
        along = errors @ self.factors[groups]
        return np.asarray(np.vecdot(_on_taps(errors, self.kernel), errors) + (along * along).sum(-1))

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
class DenseHessian:
    """The whole H of a layer with a single group of filters, on errors that are measured in `units`."""

    units: Array  # [1, 1, inputs]
    matrix: Array

    @property
    def rank(self) -> int:
        return len(self.matrix)

    def whole(self) -> "DenseHessian":
        return self

    def loss(self, errors: Array, groups: slice = slice(None)) -> Array:
        return np.asarray(np.vecdot(errors @ self.matrix, errors))

    def inverse(self, penalty: float) -> "DenseInverse":
        lower, _ = spotri(lower_root(self.matrix, penalty), lower=1, overwrite_c=1)
        whole = lower + lower.T
        np.fill_diagonal(whole, lower.diagonal())
        return DenseInverse(penalty, whole)


@dataclass(frozen=True)
class DenseInverse:
    """(H + penalty)^-1"""

    penalty: float
    matrix: Array

    def times(self, rows: Array, groups: slice = slice(None)) -> Array:
        return np.asarray(rows @ self.matrix)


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
