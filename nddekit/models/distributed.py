"""Distributed delays, as they are written: `average` with its kernels, and SymPy's `Integral`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
from sympy.codegen.cfunctions import expm1
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational

from .cases import kept_in_place
from .elementwise import as_number
from .neutral import Slope
from .notation import as_written
from .rewriting import Select, UnitStep
from .symbolic import each

SMOOTHED = 99  # levels that a breakpoint gains in passing the middle of a kernel: it leaves none
SHARPEST = 1e12  # a larger shape counts as this one, whose lags lie within a millionth of the mean
NARROW = 100  # a larger shape makes a hump that is narrower than a step may be
HUMP_WIDTH = 7  # standard deviations to each side of the mean
STIRLING = 50  # from this shape on, his series is exact, and loggamma would cancel
_JUMPS = (Relational, sympy.Heaviside, sympy.sign, sympy.floor, sympy.ceiling, sympy.Mod)


class Gamma(NamedTuple):
    """Lags with a gamma distribution, for `average`.

    Their standard deviation is mean / √shape. The shape 1 is a memory that fades exponentially, a
    whole number n is a chain of n compartments, and a large shape is nearly a sharp delay.
    """

    mean: Any
    shape: Any


class Uniform(NamedTuple):
    """Lags that are spread evenly from `low` to `high`, for `average`."""

    low: Any
    high: Any


class Lag(sympy.Symbol):
    """The variable that a distributed delay runs over. It is no parameter, whatever its name."""


class Distributed(sympy.Function):
    """A term (body, lag, and two numbers of a kernel), which is a factor times ∫ g(v) dv."""

    is_real = True

    @property
    def body(self) -> sympy.Expr:
        """What is averaged."""
        return self.args[0]

    @property
    def lag(self) -> Lag:
        """The symbol that it is averaged over."""
        return self.args[1]

    def at(self, lag: sympy.Expr) -> sympy.Expr:
        """The body at one lag."""
        return self.body.xreplace({self.lag: lag})

    def readings(self, lag: sympy.Expr) -> list[sympy.Expr]:
        """The values, slopes and switches that the body reads at one lag."""
        found = [e for e in self.body.atoms(AppliedUndef, Slope, *_JUMPS) if e.has(self.lag)]
        return [e.xreplace({self.lag: lag}) for e in sorted(found, key=sympy.default_sort_key)]

    def forcings(self, lag: sympy.Expr) -> list[sympy.Expr]:
        """The body's functions that read no state or input, at one lag."""
        parts = self.body.atoms(sympy.Function, sympy.Pow)
        found = {e.xreplace({self.lag: lag}) for e in parts if not e.has(AppliedUndef)}
        finite = (e for e in found if not e.has(sympy.zoo, sympy.nan, sympy.oo, -sympy.oo, sympy.I))
        return sorted(finite, key=sympy.default_sort_key)

    @property
    def delays(self) -> list[sympy.Expr]:
        """The lags that a user would call its delays."""
        return list(self.args[2:])

    @property
    def landmarks(self) -> list[tuple[sympy.Expr, int]]:
        """The lags at which steps heed the past, each with the levels that a breakpoint gains."""
        return [(end, 1) for end in self.delays]

    @property
    def factor(self) -> sympy.Expr:
        """What multiplies the integral."""
        return sympy.S.One

    def integrand(self, v: sympy.Symbol) -> sympy.Expr:
        """g(v), for v from 0 to 1."""
        low, high = self.args[2:]
        return self.at(low + (high - low) * v)

    def __str__(self) -> str:
        return as_written(self)

    def _sympystr(self, printer: Any) -> str:
        body, lag, first, second = map(printer.doprint, self.args)
        return f"average(lambda {lag}: {body}, {self._kernel}({first}, {second}))"

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        body, lag, first, second = map(printer._print, self.args)
        kernel = rf"{lag} \sim \mathrm{{{self._kernel}}}\left({first},\, {second}\right)"
        text = rf"\left\langle {body} \right\rangle_{{{kernel}}}"
        return text if exp is None else f"{text}^{{{exp}}}"

    @property
    def _kernel(self) -> str:
        return type(self).__name__.removesuffix("Average")


class UniformAverage(Distributed):
    """The average over `Uniform` lags."""


class GammaAverage(Distributed):
    """The average over `Gamma` lags. Here v is log(lag / mean), and runs over all numbers.

    In v the kernel is a smooth hump of height 1, even where its density in the lag is infinite.
    """

    @property
    def mean(self) -> sympy.Expr:
        """The kernel's."""
        return self.args[2]

    @property
    def shape(self) -> sympy.Expr:
        """The kernel's."""
        return self.args[3]

    @property
    def bounded_shape(self) -> sympy.Expr:
        """The shape that is computed with."""
        return _above(self.shape, SHARPEST, sympy.Float(SHARPEST), self.shape)

    @property
    def delays(self) -> list[sympy.Expr]:
        return [sympy.S.Zero, self.mean]

    @property
    def landmarks(self) -> list[tuple[sympy.Expr, int]]:
        """The lag 0 and the mean. A narrow hump needs steps of its own, so its sides count too."""
        k = self.bounded_shape
        width = _above(k, NARROW, HUMP_WIDTH / sympy.sqrt(k), sympy.S.Zero)
        hump = [(self.mean * (1 + side * width), SMOOTHED) for side in (0, -1, 1)]
        return [(sympy.S.Zero, 1), *hump]

    @property
    def factor(self) -> sympy.Expr:
        k = self.bounded_shape
        small = sympy.exp(k * (sympy.log(k) - 1) - sympy.loggamma(k, evaluate=False))
        series = 1 / (12 * k) - 1 / (360 * k**3) + 1 / (1260 * k**5)
        large = sympy.sqrt(k / (2 * sympy.pi)) * sympy.exp(-series)
        return _above(k, STIRLING, large, small)

    def integrand(self, v: sympy.Symbol) -> sympy.Expr:
        weight = sympy.exp(self.bounded_shape * (v - expm1(v)), evaluate=False)
        return weight * self.at(self.mean * sympy.exp(v))


def _above(k: sympy.Expr, limit: float, value: sympy.Expr, other: sympy.Expr) -> sympy.Expr:
    """A choice between two formulas that agree at the limit, and so need no switch."""
    if k.is_number:
        return value if k > limit else other
    return Select(UnitStep(k - limit), value, other)


class FiniteIntegral(Distributed):
    """An integral between two limits."""

    @property
    def factor(self) -> sympy.Expr:
        low, high = self.args[2:]
        return high - low

    def _sympystr(self, printer: Any) -> str:
        return "Integral({}, ({}, {}, {}))".format(*map(printer.doprint, self.args))

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        _, lag, low, high = map(printer._print, self.args)
        body = printer.parenthesize(self.body, sympy.printing.precedence.PRECEDENCE["Add"])
        text = rf"\int_{{{low}}}^{{{high}}} {body}\, d{lag}"
        return text if exp is None else rf"\left({text}\right)^{{{exp}}}"


def average(body: Callable[[Any], Any], kernel: Gamma | Uniform) -> Any:
    """In an equation's body: the mean of body(s) over the lags s of a kernel.

    Parameters
    ----------
    body
        A function of the lag, such as `lambda s: x(t - s)`. It may be nonlinear, and use t, the
        present state, inputs and parameters.
    kernel
        `Gamma(mean, shape)` or `Uniform(low, high)`. For any other, use a `sympy.Integral`.

    Examples
    --------
    >>> import nddekit as nk
    >>> @nk.equation
    ... def window(t, x, far=2.0):
    ...     return -nk.average(lambda s: x(t - s), nk.Uniform(1, far))
    >>> nk.solve(window(), 1.0, [0, 2]).x[-1].round(decimals=6).tolist()
    [-0.833333]
    """
    if not (callable(body) and isinstance(kernel, Gamma | Uniform)):
        raise TypeError(
            "nk.average takes a function of the lag and a kernel, as in "
            f"nk.average(lambda s: x(t - s), nk.Gamma(mean, shape)), but got {body!r:.60} and "
            f"{kernel!r:.60}."
        )
    kind = GammaAverage if isinstance(kernel, Gamma) else UniformAverage
    name = next(iter(inspect.signature(body).parameters), "s")
    lag = sympy.Dummy(name, real=True)

    def one(value: object, *numbers: object) -> sympy.Expr:
        term = as_number(value)
        return _bound(kind, term, lag, *map(as_number, numbers)) if term.has(lag) else term

    return each(one, body(lag), *kernel)


def with_integrals(rate: sympy.Expr) -> sympy.Expr:
    """The same rate, with a `FiniteIntegral` for each of SymPy's."""

    def finite(e: sympy.Integral) -> sympy.Expr:
        if len(e.limits) > 1 or len(e.limits[0]) != 3:
            raise ValueError(
                f"{e} must have one variable with two limits, as in "
                "sympy.Integral(x(t - s), (s, 0, tau))."
            )
        return _bound(FiniteIntegral, e.function, *e.limits[0])

    return rate.replace(lambda e: isinstance(e, sympy.Integral), finite)


def _bound(
    kind: type[Distributed], body: sympy.Expr, variable: sympy.Symbol, *numbers: sympy.Expr
) -> Distributed:
    """A checked term, in which the variable has become a `Lag`."""
    lag = Lag(variable.name, real=True)
    term = kind(kept_in_place(body.xreplace({variable: lag})), lag, *numbers)
    if any(variable in part.free_symbols for part in body.atoms(Distributed, sympy.Integral)):
        raise ValueError(
            f"{term} spreads a distributed delay over a second one. Let the inner one drive a "
            "state of its own, and average that state."
        )
    if any(number.has(sympy.oo, -sympy.oo) for number in numbers):
        raise ValueError(
            f"{term} needs finite numbers. For a memory that fades without end use nk.average "
            "with nk.Gamma, whose shape 1 is an exponential, or end the range where the kernel is "
            "negligible."
        )
    if isinstance(term, GammaAverage) and (term.mean.is_negative or term.shape.is_nonpositive):
        raise ValueError(f"{term} needs a mean of 0 or more, and a positive shape.")
    return term
