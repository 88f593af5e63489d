"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "nddekit"
LAYERS = [
    "arrays bytecode progress reports textbook",
    "checks",
    "engine style",
    "backends",
    "errors models",
    "solver systems",
    "exercises fitting layers reader stability training",
    "datasets plots",
    "widgets",
    "answers",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("nddekit"):
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


@pytest.mark.parametrize("part", [p.stem for p in PACKAGE.iterdir() if p.name[0] not in "_."])
def test_a_part_imports_only_from_lower_layers(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/*.py")]
    upward = {name for file in files for name in imported(file) if HEIGHT[name] >= HEIGHT[part]}
    assert upward <= {part}
