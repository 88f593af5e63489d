"""Records with noise in the dynamics, made by Euler-Maruyama steps that use nothing of nddekit."""

from collections.abc import Callable, Sequence

import numpy as np


def euler_maruyama(
    rate: Callable,
    lags: Sequence[float],
    noise: Sequence[float],
    history: Sequence[float],
    t: np.ndarray,
    runs: int,
    rng: np.random.Generator,
    *,
    transient: float = 0.0,
    step: float = 0.01,
) -> np.ndarray:
    """Paths of dx = rate(t, x, *delayed) dt + noise dW, as (runs, len(t), states).

    `rate` gets arrays of shape (states, runs). The paths leave a constant history at -transient.
    Lags and times are rounded to whole steps.
    """
    back = [round(lag / step) for lag in lags]
    length = max(back, default=0) + 1
    ring = np.tile(np.reshape(history, (1, -1, 1)).astype(float), (length, 1, runs))
    wanted = np.round((t + transient) / step).astype(int)
    out = np.empty((runs, len(t), len(history)))
    kick = np.reshape(noise, (-1, 1)) * np.sqrt(step)
    k = 0
    for i, stop in enumerate(wanted):
        while k < stop:
            x = ring[k % len(ring)]
            delayed = [ring[(k - steps) % len(ring)] for steps in back]
            slope = np.reshape(rate(k * step - transient, x, *delayed), x.shape)
            k += 1
            ring[k % len(ring)] = x + step * slope + kick * rng.standard_normal(x.shape)
        out[:, i] = ring[k % len(ring)].T
    return out
