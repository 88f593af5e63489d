"""The forward loop: steps from the start to the end, each of which later steps can read."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .breakpoints import begin_lookups, check_lookups, cross_breakpoints
from .control import begin_control, give_up, lengthen, plan_end, shorten, state_after_stop
from .crossings import first_crossing
from .fading import begin_fading, faded_too_soon, note_fading
from .implicit import take_implicit_step
from .impulses import begin_train
from .instants import cross_instant, overtake
from .mesh import keep_breaks, resolution_at
from .onsets import note_onset
from .outcome import FULL, INTERRUPTED, NO_LOOKUP, OK, STEP_LIMIT, fail
from .primitives import inline
from .resolution import begin_gauges, crowding
from .rest import begin_rest, must_start_again
from .step import first_slot, take_step
from .stiffness import begin_stiffness, choose_kind
from .tolerance import begin_tolerance, forget_scales, learn_scales, note_sizes, scaled_size

if TYPE_CHECKING:
    from .work import Work

OVERSHOOT = 4  # times the resolution; see `Mesh.last`
MOST_MARCHES = 8
MOST_CUTS = 6  # tries at ending a step on a crossing. Only doses and events need more than one


def integrate(w: Work) -> None:
    """Solve from the start to the end, or set the status that says why not.

    One march is enough, unless a state that began at rest proves too small for its tolerance, or
    one that was let go proves to matter.
    """
    w.accuracy.rounds = 0
    forget_scales(w)
    w.fading.active = w.fading.possible and w.options.own_scales
    for _ in range(MOST_MARCHES):
        march(w)
        if w.outcome.status == FULL or w.outcome.status == INTERRUPTED:
            break
        if not (learn_scales(w) or faded_too_soon(w)):
            break


def march(w: Work) -> None:
    """Take the steps."""
    mesh = w.mesh
    begin(w)
    while w.outcome.status == OK and mesh.time < mesh.last:
        n = mesh.count
        next_breakpoint = cross_instant(w, n) if w.train.wanted else cross_breakpoints(w, n)
        if must_stop(w):
            break
        w.field.switch(n)
        end = plan_end(w, next_breakpoint)
        choose_kind(w, n, end)
        error = attempt(w, n, end)
        if w.rest.any and must_start_again(w, n):
            continue

        # A varying lookup's next breakpoint shows only during the step, and so does a switch.
        if w.lookups.any_varying:
            crossing = first_crossing(w, n, end, error <= 1)
        else:
            crossing = w.field.first_switch(n, end, error <= 1)
        if crossing == mesh.time:
            continue
        if crossing < end:
            end, error = attempt_up_to(w, n, crossing, end)

        if error <= 1:
            accept(w, n, end)
            lengthen(w, n, error)
        else:
            shorten(w, n, error)


def begin(w: Work) -> None:
    """Go back to the initial time."""
    mesh = w.mesh
    w.outcome.status = OK
    w.jumps.count = 0
    keep_breaks(w, w.breaks.given)
    mesh.zoomed = 0
    mesh.resolution = resolution_at(mesh, mesh.start)
    mesh.last = mesh.end + (OVERSHOOT * mesh.resolution if w.jumps.lasting else 0.0)
    mesh.marches += 1
    mesh.count = mesh.first
    mesh.time = mesh.start
    mesh.left[mesh.first] = mesh.start
    mesh.rough[mesh.first] = 1
    w.rows.put(w.step.k, 0, 1.0, w.step.initial, 0)
    begin_tolerance(w)
    begin_fading(w)
    begin_control(w)
    begin_gauges(w)
    begin_stiffness(w)
    begin_rest(w)
    begin_lookups(w)
    begin_train(w)


@inline
def must_stop(w: Work) -> bool:
    """Fail if the user has interrupted, or if there may be no further step."""
    steps = max(w.mesh.count - w.mesh.first, w.jumps.count)
    if w.outcome.halt:
        fail(w, INTERRUPTED, NO_LOOKUP)
    elif steps >= w.options.max_steps:
        give_up(w, STEP_LIMIT)
    elif steps >= w.mesh.room:
        fail(w, FULL, NO_LOOKUP)
    return w.outcome.status != OK


def attempt(w: Work, n: int, end: float) -> float:
    """Try step n. Return its error in units of the tolerance: NaN or infinite if it failed."""
    method = w.method
    step = w.step
    step.misfit = math.inf
    h = end - w.mesh.time
    if w.mesh.implicit[n]:
        take_implicit_step(w, n, h)
    elif not take_step(w, n, h):
        return math.inf
    note_onset(w, n)
    if not method.adaptive:
        return 0.0 if math.isfinite(w.rows.largest(step.new, 1)) else math.nan
    if not w.mesh.implicit[n]:
        w.rows.mix(step.error, 0, method.e, step.k, 1 + method.stages)
    step.misfit = scaled_size(w, step.error)
    if w.control.trusting and math.isfinite(step.misfit):
        return 0.0
    # Crowding grows like h. Raised to this power it grows like an error, and is treated as one.
    return max(step.misfit, crowding(w, n, first_slot(w, n)) ** (method.error_order + 1))


def attempt_up_to(w: Work, n: int, crossing: float, planned: float) -> tuple[float, float]:
    """Try step n again, so that it ends on a crossing. Return its end and its error."""
    w.control.cut_short = 1
    for _ in range(MOST_CUTS):
        end = crossing
        error = attempt(w, n, end)
        if w.train.wanted and error <= 1:
            crossing = overtake(w, n, end, planned)
        if crossing == end:
            break
    return end, error


@inline
def accept(w: Work, n: int, end: float) -> None:
    """Keep step n, and stand at its end."""
    mesh = w.mesh
    step = w.step
    if w.lookups.any_varying:
        check_lookups(w, n)
    if w.method.reuses:
        w.rows.put(step.last_slope, 0, 1.0 / mesh.width[n], step.k, w.method.stages)
    if w.method.adaptive or mesh.overlaps[n] or n == mesh.first:  # else no tolerance is in use
        note_sizes(w)
    if w.fading.active:
        note_fading(w)
    w.rows.put(step.k, 0, 1.0, step.new, 0)
    state_after_stop(w, end)
    mesh.count = n + 1
    mesh.time = end
    mesh.left[n + 1] = end
    mesh.rough[n + 1] = 0
    w.crossing.idle = 0
