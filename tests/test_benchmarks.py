"""No test runs most benchmarks, so a moved name would break them unseen."""

import ast
import pkgutil
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_what_a_benchmark_imports_from_the_package_exists(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("paceline"):
            for one in node.names:
                assert pkgutil.resolve_name(f"{node.module}.{one.name}") is not None
