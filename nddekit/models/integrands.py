"""A distributed delay's integrand as an equation of its own, whose "time" is the variable v.

All that does not depend on v is worked out once for each integral, and handed in as a parameter.
"""

import sympy
from sympy.codegen.cfunctions import log1p
from sympy.core.function import Application, AppliedUndef
from sympy.core.relational import Relational

from .distributed import Distributed, GammaAverage, Lag
from .impulses import Event
from .neutral import Slope
from .rewriting import DERIVED, SMOOTH
from .tracing import Traced, symbol, symbols_in

V = sympy.Symbol("the lag's variable", real=True)


class Convolution:
    """Gamma averages of smooth functions of one source's past, x(t - dead - s), with one kernel.

    They need no integrand. Each has one column of a row of z.
    """

    def __init__(self, first: GammaAverage, source: str) -> None:
        self.first = first
        self.source = source
        self.reading = first.readings(sympy.S.Zero)[0]
        self.terms: list[Distributed] = []
        self.arguments = first.bounded_shape, first.mean

    @property
    def linear(self) -> bool:
        """Whether each function is the past itself."""
        return all(isinstance(term.body, AppliedUndef) for term in self.terms)


def convolved(e: sympy.Expr, term: GammaAverage, traced: Traced) -> sympy.Expr | None:
    """The term's average of e, as sums and multiples of terms for a `Convolution`, if it can be."""
    if not e.has(term.lag):
        return e
    if e.is_Add:
        parts = [convolved(part, term, traced) for part in e.args]
        return None if None in parts else sympy.Add(*parts)
    factor, rest = e.as_independent(term.lag, as_Add=False)
    if factor == 1:
        factor, rest, term = _with_survival(e, term)
    if rest != e:
        inner = convolved(rest, term, traced)
        return None if inner is None else factor * inner
    return term.func(e, *term.args[1:]) if _is_pointwise(e, term.lag, traced) else None


def _with_survival(
    e: sympy.Expr, term: GammaAverage
) -> tuple[sympy.Expr, sympy.Expr, GammaAverage]:
    """A gamma kernel times exp(-μ s) is a multiple of a shorter one.

    Return that multiple, the rest of e, and a term with the new kernel.
    """
    for factor in sympy.Mul.make_args(e):
        if not isinstance(factor, sympy.exp):
            continue
        constant, rest = sympy.expand_mul(factor.exp).as_independent(term.lag, as_Add=True)
        rate = -rest.coeff(term.lag)
        linear = sympy.expand_mul(rest + rate * term.lag) == 0 and not rate.has(term.lag)
        if linear and not rate.could_extract_minus_sign():
            loss = rate * term.mean / term.bounded_shape
            survivors = sympy.exp(constant - term.bounded_shape * log1p(loss))
            shorter = term.func(term.body, term.lag, term.mean / (1 + loss), term.shape)
            return survivors, e / factor, shorter
    return sympy.S.One, e, term


def _is_pointwise(e: sympy.Expr, lag: Lag, traced: Traced) -> bool:
    """Whether e is a smooth function of parameters and of one source at one time, t - dead - s."""
    calls = e.atoms(AppliedUndef)
    sources = {call.name if call.name in traced.inputs else None for call in calls}
    times = {call.args for call in calls}
    if len(sources) != 1 or len(times) != 1:
        return False
    dead = sympy.expand_mul(traced.t - lag - times.pop()[0])
    outside = e.xreplace({call: sympy.Dummy() for call in calls})
    names = {type(part).__name__ for part in e.atoms(Application) - calls}
    smooth = names <= {*SMOOTH, *DERIVED} and not e.has(Slope, Relational)
    return smooth and not sympy.Tuple(dead, outside).has(traced.t, lag, AppliedUndef)


class Integrand:
    """Terms that share a kernel, and so their nodes. Each has one column of a row of z.

    Attributes
    ----------
    arguments
        For each expression that is free of v, its parameter. A gamma kernel's shape is the first.
    """

    def __init__(self, first: Distributed) -> None:
        self.first = first
        self.endless = isinstance(first, GammaAverage)
        self.terms: list[Distributed] = []
        self.columns: list[sympy.Expr] = []
        self.arguments: dict[sympy.Basic, sympy.Symbol] = {}
        if isinstance(first, GammaAverage):
            self._parameter(first.bounded_shape)

    def add(self, term: Distributed) -> None:
        """Give the term the next column."""
        if term.body.has(Event):
            raise ValueError(
                f"{term} holds an event. Let the event make a state jump, and average that state."
            )
        self.terms.append(term)
        self.columns.append(self._in_parameters(term.integrand(V)))

    def traced(self, equation: Traced) -> Traced:
        """As an equation with the same states and inputs."""
        idle = [sympy.S.Zero] * (len(equation.states) - len(self.columns))
        names = tuple(parameter.name for parameter in self.arguments.values())
        return equation._replace(t=V, parameters=names, rhs=(*self.columns, *idle))

    def _parameter(self, e: sympy.Basic) -> sympy.Symbol:
        name = e.name if e.is_Symbol else f"(part {len(self.arguments)})"
        return self.arguments.setdefault(e, symbol(name))

    def _in_parameters(self, e: sympy.Basic) -> sympy.Basic:
        if e == V or not symbols_in(e):
            return e
        if V not in symbols_in(e) and isinstance(e, sympy.Expr):
            return self._parameter(e)
        parts = e.args
        if e.is_Add or e.is_Mul:
            constant = e.func(*(part for part in parts if V not in symbols_in(part)))
            parts = (constant, *(part for part in parts if V in symbols_in(part)))
        elif V not in symbols_in(e) and e.is_Relational:  # its switch is the equation's own
            return self._parameter(e) > sympy.S.Half
        return e.func(*map(self._in_parameters, parts))
