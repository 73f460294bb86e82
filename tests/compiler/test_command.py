import shlex
import sys
from pathlib import Path

import onnx
import pytest
from builders import cnn

from faqonnx.compiler.command import split_command
from faqonnx.report import origin

SECRET = "s3cr3t-t0ken"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (r"C:\tools\npu.exe {model} -o {image}", [r"C:\tools\npu.exe", "{model}", "-o", "{image}"]),
        (r'"C:\Program Files\npu.exe" \\server\new', [r"C:\Program Files\npu.exe", r"\\server\new"]),
        (r"my\ npu 'a b'", ["my npu", "a b"]),
    ],
)
def test_a_command_keeps_the_backslashes_of_its_paths(command, words):
    assert split_command(command) == words


@pytest.mark.parametrize("given", [["--compile", f"npu --key {SECRET}"], [f"--compile=npu --key={SECRET}"]])
def test_a_report_repeats_the_command_line_without_the_compilers(monkeypatch, given):
    monkeypatch.setattr(sys, "argv", ["faqonnx", "fleet", *given, "-o", "lot"])
    assert origin.command() in ("faqonnx fleet --compile ... -o lot", "faqonnx fleet --compile=... -o lot")


@pytest.mark.parametrize("before", ["", f"TOKEN={SECRET} "])
def test_no_message_repeats_a_secret_that_the_compiler_prints(cli, before):
    onnx.save(cnn(), "model.onnx")
    Path("npu.py").write_text("import sys; sys.exit(f'refused: {sys.argv}, ' + sys.argv[1][6:])")
    command = f"{before}{shlex.quote(sys.executable)} -S npu.py --key={SECRET} {{model}} {{image}}"
    result = cli("mapping", "learn", "model.onnx", "--compile", command, "-o", "npu.toml")
    assert (result.code, SECRET in result.err + result.out) == (2, False)
    assert ("no shell runs it" if before else "refused") in result.err
