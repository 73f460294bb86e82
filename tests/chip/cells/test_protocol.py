from dataclasses import dataclass

import numpy as np
import pytest
from builders import cnn, codes_of, error, pictures, run

from faqonnx import Mapping, convert, gate, generate_faultmap
from faqonnx.base.weight import NumberFormat, Weight
from faqonnx.chip.cells.protocol import Cells, RoundingCosts, Tile, code_columns
from faqonnx.chip.mapping.placement import Placement

CHIP = generate_faultmap(0.05, 0)


@dataclass(frozen=True, eq=False)
class CoarseCells(Cells):
    """A kind of cell that has no masks: each filter's cells hold only the multiples of that filter's step."""

    steps: np.ndarray
    no_table_reason: str | None = None
    fixed_bits = rounding_table = None  # only campaigns and blocks ask for these

    @property
    def faulty(self):
        return self.tile.count(self.steps > 1)

    def read_back(self, codes):
        return (codes // self.steps * self.steps).astype(codes.dtype)

    def require_usable(self):
        """Every cell can hold 0."""

    def nearest(self, codes):
        return self.projection(slice(None))(codes)

    def projection(self, filters):
        steps = self.steps[filters]
        return lambda targets: (np.ceil(targets / steps - 0.5) * steps).clip(-128, 128 - steps).astype(np.int8)

    def rounding_costs(self):
        assert self.no_table_reason is None
        codes, filters = np.arange(256).astype(np.int8), np.arange(len(self.steps))
        return RoundingCosts(self.tile, filters[:, None], (self.nearest(codes) - codes.astype(np.float32)) ** 2)


@pytest.mark.parametrize("no_table_reason", [None, "its cells give no costs"])
def test_another_kind_of_cell_needs_only_the_protocol(monkeypatch, no_table_reason):
    def cells(placement, faultmap):
        steps = np.where(np.arange(placement.weight.filters) % 3, 1, 32)[:, None]
        tile = Tile(np.arange(len(steps)), np.zeros(placement.weight.inputs, int))
        return CoarseCells(steps, no_table_reason, layer="a", format=placement.format, tile=tile)

    monkeypatch.setattr(Placement, "cells", cells)
    balanced, nearest = (convert(cnn(), CHIP, method=method).model for method in ("balanced", "nearest"))
    assert not any((codes[::3] % 32).any() for codes in codes_of(balanced).values())
    assert gate(balanced, CHIP).passed and not gate(cnn(), CHIP).passed
    expected = run(cnn(), pictures(64))
    assert error(run(balanced, pictures(64)), expected) < error(run(nearest, pictures(64)), expected)


def cells_of(bits):
    weight = Weight("a", "a.weight", "matmul", NumberFormat.full(bits, True), filters=300, channels=270)
    return Mapping.load("tpu").place([weight], CHIP.shape)["a"].cells(CHIP)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_costs_are_the_errors_that_nearest_leaves(bits):
    cells = cells_of(bits)
    codes = np.random.default_rng(0).integers(cells.format.low, cells.format.high + 1, (300, 270), np.int8)
    costs = cells.rounding_costs()
    patterns = costs.tile.expand(costs.numbers)
    found = costs.squared_errors[patterns, code_columns(codes, costs.squared_errors.shape[1])]
    assert cells.no_table_reason is None
    assert np.array_equal(found, (cells.nearest(codes) - codes.astype(int)) ** 2)


def test_wide_cells_say_why_they_have_no_costs():
    assert "16 bits" in cells_of(16).no_table_reason


def test_the_fixed_bits_are_the_stuck_ones():
    filters, inputs = np.random.default_rng(0).integers(270, size=(2, 500))
    expected = (CHIP.stuck0 | CHIP.stuck1)[inputs % 256, filters % 256]
    assert np.array_equal(cells_of(8).fixed_bits(filters, inputs), expected)
