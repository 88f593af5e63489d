"""Where to look: the bounds on the parameters, and random starts inside them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from .problem import Problem

ROOM = 20  # our own bounds lie this many typical sizes from zero


def typical_sizes(problem: Problem) -> np.ndarray:
    """The size of each parameter that makes the terms of the equation comparable.

    In x' = r x (1 - a x(t - τ)), that gives r = 1 / pace, a = 1 / |x| and τ = pace, whatever the
    units. Each balance is linear in the logarithms; the starting values settle what is left open.
    """
    equation, known = problem.equation, problem.sizes
    names = [*problem.names, *equation.states, *equation.inputs, "time "]
    basis = dict(zip(names, np.eye(len(names)), strict=True))
    time, balances = basis["time "], []

    def size(e: sympy.Expr) -> np.ndarray:
        parts = [size(part) for part in e.args]
        if isinstance(e, AppliedUndef):
            balances.append(parts[0] - time)
            return basis[e.func.__name__]
        if e.is_Symbol:
            return time if e == equation.t else basis[e.name]
        if e.is_Mul:
            return np.sum(parts, axis=0)
        if e.is_Pow and e.exp.is_Number:
            return parts[0] * float(e.exp)
        if e.is_Add or e.is_Relational or isinstance(e, sympy.Max | sympy.Min | sympy.Abs):
            parts = [part for part, term in zip(parts, e.args, strict=True) if term != 0]
            balances.extend(part - parts[0] for part in parts)
            return parts[0]
        if isinstance(e, sympy.Piecewise):
            return next((size(piece.expr) for piece in e.args if piece.expr != 0), 0 * time)
        if (e.is_Pow or e.is_Function) and not isinstance(e, sympy.Heaviside | sympy.sign):
            balances.extend(parts)
        return 0 * time

    for state, rate in zip(equation.states, equation.rhs, strict=True):
        balances.append(size(rate) - basis[state] + time)
    balances.extend(basis[name] - basis[state] for name, state in problem.ties.items())
    starts = dict(zip(problem.names, np.abs(problem.values), strict=True))
    known = {**known, "time ": problem.pace}
    pull = np.array([100.0 if name in known else 0.01 for name in names])
    pull[np.setdiff1d(np.arange(len(starts)), problem.free)] = 100.0
    goal = np.log([known.get(name, starts.get(name)) or 1.0 for name in names]) * pull
    rows = np.vstack([np.diag(pull), *balances])
    return np.exp(np.linalg.lstsq(rows, np.append(goal, np.zeros(len(balances))))[0][problem.free])


class Box:
    """Bounds on the Q free parameters. Sides that the user left open are ours, and may widen."""

    def __init__(self, problem: Problem, bounds: Mapping[str, Any]) -> None:
        names = [problem.names[i] for i in problem.free]
        given = np.array([_pair(name, bounds.get(name), problem) for name in names]).T
        self.ours = np.isinf(given)
        self.lag = np.isin(names, problem.lag_names)
        self.delays = np.flatnonzero(np.isin(names, problem.equation.delay_parameters))
        self.anchored = np.isin(names, list(problem.anchors))
        self.typical, self.span = typical_sizes(problem), problem.span
        start = np.array([problem.anchors.get(n, problem.values[problem.index[n]]) for n in names])
        far = np.max([np.abs(start), self.typical, *np.where(self.ours, 0, np.abs(given))], axis=0)
        self.low = np.where(self.ours[0], np.where(self.lag, 0, -ROOM * far), given[0])
        longest = np.maximum(problem.longest_lag, 2 * self.low)
        self.high = np.where(self.ours[1], np.where(self.lag, longest, ROOM * far), given[1])
        self.start = np.clip(start, self.low, self.high)
        self.open = self.ours.any(axis=0) & ~self.lag
        small = np.minimum(np.where(start == 0, np.inf, np.abs(start)), self.typical)
        small = np.minimum(small, np.maximum(-self.low, self.high) / 4)
        self.unit = np.maximum(small / np.where(self.lag | self.anchored, 2, 5), self.low)

    def squash(self, z: np.ndarray) -> np.ndarray:
        """Coordinates that are linear near zero, and logarithmic beyond `unit`."""
        return np.arcsinh(z / self.unit)

    def unsquash(self, u: np.ndarray) -> np.ndarray:
        """The inverse of `squash`, kept inside the bounds."""
        return np.clip(self.unit * np.sinh(u), self.low, self.high)

    def band(self, z: np.ndarray, q: int, count: int) -> np.ndarray:
        """In which of `count` ranges parameter q of each member lies."""
        low, high = self.squash(self.low)[q], self.squash(self.high)[q]
        return np.minimum((self.squash(z)[:, q] - low) / (high - low) * count, count - 1).astype(
            int
        )

    def draw(self, rng: np.random.Generator, count: int, effort: int) -> np.ndarray:
        """Starts of shape (count, Q). Greater effort strays further from the starting values."""
        shape = (count, len(self.low))
        strata = (np.argsort(rng.random(shape), axis=0) + rng.random(shape)) / count
        low, high = self.squash(self.low), self.squash(self.high)
        even = self.low + strata * (self.high - self.low)
        z = np.where(rng.random(shape) < 0.35, even, self.unsquash(low + strata * (high - low)))

        trust = rng.random(shape) < rng.choice([0.0, 0.5, 1.0], (count, 1))
        near = np.where(trust & (self.start != 0), np.abs(self.start), self.typical)
        near = near * np.exp(rng.normal(0, 0.8 + 0.3 * np.log2(effort), shape))
        flip = rng.random(shape) < np.where(self.start == 0, 0.5, 0.15 if effort == 1 else 0.3)
        near = np.where(flip ^ (self.start < 0), -near, near)
        near = np.where((near < self.low) | (near > self.high), -near, near)
        inside = (self.low < near) & (near < self.high)
        z = np.where(inside & (self.open | (rng.random(shape) < 0.15)), near, z)
        return np.where(rng.random(shape) < np.where(self.anchored, 0.5, 0.05), self.start, z)

    def touched(self, z: np.ndarray) -> np.ndarray:
        """Whether each estimate sits on its lower and on its upper bound, shape (2, Q)."""
        edges = self.squash(np.array([self.low, self.high]))
        return np.abs(self.squash(z) - edges) < 1e-4 * np.minimum(edges[1] - edges[0], 1)

    def widen(self, z: np.ndarray) -> bool:
        """Move those of our own bounds that z sits on, and say whether there were any."""
        low, high = self.touched(z) & self.ours
        high |= self.ours[1] & self.lag & (z > 0.7 * self.high)  # leave room for its interval
        low, high = low & ~self.lag, high & ~(self.lag & (self.high >= self.span))
        self.low = np.where(low, ROOM * self.low, self.low)
        wider = np.where(self.lag, np.minimum(2 * self.high, self.span), ROOM * self.high)
        self.high = np.where(high, wider, self.high)
        return bool(low.any() or high.any())


def _pair(name: str, bound: Any, problem: Problem) -> tuple[float, float]:
    """One parameter's bounds as numbers, infinite where they are left open."""
    try:
        low, high = (None, None) if bound is None else bound
        clock = problem.records[0].clock
        low = -np.inf if low is None else float(clock(low))
        high = np.inf if high is None else float(clock(high))
    except (TypeError, ValueError):
        raise ValueError(f"the bounds on {name} are {bound!r}; give a pair (low, high)") from None
    if not low < high:
        raise ValueError(
            f"the bounds on {name} are ({low:g}, {high:g}), but the lower must be below the "
            f"upper: swap them if they are reversed, or hold {name} with fixed=[{name!r}]"
        )
    if name in problem.lag_names and (high <= 0 or -np.inf < low < 0):
        raise ValueError(f"the bounds on {name} are {bound}, but a delay cannot be negative")
    return low, high
