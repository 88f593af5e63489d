"""Trial delays, judged by how simply their past values explain the slope. It needs no solver."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .curve import Curve
from .laws import Features

APART = 0.4  # delays closer than this, in the series' own time scale, count as one answer
RIDGES = torch.logspace(-9, 0, 19, dtype=torch.float64)[:, None]  # the penalties that are tried
ROUGH_RIDGES = (1e-2, 1e-5)  # and those of a first look
ROUGH_TIMES = 250  # the most slopes that a first look uses
AT_ONCE = 200_000  # features, to suit the processor's cache
MOST_TRIALS = 1024  # in the first spread over the bounds
MOST_SHARING = 3
PARENTS = 8  # valleys, whose delays are recombined
CHILDREN = 200
LEAST_MISFIT = 1e-12
DESCENT_STEPS = 6
SETTLED = 0.01  # a descent ends with a step shorter than this
NUDGE = 0.1  # a delay is determined only if a change by this share of it fits worse
WORSE = 0.25  # the rise in cost that counts as worse: about a quarter more unexplained variance


class Trial(NamedTuple):
    """The regression at one set of delays."""

    cost: float  # minus the logarithm of its Bayesian evidence, for each sample
    delays: np.ndarray
    field: Callable[..., Tensor]
    step: np.ndarray  # that Gauss and Newton would take from these delays


class Scan:
    """Regressions of a curve's slope, at the times `s`, on features of its present and past.

    `tried` lists the delays of the first look, with their `costs` and the share of the slope's
    variance that each left `unexplained`.
    """

    def __init__(self, curve: Curve, s: np.ndarray, box: np.ndarray, features: Features) -> None:
        self.curve = curve
        self.s = s
        self.box = box
        self.features = features
        self.x = torch.from_numpy(curve(s))
        self.slope = torch.from_numpy(curve(s, sloping=True))
        self.tried = np.empty((0, len(box)))
        self.costs = np.empty(0)
        self.unexplained = np.empty(0)

    def _features(self, delays: np.ndarray, some: slice = slice(None)) -> Tensor:
        """(trial, time, feature), for delays (trial, k)."""
        past = torch.from_numpy(self.curve(self.s[some] - delays.T[..., None]))
        return self.features(self.x[some].expand_as(past[0]), *past)

    def look(self, delays: np.ndarray) -> None:
        """Add a rough `regress` of each row of delays to those tried. It is ten times quicker."""
        some = slice(None, None, 1 + len(self.s) // (ROUGH_TIMES * self.x.shape[1]))
        y = self.slope[some] - self.slope[some].mean(0)
        n = len(y)
        variance = y.square().mean(0)
        count = 1 + AT_ONCE // self._features(delays[:1], some).numel()
        costs = []
        misfits = []
        for first in range(0, len(delays), count):
            H = self._features(delays[first : first + count], some)
            H -= H.mean(1, keepdim=True)
            ridges = H.new_tensor(ROUGH_RIDGES)[:, None, None]
            identity = torch.eye(H.shape[-1], dtype=H.dtype)
            root = torch.linalg.cholesky(H.mT @ H / n + ridges[..., None] * identity)
            along = torch.linalg.solve_triangular(root, H.mT @ y / n, upper=False)
            misfit = (variance - along.square().sum(-2)).clamp(min=LEAST_MISFIT)
            complexity = (root.diagonal(0, -2, -1).square() / ridges).log().sum(-1, keepdim=True)
            costs.append((misfit.log() + complexity / n).amin(0).mean(-1))
            misfits.append(misfit[-1].sum(-1) / variance.sum())
        self.tried = np.vstack([self.tried, delays])
        self.costs = np.append(self.costs, torch.cat(costs).numpy())
        self.unexplained = np.append(self.unexplained, torch.cat(misfits).numpy())

    def regress(self, delays: np.ndarray) -> Trial:
        """Ridge regression, with the penalty that has the best evidence for each state."""
        k = len(delays)
        H, *moved = self._features(delays + SETTLED * np.eye(1 + k, k, -1))
        n = len(H)
        mean = H.mean(0)
        drift = self.slope.mean(0)
        centred = H - mean
        y = self.slope - drift
        # Along the principal axes of the features, every penalty is solved by a division.
        power, axes = torch.linalg.eigh(centred.T @ centred / n)
        along = axes.T @ (centred.T @ y / n)
        misfit = (y.square().mean(0) - (1 / (power + RIDGES)) @ along.square()).clamp(LEAST_MISFIT)
        complexity = (power / RIDGES).log1p().sum(1, keepdim=True) / n
        costs, best = (misfit.log() + complexity).min(0)
        damped = (power + RIDGES[best]).T
        weights = axes @ (along / damped)

        def field(t: Tensor, *states: Tensor) -> Tensor:
            return (self.features(*states) - mean) @ weights + drift

        # How the fit moves with each delay, less the part that new weights would take back
        fitted = H @ weights
        moves = torch.stack([each @ weights - fitted for each in moved]) / SETTLED
        moves -= moves.mean(1, keepdim=True)
        own = moves - centred @ (axes @ (axes.T @ (centred.T @ moves / n) / damped))
        weighted = (moves / misfit.gather(0, best[None])).flatten(1)
        normal = weighted @ own.flatten(1).T
        pull = weighted @ (y - centred @ weights).flatten()
        step = np.linalg.lstsq(normal.numpy(), pull.numpy())[0]
        return Trial(float(costs.mean()), delays, field, step)

    def run(self, count: int) -> list[Trial]:
        """Search the box. Return the floors of so many valleys, and the best trial far from them.

        That last one shows whether a valley is so broad that its floor means nothing.
        """
        low, high = self.box.T
        k = len(self.box)
        trials = int(np.clip(np.maximum(6 * (high - low), 2).prod(), 64, MOST_TRIALS))
        spread = low + (high - low) * torch.quasirandom.SobolEngine(k, True).draw(trials).numpy()
        self.look(spread)
        # With several delays the spread is sparse, and its best trials have only some right.
        for j in [*range(k)] * (k - 1):
            line = spread[: int(np.clip(4 * (high - low)[j], 4, 48))]
            self.look(np.where(np.arange(k) == j, line, self._valleys()[:4, None]).reshape(-1, k))
        if k > 1:
            self.look(self._recombined())
        floors = sorted(map(self.descend, self._valleys()[:count]), key=lambda trial: trial.cost)
        places = np.array([floor.delays for floor in floors])
        floors = [floors[i] for i in np.flatnonzero(_unbeaten(places))]
        ranked = self._ranked()
        far = ranked[(distance(ranked[:, None], places) > 2 * APART).all(1)]
        return [*floors, *map(self.regress, far[:1])]

    def descend(self, start: np.ndarray) -> Trial:
        """The floor of the valley that holds these delays."""
        best = self.regress(start)
        step = best.step
        for _ in range(DESCENT_STEPS):
            step = step * APART / max(abs(step).max(), APART)
            delays = np.clip(best.delays + step, *self.box.T)
            if abs(delays - best.delays).max() < SETTLED:
                break
            trial = self.regress(delays)
            best, step = (trial, trial.step) if trial.cost < best.cost else (best, step / 3)
        return best

    def _ranked(self) -> np.ndarray:
        return self.tried[self.costs.argsort()[: MOST_TRIALS // 2]]

    def _valleys(self) -> np.ndarray:
        """Those tried that have no better one nearby, with the best first.

        One delay may explain much whatever the others are, so only a few valleys may share it.
        """
        ranked = self._ranked()
        kept = ranked[:0]
        for delays in ranked[_unbeaten(ranked)]:
            sharing = (abs(kept[..., None] - delays) < APART).any(1).sum(0)
            if sharing.max() < MOST_SHARING:
                kept = np.vstack([kept, delays])
        return kept

    def _recombined(self) -> np.ndarray:
        """Random sets of the delays that the best valleys have."""
        pool = self._valleys()[:PARENTS].ravel()
        choices = [pool[(low <= pool) & (pool <= high)] for low, high in self.box]
        drawn = [each[torch.randint(len(each), [CHILDREN]).numpy()] for each in choices]
        return np.unique(np.transpose(drawn), axis=0)

    def is_sharp(self, delays: np.ndarray) -> bool:
        """Whether every delay fits worse when it is made a little longer or a little shorter."""
        here = self.regress(delays).cost
        nudges = NUDGE * np.vstack([np.diag(delays), -np.diag(delays)])
        return all(self.regress(delays + nudge).cost - here > WORSE for nudge in nudges)


def distance(delays: np.ndarray, other: np.ndarray) -> np.ndarray:
    """How far apart two sets of delays are, in whatever order each is given."""
    pairs = zip(*(np.moveaxis(np.sort(each), -1, 0) for each in (delays, other)), strict=True)
    return functools.reduce(np.maximum, (abs(a - b) for a, b in pairs))


def on_a_bound(delays: np.ndarray, box: np.ndarray) -> bool:
    """Whether any delay is within a hundredth of its range from an end of it."""
    return bool((abs(delays[:, None] - box) < 0.01 * np.diff(box)).any())


def _unbeaten(ranked: np.ndarray) -> np.ndarray:
    """Which sets of delays have no earlier one nearby."""
    return np.tril(distance(ranked[:, None], ranked) < APART, -1).sum(1) == 0
