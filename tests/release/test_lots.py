"""Voltage bins, faults that the tester missed, and a small fault-free memory."""

import json

import numpy as np
import pytest
from builders import Graph, cnn, codes_of, pictures

import faqonnx
from faqonnx import FaultMap, InputError, convert, evaluate, fleet, gate, generate_faultmap

DATA = pictures(64, seed=3)
JUDGED = {"require": "sqnr_db>=14", "confidence": 0, "workers": 1}


def lot(folder, rates_by_chip):
    for seed, (name, rates) in enumerate(rates_by_chip.items()):
        for place, (voltage, rate) in enumerate(rates.items()):
            (folder / f"{voltage}V").mkdir(parents=True, exist_ok=True)
            generate_faultmap(rate, 10 * seed + place, voltage=voltage, polarity=0).save(
                folder / f"{voltage}V" / f"{name}.npz"
            )
    return folder


def test_each_chip_gets_its_lowest_voltage_and_one_artifact_for_all_above(tmp_path):
    maps = lot(
        tmp_path / "maps",
        {"a": {0.6: 0.6, 0.7: 0.01, 0.8: 0.005}, "b": {0.6: 0.01, 0.8: 0.005}, "c": {0.7: 0.7, 0.8: 0.6}},
    )
    result = fleet(cnn(), [maps], DATA, tmp_path / "lot", **JUDGED)
    assert {chip.chip: (chip.status, chip.voltage) for chip in result.chips} == {
        "a": ("passed", 0.7),
        "b": ("passed", 0.6),
        "c": ("failed", None),
    }
    assert [(each["voltage"], each["yield"]) for each in result.yield_by_voltage] == [
        (0.6, 1 / 3),
        (0.7, 2 / 3),
        (0.8, 2 / 3),
    ]
    assert [gate(tmp_path / "lot/a.onnx", maps / f"{each}V/a.npz").passed for each in (0.6, 0.7, 0.8)] == [
        False,
        True,
        True,
    ]
    faqonnx.write_report(result, tmp_path / "lot.html")
    assert "66.7% at 0.7 V" in (tmp_path / "lot.html").read_text()
    generate_faultmap(0.005, 99, voltage=0.9).save(maps / "a.npz")
    assert fleet(cnn(), [maps], DATA, tmp_path / "lot", **JUDGED).resumed == 2


def test_a_bit_that_fails_both_ways_rules_the_lower_voltage_out(tmp_path):
    high = generate_faultmap(0.001, 0, voltage=0.8, chip_id="a")
    low = FaultMap(high.stuck1, high.stuck0, "a", voltage=0.7)
    assert fleet(cnn(), [low, high], DATA, tmp_path, **JUDGED).chips[0].voltage == 0.8


def test_retests_are_joined_and_namesakes_are_refused(tmp_path):
    tests = [generate_faultmap(0.01, seed, polarity=0, chip_id="a") for seed in (0, 1)]
    assert len(fleet(cnn(), tests, folder=tmp_path / "lot", workers=1).chips) == 1
    assert all(gate(tmp_path / "lot/a.onnx", each).passed for each in tests)
    with pytest.raises(InputError, match="has no voltage"):
        fleet(cnn(), [*tests, generate_faultmap(0.01, 2, chip_id="a", voltage=0.7)], folder=tmp_path / "lot")
    with pytest.raises(InputError, match="Two chips are named"):
        fleet(cnn(), [generate_faultmap(0.01, seed) for seed in (0, 1)], folder=tmp_path / "lot")


def test_a_log_is_split_by_its_voltage(cli, tmp_path):
    rows = ["VDD (mV),address,bit,value", "700,0x1,0,1", "650,0x1,0,0", "700,0x2,3,0", "650,0xa,7,1"]
    (tmp_path / "log.csv").write_text("\n".join(rows))
    result = cli(
        "faultmap",
        "import",
        "log.csv",
        "--rows",
        "2",
        "--columns",
        "8",
        "--voltage",
        "each",
        "-o",
        "die7.npz",
        "--json",
    )
    assert [each["output"] for each in json.loads(result.out)["maps"]] == ["die7.0.65V.npz", "die7.0.7V.npz"]
    low, high = (FaultMap.load(f"die7.{each}V.npz") for each in (0.65, 0.7))
    assert (low.name, low.voltage, low.stuck0[0, 1], low.stuck1[1, 2], low.stuck_bits) == ("die7", 0.65, 1, 128, 2)
    assert (high.name, high.voltage, high.stuck1[0, 1], high.stuck0[0, 2], high.stuck_bits) == ("die7", 0.7, 1, 8, 2)


def test_a_log_without_voltages_can_be_marked_but_not_split(tmp_path):
    (tmp_path / "log.csv").write_text("address,bit,value\n0x1,0,1\n")
    assert faqonnx.import_faultmap(tmp_path / "log.csv", 2, 8, voltage="750 mV").voltage == 0.75
    for remark in ("", "# VDD=0.7V (nominal VDD=0.9V)\n", "# VDD=0.7V\n# VDDIO=1.8V\n"):
        (tmp_path / "log.csv").write_text(f"{remark}address,bit,value\n0x1,0,1\n")
        assert faqonnx.import_faultmap(tmp_path / "log.csv", 2, 8).voltage is None
        with pytest.raises(InputError, match="can be split only"):
            faqonnx.import_faultmaps(tmp_path / "log.csv", 2, 8)


def test_a_spreadsheets_error_is_no_comment(tmp_path):
    (tmp_path / "log.csv").write_text("row,column,level\n#REF!,1,3\n1,2,0\n")
    with pytest.raises(InputError, match="line 2"):
        faqonnx.import_faultmap(tmp_path / "log.csv", 2, 8, cell_bits=2)


def test_a_chip_with_an_unreadable_map_ships_nothing(tmp_path):
    maps = lot(tmp_path / "maps", {"a": {0.6: 0.001, 0.7: 0.001}})
    (maps / "a.0.8V.npz").write_text("cut short")
    (chip,) = fleet(cnn(), [maps], DATA, tmp_path / "lot", **JUDGED).chips
    assert (chip.chip, chip.status, chip.artifact) == ("a", "error", None)
    with pytest.raises(InputError, match="only data can show"):
        fleet(cnn(), [maps], folder=tmp_path / "other")


def test_a_binned_crossbars_levels_are_exported_only_for_the_joined_map(tmp_path):
    maps = [generate_faultmap(0.02, seed, cell_bits=2, polarity=0, voltage=0.6 + seed, chip_id="a") for seed in (0, 1)]
    assert fleet(cnn(), maps, DATA, tmp_path, mapping="crossbar", **JUDGED).chips[0].voltage == 0.6
    for wrong in (*maps, None):
        with pytest.raises(InputError, match="the very map"):
            faqonnx.inspect(tmp_path / "a.onnx", wrong, export=tmp_path / "levels")
    faqonnx.inspect(tmp_path / "a.onnx", tmp_path / "a.faultmap", export=tmp_path / "levels")
    assert FaultMap.load(tmp_path / "a.faultmap").digest == faqonnx.merge_faultmaps(maps).digest


def test_a_share_of_a_widened_model_is_that_of_its_original():
    chip, hardware = generate_faultmap(0.1, 0, cell_bits=2), {"mapping": "crossbar"}
    result = convert(two_branches(), chip, protect="end", **hardware)  # 64 of 576 bytes
    assert [gate(result.model, chip, protect_budget=each, **hardware).passed for each in ("12%", "10%")] == [
        True,
        False,
    ]


def test_unknown_faults_are_seeded_and_the_worst_draw_decides(tmp_path):
    model, judged = (
        convert(cnn(), chip := generate_faultmap(0.01, 0), unknown_rate=0.004).model,
        {"reference": cnn(), "unknown_rate": 0.004},
    )
    first, again, other = (
        evaluate(model, DATA, faultmap=chip, draws=4, unknown_seed=seed, **judged) for seed in (0, 0, 1)
    )
    values = [draw["sqnr_db"] for draw in first.draws]
    assert first.draws == again.draws != other.draws
    assert (len(set(values)), first.figures) == (4, first.draws[0])
    assert max(values) < evaluate(model, DATA, faultmap=chip, reference=cnn()).sqnr_db
    for limit, passes in ((min(values) - 0.01, True), (min(values) + 0.01, False)):
        options = {"require": f"sqnr_db>={limit}", "confidence": 0, "draws": 4, "unknown_rate": 0.004}
        assert gate(model, chip, data=DATA, reference=cnn(), **options).passed == passes
        assert fleet(cnn(), [chip], DATA, tmp_path, workers=1, **options).chips[0].passed == passes
    with pytest.raises(InputError, match="Add --data"):
        gate(model, chip, unknown_rate=0.001)


def test_allowing_for_unknown_faults_helps_against_them():
    chip = generate_faultmap(0.01, 0)
    models = (convert(cnn(), chip, unknown_rate=rate).model for rate in (0, 0.01))
    found = (
        evaluate(model, DATA, faultmap=chip, reference=cnn(), unknown_rate=0.01, draws=12).draws for model in models
    )
    plain, allowing = (np.mean([draw["sqnr_db"] for draw in draws]) for draws in found)
    assert allowing > plain + 0.5


def test_a_sweep_falls_with_unknown_faults():
    without, with_them = (
        faqonnx.sweep(cnn(), DATA, [0.001], 1, protect=(), workers=1, **unknown)
        for unknown in ({}, {"unknown_rate": 0.05, "draws": 1})
    )
    assert with_them.curves[-1].points[0].mean < without.curves[-1].points[0].mean


def two_branches():
    """They are of one size, but the second counts a hundred times as much."""
    graph = Graph()
    x = graph.Relu(graph.MatMul(graph.input("n", 16), graph.floats(16, 32)))
    quiet, loud = (graph.MatMul(x, graph.dequantized(32, 8), name=name) for name in ("quiet", "loud"))
    return graph.model(
        graph.Add(graph.Mul(quiet, np.float32(0.01)), graph.MatMul(loud, graph.dequantized(8, 8), name="end"))
    )


def test_a_budget_goes_to_the_layers_that_harm_the_outputs(tmp_path):
    chip = generate_faultmap(0.1, 0)
    harms = {layer.name: layer.harm for layer in faqonnx.inspect(two_branches(), chip).layers}
    assert 100 * harms["quiet"] < min(harms["loud"], harms["end"])
    result = convert(two_branches(), chip, protect_budget=330)
    assert result.provenance.protected == ["loud", "end"]
    assert [gate(result.model, chip, protect_budget=each).passed for each in ("60%", "0.3kB", None)] == [
        True,
        False,
        False,
    ]
    assert (
        fleet(two_branches(), [chip], folder=tmp_path, protect_budget=330, workers=1).chips[0].protected == "loud,end"
    )
    for budget, cause in (("ten", "will not do"), ("100%", "will not do"), (10, "more than")):
        with pytest.raises(InputError, match=cause):
            convert(two_branches(), chip, protect="quiet", protect_budget=budget)


def test_inspect_gives_a_layers_own_bytes():
    assert [layer.bytes for layer in faqonnx.inspect(cnn()).layers] == [
        codes.size for codes in codes_of(cnn()).values()
    ]
