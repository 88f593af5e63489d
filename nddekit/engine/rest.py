"""Switches whose argument g rests just on its threshold, as that of x > 0 does before a dose.

If g leaves rest with a speed, that says how the crossing moves with the parameters. But it may have
none, as max(x, 0)² has, or a state at the end of a chain. Such a crossing is *carried* by the last
breakpoint, which is what set g going: it has the same shift; see `jumps`.

That state grows like a high power of the time. A step's quartic would dip below zero before it
rose, and throw the switch to and fro. So the steps start again from a sliver, and grow slowly.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .lookups import edges
from .mesh import NEAR
from .primitives import Floats, inline, sized

if TYPE_CHECKING:
    from .work import Work

SLIVER = 1e-7  # of the step that was tried
GRADE = 0.25  # of the time since a state left zero: the longest step
DOUBT = 30.0  # slivers, within which the sign of such a state is still wrong now and then


class Rest:
    """When each switch was last at rest, and when a state last left zero while one was."""

    any: int  # whether some switch is at rest and off as the present step starts
    seen: Floats = sized("lookups")  # the start of the last step at which this one was
    since: Floats = sized("lookups")  # and of the first such step in a row
    woken: float
    sliver: float  # the length of the step after that, or 0 if no state has needed one


def begin_rest(w: Work) -> None:
    """Begin a march."""
    w.rest.any = 0
    w.rest.woken = -math.inf
    w.rest.sliver = 0.0
    for j in range(w.lookups.count):
        w.rest.seen[j] = -math.inf


@inline
def is_on_edge(w: Work, j: int, g: float) -> bool:
    """Whether lookup j is a switch or an event, and g is just its threshold."""
    low, high = edges(w, j)
    return (w.lookups.eager[j] != 0 or w.lookups.event[j] != 0) and g in (low, high)


@inline
def note_rest(w: Work, j: int, g: float) -> None:
    """Take in α_j at the start of a step. A kernel smooths what its own switches do."""
    if w.lookups.varying[j] and is_on_edge(w, j, g):
        if w.rest.seen[j] < w.mesh.left[max(w.mesh.count - 1, w.mesh.first)]:
            w.rest.since[j] = w.mesh.time
        w.rest.seen[j] = w.mesh.time
        thrown = (g == edges(w, j)[0]) != (w.lookups.staircase[j] != 0)
        w.rest.any |= is_resting(w, j) and not (thrown or w.lookups.blur[j])


@inline
def is_resting(w: Work, j: int) -> bool:
    """Whether switch j is on its edge as the present step starts, and not just by chance."""
    now = w.mesh.time
    return w.rest.seen[j] == now and (w.rest.since[j] < now or now == w.mesh.start)


@inline
def has_just_rested(w: Work, j: int, t: float) -> bool:
    """Whether switch j was at rest only a few slivers before the time t."""
    return t - w.rest.seen[j] < DOUBT * w.rest.sliver


def must_start_again(w: Work, n: int) -> bool:
    """Whether a state leaves zero like a high power in the trial step n, which must be cut."""
    rest = w.rest
    coef = w.mesh.coef[n]
    if rest.woken == w.mesh.time:
        return False
    gently = False
    for i in w.rows.entries():
        waking = (coef[0, i] == 0) & (w.step.new[0, i] != 0)
        if w.rows.worst(waking):
            rest.woken = w.mesh.time
            high = abs(coef[1, i]) + abs(coef[2, i]) < abs(coef[3, i]) + abs(coef[4, i])
            gently |= w.rows.worst(waking & high) != 0
    if not (gently and w.method.adaptive):
        return False
    if not w.mesh.width[n] < 2 * rest.sliver:  # else it is further down the same chain
        rest.sliver = max(SLIVER * w.mesh.width[n], NEAR * w.mesh.resolution)
    return True


@inline
def longest_step(w: Work) -> float:
    """The longest that the next step may be."""
    rest = w.rest
    return max(rest.sliver, GRADE * (w.mesh.time - rest.woken)) if rest.sliver else math.inf
