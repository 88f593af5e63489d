"""Make the nbval run treat each lesson as a reader does, in the same kernel.

After each check it tries the folded solution and some wrong answers. After the last cell it runs
the cells again from last to first, and then once more with a changed truth. A lesson takes part by
these conventions:

- A truth is named on one line that suggests another value, as in ``TRUE_TAU = 2.0  # Try 3.0``.
- A cell tagged ``slow`` is not run again.
- A cell tagged ``follows-truth`` is run with the changed truth even if it is slow, and its claims
  must hold for that truth too.
"""

import ast
import copy
import itertools
import re

import nbformat
import pytest
from nbval.plugin import IPyNbCell

import nddekit as nk
from nddekit.exercises import FAILED_CLAIM

FETCH = 'fetch its data with: python -c "import nddekit as nk; nk.datasets.download()"'
TRUTH = re.compile(r"^(\w[\w, ]*) = .*  # Try (.+)$", re.MULTILINE)

# A copy of the namespace keeps the answers' names away from the cells that follow.
SOLUTION = """
_names = dict(globals())
exec({solution!r}, _names)
exec({helpers!r}, _names)
_verdict = eval({call!r}, _names)
assert _verdict.status == "right", f"the folded solution fails its check: {{_verdict}}"
"""

WRONG_ANSWERS = """
import time as _time, numpy as _np, sympy as _sympy
_values = [-123.4, None, "yes", [7, 9], _np.linspace(0, 4, 301) ** 2, _sympy.Symbol("t") ** 3]
_names = dict(globals())
exec({helpers!r}, _names)
for _wrong in [*_values, *(lambda *_, _value=_value, **__: _value for _value in _values)]:
    _names.update(dict.fromkeys({blanks!r}, _wrong))
    _start = _time.thread_time()
    _verdict = eval({call!r}, _names)
    assert _time.thread_time() - _start < 2, f"the check hangs on {{_wrong}}"
    assert _verdict.status in ("mistake", "wrong"), f"{{_wrong}} is told: {{_verdict}}"
    assert _verdict.message, f"{{_wrong}} gets no hint"
"""

# A later cell may have rebound a name that a slider's update reads.
REDRAW = """
from nddekit.widgets import LiveFigure
_shown = [live for live in LiveFigure._running if isinstance(live, LiveFigure)]
assert _shown
for _live in _shown:
    _live.frame()
"""


class ChangedTruth(IPyNbCell):
    """A cell that is run after the truth has changed. It may neither raise nor warn."""

    def runtest(self):
        super().runtest()
        warnings = [out.text for out in self.test_outputs if out.get("name") == "stderr"]
        assert not warnings
        if "follows-truth" in tags(self):
            assert not [
                out.text for out in self.test_outputs if FAILED_CLAIM in out.get("text", "")
            ]


def extra_test(item, name, source, kind=IPyNbCell):
    """A test that runs `source` in the kernel of the cell `item`, and passes unless it raises."""
    return kind.from_parent(
        item.parent,
        name=f"{item.name} {name}",
        cell_num=item.cell_num,
        cell=nbformat.v4.new_code_cell(source, metadata={"tags": tags(item)}),
        options={"check": False, "skip": False, "check_exception": False},
    )


def blanks(source):
    """The names that an exercise leaves to the reader, by setting them to ... or returning it."""
    names = []
    for statement in ast.parse(source).body:
        nodes = list(ast.walk(statement))
        if any(isinstance(node, ast.Constant) and node.value is ... for node in nodes):
            if isinstance(statement, ast.FunctionDef):
                names.append(statement.name)
            elif isinstance(statement, ast.Assign):
                names += [n.id for n in ast.walk(statement.targets[0]) if isinstance(n, ast.Name)]
    return names


def exercise_tests(item):
    """Run a check cell again: on the code folded in the cell below it, and on wrong answers."""
    cells = item.parent.nb.cells
    place = next(i for i, cell in enumerate(cells) if cell is item.cell)
    solution = "\n".join(re.findall(r"```python\n(.*?)```", cells[place + 1].source, re.DOTALL))
    *helpers, call = map(ast.unparse, ast.parse(item.cell.source).body)
    check = {"helpers": "\n".join(helpers), "call": call}
    yield extra_test(item, "solution", SOLUTION.format(solution=solution, **check))
    names = blanks(cells[place - 1].source)
    yield extra_test(item, "wrong answers", WRONG_ANSWERS.format(blanks=names, **check))


def tags(item):
    return item.cell.metadata.get("tags", [])


def going_back(items):
    """Each cell again, from last to first. It must show what it showed the first time."""
    for item in reversed(items):
        if "slow" not in tags(item):
            yield IPyNbCell.from_parent(
                item.parent,
                name=f"{item.name} again",
                cell_num=item.cell_num,
                cell=copy.deepcopy(item.cell),
                options=item.options,
            )


def changing_the_truth(items):
    """The cells from the first truth on, with every truth set to the value that it suggests."""
    for item in itertools.dropwhile(lambda item: not TRUTH.search(item.cell.source), items):
        if "slow" not in tags(item) or "follows-truth" in tags(item):
            source = TRUTH.sub(r"\1 = \2", item.cell.source)
            yield extra_test(item, "with another truth", source, ChangedTruth)


def lesson_tests(items):
    for item in items:
        # IPython looks for a silencing semicolon in its input history, which nbval turns off.
        if item.cell.source.rstrip().endswith(";"):
            item.cell.source += "\nNone"
        yield item
        if item.cell.source.startswith("# Check"):
            yield from exercise_tests(item)
    if any("LiveFigure(" in item.cell.source for item in items):
        yield extra_test(items[-1], "sliders", REDRAW)
    yield from going_back(items)
    yield from changing_the_truth(items)


def pytest_collection_modifyitems(items):
    tests = []
    for _, group in itertools.groupby(items, key=lambda item: item.path):
        group = list(group)
        tests += lesson_tests(group) if isinstance(group[0], IPyNbCell) else group
    case_studies = [test for test in tests if test.path.name == "10_case_studies.ipynb"]
    if case_studies and nk.datasets.missing():
        for test in case_studies:
            test.add_marker(pytest.mark.skip(reason=FETCH))
    items[:] = tests
