"""What a root such as y^0.3 adds to a delay's gradient, just as y leaves 0.

The integrand f_y y' is infinite there. Steps close in on that time, but no quadrature is right on
the last sliver, and the share of the integral that lies in it falls only like a root of its length.
That share is simply the change of f across the sliver. So it is added as that of a jump would be.

The same holds on both sides of a *passage*, where the base goes through 0, as in sign(y) |y|^0.3.
A switch then marks that time, and its argument g says how the time moves with every parameter.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .lookups import probe, time_slot, unprobe
from .mesh import TERMS, rates
from .outcome import NO_LOOKUP
from .primitives import LAG_SLOT, SCRATCH_SLOT, Floats, Ints, inline, sized
from .resolution import RATIO, SHORTEST, gauge_crowding, watch_gauges
from .step import first_slot, untake_step

if TYPE_CHECKING:
    from .work import Work

SLIVER = 2 * SHORTEST  # times the resolution
STEEP = 0.7  # the crowding of a base, and of a switch's g, in a sliver at a passage
TOUCHING = 10.0  # the same for a fixed step, which counts only if it begins or ends on the passage


class Onsets:
    """The steps that are such slivers."""

    lookup: Ints = sized("pieces")  # whose breakpoint the sliver begins on, or else NO_LOOKUP
    speed: Floats = sized("pieces")  # at a passage, dg/dt of that lookup, and else 0


@inline
def note_onset(w: Work, n: int) -> None:
    """Take in a try at step n."""
    mesh = w.mesh
    w.onsets.lookup[n] = NO_LOOKUP
    w.onsets.speed[n] = 0.0
    if w.field.gauges and not w.method.adaptive:
        note_passage(w, n, TOUCHING)
    elif is_sliver(w, mesh.width[n]) and not mesh.implicit[n]:
        note_passage(w, n, STEEP)
        # Steps close in on a passage from both sides. A base that leaves rest has no such approach.
        approached = n > mesh.first and is_sliver(w, mesh.width[n - 1])
        passing = approached and w.onsets.speed[n] != 0
        if w.sweep.taped and mesh.rough[n] and not (mesh.overlaps[n] or passing):
            j = lookup_on_a_breakpoint(w, first_slot(w, n))
            if j != NO_LOOKUP:
                w.onsets.lookup[n] = j
                w.onsets.speed[n] = 0.0


@inline
def is_sliver(w: Work, h: float) -> bool:
    """Whether a step of length h is so short that no gauge would shorten it."""
    return w.field.gauges != 0 and h < SLIVER * w.mesh.resolution


def lookup_on_a_breakpoint(w: Work, slot: int) -> int:
    """The constant delay that read a breakpoint in this slot, if just one did."""
    found = NO_LOOKUP
    for j in range(w.lookups.count):
        edge = w.breaks.time[w.lookups.segment[j]]
        delayed = w.lookups.causal[j] and not w.lookups.varying[j]
        if delayed and abs(w.lookups.at[slot, j] - edge) <= w.mesh.resolution:
            if found != NO_LOOKUP:
                return NO_LOOKUP
            found = j
    return found


def is_steep(w: Work, least: float) -> bool:
    """Whether the base of some root has changed by a large factor in the present step."""
    gauges = w.gauges
    steep = False
    for g in range(w.field.gauges):
        if gauges.kind[g] == RATIO:
            steep |= gauge_crowding(RATIO, gauges.low[g], gauges.high[g]) > least
    return steep


def note_passage(w: Work, n: int, least: float) -> None:
    """Look for a switch whose g nears or leaves 0 in step n, with at least this crowding."""
    lookups = w.lookups
    h = w.mesh.width[n]
    slot = first_slot(w, n)
    end_slot = slot + w.method.stages - 1
    if end_slot == slot and w.mesh.rough[n]:  # Euler's step has no stage at its end
        end_slot = SCRATCH_SLOT
        probe(w, n, 1.0)
        watch_gauges(w, w.mesh.left[n] + h)
    if not is_steep(w, least):
        return
    for j in range(lookups.count):
        if lookups.causal[j] or lookups.integral[j]:
            continue
        last = lookups.at[end_slot, j]
        first = lookups.at[slot, j] if lookups.varying[j] else last - h
        if gauge_crowding(RATIO, min(first, last), max(first, last)) > least:
            w.onsets.lookup[n] = j
            w.onsets.speed[n] = (last - first) / h
    if w.onsets.speed[n] and w.field.lanes > 1:
        carry_passage(w, n)


def carry_passage(w: Work, n: int) -> None:
    """Give the tangents of step n the change of f, in place of what its stages gave them."""
    step = w.step
    j = w.onsets.lookup[n]
    probe(w, n, 0.0)
    measure_change(w, n, w.onsets.speed[n])
    for i in range(1, 1 + w.method.stages):
        for column in range(w.rows.states, w.field.lanes * w.rows.states):
            step.k[i, column] = 0.0
        w.field.drift(time_slot(w, SCRATCH_SLOT, j), j, step.z, step.k, i, step.spare, 0)
    w.rows.product(w.mesh.coef[n], w.method.dense, step.k)
    w.rows.mix(step.new, 0, w.method.b, step.k, 1 + w.method.stages)


def untake_passage(w: Work, n: int) -> None:
    """Transpose `carry_passage`. The step is too short for anything else to matter."""
    sweep = w.sweep
    j = w.onsets.lookup[n]
    slot = first_slot(w, n)
    w.rows.add(sweep.lam, 0, 1.0, sweep.advanced[n], 0)
    w.rows.discard(sweep.advanced, n)
    w.rows.clear(sweep.lam_z)
    measure_change(w, n, w.onsets.speed[n])
    w.field.undrift(time_slot(w, slot, j), j, sweep.lam, 0, w.step.spare, 0, sweep.lam_z)
    if w.lookups.varying[j]:
        unprobe(w, slot, n)


def measure_change(w: Work, n: int, speed: float) -> None:
    """step.spare = the change of f across step n, over the speed."""
    change = w.step.spare
    w.rows.mix(change, 0, rates(w.mesh, n, 1.0), w.mesh.coef[n], TERMS)
    w.rows.add(change, 0, -1.0 / w.mesh.width[n], w.mesh.coef[n], 1)
    w.rows.put(change, 0, 1.0 / speed, change, 0)


def untake_onset(w: Work, n: int) -> None:
    """As `untake_step`, with the change of f in place of the stages' part in ∂J/∂τ."""
    if w.onsets.speed[n]:
        untake_passage(w, n)
        return
    learning = w.field.learning
    w.field.learning = 0
    untake_step(w, n)
    w.field.learning = learning
    if learning:
        measure_change(w, n, 1.0)
        j = w.onsets.lookup[n]
        w.field.undrift(LAG_SLOT, j, w.sweep.lam, 0, w.step.spare, 0, w.sweep.lam_z)
