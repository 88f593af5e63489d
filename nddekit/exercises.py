"""Exercises that check themselves, and claims that do not stop a reader.

An exercise is four cells: the task, a code cell in which the reader replaces ``...``, a code cell
that starts with ``# Check``, and the solution, folded in Markdown::

    <details><summary>Solution</summary>

    ```python
    slope = -1
    ```

    </details>

The check cell only hands the answer to a function in `nddekit.answers`, which calls `check`. So it
gives nothing away. The notebook tests run each solution against its check.
"""

import contextlib
import html
import inspect
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from nddekit.arrays import as_array
from nddekit.reports import PLAIN

TICK = 0.05  # Seconds of computing between two looks at the clock.
TRIAL_POINTS = 5  # Different formulas do not agree by chance at this many random points.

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


class _Judged(BaseException):
    """Ends a check early with a verdict. It passes through any library code that a probe calls."""

    def __init__(self, status: str, message: str) -> None:
        self.verdict = Verdict(status, message)


def check(
    answer: object,
    right: object,
    mistakes: Mapping[str, object] | None = None,
    *,
    probe: Callable[[Any], object] | None = None,
    hint: str = "",
    praise: str = "",
    tol: float = 1e-3,
    seconds: float = 1.5,
) -> Verdict:
    """Judge a reader's answer. An error in their code becomes a verdict, so Run All goes on.

    Parameters
    ----------
    answer
        A value or a function. It is unattempted while it is, holds or returns ``...``.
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
    seconds
        How long the answer may compute. Windows has no timer for this, and there it is not limited.

    Examples
    --------
    >>> check(..., -1.0)
    Not tried yet. Replace ... above, then run that cell and this one.
    >>> check(lambda y: y, -2.0, {"Mind the sign.": 2.0}, probe=lambda f: f(2.0))
    Nearly. Mind the sign.
    >>> check(-1, -1.0)
    Right.
    """

    def attempt(*args: object, **kwargs: object) -> object:
        returned = answer(*args, **kwargs)  # type: ignore[operator]
        if returned is None:
            raise _Judged("mistake", "Your function returns nothing. End it with return.")
        return _plain(returned)

    try:
        with _time_limit(seconds):
            result = attempt if inspect.isfunction(answer) else _plain(answer)
            if probe is not None:
                result = probe(result)
            if _matches(result, right, tol):
                return Verdict("right", praise)
            for message, mistake in (mistakes or {}).items():
                if _matches(result, mistake, tol):
                    return Verdict("mistake", message)
    except _Judged as early:
        return early.verdict
    except Exception as error:
        return Verdict("wrong", f"Trying your answer raised {type(error).__name__}: {error}")
    return Verdict("wrong", hint)


def check_parts(**verdicts: Verdict) -> Verdict:
    """One verdict on an answer in several named parts. It speaks of the first that is not right.

    >>> check_parts(width=check(2, 2, hint="Measure across."), height=check(0, 3, hint="Look up."))
    Not yet. width is right. As for height: Look up.
    """
    credit = "".join(f"{name} is right. " for name, v in verdicts.items() if v.status == "right")
    if all(verdict.status == "unattempted" for verdict in verdicts.values()):
        return next(iter(verdicts.values()))
    for name, verdict in verdicts.items():
        if verdict.status != "right":
            status = "mistake" if verdict.status == "unattempted" else verdict.status
            return Verdict(status, f"{credit}As for {name}: {verdict.message}")
    return Verdict("right", " ".join(verdict.message for verdict in verdicts.values()).strip())


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Stop the block once it has computed for so long. A busy machine does not count against it."""
    if not hasattr(signal, "setitimer") or threading.current_thread() != threading.main_thread():
        yield
        return
    deadline = time.thread_time() + seconds

    def look_at_clock(*_: object) -> None:
        if time.thread_time() > deadline:
            advice = "Look for an endless loop, or do less work."
            raise _Judged("wrong", f"Your answer was still running after {seconds:g} s. {advice}")

    before = signal.signal(signal.SIGVTALRM, look_at_clock)
    signal.setitimer(signal.ITIMER_VIRTUAL, TICK, TICK)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def _plain(value: object) -> object:
    """The value with exact numbers, such as 2*sympy.pi, made ordinary ones."""
    if value is ...:
        raise _Judged("unattempted", "Replace ... above, then run that cell and this one.")
    if value is None:
        raise _Judged("mistake", "That is None. Is a return missing from the function you called?")
    if isinstance(value, sympy.Integer):
        return int(value)
    if isinstance(value, sympy.Expr) and value.is_number and value.is_real:
        return float(value)
    if isinstance(value, Fraction):
        return float(value)
    if isinstance(value, sympy.MatrixBase):
        return _plain(value.tolist())
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.array(_plain(value.tolist()))
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_plain, value))  # type: ignore[call-arg, call-overload]
    return value


def _matches(result: object, expected: object, tol: float) -> bool:
    """Whether the result is the expected one. A result of quite another kind simply is not."""
    try:
        if isinstance(expected, sympy.Expr):
            return _same_formula(result, expected, tol)
        if callable(expected):
            return bool(expected(result))
        if isinstance(expected, str | bool):
            return str(result).strip().lower() == str(expected).lower()
        return _same_numbers(result, expected, tol)
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError, ArithmeticError):
        return False


def _same_numbers(result: object, expected: object, tol: float) -> bool:
    got = as_array(result).squeeze()
    want = as_array(expected).squeeze()
    scale = np.abs(want).max() or 1.0
    return got.shape == want.shape and bool(np.abs(got - want).max() <= tol * scale)


def _same_formula(result: object, expected: sympy.Expr, tol: float) -> bool:
    """Compare two formulas by their values, since simplifying can take any length of time."""
    if not isinstance(result, sympy.Expr | int | float):
        return False
    formulas = sympy.Tuple(result, expected)
    # Each unknown function, such as x in x(t - 1), becomes a wave of its own.
    functions = sorted({call.name for call in formulas.atoms(AppliedUndef)})
    formulas = formulas.replace(
        lambda part: isinstance(part, AppliedUndef),
        lambda call: 2 + sympy.sin(sympy.Add(*call.args) + functions.index(call.name)),
    )
    # Symbols count as the same if their names are, whatever their assumptions.
    names = sorted({symbol.name for symbol in formulas.free_symbols})
    values = []
    for point in np.random.default_rng(0).uniform(size=(TRIAL_POINTS, len(names))):
        at = {symbol: point[names.index(symbol.name)] for symbol in formulas.free_symbols}
        values.append([float(formula.doit().subs(at)) for formula in formulas])
    got, want = np.transpose(values)
    return _same_numbers(got, want, tol)
