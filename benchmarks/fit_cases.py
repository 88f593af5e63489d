"""The three fitting problems that the benchmarks share, and the peer's way to solve them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import differential_evolution
from scipy.signal import lfilter

import nddekit as nk


@dataclass
class Case:
    """A system, its true parameters with the delay last, and how it is sampled."""

    name: str
    truth: dict[str, float]
    bounds: list[tuple[float, float]]
    history: float
    t: np.ndarray
    peer_rate: Callable  # of x, y and the parameters other than the delay

    @cached_property
    def clean(self) -> np.ndarray:
        return self.solve(self.truth)

    def solve(self, values: dict[str, float]) -> np.ndarray:
        model = getattr(nk.systems, self.name)(**values)
        return (
            nk.solve(model, self.history, self.t, rtol=1e-11, atol=1e-12).x.detach().numpy()[:, 0]
        )

    def data(self, seed: int, correlation: float = 0.0) -> np.ndarray:
        """With stationary AR(1) noise of 10% of the signal's standard deviation."""
        shocks = np.random.default_rng(seed).normal(0, 0.1 * self.clean.std(), len(self.t))
        shocks[1:] *= np.sqrt(1 - correlation**2)
        return self.clean + lfilter([1], [1, -correlation], shocks)

    def cramer_rao(self) -> float:
        """The least standard deviation that an unbiased estimate of the delay can have."""
        moved = [
            [self.solve(self.truth | {name: value * (1 + step)}) for step in (1e-5, -1e-5)]
            for name, value in self.truth.items()
        ]
        J = np.array([up - down for up, down in moved]).T / (
            2e-5 * np.array([*self.truth.values()])
        )
        return 0.1 * self.clean.std() * np.sqrt(np.linalg.inv(J.T @ J)[-1, -1])

    def fit(self, seed: int, correlation: float = 0.0):
        """`nk.fit` with its defaults, from a random start within the bounds."""
        bounds = dict(zip(self.truth, self.bounds, strict=True))
        rng = np.random.default_rng([seed, 1])
        model = getattr(nk.systems, self.name)(**{n: rng.uniform(*b) for n, b in bounds.items()})
        fixed = [name for name in model.values() if name not in bounds]
        data = self.data(seed, correlation)
        return nk.fit(
            model, self.t, data, history=self.history, bounds=bounds, fixed=fixed, seed=seed
        )

    @cached_property
    def peer(self):
        """The compiled jitcdde model, at a loose tolerance that still suits this noise."""
        from .peers import Jitcdde

        def rhs(y, t, p, q, tau):
            return self.peer_rate(y(0), y(0, t - tau), p, q)

        peer = Jitcdde(rhs, 3, self.bounds[-1][1])
        peer.tolerance = 1e-4
        return peer

    def peer_fit(self, seed: int) -> float:
        """The delay that jitcdde finds under differential evolution, with SciPy's defaults."""
        from jitcdde import UnsuccessfulIntegration

        data = self.data(seed)

        def loss(values: np.ndarray) -> float:
            try:
                x = self.peer(values, self.history, self.t)
            except UnsuccessfulIntegration:
                return 1e30
            return min(np.nan_to_num(np.sum((x - data) ** 2), nan=1e30), 1e30)

        with warnings.catch_warnings(action="ignore"):
            return differential_evolution(loss, self.bounds, seed=seed).x[-1]

    def found(self, tau: float) -> bool:
        return abs(tau / self.truth["tau"] - 1) < 0.05


SHORT, LONG = np.linspace(0, 10, 101), np.linspace(0, 300, 301)
CASES = [
    Case(
        "logistic",
        {"r": 1, "a": 1, "tau": 1},
        [(0.2, 3), (0.2, 3), (0.1, 5)],
        2.0,
        SHORT,
        lambda x, y, r, a: r * x * (1 - a * y),
    ),
    Case(
        "decay",
        {"a": -2, "b": -2, "tau": 1},
        [(-5, 0), (-5, 0), (0.1, 5)],
        2.0,
        SHORT,
        lambda x, y, a, b: a * x + b * y,
    ),
    Case(
        "mackey_glass",
        {"beta": 0.2, "gamma": 0.1, "tau": 17},
        [(0.05, 0.5), (0.02, 0.3), (2, 40)],
        1.2,
        LONG,
        lambda x, y, beta, gamma: beta * y / (1 + y**10) - gamma * x,
    ),
]
