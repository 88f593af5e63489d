"""Finding, on a trial step, when a lookup whose time varies crosses a breakpoint.

A switch such as Heaviside(g) is a lookup at the time g in a unit step, so it is found too. Such a g
may come to rest just on the edge, as max(x, 0) does. So a switch is *eager*: it is off as soon as g
has fallen to zero. That is then at a corner of g, and the switch is thrown first. But if g has no
speed there, it is thrown last; see `rest`.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .causes import last_cause
from .lookups import edges, hold, level_ahead, probe
from .mesh import NEAR
from .outcome import NO_LOOKUP, SLIDING, fail
from .primitives import SCRATCH_SLOT, Floats, inline, sized
from .resolution import stage_range
from .rest import has_just_rested, is_on_edge, is_resting, note_rest
from .step import first_slot
from .ties import measure_noise

if TYPE_CHECKING:
    from .work import Work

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
INTEGRAL_ROUNDING = 1e-6  # the same, as an integral has fewer digits
MOST_SPEED_SHIFT = 0.125
CROOKED = 0.01  # by this fraction that difference may depart from the first-order one
IDLE_CROSSINGS = 10  # beyond two for each lookup, with no step between: then it is sliding


class Crossing:
    """The crossing that the next step begins with, and the search for it."""

    lookup: int  # or NO_LOOKUP
    direction: int  # 1 or -1
    speed: float  # dα/dt there, or 0 if that is unknown
    carried: int  # whether it has no speed of its own, and so moves with
    cause: int  # this one of `jumps`; see `rest`
    idle: int  # crossings since the last step
    halted: int  # the last step to begin with a switch that halts its g; see `halts`
    depth: int  # breakpoints of this level or more are not recorded

    lowest: Floats = sized("lookups")  # the range of α_j that keeps to its segment in this step
    highest: Floats = sized("lookups")
    course: Floats = sized(QUARTERS + 1, "lookups")  # α_j at the quarters of the trial step
    stray: int  # a lookup that left its segment at a stage of the last try, or NO_LOOKUP
    heading: int  # and on which side


def fence(w: Work, n: int) -> None:
    """Bound each α_j by its segment, widened to where the last crossing left it.

    A halt may leave other switches past their thresholds for good, so then they get no such room.
    """
    hold(w, n)
    measure_noise(w, n)
    probe(w, n, 0.0)
    w.rest.any = 0
    for j in range(w.lookups.count):
        s = w.lookups.at[SCRATCH_SLOT, j]
        note_rest(w, j, s)
        low, high = edges(w, j)
        if w.crossing.halted == n and w.lookups.eager[j]:
            s = min(max(s, low), high)
        w.crossing.lowest[j] = min(low - w.gauges.noise[j], s)
        w.crossing.highest[j] = max(high + w.gauges.noise[j], s)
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
    soon = soonest(w, n)
    if low < soon < high and strays_at(w, n, soon):
        low = soon
        high = soon
    while high - low > max(LOCATION_RTOL * w.options.rtol, LOCATION_LIMIT):
        middle = (low + high) / 2
        if middle > soon and strays_at(w, n, middle):
            high = middle
        else:
            low = middle
    strays_at(w, n, high)
    if w.lookups.any_integral and must_close_in(w, n, high):
        return mesh.time + APPROACH * high * mesh.width[n]

    part = high * mesh.width[n]
    at_once = high <= soon
    crossing.speed = speed_at(w, n, crossing.stray, high)
    if high > 1 - blur_of_end(w, n) and must_wait(w, n, high):
        return end
    crossing.carried = has_no_speed(w, n, low, high, at_once)
    crossing.cause = last_cause(w, crossing.stray)
    crossing.lookup = crossing.stray
    crossing.direction = crossing.heading

    if not at_once:
        return mesh.time + part if part < mesh.width[n] - mesh.resolution else end
    crossing.idle += 1
    if crossing.idle > IDLE_CROSSINGS + 2 * w.lookups.count:
        if mesh.end - mesh.time < w.options.rtol * (mesh.end - mesh.start):
            cancel_crossing(w)  # the solution ceases at the end of the span, within the tolerance
            return end
        fail(w, SLIDING, crossing.lookup)
    return mesh.time


@inline
def soonest(w: Work, n: int) -> float:
    """The fraction of step n before which a crossing is made at once.

    Only the side that a lookup is on by then counts, or rounding would throw it to and fro.
    """
    return max(AT_ONCE, w.mesh.resolution / w.mesh.width[n])


def must_wait(w: Work, n: int, u: float) -> bool:
    """Whether to leave a crossing at the end of step n for the next step to find.

    A switch that is not arriving may only have come to rest on the edge. One that is may have to be
    carried by the breakpoint there, as an integral has no derivative on a breakpoint.
    """
    if not w.lookups.eager[w.crossing.stray]:
        return False
    return not is_arrival(w) or w.lookups.any_integral != 0 or is_gentle(w, n, u)


def has_no_speed(w: Work, n: int, low: float, high: float, at_once: bool) -> bool:
    """Whether the crossing between these fractions of step n must be carried."""
    j = w.crossing.stray
    resting = is_resting(w, j)
    if at_once and w.crossing.halted == n and is_stranded(w, n, j):
        return True
    if at_once and w.mesh.rough[n]:
        blurred = w.lookups.any_integral != 0 or abs(speed_shift(w, n, high)) == MOST_SPEED_SHIFT
        return is_gentle(w, n, high) or (resting and blurred)
    if has_just_rested(w, j, w.mesh.time + high * w.mesh.width[n]):
        return True
    if not resting:
        return False
    probe(w, n, low)  # rounding may have kept g at rest for a while
    return is_on_edge(w, j, w.lookups.at[SCRATCH_SLOT, j])


def is_stranded(w: Work, n: int, j: int) -> bool:
    """Whether α_j starts further outside its segment than it moves in the whole of step n."""
    probe(w, n, 0.0)
    s = w.lookups.at[SCRATCH_SLOT, j]
    low, high = edges(w, j)
    return max(low - s, s - high) > abs(w.crossing.speed) * w.mesh.width[n]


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
    return soonest(w, n) if w.control.cut_short else 0.0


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
            if soonest(w, n) < high < before and strays_at(w, n, high):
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
    shift = speed_shift(w, n, u)
    total = 0.0
    for offset, weight in enumerate(SPEED_WEIGHTS):
        probe(w, n, u + offset * shift)
        total += weight * w.lookups.at[SCRATCH_SLOT, j]
    return total / (shift * w.mesh.width[n])


def speed_shift(w: Work, n: int, u: float) -> float:
    """The fraction of step n between two points of that difference.

    An integral is not held to one side of a breakpoint, so its points must not pass one.
    """
    noise = INTEGRAL_ROUNDING if w.lookups.any_integral else SPEED_ROUNDING
    rounding = noise * abs(w.mesh.left[n]) / w.mesh.width[n]
    shift = min(max(SPEED_SHIFT, rounding), MOST_SPEED_SHIFT)
    if is_arrival(w):
        shift = -shift
    last = u + (len(SPEED_WEIGHTS) - 1) * shift
    outside = last > 1 or (last < 0 and w.mesh.rough[n] != 0)
    return -shift if outside and w.lookups.any_integral else shift


def is_gentle(w: Work, n: int, u: float) -> bool:
    """Whether a switch has strayed, whose g is unlike a straight line at a fraction u of step n."""
    j = w.crossing.stray
    if not (w.lookups.eager[j] or w.lookups.event[j]):
        return False
    shift = speed_shift(w, n, u)
    probe(w, n, u)
    before = w.lookups.at[SCRATCH_SLOT, j]
    probe(w, n, u + shift)
    change = w.lookups.at[SCRATCH_SLOT, j] - before
    return not abs(w.crossing.speed * shift * w.mesh.width[n] - change) < CROOKED * abs(change)


def is_carried(w: Work, j: int) -> bool:
    """Whether lookup j is making a crossing that moves with `Crossing.cause`."""
    return j == w.crossing.lookup and w.crossing.carried != 0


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
    crossing.carried = 0
    crossing.idle = 1
    return True
