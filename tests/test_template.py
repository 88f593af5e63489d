"""Lesson 9 is a template: with other data in its marked cells, it ends in a true sentence."""

import contextlib
import re
from pathlib import Path

import matplotlib as mpl
import nbformat
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import nddekit as nk

LESSON = Path(__file__).parents[1] / "notebooks" / "09_your_own_data.ipynb"
MODEL = """
@nk.equation
def equation(t, x, a=0.2, wait=5.0):
    return -a * x(t - wait)
"""
HOURS = np.arange(0, 120.0, 2)


def run_template(times, bounds, capsys, names=None):
    """What the lesson prints for a precise record, which changes sign, of the delay 12.34."""
    truth = nk.systems.decay(a=0.0, b=-0.11, tau=12.34)
    x = nk.solve(truth, 1.0, HOURS).x.detach().numpy()[:, 0]
    table = pd.DataFrame({"when": times, "level": np.random.default_rng(0).normal(x, 0.001)})
    edits = iter(
        [
            "t, data, unit = table['when'], table['level'], 'hours'",
            MODEL,
            f"delay, options = 'wait', dict(bounds={bounds}, unit=unit, history=1.0)",
        ]
    )
    names = {} if names is None else names
    names["table"] = table
    with mpl.rc_context():
        for cell in nbformat.read(LESSON, as_version=4).cells:
            if cell.cell_type == "code" and not cell.source.startswith("result.plot"):
                exec(next(edits) if cell.source.startswith("# EDIT") else cell.source, names)
    pyplot.close("all")
    return capsys.readouterr().out


def test_a_precise_delay_keeps_its_digits_with_dates_and_no_bounds(capsys):
    dates = pd.Timestamp("2024-03-01") + pd.to_timedelta(HOURS, "h")
    printed = run_template(dates, {}, capsys)
    found = re.search(r"wait is (\S+) hours \(95% interval (\S+) to ([\d.]+)", printed)
    estimate, low, high = map(float, found.groups())
    assert low < estimate < high and estimate == pytest.approx(12.34, abs=0.01)
    assert "Note:" not in printed
    assert "The data are 60 values of level" in printed


def test_a_delay_on_its_bound_is_reported_with_that_caveat(capsys):
    printed = run_template(HOURS, {"wait": (1, 12.3)}, capsys)
    assert "but wait sits on its upper bound" in printed and "Note:" not in printed
    assert printed.count("bound decides") == 1 and "12.300 to 12.300" not in printed


def test_a_second_file_that_fails_never_gets_the_answer_of_the_first(capsys, tmp_path):
    first = {}
    assert "The delay wait is" in run_template(HOURS, {"wait": (10, 14)}, capsys, first)
    (tmp_path / "zero.csv").write_text("year,count\n" + "".join(f"{i},{i}\n" for i in range(30)))
    cells = [c.source for c in nbformat.read(LESSON, as_version=4).cells if c.cell_type == "code"]
    for file in ["zero.csv", "missing.csv"]:
        names = first | {"path": tmp_path / file}
        with mpl.rc_context():
            for cell in cells:
                with contextlib.suppress(Exception):  # as a reader does with Shift+Enter
                    exec(cell.replace("table = nk.datasets.lynx()", "table = nk.read(path)"), names)
        pyplot.close("all")
        assert names["result"] is None and not names["trials"]
        assert not re.search("The delay|ways to fit", capsys.readouterr().out)
