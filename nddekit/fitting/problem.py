"""What is to be fitted: parameters, experiments, their segments, and the loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from nddekit.models.equation import Equation

from .data import Record
from .history import Constant, History, Spline
from .observe import Observer

# For each scale: the transform, its slope and its inverse.
SCALES: dict[str, tuple[Callable, Callable, Callable]] = {
    "linear": (np.asarray, np.ones_like, np.asarray),
    "log": (np.log, np.reciprocal, np.exp),
    "log1p": (np.log1p, lambda x: 1 / (1 + x), np.expm1),
}
# For each robust loss, in a = (residual / cutoff)²: the loss, its slope, and the cutoff in
# standard deviations that keeps 95% of the efficiency of least squares on Gaussian noise.
LOSSES: dict[str, tuple[Callable, Callable, float]] = {
    "huber": (lambda a: np.where(a < 1, a, 2 * a**0.5 - 1), lambda a: a.clip(1) ** -0.5, 1.345),
    "cauchy": (np.log1p, lambda a: 1 / (1 + a), 2.385),
}


class Stretch(NamedTuple):
    """Part or all of experiment number `source`, solved in one go from its own history."""

    source: int
    record: Record
    history: History


@dataclass(frozen=True)
class Problem:
    """All that defines the loss. It has N named parameters, of which Q are free."""

    equation: Equation
    observer: Observer
    records: list[Record]
    histories: list[History | None]  # None where the data are their own history
    names: list[str]
    values: np.ndarray  # (N,), starting or fixed
    free: np.ndarray  # (Q,), indices into names
    scale: str
    loss: str
    gains: np.ndarray  # (experiments, columns), which bring the residuals to a common size
    balance: bool  # whether the gains are to follow each series' own noise
    pace: float
    sizes: dict[str, float]  # of the states and inputs, where known
    ties: dict[str, str]  # parameter -> the state whose history it is
    anchors: dict[str, float]  # parameter -> a measurement of it
    rtol: float  # while searching
    cutoff: float = 0.5
    reach: float = 0.0  # the length of history that may be looked up
    segment: float | None = None

    @cached_property
    def index(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.names)}

    @cached_property
    def span(self) -> float:
        return max(record.t[-1] - record.t0 for record in self.records)

    @cached_property
    def lag_names(self) -> list[str]:
        """The parameters that are delays in their own right, and so are not negative."""
        terms = [lag.as_coefficients_dict() for lag in self.equation.lookbacks]
        terms = [term for term in terms if not term.get(sympy.S.One)]
        symbols = self.equation.symbols
        return [n for n in self.equation.parameters if any(t.get(symbols[n], 0) > 0 for t in terms)]

    @property
    def longest_lag(self) -> float:
        """Our own upper bound on a delay."""
        restarts = self.segment is not None or None in self.histories
        return min(12 * self.pace, self.span / 4) if restarts else self.span / 2

    def farthest(self, *corners: np.ndarray) -> float:
        """The longest delay for parameters between the given ones, at the data's size."""
        ranges = {
            self.equation.symbols[name]: {self.complete(z[None])[0, 0, i] for z in corners}
            for i, name in enumerate(self.equation.parameters)
        }
        ranges[self.equation.t] = {t for r in self.records for t in (r.t0, r.t[-1])}
        longest = self.pace / 10
        for lag in self.equation.lookbacks:
            states = {call: sympy.Dummy(call.name) for call in lag.atoms(AppliedUndef)}
            for x in states.values():
                ranges[x] = {k * self.sizes.get(x.name, 1.0) for k in (-2, 0, 2)}
            lag = lag.xreplace(states)
            symbols = list(lag.free_symbols)
            for point in product(*(ranges[symbol] for symbol in symbols)):
                value = sympy.sympify(lag.xreplace(dict(zip(symbols, point, strict=True))))
                longest = max(longest, float(value) if value.is_real else self.span)
        return longest

    def complete(self, z: np.ndarray, lanes: int = 1) -> np.ndarray:
        """All N parameters as (B, lanes, N), from the free ones (B, Q)."""
        values = np.zeros((len(z), lanes, len(self.names)))
        values[:, 0] = self.values
        values[:, 0, self.free] = z
        if lanes > 1:
            values[:, 1 + np.arange(len(self.free)), self.free] = 1
        return values

    @cached_property
    def stretches(self) -> list[Stretch]:
        """The experiments, cut into segments if asked: each opens with a history of its own."""
        stretches = []
        for source, (record, history) in enumerate(zip(self.records, self.histories, strict=True)):
            length = record.t[-1] - record.t[0]
            count = 1 if self.segment is None else round(length / (self.reach + self.segment))
            cuts = np.searchsorted(record.t, record.t[0] + length * np.arange(1, count) / count)
            if count > 1 and isinstance(history, Constant) and history.guessed:
                # A fitted constant is a guess at best. Let it spoil only a few points.
                cuts = np.append(cuts, np.searchsorted(record.t, record.t[0] + self.pace))
            for i, rows in enumerate(np.split(np.arange(len(record.t)), np.unique(cuts))):
                part = replace(record, **{k: getattr(record, k)[rows] for k in Record.BY_ROW})
                if i == 0 and history is not None:
                    stretches.append(Stretch(source, part, history))
                    continue
                given = i == 0 and record.t0 > record.t[0]
                part = replace(part, t0=record.t0 if given else part.t[0] + self.reach)
                if part.t[-1] > part.t0:
                    spline = Spline(part, self.observer.direct, self.equation.states, self.pace)
                    stretches.append(Stretch(source, part, spline))
        if {stretch.source for stretch in stretches} != set(range(len(self.records))):
            raise ValueError(
                f"the first {self.reach:g} of the record must serve as history, which leaves "
                "nothing to fit; lower the upper bound on the delay, or give t0"
            )
        return stretches

    def horizons(self) -> list[float]:
        """The growing shares of each stretch that the search fits."""
        records = [stretch.record for stretch in self.stretches]
        rows = max(np.sum(r.t >= r.t0) for r in records)
        span = max(r.t[-1] - r.t0 for r in records)
        least = max((8 + 2 * len(self.free)) / rows, 2 * self.pace / span)
        return [*np.geomspace(least, 1, 1 + max(round(-np.log2(least) / 1.3), 0))[:-1], 1.0]

    def pull(self, r: np.ndarray) -> np.ndarray:
        """The weight that the loss gives each residual: 1, or less for outliers."""
        robust = self.loss in LOSSES
        return LOSSES[self.loss][1]((r / self.cutoff) ** 2) if robust else np.ones_like(r)

    def soften(self, r: np.ndarray) -> np.ndarray:
        """Reshape residuals (B, lanes, m) so that their squares add up to a robust loss."""
        if self.loss not in LOSSES:
            return r
        a = (r[:, :1] / self.cutoff) ** 2 + 1e-30
        shrink = np.sqrt(LOSSES[self.loss][0](a) / a)
        return np.concatenate([r[:, :1] * shrink, r[:, 1:] * self.pull(r[:, :1]) / shrink], axis=1)
