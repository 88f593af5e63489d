"""Noticing that an equation is stiff, and choosing between explicit and implicit steps.

An equation is stiff where some state would decay in about one step, although the solution changes
far more slowly. A step's *reach* is its length times the fastest such rate of decay. An explicit
step cannot reach beyond 3.3, and loses accuracy well before that.

So when explicit steps reach far, implicit ones are tried. They go on for as long as they reach
further by more than they cost. After a trial that did not pay, the next one waits twice as long.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .breakpoints import reads_state
from .lookups import hold, probe
from .newton import READ, READER, Z_ROW, is_delayed, strength
from .onsets import is_sliver
from .primitives import SCRATCH_SLOT, TINY, inline

if TYPE_CHECKING:
    from .work import Work

SUSPECT_REACH = 0.7
UNSTABLE_REACH = 4.0
# An oscillation that decays slowly does not show in the rate. So a long solve has trials anyway.
LONG_SOLVE = 1e4  # steps that are still to come
LONG_WAIT = 1000  # steps since the last trial

# These are in explicit steps, and are multiplied by the cost of an implicit one.
SHORTEST_WAIT = 4
LONGEST_WAIT = 64
LEAST_GAIN = 10  # that must remain to be taken, for a trial to be worth while

TRIAL = 6  # implicit steps between two checks
COLLAPSE = 0.1  # of the explicit steps' reach: an implicit step this short is checked at once
# So is an explicit step that has grown this much, to this reach, as when a fast state has died out.
SURGE = 4.0
SURGE_REACH = 2.0


class Stiffness:
    """Which kind of step is being taken, and when to think again."""

    cost: float  # of an implicit step, in explicit ones; 0 if the field allows none
    implicit: int
    tried: int  # whether this march has taken implicit steps
    since: int  # the first step of this kind
    next_check: int
    wait: float  # between two checks of explicit steps
    rate: float  # the fastest decay, at the last check
    explicit_reach: float  # of the last explicit step
    least_step: float  # a step outside these two is judged at once
    most_step: float
    stiff_rate: float  # the fastest decay at which implicit steps have paid, or 0


def begin_stiffness(w: Work) -> None:
    """Begin a march, with explicit steps."""
    w.stiffness.wait = SHORTEST_WAIT
    w.stiffness.tried = 0
    if w.accuracy.rounds == 0:
        w.stiffness.stiff_rate = 0.0
    change_kind(w, w.mesh.first, False)


@inline
def choose_kind(w: Work, n: int, end: float) -> None:
    """Decide whether the next try at step n is to be implicit."""
    stiffness = w.stiffness
    h = end - w.mesh.time
    usual = stiffness.least_step <= w.control.h <= stiffness.most_step
    due = n >= stiffness.next_check or not usual
    if stiffness.cost and (due or w.accuracy.rounds):
        reconsider(w, n, h, due)
    w.mesh.implicit[n] = stiffness.implicit
    if stiffness.implicit and is_sliver(w, h) and h * stiffness.rate < 1:
        w.mesh.implicit[n] = 0  # as `onsets` needs


def reconsider(w: Work, n: int, h: float, due: bool) -> None:
    """Judge the recent steps, if that is due. The next one has the length h.

    At rest, x gives no sign that an explicit step is unstable, but its gradient does. So on a mesh
    that is refined for the gradient, every step is looked at.
    """
    stiffness = w.stiffness
    rate = decay_rate(w, n, h)
    stiffness.rate = rate
    reach = rate * w.control.h
    taken = n - stiffness.since
    if w.accuracy.rounds and rate * h > UNSTABLE_REACH and not stiffness.implicit:
        stiffness.explicit_reach = UNSTABLE_REACH / stiffness.cost
        stiffness.stiff_rate = max(stiffness.stiff_rate, rate)
        change_kind(w, n, True)
    elif not due:
        return
    elif stiffness.implicit:
        pays = reach >= stiffness.cost * stiffness.explicit_reach
        if not pays:
            stiffness.wait = min(2 * stiffness.wait, LONGEST_WAIT)
            change_kind(w, n, False)
        elif taken >= TRIAL:
            stiffness.wait = SHORTEST_WAIT / 2
            stiffness.stiff_rate = max(stiffness.stiff_rate, rate)
    else:
        to_come = (w.mesh.end - w.mesh.time) / w.control.h
        suspect = reach > SUSPECT_REACH or (taken > LONG_WAIT and to_come > LONG_SOLVE)
        if suspect and to_come > LEAST_GAIN * stiffness.cost:
            stiffness.explicit_reach = min(reach, UNSTABLE_REACH)
            change_kind(w, n, True)
    plan_check(w, n, rate)


def change_kind(w: Work, n: int, implicit: bool) -> None:
    """Take steps of this kind from step n on."""
    w.stiffness.implicit = implicit
    w.stiffness.tried |= implicit
    w.stiffness.since = n
    w.newton.first_change = 0.0
    w.newton.second_change = 0.0
    plan_check(w, n, TINY)


def plan_check(w: Work, n: int, rate: float) -> None:
    """Say when the steps are to be judged again."""
    stiffness = w.stiffness
    if stiffness.implicit:
        stiffness.next_check = n + TRIAL
        stiffness.least_step = COLLAPSE * stiffness.explicit_reach / rate
        stiffness.most_step = math.inf
    else:
        stiffness.next_check = n + int(stiffness.wait * stiffness.cost)
        stiffness.least_step = 0.0
        stiffness.most_step = max(SURGE * w.control.h, SURGE_REACH / rate)


def decay_rate(w: Work, n: int, h: float) -> float:
    """The fastest rate at which a state acts against itself, within a time h of step n's start."""
    newton = w.newton
    t = w.mesh.time
    w.field.linearise(True)
    hold(w, n)
    probe(w, n, 0.0)
    w.field.evaluate(SCRATCH_SLOT, t, w.step.z, 1.0, w.step.spare, 0)
    w.field.linearise(False)
    fastest = 1.0 / (w.mesh.end - w.mesh.start)
    for k in range(len(newton.coupling)):
        if is_delayed(w, k):
            j = newton.coupling[k, Z_ROW] - 1
            recent = reads_state(w, j) and w.lookups.at[SCRATCH_SLOT, j] >= t - h
            if w.lookups.neutral[j] or not recent:
                continue
        if newton.coupling[k, READER] == newton.coupling[k, READ]:
            fastest = max(fastest, -strength(w, SCRATCH_SLOT, k))
    return fastest
