"""Keeping a step short enough that nothing can hide between its stages.

The error estimate sees f only at the stages, so it is blind to a pulse between two of them. A
pulse can come from four places, and each is held to its own scale, whatever the span:

- a function of time in f, which is watched through its argument (see `nddekit.models.gauges`);
- a steep function of the state, such as exp(-((y - c) / w)²), which is watched in the same way;
- a stretch of the past that needed short steps or pieces, and that a lookup is now passing;
- a lookup's own time, if that varies.

A step's *crowding* is its length over the longest that these allow.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .lookups import piece_at
from .methods import IMPLICIT_E
from .primitives import TINY, Floats, Ints, inline, sized

if TYPE_CHECKING:
    from .work import Work

# The kinds of gauge, and how far each may move in one step.
PHASE = 0  # the argument of a sine: by PHASE_STEP radians
TRANSITION = 1  # of exp or tanh: by TRANSITION_WIDTH near 0, and by a factor e further out
RATIO = 2  # of log, or a divisor: by a factor e
# Where a step passes over the peak of -|u|, its stages see that change by a factor 1.8 at least.
BUMP = 3  # of exp or tanh of the state: as a TRANSITION near 0, and by a factor √e further out
PHASE_STEP = 2.0
TRANSITION_WIDTH = 2.0
BUMP_WIDTH = 2 * TRANSITION_WIDTH
SLIGHT = 0.25  # a crowding that hardly limits the next step, so that a bound on it will do
# A BUMP can hide only from stages at which its function has levelled off. That seldom happens in a
# network, so if there are no other gauges they *sleep* until a step ends with one beyond this.
LEVELLED = 16.0
WAKING = 2.0  # the crowding of that step, which is tried again

DETAILS_PER_STEP = 6.0  # the stages then lie at most three of the past's own steps apart
SHORTEST = 1e4  # times the resolution: a singular gauge asks for ever shorter steps, and gets this

# A varying α_j is followed to this fraction of how far it has moved, or else to its rounding.
TIME_RTOL = 2e-5
TIME_ROUNDING = 1e-13
FIRST_STIR = 1e-4  # of the span: an α_j that starts from rest has no scale, and this is trusted


class Gauges:
    """The range of each gauge in the present step, and of each varying α_j in the solve."""

    kind: Ints = sized("gauges")
    value: Floats = sized("gauges")
    low: Floats = sized("gauges")
    high: Floats = sized("gauges")
    asleep: int

    origin: Floats = sized("lookups")  # α_j at the start
    travel: Floats = sized("lookups")  # the furthest that it has been from there
    tied: Ints = sized("lookups")  # whether it may be a corner's mere noise; see `ties`
    noise: Floats = sized("lookups")


def begin_gauges(w: Work) -> None:
    """Begin a march."""
    w.gauges.asleep = 1 if w.field.gauges else 0
    for g in range(w.field.gauges):
        if w.gauges.kind[g] != BUMP:
            w.gauges.asleep = 0


@inline
def reset_gauges(w: Work) -> None:
    """Begin a pass over the stages."""
    if w.gauges.asleep:
        return
    for g in range(w.field.gauges):
        w.gauges.low[g] = math.inf
        w.gauges.high[g] = -math.inf


def watch_gauges(w: Work, t: float) -> None:
    """Widen each gauge's range to hold its value at the present stage."""
    gauges = w.gauges
    if gauges.asleep:
        return
    w.field.read_gauges(t, w.step.z, gauges.value)
    for g in range(w.field.gauges):
        if gauges.value[g] < gauges.low[g]:
            gauges.low[g] = gauges.value[g]
        if gauges.value[g] > gauges.high[g]:
            gauges.high[g] = gauges.value[g]


@inline
def crowding(w: Work, n: int, slot: int) -> float:
    """The crowding of the try at step n, whose stages begin at this slot."""
    worst = 0.0
    gauges = w.gauges
    if not gauges.asleep:
        for g in range(w.field.gauges):
            worst = max(worst, gauge_crowding(gauges.kind[g], gauges.low[g], gauges.high[g]))
    elif w.step.misfit <= 1 and any_levelled(w, n):
        gauges.asleep = 0
        worst = WAKING
    for j in range(w.lookups.count):
        if w.lookups.varying[j]:
            first, last = stage_range(w, slot, j)
            newest = piece_at(w, j, last - w.mesh.resolution, n)
            worst = max(worst, time_crowding(w, n, slot, j))
        else:
            first = w.mesh.left[n] - w.lookups.lag[j]
            last = first + w.mesh.width[n]
            newest = w.lookups.cursor[j]
        worst = max(worst, past_crowding(w, j, min(newest, n - 1), first, last))
    return min(worst, w.mesh.width[n] / (SHORTEST * w.mesh.resolution))


def any_levelled(w: Work, n: int) -> bool:
    """Whether some gauge is beyond LEVELLED at the last stage of step n."""
    w.field.read_gauges(w.mesh.left[n] + w.mesh.width[n], w.step.z, w.gauges.value)
    levelled = False
    for g in range(w.field.gauges):
        levelled |= abs(w.gauges.value[g]) > LEVELLED
    return levelled


def gauge_crowding(kind: int, low: float, high: float) -> float:
    """How far a gauge has moved, over how far it may."""
    if not low < high:
        return 0.0
    if kind == PHASE:
        return (high - low) / PHASE_STEP
    if kind == BUMP and high - low < SLIGHT * TRANSITION_WIDTH:
        return (high - low) / TRANSITION_WIDTH
    if kind == BUMP:
        return 2 * (math.asinh(high / BUMP_WIDTH) - math.asinh(low / BUMP_WIDTH))
    if kind == TRANSITION:
        return math.asinh(high / TRANSITION_WIDTH) - math.asinh(low / TRANSITION_WIDTH)
    return abs(math.log(high / low)) if low > 0 or high < 0 else math.inf


@inline
def past_crowding(w: Work, j: int, piece: int, first: float, last: float) -> float:
    """The same for lookup j, which passes over the past from first to last, as far as the piece."""
    mesh = w.mesh
    oldest = w.breaks.piece[w.lookups.segment[j]]
    finest = math.inf
    while piece >= oldest:
        finest = min(finest, mesh.detail[piece])
        if mesh.left[piece] <= first + mesh.resolution:
            break
        piece -= 1
    return (last - first) / (DETAILS_PER_STEP * finest)


def stage_range(w: Work, slot: int, j: int) -> tuple[float, float]:
    """The least and the greatest α_j among the stages."""
    low = w.lookups.at[slot, j]
    high = low
    for i in range(1, w.method.stages):
        low = min(low, w.lookups.at[slot + i, j])
        high = max(high, w.lookups.at[slot + i, j])
    return low, high


def time_crowding(w: Work, n: int, slot: int, j: int) -> float:
    """The same for a varying α_j itself, from the method's error estimate for its integral."""
    origin = w.gauges.origin[j]
    travel = w.gauges.travel[j]
    error = 0.0
    for i in range(w.method.stages):
        moved = w.lookups.at[slot + i, j] - origin
        error += moved * (IMPLICIT_E[i] if w.mesh.implicit[n] else float(w.method.e[1 + i]))
        travel = max(travel, abs(moved))
    allowed = TIME_RTOL * travel + TIME_ROUNDING * abs(origin) + w.gauges.noise[j] + TINY
    crowded = (abs(error) / allowed) ** (1 / (w.method.error_order + 1))
    if w.gauges.travel[j] == 0:
        return min(crowded, w.mesh.width[n] / (FIRST_STIR * (w.mesh.end - w.mesh.start)))
    return crowded
