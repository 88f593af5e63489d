"""The answer, and all that can be asked of it."""

import os
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from nddekit.errors import SolveError
from nddekit.models.equation import EquationModel

from . import report
from .box import Box
from .noise import Noise, assess
from .parallel import spread
from .pose import check_names
from .problem import SCALES, Problem
from .residuals import View
from .search import Pool, descend, profile, total
from .strategy import minima


class Result:
    """What `nk.fit` found. Print it, or leave it at the end of a cell, for a report.

    Attributes
    ----------
    params, stderr : dict
        Estimates and standard errors. The error is 0 if fixed, and infinite if the data are blind.
    bounds : dict
        Those that the search ended with.
    unit : str or None
        Of time.
    """

    def __init__(self, problem: Problem, box: Box, pool: Pool, seed: int) -> None:
        self.problem, self.box, self.pool, self.seed = problem, box, pool, seed
        self.free = [problem.names[i] for i in problem.free]
        self.focus = self.free[box.delays[0] if len(box.delays) else 0]
        self.params = self._named(pool.z[0])
        self.unit = problem.records[0].clock.unit
        limits = zip(box.low.tolist(), box.high.tolist(), strict=True)
        self.bounds = dict(zip(self.free, limits, strict=True))
        self.noise, self.misfit, self._curving = self._assess(View(problem))
        errors = np.where(self.noise.blind, np.inf, np.sqrt(np.diag(self.noise.covariance)))
        self.stderr = dict.fromkeys(self.params, 0.0)
        self._errors = errors
        self._ends: dict[tuple[int, float], np.ndarray] = {}
        self.stderr.update(zip(self.free, errors.tolist(), strict=True))
        for q in box.delays:  # on a plateau, the curvature at the estimate means nothing
            low, high = self.interval(self.free[q])
            high = min(high, box.high[q])
            cramped = high - pool.z[0, q] < 5 * errors[q] < abs(pool.z[0, q])
            cramped &= high < problem.span and not box.ours[1, q]  # by the user's tight bound
            if high == box.high[q] and high - low > (high - box.low[q]) / 2 and not cramped:
                self.stderr[self.free[q]] = np.inf

    def _named(self, z: np.ndarray) -> dict[str, float]:
        values = self.problem.complete(z[None])[0, 0].tolist()
        return dict(zip(self.problem.names, values, strict=True))

    def _assess(self, view: View) -> tuple[Noise, np.ndarray, float]:
        lanes, pull = view.raw(self.pool.z[:1])[0], self.problem.pull
        r, J = lanes[0], lanes[1:].T
        # A robust loss acts like least squares on these clipped and rescaled residuals.
        curving = max(float(np.mean(pull(r * 1.001) * 1001 - pull(r) * 1000)), 0.1)
        signal = r + view.gather(lambda shot: shot.weight * shot.target)
        power = np.bincount(view.series, signal**2)[view.series] + 1e-300
        size = signal * np.sqrt(np.bincount(view.series)[view.series] / power)
        spent = sum(len(getattr(shot.history, "guess", ())) for shot in view.shots)
        return assess(r * pull(r) / curving, J, view.gaps, size, spent), r, curving

    def _position(self, name: str | None) -> int:
        check_names("name", [name or self.focus], self.free)
        return self.free.index(name or self.focus)

    def allowance(self, name: str | None = None, level: float = 0.95) -> float:
        """How far the loss may exceed its minimum before the data reject a value of `name`."""
        q = self._position(name)
        rise = self.noise.rise[q] * self._curving * self.noise.quantile(level)[q] ** 2
        return float(rise + 1e-9 * len(self.misfit))

    def interval(self, name: str, level: float = 0.95) -> tuple[float, float]:
        """The values that the data do not reject, within the bounds. It spans any rival fit."""
        check_names("name", [name], self.params)
        if name not in self.free:
            return self.params[name], self.params[name]
        q = self._position(name)
        good = self.pool.z[self.pool.loss < self.pool.loss[0] + self.allowance(name, level), q]
        if (q, level) not in self._ends:
            self._ends[q, level] = self._walk(q, level)
        low, high = self._ends[q, level]
        low, high = good.min(initial=low), good.max(initial=high)
        # No record rules out a delay longer than itself, unless the user's own bound does.
        endless = self.box.lag[q] and self.box.ours[1, q] and high >= self.problem.span
        return float(low), np.inf if endless else float(high)

    def _walk(self, q: int, level: float) -> np.ndarray:
        """Where the profile of parameter q crosses its allowance, on each side of the estimate."""
        box, best, errors = self.box, self.pool.z[0], self._errors
        reach = first = self.noise.quantile(level)[q] * errors[q] * np.array([-1, 1])
        if errors[q] < np.inf and np.any(errors > 0.01 * np.hypot(best, box.unit)):  # not linear
            view, allowed = View(self.problem), self.allowance(self.free[q], level)
            z, valley = np.array([best, best]), self.noise.covariance[q] / errors[q] ** 2
            for _ in range(5):
                z[:, q] = np.clip(best[q] + reach, box.low[q], box.high[q])
                along = np.clip(best + (z[:, q, None] - best[q]) * valley, box.low, box.high)
                found = descend(view, box, np.vstack([z, along]), 20, 1e-3 / view.ends[-1], q)
                winners = found.loss.reshape(2, 2).argmin(axis=0) * 2 + [0, 1]
                z, rise = found.z[winners], found.loss[winners] - self.pool.loss[0]
                stretch = np.sqrt(allowed / np.maximum(rise, allowed / 9))
                reach = first * np.maximum((z[:, q] - best[q]) * stretch / first, 0.3)
                if np.all(
                    (abs(stretch - 1) < 0.03)
                    | (stretch > 1) & np.isin(z[:, q], self.bounds[self.free[q]])
                ):
                    break
        return np.clip(best[q] + reach, box.low[q], box.high[q])

    @cached_property
    def rivals(self) -> list[dict[str, float]]:
        """Other minima, at clearly different delays, that the data do not reject at 99%."""
        delays = [q for q in self.box.delays if self.stderr[self.free[q]] < np.inf]
        apart = np.maximum(3 * self._errors[delays], 0.02 * np.abs(self.pool.z[0, delays]))
        kept = [self.pool.z[0]]
        for z in self.pool.z[self.pool.loss < self.pool.loss[0] + self.allowance(level=0.99)]:
            if all(np.any(np.abs(z - other)[delays] > apart) for other in kept):
                kept.append(z)
        return [self._named(z) for z in kept[1:]]

    @cached_property
    def undelayed(self) -> float | None:
        """By how much the loss grows in the best fit with no delay; None if there is none."""
        problem, delays = self.problem, self.box.delays
        symbols = [problem.equation.symbols[self.free[q]] for q in delays]
        lags = [lag for lag in problem.lags if lag.has(*symbols)]
        # Most delays vanish when their parameters are 0, and that of x(q t) when q is 1.
        zeros = [v for v in (0, 1) if all(g.subs(dict.fromkeys(symbols, v)) == 0 for g in lags)]
        if not lags or not zeros:
            return None
        values = problem.complete(self.pool.z[:1])[0, 0]
        values[problem.free[delays]] = zeros[0]
        problem = replace(problem, values=values, free=np.delete(problem.free, delays))
        z = values[problem.free][None]
        if len(problem.free):
            box, rng = Box(problem, self.bounds), np.random.default_rng(self.seed)
            loss = minima(problem, box, z, rng, efforts=(1,))[1].loss.min(initial=np.inf)
        else:
            loss = total(View(problem)(z, False)[0])[0]
        return float(loss - self.pool.loss[0]) if np.isfinite(loss) else None

    @cached_property
    def notes(self) -> list[str]:
        """What a careful reader should know about this fit, in plain sentences."""
        return report.notes(self)

    @property
    def model(self) -> EquationModel:
        """A new model at the estimates."""
        equation = self.problem.equation
        return equation(**{name: self.params[name] for name in equation.parameters})

    @property
    def covariance(self) -> pd.DataFrame:
        """Of the free parameters; NaN for those to which the data are blind."""
        blind = self.noise.blind[:, None] | self.noise.blind
        return pd.DataFrame(np.where(blind, np.nan, self.noise.covariance), self.free, self.free)

    @property
    def correlation(self) -> pd.DataFrame:
        """Between the estimates of the free parameters."""
        return self.covariance / np.outer(self._errors, self._errors)

    @cached_property
    def residuals(self) -> Any:
        """Data minus fit on the fitted scale, shaped like the data; a list for experiments."""
        records, view = self.problem.records, View(self.problem)
        tables = [np.full((r.shape[0], r.y.shape[1]), np.nan) for r in records]
        for shot, r in zip(view.shots, np.split(self.misfit, view.ends[:-1]), strict=True):
            tables[shot.source][shot.record.rows[shot.row], shot.column] = -r / shot.weight
        tables = [table.reshape(r.shape) for table, r in zip(tables, records, strict=True)]
        return tables if len(tables) > 1 else tables[0]

    @property
    def rms(self) -> float:
        """The root mean square of the residuals."""
        weights = View(self.problem).gather(lambda shot: shot.weight)
        return float(np.sqrt(np.mean((self.misfit / weights) ** 2)))

    def _trace(self, t: Any, experiment: int, observed: bool) -> tuple[np.ndarray, ...]:
        """Values, and their variance, at any times: each from the stretch that holds it."""
        t = np.atleast_1d(self.problem.records[experiment].clock(t))
        if t.ndim != 1 or not len(t) or not np.isfinite(t).all():
            raise ValueError(f"t must be a 1-D array of finite times, but is {t}")
        times, back = np.unique(t, return_inverse=True)
        source = range(len(self.problem.records))[experiment]
        shots = [shot for shot in View(self.problem).shots if shot.source == source]
        parts = np.split(times, np.searchsorted(times, [s.record.t[0] for s in shots[1:]]))
        pairs = [(shot, part) for shot, part in zip(shots, parts, strict=True) if len(part)]
        traces = [shot.trace(self.pool.z[0], part, observed) for shot, part in pairs]
        x, dx, own = (np.concatenate(column)[back] for column in zip(*traces, strict=True))
        if np.isnan(x).any():
            raise SolveError(f"the fitted model blows up before t = {t.max():g}; predict less far")
        variance = np.einsum("nqk,qp,npk->nk", dx, self.noise.covariance, dx)
        return t, x, variance + own * np.mean(self.noise.sd**2)

    def predict(self, t: Any, experiment: int = 0, observed: bool = False) -> np.ndarray:
        """The fitted states at any times, (len(t), d), or with `observed` the data's columns."""
        return self._trace(t, experiment, observed)[1]

    def band(
        self,
        t: Any,
        level: float = 0.95,
        experiment: int = 0,
        observed: bool = False,
        noise: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """(low, high) around `predict`, to first order; with `noise`, around new measurements."""
        t, x, variance = self._trace(t, experiment, observed or noise)
        view, reach = View(self.problem), self.noise.quantile(level).max()
        sd = self.noise.sd / view.gather(lambda shot: shot.weight)
        when = view.gather(lambda shot: shot.record.t[shot.row])
        ends = np.empty((2, *x.shape))
        for k in range(x.shape[1]):  # what was measured gets its band on the fitted scale
            measured = observed or noise or k in self.problem.observer.direct
            transform, slope, inverse = SCALES[self.problem.scale if measured else "linear"]
            square = variance[:, k] * slope(x[:, k]) ** 2
            if noise:
                mine = view.series == experiment % len(self.problem.records) * x.shape[1] + k
                square += np.interp(t, when[mine], sd[mine]) ** 2 if mine.any() else np.nan
            ends[:, :, k] = inverse(transform(x[:, k]) + [[-reach], [reach]] * np.sqrt(square))
        return ends[0], ends[1]

    def profile(self, name: str | None = None, points: int = 60) -> pd.DataFrame:
        """The best fit at each value of one parameter, by default the delay, across its bounds.

        The columns are the free parameters and `excess`: the rise of the loss above its minimum,
        scaled so that the 95% interval ends at 1.
        """
        q, box = self._position(name), self.box
        name = self.free[q]
        near = self.params[name] + min(self._errors[q], np.ptp(self.bounds[name])) * np.linspace(
            -5, 5, 21
        )
        grid = [np.linspace(*self.bounds[name], points), near, self.pool.z[:, q]]
        values = np.unique(np.clip(np.concatenate(grid), *self.bounds[name]))
        rng = np.random.default_rng(self.seed)
        z, loss = profile(self.problem, box, self.pool.z, q, values, rng)
        excess = (loss - self.pool.loss[0]) / self.allowance(name)
        return pd.DataFrame(z, columns=self.free).assign(excess=excess)

    def bootstrap(self, runs: int = 200, executor: Executor | None = None) -> pd.DataFrame:
        """Estimates from `runs` data sets made of the fit and resampled noise, one to a row.

        The noise keeps its correlation in time. Each refit starts from every minimum that is
        nearly as good as the best. The work goes to a thread for each core, or to `executor`.
        """
        if runs < 1:
            raise ValueError(f"runs is {runs}, but must be at least 1")
        starts = [[p[name] for name in self.free] for p in (self.params, *self.rivals)]
        size = int(np.clip(20_000 // len(self.misfit), 1, 50))
        shared = self.problem, self.box, np.array(starts), self.noise, self.misfit
        jobs = [(*shared, (self.seed, i), min(size, runs - i)) for i in range(0, runs, size)]
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            rows = spread(_refit, jobs, executor or threads, "bootstrap")
        return pd.DataFrame(np.concatenate(rows), columns=self.free)

    def to_frame(self) -> pd.DataFrame:
        """One row for each parameter: estimate, standard error, 95% interval and bounds."""
        unbounded = np.nan, np.nan
        rows = [
            (value, self.stderr[name], *self.interval(name), *self.bounds.get(name, unbounded))
            for name, value in self.params.items()
        ]
        columns = ["estimate", "stderr", "low", "high", "lower bound", "upper bound"]
        return pd.DataFrame(rows, pd.Index(self.params, name="parameter"), columns)

    def plot(self) -> Any:
        """A figure of the fit, the residuals and the profile. See also `nddekit.plots.fit`."""
        from nddekit.plots.fit import overview

        return overview(self)

    def __repr__(self) -> str:
        return report.text(self)

    def _repr_html_(self) -> str:
        return report.html(self)


def _refit(
    problem: Problem, box: Box, starts: np.ndarray, noise: Noise, r: np.ndarray, seed: Any, n: int
) -> np.ndarray:
    shift, view = r + noise.draw(np.random.default_rng(seed), n), View(problem)
    pools = [descend(view, box, np.tile(z, (n, 1)), 25, 1e-7, shift=shift) for z in starts]
    winner = np.argmin([pool.loss for pool in pools], axis=0)
    return np.array([pool.z for pool in pools])[winner, np.arange(n)]
