"""Trial delays, judged by how simply their past values explain the slope. It needs no solver."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from nddekit.progress import progress

from .curve import Curve
from .laws import Features

APART = 0.4  # delays closer than this, in the series' own time scale, count as one answer
RIDGES = torch.logspace(-9, 0, 19, dtype=torch.float64)[:, None]  # the penalties that are tried
MOST_TRIALS = 1024  # in the first spread over the bounds
NUDGE = 0.1  # a delay is determined only if a change by this share of it fits worse
WORSE = 0.25  # the rise in cost that counts as worse: about a quarter more unexplained variance


class Trial(NamedTuple):
    """The regression at one set of delays."""

    cost: float  # minus the logarithm of its Bayesian evidence, for each sample
    unexplained: float  # the share of the slope's variance that is left
    delays: Tensor
    field: Callable[..., Tensor]


class Scan:
    """Regressions of a curve's slope, at the times `s`, on features of its present and past."""

    def __init__(self, curve: Curve, s: Tensor, box: Tensor, features: Features) -> None:
        self.curve = curve
        self.s = s
        self.box = box
        self.features = features
        self.x = curve(s)
        self.slope = curve.slope(s)
        self.trials: list[Trial] = []

    def regress(self, delays: Tensor | np.ndarray) -> Trial:
        """Ridge regression, with the penalty that has the best evidence for each state."""
        delays = torch.as_tensor(delays).clone()
        H = self.features(self.x, *self.curve(self.s - delays[:, None]))
        n = len(H)
        mean = H.mean(0)
        drift = self.slope.mean(0)
        H = H - mean
        y = self.slope - drift
        # Along the principal axes of the features, every penalty is solved by a division.
        power, axes = torch.linalg.eigh(H.T @ H / n)
        along = axes.T @ (H.T @ y / n)
        misfit = y.square().mean(0) - (1 / (power + RIDGES)) @ along.square()
        complexity = (power / RIDGES).log1p().sum(1, keepdim=True) / n
        costs, best = (misfit.clamp(min=1e-12).log() + complexity).min(0)
        weights = axes @ (along / (power + RIDGES[best]).T)

        def field(t: Tensor, *states: Tensor) -> Tensor:
            return (self.features(*states) - mean) @ weights + drift

        unexplained = float((H @ weights - y).norm() / y.norm()) ** 2
        self.trials.append(Trial(float(costs.mean()), unexplained, delays, field))
        return self.trials[-1]

    def run(self) -> list[Trial]:
        """Search the box. Return the floors of the best valleys, and the best trial far from them.

        That last one shows whether a valley is so broad that its floor means nothing.
        """
        low, high = self.box.T
        k = len(self.box)
        count = int((6 * (high - low)).clamp(min=2).prod().clamp(64, MOST_TRIALS))
        spread = low.lerp(high, torch.quasirandom.SobolEngine(k, True).draw(count).double())
        for delays in progress(spread, "scanning"):
            self.regress(delays)
        # With several delays the spread is sparse, and its best trials have only some right.
        for j in progress([*range(k)] * (k - 1), "scanning"):
            line = spread[: int((4 * (high - low)[j]).clamp(4, 48))]
            for floor, other in product(self.floors()[:4], line):
                self.regress(torch.where(torch.arange(k) == j, other, floor.delays))
        for floor in progress(self.floors(), "descending"):
            self._descend(floor.delays)
        floors = self.floors()
        places = torch.stack([floor.delays for floor in floors])
        far = (t for t in self._ranked() if (distance(t.delays, places) > 2 * APART).all())
        return floors + [trial for trial in [next(far, None)] if trial]

    def _descend(self, start: Tensor) -> None:
        inward = (self.box.mean(1) - start).sign() * APART / 2
        simplex = torch.vstack([start, start + inward.diag()]).numpy()
        plan = {"initial_simplex": simplex, "maxfev": 20 * len(start), "fatol": 0.01, "xatol": 0.01}
        minimize(
            lambda delays: self.regress(delays).cost,
            simplex[0],
            method="Nelder-Mead",
            bounds=self.box.tolist(),
            options=plan,
        )

    def _ranked(self) -> list[Trial]:
        return sorted(self.trials, key=lambda trial: trial.cost)[:MOST_TRIALS]

    def floors(self) -> list[Trial]:
        """The best few trials that have no better one nearby."""
        ranked = self._ranked()
        delays = torch.stack([trial.delays for trial in ranked])
        beaten = (distance(delays[:, None], delays) < APART).tril(-1).any(1)
        floors = [trial for trial, lost in zip(ranked, beaten.tolist(), strict=True) if not lost]
        return floors[: 4 + 4 * len(self.box)]

    def is_sharp(self, delays: Tensor) -> bool:
        """Whether every delay fits worse when it is made a little longer or a little shorter."""
        kept = len(self.trials)
        here = self.regress(delays).cost
        nudges = torch.vstack([NUDGE * delays.diag(), -NUDGE * delays.diag()])
        rises = [self.regress(delays + nudge).cost - here for nudge in nudges]
        del self.trials[kept:]  # they may lie outside the box
        return min(rises) > WORSE


def distance(delays: Tensor, other: Tensor) -> Tensor:
    """How far apart two sets of delays are, in whatever order each is given."""
    return (delays.sort().values - other.sort().values).abs().amax(-1)
