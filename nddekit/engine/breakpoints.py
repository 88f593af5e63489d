"""Finding the times at which a lookup crosses a breakpoint, and so makes a new, smoother one.

With a constant lag that time is known beforehand. With one that varies, it is found on a trial
step. A switch such as Heaviside(g) is a lookup at the time g in a unit step, so it is found too.

Such a g may come to rest just on the edge, as max(x, 0) does. So a switch is *eager*: it is off as
soon as g has fallen to zero. That is then at a corner of g, and the switch is thrown first.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .jumps import is_negligible, jump_across, reach_impulse
from .kicks import kick_across
from .lookups import edges, hold, level_ahead, move, probe, settle
from .mesh import IMPULSE, NEAR, NO_JUMP, SMOOTH, append_break, resolve
from .outcome import BAD_DELAY, FUTURE, NO_LOOKUP, OK, OUTSIDE, SLIDING, fail
from .primitives import LAG_SLOT, SCRATCH_SLOT, Floats, inline, sized
from .resolution import stage_range
from .step import first_slot

if TYPE_CHECKING:
    from .work import Work

DESCENDANTS = 250  # of one breakpoint; with many delays, error control finds the smoother ones
PLAIN_BREAKS = 2  # that a constant history has: its opening, and the initial time
ENDLESS = 2**62  # the depth at which breakpoints are followed for ever
FUTURE_SLACK = 1e-6  # of a step: a delay that vanishes may be this far below zero

QUARTERS = 4  # a varying α is probed at the quarters of a step, which defines a quartic
SCAN = 32  # intervals of that quartic in which to look for its turning points
LOCATION_RTOL = 1e-5  # times rtol: how closely a crossing is located, as a fraction of the step
LOCATION_LIMIT = 1e-15
AT_ONCE = 1e-9  # of a step: a crossing this near the start is made without taking a step
APPROACH = 0.99  # of the way to a crossing, if it is beyond NEAR_START; see `must_close_in`
NEAR_START = 1e-4
SPEED_WEIGHTS = (-25 / 12, 4.0, -3.0, 4 / 3, -1 / 4)  # a one-sided difference of fourth order
SPEED_SHIFT = 1e-4  # of a step, for the difference that gives dα/dt
SPEED_ROUNDING = 1e-9  # of t: that difference must be far wider than the rounding of t
MOST_SPEED_SHIFT = 0.125
IDLE_CROSSINGS = 10  # beyond two for each lookup, with no step between: then it is sliding


class Crossing:
    """The crossing that the next step begins with, and the search for it."""

    lookup: int  # or NO_LOOKUP
    direction: int  # 1 or -1
    speed: float  # dα/dt there, or 0 if that is unknown
    idle: int  # crossings since the last step
    depth: int  # breakpoints of this level or more are not recorded

    lowest: Floats = sized("lookups")  # the range of α_j that keeps to its segment in this step
    highest: Floats = sized("lookups")
    course: Floats = sized(QUARTERS + 1, "lookups")  # α_j at the quarters of the trial step
    stray: int  # a lookup that left its segment at a stage of the last try, or NO_LOOKUP
    heading: int  # and on which side


def begin_lookups(w: Work) -> None:
    """Compute and check the lags, and put every lookup in its first segment."""
    lookups = w.lookups
    lookups.shortest = math.inf
    lookups.any_varying = 0
    w.crossing.lookup = NO_LOOKUP
    w.crossing.stray = NO_LOOKUP
    w.crossing.idle = 0
    delays = 0
    for j in range(lookups.count):
        delays += reads_state(w, j)
        lookups.at[SCRATCH_SLOT, j] = math.nan
        if lookups.varying[j]:
            lookups.any_varying = 1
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
    return max(w.kicks.count, w.jumps.count) >= w.mesh.room


def cross(w: Work, n: int, j: int, direction: int, speed: float) -> None:
    """Move lookup j to its next segment at the start of step n, where dα_j/dt = speed."""
    level = level_ahead(w, j, direction)
    w.mesh.rough[n] = 1
    if level == IMPULSE:
        reach_impulse(w, j, direction, speed)
        return
    jump = NO_JUMP
    new_level = level + 1  # a jump in one derivative of f is one in the next of x
    if level == 0 and w.jumps.wanted:
        jump = w.jumps.count
        jump_across(w, n, j, direction, speed)
        if w.lookups.neutral[j] and is_negligible(w, jump):
            new_level += 1
    elif level == 0 and speed != 0:
        kick_across(w, n, j, direction, speed)
    else:
        if w.lookups.neutral[j] and crowded(w, j):
            new_level += 1
        move(w, j, direction)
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


def fence(w: Work, n: int) -> None:
    """Bound each α_j by its segment, widened to where the last crossing left it."""
    hold(w, n)
    probe(w, n, 0.0)
    for j in range(w.lookups.count):
        s = w.lookups.at[SCRATCH_SLOT, j]
        low, high = edges(w, j)
        w.crossing.lowest[j] = min(low, s)
        w.crossing.highest[j] = max(high, s)
        if w.lookups.eager[j] < 0 and s >= low:
            w.crossing.lowest[j] = math.nextafter(low, high)
        if w.lookups.eager[j] > 0 and s <= high:
            w.crossing.highest[j] = math.nextafter(high, low)


def strays(w: Work, slot: int) -> bool:
    """Whether a varying lookup was outside its segment in the slot. If so, note which and how."""
    crossing = w.crossing
    found = False
    for j in range(w.lookups.count):
        s = w.lookups.at[slot, j]
        if w.lookups.varying[j] and (s < crossing.lowest[j] or s > crossing.highest[j]):
            heading = 1 if s > crossing.highest[j] else -1
            if not found or (heading == w.lookups.eager[j] and not is_arrival(w)):
                crossing.stray = j
                crossing.heading = heading
            found = True
    return found


def is_arrival(w: Work) -> bool:
    """Whether the lookup that strayed is eager, and went the way in which it may come to rest."""
    return w.crossing.heading == w.lookups.eager[w.crossing.stray]


def strays_at(w: Work, n: int, u: float) -> bool:
    """The same at a fraction u of piece n."""
    probe(w, n, u)
    return strays(w, SCRATCH_SLOT)


def first_crossing(w: Work, n: int, end: float, accurate: bool) -> float:
    """When a varying lookup first leaves its segment in the trial step n; `end` if none does.

    The crossing is then made at the start of the step that follows that time.
    """
    crossing = w.crossing
    mesh = w.mesh
    crossing.stray = NO_LOOKUP
    if not accurate:  # its polynomial cannot be trusted, but `cross_blindly` may want to know
        for i in range(w.method.stages):
            if strays(w, first_slot(w, n) + i):
                break
        return end
    low, high = bracket_crossing(w, n)
    if low == high:
        return end
    while high - low > max(LOCATION_RTOL * w.options.rtol, LOCATION_LIMIT):
        middle = (low + high) / 2
        if strays_at(w, n, middle):
            high = middle
        else:
            low = middle
    strays_at(w, n, high)
    if w.lookups.any_integral and must_close_in(w, n, high):
        return mesh.time + APPROACH * high * mesh.width[n]
    if high > 1 - blur_of_end(w, n) and w.lookups.eager[crossing.stray] and not is_arrival(w):
        return end  # it may only have come to rest on the edge. If not, the next step finds it
    crossing.lookup = crossing.stray
    crossing.direction = crossing.heading
    crossing.speed = speed_at(w, n, crossing.lookup, high)

    part = high * mesh.width[n]
    if part > max(mesh.resolution, AT_ONCE * mesh.width[n]):
        return mesh.time + part if part < mesh.width[n] - mesh.resolution else end
    crossing.idle += 1
    if crossing.idle > IDLE_CROSSINGS + 2 * w.lookups.count:
        if mesh.end - mesh.time < w.options.rtol * (mesh.end - mesh.start):
            cancel_crossing(w)  # the solution ceases at the end of the span, within the tolerance
            return end
        fail(w, SLIDING, crossing.lookup)
    return mesh.time


def must_close_in(w: Work, n: int, u: float) -> bool:
    """Whether to stop short of the jump that a lookup meets at a fraction u of step n.

    A distributed delay finds that jump again in the past, where it must lie just on the step's end.
    The trial's polynomial places it that well only near its own start.
    """
    j = w.crossing.stray
    jumping = 0 <= level_ahead(w, j, w.crossing.heading) <= w.lookups.blur[j]
    return jumping and u > NEAR_START and u * w.mesh.width[n] > NEAR * w.mesh.resolution


def bracket_crossing(w: Work, n: int) -> tuple[float, float]:
    """Fractions of step n between which the first crossing lies. They are equal if there is none.

    A lookup may leave its segment and come back between two probes, so its turning points are
    probed too.
    """
    if not (strays_at(w, n, 1.0) or any_near_edge(w, n)):
        return 1.0, 1.0
    first_out = math.inf
    for quarter in range(QUARTERS, -1, -1):
        if strays_at(w, n, quarter / QUARTERS) and quarter > 0:
            first_out = quarter / QUARTERS
        for j in range(w.lookups.count):
            w.crossing.course[quarter, j] = w.lookups.at[SCRATCH_SLOT, j]
    for j in range(w.lookups.count):
        if w.lookups.varying[j]:
            first_out = first_turn_outside(w, n, j, first_out)
    if first_out < math.inf:
        return (math.ceil(first_out * QUARTERS) - 1) / QUARTERS, first_out
    beyond = 1 + blur_of_end(w, n)
    return 1.0, (beyond if strays_at(w, n, beyond) and is_arrival(w) else 1.0)


def blur_of_end(w: Work, n: int) -> float:
    """The fraction of step n within which a crossing is at the breakpoint that ends the step."""
    return max(AT_ONCE, w.mesh.resolution / w.mesh.width[n]) if w.control.cut_short else 0.0


def any_near_edge(w: Work, n: int) -> bool:
    """Whether some varying α_j is nearer to an end of its segment than it moves in step n."""
    for j in range(w.lookups.count):
        if w.lookups.varying[j]:
            low, high = stage_range(w, first_slot(w, n), j)
            moved = high - low
            if low - moved < w.crossing.lowest[j] or high + moved > w.crossing.highest[j]:
                return True
    return False


def first_turn_outside(w: Work, n: int, j: int, before: float) -> float:
    """The first turning point of α_j in step n that is outside a segment, or else `before`."""
    for interval in range(SCAN):
        low = interval / SCAN
        high = (interval + 1) / SCAN
        if low >= before:
            break
        rising = course_slope(w, j, low) > 0
        if rising != (course_slope(w, j, high) > 0):
            while high - low > AT_ONCE:
                middle = (low + high) / 2
                if rising == (course_slope(w, j, middle) > 0):
                    low = middle
                else:
                    high = middle
            if high < before and strays_at(w, n, high):
                return high
    return before


def course_slope(w: Work, j: int, u: float) -> float:
    """A positive multiple of dα_j/du, from the quartic through α_j at the quarters of the step."""
    course = w.crossing.course
    v = QUARTERS * u - 2  # the quarters are at v = -2, ..., 2
    near_odd = course[3, j] - course[1, j]
    far_odd = course[4, j] - course[0, j]
    near_even = (course[3, j] - course[2, j]) + (course[1, j] - course[2, j])
    far_even = (course[4, j] - course[2, j]) + (course[0, j] - course[2, j])
    return (
        (8 * near_odd - far_odd)
        + (16 * near_even - far_even) * v
        + 3 * (far_odd - 2 * near_odd) * v**2
        + 2 * (far_even - 4 * near_even) * v**3
    )


def speed_at(w: Work, n: int, j: int, u: float) -> float:
    """dα_j/dt at a fraction u of piece n, from the side on which it cannot be at rest."""
    h = w.mesh.width[n]
    rounding = SPEED_ROUNDING * abs(w.mesh.left[n]) / h
    shift = min(max(SPEED_SHIFT, rounding), MOST_SPEED_SHIFT)
    if is_arrival(w):
        shift = -shift
    total = 0.0
    for offset, weight in enumerate(SPEED_WEIGHTS):
        probe(w, n, u + offset * shift)
        total += weight * w.lookups.at[SCRATCH_SLOT, j]
    return total / (shift * h)


def cancel_crossing(w: Work) -> None:
    """Forget the crossing that was found, as when its step has since been rejected."""
    w.crossing.lookup = NO_LOOKUP


def cross_blindly(w: Work) -> bool:
    """When no step can be taken, cross the breakpoint that the tries overshot, if there is one.

    f may be undefined past it, in which case no trial step could have located it.
    """
    crossing = w.crossing
    if crossing.stray == NO_LOOKUP or crossing.idle > 0:
        return False
    crossing.lookup = crossing.stray
    crossing.direction = crossing.heading
    crossing.speed = 0.0
    crossing.idle = 1
    return True
