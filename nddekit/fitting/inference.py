"""What the minima of a fit say about its parameters, given the noise."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from .box import Box
from .noise import assess
from .problem import Problem
from .residuals import View
from .search import Pool, descend, total
from .strategy import minima


class Inference:
    """The estimate `best` of the Q free parameters, and how far the data let each one move.

    Parameters are named by their position q. `pool` holds the good minima, the estimate first.
    """

    def __init__(self, problem: Problem, box: Box, pool: Pool, seed: int) -> None:
        self.problem, self.box, self.pool, self.seed = problem, box, pool, seed
        self.view, self.best, self.least = View(problem), pool.z[0], pool.loss[0]
        self.free = [problem.names[i] for i in problem.free]
        self.focus = int(box.delays[0]) if len(box.delays) else 0
        self._ends: dict[tuple[int, float], np.ndarray] = {}

        view, pull = self.view, problem.pull
        lanes = view.raw(self.best[None])[0]
        self.misfit = r = lanes[0]
        self.weights = view.gather(lambda shot: shot.weight)
        # A robust loss acts like least squares on these clipped and rescaled residuals.
        self._curving = max(float(np.mean(pull(r * 1.001) * 1001 - pull(r) * 1000)), 0.1)
        signal = r + self.weights * view.gather(lambda shot: shot.target)
        power = np.bincount(view.series, signal**2)[view.series] + 1e-300
        size = signal * np.sqrt(np.bincount(view.series)[view.series] / power)
        spent = sum(len(getattr(shot.history, "guess", ())) for shot in view.shots)
        self.noise = assess(r * pull(r) / self._curving, lanes[1:].T, view.gaps, size, spent)
        self.errors = np.where(self.noise.blind, np.inf, np.sqrt(np.diag(self.noise.covariance)))
        self.stderr = self.errors.copy()
        self.stderr[[q for q in box.delays.tolist() if self._on_plateau(q)]] = np.inf

    def named(self, z: np.ndarray) -> dict[str, float]:
        """All the parameters by name, from the free ones."""
        values = self.problem.complete(z[None])[0, 0].tolist()
        return dict(zip(self.problem.names, values, strict=True))

    def _on_plateau(self, q: int) -> bool:
        """Whether a delay fits as well up to its bound, so that its curvature means nothing."""
        box, best = self.box, self.best[q]
        low, high = self.interval(q, 0.95)
        high = min(high, box.high[q])
        cramped = high - best < 5 * self.errors[q] < abs(best)
        cramped &= high < self.problem.span and not box.ours[1, q]  # by the user's tight bound
        return high == box.high[q] and high - low > (high - box.low[q]) / 2 and not cramped

    def allowance(self, q: int, level: float) -> float:
        """How far the loss may exceed its minimum before the data reject a value of parameter q."""
        rise = self.noise.rise[q] * self._curving * self.noise.quantile(level)[q] ** 2
        return float(rise + 1e-9 * len(self.misfit))

    def _accepted(self, q: int, level: float) -> np.ndarray:
        return self.pool.z[self.pool.loss < self.least + self.allowance(q, level)]

    def interval(self, q: int, level: float) -> tuple[float, float]:
        """The values that the data do not reject, within the bounds. It spans any rival fit."""
        good = self._accepted(q, level)[:, q]
        if (q, level) not in self._ends:
            self._ends[q, level] = self._walk(q, level)
        low, high = self._ends[q, level]
        low, high = good.min(initial=low), good.max(initial=high)
        # No record rules out a delay longer than itself, unless the user's own bound does.
        endless = self.box.lag[q] and self.box.ours[1, q] and high >= self.problem.span
        return float(low), np.inf if endless else float(high)

    def _walk(self, q: int, level: float) -> np.ndarray:
        """Where the profile of parameter q crosses its allowance, on each side of the estimate."""
        box, best, errors, view = self.box, self.best, self.errors, self.view
        limits = box.low[q], box.high[q]
        reach = first = self.noise.quantile(level)[q] * errors[q] * np.array([-1, 1])
        if errors[q] < np.inf and np.any(errors > 0.01 * np.hypot(best, box.unit)):  # not linear
            allowed = self.allowance(q, level)
            z, valley = np.array([best, best]), self.noise.covariance[q] / errors[q] ** 2
            for _ in range(5):
                z[:, q] = np.clip(best[q] + reach, *limits)
                along = np.clip(best + (z[:, q, None] - best[q]) * valley, box.low, box.high)
                found = descend(view, box, np.vstack([z, along]), 20, 1e-3 / view.ends[-1], q)
                winners = found.loss.reshape(2, 2).argmin(axis=0) * 2 + [0, 1]
                z, rise = found.z[winners], found.loss[winners] - self.least
                stretch = np.sqrt(allowed / np.maximum(rise, allowed / 9))
                reach = first * np.maximum((z[:, q] - best[q]) * stretch / first, 0.3)
                stopped = (stretch > 1) & np.isin(z[:, q], limits)
                if np.all((abs(stretch - 1) < 0.03) | stopped):
                    break
        return np.clip(best[q] + reach, *limits)

    @cached_property
    def rivals(self) -> list[np.ndarray]:
        """Other minima, at clearly different delays, that the data do not reject at 99%."""
        delays = [q for q in self.box.delays if self.stderr[q] < np.inf]
        apart = np.maximum(3 * self.errors[delays], 0.02 * np.abs(self.best[delays]))
        kept = [self.best]
        for z in self._accepted(self.focus, 0.99):
            if all(np.any(np.abs(z - other)[delays] > apart) for other in kept):
                kept.append(z)
        return kept[1:]

    def beats_no_delay(self) -> bool | None:
        """Whether the data reject the best fit with no delay, at 99%; None if there is none."""
        problem, delays = self.problem, self.box.delays
        symbols = [problem.equation.symbols[self.free[q]] for q in delays]
        lags = [lag for lag in problem.equation.lookbacks if lag.has(*symbols)]
        # Most delays vanish when their parameters are 0, and that of x(q t) when q is 1.
        zeros = [v for v in (0, 1) if all(g.subs(dict.fromkeys(symbols, v)) == 0 for g in lags)]
        if not lags or not zeros:
            return None
        values = problem.complete(self.best[None])[0, 0]
        values[problem.free[delays]] = zeros[0]
        problem = replace(problem, values=values, free=np.delete(problem.free, delays))
        z = values[problem.free][None]
        if len(problem.free):
            box, rng = Box(problem, self.bounds), np.random.default_rng(self.seed)
            loss = minima(problem, box, z, rng, efforts=(1,))[1].loss.min(initial=np.inf)
        else:
            loss = total(View(problem)(z, False)[0])[0]
        return loss - self.least > self.allowance(self.focus, 0.99) if np.isfinite(loss) else None

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """Those that the search ended with, by name."""
        limits = zip(self.box.low.tolist(), self.box.high.tolist(), strict=True)
        return dict(zip(self.free, limits, strict=True))

    @property
    def rms(self) -> float:
        """Of the unweighted residuals."""
        return float(np.sqrt(np.mean((self.misfit / self.weights) ** 2)))

    def refit(self, seed: tuple[int, int], runs: int) -> np.ndarray:
        """Estimates (runs, Q) from the fit plus resampled noise, starting from each rival too."""
        shift = self.misfit + self.noise.draw(np.random.default_rng(seed), runs)
        pools = [
            descend(self.view, self.box, np.tile(z, (runs, 1)), 25, 1e-7, shift=shift)
            for z in (self.best, *self.rivals)
        ]
        winner = np.argmin([pool.loss for pool in pools], axis=0)
        return np.array([pool.z for pool in pools])[winner, np.arange(runs)]
