from itertools import product

import numpy as np
import onnx
import pytest
from builders import cnn, codes_of, error, pictures, run

import faqonnx
from faqonnx import FaultMap, InputError, Mapping, convert, evaluate, gate, generate_faultmap
from faqonnx.base.weight import NumberFormat, Weight

CHIP = generate_faultmap(0.1079, 0, cell_bits=2)
ARRAY = {"order": ["filter", "input", "input:rows", "filter:columns"], "padded": ["filter", "input"]}
WORTH = np.array([1, 4, 16, 64, -1, -4, -16, -64])


def stuck_levels(chip):
    return np.where(chip.stuck0 | chip.stuck1, chip.stuck1.astype(int), -1)


def every_sum(stuck, worth, levels):
    sums = {0}
    for level, each in zip(stuck, worth, strict=True):
        sums = {total + each * own for total, own in product(sums, range(levels) if level < 0 else [level])}
    return sums


@pytest.mark.parametrize(
    ("rows", "slices", "bits", "differential"),
    [(1, 4, 2, True), (2, 2, 2, True), (2, 4, 2, True), (1, 4, 1, True), (1, 3, 3, False)],
    ids=["R1C4", "R2C2", "R2C4", "one bit", "no pairs"],
)
def test_nearest_is_the_closest_of_all_sums_and_the_levels_give_it(rows, slices, bits, differential):
    columns, positive = slices * (1 + differential), (2**bits) ** np.arange(slices)
    worth, offset = (
        np.tile(np.r_[positive, -positive][:columns], rows),
        0 if differential else -(2 ** (bits * slices - 1)),
    )
    chip = generate_faultmap(0.3, 1, rows=6 * rows, columns=5 * columns, cell_bits=bits, high_share=0.4)
    keys = ARRAY | {"cell_bits": bits, "slices": slices, "differential": differential, "weight_rows": rows}
    weight = Weight("a", "a", "matmul", NumberFormat.full(16, True), filters=7, channels=9)
    placement = Mapping.from_keys("own", keys).place([weight], chip.shape)["a"]
    cells, stuck = placement.cells(chip), stuck_levels(chip)
    codes = np.random.default_rng(0).integers(placement.format.low, placement.format.high + 1, (7, 9), np.int16)
    levels = cells.levels(closest := cells.nearest(codes))
    for n, k in product(range(7), range(9)):
        own = stuck[k % 6 * rows :, n % 5 * columns :][:rows, :columns].ravel()
        sums = sorted(total + offset for total in every_sum(own, worth, 2**bits))
        assert closest[n, k] == min(sums, key=lambda total: abs(total - codes[n, k]))
        assert np.where(own < 0, levels[n, k], own) @ worth + offset == closest[n, k]
    assert np.array_equal(cells.read_back(codes) == codes, closest == codes)


def test_a_random_crossbar_has_the_usual_shares_of_low_and_high_cells(tmp_path):
    CHIP.save(tmp_path / "chip.npz")
    loaded = FaultMap.load(tmp_path / "chip.npz")
    assert [np.mean(stuck_levels(loaded) == level) for level in (0, 3)] == pytest.approx([0.0904, 0.0175], rel=0.08)
    assert loaded.rate == np.mean(stuck_levels(loaded) >= 0)


@pytest.mark.parametrize(
    "options", [{"method": "nearest"}, {}, {"data": pictures(64)}], ids=["nearest", "balanced", "calibrated"]
)
def test_the_exported_levels_add_up_to_the_converted_weights_on_the_chip(tmp_path, options):
    result = convert(cnn(), CHIP, mapping="crossbar", **options)
    model = result.model
    assert result.fidelity.before.sqnr_db < result.fidelity.after.sqnr_db < 60
    onnx.checker.check_model(model.proto)
    not_passed = [check.name for check in gate(model, CHIP, mapping="crossbar").checks if not check.passed]
    assert not_passed == (["recorded outputs"] if options.get("method") == "nearest" else [])  # it is far off
    faqonnx.inspect(model, CHIP, export=tmp_path)
    stuck, exports = stuck_levels(CHIP), [np.load(path) for path in sorted(tmp_path.glob("*.npz"))]
    for export, codes in zip(exports, codes_of(model).values(), strict=True):
        n, k = np.indices(codes.shape)
        cells = k[..., None] % 256, 8 * n[..., None] % 256 + np.arange(8)
        programmed = export["bytes"][export["fill"][..., None], *cells]
        assert np.array_equal(np.where(stuck[cells] < 0, programmed, stuck[cells]) @ WORTH, codes)
        assert np.array_equal(export["levels"], programmed)


def test_the_default_beats_the_closest_values_and_those_beat_doing_nothing():
    models = (
        cnn(),
        *(convert(cnn(), CHIP, mapping="crossbar", method=method).model for method in ("nearest", "balanced")),
    )
    found = [
        evaluate(model, pictures(seed=1), faultmap=CHIP, mapping="crossbar", reference=cnn()).sqnr_db
        for model in models
    ]
    assert found[0] < found[1] < found[2] - 6
    assert not gate(cnn(), CHIP, mapping="crossbar").passed


def test_a_healthy_crossbar_changes_nothing_and_few_faults_leave_the_function_as_it_was():
    healthy, nearly = (generate_faultmap(rate, 0, cell_bits=2, polarity=0) for rate in (0, 0.001))
    assert convert(cnn(), healthy, mapping="crossbar").model.proto.graph == cnn().graph
    assert error(run(convert(cnn(), nearly, mapping="crossbar").model, pictures()), run(cnn(), pictures())) < 0.03


def test_unknown_faults_meet_the_levels_that_were_programmed_for_the_known_ones():
    weight, more = (
        Weight("a", "a", "matmul", NumberFormat.full(16, True), 32, 256),
        generate_faultmap(0.05, 1, cell_bits=2),
    )
    placement, healthy = Mapping.load("crossbar").place([weight], CHIP.shape)["a"], ~(CHIP.stuck0 | CHIP.stuck1)
    actual = FaultMap(CHIP.stuck0 | more.stuck0 & healthy, CHIP.stuck1 | more.stuck1 & healthy)
    codes = placement.cells(CHIP).nearest(np.random.default_rng(0).integers(-200, 200, (32, 256), np.int16))
    stuck = stuck_levels(actual).reshape(256, 32, 8).swapaxes(0, 1)
    expected = np.where(stuck < 0, placement.cells(CHIP).levels(codes), stuck) @ WORTH
    assert np.array_equal(placement.read_back(codes, CHIP, actual), expected)
    assert not np.array_equal(expected, codes)


@pytest.mark.parametrize(
    ("model", "mapping", "cause"),
    [
        (cnn, {"order": ["filter", "input"]}, "map of a crossbar"),
        (lambda: cnn("qoperator"), ARRAY | {"cell_bits": 2, "slices": 4, "differential": True}, "Export it as QDQ"),
        (cnn, {"cell_bits": 1, "slices": 8}, "have 2 bits"),
        (cnn, {"cell_bits": 2, "slices": 2, "differential": True}, "more slices"),
        (cnn, {"slices": 2}, "needs `cell_bits`"),
        (cnn, {"cell_bits": 2, "copies": [0, 8]}, "does not go with"),
        (cnn, {"cell_bits": 4, "slices": 8}, "add up to less"),
    ],
)
def test_what_does_not_fit_a_crossbar_is_refused(model, mapping, cause):
    with pytest.raises(InputError, match=cause):
        convert(model(), CHIP, mapping=Mapping.from_keys("own", mapping))


@pytest.mark.parametrize(
    "log", ["Row;Col;Stuck level\n1;2;3\n0;5;0\n", "address,read,expected\n0xa,0x3,0x1\n0x5,0x0,0x2\n"]
)
def test_a_log_of_stuck_levels_is_imported(tmp_path, log):
    (tmp_path / "log.csv").write_text(log)
    stuck = stuck_levels(chip := faqonnx.import_faultmap(tmp_path / "log.csv", 2, 8, cell_bits=2))
    assert (np.argwhere(stuck >= 0).tolist(), stuck[stuck >= 0].tolist()) == ([[0, 5], [1, 2]], [0, 3])
    assert set((chip.stuck0 | chip.stuck1).ravel()) == {0, 3}
