"""The finer mesh that mends an inaccurate gradient.

The steps that are to blame for the error that `accuracy` found are split, and the solve is repeated
with a stop at each new node.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .accuracy import history_excess, is_unstable, largest_lam, present_excess
from .fast_states import is_blurred
from .outcome import NO_LOOKUP, SINGULAR, UNRESOLVED, fail

if TYPE_CHECKING:
    from .work import Work

MOST_ROUNDS = 16
# A round is futile if it leaves a large excess, and gains little, while λ stays much the same.
LARGE_EXCESS, LITTLE_GAIN, SAME_LAM = 100.0, 8.0, 30.0
FUTILE_ROUNDS, FUTILE_GROWTH = 3, 4  # give up after so many, once the mesh has grown this much
BLURRED_ROUNDS = 2  # if rounding sets a limit anyway
# A quadrature reads every step in its kernel, so its cost grows with the square of their
# number. Its mesh is split no further once it has both grown by this factor and has so many steps.
INTEGRAL_GROWTH, INTEGRAL_STEPS = 4, 800
MOST_PARTS = 8  # that one round splits a step into
MOST_PARTS_DIVERGED = 200  # a sweep that diverged gets another round only with room for this many
CANCELLATION = 10.0  # blame that adds up to this many times the error is mostly noise
STABILISING_PARTS = 5  # that the longest steps are split into, if the sweep was unstable
CLEAR_MARGIN = 3.0  # if it was so by less than this factor, they are only halved
FIRST_REACH = 0.25  # of the first step after a breakpoint, on a mesh that is graded for that


def refine(w: Work, converged: bool) -> bool:
    """After a sweep, say whether to solve and sweep again. If so, plan the stops of that solve."""
    accuracy = w.accuracy
    steps = w.mesh.count - w.mesh.first
    if accuracy.rounds == 0:
        accuracy.graded = 0
        accuracy.first_steps = steps
    unstable = is_unstable(w, 1.0)
    blurred = is_blurred(w)
    excess = max(present_excess(w), history_excess(w)) if converged else math.inf
    grading = w.stiffness.stiff_rate > 0 and not accuracy.graded
    # A neutral term's delay reads x'', whose thin layers after breakpoints the estimate cannot see.
    accurate = excess <= 1 and not unstable and not (grading and w.lookups.any_neutral)
    if blurred and (accurate or accuracy.rounds >= BLURRED_ROUNDS):
        fail(w, UNRESOLVED, NO_LOOKUP)
        return False
    if accurate:
        return False
    futile = count_futile_rounds(w, excess) >= FUTILE_ROUNDS
    if futile and excess > LARGE_EXCESS and steps > FUTILE_GROWTH * accuracy.first_steps:
        fail(w, SINGULAR, NO_LOOKUP)
        return False
    # Where steps can be implicit, those of a refined mesh are as soon as they would be unstable.
    parts = MOST_PARTS if excess < math.inf or w.stiffness.cost else MOST_PARTS_DIVERGED
    if accuracy.rounds == MOST_ROUNDS or steps > min(w.options.max_steps // parts, affordable(w)):
        fail(w, UNRESOLVED, NO_LOOKUP)
        return False
    if grading:
        grade_steps(w)
    elif unstable:
        split_long_steps(w, STABILISING_PARTS if is_unstable(w, CLEAR_MARGIN) else 2)
    else:
        split_steps(w, excess)
    accuracy.rounds += 1
    accuracy.last_excess = math.inf if unstable or grading else excess
    return True


def count_futile_rounds(w: Work, excess: float) -> int:
    """How many rounds have been futile.

    They show a stage on a pole of f's slope. An unstable λ would change beyond recognition.
    """
    accuracy = w.accuracy
    lam = largest_lam(w)
    if accuracy.rounds == 0:
        accuracy.futile = 0
    elif max(accuracy.seen_excess / LITTLE_GAIN, LARGE_EXCESS) < excess < math.inf:
        accuracy.futile += accuracy.seen_lam / SAME_LAM < lam < accuracy.seen_lam * SAME_LAM
    accuracy.seen_excess = excess
    accuracy.seen_lam = lam
    return accuracy.futile


def affordable(w: Work) -> int:
    """The most steps that may still be split."""
    if w.lookups.any_integral:
        return max(INTEGRAL_GROWTH * w.accuracy.first_steps, INTEGRAL_STEPS)
    return w.options.max_steps


def blame(w: Work, n: int) -> float:
    """How much step n added to the error of the parameters' gradient, over its tolerance."""
    accuracy = w.accuracy
    most = 0.0
    for g in range(w.field.groups):
        later = accuracy.error_at[n + 1, g] if n + 1 < w.mesh.count else 0.0
        most = max(most, abs(accuracy.error_at[n, g] - later) / accuracy.allowed[g])
    return most


def split_steps(w: Work, excess: float) -> None:
    """Plan stops that split the steps that are to blame, or all steps if none stands out."""
    accuracy = w.accuracy
    mesh = w.mesh
    steps = mesh.count - mesh.first
    blamed = 0.0
    if math.isfinite(excess):
        for n in range(mesh.first, mesh.count):
            blamed += blame(w, n)
    # Delayed terms put noise in the blame. Where most of it cancels, try all steps first.
    # The noise from implicit steps does not shrink on a finer mesh.
    first_try = accuracy.rounds == 0 and not accuracy.cornered
    noisy = blamed > CANCELLATION * excess and (first_try or w.fast.harmless > 0)
    local = blamed > excess / 2 and not noisy
    stuck = accuracy.rounds > 0 and excess > accuracy.last_excess / 2
    w.stops.count = 0
    for n in range(mesh.first, mesh.count):
        share = excess * blame(w, n) * steps / blamed if local else excess
        needed = (2 * share) ** (1 / w.method.error_order)  # to leave half of the tolerance
        split_step(w, n, max(math.ceil(min(needed, MOST_PARTS)), 2 if stuck else 1))


def split_long_steps(w: Work, parts: int) -> None:
    """Plan stops that cut down the longest steps. An unstable sweep cannot say which to blame."""
    mesh = w.mesh
    longest = 0.0
    for n in range(mesh.first, mesh.count):
        longest = max(longest, mesh.width[n])
    w.stops.count = 0
    for n in range(mesh.first, mesh.count):
        split_step(w, n, math.ceil(parts * (mesh.width[n] / longest)))


def grade_steps(w: Work) -> None:
    """Plan stops that halve each step, and that halve it again and again towards a breakpoint.

    The derivatives of a fast state can be knocked off course there, even if the state is not.
    """
    mesh = w.mesh
    w.accuracy.graded = 1
    w.stops.count = 0
    for n in range(mesh.first, mesh.count):
        if mesh.rough[n]:
            distance = max(FIRST_REACH / w.stiffness.stiff_rate, mesh.resolution)
            while 2 * distance < mesh.width[n] / 2:
                add_stop(w, n, distance)
                distance *= 2
        split_step(w, n, 2)


def split_step(w: Work, n: int, parts: int) -> None:
    """Plan the stops that cut step n into equal parts."""
    first = 1 if w.mesh.rough[n] else 0  # a breakpoint needs no stop, as it will be found again
    for part in range(first, parts):
        add_stop(w, n, w.mesh.width[n] * part / parts)


def add_stop(w: Work, n: int, distance: float) -> None:
    """Plan a stop at this distance from the start of step n.

    An old node keeps its state, since the loss was computed from that solution. If a long
    oscillation were free to drift out of phase with it, the finer gradient would be the worse one.
    But in a stiff equation such a jolt, however small, would change the slope entirely.
    """
    stops = w.stops
    if stops.count == w.mesh.room:
        return
    stops.time[stops.count] = w.mesh.left[n] + distance
    stops.pinned[stops.count] = distance == 0 and not w.stiffness.stiff_rate
    if stops.pinned[stops.count]:
        w.rows.put(stops.pin, stops.count, 1.0, w.mesh.coef[n], 0)
    stops.count += 1
