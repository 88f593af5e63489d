"""Finding the times at which a lookup crosses a breakpoint, and so makes a new, smoother one."""

import math

from .past import append_break, look_up, powers, settle
from .tableaus import TERMS
from .work import (
    BAD_DELAY,
    FUTURE,
    LAG_SLOT,
    OK,
    OUTSIDE,
    SCRATCH_SLOT,
    Work,
    shared,
)

DESCENDANTS = 250  # of one breakpoint; with many delays, error control finds the smoother ones


@shared
def fail(w: Work, status: int, j: int) -> None:
    """Stop the solve, on account of lookup j."""
    if w.status == OK:
        w.status, w.culprit = status, j


@shared
def prepare_lookups(w: Work) -> None:
    """Compute and check the lags, and put every lookup in its first segment."""
    w.shortest, w.any_varying, delays = math.inf, 0, 0
    for j in range(w.lookups):
        state = w.source[j] == w.sources - 1
        delays += state
        w.at[SCRATCH_SLOT * w.lookups + j] = math.nan
        if w.varying[j]:
            w.any_varying = 1
            continue
        lag = w.lag[j] = -w.when(LAG_SLOT, j, 0.0)
        if not math.isfinite(lag) or (w.causal[j] and lag < 0):
            fail(w, BAD_DELAY, j)
        elif w.end - lag > w.latest[w.source[j]] + w.resolution:
            fail(w, OUTSIDE, j)
        settle(w, j, w.start - lag - w.resolution)
        if state:
            w.shortest = min(w.shortest, lag)
    if w.any_varying and w.status == OK:
        w.settling = 1
        hold(w, w.first)
        probe(w, w.first, 0.0)
        w.settling = 0
        for j in range(w.lookups):
            w.origin[j], w.reach[j] = w.at[SCRATCH_SLOT * w.lookups + j], 0.0
        check_causes(w, w.start, w.resolution)

    w.depth, descendants = 2, 1 + delays
    while w.depth < w.order and descendants * (delays + w.depth) <= DESCENDANTS * w.depth:
        descendants = descendants * (delays + w.depth) // w.depth
        w.depth += 1
    # On a mesh with period τ every lookup falls where a stage once did. That is not worth having
    # if the corners of a finely sampled Series would then set the step for ever.
    corners = w.given_breaks - 2
    if delays == 1 and 0 < w.dt <= w.shortest < math.inf and corners * w.dt <= w.shortest:
        w.depth = 2**62


@shared
def hold(w: Work, n: int) -> None:
    """Make piece n constant, so that a lookup with no lag can read it before step n is taken."""
    w.width[n] = 1.0
    w.clear(w.coef[n])
    w.put(w.coef[n], 0, 1.0, w.k, 0)


@shared
def probe(w: Work, n: int, theta: float) -> int:
    """Fill z at a fraction θ of piece n. Return a lookup that is outside its segment, or -1."""
    w.strayed, outside = -1, w.outside  # only the stages count as reading beyond a source
    w.mix(w.z, 0, powers(theta), w.coef[n], TERMS)
    look_up(w, n, n, SCRATCH_SLOT, w.left[n] + theta * w.width[n], 0.5 - theta)
    w.outside = outside
    return w.strayed


@shared
def check_causes(w: Work, t: float, slack: float) -> None:
    """Fail if the last probe, at the time t, looked into the future."""
    for j in range(w.lookups):
        if w.varying[j] and w.causal[j] and w.at[SCRATCH_SLOT * w.lookups + j] > t + slack:
            fail(w, FUTURE, j)


@shared
def cross(w: Work, n: int, j: int, direction: int, speed: float) -> None:
    """Move lookup j to the next segment, at the start of step n, where dα_j/dt = speed.

    If the value jumps there, so does f, at a time that moves with α_j. That shifts x by
    δα_j Δf / speed, which is kept as a kick.
    """
    level = w.break_level[w.segment[j] + (direction > 0)]
    kicked = level == 0 and speed != 0
    if kicked:
        hold(w, n)
        probe(w, n, 0.0)
        w.field(SCRATCH_SLOT, w.left[n], -1.0 / speed, w.kick, w.kicks)
    w.segment[j] += direction
    w.rough[n] = 1
    if kicked:
        w.settling = 1  # an α that depends on this lookup's value jumps with it
        probe(w, n, 0.0)
        w.settling = 0
        w.field(SCRATCH_SLOT, w.left[n], 1.0 / speed, w.spare, 0)
        w.add(w.kick, w.kicks, 1.0, w.spare, 0)
        if w.carrying:
            w.drift(SCRATCH_SLOT if w.varying[j] else LAG_SLOT, j, w.k, 0, w.kick, w.kicks)
        w.kick_piece[w.kicks], w.kick_lookup[w.kicks] = n, j
        w.kicks += 1
    if w.break_piece[w.breaks - 1] == n:
        w.break_level[w.breaks - 1] = min(w.break_level[w.breaks - 1], level + 1)
    elif level + 1 < w.depth:
        append_break(w, w.left[n], n, level + 1)


@shared
def cross_due(w: Work, n: int) -> float:
    """Make the crossings of constant lags that fall on the start of step n. Return the next."""
    while True:
        soonest, which = math.inf, -1
        for j in range(w.lookups):
            if not w.varying[j] and w.break_time[w.segment[j] + 1] + w.lag[j] < soonest:
                soonest, which = w.break_time[w.segment[j] + 1] + w.lag[j], j
        if soonest > w.left[n] + w.resolution or w.kicks >= w.room:
            return soonest
        cross(w, n, which, 1, 1.0)


@shared
def fence(w: Work, n: int) -> None:
    """Bound each α_j by its segment, widened to where the last crossing left it."""
    hold(w, n)
    probe(w, n, 0.0)
    for j in range(w.lookups):
        s = w.at[SCRATCH_SLOT * w.lookups + j]
        w.lowest[j] = min(w.break_time[w.segment[j]], s)
        w.highest[j] = max(w.break_time[w.segment[j] + 1], s)


@shared
def first_crossing(w: Work, n: int) -> float:
    """The fraction of trial step n at which a varying lookup first leaves its segment, or 1."""
    low, high = 0.0, 0.125
    while probe(w, n, high) < 0:
        if high == 1.0:
            return 1.0
        low, high = high, high + 0.125
    while high - low > max(1e-5 * w.rtol, 1e-15):
        middle = (low + high) / 2
        if probe(w, n, middle) < 0:
            low = middle
        else:
            high = middle
    w.event = probe(w, n, high)
    w.direction, record = w.heading, SCRATCH_SLOT * w.lookups + w.event
    probe(w, n, high + 1e-4)
    after = w.at[record]
    probe(w, n, high - 1e-4)
    w.speed = (after - w.at[record]) / (2e-4 * w.width[n])
    return high


@shared
def lookup_error(w: Work, slot: int) -> float:
    """How poorly the stages resolve the varying α_j. Past 1, a crossing could slip between them."""
    worst = 0.0
    for j in range(w.lookups):
        if w.varying[j]:
            error, reach = 0.0, w.reach[j]
            for i in range(w.stages):
                s = w.at[(slot + i) * w.lookups + j] - w.origin[j]
                error += float(w.a[w.stages + 1][1 + i]) * s
                reach = max(reach, abs(s))
            worst = max(worst, abs(error) / (2e-5 * reach + 1e-13 * abs(w.origin[j]) + 1e-300))
            if w.reach[j] == 0:  # an α that starts from rest has no scale yet
                worst = min(worst, w.width[w.count] / (1e-4 * (w.end - w.start)))
    return worst
