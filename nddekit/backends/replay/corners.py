"""Stops around the times at which a solution passes a corner of its field, such as ReLU's.

The gradient's integrand jumps there. So its error is of the order of the step that holds the
corner, and a stop on either side makes that step a sliver.

Ramps may also make a window so narrow that the steps never feel it. It then peaks on a corner,
between two, or where a corner's argument turns back. So f is checked at those times.
"""

from collections.abc import Callable

import numpy as np

from ..tensor.switches.pulses import SURPRISE

SAMPLES = 3  # in each step
SECANTS = 3
# How far each stop is from the corner, over rtol and the step. The stops move the corner a little.
SLIVER = 300
WIDEST_SLIVER = 0.01  # of the step
WINDOW_SECANTS = 6
MOST_PEAKS = 500  # of each kind, at which f is checked
GLARING = 3e4  # tolerances. A plain corner leaves up to about 1e3, unless the estimate was blind
NUDGE = 1e-3  # of a step, over which an argument's slope is taken
# Fractions of a step. A window that lies between two stages covers fewer than half of them.
ELSEWHERE = (0.1, 0.15, 0.4, 0.55, 0.7, 0.85, 0.95)

Reader = Callable[[np.ndarray], np.ndarray]  # from n times to the corners' arguments, (n, corners)


def crossings(read: Reader, nodes: np.ndarray, most: int) -> np.ndarray:
    """The times at which an argument changes sign, unless there are more than `most`.

    One that reaches or leaves zero just on a node counts too: a stage there may get either slope.
    """
    times = _samples(nodes)
    g = read(times)
    found = np.argwhere(g[:-1] * g[1:] < 0)
    passed = _zeros(read, times, g, found if len(found) <= most else found[:0], SECANTS)
    zero = np.pad(g == 0, [(1, 1), (0, 0)], mode="edge")
    touching = (zero[1:-1] & ~(zero[:-2] & zero[2:])).any(axis=1)
    return np.append(passed, nodes[touching[::SAMPLES]])


def _samples(nodes: np.ndarray) -> np.ndarray:
    even = np.linspace(nodes[:-1], nodes[1:], SAMPLES, endpoint=False, axis=1)
    return np.append(even, nodes[-1])


def _zeros(
    read: Reader, times: np.ndarray, g: np.ndarray, found: np.ndarray, secants: int
) -> np.ndarray:
    """The zero of g = read(times) that follows each (row, entry) in `found`."""
    if not len(found):
        return np.empty(0)
    row, entry = found.T
    early, late = times[row], times[row + 1]
    before, after = g[row, entry], g[row + 1, entry]
    for _ in range(secants):
        middle = early + (late - early) * before / (before - after)
        value = read(middle)[np.arange(len(row)), entry]
        passed = value * before <= 0
        early, before = np.where(passed, (early, before), (middle, value))
        late, after = np.where(passed, (middle, value), (late, after))
    return early + (late - early) * before / (before - after)


def missed_window(read: Reader, defect: Reader, nodes: np.ndarray, tolerance: np.ndarray) -> bool:
    """Whether f is far from the slope where a window could peak, as it is not elsewhere.

    `defect` gives that distance for each state, and `tolerance` is (steps, states).
    """
    widths = np.diff(nodes)

    def slopes(times: np.ndarray) -> np.ndarray:
        nudge = NUDGE * widths[nodes[1:-1].searchsorted(times)]
        before, after = np.clip([times - nudge, times + nudge], nodes[0], nodes[-1])
        return (read(after) - read(before)) / (after - before)[:, None]

    times = _samples(nodes)
    g = read(times)
    rates = slopes(times)
    passes = g[:-1] * g[1:] < 0
    reach = np.maximum(abs(rates[:-1]), abs(rates[1:])) * np.diff(times)[:, None]
    grazes = (rates[:-1] * rates[1:] < 0) & (abs(g[:-1]) < reach)
    passed = _zeros(read, times, g, np.argwhere(passes)[:MOST_PEAKS], WINDOW_SECANTS)
    turned = _zeros(slopes, times, rates, np.argwhere(grazes)[:MOST_PEAKS], WINDOW_SECANTS)
    marks = np.sort(np.append(passed, turned))
    if not len(marks):
        return False
    peaks = np.append(marks, (marks[:-1] + marks[1:]) / 2)
    step = nodes[1:-1].searchsorted(peaks)
    excess = defect(peaks)
    allowed = tolerance[step] / widths[step, None]
    if (excess > GLARING * allowed).any():
        return True
    doubtful = (excess > SURPRISE * allowed).any(axis=1)
    if not doubtful.any():
        return False
    steps, own = np.unique(step[doubtful], return_inverse=True)
    elsewhere = nodes[steps, None] + np.outer(widths[steps], ELSEWHERE)
    usual = np.median(defect(elsewhere.ravel()).reshape(*elsewhere.shape, -1), axis=1)
    return bool((excess[doubtful] > SURPRISE * (usual[own] + allowed[doubtful])).any())


def stops(times: np.ndarray, nodes: np.ndarray, lags: list[float], rtol: float) -> np.ndarray:
    """A stop on either side of each of the times, and one where each delay brings it back."""
    width = np.diff(nodes)[nodes[1:-1].searchsorted(times)]
    margin = min(SLIVER * rtol, WIDEST_SLIVER) * width
    every = np.concatenate([times - margin, times + margin, *(times + lag for lag in lags)])
    return every[(nodes[0] < every) & (every < nodes[-1])]
