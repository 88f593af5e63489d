"""How far a field's functions of time move in a step. The rules are `engine.resolution`'s."""

import math
from typing import Any

import numpy as np

from nddekit.engine.mesh import TERMS, rates
from nddekit.engine.resolution import PHASE, PHASE_STEP, SHORTEST, TRANSITION, TRANSITION_WIDTH
from nddekit.engine.tolerance import scaled_size

from .reading import Key, Reading, numbers
from .search import Trial

# A field that hands t to Python or NumPy, as in math.sin(t), has no gauges and can only be sampled.
SAMPLES = 2000  # over the span
LEAST_SAMPLES = 2  # in a step
GOLDEN = (math.sqrt(5) - 1) / 2  # puts them unevenly, so that no period keeps time with them
SURPRISE = 30  # tolerances; a step's slope between its stages is less accurate than its end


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


def first_surprise(w: Any, n: int, trial: Trial) -> float:
    """The first sampled fraction of step n at which f is not the step's slope, or else 1."""
    mesh = w.mesh
    defect = w.step.spare
    h = mesh.width[n]
    count = LEAST_SAMPLES + int(SAMPLES * h / (mesh.end - mesh.start))
    for i in range(count):
        theta = (i + (1 + (i + 1) * GOLDEN % 1) / 3) / count
        f = w.rows.row(trial(theta).value)
        w.rows.mix(defect, 0, rates(mesh, n, theta), mesh.coef[n], TERMS)
        defect[0] = h * (defect[0] - f)
        if scaled_size(w, defect) > SURPRISE and theta * h > SHORTEST * mesh.resolution:
            return theta
    return 1.0
