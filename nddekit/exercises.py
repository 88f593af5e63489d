"""Exercises that check themselves.

An exercise is four cells: the task, a code cell in which the reader replaces ``...``, a code cell
that starts with ``# Check`` and ends in a call of `check`, and the solution, folded in Markdown::

    <details><summary>Solution</summary>

    ```python
    slope = -1
    ```

    </details>

The notebook tests run each solution against its check.
"""

import html
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from nddekit.arrays import as_array
from nddekit.reports import PLAIN

_LOOKS = {
    "unattempted": ("Not tried yet.", "#999999"),
    "mistake": ("Nearly.", "#E69F00"),
    "wrong": ("Not yet.", "#D55E00"),
    "right": ("Right.", "#009E73"),
}


FAILED_CLAIM = "Note: the text expects that"


def claim(holds: object, statement: str) -> None:
    """Check something that a lesson's text says, without stopping a reader who changed a value.

    Nothing happens while the claim holds. Otherwise it prints a note, and the notebook tests fail.

    Examples
    --------
    >>> claim(abs(1.001 - 1) < 0.01, "the fit finds the true delay")
    >>> claim(abs(1.5 - 1) < 0.01, "the fit finds the true delay")
    Note: the text expects that the fit finds the true delay. With these values that is not so.
    """
    if not holds:
        print(f"{FAILED_CLAIM} {statement}. With these values that is not so.")


@dataclass(frozen=True, repr=False)
class Verdict:
    """What `check` found: `status` is "unattempted", "mistake", "wrong" or "right"."""

    status: str
    message: str

    def __repr__(self) -> str:
        return f"{_LOOKS[self.status][0]} {self.message}".strip()

    def _repr_html_(self) -> str:
        title, colour = _LOOKS[self.status]
        style = f"border-left: 4px solid {colour}; background: {colour}1f; padding: 6px 10px"
        words = f"<b>{title}</b> {html.escape(self.message)}"
        return f'<div class="{PLAIN}" style="{style}">{words}</div>'


class _Unattempted(BaseException):
    """Passes through any library code that a probe calls."""


def check(
    answer: Any,
    right: Any,
    mistakes: Mapping[str, Any] | None = None,
    *,
    probe: Callable[[Any], Any] | None = None,
    hint: str = "",
    praise: str = "",
    tol: float = 1e-3,
) -> Verdict:
    """Judge a reader's answer. An error in their code becomes a verdict, so Run All goes on.

    Parameters
    ----------
    answer
        A value or a function. It is unattempted while it is, holds or returns ``...`` or None.
    right
        The right result (numbers, a string or a SymPy expression), or a test that takes the result.
    mistakes
        What to say, mapped to the result (or the test) that reveals each known mistake.
    probe
        Turns the answer into the result that is judged, as in ``lambda f: f(2.0)``.
    hint, praise
        Shown after an unknown mistake, and after the right answer.
    tol
        Numbers match within this fraction of the largest expected entry.

    Examples
    --------
    >>> check(..., -1.0)
    Not tried yet. Replace ... above, then run that cell and this one.
    >>> check(lambda y: y, -2.0, {"Mind the sign.": 2.0}, probe=lambda f: f(2.0))
    Nearly. Mind the sign.
    >>> check(-1, -1.0)
    Right.
    """

    def attempt(*args: Any, **kwargs: Any) -> Any:
        return _attempted(answer(*args, **kwargs))

    try:
        is_function = type(answer) is type(attempt)
        result = attempt if is_function else _attempted(answer)
        if probe is not None:
            result = probe(result)
        if _matches(result, right, tol):
            return Verdict("right", praise)
        for message, mistake in (mistakes or {}).items():
            if _matches(result, mistake, tol):
                return Verdict("mistake", message)
    except _Unattempted:
        return Verdict("unattempted", "Replace ... above, then run that cell and this one.")
    except Exception as error:
        return Verdict("wrong", f"Trying your answer raised {type(error).__name__}: {error}")
    return Verdict("wrong", hint)


def _attempted(value: Any) -> Any:
    parts = value.values() if isinstance(value, dict) else value
    for part in parts if isinstance(value, dict | list | tuple) else [value]:
        if part is ... or part is None:
            raise _Unattempted
    return value


def _matches(result: Any, expected: Any, tol: float) -> bool:
    if isinstance(expected, sympy.Expr) or (
        isinstance(result, sympy.Expr) and result.free_symbols and not callable(expected)
    ):
        return sympy.simplify(sympy.nsimplify(result - expected, rational=True)) == 0
    if callable(expected):
        return bool(expected(result))
    if isinstance(expected, str | bool):
        return str(result).strip().lower() == str(expected).lower()
    got, want = as_array(result, "It").squeeze(), as_array(expected).squeeze()
    scale = np.abs(want).max() or 1.0
    return got.shape == want.shape and bool(np.abs(got - want).max() <= tol * scale)
