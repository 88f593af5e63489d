"""The answer, and all that can be asked of it."""

import os
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from nddekit.checks import require_known
from nddekit.errors import SolveError
from nddekit.models.equation import EquationModel
from nddekit.reports import as_html, as_text

from . import report
from .inference import Inference
from .parallel import spread
from .problem import SCALES
from .search import profile

MOST_REFITS = 1_000_000


class Result:
    """What `nk.fit` found. Print it, or leave it at the end of a cell, for a report.

    Attributes
    ----------
    params, stderr : dict
        Estimates and standard errors. The error is 0 if fixed, and infinite if the data are blind.
    bounds : dict
        Those that the search ended with.
    rivals : list of dict
        Other minima, at clearly different delays, that the data do not reject at 99%.
    rms : float
        The root mean square of the residuals.
    unit : str or None
        Of time.
    """

    def __init__(self, fit: Inference) -> None:
        self._fit, self._records = fit, fit.problem.records
        self.params, self.bounds, self.rms = fit.named(fit.best), fit.bounds, fit.rms
        self.stderr = dict.fromkeys(self.params, 0.0)
        self.stderr.update(zip(fit.free, fit.stderr.tolist(), strict=True))
        self.rivals = [fit.named(z) for z in fit.rivals]
        self.unit = self._records[0].clock.unit

    def interval(self, name: str, level: float = 0.95) -> tuple[float, float]:
        """The values that the data do not reject, within the bounds. It spans any rival fit."""
        require_known(name, self.params, "parameter")
        if name not in self._fit.free:
            return self.params[name], self.params[name]
        return self._fit.interval(self._fit.free.index(name), level)

    @cached_property
    def notes(self) -> list[str]:
        """What a careful reader should know about this fit, in plain sentences."""
        return report.notes(self._fit)

    @property
    def model(self) -> EquationModel:
        """A new model at the estimates."""
        equation = self._fit.problem.equation
        return equation(**{name: self.params[name] for name in equation.parameters})

    @property
    def covariance(self) -> pd.DataFrame:
        """Of the free parameters; NaN for those to which the data are blind."""
        noise, free = self._fit.noise, self._fit.free
        blind = noise.blind[:, None] | noise.blind
        return pd.DataFrame(np.where(blind, np.nan, noise.covariance), free, free)

    @property
    def correlation(self) -> pd.DataFrame:
        """Between the estimates of the free parameters."""
        return self.covariance / np.outer(self._fit.errors, self._fit.errors)

    @cached_property
    def residuals(self) -> Any:
        """Data minus fit on the fitted scale, shaped like the data; a list for experiments."""
        records, view = self._records, self._fit.view
        tables = [np.full((r.shape[0], r.y.shape[1]), np.nan) for r in records]
        for shot, r in zip(view.shots, np.split(self._fit.misfit, view.ends[:-1]), strict=True):
            tables[shot.source][shot.record.rows[shot.row], shot.column] = -r / shot.weight
        tables = [table.reshape(r.shape) for table, r in zip(tables, records, strict=True)]
        return tables if len(tables) > 1 else tables[0]

    def _trace(self, t: Any, experiment: int, observed: bool) -> tuple[np.ndarray, ...]:
        """Times, values, and their variance: each from the stretch that holds its time."""
        fit, t = self._fit, np.atleast_1d(self._records[experiment].clock(t))
        if t.ndim != 1 or not len(t) or not np.isfinite(t).all():
            raise ValueError(f"t must be a 1-D array of finite times, but is {t}")
        times, back = np.unique(t, return_inverse=True)
        shots = [s for s in fit.view.shots if s.source == experiment % len(self._records)]
        parts = np.split(times, np.searchsorted(times, [s.record.t[0] for s in shots[1:]]))
        pairs = [(shot, part) for shot, part in zip(shots, parts, strict=True) if len(part)]
        traces = [shot.trace(fit.best, part, observed) for shot, part in pairs]
        x, dx, own = (np.concatenate(column)[back] for column in zip(*traces, strict=True))
        if np.isnan(x).any():
            raise SolveError(f"the fit blows up or runs out of steps before t = {t.max():g}")
        variance = np.einsum("nqk,qp,npk->nk", dx, fit.noise.covariance, dx)
        return t, x, variance + own * np.mean(fit.noise.sd**2)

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
        fit, problem = self._fit, self._fit.problem
        reach, sd = fit.noise.quantile(level).max(), fit.noise.sd / fit.weights
        when = fit.view.gather(lambda shot: shot.record.t[shot.row])
        ends = np.empty((2, *x.shape))
        for k in range(x.shape[1]):  # what was measured gets its band on the fitted scale
            measured = observed or noise or k in problem.observer.direct
            transform, slope, inverse = SCALES[problem.scale if measured else "linear"]
            square = variance[:, k] * slope(x[:, k]) ** 2
            if noise:
                mine = fit.view.series == experiment % len(self._records) * x.shape[1] + k
                square += np.interp(t, when[mine], sd[mine]) ** 2 if mine.any() else np.nan
            ends[:, :, k] = inverse(transform(x[:, k]) + [[-reach], [reach]] * np.sqrt(square))
        return ends[0], ends[1]

    def profile(self, name: str | None = None, points: int = 60) -> pd.DataFrame:
        """The best fit at each value of one parameter, by default the delay, across its bounds.

        The columns are the free parameters and `excess`: the rise of the loss above its minimum,
        scaled so that the 95% interval ends at 1.
        """
        if not 0 <= points <= MOST_REFITS:
            raise ValueError(f"points is {points}, but must be from 0 to {MOST_REFITS:,}")
        fit = self._fit
        name = name or fit.free[fit.focus]
        require_known(name, fit.free, "free parameter")
        q, (low, high) = fit.free.index(name), self.bounds[name]
        near = fit.best[q] + min(fit.errors[q], high - low) * np.linspace(-5, 5, 21)
        values = np.concatenate([np.linspace(low, high, points), near, fit.pool.z[:, q]])
        values, rng = np.unique(values.clip(low, high)), np.random.default_rng(fit.seed)
        z, loss = profile(fit.problem, fit.box, fit.pool.z, q, values, rng)
        excess = (loss - fit.least) / fit.allowance(q, 0.95)
        return pd.DataFrame(z, columns=fit.free).assign(excess=excess)

    def bootstrap(self, runs: int = 200, executor: Executor | None = None) -> pd.DataFrame:
        """Estimates from `runs` data sets made of the fit and resampled noise, one to a row.

        The noise keeps its correlation in time. Each refit starts from every minimum that is
        nearly as good as the best. The work goes to a thread for each core, or to `executor`.
        """
        if not 1 <= runs <= MOST_REFITS:
            raise ValueError(f"runs is {runs}, but must be from 1 to {MOST_REFITS:,}")
        fit = self._fit
        size = int(np.clip(20_000 // len(fit.misfit), 1, 50))
        jobs = [(fit, (fit.seed or 0, i), min(size, runs - i)) for i in range(0, runs, size)]
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            rows = spread(Inference.refit, jobs, executor or threads, "bootstrap")
        return pd.DataFrame(np.concatenate(rows), columns=fit.free)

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
        notes = (f"- {note}" for note in self.notes)
        return "\n".join([report.heading(self._fit), as_text(report.rows(self._fit)), *notes])

    def _repr_html_(self) -> str:
        return as_html(report.rows(self._fit), report.heading(self._fit), self.notes)
