import pickle
from itertools import product

import numpy as np
import pytest
from builders import cnn, codes_of, error, pictures, run

from faqonnx import FaultMap, InputError, Mapping, convert, evaluate, generate_faultmap
from faqonnx.base.weight import NumberFormat, Weight


def weight(filters, channels, *kernel, name="a", bits=8, groups=1):
    kind = "matmul" if not kernel else "conv" if groups == 1 else "depthwise"
    return Weight(name, f"{name}.weight", kind, NumberFormat.full(bits, True), filters, channels, kernel, groups)


def addresses(mapping, *weights, buffer=(1024, 256), protect=()):
    mapping = Mapping.from_keys("test", mapping) if isinstance(mapping, dict) else Mapping.load(mapping)
    return next(mapping.place(weights, buffer, protect)[weights[-1].name].fragments()).address


def test_tpu_puts_weight_k_of_filter_n_in_row_k_and_column_n():
    filter, input = np.indices((23, 45))
    assert np.array_equal(addresses("tpu", weight(23, 5, 3, 3), buffer=(7, 10)), input % 7 * 10 + filter % 10)
    assert np.array_equal(addresses("tpu", weight(23, 45, bits=16), buffer=(7, 10)), input % 7 * 10 + 2 * filter % 10)


def test_linear_follows_the_layer_before_and_wraps_and_a_protected_layer_takes_no_room():
    layers = weight(2, 3), weight(2, 4, name="b")
    assert addresses("linear", *layers, buffer=(2, 5)).tolist() == [[6, 7, 8, 9], [0, 1, 2, 3]]
    assert addresses("linear", *layers, protect=["a.w*"])[0, 0] == 0


def test_nvdla_scans_cube_then_kernel_then_width_then_height_then_channel():
    found = addresses("nvdla", weight(40, 70, 3, 3)).reshape(40, 70, 3, 3)
    assert [found[0, 1, 0, 0], found[1, 0, 0, 0], found[0, 0, 0, 1], found[0, 0, 1, 0]] == [1, 64, 2048, 6144]
    assert [found[0, 64, 0, 0], found[1, 64, 0, 0]] == [18432, 18438]  # the last cube has 6 channels
    assert [found[32, 0, 0, 0], found[32, 0, 0, 1], found[39, 69, 2, 2]] == [
        20160,
        20672,
        25199,
    ]  # the last group has 8 kernels


def test_gemmini_fills_rows_of_16_filters_up_to_the_end():
    found = addresses("gemmini", weight(20, 5, 3, 3), buffer=(8192, 16)).reshape(20, 5, 3, 3)
    assert divmod(found[0, 0, 0, 0], 16) == (8192 - 90, 0)
    assert divmod(found[18, 4, 1, 2], 16) == (8102 + 45 + 15 + 10 + 4, 2)
    assert divmod(addresses("gemmini", weight(40, 20), buffer=(8192, 16))[35, 17], 16) == (
        8192 - 96 + (3 + 2) * 16 + 1,
        3,
    )
    assert (addresses("gemmini", weight(4, 1, 1, 2, groups=4), buffer=(8, 16)) == [96, 112]).all()


@pytest.mark.parametrize("seed", range(25))
def test_any_nest_of_tiles_is_the_order_of_plain_loops(seed):
    random = np.random.default_rng(seed)
    sizes = dict(zip(["filter", "channel", "y", "x"], random.integers(1, 8, 4).tolist(), strict=True))
    tiles = {axis: [[], [3], [4, 2]][random.integers(3)] for axis in sizes}
    padded = [axis for axis in sizes if random.random() < 0.4]
    turns = random.permutation([axis for axis in sizes for _ in range(len(tiles[axis]) + 1)]).tolist()
    levels = [(axis, turns[:place].count(axis)) for place, axis in enumerate(turns)]
    extents = {
        axis: -(-size // (step := (tiles[axis] or [1])[0] if axis in padded else 1)) * step
        for axis, size in sizes.items()
    }

    def loop_counters(point):
        index = dict(zip(sizes, point, strict=True))
        return [index[axis] % [99, *tiles[axis]][level] // [*tiles[axis], 1][level] for axis, level in levels]

    expected = np.zeros(list(extents.values()), int)
    for address, point in enumerate(sorted(product(*map(range, extents.values())), key=loop_counters)):
        expected[point] = (address + 5) % 221
    keys = {
        "order": [f"{axis}:{tiles[axis][level - 1]}" if level else axis for axis, level in levels],
        "padded": padded,
        "base": 5,
    }
    layer, chip = weight(*sizes.values()), generate_faultmap(0.3, seed, rows=13, columns=17)
    expected = expected[tuple(map(slice, sizes.values()))].reshape(layer.filters, -1)
    cells = Mapping.from_keys("test", keys).place([layer], chip.shape)["a"].cells(chip)
    assert np.array_equal(cells.tile.expand(cells.stuck1), chip.stuck1.take(expected))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"lanes": [3, 2, 1, 0]}, [3, 2, 1, 0, 7, 6]),
        ({"banks": [[3, 4], [1, 2]]}, [12, 13, 14, 15, 4, 5]),
        ({"banks": [[0, 2], [2, 4]], "interleave": 2}, [0, 1, 8, 9, 2, 3]),
        ({"base": 1, "align": 4}, [4, 5, 6, 7, 8, 9]),
        ({"inputs": "channels_last"}, [0, 2, 4, 1, 3, 5]),
        ({"bits": 4, "pack": "low_first"}, [0, 0, 1, 1, 2, 2]),
        ({"layers": [{"match": "a", "base": 9}, {"kind": "embedding", "base": 1}]}, [9, 10, 11, 12, 13, 14]),
    ],
)
def test_each_key_moves_the_weights_as_documented(keys, expected):
    assert addresses(keys, weight(1, 2, 3), buffer=(4, 4))[0].tolist() == expected


@pytest.mark.parametrize(
    ("keys", "bits", "expected"),
    [
        ({"pack": "low_first"}, 4, [0x1, 0x2, 0x3]),
        ({"pack": "high_first"}, 4, [0x2, 0x1, 0x4]),
        ({"pack": "low_first"}, 6, [0x21, 0x0C, 0x14]),
        ({}, 12, [0x321, 0x765, 0]),
        ({"lanes": [1, 0]}, 16, [0x2143, 0x6587, 0]),
        ({"copies": [0, 2]}, 8, [0x65, 0xC7, 0x65]),
    ],
)
def test_weights_meet_the_bits_that_they_lie_in(keys, bits, expected):
    mask = np.uint8([[0x21, 0x43, 0x65, 0x87, 0, 0]])
    cells = (
        Mapping.from_keys("test", keys)
        .place([weight(1, 3, bits=bits)], mask.shape)["a"]
        .cells(FaultMap(mask * 0, mask))
    )
    assert cells.tile.expand(cells.stuck1)[0].tolist() == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("basis = 1", "key basis is unknown"),
        ('[[layers]]\nmatch = "a"\nwarp = true', "layers.1.warp is unknown"),
        ('[[layers]]\nmatch = "fc*"', "'fc\\*' matches no layer"),
        ("[[layers]]\nbase = 1", "match"),
        ("wrap = false", "does not fit: layer a"),
        ('base = "4"', "base is not valid"),
        ("bits = 17", "2 to 16"),
        ('order = ["filter"]', "does not cover"),
        ('order = ["filter", "input", "input:4", "input:3"]', "no multiple"),
        ("banks = [[0, 9]]", "past the fault map"),
        ("", "is empty"),
        ("# to do\nversion = 1", "is empty"),
        ('order = ["filter", "channel", "kernel"]\ninputs = "channels_last"', "`inputs` has no effect"),
        ('transposed = "split"\nplacement = "follow"', "transposed = split is not valid"),
        ('addresses = ""', "addresses =  is not valid"),
        ('addresses = "a.npz"\npack = "low_first"', "`pack` has no effect"),
        ('addresses = "a.npz"\n[[layers]]\nmatch = "a"\nbase = 4', "`base` has no effect"),
        ('addresses = "a.npz"\nprotected = true', "no effect on protected"),
        ('bits = 4\npack = "low_first"\n[[layers]]\nmatch = "a"\naddresses = "a.npz"', "`pack` has no effect"),
        ('copies = [0, 8]\n[[layers]]\nmatch = "a"\naddresses = "a.npz"', "`copies` has no effect"),
        ("version = 4", "version 4"),
        ("order = [", "Cannot read the mapping"),
        ("base = " + "[" * 5000, "Cannot read the mapping"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_mapping_is_refused(tmp_path, text, cause):
    (tmp_path / "chip.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        addresses(tmp_path / "chip.toml", weight(5, 5), buffer=(4, 4))


@pytest.mark.parametrize(
    "mapping",
    ["linear", "nvdla", "gemmini", {"code": "sign_magnitude"}, {"code": "offset_binary", "symmetric": True}],
    ids=str,
)
def test_conversion_and_reordering_hold_under_any_mapping(mapping):
    mapping, chip = (
        Mapping.from_keys("own", mapping) if isinstance(mapping, dict) else mapping,
        generate_faultmap(0.06, 3, rows=64),
    )
    models = [convert(cnn(), chip, mapping=mapping, **options).model for options in ({}, {"method": "nearest"})]
    assert evaluate(models[0], pictures(), faultmap=chip, reference=models[0]).sqnr_db == np.inf
    ours, nearest = (error(run(model, pictures(64)), run(cnn(), pictures(64))) for model in models)
    assert ours < nearest


def test_explicit_addresses_place_each_weight(tmp_path):
    chip, codes = generate_faultmap(0.2, 0), codes_of(cnn())["stem"]
    where = np.random.default_rng(0).integers(256 * 256, size=codes.shape)
    np.savez(tmp_path / "where.npz", stem=where.reshape(12, 3, 3, 3))
    (tmp_path / "own.toml").write_text('align = 8\n[[layers]]\nmatch = "first"\naddresses = "where.npz"')
    stored = codes_of(convert(cnn(), chip, mapping=tmp_path / "own.toml").model)["stem"].view(np.uint8)
    assert np.array_equal(stored & ~chip.stuck0.take(where) | chip.stuck1.take(where), stored)


def test_weights_too_wide_for_the_hardware_and_copies_stuck_against_each_other_are_refused():
    with pytest.raises(InputError, match=r"Layer stem.*stores 4 bits"):
        convert(cnn(), generate_faultmap(0.1, 0), mapping=Mapping.from_keys("own", {"bits": 4}))
    with pytest.raises(InputError, match=r"Layer stem.*can hold no value"):
        convert(cnn(), generate_faultmap(0.5, 0), mapping=Mapping.from_keys("own", {"copies": [0, 999]}))


@pytest.mark.parametrize("source", [None, "tpu"])
def test_a_worker_knows_whether_the_mapping_was_assumed(source):
    assert pickle.loads(pickle.dumps(Mapping.load(source))).assumed == (source is None)
