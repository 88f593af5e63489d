"""The forward loop: Runge-Kutta steps that leave polynomials for later steps to look up."""

import math

from .breakpoints import (
    check_causes,
    cross,
    cross_due,
    fail,
    fence,
    first_crossing,
    lookup_error,
    prepare_lookups,
    probe,
)
from .past import NO_PIECE, look_up
from .work import (
    CRAWLING,
    FIRST_SLOT,
    FULL,
    IMPLICIT,
    INTERRUPTED,
    NOT_FINITE,
    OK,
    OUTSIDE,
    SCRATCH_SLOT,
    SLIDING,
    STALLED,
    STEP_LIMIT,
    Work,
    inlined,
    shared,
)

PACE_WINDOW = 1000  # steps from which the length of the whole solve is forecast


@inlined
def first_slot(w: Work, n: int) -> int:
    """The slot of step n's first stage."""
    return FIRST_SLOT + (n - w.first) * w.stages * w.taped


@inlined
def reuses(w: Work, n: int) -> bool:
    """Whether step n's first stage is the last stage of the step before."""
    return w.dt == 0 and n > w.first and not w.rough[n] and not w.any_varying


@shared
def take_stages(w: Work, n: int, newest: int) -> None:
    """k_i = f(t + c_i h, x + h Σ a_ij k_j, the looked-up past), for each stage of step n."""
    h, slot = w.width[n], first_slot(w, n)
    w.overlaps, w.strayed, w.outside = 0, -1, -1
    for i in range(1 if reuses(w, n) else 0, w.stages):
        t = w.left[n] + w.c[i] * h
        w.mix(w.z, 0, w.a[i], w.k, 1 + i)
        look_up(w, n, newest, slot + i, t, 0.5 - w.c[i])
        w.field(slot + i, t, h, w.k, 1 + i)
        w.evaluations += 1


@shared
def attempt(w: Work, n: int, h: float) -> float:
    """Try step n. Return its error in units of the tolerance: NaN or infinite if it failed.

    A delay shorter than the step makes the step look into itself. The first pass then continues
    the piece before, and each further pass reads the polynomial that the last one made.
    """
    w.width[n] = h
    if reuses(w, n):
        w.put(w.k, 1, h, w.ahead, 1)
    change = math.inf
    for passes in range(200):
        take_stages(w, n, n if passes else n - 1)
        w.product(w.coef[n], w.dense, w.k)
        if passes:
            w.put(w.spare, 0, -1.0, w.ahead, 0)
        w.mix(w.ahead, 0, w.a[w.stages], w.k, 1 + w.stages)
        w.implicit[n] = w.overlaps
        if not w.overlaps:
            break
        if passes:
            w.add(w.spare, 0, 1.0, w.ahead, 0)
            before, change = change, w.norm(w.spare, 0)
            if change <= (1.0 if w.dt else 0.1):
                if passes >= w.min_passes:
                    break
            elif passes == 199 or (w.dt == 0 and passes > 2 and not change < 0.6 * before):
                return math.inf
    if w.dt:
        return 0.0 * w.largest(w.ahead, 1)
    w.mix(w.spare, 0, w.a[w.stages + 1], w.k, 1 + w.stages)
    error = w.norm(w.spare, 0)
    return max(error, lookup_error(w, first_slot(w, n))) if w.any_varying else error


@shared
def begin(w: Work) -> None:
    """Go back to the initial time."""
    w.status, w.count, w.kicks, w.time, w.event = OK, w.first, 0, w.start, -1
    w.breaks, w.next_stop, w.idle, w.rejected = w.given_breaks, 0, 0, 0.0
    w.paced, w.pace_time = 0, w.start
    w.break_time[w.breaks], w.break_piece[w.breaks] = math.inf, NO_PIECE
    w.resolution = max(1e-13 * (w.end - w.start), 2e-15 * max(abs(w.start), abs(w.end)))
    w.left[w.first], w.rough[w.first] = w.start, 1
    w.put(w.k, 0, 1.0, w.initial, 0)
    w.peak, w.strict = w.largest(w.k, 1), 3 if 0 < w.noise < 1e-12 and not w.dt else 0
    prepare_lookups(w)


@shared
def accept(w: Work, n: int, end: float) -> None:
    """Keep step n, and stand at its end."""
    if w.any_varying:
        if w.outside >= 0:
            fail(w, OUTSIDE, w.outside)
        probe(w, n, 1.0)
        check_causes(w, end, w.resolution + 1e-6 * w.width[n])
        for j in range(w.lookups):
            w.reach[j] = max(w.reach[j], abs(w.at[SCRATCH_SLOT * w.lookups + j] - w.origin[j]))
    if w.dt == 0:
        w.put(w.ahead, 1, 1.0 / w.width[n], w.k, w.stages)
    w.put(w.k, 0, 1.0, w.ahead, 0)
    if w.rounds and w.next_stop < w.stops and w.pinned[w.next_stop] and end == w.stop[w.next_stop]:
        w.put(w.k, 0, 1.0, w.pin, w.next_stop)
    if w.dt == 0 or w.implicit[n] or n == w.first:
        w.peak = max(w.peak, w.largest(w.k, 1))
    w.count, w.time, w.idle, w.rejected = n + 1, end, 0, 0.0
    w.left[n + 1], w.rough[n + 1] = end, 0


@shared
def choose_end(w: Work, t: float, planned: float, limit: float) -> float:
    """Where a step from t ends: as planned, or on the next breakpoint, stop or the end."""
    while w.next_stop < w.stops and w.stop[w.next_stop] <= t + w.resolution:
        w.next_stop += 1
    if w.next_stop < w.stops and w.stop[w.next_stop] < limit - w.resolution:
        limit = w.stop[w.next_stop]
    if limit > w.end - w.resolution:
        limit = w.end
    stretch = w.resolution + (1e-6 if w.dt else 0.02) * (planned - t)
    w.cut_short = planned + stretch >= limit
    return limit if w.cut_short else planned


@shared
def reject(w: Work, h: float, error: float) -> float:
    """The step to try after one of length h had this error."""
    w.event = -1
    if w.peak == 0 and math.isfinite(w.largest(w.ahead, 1)):
        w.peak = min(w.largest(w.ahead, 1), 1.0)  # a solution from rest has no scale yet
    if w.strict and w.rejected and not error < w.rejected * h * h:
        # Truncation error would have fallen like h⁵. If the floor covers this one, it is rounding.
        chances, w.strict = w.strict, 0
        w.strict = chances - (w.norm(w.spare, 0) <= 1)
    w.rejected = error / (h * h)
    h *= max(0.9 * error**-0.2, 0.2) if math.isfinite(error) else 0.2
    if h < w.resolution and w.strayed >= 0 and w.idle == 0:
        # f is undefined past this lookup's breakpoint, so no trial step could overshoot it.
        w.event, w.direction, w.speed, w.idle = w.strayed, w.heading, 0.0, 1
        return 1e3 * w.resolution
    if h < w.resolution:
        fail(w, NOT_FINITE if math.isnan(error) else STALLED, -1)
    return h


@shared
def check_pace(w: Work) -> None:
    """Give up early if steps like the recent ones would take far more than the limit."""
    w.paced += 1
    if w.paced == PACE_WINDOW:
        if (w.end - w.time) * PACE_WINDOW > 3 * w.max_steps * (w.time - w.pace_time):
            if not w.strict:
                fail(w, CRAWLING, -1)
            w.strict = 0
        w.paced, w.pace_time = 0, w.time


@shared
def integrate(w: Work) -> None:
    """Solve from start to end, or set the status that says why not."""
    begin(w)
    h = w.dt if w.dt else min((w.end - w.start) / 50, w.max_step)
    anchor, anchored = w.start, w.first  # fixed steps are counted from the last breakpoint
    while w.status == OK and w.time < w.end:
        n, t = w.count, w.time
        if w.event >= 0:
            cross(w, n, w.event, w.direction, w.speed)
            w.event = -1
        due = cross_due(w, n)
        if w.halt or n - w.first >= min(w.room, w.max_steps) or w.kicks >= w.room:
            fail(w, INTERRUPTED if w.halt else FULL if w.room < w.max_steps else STEP_LIMIT, -1)
            break
        if w.any_varying:
            fence(w, n)
        if w.dt:
            planned = anchor + (n + 1 - anchored) * h
        else:  # a step just over the delay costs several passes, and is not worth it
            planned = t + (w.shortest if w.shortest < h < 3 * w.shortest else h)
        end = choose_end(w, t, planned, due)
        error = attempt(w, n, end - t)

        if error <= 1 and w.strayed >= 0:  # a varying lookup met a breakpoint: stop there instead
            part = first_crossing(w, n) * (end - t)
            if w.event >= 0 and part <= max(w.resolution, 1e-9 * (end - t)):
                w.idle += 1
                if w.idle > 10 + 2 * w.lookups:
                    fail(w, SLIDING, w.event)
                continue
            if part < end - t - w.resolution:
                end, w.cut_short = t + part, 1
                error = attempt(w, n, end - t)

        if not error <= 1:
            if w.dt:
                fail(w, IMPLICIT if w.implicit[n] else NOT_FINITE, -1)
            else:
                h = reject(w, end - t, error)
            continue
        accept(w, n, end)
        if w.cut_short:
            anchor, anchored = end, n + 1
        if w.dt == 0:
            grown = (end - t) * min(0.9 * max(error, 1e-10) ** -0.2, 5.0)
            h = min(max(h, grown) if w.cut_short and grown > end - t else grown, w.max_step)
            if not w.cut_short:
                check_pace(w)
