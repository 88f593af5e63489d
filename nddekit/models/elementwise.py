"""NumPy's elementwise functions, and those of scipy.special, in SymPy's terms."""

import functools
import operator
from collections.abc import Callable

import sympy
from sympy.logic.boolalg import Boolean

from .cases import kept_in_place
from .rewriting import SMOOTH

Rule = Callable[..., sympy.Basic]


def as_number(value: object) -> sympy.Expr:
    """An expression as it is, or a condition as 1 where it holds and else 0."""
    e = sympy.sympify(value, strict=True)
    if isinstance(e, sympy.Expr):
        return e
    if e in (sympy.true, sympy.false):
        return sympy.Integer(bool(e))
    return sympy.Piecewise((1, as_condition(e)), (0, True), evaluate=False)


def as_condition(value: object) -> Boolean:
    """A condition as it is, or whether an expression differs from 0."""
    e = sympy.sympify(value, strict=True)
    e = e.xreplace({integral: kept_in_place(integral) for integral in e.atoms(sympy.Integral)})
    return sympy.Ne(e, 0) if isinstance(e, sympy.Expr) else e


def where(condition: object, a: object, b: object) -> sympy.Expr:
    """a where the condition holds, and else b."""
    cases = (as_number(a), as_condition(condition)), (as_number(b), True)
    return sympy.Piecewise(*cases, evaluate=False)


def _as_typed(function: Rule) -> Rule:
    """Spare SymPy its search for a simpler form, which would be most of a network's cost."""
    return functools.partial(function, evaluate=False)


def _truncated(x: sympy.Expr) -> sympy.Expr:
    return where(x < 0, sympy.ceiling(x), sympy.floor(x))


def _log_of_sum(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    """log(exp(a) + exp(b)), in a form that cannot overflow."""
    return sympy.Max(a, b) + SMOOTH["log1p"](sympy.exp(-sympy.Abs(a - b)))


_OF_NUMBERS: dict[str, Rule] = {
    **{name: _as_typed(function) for name, function in SMOOTH.items()},
    **{f"arc{name}": _as_typed(SMOOTH[f"a{name}"]) for name in ("sin", "cos", "tan", "tan2")},
    **{f"arc{name}": _as_typed(SMOOTH[f"a{name}"]) for name in ("sinh", "cosh", "tanh")},
    "add": sympy.Add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": operator.pos,
    "conjugate": sympy.conjugate,
    "reciprocal": lambda x: 1 / x,
    "power": operator.pow,
    "float_power": operator.pow,
    "square": lambda x: x**2,
    "sqrt": sympy.sqrt,
    "cbrt": lambda x: where(x < 0, -1, 1) * sympy.cbrt(sympy.Abs(x, evaluate=False)),
    "hypot": lambda a, b: sympy.sqrt(a**2 + b**2),
    "exp2": lambda x: 2**x,
    "log2": lambda x: sympy.log(x, 2),
    "log10": lambda x: sympy.log(x, 10),
    "logaddexp": _log_of_sum,
    **dict.fromkeys(["deg2rad", "radians"], sympy.rad),
    **dict.fromkeys(["rad2deg", "degrees"], sympy.deg),
    **dict.fromkeys(["absolute", "fabs"], _as_typed(sympy.Abs)),
    **dict.fromkeys(["maximum", "fmax"], _as_typed(sympy.Max)),
    **dict.fromkeys(["minimum", "fmin"], _as_typed(sympy.Min)),
    "sign": _as_typed(sympy.sign),
    "copysign": lambda a, b: where(b < 0, -abs(a), abs(a)),
    "heaviside": sympy.Heaviside,
    "floor": sympy.floor,
    "ceil": sympy.ceiling,
    "trunc": _truncated,
    "floor_divide": lambda a, b: sympy.floor(a / b),
    "remainder": _as_typed(sympy.Mod),
    "fmod": lambda a, b: a - b * _truncated(a / b),
    "less": sympy.Lt,
    "less_equal": sympy.Le,
    "greater": sympy.Gt,
    "greater_equal": sympy.Ge,
    "equal": sympy.Eq,
    "not_equal": sympy.Ne,
    "gammaln": _as_typed(sympy.loggamma),
    "expit": lambda x: 1 / (1 + sympy.exp(-x)),
    "logit": lambda x: sympy.log(x / (1 - x)),
    "ndtr": lambda x: sympy.erfc(-x / sympy.sqrt(2)) / 2,
}
_OF_CONDITIONS: dict[str, Rule] = {
    **dict.fromkeys(["logical_and", "bitwise_and"], sympy.And),
    **dict.fromkeys(["logical_or", "bitwise_or"], sympy.Or),
    **dict.fromkeys(["logical_xor", "bitwise_xor"], sympy.Xor),
    **dict.fromkeys(["logical_not", "invert"], sympy.Not),
}


def _converting(rule: Rule, convert: Callable[[object], sympy.Basic]) -> Rule:
    return lambda *arguments: rule(*map(convert, arguments))


# By the name of the ufunc. Each takes numbers, expressions or conditions.
RULES = {name: _converting(rule, as_number) for name, rule in _OF_NUMBERS.items()}
RULES |= {name: _converting(rule, as_condition) for name, rule in _OF_CONDITIONS.items()}
