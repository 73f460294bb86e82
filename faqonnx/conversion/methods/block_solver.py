"""Minimising the solver's loss for weights that are quantized in blocks, over each block's scale as well as its codes.

Such codes are too coarse for ADMM, and another scale or sign gives a block other bits, which may miss the stuck ones.
So a filter's blocks are rounded in turn, the loudest first, each under several scales. In the first sweep the blocks
still to come make up for each error, as in GPTQ. Later sweeps round each block again with all the others fixed.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array, blocks
from faqonnx.chip.cells.protocol import Cells
from faqonnx.conversion.methods.block_rounding import TRIALS, Block, Rows, round_block
from faqonnx.conversion.methods.hessian import Hessian, as_matrix, lower_root
from faqonnx.graph.weights.blocks import Blocks

_SWEEPS = 3  # with only one, SmolLM2 loses 0.16 dB
_LEAST_GAIN, _MOST_GAIN = 0.75, 1.65  # of a block's scale
_SHIFTS = (0, 1, -1, 2, -2, 3, -3, 0)  # of a block's zero point
_SWEEP_OFFSET = 0.38  # of the distance between two trial gains, so that no sweep repeats another's
_LEAST_SCALE = 1e-12
_ROWS = 384  # in one job


@dataclass(frozen=True)
class Freedom:
    """What may be chosen for each block besides its codes."""

    scales: bool
    signs: bool
    zero_points: bool

    def trials(self, sweep: int) -> tuple[Array, Array]:
        """Return the gains of a block's scale and the shifts of its zero point to try. Each sweep has other gains."""
        if not self.scales:
            return np.ones(TRIALS, np.float32), np.zeros(TRIALS, np.float32)
        signs, shifts = (1, -1)[: 1 + self.signs], _SHIFTS[: 8 // (1 + self.signs) if self.zero_points else 1]
        count = TRIALS // len(signs) // len(shifts) - 1
        places = (np.arange(count) + (0.5 + _SWEEP_OFFSET * sweep) % 1) / count
        sizes = np.r_[
            1, _LEAST_GAIN * (_MOST_GAIN / _LEAST_GAIN) ** places
        ]  # 1 keeps a block that meets no fault exact
        gains, moves = np.meshgrid(np.outer(signs, sizes), shifts)
        return gains.ravel().astype(np.float32), moves.ravel().astype(np.float32)


class BlockSolver:
    """For one layer. Without a `hessian`, all weights count alike and none makes up for another.

    `noise` is what unknown faults add to each code's squared error.
    """

    def __init__(self, cells: Cells, grid: Blocks, freedom: Freedom, hessian: Hessian | None, noise: float = 0) -> None:
        cells.require_usable()
        self._cells, self._grid, self._freedom = cells, grid, freedom
        units = np.ones(len(grid.block_of), np.float32) if hessian is None else hessian.units.ravel()
        units = units / np.median(units)
        matrix = None if hessian is None else as_matrix(hessian)
        power = np.square(units) * (1 if matrix is None else matrix.diagonal())
        loudness = np.bincount(grid.block_of, power)
        self._order = np.lexsort((-power, grid.block_of, -loudness[grid.block_of]))
        numbers = np.argsort(-loudness, kind="stable").tolist()
        ends = np.cumsum(np.bincount(grid.block_of)[numbers]).tolist()
        self._parts = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

        def with_feedback(found: Iterable[tuple[Array, Array]]) -> list[Block]:
            triples = zip(numbers, self._parts, found, strict=True)
            return [
                Block(number, part.start, shares.T.copy(), weights.copy(), noise * float(loudness[number]))
                for number, part, (shares, weights) in triples
            ]

        self._matrix = None
        if matrix is None:
            self._first = self._later = with_feedback((np.zeros((0, 0), "f4"), units[part]) for part in self._parts)
            return
        matrix, units = matrix.take(self._order, 0).take(self._order, 1), units[self._order]
        self._shares, importance = _feedback(matrix, units)
        self._first = with_feedback((self._shares[part, part], importance[part]) for part in self._parts)
        self._later = with_feedback(_feedback(matrix[part, part], units[part]) for part in self._parts)
        matrix *= units
        matrix *= units[:, None]
        self._matrix = matrix
        self._inverses = [np.linalg.inv(matrix[part, part].astype(np.float64)).astype("f4") for part in self._parts]

    def solve(self, targets: Array) -> tuple[Array, Blocks]:
        """Return the codes for real targets, both [filters, inputs], and the blocks' new scales and zero points."""
        targets, grid = self._grid.rows(targets), self._grid
        codes = np.empty(targets.shape, self._cells.format.dtype)
        result = grid.with_values(*np.empty((2, *grid.scales.shape), np.float32))
        jobs = 2 * -(-len(targets) // (2 * _ROWS))  # an even number, so that two cores finish together
        in_threads(partial(self._solve_rows, targets, codes, result), blocks(len(targets), 1, -(-len(targets) // jobs)))
        return grid.rows(codes), result

    def _solve_rows(self, all_targets: Array, all_codes: Array, result: Blocks, some: slice) -> None:
        grid, format, order = self._grid, self._cells.format, self._order
        table = self._cells.rounding_table(*((order, some) if grid.transposed else (some, order)))
        targets, old = all_targets[some].take(order, 1).astype(np.float32, copy=False), grid.scales[some]
        rows = Rows(
            targets=targets,
            starts=np.ascontiguousarray(grid.rows(table.starts), np.int32),
            entries=table.entries,
            low=float(format.low),
            high=float(format.high),
            old_scales=np.copysign(np.maximum(np.abs(old), np.float32(_LEAST_SCALE)), old, order="C"),
            old_zero_points=np.ascontiguousarray(grid.zero_points[some]),
            codes=np.empty_like(targets),
            errors=np.zeros_like(targets),
            scales=result.scales[some],
            zero_points=result.zero_points[some],
            losses=np.full(old.shape, -1, np.float32),
        )
        for sweep in range(_SWEEPS if self._freedom.scales or self._matrix is not None else 1):
            trials = self._freedom.trials(sweep)
            for place, (block, part) in enumerate(zip(self._later if sweep else self._first, self._parts, strict=True)):
                centres = aims = targets[:, part].copy()
                if self._matrix is not None and sweep == 0:
                    aims = centres - rows.errors[:, : part.start] @ self._shares[: part.start, part]
                elif self._matrix is not None:  # aim at the block's best real values, given all the others
                    gradient = rows.errors @ self._matrix[part].T
                    step = gradient @ self._inverses[place]
                    rows.losses[:, block.number] = np.abs(np.vecdot(gradient, step))
                    rows.losses[:, block.number] += block.noise * np.square(rows.scales[:, block.number])
                    aims += rows.errors[:, part] - step
                round_block(rows, block, centres, aims, *trials)
        all_codes[some] = rows.codes.take(np.argsort(order), 1)


def _feedback(matrix: Array, units: Array) -> tuple[Array, Array]:
    """Return M and D of H = M D M', for real values. That turns the loss into a sum over the weights in turn.

    M is upper triangular with 1 on its diagonal. It is found in the hessian's units, where float32 is exact enough.
    """
    root = lower_root(matrix[::-1, ::-1])[::-1, ::-1] * units[:, None]
    diagonal = root.diagonal().copy()
    root /= diagonal
    return root, np.square(diagonal)
