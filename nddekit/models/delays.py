"""Which parameters are delays. Fitting, training, stability and the widgets all ask here."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import sympy
from sympy.core.function import AppliedUndef

from nddekit.backends.compiled.integrals import gamma_spread

from .distributed import Distributed, GammaAverage, Lag
from .tracing import parts_of


class Delays(NamedTuple):
    """The delays of some expressions. Parameters are named in the order in which they were given.

    Attributes
    ----------
    lookbacks
        How far back each delayed state or input is read. A distributed delay has one at each end
        of its range, or for a gamma kernel at its mean.
    parameters
        The delay parameters: those that appear in a lookback, as a, b and q do in x(t - a - b)
        and x(q t).
    durations
        Those of them that are lengths of time, and so are never negative: the positive terms of a
        lookback that holds no plain number. These are a and b, but not the c of x(t - 1 - c),
        which may correct the 1 either way.
    """

    lookbacks: list[sympy.Expr]
    parameters: tuple[str, ...]
    durations: tuple[str, ...]


def find_delays(
    expressions: Iterable[sympy.Expr], t: sympy.Symbol, symbols: Mapping[str, sympy.Symbol]
) -> Delays:
    """Read the delays off expressions in the time t and the parameters' symbols.

    >>> t, a, b, c = sympy.symbols("t a b c")
    >>> x = sympy.Function("x")
    >>> find_delays([x(t - a - b), x(t - 1 - c)], t, {"a": a, "b": b, "c": c})
    Delays(lookbacks=[a + b, c + 1], parameters=('a', 'b', 'c'), durations=('a', 'b'))
    """
    expressions = list(expressions)
    calls = parts_of(expressions, AppliedUndef)
    if terms := parts_of(expressions, Distributed):
        marks = [e for term in terms for lag in term.delays for e in term.readings(lag)]
        calls = {call for call in calls | parts_of(marks, AppliedUndef) if not call.has(Lag)}
    lookbacks = sorted({t - call.args[0] for call in calls} - {0}, key=sympy.default_sort_key)
    present = sympy.Tuple(*lookbacks).free_symbols
    positive = set()
    for lookback in lookbacks:
        terms = lookback.as_coefficients_dict()
        if not terms.get(sympy.S.One):
            positive |= {term for term, factor in terms.items() if factor > 0}
    return Delays(
        lookbacks,
        parameters=tuple(name for name, s in symbols.items() if s in present),
        durations=tuple(name for name, s in symbols.items() if s in positive),
    )


def tails(terms: Iterable[Distributed], t: sympy.Symbol, rtol: float) -> list[sympy.Expr]:
    """The lookbacks at the far ends of any gamma kernels, as a solve with this rtol cuts them."""
    gammas = [term for term in terms if isinstance(term, GammaAverage)]
    ends = [e for g in gammas for e in g.readings(g.mean * (1 + gamma_spread(g.shape, rtol)))]
    return find_delays(ends, t, {}).lookbacks
