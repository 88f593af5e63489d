"""The formulas that stability needs, derived once for each equation."""

import functools

import numpy as np
import sympy

from nddekit.models.equation import Equation
from nddekit.models.lowering import PARAMETER_ROW, STAIRCASE, STATE, T
from nddekit.models.rewriting import Floor, Larger, Select, UnitStep
from nddekit.models.vectorised import Vectorised


class SteadyFormulas:
    """An equation as functions of B points at once, which `point` packs.

    A point holds the present state and the state at each lag, which makes K rows of d numbers.
    It also holds each switch, such as a `Heaviside`, so that both its sides can be examined.

    Attributes
    ----------
    f : (B, d)
        The right-hand side.
    lags : (B, K)
        The first is 0.
    coefficients : (P,)
        Which parameters move the equilibria and their Jacobians, as a mere delay does not.
    """

    def __init__(self, equation: Equation) -> None:
        lowered = equation.lowered
        lookups = dict(enumerate(lowered.lookups, start=1))
        delayed = {row: lookup for row, lookup in lookups.items() if lookup.source == STATE}
        switches = {row: lookup for row, lookup in lookups.items() if lookup.switch}
        self.d = len(equation.states)
        self.rows = 1 + len(delayed)
        self.switch_names = [lookup.text for lookup in switches.values()]
        self.varying = [lookup.text for lookup in delayed.values() if lookup.varying]

        lags = [sympy.expand_mul(T - lookup.time) for lookup in delayed.values()]
        sides = [(Floor if s.source == STAIRCASE else UnitStep)(s.time) for s in switches.values()]
        acting = sympy.Tuple(*lowered.rhs, *sides).free_symbols
        self.autonomous = T not in acting and not any(lag.has(T) for lag in lags)
        places = {lowered.places[symbol] for symbol in acting - {T}}
        columns = range(len(equation.parameters))
        self.coefficients = np.array([(PARAMETER_ROW, i) in places for i in columns], dtype=bool)

        # Where each symbol lies among all the states, switches and parameters, laid end to end.
        states = self.rows * self.d
        starts = {row: k * self.d for k, row in enumerate([0, *delayed])}
        starts |= {row: states + j for j, row in enumerate(switches)}
        starts[PARAMETER_ROW] = states + len(switches)
        where = {symbol: starts[row] + column for symbol, (row, column) in lowered.places.items()}
        read = [symbol for symbol in where if where[symbol] < states]
        self._used = list(where.values())
        self._read = [where[symbol] for symbol in read]

        variables = [*where, T]
        self.f = Vectorised(lowered.rhs, variables, by=read)
        sizes = [*variables, *map(_magnitude, variables)]
        self._magnitude = Vectorised(map(_magnitude, lowered.rhs), sizes, by=[])
        self.lags = Vectorised([0, *lags], variables, by=[])
        self.switches = Vectorised(sides, variables, by=[])

    def point(self, states: np.ndarray, switches: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Pack the states (B, K, d), the switches (B, S) and θ (B, P) or (1, P), at the time 0."""
        count = len(states)
        theta = theta if len(theta) == count else theta.repeat(count, axis=0)
        flat = states.reshape(count, self.rows * self.d)
        point = np.zeros((count, len(self._used) + 1))
        point[:, :-1] = np.concatenate([flat, switches, theta], axis=1)[:, self._used]
        return point

    def magnitude(self, point: np.ndarray) -> np.ndarray:
        """The size of the terms of f, which sets its rounding error, shape (B, d)."""
        return self._magnitude(np.concatenate([point, abs(point)], axis=1))

    def A(self, point: np.ndarray) -> np.ndarray:
        """The derivative of f with respect to each row of states, shape (B, K, d, d)."""
        A = np.zeros((len(point), self.d, self.rows * self.d))
        A[:, :, self._read] = self.f.with_slopes(point)[1]
        return A.reshape(len(point), self.d, self.rows, self.d).swapaxes(1, 2)


formulas_of = functools.lru_cache(maxsize=64)(SteadyFormulas)


@sympy.cacheit
def _magnitude(e: sympy.Expr) -> sympy.Expr:
    """The size of the terms that e is made of. Its rounding error is about ε times this."""
    if e.is_Mul and sum(not factor.is_Atom for factor in e.args) > 1:
        # Each factor's error is multiplied by the others as they are, cancellation and all.
        sizes = [_magnitude(u) if u.is_Atom else _absolute(u) for u in e.args]
        others = [sympy.Mul(*sizes[:i], *sizes[i + 1 :]) for i in range(len(sizes))]
        return sympy.Add(*(_magnitude(u) * rest for u, rest in zip(e.args, others, strict=True)))
    if e.is_Add or e.is_Mul:
        return e.func(*map(_magnitude, e.args))
    if isinstance(e, Select):
        switch, a, b = e.args
        return Select(switch, _magnitude(a), _magnitude(b))
    if e.is_Symbol:
        return sympy.Symbol(f"|{e.name}|")
    if not e.args or isinstance(e, UnitStep | Floor | sympy.gamma | sympy.loggamma):
        return _absolute(e)
    # A function passes on the error of its first argument, times its slope.
    if e.is_Pow:
        slope = e.exp * e.base ** (e.exp - 1)
    elif isinstance(e, sympy.tanh):  # SymPy is slow to build it anew around a long sum
        slope = 1 - e**2
    else:
        slope = e.fdiff(1)
    return _absolute(e) + _absolute(slope) * _magnitude(e.args[0])


def _absolute(e: sympy.Expr) -> sympy.Expr:
    return abs(e) if e.is_number else Larger(0, e, -e, evaluate=False)
