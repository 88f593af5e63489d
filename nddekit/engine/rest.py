"""Switches whose argument g rests just on its threshold, as that of x > 0 does before a dose.

If g leaves rest with a speed, that says how the crossing moves with the parameters. But it may have
none, as max(x, 0)² has, or a state at the end of a chain. Such a crossing is *carried* by the last
breakpoint, which is what set g going: it has the same shift; see `jumps`.

That state grows like a high power of the time. A step's quartic would dip below zero before it
rose, and throw the switch to and fro. So the steps start again from a sliver, and grow slowly.

A corner is not held as a switch is. So max(g, 0) stirs a state all through a trial step in which g
turns positive. Such a step must stop just before the corner, which leaves the state at zero.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .lookups import edges, probe
from .mesh import NEAR
from .primitives import SCRATCH_SLOT, Floats, inline, sized
from .ties import is_corner

if TYPE_CHECKING:
    from .work import Work

SLIVER = 1e-7  # of the step that was tried
GRADE = 0.25  # of the time since a state left zero: the longest step
DOUBT = 30.0  # slivers, within which the sign of such a state is still wrong now and then
CORNER_PROBES = 8  # fractions of a step at which to look for a corner
HALVINGS = 45  # which take it to rounding
CORNER_MARGIN = 0.25  # times the resolution: the step ends this far before it


class Rest:
    """When each switch was last at rest, and when a state last left zero while one was."""

    any: int  # whether some switch is at rest and off as the present step starts
    seen: Floats = sized("lookups")  # the start of the last step at which this one was
    since: Floats = sized("lookups")  # and of the first such step in a row
    woken: float
    sliver: float  # the length of the step after that, or 0 if no state has needed one
    corner: float  # just before the last corner that was found to stir a state
    opening: Floats = sized("lookups")  # α_j at the start of the trial step


def begin_rest(w: Work) -> None:
    """Begin a march."""
    w.rest.any = 0
    w.rest.woken = -math.inf
    w.rest.sliver = 0.0
    w.rest.corner = -math.inf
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
    w.rest.opening[j] = g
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
    """Whether a state leaves zero in the trial step n, in a way for which that must be cut."""
    rest = w.rest
    coef = w.mesh.coef[n]
    if rest.woken == w.mesh.time:
        return False
    stirred = False
    gently = False
    for i in w.rows.entries():
        waking = (coef[0, i] == 0) & (w.step.new[0, i] != 0)
        high = abs(coef[1, i]) + abs(coef[2, i]) < abs(coef[3, i]) + abs(coef[4, i])
        stirred |= w.rows.worst(waking) != 0
        gently |= w.rows.worst(waking & high) != 0
    if not stirred:
        return False
    corner = before_corner(w, n)
    if w.mesh.time + w.mesh.resolution < corner < next_corner(w):
        rest.corner = corner
        return True

    rest.woken = w.mesh.time
    if not (gently and w.method.adaptive):
        return False
    if not w.mesh.width[n] < 2 * rest.sliver:  # else it is further down the same chain
        rest.sliver = max(SLIVER * w.mesh.width[n], NEAR * w.mesh.resolution)
    return True


def before_corner(w: Work, n: int) -> float:
    """The time just before the first corner in the trial step n, or infinity."""
    mesh = w.mesh
    for part in range(CORNER_PROBES):
        low = part / CORNER_PROBES
        high = (part + 1) / CORNER_PROBES
        if is_past_corner(w, n, high):
            for _ in range(HALVINGS):
                middle = (low + high) / 2
                if is_past_corner(w, n, middle):
                    high = middle
                else:
                    low = middle
            return mesh.time + low * mesh.width[n] - CORNER_MARGIN * mesh.resolution
    return math.inf


def is_past_corner(w: Work, n: int, u: float) -> bool:
    """Whether a corner lies before the fraction u of step n. One at its start does not count."""
    probe(w, n, u)
    for j in range(w.lookups.count):
        low = w.crossing.lowest[j]
        high = w.crossing.highest[j]
        if is_corner(w, j) and low < w.rest.opening[j] < high:
            s = w.lookups.at[SCRATCH_SLOT, j]
            if s < low or s > high:
                return True
    return False


@inline
def next_corner(w: Work) -> float:
    """The time on which a step must stop, so as not to stir a state."""
    return w.rest.corner if w.rest.corner > w.mesh.time + w.mesh.resolution else math.inf


@inline
def longest_step(w: Work) -> float:
    """The longest that the next step may be."""
    rest = w.rest
    return max(rest.sliver, GRADE * (w.mesh.time - rest.woken)) if rest.sliver else math.inf
