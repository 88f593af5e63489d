"""Which states may be let go once they have decayed; see `nddekit.engine.fading`.

A state is *fading* if a tiny error in it stays tiny. Two things make sure of that.

- Its rate is linear in the states, with constant coefficients, and any forcing. So no change of
  circumstances can turn its decay into growth.
- Every term that reads it is smooth at 0, and is multiplied by nothing that might grow.
"""

import sympy

from nddekit.engine.fading import FADING, FED, PLAIN

from .integrands import Convolution
from .lowering import PARAMETER_ROW, STATE, Lowered, T
from .tracing import symbols_in

ENTIRE = (sympy.Add, sympy.Mul, sympy.exp, sympy.sin, sympy.cos, sympy.tanh)


def fading_roles(lowered: Lowered) -> list[int]:
    """The role of each state, or an empty list if none is fading."""
    reads = _Reads(lowered)
    fading = {i for i, rate in enumerate(lowered.rhs) if reads.is_linear(rate)}
    if fading:
        fading -= reads.delicate_states()
    if not fading:
        return []
    fed = {i for i, rate in enumerate(lowered.rhs) if reads.states_in(rate) & fading}
    return [FADING if i in fading else FED if i in fed else PLAIN for i in range(len(lowered.rhs))]


class _Reads:
    """How the expressions of an equation read its states."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered = lowered
        self.moving = {T} | {s for s, (row, _) in lowered.places.items() if row != PARAMETER_ROW}
        rows = {0, *lowered.lags}
        for row, part in lowered.integrands.items():
            if isinstance(part, Convolution) and part.source == STATE:
                rows.add(row)
        self.state = {s: column for s, (row, column) in lowered.places.items() if row in rows}
        self.integrals = {s for s, (row, _) in lowered.places.items() if row in lowered.inner}

    def states_in(self, e: sympy.Basic) -> set[int]:
        return {self.state[s] for s in symbols_in(e) if s in self.state}

    def moving_factors(self, e: sympy.Expr) -> list[sympy.Expr]:
        return [factor for factor in e.args if not self.moving.isdisjoint(symbols_in(factor))]

    def is_linear(self, e: sympy.Expr) -> bool:
        """Whether e is a sum of forcings, and of states with constant coefficients."""
        if e in self.state or (not self.states_in(e) and self.integrals.isdisjoint(symbols_in(e))):
            return True
        if e.is_Add or (e.is_Mul and len(self.moving_factors(e)) == 1):
            return all(map(self.is_linear, e.args))
        return False

    def delicate_states(self) -> set[int]:
        """The states on whose tiny values something may depend."""
        lowered = self.lowered
        found: set[int] = set()
        for i, rate in enumerate(lowered.rhs):
            found |= self.delicate_in(rate, i)
        for row, lookup in enumerate(lowered.lookups, start=1):
            found |= self.states_in(lookup.time)
            if lookup.varying:
                found |= {i for s, i in self.state.items() if lowered.places[s][0] == row}
        for part in lowered.integrands.values():
            found |= self.states_in(lowered.arguments_of(part))
        for inner in lowered.inner.values():
            found |= {column for row, column in inner.places.values() if row in inner.lags}
        return found

    def delicate_in(self, e: sympy.Expr, reader: int) -> set[int]:
        """Those in a part of the reader's rate. As a factor, the reader itself does no harm."""
        moving = self.moving & symbols_in(e)
        if len(moving) == 1 and self.is_smooth(e, *moving):
            return set()
        if e.is_Add:
            return set().union(*(self.delicate_in(term, reader) for term in e.args))
        if e.is_Mul:
            factors = self.moving_factors(e)
            others = [f for f in factors if self.lowered.places.get(f) != (0, reader)]
            if len(self.moving & symbols_in(sympy.Tuple(*others))) == 1 or len(others) == 1:
                return set().union(*(self.delicate_in(factor, reader) for factor in others))
        return self.states_in(e)

    def is_smooth(self, e: sympy.Expr, x: sympy.Symbol) -> bool:
        """Whether e is smooth at x = 0, as x / (K + x) is."""
        if e == x or x not in symbols_in(e):
            return True
        if e.is_Pow and e.exp.is_Integer:
            return self.is_smooth(e.base, x) and (e.exp > 0 or e.base.xreplace({x: 0}) != 0)
        return isinstance(e, ENTIRE) and all(self.is_smooth(part, x) for part in e.args)
