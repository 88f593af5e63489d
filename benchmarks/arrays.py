"""A network of 100 phase oscillators with 500 different lags, from its definition to its solution.

python -m benchmarks.arrays
"""

import jitcdde
import numpy as np
import symengine

import nddekit as nk

from .peers import compile_c
from .timing import duration, once, ratio, table

NODES = 100
LINKS = 500
COUPLING = 0.2
TIMES = np.linspace(0, 20, 41)


class Network:
    """x_i' = ω_i + K Σ_j A_ij sin(x_j(t - D_ij) - x_i), with random links and lags."""

    def __init__(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        self.links = random.permutation(np.arange(NODES**2) < LINKS).reshape(NODES, NODES)
        self.lags = random.uniform(0.5, 2, self.links.shape)
        self.omega = random.normal(1, 0.1, NODES)
        self.start = random.uniform(0, 2 * np.pi, NODES)

    def ours(self, rtol: float | None = None) -> np.ndarray:
        @nk.equation(shapes={"x": NODES})
        def oscillators(t, x, K=COUPLING):  # type: ignore[no-untyped-def]
            pull = self.links * np.sin(x(t - self.lags) - x(t)[:, None])
            return self.omega + K * pull.sum(axis=1)

        return nk.solve(oscillators(), self.start, TIMES, rtol=rtol).x.detach().numpy()

    def theirs(self) -> np.ndarray:
        y, t = jitcdde.y, jitcdde.t
        rates = [
            self.omega[i]
            + COUPLING
            * sum(symengine.sin(y(j, t - self.lags[i, j]) - y(i)) for j in np.flatnonzero(row))
            for i, row in enumerate(self.links)
        ]
        dde = jitcdde.jitcdde(rates, delays=self.lags[self.links], verbose=False)
        compile_c(dde)
        dde.constant_past(self.start, TIMES[0])
        dde.set_integration_parameters(rtol=1e-6, atol=1e-9)
        dde.adjust_diff(1e-8)
        return np.array([dde.integrate(time) for time in TIMES])


def row(seed: int) -> list[str]:
    """Each seed is a new network, so that SymPy remembers nothing of it."""
    network = Network(seed)
    found: list[np.ndarray] = []
    ours = once(lambda: found.append(network.ours()))
    theirs = once(lambda: found.append(network.theirs()))
    exact = network.ours(rtol=1e-10)
    errors = [f"{abs(x - exact).max():.0e}" for x in found]
    return [duration(ours), duration(theirs), ratio(theirs / ours, 2), *errors]


if __name__ == "__main__":
    nk.solve(nk.systems.logistic(), 1.0, [0, 1])  # loads the engine
    table(["nddekit", "jitcdde", "ratio", "our error", "its error"], map(row, range(3)))
