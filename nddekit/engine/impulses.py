"""Doses and events, which make x itself jump. Only some equations come here.

Each is an *impulse*: a breakpoint of an input, at which x jumps by J. The equation is linear in
that input, so J is what f gains when the lookup holds the impulse's amount. If the impulse's time
has a shift, as in `jumps`,

    δx⁺ = δx⁻ + δJ + (f⁻ - f⁺ + dJ/dt) shift.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .crossings import is_carried
from .lookups import move, probe, settle, unprobe
from .mesh import IMPULSE, NO_JUMP
from .outcome import CHATTER, NO_LOOKUP, fail
from .primitives import SCRATCH_SLOT, Bank, Floats, Ints, sized
from .rest import has_just_rested

if TYPE_CHECKING:
    from .work import Work

NO_IMPULSE = -1
AMOUNT = 1  # the term of a piece that holds the amount of the impulse at its start
MAGNIFIED = 2.0**40  # so that J is not lost in the rounding of f
NUDGE = 1e6  # times the resolution, for the differences that give rates just before a jump
LONGEST_NUDGE = 1e-4  # of the span, which may be short beside the time itself
BACKWARD = (1.5, -2.0, 0.5)  # those differences' weights: now, one nudge before, and two
LANDING = 1e4  # times the resolution: a lookup that falls this near to a dose has fallen onto it
CHATTERING = 1e6  # times the resolution: one event twice in so short a time has no end
REBOUND = 1e-9  # of the speed at which an event's g rose: if it falls more slowly, it is at rest


class Train:
    """How far each lookup has got through its impulses."""

    wanted: int  # whether any has some
    reads: Ints = sized("lookups")  # whether this one has
    given: Ints = sized("lookups")  # if it is in a later segment than this, an impulse is owed
    last: Ints = sized("lookups")  # the jump that its last impulse made, or NO_JUMP

    # What sets the time of an impulse that is owed: an earlier jump, a lookup's crossing, or both.
    parent: Ints = sized("lookups")
    clock: Ints = sized("lookups")

    time: Floats = sized("lookups")  # α_j just before the present instant
    speed: Floats = sized("lookups")  # and dα_j/dt
    was: Floats = sized("lookups")  # α_j before a jump


def begin_train(w: Work) -> None:
    """Begin a march, once each lookup is in its first segment."""
    train = w.train
    train.wanted = 0
    if w.jumps.lasting:
        for j in range(w.lookups.count):
            second = w.breaks.opening[w.lookups.source[j]] + 1
            train.reads[j] = second < w.breaks.count and w.breaks.level[second] == IMPULSE
            train.wanted |= train.reads[j]
            train.given[j] = w.lookups.segment[j]
            train.last[j] = NO_JUMP


def reach_impulse(w: Work, j: int, direction: int, speed: float) -> None:
    """Move lookup j across an impulse. If that is upwards, the next round gives it."""
    move(w, j, direction)
    w.train.speed[j] = speed
    carried = is_carried(w, j)
    w.train.clock[j] = NO_LOOKUP if carried else j
    w.train.parent[j] = w.crossing.cause if carried else NO_JUMP


def renew(w: Work) -> None:
    """Let each lookup that has fallen back meet its impulses again, unless they are given once.

    An event whose g is just leaving rest may seem to fall back, but has not.
    """
    for j in range(w.lookups.count):
        if not (w.lookups.once[j] or has_just_rested(w, j, w.mesh.time)):
            w.train.given[j] = min(w.train.given[j], w.lookups.segment[j])


def fire(w: Work, k: int, slot: int) -> None:
    """Take the next impulse for the open jump k. Measure J, and put dJ/dt in place of its size."""
    jumps = w.jumps
    train = w.train
    step = w.step
    n = jumps.piece[k]
    j = jumps.lookup[k]
    t = w.mesh.left[n]
    train.given[j] += 1
    jumps.impulse[k] = w.breaks.piece[train.given[j]]
    last = train.last[j]
    again = last != NO_JUMP and jumps.impulse[last] == jumps.impulse[k]
    if again and t - w.mesh.left[jumps.piece[last]] < CHATTERING * w.mesh.resolution:
        fail(w, CHATTER, j)
    train.last[j] = train.parent[j] = k
    train.clock[j] = NO_LOOKUP
    measure_jump(w, k, slot + 1, t, jumps.size, k)
    w.rows.put(jumps.leap, k, 1.0, step.new, 0)

    nudge = lean(w, n, 1.0, jumps.size, k)
    w.rows.put(jumps.size, k, BACKWARD[0] / nudge, step.new, 0)
    for back in range(1, len(BACKWARD)):
        probe(w, n, -1.0 * back)
        w.field.evaluate(SCRATCH_SLOT, t - back * nudge, step.z, 1.0, step.spare, 0)
        measure_jump(w, k, SCRATCH_SLOT, t - back * nudge, step.spare, 0)
        w.rows.add(jumps.size, k, BACKWARD[back] / nudge, step.new, 0)


def lean(w: Work, n: int, sign: float, rates: Bank, r: int) -> float:
    """Give the held piece n the slope ±rates[r] and the width of one nudge, and return that."""
    mesh = w.mesh
    nudge = min(NUDGE * mesh.resolution, LONGEST_NUDGE * (mesh.end - mesh.start))
    mesh.width[n] = nudge
    w.rows.put(mesh.coef[n], 1, sign * nudge, rates, r)
    return nudge


def measure_jump(w: Work, k: int, slot: int, t: float, plain: Bank, r: int) -> None:
    """step.new = J, for the present z. plain[r] is f there without the impulse."""
    step = w.step
    w.rows.put(step.z, 1 + w.jumps.lookup[k], MAGNIFIED, w.mesh.coef[w.jumps.impulse[k]], AMOUNT)
    w.field.evaluate(slot, t, step.z, 1 / MAGNIFIED, step.new, 0)
    w.rows.add(step.new, 0, -1 / MAGNIFIED, plain, r)


def unfire(w: Work, k: int, slot: int) -> None:
    """Transpose `fire`: λ gains J_xᵀ λ, and what else J depends on gets its share."""
    sweep = w.sweep
    n = w.jumps.piece[k]
    row = 1 + w.jumps.lookup[k]
    for with_impulse in range(2):
        factor = (2 * with_impulse - 1) / MAGNIFIED
        w.field.pull(slot + with_impulse, factor, sweep.lam_k, 0, sweep.lam_z)
        if with_impulse:
            w.rows.add(sweep.advanced[w.jumps.impulse[k]], AMOUNT, MAGNIFIED, sweep.lam_z, row)
        w.rows.put(sweep.lam_z, row, 0.0, sweep.lam_z, row)
        unprobe(w, slot, n)


def follow_jump(w: Work, k: int) -> None:
    """Take in the impulses that jump k has carried a lookup past, from the time `Train.was`."""
    lookups = w.lookups
    train = w.train
    for j in range(lookups.count):
        s = lookups.at[SCRATCH_SLOT, j]
        if train.reads[j] and s > train.was[j]:
            train.parent[j] = k
            train.clock[j] = NO_LOOKUP
        elif train.reads[j] and s < train.was[j] and not lookups.event[j]:
            landing = w.breaks.time[lookups.segment[j]] + LANDING * w.mesh.resolution
            if s < landing < train.was[j]:  # it has fallen back onto a dose, and meets it again
                move(w, j, -1)
            if lookups.staircase[w.jumps.lookup[k]]:  # as in t % 24, whose doses begin afresh
                train.given[j] = lookups.segment[j]


def rearm(w: Work, k: int, slot: int, nudge: float) -> None:
    """Put the event of jump k back below its threshold, if its g has rebounded from there.

    The rebound may be too slight for a step to see, and the event's next rise would then be
    missed: a ball would fall through its floor. The held piece leans as x does after the jump.
    """
    jumps = w.jumps
    lookups = w.lookups
    n = jumps.piece[k]
    j = jumps.lookup[k]
    probe(w, n, 0.0)
    g = lookups.at[SCRATCH_SLOT, j]
    if jumps.clock[k] != j:  # its g was up for no time at all; see `instants.find_hidden`
        settle(w, j, g)
    elif jumps.by_time[k] != 0 and g == lookups.at[slot, j]:
        probe(w, n, 1.0)
        if g - lookups.at[SCRATCH_SLOT, j] > REBOUND * nudge / abs(jumps.by_time[k]):
            settle(w, j, -math.inf)
