from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from faqonnx import Mapping, generate_faultmap
from faqonnx.base.weight import NumberFormat, Weight
from faqonnx.conversion.methods.solver import Solver
from faqonnx.conversion.statistics.moments import Moments

ONE = np.ones((1, 1), np.float32)


def problem(filters, channels, kernel, bits=8, groups=1):
    random = np.random.default_rng(0)
    weight = Weight("layer", "w", "conv", NumberFormat.full(bits, True), filters, channels, kernel, groups)
    samples = random.normal(size=(200, 3)) @ random.normal(size=(3, channels * groups)) + random.random(
        channels * groups
    )
    hessian = Moments.measure(samples.clip(0).astype(np.float32)).hessian(weight)
    chip = generate_faultmap(0.15, 0)
    cells = Mapping.load("tpu").place([weight], chip.shape)["layer"].cells(chip)
    return np.rint(random.normal(size=(filters, weight.inputs)) * 2**bits / 10).astype(np.float32), cells, hessian


def dense(hessian, group):
    factors, taps = hessian.factors[group], len(hessian.kernel)
    return np.kron(np.eye(len(factors) // taps), hessian.kernel) + factors @ factors.T


@pytest.mark.parametrize(("channels", "kernel", "groups"), [(40, (3, 3), 1), (1, (5, 5), 4), (3, (2,), 2), (70, (), 1)])
def test_the_quick_inverse_is_the_dense_one(channels, kernel, groups):
    targets, _, hessian = problem(8, channels, kernel, groups=groups)
    errors = targets.reshape(groups, -1, targets.shape[1])
    for group in range(groups):
        matrix = dense(hessian, group)
        expected = np.linalg.solve(matrix + 0.3 * np.eye(len(matrix)), 0.3 * errors[group].T).T
        assert np.allclose(0.3 * hessian.inverse(0.3).times(errors)[group], expected, atol=2e-2)
        assert np.allclose(hessian.times(errors)[group], errors[group] @ matrix, rtol=1e-3, atol=1e-2)


def test_the_solver_closes_most_of_the_gap_between_rounding_and_the_optimum():
    targets, cells, hessian = problem(40, 1, (2, 2), bits=4)
    codes, _ = Solver(cells, hessian, np.geomspace(0.2, 4, 8), targets, ONE, 0 * ONE).solve()
    every = np.array(list(product(range(-8, 8), repeat=4)), np.int8)

    def loss(codes, target):
        errors = (codes - target) * hessian.units[0]
        own = target / np.linalg.norm(target, axis=-1, keepdims=True).clip(1e-9)
        return (errors @ dense(hessian, 0) * errors).sum(-1) + 4 / 16 * (errors * own).sum(-1) ** 2

    best = []
    for filter, target in enumerate(targets):
        valid = (
            replace(
                cells, tile=replace(cells.tile, filter_index=cells.tile.filter_index[np.full(len(every), filter)])
            ).read_back(every)
            == every
        ).all(1)
        best.append(loss(every[valid], target).min())
    ours, rounded = loss(codes, targets), loss(cells.nearest(targets.astype(np.int8)), targets)
    assert (ours <= rounded + 1e-4).all()
    assert ours.sum() - sum(best) < 0.3 * (rounded.sum() - sum(best))


def test_errors_cancel_across_blocks_whose_scales_differ_in_sign():
    """onnxruntime-genai writes negative scales. All inputs have one large mean, so the real errors must sum to little."""
    random = np.random.default_rng(0)
    targets, cells, _ = problem(64, 128, (), bits=4)
    weight = Weight("layer", "w", "matmul", NumberFormat.full(4, True), 64, 128, (), 1)
    hessian = Moments.measure(random.normal(5, 1, (500, 128)).astype(np.float32)).hessian(weight)
    scales = random.choice([-1, 1], (64, 4)).repeat(32, 1).astype(np.float32)
    codes, _ = Solver(cells, hessian, np.geomspace(0.2, 4, 8), targets, scales, 0 * ONE).solve()
    ours, rounded = (
        ((each - targets) * scales).sum(1).std() for each in (codes, cells.nearest(targets.astype(np.int8)))
    )
    assert ours < rounded / 3
