"""What a jump in f adds to the gradient.

Where a looked-up value jumps, so does f. The *shift* of that jump is the derivative of its time.
If lookup j meets a breakpoint whose own shift is δT, and dα_j/dt is its speed,

    shift = (δT - δα_j) / speed,        δx⁺ = δx⁻ + (f⁻ - f⁺) shift.

A breakpoint of the solution has the shift of the jump that made it, which is then the *parent* of
the later one. Most jumps have none, as only `impulses` and neutral terms keep a jump from smoothing
out. But a switch may be thrown by any breakpoint: x > 0 is, as x gently leaves rest. So an equation
with a switch counts every crossing as a jump, though most have no size.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .causes import cause_for, instant_of
from .crossings import is_carried
from .halts import land
from .impulses import NO_IMPULSE, follow_jump, unfire
from .lookups import hold, move, probe, probe_into, time_slot, unprobe
from .mesh import MOVING, NO_JUMP, NO_PIECE, SHIFT
from .outcome import NO_LOOKUP
from .parts import HALVES, NO_PART, has_parts, sum_parts, weigh
from .primitives import SCRATCH_SLOT, Bank, Floats, Ints, sized

if TYPE_CHECKING:
    from .work import Work


class Jumps:
    """The jumps, in order of time."""

    lasting: int  # whether the problem has impulses or neutral terms
    first_slot: int  # each jump has two: for f before it, and for f with its impulse
    count: int
    undone: int  # the sweep has dealt with the jumps from this one on

    piece: Ints = sized("pieces")  # the step that begins with the jump
    lookup: Ints = sized("pieces")
    abrupt: Ints = sized("pieces")  # whether it has a size
    size: Bank = sized("pieces", "row")  # f⁻ - f⁺, and for an impulse dJ/dt too
    crossed: Ints = sized("pieces")  # the history's piece that holds its shift, or NO_PIECE

    # The shift is by_parent times the shift of an earlier jump, plus by_time times the clock's δα.
    parent: Ints = sized("pieces")
    clock: Ints = sized("pieces")
    by_parent: Floats = sized("pieces")
    by_time: Floats = sized("pieces")
    part: Ints = sized("pieces")  # or NO_PART. If it has one, so has the parent's whole instant
    share: Floats = sized("pieces")  # see `parts`

    # The rest is for `impulses`, which come in rounds; see `instants`.
    impulse: Ints = sized("pieces")  # the piece that holds its amount, or NO_IMPULSE
    first: Ints = sized("pieces")  # the first jump of its round
    listed: Ints = sized("pieces")  # whether it is its round's first event, which the user sees
    before: Bank = sized("pieces", "row")  # the state that its impulse was added to
    leap: Bank = sized("pieces", "row")  # and what was added
    trend: Bank = sized("pieces", "row")  # dJ/dt
    pushed: int  # how many events' times the loss depends on
    pushes: Floats = sized("swept pieces")  # minus its derivative in each of them


def jump_across(w: Work, n: int, j: int, direction: int, speed: float, abrupt: bool) -> int:
    """Move lookup j across a breakpoint at the start of step n, where dα_j/dt = speed.

    Return the first of the jumps that this makes.
    """
    crossed = w.lookups.segment[j] + (direction > 0)
    piece = NO_PIECE if w.lookups.staircase[j] else w.breaks.piece[crossed]
    if is_carried(w, j):
        k = open_jump(w, n, j, w.crossing.cause, NO_LOOKUP, 0.0)
    else:
        parent = NO_JUMP if piece == NO_PIECE else cause_for(w, j, w.breaks.jump[crossed])
        if abrupt and piece < n and has_parts(w, parent, w.lookups.neutral[j]):
            return jump_in_parts(w, n, j, direction, speed, parent)
        k = open_jump(w, n, j, parent, j, speed)
    if piece < w.mesh.first and w.mesh.detail[piece] == MOVING:
        w.jumps.crossed[k] = piece
    move(w, j, direction)
    w.jumps.abrupt[k] = abrupt
    if abrupt:
        measure_rate(w, k)
        close_jump(w, k)
        if w.lookups.eager[j] and n > w.mesh.first and not is_carried(w, j):
            land(w, n, k, direction, speed)
    return k


def jump_in_parts(w: Work, n: int, j: int, direction: int, speed: float, parent: int) -> int:
    """The same for a breakpoint with `parts`. What no jump has made, as at t0, is passed first."""
    lookups = w.lookups
    neutral = lookups.neutral[j]
    start = HALVES * lookups.first_entry[j]
    end = HALVES * lookups.end_entry[j]
    first = open_jump(w, n, j, NO_JUMP, j, speed)
    measure_rate(w, first)
    move(w, j, direction)
    lookups.partway = 1 + j
    lookups.heading = direction
    sum_parts(w, parent, neutral, start, end, lookups.withheld)
    close_jump(w, first)
    for part in range(start, end):
        if weigh(w, parent, neutral, part) != 0 and w.jumps.count < w.mesh.room:
            k = open_jump(w, n, j, NO_JUMP, j, speed)
            w.jumps.parent[k] = parent
            w.jumps.part[k] = part
            if w.field.carrying:
                inherit(w, k, False)
            measure_rate(w, k)
            sum_parts(w, parent, neutral, part + 1, end, lookups.withheld)
            close_jump(w, k)
    lookups.partway = 0
    return first


def inherit(w: Work, k: int, backward: bool) -> None:
    """Add to the shift of jump k what it takes from earlier ones, or do the transpose of that."""
    jumps = w.jumps
    parent = jumps.parent[k]
    if parent == NO_JUMP:
        return
    first = parent
    end = parent + 1
    size = jumps.share[parent] = 1.0
    if jumps.part[k] != NO_PART:
        first, end = instant_of(w, parent)
        size = weigh(w, parent, w.lookups.neutral[jumps.lookup[k]], jumps.part[k])
    for earlier in range(first, end):
        factor = jumps.by_parent[k] * jumps.share[earlier] / size
        if factor != 0 and backward:
            w.field.uninherit(k, earlier, factor)
        elif factor != 0:
            w.field.inherit(k, earlier, factor)


def open_jump(w: Work, n: int, j: int, parent: int, clock: int, speed: float) -> int:
    """Begin a jump of lookup j, with its shift. z is then from before it."""
    jumps = w.jumps
    k = jumps.count
    jumps.count += 1
    jumps.piece[k] = n
    jumps.lookup[k] = j
    jumps.abrupt[k] = 1
    jumps.crossed[k] = NO_PIECE
    jumps.impulse[k] = NO_IMPULSE
    jumps.first[k] = k
    jumps.listed[k] = 0
    jumps.parent[k] = parent
    jumps.part[k] = NO_PART
    jumps.clock[k] = j if clock == NO_LOOKUP else clock
    jumps.by_time[k] = -1 / speed if speed != 0 else 0.0
    jumps.by_parent[k] = 1.0 if clock == NO_LOOKUP else -jumps.by_time[k]

    slot = slot_of(w, k)
    hold(w, n)
    probe_into(w, slot, n, 0.0)
    if w.field.carrying:
        clock = jumps.clock[k]
        alpha = time_slot(w, slot, clock)
        w.field.mark(k, alpha, clock, jumps.by_time[k], w.step.z)
        inherit(w, k, False)
    for other in range(w.lookups.count):
        w.lookups.at[SCRATCH_SLOT, other] = w.lookups.at[slot, other]
    return k


def measure_rate(w: Work, k: int) -> None:
    """Make f⁻ the size of the jump that has just been opened."""
    t = w.mesh.left[w.jumps.piece[k]]
    w.field.evaluate(slot_of(w, k), t, w.step.z, 1.0, w.jumps.size, k)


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


def resettle(w: Work, k: int) -> None:
    """Fill z after jump k, with each lookup whose time has jumped in its new segment."""
    n = w.jumps.piece[k]
    for j in range(w.lookups.count):
        w.train.was[j] = w.lookups.at[SCRATCH_SLOT, j]
    hold(w, n)
    w.lookups.settling = 1
    probe(w, n, 0.0)
    w.lookups.settling = 0
    if w.train.wanted:
        follow_jump(w, k)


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
        if jumps.abrupt[k]:
            unclose_jump(w, k)
        if jumps.impulse[k] != NO_IMPULSE:
            unfire(w, k, slot)
        w.rows.clear(sweep.lam_z)
        clock = jumps.clock[k]
        alpha = time_slot(w, slot, clock)
        inherit(w, k, True)
        w.field.unmark(k, alpha, clock, jumps.by_time[k], sweep.lam_z)
        if w.lookups.varying[clock]:  # then its time depends on the state, and on earlier lookups
            unprobe(w, slot, n)


def unclose_jump(w: Work, k: int) -> None:
    """Transpose `close_jump`. A jump in a history keeps its shift in a piece with no length."""
    jumps = w.jumps
    lam = w.sweep.lam_k
    w.field.undisplace(k, lam, 0, jumps.size, k)
    if jumps.crossed[k] != NO_PIECE:
        shift = w.sweep.advanced[jumps.crossed[k]]
        for i in w.rows.entries():
            shift[SHIFT, i] += jumps.by_parent[k] * lam[0, i] * jumps.size[k][i]


def are_negligible(w: Work, first: int) -> bool:
    """Whether no jump in f from this one on would move x by its tolerance, over the whole span."""
    for k in range(first, w.jumps.count):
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
    """The first of jump k's two slots. With constant lags alone, the sweep needs neither."""
    if not (w.lookups.any_varying or w.train.wanted):
        return SCRATCH_SLOT
    return w.jumps.first_slot + (2 * k if w.sweep.taped else 0)
