"""A result in words and as a table."""

from html import escape
from typing import TYPE_CHECKING

import numpy as np

from .residuals import View

if TYPE_CHECKING:
    from .result import Result


def notes(result: "Result") -> list[str]:
    """The doubts that the data leave, the gravest first."""
    problem, box, noise, said = result.problem, result.box, result.noise, []
    delays = [result.free[q] for q in box.delays]
    unit = f" {result.unit}" if result.unit else ""
    touched = box.touched(result.pool.z[0])
    for q, name in enumerate(result.free):
        value, error = result.params[name], result.stderr[name]
        width = box.high[q] - box.low[q]
        if 4 * error > min(width, 4 * max(abs(value), box.typical[q])):
            fix = "hold it with `fixed`, or measure for longer or under other conditions"
            said.append(f"The data do not determine {name}: {fix}.")
        elif touched[:, q].any():
            side = "lower" if touched[0, q] else "upper"
            fix = "" if box.lag[q] and value < 1e-3 * width and box.low[q] == 0 else "; widen it"
            said.append(f"The estimate of {name} sits on its {side} bound, {value:.3g}{fix}.")
    for rival in result.rivals[:3]:
        where = ", ".join(f"{name} = {rival[name]:.3g}" for name in delays)
        rest = ", ".join(f"{n} = {rival[n]:.3g}" for n in result.free if n not in delays)
        said.append(f"A rival delay fits about as well: {where}{rest and f' (with {rest})'}.")
    if result.undelayed is not None:
        if result.undelayed > result.allowance(level=0.99):
            said.append("The delay fits clearly better than no delay at all.")
        else:
            said.append("No delay at all fits about as well: these data are no evidence of one.")
    if problem.loss == "squares" and result.pool.loss[0] > 0.5 * len(noise.sd):
        said.append("The fit explains less than half of the data's variance. Look at its plot.")
    if noise.share and noise.sd.max() > 1e-5:
        said.append(
            f"The residuals are correlated over about {float(f'{noise.memory:.2g}'):g}"
            f"{unit or ' time units'}. The errors allow for that, but not for a wrong model."
        )
        opening = View(problem).gather(lambda s: s.record.t[s.row] < s.record.t0 + 2 * problem.pace)
        guessed = any(getattr(history, "guessed", False) for history in problem.histories)
        if guessed and result.misfit[opening].var() > 3 * result.misfit.var():
            said.append(
                'The start fits badly. If the system was already moving, try history="data".'
            )
    if problem.segment is not None:
        said.append(
            f"The record was fitted in {len(problem.stretches)} segments that restart from the "
            "data (multiple shooting). Predictions restart with them."
        )
    if box.ours.any():
        chosen = ", ".join(np.array(result.free)[box.ours.any(axis=0)])
        said.append(f"Bounds were chosen from the data and the starting values for {chosen}.")
    return said


def _rounded(value: float, error: float) -> str:
    """To the second digit of the error."""
    if not 0 < error < np.inf or value == 0:
        return f"{value:.4g}"
    digits = int(np.clip(np.floor(np.log10(abs(value))) - np.floor(np.log10(error)) + 2, 1, 7))
    return f"{float(f'{value:.{digits}g}'):.7g}"


def _rows(result: "Result") -> list[list[str]]:
    rows = [["parameter", "estimate", "std. error", "95% interval", "bounds"]]
    for name, value in result.params.items():
        error, timed = result.stderr[name], result.unit and name in result.problem.lag_names
        row = [f"{name} ({result.unit})" if timed else name, _rounded(value, error)]
        if name in result.free:
            interval = " to ".join(_rounded(end, error) for end in result.interval(name))
            bounds = " to ".join(f"{float(f'{end:.3g}'):g}" for end in result.bounds[name])
            rows.append([*row, f"{float(f'{error:.2g}'):g}", interval, bounds])
        else:
            rows.append([*row, "fixed", "", ""])
    return rows


def _heading(result: "Result") -> str:
    scale = "" if result.problem.scale == "linear" else f" on a {result.problem.scale} scale"
    return (
        f"{result.problem.equation.name} fitted to {len(result.noise.sd)} measurements; "
        f"RMS residual {result.rms:.4g}{scale}"
    )


def text(result: "Result") -> str:
    """The report for a terminal."""
    rows = _rows(result)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([_heading(result), *lines, *(f"- {note}" for note in result.notes)])


def html(result: "Result") -> str:
    """The report for Jupyter. Names stay text, also to MathJax."""
    lines = [
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for i, row in enumerate(_rows(result))
        for tag in ["td" if i else "th"]
    ]
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(_heading(result))}</p>'
        f'<table style="margin-left:0">{"".join(f"<tr>{line}</tr>" for line in lines)}</table>'
        f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in result.notes)}</ul></div>"
    )
