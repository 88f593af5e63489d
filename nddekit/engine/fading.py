"""Letting go of a state that has decayed for good, as a drug does in the gut.

`tolerance` follows a state however far it falls, at ten steps a decade, since it may recover. But
the error of a *fading* state cannot grow again; `nddekit.models.fading` says which those are. So it
is followed only until it has fallen DEPTH further than the liveliest state has.

What is left of its error can still seed a state that it feeds. If such a *fed* state sinks deep
itself, the solve is repeated, and every state is followed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .primitives import Floats, Ints, sized

if TYPE_CHECKING:
    from .work import Work

PLAIN, FADING, FED = range(3)  # the roles of a state
DEPTH = 1e-20  # of its peak: a fading state is held to its own size down to here
SUNK = 1e-15  # of its peak: a fed state below this is too near to those errors


class Fading:
    """Which states may be let go, and when."""

    possible: int  # whether any state is fading
    role: Ints = sized("states")
    active: int  # whether they are being let go in this solve
    floor: Floats = sized("states")  # the error that each may have for that reason
    faded: int  # whether one has been let go in this march
    quietest: float  # the least that the liveliest state has been, over its peak
    revived: int  # whether the states have all faded and come back, so that DEPTH is from the peak


def begin_fading(w: Work) -> None:
    """Begin a march."""
    fading = w.fading
    fading.faded = 0
    fading.quietest = 1.0
    fading.revived = 0
    if fading.active:
        for i in range(w.rows.states):
            fading.floor[i] = 0.0


def note_fading(w: Work) -> None:
    """Take in an accepted step."""
    fading = w.fading
    peak = w.tolerance.peak
    liveliest = 0.0
    for i in range(w.rows.states):
        size = max(abs(w.step.k[0, i]), abs(w.step.new[0, i]))
        if size > liveliest * peak[i]:
            liveliest = size / max(peak[i], size)
        if fading.role[i] == FED and size < SUNK * peak[i]:
            fading.active = 0
    if w.tolerance.largest > 0:
        fading.quietest = min(fading.quietest, liveliest)
    fading.revived |= fading.quietest < DEPTH * liveliest
    depth = DEPTH if fading.revived else DEPTH * liveliest
    for i in range(w.rows.states):
        if fading.role[i] == FADING:
            fading.floor[i] = w.options.rtol * depth * peak[i]
            fading.faded |= abs(w.step.new[0, i]) < depth * peak[i]


def faded_too_soon(w: Work) -> bool:
    """After a march, say whether it let go of a state that a sunken one feeds on."""
    return w.fading.faded != 0 and not w.fading.active
