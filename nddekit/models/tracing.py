"""Reading a Python function as mathematics, by calling it on SymPy symbols."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy

MAX_STATES = 1000
_BRANCH = (
    "A Python `if`, `min` or `max` cannot look at a state, a parameter or t. Use sympy.Max, "
    "sympy.Min, or sympy.Piecewise((value, condition), (other, True))."
)
_FUNCTION = "Use SymPy's functions, such as sympy.exp, and not those of math, NumPy or torch."
_UNCALLED = "A state or input is a function of time: write x(t) or x(t - tau), and not x."


class Traced(NamedTuple):
    """An equation as data. `rhs` holds applied functions, such as x(t - tau)."""

    name: str
    t: sympy.Symbol
    states: tuple[str, ...]
    inputs: tuple[str, ...]
    defaults: dict[str, Any]
    rhs: tuple[sympy.Expr, ...]


def symbol(name: str) -> sympy.Symbol:
    """The symbol of a parameter, or of time."""
    return sympy.Symbol(name, real=True)


class _Guarded(sympy.Symbol):
    """A symbol that refuses `if a:` and `if a == 1:`, which would silently take one branch."""

    __hash__ = sympy.Symbol.__hash__

    def _refuse_user(self) -> None:
        if not sys._getframe(2).f_globals.get("__name__", "").startswith("sympy"):
            raise TypeError("cannot determine truth value of a parameter")

    def __bool__(self) -> bool:
        self._refuse_user()
        return True

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):
            self._refuse_user()
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        if isinstance(other, int | float):
            self._refuse_user()
        return not super().__eq__(other)


def trace(function: Callable[..., Any], inputs: Sequence[str]) -> Traced:
    """Sort the function's arguments into time, states, inputs and parameters, and call it."""
    name = getattr(function, "__name__", "equation")
    arguments = list(inspect.signature(function).parameters.values())
    rest = [a for a in arguments[1:] if a.name not in inputs]
    states = tuple(a.name for a in rest if a.default is a.empty)
    defaults = {a.name: a.default for a in rest if a.default is not a.empty}
    if not states or any(a.kind in (a.VAR_POSITIONAL, a.VAR_KEYWORD) for a in arguments):
        raise TypeError(
            f"{name} must name t, then each state, then each parameter with a default value, "
            "as in `def logistic(t, x, r=1.0, tau=1.0)`."
        )
    if len(states) > MAX_STATES:
        raise ValueError(f"{name} has over {MAX_STATES} states. Write it as an nk.DDE.")
    for missing in set(inputs) - {a.name for a in arguments[1:]}:
        raise ValueError(f"The input {missing!r} is not an argument of {name}.")

    t = arguments[0].name
    given: dict[str, Any] = {key: _Guarded(key, real=True) for key in (t, *defaults)}
    plain = {guarded: symbol(key) for key, guarded in given.items()}
    given |= {key: sympy.Function(key, real=True) for key in (*states, *inputs)}
    try:
        result = function(
            *(given[a.name] for a in arguments if a.kind != a.KEYWORD_ONLY),
            **{a.name: given[a.name] for a in arguments if a.kind == a.KEYWORD_ONLY},
        )
    except (TypeError, AttributeError, sympy.SympifyError) as error:
        text = str(error)
        hint = _BRANCH if "truth value" in text else _FUNCTION
        hint = _UNCALLED if "UndefinedFunction" in text else hint
        raise TypeError(f"{name} cannot be read as an equation ({text}). {hint}") from error

    parts = list(result) if sympy.utilities.iterables.iterable(result) else [result]
    if len(parts) != len(states):
        raise ValueError(
            f"{name} has {len(states)} state(s), {', '.join(states)}, but returns {len(parts)} "
            "expression(s). Return one for each state, and give each parameter a default value."
        )
    rhs = [sympy.sympify(p) if isinstance(p, int | float) else p for p in parts]
    if not all(isinstance(part, sympy.Expr) for part in rhs):
        raise TypeError(f"{name} must return expressions, not {result!r:.60}. {_UNCALLED}")
    return Traced(
        name, symbol(t), states, tuple(inputs), defaults, tuple(p.xreplace(plain) for p in rhs)
    )
