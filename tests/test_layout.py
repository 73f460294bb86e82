import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import faqonnx

ROOT = Path(faqonnx.__file__).parent
ORDER = [
    *("base", "chip", "graph", "compiler", "data", "runtime", "evaluation", "conversion"),
    *("campaign", "training", "splitting", "release", "demo", "report"),
]
APART = [{"chip", "graph"}]


def test_a_package_imports_only_from_those_before_it():
    files = [file.relative_to(ROOT) for file in ROOT.rglob("*.py") if file != ROOT / "__init__.py"]
    assert {file.parts[0] for file in files} == set(ORDER)
    for file in files:
        own = file.parts[0]
        for other in set(re.findall(r"from faqonnx\.(\w+)", (ROOT / file).read_text())):
            assert ORDER.index(other) <= ORDER.index(own) and {own, other} not in APART, f"{file} imports {other}"


def test_no_files_import_each_other_in_a_circle():
    """Imports for type checking and those inside functions count too."""
    paths = (file.relative_to(ROOT.parent) for file in ROOT.glob("*/**/*.py"))
    files = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): ROOT.parent / path for path in paths}
    imports = TopologicalSorter()
    for module, file in files.items():
        for statement in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(statement, ast.Import):
                imports.add(module, *(alias.name for alias in statement.names))
            elif isinstance(statement, ast.ImportFrom):
                assert not statement.level, f"{file} has a relative import"
                names = (f"{statement.module}.{alias.name}" for alias in statement.names)
                imports.add(module, *(name if name in files else statement.module for name in names))
    imports.prepare()  # raises an error that lists the files of a circle


def test_the_tests_mirror_the_packages():
    tests = Path(__file__).parent
    folders = {file.parent.relative_to(tests) for file in tests.rglob("test_*.py")} - {Path("cli")}
    assert [folder for folder in folders if not (ROOT / folder).is_dir()] == []
