"""A fleet passes only what the gate passes, and a sweep tolerates only faults that could have shown."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from builders import Graph, cnn, pictures

from faqonnx import (
    FaultMap,
    InputError,
    Mapping,
    fleet,
    gate,
    generate_faultmap,
    import_faultmap,
    learn_mapping,
    sweep,
    write_report,
)
from faqonnx.compiler.command import Compiler
from faqonnx.demo.run import MODEL, TEST_DATA
from faqonnx.evaluation import estimates
from faqonnx.release.binning import Binner, Job, _Outcome
from faqonnx.release.lot_records import ChipResult

DATA = pictures(32, seed=3)
JUDGED = {"require": "sqnr_db>=14", "confidence": 0, "workers": 1}
CHIP = generate_faultmap(0.001, 0, chip_id="a")
COMMAND = "npu {model} {image}"

pytestmark = pytest.mark.usefixtures("cli")


def test_five_voltages_are_one_chance_to_pass_by_luck():
    random, passes = np.random.default_rng(0), []

    class JustOverTheLimit(Binner):
        """Each voltage's artifact truly loses 1.01 points, each on other samples."""

        def _try_voltage(self, job, faultmap):
            luck = random.random(3000)
            passed = estimates.points_lost(luck < 0.0201, luck > 0.99).bounds(0.95)[1] <= 1
            passes.append(passed)
            return _Outcome(job.row, None, passed)

    binner = JustOverTheLimit(SimpleNamespace(evaluator=None), None, "balanced")
    maps = [replace(FaultMap.healthy((1, 1)), voltage=0.6 + step / 10) for step in range(5)]
    shipped = [bool(binner.bin(Job(0, ChipResult("a", ""), maps, None))[2]) for _ in range(600)]
    assert 0 < np.mean(shipped) <= 0.05 < 1 - (1 - np.mean(passes)) ** 5


def test_an_imported_map_needs_its_mapping_and_a_test_of_both_values():
    Path("a.log").write_text("address,expected,read\n0x10,0xff,0xfe\n")
    half = replace(import_faultmap("a.log", 256, 256), chip_id="half")
    with pytest.raises(InputError, match=r"No chip could pass.*--mapping"):
        fleet(cnn(), [half], folder="lot")
    lot = fleet(cnn(), [CHIP, half], DATA, "lot", mapping="tpu", **JUDGED)
    assert [(chip.status, chip.artifact) for chip in lot.chips] == [("passed", "a.onnx"), ("undecided", None)]
    assert (lot.chips[1].passes_unconverted, lot.chips[1].passes_nearest) == (False, False)


def test_the_joined_map_that_ships_still_says_that_it_was_imported():
    Path("a.log").write_text("address,expected,read\n0x10,0xff,0xfe\n0x20,0x00,0x01\n")
    maps = [replace(import_faultmap("a.log", 256, 256, voltage=each), chip_id="a") for each in ("0.7", "0.8")]
    assert fleet(cnn(), maps, DATA, "lot", mapping="tpu", **JUDGED).chips[0].voltage == 0.7
    verdicts = [gate("lot/a.onnx", "lot/a.faultmap", mapping=each).status for each in ("tpu", None)]
    assert verdicts == ["passed", "undecided"]


def test_weights_that_feed_no_judged_output_stop_a_fleet_and_a_sweep():
    graph = Graph()
    x = graph.Relu(graph.MatMul(graph.input("n", 16), graph.dequantized(16, 16)))
    scores, _ = (graph.MatMul(x, graph.dequantized(16, 8), name=name) for name in ("scores", "aside"))
    model, data = graph.model(graph.Softmax(scores)), graph.floats(200, 16) * 9
    with pytest.raises(InputError, match=r"No chip could pass.*aside"):
        fleet(model, [CHIP], data, "lot", task="classify", min_agreement=0.8)
    with pytest.raises(InputError, match="aside"):
        sweep(model, data, [0.001], 1, task="classify")
    curves = sweep(model, data, [0.001], 1, task="classify", protect="aside", workers=1).curves
    assert {curve.protected for curve in curves} == {True}


def test_a_whole_image_is_judged_only_as_the_compiler_writes_it_today(monkeypatch):
    failing = []

    def compile(self, arguments, log):
        model = onnx.load(arguments[1])
        Path(arguments[2]).write_bytes(
            b"".join(onnx.numpy_helper.to_array(t).tobytes() for t in model.graph.initializer)
        )
        log.touch()
        return "is down" if failing and any(entry.key == "faqonnx" for entry in model.metadata_props) else ""

    monkeypatch.setattr(Compiler, "_run", compile)
    options = JUDGED | {"mapping": learn_mapping(cnn(), COMMAND, "npu.toml").mapping}
    healthy = generate_faultmap(0, 0, chip_id="a")
    with pytest.raises(InputError, match=r"whole image.*--compile"):
        sweep(cnn(), DATA, [0.001], 1, mapping=options["mapping"])
    with pytest.raises(InputError, match=r"whole image.*--compile"):
        fleet(cnn(), [healthy], DATA, "lot", **options)
    lot = fleet(cnn(), [healthy], DATA, "lot", compile=COMMAND, **options)
    assert lot.yields == {"unconverted": None, "nearest": None, "faqonnx": 1}
    write_report(lot, "lot.html")
    failing.append(True)
    lot = fleet(cnn(), [healthy], DATA, "lot", compile=COMMAND, **options)
    assert (lot.status, lot.strays) == ("undecided", ["a.image.withdrawn", "a.onnx.withdrawn"])


def test_a_chip_that_cannot_hold_the_model_is_lost_and_the_sweep_goes_on():
    mapping = Mapping.from_keys("own", {"secded_bytes": 32, "placement": "follow", "align": 32})
    data = {name: values[:50] for name, values in np.load(TEST_DATA).items()}
    result = sweep(MODEL, data, [0, 0.04], 2, mapping=mapping, columns=272, protect=(), workers=1)
    curve = result.curves[-1]
    assert (None in curve.points[1].chips, curve.tolerated_rate) == (True, 0)
    write_report(result, "sweep.html")
    assert " lost" in Path("sweep.html").read_text()


@pytest.mark.parametrize(
    "options",
    [
        "--timeout 600",
        "--section .data",
        "--preprocess unit",
        "--context 8",
        "--metric own.py:own",
        "--min-yield 0.5",
        f"--labels boxes.json --calibration-data {TEST_DATA}",
        f"--calibration-data {TEST_DATA} --method nearest",
        "--keep bias --method nearest",
        "--workers 2 --scheduler 127.0.0.1:1",
    ],
)
def test_an_option_without_effect_is_an_error(cli, options):
    CHIP.save("a.npz")
    result = cli("fleet", MODEL, "a.npz", "-o", "lot", *options.split())
    assert (result.code, options.split()[0] in result.err, Path("lot").exists()) == (2, True, False)


def test_an_unreadable_retest_keeps_its_chip_from_shipping():
    Path("a_2.npz").write_text("cut short")
    lot = fleet(cnn(), [CHIP, "a_2.npz"], DATA, "lot", **JUDGED)
    assert [(chip.chip, chip.status, chip.artifact) for chip in lot.chips] == [("a", "error", None)]
