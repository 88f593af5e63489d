"""A lookup that crosses a breakpoint makes a new, smoother one. Steps stop on them all.

With a constant lag the time of a crossing is known beforehand. `crossings` finds the others.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .crossings import fence
from .impulses import reach_impulse
from .jumps import are_negligible, jump_across
from .lookups import edges, hold, level_ahead, move, probe, settle
from .mesh import IMPULSE, NO_JUMP, NO_PIECE, SMOOTH, append_break, resolve
from .outcome import BAD_DELAY, FUTURE, NO_LOOKUP, OK, OUTSIDE, fail
from .primitives import LAG_SLOT, SCRATCH_SLOT, inline
from .ties import is_corner

if TYPE_CHECKING:
    from .work import Work

DESCENDANTS = 250  # of one breakpoint; with many delays, error control finds the smoother ones
PLAIN_BREAKS = 2  # that a constant history has: its opening, and the initial time
ENDLESS = 2**62  # the depth at which breakpoints are followed for ever
FUTURE_SLACK = 1e-6  # of a step: a delay that vanishes may be this far below zero


def begin_lookups(w: Work) -> None:
    """Compute and check the lags, and put every lookup in its first segment."""
    lookups = w.lookups
    lookups.shortest = math.inf
    lookups.any_varying = 0
    lookups.any_switch = 0
    w.crossing.lookup = NO_LOOKUP
    w.crossing.stray = NO_LOOKUP
    w.crossing.idle = 0
    w.crossing.halted = NO_PIECE
    delays = 0
    for j in range(lookups.count):
        delays += reads_state(w, j)
        lookups.at[SCRATCH_SLOT, j] = math.nan
        if lookups.varying[j]:
            lookups.any_varying = 1
            lookups.any_switch |= lookups.eager[j] != 0 or lookups.event[j] != 0
        else:
            begin_constant_lag(w, j)
    if lookups.any_varying and w.outcome.status == OK:
        begin_varying(w)
    w.crossing.depth = choose_depth(w, delays)


def reads_state(w: Work, j: int) -> bool:
    """Whether lookup j reads the solution, and not an input."""
    return w.lookups.source[j] == w.breaks.sources - 1


def begin_constant_lag(w: Work, j: int) -> None:
    lookups = w.lookups
    mesh = w.mesh
    lag = -w.field.when(LAG_SLOT, j, 0.0, w.step.z)
    lookups.lag[j] = lag
    if not math.isfinite(lag) or (lookups.causal[j] and lag < 0):
        fail(w, BAD_DELAY, j)
    elif mesh.end - lag > w.breaks.latest[lookups.source[j]] + mesh.resolution:
        fail(w, OUTSIDE, j)
    resolve(mesh, lag)
    settle(w, j, mesh.start - lag - mesh.resolution)
    if reads_state(w, j):
        lookups.shortest = min(lookups.shortest, lag)


def begin_varying(w: Work) -> None:
    lookups = w.lookups
    lookups.settling = 1
    hold(w, w.mesh.first)
    probe(w, w.mesh.first, 0.0)
    lookups.settling = 0
    for j in range(lookups.count):
        s = lookups.at[SCRATCH_SLOT, j]
        w.gauges.origin[j] = s
        w.gauges.travel[j] = 0.0
        w.gauges.tied[j] = is_corner(w, j)
        w.gauges.noise[j] = 0.0
        if lookups.varying[j]:
            check_time(w, j, s, w.mesh.start, w.mesh.resolution)
        # A lag that starts from zero reads the solution at once. If α rose slowly, rounding would
        # place that crossing late, and a neutral term would hand on the false breakpoint.
        if lookups.varying[j] and lookups.neutral[j] and s == w.mesh.start:
            settle(w, j, s + w.mesh.resolution)


def choose_depth(w: Work, delays: int) -> int:
    """Follow breakpoints up to the method's order, or less far if sums of delays make too many."""
    dt = w.options.dt
    shortest = w.lookups.shortest
    # On a mesh with period τ every lookup falls where a stage once did, which keeps the order of
    # the delay's gradient. But the corners of a finely sampled Series would set the step for ever.
    corners = w.breaks.given - PLAIN_BREAKS
    if delays == 1 and 0 < dt <= shortest < math.inf and corners * dt <= shortest:
        return ENDLESS
    # A breakpoint's descendants are the sums of fewer than `depth` delays: a binomial coefficient.
    depth = 2
    descendants = 1 + delays
    while depth < w.method.order:
        descendants = descendants * (delays + depth) // depth
        if descendants > DESCENDANTS:
            break
        depth += 1
    return depth


def check_time(w: Work, j: int, s: float, t: float, slack: float) -> None:
    """Fail if a varying lookup, at the time t, reads the future or before its source begins."""
    if w.outcome.status == OK:
        w.lookups.lag[j] = t - s  # for the message
    if w.lookups.causal[j] and s > t + slack:
        fail(w, FUTURE, j)
    if s < w.breaks.earliest[w.lookups.source[j]]:
        fail(w, OUTSIDE, j)


def check_lookups(w: Work, n: int) -> None:
    """Take in where the varying lookups are at the end of step n, which has been accepted."""
    mesh = w.mesh
    probe(w, n, 1.0)
    slack = mesh.resolution + FUTURE_SLACK * mesh.width[n]
    for j in range(w.lookups.count):
        if w.lookups.varying[j]:
            s = w.lookups.at[SCRATCH_SLOT, j]
            w.gauges.travel[j] = max(w.gauges.travel[j], abs(s - w.gauges.origin[j]))
            check_time(w, j, s, mesh.left[n] + mesh.width[n], slack)
    if w.lookups.outside != NO_LOOKUP:
        fail(w, OUTSIDE, w.lookups.outside)


def cross_breakpoints(w: Work, n: int) -> float:
    """Make the crossings that fall on the start of step n. Return the next known one's time."""
    soonest = cross_due(w, n)
    if w.lookups.any_varying:
        fence(w, n)
    return soonest


def cross_due(w: Work, n: int) -> float:
    """The same, without getting ready for the step."""
    crossing = w.crossing
    if crossing.lookup != NO_LOOKUP:
        cross(w, n, crossing.lookup, crossing.direction, crossing.speed)
        crossing.lookup = NO_LOOKUP
    while True:
        soonest, which = next_known(w)
        if soonest > w.mesh.time + w.mesh.resolution or is_full(w):
            return soonest
        cross(w, n, which, 1, 1.0)


@inline
def next_known(w: Work) -> tuple[float, int]:
    """When a constant lag next meets a breakpoint, and which lookup does."""
    lookups = w.lookups
    soonest = math.inf
    which = NO_LOOKUP
    for j in range(lookups.count):
        if not lookups.varying[j]:
            due = w.breaks.time[lookups.segment[j] + 1] + lookups.lag[j]
            if due < soonest:
                soonest = due
                which = j
    return soonest, which


@inline
def is_full(w: Work) -> bool:
    """Whether there is no room to record another jump."""
    return w.jumps.count >= w.mesh.room


def cross(w: Work, n: int, j: int, direction: int, speed: float) -> None:
    """Move lookup j to its next segment at the start of step n, where dα_j/dt = speed."""
    level = level_ahead(w, j, direction)
    w.mesh.rough[n] = 1
    if level == IMPULSE:
        reach_impulse(w, j, direction, speed)
        return
    jump = NO_JUMP
    new_level = level + 1  # a jump in one derivative of f is one in the next of x
    if w.lookups.neutral[j] and level > 0 and crowded(w, j):
        new_level += 1
    if level == 0 or w.lookups.any_switch:
        jump = jump_across(w, n, j, direction, speed, level == 0)
    else:
        move(w, j, direction)
    if w.lookups.neutral[j] and level == 0 and are_negligible(w, jump):
        new_level += 1
    record_break(w, n, new_level, jump)


def crowded(w: Work, j: int) -> bool:
    """Whether the breakpoints that lookup j makes may lie closer together than adaptive steps.

    A neutral term's never smooth out, and with a lag that varies they can pile up or multiply
    without end. Once x' has no jump at them, they are treated as if they did smooth out.
    """
    low, high = edges(w, j)
    return w.method.adaptive != 0 and (w.lookups.varying[j] != 0 or high - low < w.control.h)


def record_break(w: Work, n: int, level: int, jump: int) -> None:
    """Note that the solution has a breakpoint at the start of step n, which moves with a jump."""
    breaks = w.breaks
    if breaks.piece[breaks.count - 1] != n:
        if level >= w.crossing.depth:
            return
        append_break(w, w.mesh.left[n], n, SMOOTH)
    last = breaks.count - 1
    if level < breaks.level[last]:
        breaks.level[last] = level
        breaks.jump[last] = jump
