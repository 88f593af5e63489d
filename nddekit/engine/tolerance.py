"""How large an error each state may have in one step.

Each state is held to rtol times its own size, so its units and those of the others do not matter.
That goes on however far it falls: a population can crash to 1e-50 and recover, and an absolute
tolerance would bring it back too early. One that cannot recover is let go; see `fading`.
Two kinds of state cannot be held to their own size.

A *young* state has just left zero, perhaps like t⁶, and no step is short enough to follow that.
It borrows a scale from the largest state, until it can do without. If the errors that this
allowed prove large beside the size that it reached, the solve is repeated with that size.

A *noisy* state is so small that its error is rounding, which a shorter step does not cure. Once
that is plain, it gets the absolute tolerance of the largest state.

A state that has hardly moved is held to its movement instead. Otherwise a small push away from an
unstable equilibrium would be within the tolerance, and long steps would damp it out.

None of this applies where the user gives atol, or to fixed steps.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .primitives import TINY, Bank, Entry, Floats, PerState, inline, sized

if TYPE_CHECKING:
    import numpy as np
    import torch

    from .work import Work

DEEP_SLACK = 10.0  # further rtols for a state that is far below its own peak
MOVEMENT_SLACK = 100.0  # rtols of its movement, for a state that has hardly moved
LEAST_ROUNDINGS = 1000.0  # that such a state is still allowed
# While all is at rest there is no scale to borrow. A step is then taken on trust, if it is this
# fraction of the span at most, and if its error is not so large as to suggest that it is unstable.
FIRST_MOVE = 1e-4
FIRST_MOVE_RTOL = 0.1
LEAST_GUESS = 1e-12  # at a young state's scale, so that a pulse's tail is not followed from 1e-300
YOUNG_SLACK = 10.0  # rtols of its peak that a young state's errors may prove to have been

# Rounding shows as a shorter try whose error falls no faster than h^ROUNDING_ORDER, or as an error
# that is SURPRISE times what the step before would predict. We call either a strike.
# A jump or a corner gives a few strikes too, so it takes many, and ordinary steps take them back.
ROUNDING_ORDER = 1.5
SURPRISE = 100.0
STRIKES = 30.0  # after which the errors are put down to rounding
PARDON = 0.05  # strikes that each accepted step takes back
ESCAPE = 100.0  # a step this many times as long as the last strike's takes them all back

RISE = 10.0  # a peak that grows this much marks a state that is rising from almost nothing
UNDERFLOW_MARGIN = 1e8  # above the smallest normal number, so that rtol times it is normal too

TANGENT_MEMORY = 0.9  # a tangent is judged by its recent size, which fades by this at each try
TANGENT_FLOOR = 1e-13  # of the largest state: a tangent below this is rounding


class Tolerance:
    """The scale of each state."""

    atol: PerState = sized("states")  # the user's
    absolute: PerState = sized("states")  # the user's, or what a noisy state was given
    peak: PerState = sized("states")  # the largest magnitude so far
    earlier_peak: PerState = sized("states")
    moved: PerState = sized("states")  # the furthest that it has been from its initial value
    largest: float  # of the peaks
    finest: float  # the least error that a state is held to, over its size
    single: float  # 1 in float32, and else 0
    tiny: float  # a magnitude that counts as zero, a little above underflow
    invisible: float  # a state that stays below this fraction of the largest is not pursued

    any_young: int
    young: PerState = sized("states")  # 1 or 0
    young_error: PerState = sized("states")  # the largest that it had while young
    informed: int  # whether an earlier march has shown how large the states become
    expected: PerState = sized("states")  # its peak in that march

    strikes: float
    struck: float  # the length of the last try that was a strike
    last_try: float  # error / h^ROUNDING_ORDER of the last try at this step, or 0
    last_step: float  # error / h^(order + 1) of the last accepted step

    tangent_rtol: float
    tangent_size: Floats = sized("lanes")


def limits_of(info: np.finfo | torch.finfo) -> dict[str, float]:
    """The members of `Tolerance` that depend on the dtype."""
    return {
        "single": float(info.bits == 32),
        "finest": LEAST_ROUNDINGS * float(info.eps),
        "tiny": UNDERFLOW_MARGIN * float(info.tiny),
        "invisible": float(info.eps) ** 2,
    }


@inline
def scaled_size(w: Work, error: Bank) -> float:
    """The largest entry of error[0], each in units of its tolerance for this step."""
    worst = 0.0
    for i in w.rows.entries():
        allowed = allowance(w, i)
        worst = worse(worst, w.rows.worst(abs(error[0, i]) / allowed))
    if not math.isfinite(w.rows.largest(w.step.new, 1)):
        return math.nan
    if w.tolerance.largest == 0 and w.tolerance.any_young and not w.tolerance.informed:
        worst = min(worst, first_move(w, error))
    if w.field.gauges and w.mesh.width[w.mesh.count] < w.mesh.resolution:
        return worst  # no step is short enough for the tangents of a root that leaves 0
    for lane in range(1, w.field.lanes):
        worst = worse(worst, tangent_size(w, error, lane))
    return worst


@inline
def allowance(w: Work, i: Entry) -> Entry:
    """The error that these entries may have in the present step."""
    tolerance = w.tolerance
    floor = w.options.floor
    size = w.rows.larger(abs(w.step.k[0, i]), abs(w.step.new[0, i]))
    relative = w.options.rtol * size
    if not w.options.own_scales:
        return relative + tolerance.absolute[i] + floor * tolerance.largest
    by_movement = MOVEMENT_SLACK * w.options.rtol * movement(w, i) + tolerance.finest * size
    relative = w.rows.smaller(relative, by_movement)
    allowed = relative + tolerance.absolute[i]
    allowed = allowed + w.rows.smaller(DEEP_SLACK * relative, floor * tolerance.peak[i])
    if w.fading.active:
        allowed = allowed + w.fading.floor[i]
    if tolerance.any_young:
        guess = 0.0 if tolerance.informed else max(tolerance.largest, LEAST_GUESS)
        borrowed = tolerance.expected[i] + guess
        allowed = allowed + floor * borrowed * tolerance.young[i]
    return allowed


@inline
def movement(w: Work, i: Entry) -> Entry:
    """The furthest that these entries have been from their initial values, by this step's end."""
    return w.rows.larger(w.tolerance.moved[i], abs(w.step.new[0, i] - w.step.initial[0, i]))


@inline
def worse(a: float, b: float) -> float:
    """The larger of two errors, where NaN is the worst of all."""
    return b if b > a or math.isnan(b) else a


def first_move(w: Work, error: Bank) -> float:
    """The error of a step that leaves a state of total rest, judged without a scale."""
    if not w.rows.largest(error, 1) <= FIRST_MOVE_RTOL * w.rows.largest(w.step.new, 1):
        return math.inf
    trusted = FIRST_MOVE * (w.mesh.end - w.mesh.start)
    return (w.mesh.width[w.mesh.count] / trusted) ** (w.method.error_order + 1)


def tangent_size(w: Work, error: Bank, lane: int) -> float:
    """`scaled_size` for one lane of forward sensitivities."""
    tolerance = w.tolerance
    columns = range(lane * w.rows.states, (lane + 1) * w.rows.states)
    recent = TANGENT_MEMORY * tolerance.tangent_size[lane]
    for column in columns:
        recent = max(recent, abs(w.step.k[0, column]))
    tolerance.tangent_size[lane] = recent
    rounding = TANGENT_FLOOR * (tolerance.largest if tolerance.largest > 0 else 1.0)
    leverage = w.field.lane_leverage(lane) if w.mesh.implicit[w.mesh.count] else 0.0
    worst = 0.0
    for column in columns:
        size = max(abs(w.step.k[0, column]), abs(w.step.new[0, column]))
        allowed = tolerance.tangent_rtol * (size + recent) + rounding
        if leverage:
            allowed += leverage * allowance(w, column - lane * w.rows.states)
        worst = worse(worst, abs(error[0, column]) / allowed if size < math.inf else math.nan)
    return worst


def forget_scales(w: Work) -> None:
    """Begin a new problem."""
    tolerance = w.tolerance
    tolerance.informed = 0
    for i in w.rows.entries():
        tolerance.absolute[i] = tolerance.atol[i] + tolerance.tiny
        tolerance.expected[i] = 0.0


def begin_tolerance(w: Work) -> None:
    """Begin a march."""
    tolerance = w.tolerance
    tolerance.any_young = 0
    for i in w.rows.entries():
        size = abs(w.step.k[0, i])
        tolerance.peak[i] = size
        tolerance.earlier_peak[i] = size
        tolerance.moved[i] = 0.0
        tolerance.young_error[i] = 0.0
        tolerance.young[i] = 0.0
        note_rest(w, i, size)
    tolerance.largest = w.rows.largest(w.step.k, 1)
    tolerance.strikes = 0.0
    tolerance.last_try = 0.0
    tolerance.last_step = math.inf
    for lane in range(w.field.lanes):
        tolerance.tangent_size[lane] = 0.0


@inline
def note_rest(w: Work, i: Entry, size: Entry) -> None:
    """Entries that are at zero are young, whatever they were before."""
    tolerance = w.tolerance
    if w.options.own_scales:
        at_rest = size < tolerance.tiny
        if w.rows.worst(at_rest):
            tolerance.young[i] = (tolerance.young[i] > 0) | at_rest
            tolerance.any_young = 1


@inline
def note_sizes(w: Work) -> None:
    """Take in an accepted step."""
    tolerance = w.tolerance
    rows = w.rows
    some_were_young = tolerance.any_young
    tolerance.any_young = 0
    for i in rows.entries():
        size = abs(w.step.new[0, i])
        tolerance.peak[i] = rows.larger(tolerance.peak[i], size)
        tolerance.moved[i] = movement(w, i)
        tolerance.largest = max(tolerance.largest, rows.worst(size))
        if some_were_young:
            error = abs(w.step.error[0, i]) * tolerance.young[i]
            tolerance.young_error[i] = rows.larger(tolerance.young_error[i], error)
            tolerance.young[i] = error > w.options.rtol * size
            if rows.worst(tolerance.young[i]):
                tolerance.any_young = 1
        note_rest(w, i, size)
    tolerance.last_try = 0.0
    h = w.mesh.width[w.mesh.count]
    tolerance.last_step = w.step.misfit / (h ** (w.method.error_order + 1) + TINY)
    escaped = h > ESCAPE * tolerance.struck
    tolerance.strikes = 0.0 if escaped else max(tolerance.strikes - PARDON, 0.0)


def note_jump(w: Work) -> None:
    """Take in a jump of the state."""
    w.tolerance.largest = max(w.tolerance.largest, w.rows.largest(w.step.k, 1))


def learn_scales(w: Work) -> bool:
    """After a march, say whether a young state's errors were too large for the size it reached."""
    tolerance = w.tolerance
    invisible = tolerance.invisible * tolerance.largest
    again = False
    for i in w.rows.entries():
        peak = tolerance.peak[i]
        allowed = YOUNG_SLACK * w.options.rtol * (peak + invisible) + tolerance.absolute[i]
        if w.rows.worst(tolerance.young_error[i] > allowed):
            again = True
    if again:
        tolerance.informed = 1
        for i in w.rows.entries():
            tolerance.expected[i] = tolerance.peak[i] + invisible
    return again


def too_inaccurate(w: Work) -> bool:
    """Whether the last try was finite, but missed the tolerance that this file chose for it."""
    return bool(w.options.own_scales) and 1 < w.step.misfit < math.inf


def note_rejection(w: Work, h: float) -> None:
    """Count a strike if a rejected try's error does not follow its length as it should."""
    tolerance = w.tolerance
    if not too_inaccurate(w):
        return
    this_try = w.step.misfit / h**ROUNDING_ORDER
    predicted = tolerance.last_step * h ** (w.method.error_order + 1)
    surprising = tolerance.last_try == 0 and w.step.misfit > SURPRISE * predicted
    if surprising or 0 < tolerance.last_try <= this_try:
        tolerance.strikes += 1
        tolerance.struck = h
        if tolerance.strikes > STRIKES:
            allow_for_rounding(w)
    tolerance.last_try = this_try


def allow_for_rounding(w: Work) -> bool:
    """Call noisy the entries that fail only for want of the largest state's absolute tolerance.

    Return whether there were any.
    """
    tolerance = w.tolerance
    if not too_inaccurate(w):
        return False
    found = False
    for i in w.rows.entries():
        shared = w.options.floor * (tolerance.largest + tolerance.expected[i])
        error = abs(w.step.error[0, i])
        noisy = (error > allowance(w, i)) & (error < shared)
        if w.rows.worst(noisy):
            tolerance.absolute[i] = tolerance.absolute[i] + shared * noisy
            found = True
    return found


def take_on_trust(w: Work) -> bool:
    """When no step is short enough, as where a tiny state is suddenly driven, call states young.

    A very short step may then be taken, and its error is checked after the march. Return whether
    that is allowed.
    """
    tolerance = w.tolerance
    if tolerance.informed or not too_inaccurate(w):
        return False
    tolerance.any_young = 1
    for i in w.rows.entries():
        tolerance.young[i] = 1.0
    return True


def any_rising(w: Work) -> bool:
    """Whether the peak of some state has grown RISE-fold since this was last asked."""
    tolerance = w.tolerance
    rising = False
    for i in w.rows.entries():
        if w.rows.worst(tolerance.peak[i] > RISE * tolerance.earlier_peak[i]):
            rising = True
        tolerance.earlier_peak[i] = tolerance.peak[i]
    return rising


def relax_deep_states(w: Work) -> bool:
    """Stop following states that are next to nothing, as the solve would never end.

    Those are far below their own peak, or have never risen above the largest state's absolute
    tolerance. Return whether there were any.
    """
    tolerance = w.tolerance
    found = False
    for i in w.rows.entries():
        peak = tolerance.peak[i]
        shared = w.options.floor * tolerance.largest
        floor = w.options.floor * peak + shared * (peak < shared)
        deep = 2 * allowance(w, i) < floor
        if w.options.own_scales and w.rows.worst(deep):
            tolerance.absolute[i] = tolerance.absolute[i] + floor * deep
            found = True
    return found
