import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from faqonnx_cli.main import run

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "oracle.py").exists():
        pytest.skip("needs the models and data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def oracle(shared):
    spec = importlib.util.spec_from_file_location("oracle", shared / "oracle.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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
