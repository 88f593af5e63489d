"""Jumps in x itself, and the breakpoints that move with them. Only some equations come here.

A dose or an event is an *impulse*: a breakpoint of an input, at which x jumps by J. The equation is
linear in that input, so J is what f gains when the lookup holds the impulse's amount. Impulses come
in *rounds*, all of which see the state from before the round. `instants` finds those of the first
round, and each further one holds those that the round before has set off.

Such a jump is read again one delay later, and makes f jump then. So does the jump in x' that a
neutral term reads. Unlike the history's, these breakpoints move with the parameters, so each jump
keeps its *shift*, the derivative of its time. If lookup j meets a breakpoint whose shift is δT,

    shift = (δT - δα_j) / speed,        δx⁺ = δx⁻ + δJ + (f⁻ - f⁺ + dJ/dt) shift.

With no J and no δT, that is the kick of `kicks`.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .lookups import hold, move, probe, probe_into, settle, time_slot, unprobe
from .mesh import IMPULSE, NO_JUMP
from .outcome import CHATTER, NO_LOOKUP, fail
from .primitives import SCRATCH_SLOT, Bank, Floats, Ints, sized
from .tolerance import note_jump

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


class Jumps:
    """The jumps, in order of time."""

    wanted: int  # whether the problem has impulses or neutral terms
    first_slot: int  # each jump has two: for f before it, and for f with the impulse
    count: int
    undone: int  # the sweep has dealt with the jumps from this one on

    piece: Ints = sized("pieces")  # the step that begins with the jump
    lookup: Ints = sized("pieces")
    impulse: Ints = sized("pieces")  # the piece that holds its amount, or NO_IMPULSE
    first: Ints = sized("pieces")  # the first jump of its round
    listed: Ints = sized("pieces")  # whether it is its round's first event, which the user sees
    before: Bank = sized("pieces", "row")  # for the first of a round, the state that it saw
    size: Bank = sized("pieces", "row")  # f⁻ - f⁺ + dJ/dt

    # The shift is by_parent times the shift of an earlier jump, plus by_time times the clock's δα.
    parent: Ints = sized("pieces")
    clock: Ints = sized("pieces")
    by_parent: Floats = sized("pieces")
    by_time: Floats = sized("pieces")

    pushed: int  # how many events' times the loss depends on
    pushes: Floats = sized("swept pieces")  # minus its derivative in each of them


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
    leap: Bank = sized("lookups", "row")  # J, in the present round


def begin_jumps(w: Work) -> None:
    """Begin a march, once each lookup is in its first segment."""
    train = w.train
    w.jumps.count = 0
    train.wanted = 0
    if w.jumps.wanted:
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
    w.train.clock[j] = j
    w.train.parent[j] = NO_JUMP


def jump_across(w: Work, n: int, j: int, direction: int, speed: float) -> None:
    """Move lookup j across a jump in its source at the start of step n, where dα_j/dt = speed."""
    crossed = w.lookups.segment[j] + (direction > 0)
    parent = NO_JUMP if w.lookups.staircase[j] else w.breaks.jump[crossed]
    k = open_jump(w, n, j, parent, j, speed)
    move(w, j, direction)
    close_jump(w, k)


def give_round(w: Work, n: int) -> bool:
    """Give an impulse for each lookup that is owed one, and say whether there were any."""
    jumps = w.jumps
    train = w.train
    first = jumps.count
    listing = 1
    renew(w)
    for j in range(w.lookups.count):
        if train.reads[j] and train.given[j] < w.lookups.segment[j] and jumps.count < w.mesh.room:
            clock = train.clock[j]
            speed = 0.0 if clock == NO_LOOKUP else train.speed[clock]
            k = open_jump(w, n, j, train.parent[j], clock, speed)
            jumps.first[k] = first
            if w.lookups.event[j]:
                jumps.listed[k] = listing
                listing = 0
            fire(w, k)
    if jumps.count == first:
        return False

    w.rows.put(jumps.before, first, 1.0, w.step.k, 0)
    for k in range(first, jumps.count):
        hold(w, n)
        probe(w, n, 0.0)
        add_rate(w, k, 1.0)
        w.rows.add(w.step.k, 0, 1.0, train.leap, jumps.lookup[k])
        note_jump(w)
        close_jump(w, k)
    rearm(w, n, first)
    renew(w)
    return True


def renew(w: Work) -> None:
    """Let each lookup that has fallen back meet its impulses again, unless they are given once."""
    for j in range(w.lookups.count):
        if not w.lookups.once[j]:
            w.train.given[j] = min(w.train.given[j], w.lookups.segment[j])


def open_jump(w: Work, n: int, j: int, parent: int, clock: int, speed: float) -> int:
    """Begin a jump of lookup j, with its shift. z is then from before it, and its size is f⁻."""
    jumps = w.jumps
    k = jumps.count
    jumps.count += 1
    jumps.piece[k] = n
    jumps.lookup[k] = j
    jumps.impulse[k] = NO_IMPULSE
    jumps.first[k] = k
    jumps.listed[k] = 0
    jumps.parent[k] = parent
    jumps.clock[k] = j if clock == NO_LOOKUP else clock
    jumps.by_time[k] = -1 / speed if speed != 0 else 0.0
    jumps.by_parent[k] = 1.0 if clock == NO_LOOKUP else -jumps.by_time[k]

    slot = slot_of(w, k)
    hold(w, n)
    probe_into(w, slot, n, 0.0)
    w.field.evaluate(slot, w.mesh.left[n], w.step.z, 1.0, jumps.size, k)
    if w.field.carrying:
        clock = jumps.clock[k]
        alpha = time_slot(w, slot, clock)
        w.field.mark(k, parent, jumps.by_parent[k], alpha, clock, jumps.by_time[k], w.step.z)
    for other in range(w.lookups.count):
        w.lookups.at[SCRATCH_SLOT, other] = w.lookups.at[slot, other]
    return k


def close_jump(w: Work, k: int) -> None:
    """End jump k, once its lookup or the state has moved. step.spare is then minus f⁺."""
    resettle(w, k)
    add_rate(w, k, -1.0)
    if w.field.carrying:
        w.field.displace(k, w.step.k, 0, w.jumps.size, k)


def add_rate(w: Work, k: int, sign: float) -> None:
    """Add f at the present z to the size of jump k, or take it away."""
    t = w.mesh.left[w.jumps.piece[k]]
    w.field.evaluate(SCRATCH_SLOT, t, w.step.z, sign, w.step.spare, 0)
    w.rows.add(w.jumps.size, k, 1.0, w.step.spare, 0)


def unjump(w: Work, n: int) -> None:
    """Transpose the jumps at the start of step n. Row 0 of lam_k is λ after the round."""
    jumps = w.jumps
    sweep = w.sweep
    while jumps.undone > 0 and jumps.piece[jumps.undone - 1] == n:
        jumps.undone -= 1
        k = jumps.undone
        if k + 1 == jumps.count or jumps.first[k + 1] != jumps.first[k]:
            w.rows.put(sweep.lam_k, 0, 1.0, sweep.lam, 0)
        slot = slot_of(w, k)
        w.field.undisplace(k, sweep.lam_k, 0, jumps.size, k)
        if jumps.impulse[k] != NO_IMPULSE:
            unfire(w, k)
        w.rows.clear(sweep.lam_z)
        clock = jumps.clock[k]
        alpha = time_slot(w, slot, clock)
        by_parent = jumps.by_parent[k]
        w.field.unmark(k, jumps.parent[k], by_parent, alpha, clock, jumps.by_time[k], sweep.lam_z)
        unprobe(w, slot, n)


def fire(w: Work, k: int) -> None:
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
    measure_jump(w, k, slot_of(w, k) + 1, t, jumps.size, k)
    w.rows.put(train.leap, j, 1.0, step.new, 0)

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


def unfire(w: Work, k: int) -> None:
    """Transpose `fire`: λ gains J_xᵀ λ, and what else J depends on gets its share."""
    sweep = w.sweep
    slot = slot_of(w, k)
    n = w.jumps.piece[k]
    row = 1 + w.jumps.lookup[k]
    for with_impulse in range(2):
        factor = (2 * with_impulse - 1) / MAGNIFIED
        w.field.pull(slot + with_impulse, factor, sweep.lam_k, 0, sweep.lam_z)
        if with_impulse:
            w.rows.add(sweep.advanced[w.jumps.impulse[k]], AMOUNT, MAGNIFIED, sweep.lam_z, row)
        w.rows.put(sweep.lam_z, row, 0.0, sweep.lam_z, row)
        unprobe(w, slot, n)


def resettle(w: Work, k: int) -> None:
    """Fill z after jump k, with each lookup whose time has jumped in its new segment."""
    lookups = w.lookups
    train = w.train
    n = w.jumps.piece[k]
    for j in range(lookups.count):
        train.was[j] = lookups.at[SCRATCH_SLOT, j]
    hold(w, n)
    lookups.settling = 1
    probe(w, n, 0.0)
    lookups.settling = 0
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


def rearm(w: Work, n: int, first: int) -> None:
    """Put each event of a round back below its threshold, if its g has rebounded from there.

    The rebound may be too slight for a step to see, and the event's next rise would then be
    missed: a ball would fall through its floor. step.spare holds minus f after the round.
    """
    jumps = w.jumps
    lookups = w.lookups
    nudge = lean(w, n, -1.0, w.step.spare, 0)
    for k in range(first, jumps.count):
        j = jumps.lookup[k]
        if not (lookups.event[j] and lookups.varying[j]):
            continue
        probe(w, n, 0.0)
        g = lookups.at[SCRATCH_SLOT, j]
        if jumps.clock[k] != j:  # its g was up for no time at all; see `instants.find_hidden`
            settle(w, j, g)
        elif jumps.by_time[k] != 0 and g == lookups.at[slot_of(w, k), j]:
            probe(w, n, 1.0)
            if g - lookups.at[SCRATCH_SLOT, j] > REBOUND * nudge / abs(jumps.by_time[k]):
                settle(w, j, -math.inf)


def is_negligible(w: Work, k: int) -> bool:
    """Whether jump k in f would move x by less than its tolerance, even over the whole span."""
    w.rows.put(w.step.spare, 0, w.mesh.end - w.mesh.start, w.jumps.size, k)
    for i in w.rows.entries():
        allowed = w.options.rtol * abs(w.step.k[0, i]) + w.tolerance.absolute[i]
        if not w.rows.worst(abs(w.step.spare[0, i]) / allowed) <= 1:
            return False
    return True


def seed_shifts(w: Work) -> None:
    """Begin a sweep. The loss may depend on the times of the events."""
    jumps = w.jumps
    jumps.undone = jumps.count
    events = 0
    for k in range(jumps.count):
        pushed = jumps.listed[k] != 0 and events < jumps.pushed
        w.field.seed_shift(k, jumps.pushes[events] if pushed else 0.0)
        events += pushed


def slot_of(w: Work, k: int) -> int:
    """The first of jump k's two slots."""
    return w.jumps.first_slot + (2 * k if w.sweep.taped else 0)
