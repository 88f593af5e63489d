"""What a jump in f adds to the gradient.

Where a looked-up value jumps, so does f, at a time that moves with α_j. If α_j is larger by δα,
the jump comes sooner by δα / speed, and x ends up larger by δα (f⁺ - f⁻) / speed. The factor of δα
is kept as a *kick*. A jump in a history may move too: for it to come later is for α to be smaller.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .jumps import slot_of
from .lookups import hold, move, probe, probe_into, time_slot, unprobe
from .mesh import MOVING, SHIFT
from .primitives import SCRATCH_SLOT, Bank, Ints, sized

if TYPE_CHECKING:
    from .work import Work


class Kicks:
    """The jumps of f, in order of time."""

    count: int
    undone: int  # the sweep has dealt with the kicks from this one on
    piece: Ints = sized("pieces")  # the step that begins with the jump
    lookup: Ints = sized("pieces")
    crossed: Ints = sized("pieces")  # the piece of the source that begins with it
    size: Bank = sized("pieces", "row")  # (f⁺ - f⁻) / speed


def kick_across(w: Work, n: int, j: int, direction: int, speed: float) -> None:
    """Move lookup j across a jump at the start of step n, where dα_j/dt = speed."""
    kicks = w.kicks
    step = w.step
    t = w.mesh.left[n]
    kicks.crossed[kicks.count] = w.breaks.piece[w.lookups.segment[j] + (direction > 0)]
    slot = kick_slot(w, kicks.count, j)
    hold(w, n)
    if slot != SCRATCH_SLOT:
        probe_into(w, slot, n, 0.0)
    probe(w, n, 0.0)
    w.field.evaluate(SCRATCH_SLOT, t, step.z, -1.0 / speed, kicks.size, kicks.count)

    move(w, j, direction)
    w.lookups.settling = 1  # an α that depends on this lookup's value jumps with it
    probe(w, n, 0.0)
    w.lookups.settling = 0
    w.field.evaluate(SCRATCH_SLOT, t, step.z, 1.0 / speed, step.spare, 0)
    w.rows.add(kicks.size, kicks.count, 1.0, step.spare, 0)

    if w.field.carrying:
        w.field.drift(time_slot(w, slot, j), j, step.z, step.k, 0, kicks.size, kicks.count)
    kicks.piece[kicks.count] = n
    kicks.lookup[kicks.count] = j
    kicks.count += 1


def unkick(w: Work, n: int) -> None:
    """Transpose `kick_across`, for each jump at the start of step n."""
    kicks = w.kicks
    sweep = w.sweep
    while kicks.undone > 0 and kicks.piece[kicks.undone - 1] == n:
        kicks.undone -= 1
        j = kicks.lookup[kicks.undone]
        slot = kick_slot(w, kicks.undone, j)
        crossed = kicks.crossed[kicks.undone]
        if crossed < w.mesh.first and w.mesh.detail[crossed] == MOVING:
            for i in w.rows.entries():
                sweep.advanced[crossed][SHIFT, i] -= sweep.lam[0, i] * kicks.size[kicks.undone][i]
        if w.field.learning:
            w.rows.clear(sweep.lam_z)
            size, kick = kicks.size, kicks.undone
            w.field.undrift(time_slot(w, slot, j), j, sweep.lam, 0, size, kick, sweep.lam_z)
        if w.lookups.varying[j]:  # then α_j depends on the state, and on earlier lookups
            unprobe(w, slot, n)


def kick_slot(w: Work, k: int, j: int) -> int:
    """Where a varying α_j is recorded for kick k. Just after the kick it may be at rest."""
    return slot_of(w, k) if w.lookups.varying[j] else SCRATCH_SLOT
