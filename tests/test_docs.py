"""The manual's commands and settings, run as they are written."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from builders import Graph, float_digits
from commands import reference
from decoders import decoder, export, text, token_ids
from PIL import Image

from faqonnx import convert, generate_faultmap
from faqonnx.demo.run import MODEL, TEST_DATA, TRAINING_DATA

ROOT = Path(__file__).resolve().parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if re.search(r"^```sh\n[^`]*^faqonnx ", page.read_text(), re.M)
]


@pytest.fixture
def workplace(cli):
    """The files that the pages speak of."""
    shutil.copy(MODEL, "model.onnx")
    shutil.copy(TEST_DATA, "test.npz")
    for name in ("calibration.npz", "train.npz"):
        np.savez(name, **{key: values[:200] for key, values in np.load(TRAINING_DATA).items()})
    onnx.save(float_digits(), "float.onnx")
    Path("log.csv").write_text("address,bit,value\n5,7,1\n")
    Path("chips").mkdir()
    for name in ("chips/a.npz", "retested.npz"):
        generate_faultmap(0.001, 0).save(name)


def with_a_compiler():
    """Both of the page's compilers are the same toy. The whole image needs a chip whose faults miss it."""
    for name in ("npu-compile", "compile.py"):
        Path(name).write_text(f"#!{sys.executable} -S\n{Path(__file__).with_name('toy_compiler.py').read_text()}")
        Path(name).chmod(0o755)
    generate_faultmap(0, 0, rows=512).save("chip.npz", force=True)


def with_a_detector():
    graph = Graph()
    cells = graph.Conv(graph.input("n", 3, 32, 32), graph.dequantized(3, 3, 8, 8), strides=[8, 8])
    scores = graph.Sigmoid(graph.Reshape(cells, [0, 3, 16]))
    anchors = np.float32([[x, y, 6, 6] for y in range(4, 32, 8) for x in range(4, 32, 8)]).T
    boxes = graph.Add(graph.ReduceMean(scores, [1]), anchors)
    onnx.save(graph.model(graph.Concat(boxes, scores, axis=1)), "yolo.onnx")
    Path("coco/images/val").mkdir(parents=True)
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"coco/images/val/{number}.png")
    generate_faultmap(0.0005, 0).save("chip7.npz")
    convert("yolo.onnx", "chip7.npz", "chip7.onnx")


def with_a_decoder():
    export(Path("export"))
    export(Path("float"), decoder(quantized=False))
    Path("test.txt").write_text(text(token_ids(4000, seed=1)))
    Path("calibration.txt").write_text(text(token_ids(4000, seed=2)))
    shutil.copy("chip.npz", "chip7.npz")


FURTHER_FILES = {"compilers.md": with_a_compiler, "detection.md": with_a_detector, "language.md": with_a_decoder}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_of_a_page_succeeds(cli, workplace, page, monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path.cwd()), str(Path(sys.executable).parent), os.environ["PATH"]]))
    text = page.read_text().replace("\\\n", " ")
    if "-o chip.npz" not in text:
        generate_faultmap(0.04, 0).save("chip.npz")
    if "faqonnx convert" not in text:
        convert("model.onnx", "chip.npz", "model.chip.onnx")
    for name, content in re.findall(r"```toml\n# (\S+\.toml)\n(.*?)```", text, re.S):
        Path(name).write_text(content)
    FURTHER_FILES.get(page.name, lambda: None)()
    blocks = "\n".join(re.findall(r"```(?:sh|yaml)\n(.*?)```", text, re.S))
    commands = re.findall(r"^(?: *- (?:run: )?)?((?:faqonnx|npu-compile|python compile.py|cp) .+)$", blocks, re.M)
    assert commands
    for program, *arguments in map(shlex.split, commands):
        if program == "faqonnx":
            result = cli(*arguments)
            assert result.code == 0, f"{arguments}\n{result.out}{result.err}"
        else:
            subprocess.run([program, *arguments], check=True)
    for program in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(program, {})


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.+)", (page.parent / target).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in ("", *anchors), f"{page.name}: {target}#{anchor}"


def test_the_command_reference_is_current():
    assert (ROOT / "docs/commands.md").read_text() == reference(), "Run: python docs/commands.py"
