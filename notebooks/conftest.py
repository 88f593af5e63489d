"""Make the nbval run confirm the folded solutions too, in the kernel that is already running."""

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


def solution_test(item):
    """A test that runs a check cell again, after the code folded in the cell below it."""
    cells = item.parent.nb.cells
    folded = next(below for cell, below in itertools.pairwise(cells) if cell is item.cell)
    solution = re.findall(r"```python\n(.*?)```", folded.source, re.DOTALL)
    *helpers, call = map(ast.unparse, ast.parse(item.cell.source).body)
    source = TRIAL.format(setup="\n".join(solution + helpers), call=call)
    return IPyNbCell.from_parent(
        item.parent,
        name=f"{item.name} solution",
        cell_num=item.cell_num,
        cell=nbformat.v4.new_code_cell(source),
        options={"check": False, "skip": False, "check_exception": False},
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
    case_studies = [test for test in tests if test.path.name == "10_case_studies.ipynb"]
    if case_studies and nk.datasets.missing():
        for test in case_studies:
            test.add_marker(pytest.mark.skip(reason=FETCH))
    items[:] = tests
