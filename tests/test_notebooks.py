"""The notebooks as committed. nbval runs them, and notebooks/conftest.py tries their solutions."""

import re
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


def test_each_exercise_has_a_folded_check_and_a_folded_solution(path):
    book = cells(path)
    checks = [i for i, cell in enumerate(book) if cell.source.startswith("# Check")]
    solutions = [i for i, cell in enumerate(book) if "<summary>Solution" in cell.source]
    assert solutions == [i + 1 for i in checks]
    assert 2 <= len(checks) <= 4 or path.name.startswith("00")
    for number, i in enumerate(checks, 1):
        task = next(cell for cell in reversed(book[:i]) if cell.cell_type == "markdown")
        assert f"### Exercise {number}: " in task.source
        assert book[i].outputs[-1].data["text/plain"].startswith("Not tried yet")
        assert "```python" in book[i + 1].source
