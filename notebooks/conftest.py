"""Make the nbval run try the folded solutions and the sliders too, in the same kernel."""

import ast
import itertools
import re

import nbformat
import pytest
from nbval.plugin import IPyNbCell

import nddekit as nk

FETCH = 'fetch its data with: python -c "import nddekit as nk; nk.datasets.download()"'

# A copy of the namespace keeps the solution's names away from the cells that follow.
TRIAL = """
_names = dict(globals())
exec({setup!r}, _names)
_verdict = eval({call!r}, _names)
assert _verdict.status == "right", f"the folded solution fails its check: {{_verdict}}"
"""

# A later cell may have rebound a name that a slider's update reads.
REDRAW = """
from nddekit.widgets import LiveFigure
_shown = [live for live in LiveFigure._running if isinstance(live, LiveFigure)]
assert _shown
for _live in _shown:
    _live.frame()
"""


def extra_test(item, name, source):
    """A test that runs `source` after the cell `item`, and passes unless it raises."""
    return IPyNbCell.from_parent(
        item.parent,
        name=f"{item.name} {name}",
        cell_num=item.cell_num,
        cell=nbformat.v4.new_code_cell(source),
        options={"check": False, "skip": False, "check_exception": False},
    )


def solution_test(item):
    """A test that runs a check cell again, after the code folded in the cell below it."""
    cells = item.parent.nb.cells
    folded = next(below for cell, below in itertools.pairwise(cells) if cell is item.cell)
    solution = re.findall(r"```python\n(.*?)```", folded.source, re.DOTALL)
    *helpers, call = map(ast.unparse, ast.parse(item.cell.source).body)
    return extra_test(
        item, "solution", TRIAL.format(setup="\n".join(solution + helpers), call=call)
    )


def pytest_collection_modifyitems(items):
    tests = []
    for item in items:
        tests.append(item)
        if not isinstance(item, IPyNbCell):
            continue
        # IPython looks for a silencing semicolon in its input history, which nbval turns off.
        if item.cell.source.rstrip().endswith(";"):
            item.cell.source += "\nNone"
        if item.cell.source.startswith("# Check"):
            tests.append(solution_test(item))
        code = [cell for cell in item.parent.nb.cells if cell.cell_type == "code"]
        if item.cell is code[-1] and any("LiveFigure(" in cell.source for cell in code):
            tests.append(extra_test(item, "sliders", REDRAW))
    case_studies = [test for test in tests if test.path.name == "10_case_studies.ipynb"]
    if case_studies and nk.datasets.missing():
        for test in case_studies:
            test.add_marker(pytest.mark.skip(reason=FETCH))
    items[:] = tests
