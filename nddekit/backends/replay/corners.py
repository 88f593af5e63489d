"""Stops around the times at which a solution passes a corner of its field, such as ReLU's.

The gradient's integrand jumps there. So its error is of the order of the step that holds the
corner, and a stop on either side makes that step a sliver.
"""

from collections.abc import Callable

import numpy as np

SAMPLES = 3  # in each step
SECANTS = 3
# How far each stop is from the corner, over rtol and the step. The stops move the corner a little.
SLIVER = 300
WIDEST_SLIVER = 0.01  # of the step

Reader = Callable[[np.ndarray], np.ndarray]  # from n times to the corners' arguments, (n, corners)


def crossings(read: Reader, nodes: np.ndarray, most: int) -> np.ndarray:
    """The times at which an argument changes sign, unless there are more than `most`."""
    even = np.linspace(nodes[:-1], nodes[1:], SAMPLES, endpoint=False, axis=1)
    times = np.append(even, nodes[-1])
    g = read(times)
    row, entry = np.nonzero(g[:-1] * g[1:] < 0)
    if not 0 < len(row) <= most:
        return np.empty(0)
    early, late = times[row], times[row + 1]
    before, after = g[row, entry], g[row + 1, entry]
    for _ in range(SECANTS):
        middle = early + (late - early) * before / (before - after)
        value = read(middle)[np.arange(len(row)), entry]
        passed = value * before <= 0
        early, before = np.where(passed, (early, before), (middle, value))
        late, after = np.where(passed, (middle, value), (late, after))
    return early + (late - early) * before / (before - after)


def stops(times: np.ndarray, nodes: np.ndarray, lags: list[float], rtol: float) -> np.ndarray:
    """A stop on either side of each of the times, and one where each delay brings it back."""
    width = np.diff(nodes)[nodes[1:-1].searchsorted(times)]
    margin = min(SLIVER * rtol, WIDEST_SLIVER) * width
    every = np.concatenate([times - margin, times + margin, *(times + lag for lag in lags)])
    return every[every < nodes[-1]]
