"""What a root such as y^0.3 adds to a delay's gradient, just as y leaves 0.

The integrand f_y y' is infinite there. Steps close in on that time, but no quadrature is right on
the last sliver, and the share of the integral that lies in it falls only like a root of its length.
That share is simply the change of f across the sliver. So it is added as that of a jump would be.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .mesh import TERMS, rates
from .outcome import NO_LOOKUP
from .primitives import LAG_SLOT, Ints, inline, sized
from .resolution import SHORTEST
from .step import first_slot, untake_step

if TYPE_CHECKING:
    from .work import Work

SLIVER = 2 * SHORTEST  # times the resolution


class Onsets:
    """The steps that are such slivers."""

    lookup: Ints = sized("pieces")  # whose breakpoint the sliver begins on, or else NO_LOOKUP


@inline
def note_onset(w: Work, n: int) -> None:
    """Take in an accepted step."""
    mesh = w.mesh
    w.onsets.lookup[n] = NO_LOOKUP
    short = mesh.rough[n] and mesh.width[n] < SLIVER * mesh.resolution
    if short and w.field.gauges and w.sweep.taped and not (mesh.implicit[n] or mesh.overlaps[n]):
        w.onsets.lookup[n] = lookup_on_a_breakpoint(w, first_slot(w, n))


def lookup_on_a_breakpoint(w: Work, slot: int) -> int:
    """The constant lookup that read a breakpoint in this slot, if just one did."""
    found = NO_LOOKUP
    for j in range(w.lookups.count):
        edge = w.breaks.time[w.lookups.segment[j]]
        if not w.lookups.varying[j] and abs(w.lookups.at[slot, j] - edge) <= w.mesh.resolution:
            if found != NO_LOOKUP:
                return NO_LOOKUP
            found = j
    return found


def untake_onset(w: Work, n: int) -> None:
    """As `untake_step`, with the change of f in place of the stages' part in ∂J/∂τ."""
    learning = w.field.learning
    w.field.learning = 0
    untake_step(w, n)
    w.field.learning = learning
    if learning:
        change = w.step.spare
        w.rows.mix(change, 0, rates(w.mesh, n, 1.0), w.mesh.coef[n], TERMS)
        w.rows.add(change, 0, -1.0 / w.mesh.width[n], w.mesh.coef[n], 1)
        w.field.undrift(LAG_SLOT, w.onsets.lookup[n], w.sweep.lam, 0, change, 0, w.sweep.lam_z)
