"""The notebooks as committed. nbval runs them, and notebooks/conftest.py tries their solutions."""

import ast
import re
import symtable
from pathlib import Path

import nbformat
import pytest

from nddekit.exercises import FAILED_CLAIM

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path, kind=None):
    return [cell for cell in nbformat.read(path, 4).cells if kind in (None, cell.cell_type)]


def test_is_executed_from_top_to_bottom(path):
    counts = [cell.execution_count for cell in cells(path, "code")]
    assert counts == list(range(1, len(counts) + 1))


def test_stores_no_error_warning_or_local_path(path):
    for cell in cells(path, "code"):
        for output in cell.outputs:
            assert output.output_type != "error" and output.get("name") != "stderr", cell.source
            text = output.get("text") or output.get("data", {}).get("text/plain", "")
            assert not re.search(r"(?<![\w/.:])/\w+/\w+/", text), cell.source


def test_every_claim_held(path):
    for cell in cells(path, "code"):
        assert not any(FAILED_CLAIM in out.get("text", "") for out in cell.outputs), cell.source


def test_reads_well_on_github(path):
    assert path.stat().st_size < 1_500_000
    assert "widgets" not in nbformat.read(path, 4).metadata
    assert cells(path)[0].source.startswith(f"# {path.name.split('_')[0].removeprefix('0')}. ")


def test_every_figure_is_stored(path):
    for cell in cells(path, "code"):
        draws = re.search(r"^\S.*plots\.subplots\(", cell.source, re.MULTILINE)
        if draws and "live=True" not in cell.source:
            assert any("image/png" in out.get("data", {}) for out in cell.outputs), cell.source


def test_links_resolve(path):
    for cell in cells(path, "markdown"):
        prose = re.sub(r"```.*?```|`.*?`|\$\$.*?\$\$|\$.*?\$", "", cell.source, flags=re.DOTALL)
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
            assert (path.parent / target).exists(), target


def test_each_exercise_has_a_check_that_shows_no_answer_and_a_folded_solution(path):
    book = cells(path)
    checks = [i for i, cell in enumerate(book) if cell.source.startswith("# Check")]
    solutions = [i for i, cell in enumerate(book) if "<summary>Solution" in cell.source]
    assert solutions == [i + 1 for i in checks]
    assert 2 <= len(checks) <= 4 or path.name.startswith("00")
    for number, i in enumerate(checks, 1):
        task = next(cell for cell in reversed(book[:i]) if cell.cell_type == "markdown")
        assert f"### Exercise {number}: " in task.source
        assert re.fullmatch(r"# Check.*\nanswers\.\w+\([\w, .]*\)", book[i].source)
        assert book[i].outputs[-1].data["text/plain"].startswith("Not tried yet")
        assert "```python" in book[i + 1].source


def test_no_assert_stops_a_reader(path):
    for cell in cells(path, "code"):
        nodes = ast.walk(ast.parse(cell.source))
        assert not any(isinstance(node, ast.Assert) for node in nodes), cell.source


def global_reads(scope):
    """The notebook's names that a scope reads, itself or in the scopes inside it."""
    names = {s.get_name() for s in scope.get_symbols() if s.is_referenced() and s.is_global()}
    return names.union(*map(global_reads, scope.get_children()))


def bindings(scope):
    return {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_assigned()}


def test_a_name_that_outlives_its_cell_is_bound_in_no_other(path):
    """Otherwise what a cell or a slider computes depends on which cells ran last."""
    scopes = []
    for cell in cells(path, "code"):
        # As generators, comprehensions keep their variables to themselves in every Python.
        tree = ast.parse(cell.source)
        for node in ast.walk(tree):
            if isinstance(node, ast.DictComp):
                node.elt = ast.Tuple([node.key, node.value])
            if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp):
                node.__class__ = ast.GeneratorExp
        scopes.append((cell.source, symtable.symtable(ast.unparse(tree), "cell", "exec")))

    shared = set().union(*(global_reads(scope) - bindings(scope) for _, scope in scopes))
    for source, scope in scopes:
        for function in scope.get_children():
            # A function reads its names when it is called: by another cell, or by a slider.
            name = function.get_name()
            if name in shared or re.search(rf"LiveFigure\(\s*\w+,\s*{name}\b", source):
                shared |= global_reads(function)
    twice = {name for name in shared if sum(name in bindings(scope) for _, scope in scopes) > 1}
    assert not twice
