"""How far a field's functions of time move in a step. The rules are `engine.resolution`'s."""

import math
from typing import Any

import numpy as np

from nddekit.engine.control import SAFETY
from nddekit.engine.mesh import TERMS, rates
from nddekit.engine.resolution import PHASE, PHASE_STEP, TRANSITION, TRANSITION_WIDTH

from .locating import Trial
from .reading import Key, Reading, numbers

# A field that hands t to Python or NumPy, as in math.sin(t), has no gauges and can only be sampled.
SAMPLES = 1000  # over the span
GOLDEN = (math.sqrt(5) - 1) / 2  # puts them unevenly, so that no period keeps time with them
SURPRISE = 30  # tolerances; a step's slope between its stages is less accurate than its end
SMALL_STATE = 1e-3  # of the largest: a state below this may be mere rounding, and borrows that size


class Spread:
    """The range of every entry of every gauge, over the stages so far."""

    def __init__(self) -> None:
        self.ranges: dict[Key, tuple[np.ndarray, np.ndarray]] = {}

    def widen(self, reading: Reading, fresh: bool) -> float:
        """Take in a stage, the first if `fresh`. Return the widest range over what is allowed."""
        if fresh:
            self.ranges.clear()
        worst = 0.0
        for key, (kind, argument) in reading.gauges.items():
            g = numbers(argument)
            low, high = self.ranges.get(key, (g, g))
            if low.shape == g.shape:
                low = np.minimum(low, g)
                high = np.maximum(high, g)
                self.ranges[key] = low, high
                crowding = _crowding(kind, low, high, reading.sharpness)
                worst = np.fmax.reduce(crowding, initial=worst)  # which passes over NaN
        return float(worst)


def _crowding(kind: int, low: np.ndarray, high: np.ndarray, sharpness: float) -> np.ndarray:
    if kind == PHASE:
        return (high - low) * sharpness / PHASE_STEP
    if kind == TRANSITION:
        return np.arcsinh(high / TRANSITION_WIDTH) - np.arcsinh(low / TRANSITION_WIDTH)
    return abs(np.log(np.maximum(high / low, 0)))  # infinite, if it passes through 0


def step_to_surprise(w: Any, n: int, trial: Trial) -> float | None:
    """Sample f along step n. If it is not the step's slope, return a shorter step to try.

    No step is cut below the samples' spacing, since its own stages then lie closer than they do.
    """
    mesh = w.mesh
    h = mesh.width[n]
    spacing = (mesh.end - mesh.start) / SAMPLES
    if h < 2 * spacing or w.options.max_step < math.inf:  # the user's bound takes their place
        return None
    tolerance = w.tolerance
    size = w.rows.larger(tolerance.peak, abs(w.step.new[0, :])) + SMALL_STATE * tolerance.largest
    allowed = SURPRISE * (w.options.rtol * size + tolerance.absolute)
    count = math.ceil(h / spacing)
    for i in range(count):
        theta = (i + (1 + (i + 1) * GOLDEN % 1) / 3) / count
        w.rows.mix(w.step.spare, 0, rates(mesh, n, theta), mesh.coef[n], TERMS)
        defect = h * abs(w.step.spare[0, :] - w.rows.row(trial(theta).value.detach()))
        if w.rows.worst(defect / allowed) > 1:
            return max(min(theta, SAFETY) * h, spacing)
    return None
