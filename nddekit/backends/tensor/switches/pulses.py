"""How far a field's gauges move in a step. The rules are `engine.resolution`'s."""

import itertools
import math
from collections.abc import Sequence, Set
from typing import Any

import numpy as np
from torch import Tensor

from nddekit.engine.mesh import TERMS, rates
from nddekit.engine.resolution import (
    BUMP,
    BUMP_WIDTH,
    LEVELLED,
    PHASE,
    PHASE_STEP,
    TRANSITION,
    TRANSITION_WIDTH,
)
from nddekit.errors import SolveError

from .locating import Trial
from .reading import Key, Reading, numbers

# A field that hands t to Python or NumPy, as in math.sin(t), has no gauges and can only be sampled.
SAMPLES = 1000  # over the span, at first
MOST_SAMPLES = 256 * SAMPLES
TOO_BRIEF = (
    "The field has a pulse near t = {:g} that is too brief for {:,} samples of the span, so others "
    "may have been missed. It is sampled because t leaves PyTorch, as by float(t). Keep t a "
    "tensor, as in (t % 24 < 1), use an nk.Series for a table, or give max_step."
)
GOLDEN = (math.sqrt(5) - 1) / 2  # puts them unevenly, so that no period keeps time with them
MOST_CORNERS = 8  # of hidden units that are sampled in one step
JUST_PAST = 1e-3  # of a step. A window that is narrower rises so steeply as to pass for a jump
SURPRISE = 30  # tolerances; a step's slope between its stages is less accurate than its end
SMALL_STATE = 1e-3  # of the largest: a state below this may be mere rounding, and borrows that size


class Spread:
    """The range of every entry of every gauge, over the stages so far."""

    def __init__(self) -> None:
        self.ranges: dict[Key, tuple[np.ndarray, np.ndarray]] = {}
        self.steep: set[Key] = set()  # the functions of the state that have levelled off

    def wake(self, reading: Reading) -> bool:
        """Watch from now on the bumps that have levelled off. Say if any are new."""
        asleep = reading.bumps.keys() - self.steep
        levelled = {key for key in asleep if (reading.bumps[key].abs() > LEVELLED).any()}
        self.steep |= levelled
        return bool(levelled)

    def widen(self, reading: Reading, fresh: bool, roots: bool, finest: float) -> float:
        """Take in a stage, the first if `fresh`. Return the widest range over what is allowed.

        A bump's counts as no more than `finest`.
        """
        if fresh:
            self.ranges.clear()
        worst = 0.0
        gauges = reading.gauges | reading.root_gauges if roots else reading.gauges
        bumps = {key: (BUMP, x) for key, x in reading.bumps.items() if key in self.steep}
        for key, (kind, argument) in (gauges | bumps).items():
            g = numbers(argument)
            low, high = self.ranges.get(key, (g, g))
            if low.shape == g.shape:
                low = np.minimum(low, g)
                high = np.maximum(high, g)
                self.ranges[key] = low, high
                crowding = _crowding(kind, low, high, reading.sharpness)
                if kind == BUMP:
                    crowding = np.minimum(crowding, finest)
                worst = np.fmax.reduce(crowding, initial=worst)  # which passes over NaN
        return float(worst)


def _crowding(kind: int, low: np.ndarray, high: np.ndarray, sharpness: float) -> np.ndarray:
    if kind == PHASE:
        return (high - low) * sharpness / PHASE_STEP
    if kind == TRANSITION:
        return np.arcsinh(high / TRANSITION_WIDTH) - np.arcsinh(low / TRANSITION_WIDTH)
    if kind == BUMP:
        return 2 * (np.arcsinh(high / BUMP_WIDTH) - np.arcsinh(low / BUMP_WIDTH))
    return abs(np.log(np.maximum(high / low, 0)))  # infinite, if it passes through 0


class Sampler:
    """Looks for pulses in a field whose use of t is out of sight.

    A pulse that only one sample meets has only been *glimpsed*. Others like it may have been
    missed, so the samples are then doubled.
    """

    def __init__(self, w: Any) -> None:
        self.w = w
        self.count = SAMPLES

    @property
    def spacing(self) -> float:
        """No step is cut below this for the samples' sake, as its own stages then lie closer."""
        return float(self.w.mesh.end - self.w.mesh.start) / self.count

    def fractions(self, n: int) -> list[float]:
        """Where to sample step n."""
        count = math.ceil(self.w.mesh.width[n] / self.spacing)
        if count <= 1 or self.w.options.max_step < math.inf:  # the user's bound takes their place
            return []
        return [(i + (1 + (i + 1) * GOLDEN % 1) / 3) / count for i in range(count)]

    def refine(self, n: int, trial: Trial, theta: float) -> bool:
        """Double the samples if a surprise at this fraction of step n is a glimpse. Say if so."""
        mesh = self.w.mesh
        gap = self.spacing / mesh.width[n]
        if not gap < theta < 1 - gap:
            return False
        around = max(_defect(self.w, n, trial, other) for other in (theta - gap, theta + gap))
        if _defect(self.w, n, trial, theta) < SURPRISE * around:
            return False
        if self.count >= MOST_SAMPLES:
            time = mesh.time + theta * mesh.width[n]
            raise SolveError(TOO_BRIEF.format(time, self.count), time)
        self.count *= 2
        return True


def corner_samples(trial: Trial, gates: Set[Key]) -> list[float]:
    """Where the steepest hidden units turn their corners. A window that they make peaks on one."""

    def bends(reading: Reading) -> dict[Key, Tensor]:
        gated = gates & reading.switches.keys()
        return reading.bends | {key: reading.switches[key].form.argument for key in gated}

    found: list[tuple[float, float]] = []
    at_end = bends(trial(1.0))
    for key, first in bends(trial(0.0)).items():
        last = at_end.get(key)
        if last is None or last.shape != first.shape or not first.numel():
            continue
        units = first.shape[-1] if first.ndim else 1
        a = numbers(first).reshape(-1, units)
        b = numbers(last).reshape(-1, units)
        movement = np.where(a * b < 0, abs(a - b), 0)
        steepest = movement.argmax(0), np.arange(units)  # member of the batch, for each unit
        found += zip(movement[steepest], (a / (a - b))[steepest], strict=True)
    chosen = sorted(found, reverse=True)[:MOST_CORNERS]
    return sorted({float(theta) for movement, theta in chosen if movement > 0})


def window_samples(corners: Sequence[float]) -> list[float]:
    """Where a window may show, if continuous switches flip at these fractions of the step."""
    ends = [0.0, *sorted(corners)]
    between = [(early + late) / 2 for early, late in itertools.pairwise(ends)]
    return between + [theta + JUST_PAST for theta in corners if theta + JUST_PAST < 1]


def first_surprise(w: Any, n: int, trial: Trial, samples: Sequence[float]) -> float | None:
    """The first of these fractions of step n at which f is not the step's slope."""
    return next((theta for theta in samples if _defect(w, n, trial, theta) > SURPRISE), None)


def _defect(w: Any, n: int, trial: Trial, theta: float) -> float:
    """How far f is from the slope at this fraction of step n, in tolerances."""
    mesh = w.mesh
    tolerance = w.tolerance
    size = w.rows.larger(tolerance.peak, abs(w.step.new[0, :])) + SMALL_STATE * tolerance.largest
    allowed = w.options.rtol * size + tolerance.absolute
    value = trial(theta).value.detach()
    w.rows.mix(w.step.spare, 0, rates(mesh, n, theta), mesh.coef[n], TERMS)
    return w.rows.worst(mesh.width[n] * abs(w.step.spare[0, :] - w.rows.row(value)) / allowed)
