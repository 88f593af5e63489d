"""The adjoint equation and the gradients of a user's equation, written out."""

from dataclasses import dataclass
from typing import Any

import sympy
from sympy.printing.precedence import PRECEDENCE

from nddekit.models.equation import Equation, EquationModel, Printer

from .theorem import require_smooth


class _Printer(Printer):
    """Writes derivatives and integrals as the lessons do."""

    def _print_Derivative(self, derivative: sympy.Derivative) -> str:
        of, by = derivative.expr, self._print(derivative.variables[0])
        if of.is_Symbol:
            return rf"\frac{{\partial {of}}}{{\partial {by}}}"
        return rf"\dot{{{self._hprint_Function(of.name)}}}({by})"

    def _print_Integral(self, integral: sympy.Integral) -> str:
        t, start, end = map(self._print, integral.limits[0])
        integrand = self.parenthesize(integral.function, PRECEDENCE["Add"])
        return rf"\int_{{{start}}}^{{{end}}} {integrand}\, d{t}"


@dataclass(frozen=True, repr=False)
class Formulas:
    """Equations that Jupyter typesets. `rows` maps each left side to its right side, in SymPy."""

    rows: dict[sympy.Expr, sympy.Expr]
    end: sympy.Symbol
    letter: str  # the adjoint's

    def __repr__(self) -> str:
        return "\n".join(f"{left} = {right}" for left, right in self.rows.items())

    def _repr_latex_(self) -> str:
        latex = _Printer().doprint
        rows = [f"{latex(left)} &= {latex(right)}" for left, right in self.rows.items()]
        T, lam = latex(self.end), latex(sympy.Symbol(self.letter))
        rows.append(rf"{lam}({T}) &= -\nabla g, \text{{ and }} {lam} = 0 \text{{ after }} {T}")
        return r"$\displaystyle \begin{aligned}" + r" \\[1ex] ".join(rows) + r"\end{aligned}$"


def adjoint_equation(equation: Equation | EquationModel) -> Formulas:
    """Write out equations 3 and 4 for an equation: λ', then the derivative in each parameter.

    λ is zero after T, which takes the place of the indicator.

    >>> from nddekit import systems
    >>> for left, right in adjoint_equation(systems.decay).rows.items():
    ...     print(right)
    -a*lambda(t) - b*lambda(t + tau) + ell_x(t)
    -Integral(lambda(t)*x(t), (t, 0, T))
    -Integral(lambda(t)*x(t - tau), (t, 0, T))
    Integral(b*lambda(t + tau)*Derivative(x(t), t), (t, 0, T - tau))
    """
    equation = equation.equation if isinstance(equation, EquationModel) else equation
    if not isinstance(equation, Equation):
        raise TypeError(f"Only an nk.equation has formulas, not a {type(equation).__name__}.")
    require_smooth(equation)
    names = {name.rstrip("_") for name in (*equation.states, *equation.parameters)}
    taken = "T" in names  # a temperature, say
    letter = "psi" if names & {"lambda", "lamda", "λ"} else "lambda"
    t, T, J = equation.t, sympy.Symbol("t_end" if taken else "T"), sympy.Symbol("J")
    rhs, now, delayed = equation.autonomous_form()
    calls = {call.name: call.func for call in equation.calls}
    states = [calls.get(name, sympy.Function(name)) for name in equation.states]
    lags: list[tuple[Any, Any]] = list(zip([0, *equation.lags], [now, *delayed], strict=True))
    along = {y: x(t - lag) for lag, ys in lags for x, y in zip(states, ys, strict=True)}
    lams = [sympy.Function(f"{letter}_{x}" if len(states) > 1 else letter)(t) for x in states]

    users: dict[sympy.Symbol, list] = {}  # the pairs (f_i, λ_i) in which f_i holds each symbol
    for f, lam in zip(rhs, lams, strict=True):
        for variable in f.free_symbols:
            users.setdefault(variable, []).append((f, lam))

    def pull(variable: sympy.Symbol, lag: Any = 0) -> sympy.Expr:
        """The derivative of <λ, f> in the variable, at the time t + lag."""
        terms = [sympy.factor(f.diff(variable)) * lam for f, lam in users.get(variable, [])]
        return sympy.Add(*terms).xreplace(along).xreplace({t: t + lag})

    def integral(integrand: sympy.Expr, end: sympy.Expr) -> sympy.Expr:
        sign = -1 if integrand.could_extract_minus_sign() else 1
        return sign * sympy.Integral(sign * integrand, (t, 0, end)) if integrand != 0 else integrand

    rows = {}
    for i, (x, lam) in enumerate(zip(states, lams, strict=True)):
        ell_x = sympy.Function(f"ell_{x}")(t)
        rows[lam.diff(t)] = ell_x - sum(pull(ys[i], lag) for lag, ys in lags)
    for p in equation.symbols.values():
        parts = [-integral(pull(p), T)]
        for lag, ys in lags[1:]:
            echo = sum(pull(y, lag) * x(t).diff(t) for x, y in zip(states, ys, strict=True))
            parts.append(lag.diff(p) * integral(echo, T - lag))
        rows[sympy.Derivative(J, p)] = sympy.Add(*parts)
    return Formulas(rows, T, letter)
