"""A `Piecewise` that stays inside its distributed delay.

SymPy moves each `Piecewise` that it finds in a condition to the outside. In a comparison of an
average, that would take the lag out of the term that binds it.
"""

from typing import Any

import sympy


class Cases(sympy.Function):
    """It has the arguments and the meaning of a `Piecewise`, but SymPy does not know it as one."""

    @classmethod
    def eval(cls, *cases: Any) -> sympy.Expr | None:
        """Conditions may be decided once the lag is a number."""
        possible = [case for case in cases if case.cond != sympy.false]
        if possible and possible[0].cond == sympy.true:
            return possible[0].expr
        return None

    @property
    def piecewise(self) -> sympy.Piecewise:
        """The same, in SymPy's terms."""
        return sympy.Piecewise(*self.args, evaluate=False)

    def _eval_derivative(self, s: sympy.Symbol) -> sympy.Expr:
        return kept_in_place(self.piecewise.diff(s))

    def _sympystr(self, printer: Any) -> str:
        return printer.doprint(self.piecewise)

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        text = printer._print(self.piecewise)
        return text if exp is None else rf"\left({text}\right)^{{{exp}}}"


def kept_in_place(e: sympy.Expr) -> sympy.Expr:
    """The same expression, with `Cases` for each `Piecewise`."""
    return e.replace(sympy.Piecewise, Cases)
