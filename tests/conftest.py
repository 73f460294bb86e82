import compileall
import gc
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from faqonnx_cli.main import run

ROOT = Path(__file__).resolve().parents[1]
SHARED, DEMO = ROOT.parent / "shared", ROOT / "faqonnx/demo"


def pytest_sessionstart():
    """Many tests start a process, which would compile the source anew wherever Python is told to keep no bytecode."""
    for folder in ("faqonnx", "cli"):
        compileall.compile_dir(ROOT / folder, quiet=2)


def pytest_collection_finish():
    """Spare the garbage collector the millions of objects that the imports have made."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "models").is_dir():
        pytest.skip("needs the models and data in ../shared")
    return SHARED


@pytest.fixture(params=["demo", "resnet20"])
def trained(request):
    """A trained QDQ classifier with labelled inputs: the bundled one, and a real network if ../shared is there."""
    if request.param == "demo":
        data = np.load(DEMO / "digits_test.npz")
        return SimpleNamespace(model=onnx.load(DEMO / "digits.onnx"), inputs=data["input"], labels=data["labels"])
    folder = request.getfixturevalue("shared")
    data = np.load(folder / "data/cifar10_test.npz")
    pictures = (data["images"][:600] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return SimpleNamespace(
        model=onnx.load(folder / "models/resnet20_cifar10.qdq.onnx"),
        inputs=np.moveaxis(pictures, 3, 1).astype(np.float32, order="C"),
        labels=data["labels"][:600],
    )


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)

    def command(*arguments):
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, json=json.loads(out) if out.startswith("{") else None)

    return command


@pytest.fixture
def dask_cluster(tmp_path_factory):
    """A scheduler's address on loopback, and its two worker processes, which work in a folder of their own."""
    from distributed import Client, LocalCluster

    folder = tmp_path_factory.mktemp("workers")
    with LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        options = [
            "--nthreads",
            "1",
            "--no-nanny",
            "--no-dashboard",
            "--host",
            "127.0.0.1",
            "--dashboard-address",
            "127.0.0.1:0",
        ]
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, *options]
        workers = [subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) for _ in range(2)]
        try:
            with Client(cluster) as client:
                client.wait_for_workers(2, timeout=60)
            yield cluster.scheduler_address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
