"""Neutral terms: the slope of a state in the past, written x(t - tau).diff(t)."""

from typing import Any

import sympy
from sympy.core.function import AppliedUndef

FIRST_ORDER = (
    "Give an equation of higher order as a system of first order: with v = x', "
    "x'' = -x(t - tau) is `def spring(t, x, v, tau=1.0): return v(t), -x(t - tau)`."
)


class Slope(sympy.Function):
    """Slope(x(s)) is x'(s)."""

    is_real = True

    def _sympystr(self, printer: Any) -> str:
        (call,) = self.args
        return printer.doprint(call).replace("(", "'(", 1)

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        (call,) = self.args
        name = printer._hprint_Function(call.name)
        text = rf"\dot{{{name}}}{{\left({printer._print(call.args[0])} \right)}}"
        return text if exp is None else f"{text}^{{{exp}}}"


def with_slopes(name: str, rate: sympy.Expr, t: sympy.Symbol) -> sympy.Expr:
    """The same rate, with a `Slope` for each derivative that SymPy left in it."""

    def slope(e: sympy.Subs) -> sympy.Expr:
        call = e.expr.expr if isinstance(e.expr, sympy.Derivative) else None
        if not (isinstance(call, AppliedUndef) and call.args == e.variables):
            return e
        return Slope(call.func(*e.point))

    def carried_out(e: sympy.Derivative) -> sympy.Expr:
        return e.expr.diff(*e.variable_count)

    rate = rate.replace(lambda e: isinstance(e, sympy.Derivative), carried_out)
    if any(derivative.derivative_count > 1 for derivative in rate.atoms(sympy.Derivative)):
        raise ValueError(f"{name} holds a second or higher derivative. {FIRST_ORDER}")
    rate = rate.replace(lambda e: isinstance(e, sympy.Subs), slope)
    for derivative in rate.atoms(sympy.Derivative):
        raise ValueError(
            f"{name} holds the derivative of {derivative.expr}, but a right-hand side may hold "
            f"only slopes in the past, as in x({t} - tau).diff({t}). Solve for the present slope "
            "first. For the slope at a time `then` that depends on the state, write "
            "x(s).diff(s).subs(s, then), with s = sympy.Symbol('s'). "
            f"{FIRST_ORDER}"
        )
    return rate
