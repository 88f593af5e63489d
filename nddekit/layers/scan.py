"""Trial delays, judged by how simply their past values explain the slope. It needs no solver."""

from itertools import product
from typing import Any

import torch
from scipy.optimize import minimize
from torch import Tensor

from nddekit.progress import progress

from .curve import Curve

APART = 0.4  # delays closer than this, in the series' own time scale, count as one answer
RIDGES = torch.logspace(-9, 0, 19, dtype=torch.float64)[:, None]


class Scan:
    """Regressions of a curve's slope, at the times `s`, on its present and past values."""

    def __init__(self, curve: Curve, s: Tensor, box: Tensor) -> None:
        self.curve, self.s, self.box, self.x, self.slope = curve, s, box, curve(s), curve.slope(s)
        self.tried: list[tuple[float, ...]] = []  # the cost, the variance left, and the delays
        # Most features bend one input: wrong delays often fit some function, but rarely such a sum.
        inputs = self.slope.shape[1] * (1 + len(box))
        bends = torch.linspace(-2.1, 2.1, 2 + min(6, 200 // inputs))[1:-1]
        mixed = (2 * torch.rand(1 + inputs, 40) - 1) / inputs**0.5
        self.weight = torch.cat([torch.eye(inputs).repeat(1, len(bends)), mixed[1:]], 1).double()
        self.bias = torch.cat([bends.repeat_interleave(inputs), 3 * mixed[0]]).double()

    def _features(self, *states: Tensor) -> Tensor:
        z = torch.cat(states, -1)
        return torch.cat([3 * z, (z @ self.weight + self.bias).tanh()], -1)

    def regress(self, delays: Any) -> float:
        """Fit `field` by ridge regression. The cost is minus the log of its Bayesian evidence."""
        H = self._features(self.x, *self.curve(self.s - torch.as_tensor(delays)[:, None]))
        mean, drift, n = H.mean(0), self.slope.mean(0), len(H)
        H, y = H - mean, self.slope - drift
        power, axes = torch.linalg.eigh(H.T @ H / n)
        along = axes.T @ (H.T @ y / n)
        misfit = y.square().mean(0) - (1 / (power + RIDGES)) @ along.square()
        complexity = (power / RIDGES).log1p().sum(1, keepdim=True) / n
        costs, best = (misfit.clamp(min=1e-12).log() + complexity).min(0)  # for each state
        weights = axes @ (along / (power + RIDGES[best]).T)
        self.field = lambda t, *states: (self._features(*states) - mean) @ weights + drift
        cost, left = float(costs.mean()), float((H @ weights - y).norm() / y.norm()) ** 2
        self.tried.append((cost, left, *delays.tolist()))
        return cost

    def run(self) -> Tensor:
        """Search the box. Return the floors of the best valleys, and the best trial far from them.

        That last one shows whether a valley is so broad that its floor means nothing.
        """
        (low, high), box, k = self.box.T, self.box.tolist(), len(self.box)
        count = int((6 * (high - low)).clamp(min=2).prod().clamp(64, 1024))
        spread = low.lerp(high, torch.quasirandom.SobolEngine(k, True).draw(count).double())
        for delays in progress(spread, "scanning"):
            self.regress(delays)
        # With several delays the spread is sparse, and its best trials have only some right.
        for j in progress([*range(k)] * (k - 1), "scanning"):
            line = spread[: int((4 * (high - low)[j]).clamp(4, 48))]
            for delays, other in product(self._floors()[:4], line):
                self.regress(torch.where(torch.arange(k) == j, other, delays))
        for start in progress(self._floors(), "descending"):
            inward = ((low + high) / 2 - start).sign() * APART / 2
            simplex = torch.vstack([start, start + inward.diag()]).numpy()
            plan = {"initial_simplex": simplex, "maxfev": 20 * k, "fatol": 0.01, "xatol": 0.01}
            minimize(self.regress, simplex[0], method="Nelder-Mead", bounds=box, options=plan)
        floors, ranked = self._floors(), self._ranked()
        far = (distance(ranked[:, None], floors) > 2 * APART).all(1)
        return torch.vstack([floors, ranked[far][:1]])

    def _ranked(self) -> Tensor:
        return self.box.new_tensor(sorted(self.tried)[:1024])[:, 2:]

    def _floors(self) -> Tensor:
        """The best few trials that have no better one nearby."""
        ranked = self._ranked()
        beaten = (distance(ranked[:, None], ranked) < APART).tril(-1).any(1)
        return ranked[~beaten][: 4 + 4 * len(self.box)]


def distance(delays: Tensor, other: Tensor) -> Tensor:
    """How far apart two sets of delays are, in whatever order each is given."""
    return (delays.sort().values - other.sort().values).abs().amax(-1)
