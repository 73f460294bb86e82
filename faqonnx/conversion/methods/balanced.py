"""The method that needs no data: each filter's errors are made to cancel, under a prior on the layer's input."""

import numpy as np

from faqonnx.base.threads import one_blas_thread
from faqonnx.base.weight import Array
from faqonnx.chip.cells.protocol import Cells
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.methods.gains import GainSearch
from faqonnx.conversion.methods.hessian import DenseHessian, FactoredHessian
from faqonnx.conversion.methods.method import Choice, Chooser
from faqonnx.conversion.methods.solver import Solver
from faqonnx.graph.weights.affine import Affine
from faqonnx.graph.weights.blocks import Blocks, has_free_scales
from faqonnx.graph.weights.layer import Layer

_PENALTIES = np.geomspace(0.2, 4, 8)
_MAX_TAPS = 1024  # the taps' correlation is a dense matrix
_MOST_WHOLE_INPUTS = 1 << 14  # whose whole H takes a gigabyte


class Balanced(Chooser):
    """It solves each layer by itself, for the input that the layer has in the original."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self.prior = draft.original.prior(draft.method)
        self.in_order = self.in_order or any(layer.storage.quant_params.block for layer in draft.network.layers)

    @one_blas_thread()
    def choose(self, layer: Layer, codes: Array, cells: Cells) -> Choice:
        reason, note = self.why_not_solvable(layer), ""
        if not reason and not self.has_seen(layer):
            cause = "its input cannot be seen" if self.prior.runs else "the model does not run on made-up inputs"
            note = f"{cause}, and a flat prior is used"
        if grid := self.blocks(layer, cells):
            whole = None if reason or not self.takes_whole_hessian(layer, grid) else self._hessian(layer).whole()
            if whole is None and layer.weight.kind != "embedding":
                note = f"its blocks' errors do not cancel, since {reason or 'they lie across filters or groups'}"
            codes, grid = self.solve_blocks(layer, cells, grid, self.draft.real(layer, codes, grid), whole)
            return Choice(codes, "balanced", note, grid)
        scales, zero_points, floats = layer.scales(), layer.zero_points(), self.draft.floats(layer)
        targets = codes if floats is None else floats / scales + zero_points
        if reason:
            cells.require_usable()
            rounded = cells.nearest(codes) if floats is None else cells.projection(slice(None))(targets.astype("f4"))
            return Choice(rounded, "nearest", reason)
        solver = Solver(cells, self._hessian(layer), _PENALTIES, targets, scales, zero_points)
        original = self.draft.original
        # Without reordering, a conversion that has no data changes nothing but weights, unless it must spread them out.
        noise, is_thorough = original.noise(layer, cells), original.options.reorder and not original.is_transformer
        affine = self.affine(layer)
        if affine.scale is None or not (is_thorough or noise is not None):
            return Choice(solver.solve()[0], "balanced", note)
        search = GainSearch(solver, affine.smallest_gains(), noise or 0)
        codes, gains = search.thorough() if is_thorough else search.quick()
        gains = search.keeping_responses(codes, gains) if is_thorough else gains
        affine.write(np.zeros(1), gains)
        return Choice(codes, "balanced", note, gains=gains)

    def has_seen(self, layer: Layer) -> bool:
        return layer.name in self.prior.measured

    def affine(self, layer: Layer) -> Affine:
        kept = self.draft.original.options.kept
        return Affine.of(
            layer, keep_bias="bias" in kept, keep_scales="scales" in kept or layer.name in self.draft.fixed_scales
        )

    def choose_early(self, layer: Layer, codes: Array, cells: Cells) -> Choice:
        return Balanced.choose(self, layer, codes, cells)

    def blocks(self, layer: Layer, cells: Cells) -> Blocks | None:
        """The layer's blocks, if it has any that the block solver can take."""
        return None if cells.why_no_costs else Blocks.of(layer)

    def takes_whole_hessian(self, layer: Layer, grid: Blocks | None) -> bool:
        return layer.weight.groups == 1 and layer.weight.inputs <= _MOST_WHOLE_INPUTS and not (grid and grid.transposed)

    @one_blas_thread()
    def solve_blocks(
        self, layer: Layer, cells: Cells, grid: Blocks, targets: Array, hessian: DenseHessian | None
    ) -> tuple[Array, Blocks]:
        """Negative scales and free zero points are used only where the layer has them already, so its runtime takes them."""
        from faqonnx.conversion.methods.block_solver import BlockSolver, Freedom  # numba is slow to import

        free = "scales" not in self.draft.original.options.kept and has_free_scales(layer)
        if not has_free_scales(layer):
            self.draft.layer_notes[layer.name].append(
                "its blocks keep their scales, which cannot be changed safely in this form"
            )
        free &= layer.name not in self.draft.fixed_scales
        varies = bool(np.ptp(grid.zero_points)) and not (grid.zero_points % 1).any()
        freedom = Freedom(scales=free, signs=free and bool(grid.scales.min() < 0), zero_points=free and varies)
        noise = self.draft.original.noise(layer, cells) or 0
        codes, chosen = BlockSolver(cells, grid, freedom, hessian, noise).solve(targets)
        return codes, chosen if free else grid

    def _hessian(self, layer: Layer) -> FactoredHessian:
        moments, order = self.prior.moments(layer), self.draft.orders.get(layer.name)
        return (moments.take(order.channels) if order else moments).hessian(layer.weight)

    def why_not_solvable(self, layer: Layer) -> str:
        """The reason why the layer can only be rounded, or nothing if it can be solved."""
        weight, prior = layer.weight, self.prior
        if weight.kind == "embedding":
            return "a lookup adds no weights up, so their errors cannot cancel"
        if weight.taps > _MAX_TAPS:
            return f"its kernel has over {_MAX_TAPS} taps"
        is_guessed = prior.synthetic or layer.name not in prior.measured
        if is_guessed and layer.name in prior.on_raw_input and len(weight.kernel) < 2:
            return "it reads the model's own input, and only of pictures is it known how such values correlate"
        return ""
