"""Step control: where the next step ends, and how its length follows the error."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .crossings import cancel_crossing, cross_blindly
from .mesh import resolve
from .outcome import (
    CRAWLING,
    DEEP,
    NO_LOOKUP,
    NOT_FINITE,
    STALLED,
    UNSETTLED,
    blowing_up,
    break_down,
    fail,
)
from .primitives import Bank, Floats, Ints, inline, sized
from .rest import longest_step, next_corner
from .tolerance import (
    FIRST_MOVE,
    allow_for_rounding,
    any_rising,
    note_rejection,
    relax_deep_states,
    take_on_trust,
)

if TYPE_CHECKING:
    from .work import Work

FIRST_STEP = 1 / 50  # of the span
SAFETY = 0.9  # aim a little under the tolerance, so that few steps are rejected
MOST_GROWTH = 5.0
NEUTRAL_GROWTH = 2.0  # of a step that reads its own slope, first guessed from the step before
MOST_SHRINKAGE = 0.2
LAYER_SHRINKAGE = 1e-3
LEAST_ERROR = 1e-30  # stands in for an error of 0

# A step may be this much longer than planned, if it then ends on a breakpoint or a stop.
ADAPTIVE_STRETCH = 0.02
FIXED_STRETCH = 1e-6
OVERLAP_COST = 3  # a step that looks into itself costs about this many plain ones
SHORTEST_STEP = 1e-15  # of the time itself, which is a few units of its rounding
SHORTEST_SHARE = 1e-3  # of the resolution, near the time zero
MOST_TRUSTED = 120
TRUST_GROWTH = 1.2  # each step on trust is this much longer, to get clear of the rounding of t
FRESH_START = 1e3  # times the resolution: the step after a breakdown has been mended

PACE_WINDOW = 1000  # steps from which the length of the whole solve is forecast
PACE_PATIENCE = 3  # give up if the forecast is this many times the limit
FAST_PHASE = 0.05  # of the limit: the steps that a stiff equation may take before it settles
POLLED = 101  # steps that are looked at, to say why there were too many


class Control:
    """The length of the next step."""

    h: float
    cut_short: int  # whether the step ends early, on a breakpoint or a stop
    trusting: int  # whether the step is to be accepted whatever its error
    trusted: int  # how many have been

    # Fixed steps are counted from the last step that was cut short, so rounding does not add up.
    anchor_time: float
    anchor_piece: int

    # Where the last PACE_WINDOW steps began
    paced: int
    pace_time: float


class Stops:
    """Further times to stop on: the user's, or those of a refined mesh."""

    count: int
    next: int
    time: Floats = sized("pieces")
    pinned: Ints = sized("swept pieces")  # whether a refined solve goes on from the state in `pin`
    pin: Bank = sized("swept pieces", "states")


def begin_control(w: Work) -> None:
    """Choose the first step. It is short if a state is at rest, to find that state's scale."""
    control = w.control
    span = w.mesh.end - w.mesh.start
    if w.method.adaptive:
        fraction = FIRST_MOVE if w.tolerance.any_young else FIRST_STEP
        control.h = min(max(fraction * span, FRESH_START * w.mesh.resolution), w.options.max_step)
    else:
        control.h = w.options.dt
    control.trusting = 0
    control.trusted = 0
    control.anchor_time = w.mesh.start
    control.anchor_piece = w.mesh.first
    w.stops.next = 0
    begin_window(w)


@inline
def plan_end(w: Work, next_breakpoint: float) -> float:
    """Where the next step ends: after h, or on the next breakpoint, stop or the end."""
    control = w.control
    mesh = w.mesh
    if w.method.adaptive:
        delay = w.lookups.shortest
        avoid_overlap = delay < control.h < OVERLAP_COST * delay and not w.stiffness.implicit
        planned = mesh.time + min(delay if avoid_overlap else control.h, longest_step(w))
        stretch = ADAPTIVE_STRETCH
    else:
        planned = control.anchor_time + (mesh.count + 1 - control.anchor_piece) * control.h
        stretch = FIXED_STRETCH
    limit = next_limit(w, next_breakpoint)
    control.cut_short = planned + stretch * (planned - mesh.time) + mesh.resolution >= limit
    return limit if control.cut_short else planned


@inline
def next_limit(w: Work, next_breakpoint: float) -> float:
    """The next time that no step may pass."""
    mesh = w.mesh
    stops = w.stops
    # A refined mesh may be finer than the resolution, where the first one was.
    passed = mesh.time + (shortest_step(w) if w.accuracy.rounds else mesh.resolution)
    while stops.next < stops.count and stops.time[stops.next] <= passed:
        stops.next += 1
    limit = min(next_breakpoint, next_corner(w))
    if stops.next < stops.count and stops.time[stops.next] < limit - mesh.resolution:
        limit = stops.time[stops.next]
    return mesh.last if limit > mesh.last - mesh.resolution else limit


@inline
def state_after_stop(w: Work, end: float) -> None:
    """If a refined solve has reached a node of the first one, go on from the state it had there."""
    stops = w.stops
    on_stop = stops.next < stops.count and end == stops.time[stops.next]
    if on_stop and w.accuracy.rounds and stops.pinned[stops.next]:
        w.rows.put(w.step.k, 0, 1.0, stops.pin, stops.next)


@inline
def ideal_factor(w: Work, error: float) -> float:
    """The change of length that would bring a step with this error just under the tolerance."""
    return SAFETY * max(error, LEAST_ERROR) ** (-1 / (w.method.error_order + 1))


@inline
def lengthen(w: Work, n: int, error: float) -> None:
    """Choose the length of the next step, after step n was accepted with this error."""
    control = w.control
    if not w.method.adaptive:
        if control.cut_short:
            control.anchor_time = w.mesh.time
            control.anchor_piece = n + 1
        return
    taken = w.mesh.width[n]
    resolve(w.mesh, math.inf if control.trusting or control.cut_short else taken)
    control.trusting = 0
    ideal = taken * ideal_factor(w, error)
    growth = NEUTRAL_GROWTH if w.lookups.any_neutral and w.mesh.overlaps[n] else MOST_GROWTH
    h = min(ideal, growth * taken)
    # A step that stops on a kernel's mean leaves half of it to come, which a long one would blur.
    in_kernel = w.lookups.any_integral and not w.lookups.any_varying
    if control.cut_short and h > taken and not in_kernel:  # it could have been longer
        h = max(h, control.h)
    w.mesh.detail[n] = max(ideal, h)
    control.h = min(max(h, shortest_step(w)), w.options.max_step)
    if not control.cut_short:
        check_pace(w)


def shorten(w: Work, n: int, error: float) -> None:
    """Choose a shorter step, after a try at step n had this error. Fail if there is none."""
    control = w.control
    control.trusting = 0
    cancel_crossing(w)
    if not w.method.adaptive:
        if w.mesh.overlaps[n] and not math.isnan(error):
            fail(w, UNSETTLED, NO_LOOKUP)
        break_down(w, NOT_FINITE)
        return
    tried = w.mesh.width[n]
    note_rejection(w, tried)
    factor = ideal_factor(w, error) if math.isfinite(error) else 0.0
    # After a breakpoint, a stiff equation often reads a thin layer. Its crowding says how thin.
    layer = w.mesh.implicit[n] and w.mesh.rough[n] and w.step.misfit < error < math.inf
    control.h = tried * max(factor, LAYER_SHRINKAGE if layer else MOST_SHRINKAGE)
    # `plan_end` would stretch a step that ends this near to its limit back to the same length.
    stuck = control.cut_short and (1 + ADAPTIVE_STRETCH) * control.h + w.mesh.resolution >= tried
    if control.h >= shortest_step(w) and not stuck:
        return
    if cross_blindly(w) or allow_for_rounding(w):
        control.h = FRESH_START * w.mesh.resolution
    elif may_trust(w):
        control.h = shortest_step(w) * TRUST_GROWTH**control.trusted
        control.trusting = 1
        control.trusted += 1
    else:
        break_down(w, NOT_FINITE if math.isnan(error) else STALLED)


@inline
def shortest_step(w: Work) -> float:
    """The shortest step that can be taken from the present time."""
    return max(SHORTEST_STEP * abs(w.mesh.time), SHORTEST_SHARE * w.mesh.resolution)


def may_trust(w: Work) -> bool:
    """Whether to take a very short step whatever its error, and to check that after the march.

    A sudden onset needs a few such steps. They soon look like a blow-up, but the first does not.
    """
    trusted = w.control.trusted
    return trusted < MOST_TRUSTED and (trusted > 0 or not blowing_up(w)) and take_on_trust(w)


def begin_window(w: Work) -> None:
    """Start counting the steps of a forecast."""
    w.control.paced = 0
    w.control.pace_time = w.mesh.time


def check_pace(w: Work) -> None:
    """Give up early if steps like the recent ones would take far more than the limit."""
    control = w.control
    control.paced += 1
    if control.paced < PACE_WINDOW:
        return
    covered = w.mesh.time - control.pace_time
    forecast = PACE_WINDOW * (w.mesh.end - w.mesh.time) / covered
    rising = any_rising(w)  # a rise from almost nothing takes many short steps, but soon ends
    if forecast > PACE_PATIENCE * w.options.max_steps and not rising and not relax_deep_states(w):
        early = w.mesh.count - w.mesh.first < FAST_PHASE * w.options.max_steps
        if not (early and w.stiffness.cost):
            give_up(w, CRAWLING)
    begin_window(w)


def give_up(w: Work, status: int) -> None:
    """Stop because the steps are too many, and say if a state that is next to nothing set them."""
    mesh = w.mesh
    steps = range(mesh.first, mesh.count, 1 + (mesh.count - mesh.first) // POLLED)
    deep = 0
    for n in steps:
        for i in w.rows.entries():
            size = abs(mesh.coef[n][0, i])
            if w.rows.worst((size > 0) & (size < w.options.floor * w.tolerance.peak[i])):
                deep += 1
                break
    fail(w, DEEP if w.options.own_scales and 2 * deep > len(steps) else status, NO_LOOKUP)
