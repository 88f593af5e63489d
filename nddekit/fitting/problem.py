"""The residuals of a fit and their exact Jacobian, for a batch of trial parameters.

Arrays carry *lanes*: lane 0 holds a value and lane 1 + q its derivative in parameter q.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from nddekit.equation import Equation
from nddekit.native import Simulator

from .data import Record
from .history import Constant, History, Spline, evaluate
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
ROUGH_ROWS = 400  # of each stretch, while searching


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
    def lags(self) -> list[sympy.Expr]:
        """How far back each delayed state or input is read."""
        calls = set().union(*(rate.atoms(AppliedUndef) for rate in self.equation.rhs))
        return sorted({self.equation.t - call.args[0] for call in calls} - {0}, key=str)

    @cached_property
    def lag_names(self) -> list[str]:
        """The parameters that are delays in their own right, and so are not negative."""
        terms = [lag.as_coefficients_dict() for lag in self.lags]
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
        for lag in self.lags:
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
        return list(np.geomspace(least, 1, 1 + max(round(-np.log2(least) / 1.3), 0))[:-1]) + [1.0]

    def view(self, fraction: float = 1.0, effort: int = 0) -> "View":
        """The exact residuals or, with an effort, cheap ones of the opening of each stretch."""
        stretches = self.stretches
        if effort and self.segment is not None:
            stretches = stretches[:: 1 + len(stretches) // 10]
        return View(self, [Shot(self, stretch, fraction, effort) for stretch in stretches])

    def pull(self, r: np.ndarray) -> np.ndarray:
        """The weight that the loss gives each residual: 1, or less for outliers."""
        robust = self.loss in LOSSES
        return LOSSES[self.loss][1]((r / self.cutoff) ** 2) if robust else np.ones_like(r)


class Shot:
    """The m residuals of one stretch, column after column."""

    def __init__(self, problem: Problem, stretch: Stretch, fraction: float, effort: int) -> None:
        self.problem, self.effort = problem, effort
        self.source, self.record, self.history = source, record, _ = stretch
        used = ~np.isnan(record.y)
        if effort:
            end = record.t0 + fraction * (record.t[-1] - record.t0)
            end = max(end, record.t[record.t > record.t0][0]) if fraction < 1 else np.inf
            chosen = (record.t >= record.t0) & (record.t <= end)
            chosen &= np.arange(len(used)) * 0.6180339887 % 1 < ROUGH_ROWS / chosen.sum()
            used &= chosen[:, None]
        self.column, self.row = np.nonzero(used.T)
        self.times, self.moment = np.unique(record.t[self.row], return_inverse=True)
        self.target = SCALES[problem.scale][0](record.y[self.row, self.column])
        self.weight = record.weights[self.row, self.column] * problem.gains[source, self.column]
        self.simulator = self.prepare(self.times)

    def prepare(self, times: np.ndarray) -> Simulator:
        """A solver for those of these sorted times that are after the initial time."""
        problem, record = self.problem, self.record
        later = times[times > record.t0]
        t = np.append(record.t0, later if len(later) else record.t[-1])
        options: dict[str, Any] = {"rtol": problem.rtol * 1e-5, "tangent_rtol": 1e-6}
        if isinstance(self.history, Spline):  # which is itself less accurate than this
            options = {"rtol": problem.rtol * 1e-3, "tangent_rtol": 1e-3}
        if self.effort:  # a trial that is stiff or blows up is given up early
            corners = sum(len(getattr(u, "times", ())) for u in record.inputs.values())
            usual = 100 + 20 * (t[-1] - t[0]) / problem.pace + 3 * corners
            options = {"rtol": problem.rtol / self.effort, "max_steps": int(usual * self.effort**2)}
            options["tangent_rtol"] = np.inf
        return Simulator(problem.equation, t, inputs=record.inputs, **options)

    def states(
        self, simulator: Simulator, times: np.ndarray, values: np.ndarray, own: np.ndarray | None
    ) -> np.ndarray:
        """(B, len(times), lanes, d) at distinct sorted times. `own` is a spline history's."""
        problem, t0, history = self.problem, self.record.t0, self.history
        if isinstance(history, Spline):
            past = history.shaped(own, values.shape[1])
        else:
            past = history.past(values, problem.index, t0, problem.reach)
        params = values[..., : len(problem.equation.parameters)]
        x = simulator.tangents(params[:, 0], past, params[0, 1:])
        early = evaluate(past, times[times < t0]).swapaxes(0, 1) if times[0] < t0 else None
        x = x[:, 0 if t0 in times else 1 : 1 + np.sum(times > t0)]
        if early is None:
            return x
        return np.concatenate([np.broadcast_to(early, (len(x), *early.shape[1:])), x], axis=1)

    def trace(self, z: np.ndarray, times: np.ndarray, observed: bool) -> tuple[np.ndarray, ...]:
        """Values (n, k), derivatives (n, Q, k), and the variance (n, k) that a spline history adds
        for noise of size 1."""
        problem, Q, spline = self.problem, len(z), isinstance(self.history, Spline)
        first = self.record.t[0] if spline else self.record.t0 - problem.reach
        if times[0] < first:
            raise ValueError(f"t goes back to {times[0]:g}, but the fit begins at {first:g}")
        _, own, moves, inverse = self.settle(z[None]) if spline else (None, None, 0, 0)
        values = problem.complete(z[None], 1 + Q + (0 if own is None else own.shape[1]))
        with np.errstate(all="ignore"):
            x = self.states(self.prepare(times), times, values, own)
            x = (problem.observer(x, values, problem.index) if observed else x)[0]
        x, dx, S = x[:, 0], x[:, 1 : 1 + Q], x[:, 1 + Q :]
        if spline:
            return x, dx + moves @ S, np.sum(S * (inverse @ S), axis=1)
        return x, dx, np.zeros_like(x)

    def compare(self, values: np.ndarray, own: np.ndarray | None) -> np.ndarray:
        """Weighted model minus data, as (B, lanes, m)."""
        x = self.states(self.simulator, self.times, values, own)
        seen = self.problem.observer(x, values, self.problem.index)
        r = seen.transpose(0, 2, 1, 3)[:, :, self.moment, self.column]
        if self.problem.scale != "linear":
            transform, slope, _ = SCALES[self.problem.scale]
            r[:, 1:] *= slope(r[:, :1])
            r[:, 0] = transform(r[:, 0])
        r[:, 0] -= self.target
        return r * self.weight

    def settle(self, z: np.ndarray, shift: Any = 0.0) -> tuple[np.ndarray, ...]:
        """Fit a spline history's K coefficients for the given z, and eliminate them.

        Returns the residuals (B, 1 + Q, m), the coefficients (B, K), their sensitivity to z
        (B, Q, K) and their covariance for noise of size 1 (B, K, K).
        """
        assert isinstance(self.history, Spline)
        own, Q = np.tile(self.history.guess, (len(z), 1)), z.shape[1]
        values = self.problem.complete(z, 1 + Q + own.shape[1])
        record, age = self.record, self.times[self.moment] - self.record.t0
        for share in (0.15, 0.4, 1, 1, 1):  # Gauss-Newton steps, on a growing horizon
            r = self.compare(values, own)
            r[:, 0] -= shift
            r[:, :, age > share * (record.t[-1] - record.t0)] = 0
            r, S = r[:, : 1 + Q], np.nan_to_num(r[:, 1 + Q :], posinf=0, neginf=0)
            pulled = (S * self.problem.pull(np.nan_to_num(r[:, :1]))).transpose(0, 2, 1)
            stiffness = S @ pulled + np.diag(self.history.ridge)
            inverse = np.linalg.pinv(stiffness, hermitian=True, rtol=1e-15)
            moves = -r @ pulled @ inverse
            own = own + np.nan_to_num(moves[:, 0])
        return r + moves @ S, own, moves[:, 1:], inverse

    def __call__(self, z: np.ndarray, tangents: bool, shift: Any) -> np.ndarray:
        if isinstance(self.history, Spline) and not self.effort:
            return self.settle(z, shift)[0]
        r = self.compare(self.problem.complete(z, 1 + z.shape[1] * tangents), None)
        r[:, 0] -= shift
        return r


class View:
    """Maps trials (B, Q) to residuals (B, m) and their Jacobians (B, Q, m)."""

    def __init__(self, problem: Problem, shots: list[Shot]) -> None:
        self.problem, self.shots = problem, shots
        self.ends = np.cumsum([len(shot.row) for shot in shots])

    @np.errstate(all="ignore")  # trials may blow up
    def raw(self, z: np.ndarray, tangents: bool = True, shift: Any = None) -> np.ndarray:
        """(B, lanes, m) before any robust loss. `shift` (B, m) is added to the weighted data."""
        shifts = [0.0] * len(self.shots) if shift is None else np.split(shift, self.ends[:-1], 1)
        parts = [shot(z, tangents, s) for shot, s in zip(self.shots, shifts, strict=True)]
        lanes = 1 + z.shape[1] * tangents
        return np.concatenate([part[:, :lanes] for part in parts], axis=2)

    @np.errstate(all="ignore")
    def __call__(
        self, z: np.ndarray, tangents: bool = True, shift: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        r = self.raw(z, tangents, shift)
        if self.problem.loss in LOSSES:  # reshape the residuals so that they square to the loss
            a = (r[:, :1] / self.problem.cutoff) ** 2 + 1e-30
            shrink = np.sqrt(LOSSES[self.problem.loss][0](a) / a)
            r[:, 1:] *= self.problem.pull(r[:, :1]) / shrink
            r[:, :1] *= shrink
        return r[:, 0], r[:, 1:]

    def gather(self, read: Callable[[Shot], Any]) -> np.ndarray:
        """One entry for each residual."""
        return np.concatenate([np.broadcast_to(read(s), s.row.shape) for s in self.shots])

    @cached_property
    def series(self) -> np.ndarray:
        """For each residual, a flat index into (experiments, columns)."""
        return self.gather(lambda shot: shot.source * shot.record.y.shape[1] + shot.column)

    @cached_property
    def gaps(self) -> np.ndarray:
        """The time from each residual to the next, infinite from one series to another."""
        steps = np.diff(self.gather(lambda shot: shot.record.t[shot.row]))
        return np.where(np.diff(self.series) == 0, steps, np.inf)
