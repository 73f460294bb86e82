import errno
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from faqonnx_cli.main import cli as group

import faqonnx
from faqonnx.conversion.options import ConversionOptions
from faqonnx.demo.run import MODEL, TEST_DATA


@pytest.fixture
def folder(cli):
    shutil.copy(MODEL, "model.onnx")
    Path("cut.onnx").write_bytes(MODEL.read_bytes()[:5000])
    Path("empty.onnx").touch()
    Path("link.onnx").symlink_to("model.onnx")
    assert cli("faultmap", "generate", "--rate", 0.1, "--seed", 0, "-o", "chip.npz").code == 0
    return contents()


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_the_main_job_recovers_the_accuracy(cli, folder):
    converted = cli("convert", "model.onnx", "--faultmap", "chip.npz")
    assert (converted.code, converted.err) == (0, "")
    assert "76,816 weights" in converted.out
    before, after = (
        cli(
            "evaluate", model, "--faultmap", "chip.npz", "--data", TEST_DATA, "--reference", "model.onnx", "--json"
        ).json
        for model in ("model.onnx", "model.chip.onnx")
    )
    assert (after["schema"], after["samples"]) == (1, 600)
    assert before["accuracy"] < 0.8 < 0.98 < min(after["accuracy"], after["agreement"])
    assert cli("convert", "model.onnx", "--faultmap", "chip.npz", "--force", "--json").json["weights"] == 76816


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("cut.onnx --faultmap chip.npz", "cut short"),
        ("empty.onnx --faultmap chip.npz", "not a whole ONNX model"),
        ("absent.onnx --faultmap chip.npz", "No such file"),
        ("model.onnx --faultmap cut.onnx", "Cannot read cut.onnx"),
        ("model.onnx --faultmap chip.npz --protect first,fc*", "'fc*' matches no layer"),
        ("model.onnx --faultmap chip.npz --mapping abacus", "presets"),
        ("model.onnx --faultmap chip.npz -o cut.onnx", "--force"),
        ("model.onnx --faultmap chip.npz -o link.onnx --force", "one of the inputs"),
        ("model.onnx --faultmap chip.npz -o chip.npz --force", "one of the inputs"),
        ("model.onnx --faultmap chip.npz -o absent/out.onnx", "no folder"),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(cli, folder, arguments, cause):
    result = cli("convert", *arguments.split(), "--json")
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err
    assert contents() == folder


@pytest.mark.parametrize(
    ("failure", "code"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 2), (KeyError(), 3)]
)
def test_a_failure_while_writing_leaves_the_old_output(cli, folder, monkeypatch, failure, code):
    def fail(_):
        raise failure

    monkeypatch.setattr("os.fsync", fail)
    assert cli("convert", "model.onnx", "--faultmap", "chip.npz", "-o", "cut.onnx", "--force").code == code
    assert contents() == folder


def test_the_demo_computes_its_figures(cli):
    figures = cli("demo", "--json").json
    assert (
        max(figures["unconverted"], figures["nearest"]) < 0.8 < 0.97 < min(figures["balanced"], figures["fault_free"])
    )
    assert cli("demo", "--rate", 0).out.count(f"{figures['fault_free']:.2%}") == 4


def test_help_imports_no_heavy_library():
    program = "import sys, faqonnx_cli.main; print({'numpy', 'onnx', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_every_public_name_exists_without_torch():
    program = "import sys; sys.modules['torch'] = None; from faqonnx import convert, evaluate, run_demo; run_demo()"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert all(callable(getattr(faqonnx, name)) for name in faqonnx.__all__)


@pytest.mark.parametrize(
    ("absent", "extra", "arguments"),
    [
        ("torch", "train", "retrain m --faultmap c --data d -o o"),
        ("torch", "train", "bottleneck m --at t --data d -o o"),
        ("constriction", "coder", "bottleneck m --at t --data d -o o --kind vae"),
        ("distributed", "cluster", "sweep m --data d --scheduler 127.0.0.1:1"),
    ],
)
def test_a_missing_extra_gives_the_install_command(absent, extra, arguments):
    program = f"import sys; sys.modules['{absent}'] = None; from faqonnx_cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", program, *arguments.split()], capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.endswith(f'pip install "faqonnx[{extra}]"\n')


@pytest.mark.parametrize("command", ["convert", "sweep", "fleet"])
def test_every_option_of_conversion_has_a_flag(command):
    assert {each.name for each in fields(ConversionOptions)} <= {each.name for each in group.commands[command].params}
