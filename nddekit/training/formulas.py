"""The adjoint equation and the gradients of a user's equation, written out."""

from dataclasses import dataclass

import sympy
from sympy.printing.precedence import PRECEDENCE

from nddekit import textbook
from nddekit.models.equation import Equation, EquationModel
from nddekit.models.typeset import Printer

from .theorem import require_smooth


class _Printer(Printer):
    """Writes derivatives and integrals as the lessons do."""

    def _print_Derivative(self, derivative: sympy.Derivative) -> str:
        of = derivative.expr
        by = self._print(derivative.variables[0])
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
        T = latex(self.end)
        lam = latex(sympy.Symbol(self.letter))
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
    writer = _Writer(equation)
    rows = {lam.diff(equation.t): writer.lam_dot(i) for i, lam in enumerate(writer.lams)}
    for parameter in equation.symbols.values():
        rows[sympy.Derivative(sympy.Symbol("J"), parameter)] = writer.gradient(parameter)
    return Formulas(rows, writer.T, writer.letter)


class _Writer:
    """Works out the terms of Theorem 1 in SymPy, and lets `textbook` put them together."""

    def __init__(self, equation: Equation) -> None:
        # The equation may use our letters itself, such as T for a temperature.
        names = {name.rstrip("_") for name in (*equation.states, *equation.parameters)}
        self.T = sympy.Symbol("t_end" if "T" in names else "T")
        self.letter = "psi" if names & {"lambda", "lamda", "λ"} else "lambda"
        self.t = equation.t

        functions = {call.name: call.func for call in equation.calls}
        self.states = [functions.get(name, sympy.Function(name)) for name in equation.states]
        endings = [f"_{x}" for x in self.states] if len(self.states) > 1 else [""]
        self.lams = [sympy.Function(self.letter + ending)(self.t) for ending in endings]

        # In this form of f, a plain symbol stands for each state now and at each delay.
        rhs, self.xs, delayed = equation.autonomous_form()
        self.delays = list(zip(equation.lags, delayed, strict=True))
        self.meanings = {
            symbol: state(self.t - lag)
            for lag, symbols in [(0, self.xs), *self.delays]
            for state, symbol in zip(self.states, symbols, strict=True)
        }

        # A symbol of a large system is in few of its rows, so we list the pairs (f_i, λ_i) for it.
        self.rows_with: dict[sympy.Symbol, list[tuple[sympy.Expr, sympy.Expr]]] = {}
        for f, lam in zip(rhs, self.lams, strict=True):
            for symbol in f.free_symbols:
                self.rows_with.setdefault(symbol, []).append((f, lam))

    def product(self, symbol: sympy.Symbol, ahead: sympy.Expr = sympy.S.Zero) -> sympy.Expr:
        """(∂f/∂symbol)ᵀ λ, at the time t + ahead."""
        terms = [sympy.factor(f.diff(symbol)) * lam for f, lam in self.rows_with.get(symbol, [])]
        return sympy.Add(*terms).xreplace(self.meanings).xreplace({self.t: self.t + ahead})

    def lam_dot(self, i: int) -> sympy.Expr:
        """Equation 3, for the state i."""
        l_x = sympy.Function(f"ell_{self.states[i]}")(self.t)
        echo = sympy.Add(*(self.product(ys[i], ahead=lag) for lag, ys in self.delays))
        return textbook.equation_3(l_x, self.product(self.xs[i]), echo)

    def gradient(self, parameter: sympy.Symbol) -> sympy.Expr:
        """Equation 4 for a parameter, which may stand in the field, in the delays, or in both."""
        zero = sympy.S.Zero
        for_theta, _, _ = textbook.equation_4(self.product(parameter), zero, zero, zero)
        total = self.integral(for_theta, self.T)
        for lag, ys in self.delays:
            for_tau = zero
            for x, y in zip(self.states, ys, strict=True):
                x_dot = x(self.t).diff(self.t)
                for_tau += textbook.equation_4(zero, zero, self.product(y, ahead=lag), x_dot)[1]
            total += lag.diff(parameter) * self.integral(for_tau, self.T - lag)
        return total

    def integral(self, integrand: sympy.Expr, end: sympy.Expr) -> sympy.Expr:
        """The integral from 0 to `end`, with any minus sign in front of it."""
        if integrand == 0:
            return integrand
        sign = -1 if integrand.could_extract_minus_sign() else 1
        return sign * sympy.Integral(sign * integrand, (self.t, 0, end))
