"""Bounds on the parameters: the user's, and ours for the sides that they left open."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from nddekit.checks import require_known
from nddekit.models.cases import Cases
from nddekit.models.distributed import Distributed, FiniteIntegral, GammaAverage, Lag

from .data import Clock
from .moments import as_moment, moments
from .setup import Setup
from .unknowns import Parameter, Parameters

ROOM = 20  # our own bounds lie this many typical sizes from zero
CLEARANCE = 4  # and at least this many times as far as any plausible estimate
CROWDED = 0.7  # a delay past this share of our bound has no room for its interval
# In the balance of terms, the weights of a size that was measured and of a starting value.
FIRM, LOOSE = 100.0, 0.01
# The shape of a gamma kernel: from lags that scatter by three times their mean, to 1% of it.
LEAST_SHAPE, USUAL_SHAPE, MOST_SHAPE = 0.1, 5.0, 1e4


def bounded(setup: Setup, bounds: Mapping[str, Any]) -> Setup:
    """The same setup, in which every free parameter has finite bounds and a typical size."""
    if not isinstance(bounds, Mapping):
        raise TypeError(f"bounds is {bounds!r:.60}; give them by name, as in {{'tau': (0, 5)}}")
    for name in bounds:
        require_known(name, setup.parameters.aliases, "parameter to bound")
    typical = typical_sizes(setup)
    timing = moments(setup)
    clock = setup.records[0].clock
    members = []
    for parameter in setup.parameters:
        if parameter.free:
            given = next((bounds[name] for name in parameter.aliases if name in bounds), None)
            low, high = _pair(parameter, given, clock)
            parameter = replace(parameter, low=low, high=high, typical=typical[parameter.symbol])
            if parameter.symbol in timing and not (parameter.delay or parameter.shape):
                parameter = as_moment(parameter, *timing[parameter.symbol])
            parameter = _closed(parameter, setup.longest_lag)
        members.append(parameter)
    return replace(setup, parameters=Parameters(tuple(members)))


def _pair(parameter: Parameter, bound: Any, clock: Clock) -> tuple[float, float]:
    """The user's bounds as numbers, infinite where they are left open."""
    name = parameter.name
    try:
        low, high = (None, None) if bound is None else bound
        low = -np.inf if low is None else float(clock(low))
        high = np.inf if high is None else float(clock(high))
    except (TypeError, ValueError):
        raise ValueError(f"the bounds on {name} are {bound!r}; give a pair (low, high)") from None
    if not low < high:
        raise ValueError(
            f"the bounds on {name} are ({low:g}, {high:g}), but the lower must be below the "
            f"upper: swap them if they are reversed, or hold {name} with fixed=[{name!r}]"
        )
    if parameter.lag and (high <= 0 or -np.inf < low < 0):
        raise ValueError(f"the bounds on {name} are {bound}, but a delay cannot be negative")
    if parameter.shape and (high <= 0 or -np.inf < low < 0):
        raise ValueError(f"the bounds on {name} are {bound}, but a kernel's shape is positive")
    return (-np.inf if parameter.shape and low == 0 else low), high


def _closed(parameter: Parameter, longest_lag: float) -> Parameter:
    """With a bound of our own on each open side, and a unit for the search."""
    low, high = parameter.low, parameter.high
    chosen = (low == -np.inf, high == np.inf)
    if parameter.shape:
        low = min(LEAST_SHAPE, high / ROOM) if chosen[0] else low
        high = max(MOST_SHAPE, low * ROOM) if chosen[1] else high
        value = float(np.clip(parameter.value, low, high))
        closed = replace(parameter, value=value, low=low, high=high, chosen=chosen)
        return replace(closed, typical=USUAL_SHAPE, unit=low)
    sizes = [parameter.value, parameter.typical, low, high, *parameter.moment]
    far = ROOM * max(abs(size) for size in sizes if np.isfinite(size))
    if chosen[0]:
        low = 0.0 if parameter.lag else -far
    if chosen[1]:
        high = max(longest_lag, 2 * low) if parameter.lag else far

    # The unit lies a little below the least size that the parameter is likely to have. Rates are
    # known less well than times and measured values, and get more room.
    least = min(abs(parameter.value) or np.inf, parameter.typical, max(-low, high) / 4)
    unit = max(least / (2 if parameter.lag or parameter.measured else 5), low)
    value = float(np.clip(parameter.value, low, high))
    return replace(parameter, value=value, low=low, high=high, chosen=chosen, unit=unit)


def widened(setup: Setup, trials: np.ndarray) -> Setup | None:
    """With more room wherever the first of some equally good trials sits on a bound of ours.

    A delay gets none while a shorter one fits as well. None if nothing needs room.
    """
    wider = {}
    at_low, at_high = setup.box.touched(trials[0]) & setup.box.chosen
    for q, parameter in enumerate(setup.parameters.free):
        if parameter.lag:
            crowded = parameter.chosen[1] and trials[:, q].min() > CROWDED * parameter.high
            if crowded and parameter.high < setup.span:
                wider[parameter] = replace(parameter, high=min(2 * parameter.high, setup.span))
        elif parameter.shape:
            continue
        elif at_low[q]:
            wider[parameter] = replace(parameter, low=ROOM * parameter.low)
        elif at_high[q]:
            wider[parameter] = replace(parameter, high=ROOM * parameter.high)
    return _replacing(setup, wider)


def roomier(setup: Setup, trials: np.ndarray) -> Setup | None:
    """With our own bounds well clear of these trials, to leave room for their intervals."""
    wider = {}
    for parameter, values in zip(setup.parameters.free, CLEARANCE * trials.T, strict=True):
        low = min(parameter.low, values.min()) if parameter.chosen[0] else parameter.low
        high = max(parameter.high, values.max()) if parameter.chosen[1] else parameter.high
        moved = (low, high) != (parameter.low, parameter.high)
        if moved and not (parameter.lag or parameter.shape):
            wider[parameter] = replace(parameter, low=float(low), high=float(high))
    return _replacing(setup, wider)


def _replacing(setup: Setup, new: dict[Parameter, Parameter]) -> Setup | None:
    if not new:
        return None
    return replace(setup, parameters=Parameters(tuple(new.get(p, p) for p in setup.parameters)))


def typical_sizes(setup: Setup) -> dict[str, float]:
    """The size of each symbol that makes the terms of the equation comparable.

    In x' = r x (1 - a x(t - τ)), that gives r = 1 / pace, a = 1 / |x| and τ = pace, whatever the
    units. Each balance is linear in the logarithms; the starting values settle what is left open.
    """
    equation = setup.equation
    time = equation.t.name
    balance = _Balance([*setup.parameters.index, *equation.states, *equation.inputs], time)
    for state, rate in zip(equation.states, equation.rhs, strict=True):
        balance.require(balance.size(rate), balance.of[state] - balance.of[time])
    for history in setup.histories:
        for state, level in history.levels(equation.states) if history else ():
            balance.require(balance.size(level), balance.of[state])
    for lookback in setup.observer.delays.lookbacks:
        balance.require(balance.size(lookback), balance.of[time])

    starts = {p.symbol: abs(p.value) for p in setup.parameters}
    known = {p.symbol: abs(p.value) for p in setup.parameters if not p.free}
    known |= {**setup.sizes, time: setup.pace}
    return balance.solve(known, starts)


class _Balance:
    """Linear equations in the logarithms of the sizes of some named quantities."""

    def __init__(self, names: Iterable[str], time: str) -> None:
        self.names = list(dict.fromkeys([*names, time]))
        self.of = dict(zip(self.names, np.eye(len(self.names)), strict=True))
        self.time = self.of[time]
        self.one = np.zeros(len(self.names))
        self.rows: list[np.ndarray] = []

    def require(self, size: np.ndarray, other: np.ndarray) -> None:
        self.rows.append(size - other)

    def size(self, e: sympy.Basic) -> np.ndarray:
        """The powers of the named quantities in e. Sums and arguments add their balances."""
        parts = [self.size(part) for part in e.args]
        if isinstance(e, AppliedUndef):
            self.require(parts[0], self.time)
            return self.of.get(e.func.__name__, self.one)
        if isinstance(e, Distributed):
            body, _, first, second = parts
            lengths = e.args[2:3] if isinstance(e, GammaAverage) else e.args[2:]
            for size, length in zip((first, second), lengths, strict=False):
                self.require(size if length != 0 else self.time, self.time)
            return body + self.time * isinstance(e, FiniteIntegral)
        if isinstance(e, Lag):
            return self.time
        if e.is_Symbol:
            return self.of.get(e.name, self.one)
        if e.is_Mul:
            return np.sum(parts, axis=0)
        if e.is_Pow and e.exp.is_Number:
            return parts[0] * float(e.exp)
        if e.is_Add or e.is_Relational or isinstance(e, sympy.Max | sympy.Min | sympy.Abs):
            terms = [part for part, term in zip(parts, e.args, strict=True) if term != 0]
            for term in terms:
                self.require(term, terms[0])
            return terms[0]
        if isinstance(e, sympy.Piecewise | Cases):
            return next((self.size(piece.expr) for piece in e.args if piece.expr != 0), self.one)
        if (e.is_Pow or e.is_Function) and not isinstance(e, sympy.Heaviside | sympy.sign):
            for argument in parts:  # as in exp(a x), whose argument is about 1
                self.require(argument, self.one)
        return self.one

    def solve(self, known: dict[str, float], starts: dict[str, float]) -> dict[str, float]:
        pull = np.array([FIRM if name in known else LOOSE for name in self.names])
        goal = np.log([known.get(name, starts.get(name)) or 1.0 for name in self.names])
        matrix = np.vstack([np.diag(pull), *self.rows])
        logs = np.linalg.lstsq(matrix, np.append(pull * goal, np.zeros(len(self.rows))))[0]
        return dict(zip(self.names, np.exp(logs).tolist(), strict=True))
