"""What it costs one layer to put a channel in another's place."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array, blocks
from faqonnx.chip.cells.protocol import Cells, RoundingCosts, code_columns
from faqonnx.conversion.statistics.moments import eigen, principal_factors
from faqonnx.conversion.transforms.importance import Importance
from faqonnx.graph.channels.renumber import Renumbering, pick, positions
from faqonnx.graph.weights.blocks import Blocks
from faqonnx.graph.weights.layer import Layer


@dataclass(eq=False)
class Costs:
    """One layer's share of the cost of putting channel i where channel j is now."""

    layer: Layer
    cells: Cells
    importance: Importance

    @cached_property
    def _factors(self) -> tuple[Array, Array, RoundingCosts]:
        """A few features of each code and of each fault pattern, whose dot product is close to the squared error.

        The cost of every pairing of filters and cells is then one matrix product.
        """
        rounding = self.cells.rounding_costs()
        errors = rounding.squared_errors
        sample = code_columns(self.layer.codes()[:: max(self.layer.weight.size >> 16, 1)], errors.shape[1])
        counts = np.bincount(sample.ravel(), minlength=errors.shape[1])
        code_share = np.sqrt(counts / sample.size + 1e-5).astype(np.float32)
        weighted = errors * code_share
        common = weighted * np.sqrt(np.bincount(rounding.numbers.ravel()), dtype=np.float32)[:, None]
        # Short filters have no law of large numbers to hide a rough fit, and are cheap to fit closely.
        rank = 32 if self.layer.weight.size <= 1 << 12 else 8 if self.layer.weight.size <= 1 << 15 else 4
        basis = np.linalg.qr(eigen(principal_factors(common, rank + 4))[0][:, -rank:])[0]
        return basis / code_share[:, None], weighted @ basis, rounding

    def add_to(self, totals: list[Array], parts: list[Array], renumbering: Renumbering, on_inputs: bool) -> None:
        """Add this layer's costs to each part's matrix. The channels are its filters, or its inputs if `on_inputs`."""
        weight, channels = self.layer.weight, renumbering.channels
        of_codes, of_patterns, faults = self._factors
        codes, patterns = self.layer.codes(), faults.numbers
        # Per side: what is at each place now, its importance, and the place's index in the tile of patterns.
        sides = [
            (renumbering.filters(weight), self.importance.filters, faults.tile.filter_index),
            (renumbering.inputs(weight), self.importance.inputs, faults.tile.input_index),
        ]
        if on_inputs:
            codes, patterns, sides = codes.T, patterns.T, sides[::-1]
        (order, importance, tile), (other_order, other_importance, other_tile) = sides
        numbers = (channels.inputs if on_inputs else channels.filters)[weight.name]
        run, rank = len(order) // len(numbers), of_codes.shape[1]
        grid = Blocks.of(self.layer)
        if grid:
            squared_scales = np.square(grid.scales).take(grid.block_of, 1)
            squared_scales = squared_scales.T if on_inputs else squared_scales
        # Where a filter's blocks may change their signs, each will take the better one. SmolLM2 gains 0.1 dB.
        size = self.layer.storage.quant_params.block
        has_signs = grid and not on_inputs and grid.scales.min() < 0 and weight.inputs % size == 0

        def cost(part: Array, others: slice) -> Array:
            places = (positions(numbers, part)[..., None] * run + np.arange(run)).ravel()
            own = pick(codes, order[places], other_order[others])
            there = of_patterns.take(pick(patterns, tile[places], other_tile[others]), 0)
            weights = importance[order[places], None] * other_importance[other_order[others]]
            if grid:
                weights *= pick(squared_scales, order[places], other_order[others])

            def by_block(codes: Array, count: int) -> Array:
                here = of_codes.take(code_columns(codes, len(of_codes)), 0)
                here = here.reshape(len(places), -1) * weights.repeat(rank, 1)
                left, right = (each.reshape(len(part), count, -1).swapaxes(0, 1) for each in (here, there))
                return np.asarray(left @ right.swapaxes(1, 2))

            if not has_signs:
                return np.asarray(by_block(own, 1)[0])
            format, count = weight.format, own.shape[1] // size
            mirrored = (2 * format.middle - own.astype(np.int16)).clip(format.low, format.high)
            return np.asarray(np.minimum(by_block(own, count), by_block(mirrored, count)).sum(0))

        strips = [slice(None)] if has_signs else blocks(len(other_order), len(parts[0]) * run * rank, 1 << 18)
        # Two jobs a part, so that a group of one part is shared out too.
        jobs = [(part, strips[half::2]) for part in range(len(parts)) for half in range(min(len(strips), 2))]
        sums = in_threads(lambda job: sum(cost(parts[job[0]], strip) for strip in job[1]), jobs)
        for (part, _), total in zip(jobs, sums, strict=True):
            totals[part] += total
