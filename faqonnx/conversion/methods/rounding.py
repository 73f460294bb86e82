"""Choosing codes and scales whose errors cancel, for a layer's refitted weights or else for those that it has."""

import numpy as np

from faqonnx.base.threads import one_blas_thread
from faqonnx.base.weight import Array
from faqonnx.chip.cells.protocol import Cells
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.methods.choice import Choice
from faqonnx.conversion.methods.fitting import Fit, Refitter, takes_whole_hessian
from faqonnx.conversion.methods.gains import GainSearch
from faqonnx.conversion.methods.hessian import FactoredHessian, Hessian
from faqonnx.conversion.methods.solver import Solver
from faqonnx.conversion.statistics.prior import Prior
from faqonnx.graph.weights.blocks import Blocks, has_free_scales
from faqonnx.graph.weights.layer import Layer

_PENALTIES = np.geomspace(0.2, 4, 8)
_MAX_TAPS = 1024  # the taps' correlation is a dense matrix


@one_blas_thread()
def choose(draft: Draft, layer: Layer, codes: Array, cells: Cells, refitter: Refitter | None = None) -> Choice:
    """Choose codes that the cells can hold, in place of the given ones.

    A layer that no `refitter` fits is balanced: it is solved by itself, for the input that it has in the original.
    """
    prior, grid = draft.statistics.prior, None if cells.no_table_reason else Blocks.of(layer)
    reason, note, fit = _why_not_solvable(layer, prior), "", None
    if not reason and layer.name not in prior.measured:
        cause = "its input cannot be seen" if prior.runs else "the model does not run on made-up inputs"
        note = f"{cause}, and a flat prior is used"
    elif not reason and refitter and layer.operand.is_recurrent:
        note = "calibration does not fit recurrent layers"
    elif not reason and refitter:
        fit = refitter.fit(layer, codes, grid)
    method = draft.plan.method if fit else "balanced"
    if grid and fit:
        codes, grid = _solve_blocks(draft, layer, cells, grid, fit.regression.targets, fit.regression.hessian)
        return Choice(codes, method, note, grid, shifts=fit.regression.shifts(grid.real(codes)) if fit.bias else None)
    if grid:
        hessian = None if reason or not takes_whole_hessian(layer, grid) else _prior_hessian(draft, layer)
        if hessian is None and layer.weight.kind != "embedding":
            note = f"its blocks' errors do not cancel, since {reason or 'they lie across filters or groups'}"
        codes, grid = _solve_blocks(draft, layer, cells, grid, draft.real(layer, codes, grid), hessian)
        return Choice(codes, method, note, grid)
    scales, zero_points = layer.scales(), layer.zero_points()
    if fit:
        solver = fit.regression.solver(cells, scales, zero_points)
    else:
        floats = draft.floats(layer)
        targets = codes if floats is None else floats / scales + zero_points
        if reason:
            cells.require_usable()
            rounded = cells.nearest(codes) if floats is None else cells.projection(slice(None))(targets.astype("f4"))
            return Choice(rounded, "nearest", reason)
        solver = Solver(cells, _prior_hessian(draft, layer), _PENALTIES, targets, scales, zero_points)
    codes, gains = _solve_filters(draft, layer, solver, fit)
    scales = scales if gains is None else scales * gains[:, None]
    shifts = fit.regression.shifts((codes - zero_points) * scales) if fit and fit.bias else None
    return Choice(codes, method, note, gains=gains, shifts=shifts)


def _solve_filters(draft: Draft, layer: Layer, solver: Solver, fit: Fit | None) -> tuple[Array, Array | None]:
    """Return the codes, and the gains if the filters' scales were searched. A widened layer's are, to spread its codes out."""
    affine, effort = draft.affine(layer), fit.scale_search if fit else draft.plan.scale_search
    if affine.scale is None or (effort == "none" and layer.name not in draft.original.spreads):
        return solver.solve()[0], None
    search = GainSearch(solver, affine.smallest_gains(), solver.cells.noise_variance)
    if effort != "thorough":
        return search.quick()
    codes, gains = search.thorough()
    return codes, gains if fit else search.keeping_responses(codes, gains)


def _solve_blocks(
    draft: Draft, layer: Layer, cells: Cells, grid: Blocks, targets: Array, hessian: Hessian | None
) -> tuple[Array, Blocks]:
    """Negative scales and free zero points are used only where the layer has them already, so its runtime takes them."""
    from faqonnx.conversion.methods.block_solver import BlockSolver, Freedom  # numba is slow to import

    if not has_free_scales(layer):
        draft.layer_notes[layer.name].append(
            "its blocks keep their scales, which cannot be changed safely in this form"
        )
    free = has_free_scales(layer) and not draft.keeps_scales(layer)
    varies = bool(np.ptp(grid.zero_points)) and not (grid.zero_points % 1).any()
    freedom = Freedom(scales=free, signs=free and bool(grid.scales.min() < 0), zero_points=free and varies)
    codes, chosen = BlockSolver(cells, grid, freedom, hessian, cells.noise_variance).solve(targets)
    return codes, chosen if free else grid


def _prior_hessian(draft: Draft, layer: Layer) -> FactoredHessian:
    moments, order = draft.statistics.prior.moments(layer), draft.orders.get(layer.name)
    return (moments.take(order.channels) if order else moments).hessian(layer.weight)


def _why_not_solvable(layer: Layer, prior: Prior) -> str:
    """The reason why the layer can only be rounded, or nothing if it can be solved."""
    if layer.weight.kind == "embedding":
        return "a lookup adds no weights up, so their errors cannot cancel"
    if layer.weight.taps > _MAX_TAPS:
        return f"its kernel has over {_MAX_TAPS} taps"
    is_guessed = prior.synthetic or layer.name not in prior.measured
    if is_guessed and layer.name in prior.on_raw_input and len(layer.weight.kernel) < 2:
        return "it reads the model's own input, and only of pictures is it known how such values correlate"
    return ""
