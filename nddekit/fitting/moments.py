"""Parameters that say when something happens, such as c in t > c or in exp(-(t - c)²).

Their size says nothing, as the clock may start anywhere. They matter only within the record.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import sympy
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational

from .setup import Setup
from .unknowns import Parameter

# In these, a number beside t is a delay or a phase.
NOT_MOMENTS = AppliedUndef, sympy.sin, sympy.cos, sympy.tan, sympy.Mod
FAR = 10  # records' lengths: a start that lies further off was written for another clock


def moments(setup: Setup) -> dict[str, tuple[float, float]]:
    """For each such symbol, the range of values that put its moment within the records."""
    t = setup.equation.t
    first = min(record.t0 for record in setup.records)
    last = max(record.t[-1] for record in setup.records)
    held = {p.symbol: p.value for p in setup.parameters if not p.free}
    ranges: dict[str, tuple[float, float]] = {}
    for g in _differences(sympy.Tuple(*setup.equation.rhs, *setup.observer.seen)):
        g = g.xreplace({s: sympy.Float(held[s.name]) for s in g.free_symbols if s.name in held})
        symbols = [s for s in g.free_symbols if s.name in setup.parameters.index]
        if len(symbols) != 1 or not g.has(t) or g.has(*NOT_MOMENTS):
            continue
        by_time, by_symbol = g.diff(t), g.diff(symbols[0])
        if by_time.is_Number and by_symbol.is_Number and by_time * by_symbol < 0:
            offset = g.xreplace(dict.fromkeys(g.free_symbols, sympy.S.Zero))
            ends = [float(-(offset + by_time * time) / by_symbol) for time in (first, last)]
            ranges.setdefault(symbols[0].name, (ends[0], ends[1]))
    return ranges


def as_moment(parameter: Parameter, first: float, last: float) -> Parameter:
    """The parameter with that range. A start that is far from it is moved to just beside it."""
    span = last - first
    value = parameter.value
    if not first - FAR * span < value < last + FAR * span:
        value = float(np.clip(value, first - span / 2, last + span / 2))
    return replace(parameter, value=value, moment=(first, last))


def _differences(e: sympy.Basic) -> Iterator[sympy.Expr]:
    """Each sum in e, and the difference of each comparison's sides. The outer ones come first."""
    if isinstance(e, NOT_MOMENTS):
        return
    if isinstance(e, Relational):
        yield e.lhs - e.rhs
    elif e.is_Add:
        yield e
    for part in e.args:
        yield from _differences(part)
