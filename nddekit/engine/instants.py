"""What happens, and in which order, at an instant of an equation that has doses or events.

Impulses come in *rounds*, all of which see the state from before the round. Several crossings often
share an instant, and rounding must not choose among them. The order is:

1. A staircase that sets a dose's time, as in dose(t % 24), takes its step.
2. All the impulses that are due make one round.
3. The other lookups cross, so no coefficient of that round has seen them do it.
4. The impulses that these jumps have set off follow, round after round.

An event's g may also just reach zero and be thrown back, as v(t - τ) - 1 does if v is reset at 1.
That counts, so the past must hold every threshold that was met; see `overtake` and `find_hidden`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .breakpoints import (
    cross,
    cross_breakpoints,
    cross_due,
    is_full,
    next_known,
    reads_state,
    record_break,
)
from .causes import instant_of
from .crossings import AT_ONCE, cancel_crossing
from .impulses import BACKWARD, NO_IMPULSE, fire, lean, reach_impulse, rearm, renew
from .jumps import add_rate, close_jump, measure_rate, open_jump, slot_of
from .lookups import edges, hold, level_ahead, move, probe
from .mesh import NO_JUMP
from .outcome import NO_LOOKUP, OK
from .primitives import SCRATCH_SLOT, Bank
from .rest import is_resting
from .tolerance import note_jump

if TYPE_CHECKING:
    from .work import Work

BLUR = 2.0  # times what a crossing may be made early by: those this near are at the same instant
OVERTAKING = 1.1  # times the time that a step has fallen short of a crossing by


def cross_instant(w: Work, n: int) -> float:
    """`cross_breakpoints`, for an equation with impulses."""
    now = w.mesh.time + w.mesh.resolution
    while w.outcome.status == OK and not is_full(w):
        if w.crossing.lookup == NO_LOOKUP and next_known(w)[0] > now:
            break
        gather(w, n)
        give_first_round(w, n)
        cross_due(w, n)
        while w.outcome.status == OK and give(w, n):
            pass

    # The step ends on a dose's own time, so that rounding does not add up over a chain of delays.
    soonest = cross_breakpoints(w, n)
    for j in range(w.lookups.count):
        if w.train.reads[j] and not w.lookups.varying[j]:
            due = edges(w, j)[1] + w.lookups.lag[j]
            if due <= soonest + w.mesh.resolution:
                return due
    return soonest


def give(w: Work, n: int) -> bool:
    """Give a round if one is owed, and note that x jumps here."""
    first = w.jumps.count
    if not give_round(w, n):
        return False
    w.mesh.rough[n] = 1
    record_break(w, n, 0, first)
    return True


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
            measure_rate(w, k)
            fire(w, k, slot_of(w, k))
    if jumps.count == first:
        return False

    for k in range(first, jumps.count):
        w.rows.put(jumps.before, k, 1.0, w.step.k, 0)
        w.rows.put(jumps.trend, k, 1.0, jumps.size, k)
        hold(w, n)
        probe(w, n, 0.0)
        add_rate(w, k, 1.0)
        w.rows.add(w.step.k, 0, 1.0, jumps.leap, k)
        note_jump(w)
        close_jump(w, k)
    nudge = lean(w, n, -1.0, w.step.spare, 0)  # which `close_jump` has left as minus f
    for k in range(first, jumps.count):
        j = jumps.lookup[k]
        if w.lookups.event[j] and w.lookups.varying[j]:
            rearm(w, k, slot_of(w, k), nudge)
    renew(w)
    return True


def give_first_round(w: Work, n: int) -> None:
    """If that changes the course of a lookup that is about to cross, the next step looks again."""
    j = w.crossing.lookup
    if give(w, n) and j != NO_LOOKUP:
        hold(w, n)
        probe(w, n, 0.0)
        if not reads_state(w, j) or w.lookups.at[SCRATCH_SLOT, j] != w.train.time[j]:
            cancel_crossing(w)


def gather(w: Work, n: int) -> None:
    """Move across each impulse that is due, so that it is owed."""
    lookups = w.lookups
    mesh = w.mesh
    blur = BLUR * (mesh.resolution + AT_ONCE * min(w.control.h, mesh.end - mesh.start))
    measure_speeds(w, n)
    for j in range(lookups.count):
        direction = heading(w, j, blur) if lookups.staircase[j] else 0
        if direction and sets_dose(w, n, j, direction) and not is_full(w):
            cross(w, n, j, direction, w.train.speed[j])
            done_with(w, j)
            measure_speeds(w, n)

    # A jump that is read again was placed with a blur of its own, or else copied to a tolerance.
    touch = blur
    for j in range(lookups.count):
        if meets_jump(w, j):
            lag = mesh.time - w.train.time[j]
            placed = BLUR**2 * (mesh.resolution + AT_ONCE * (mesh.end - mesh.start))
            touch = max(touch, placed, w.options.rtol * lag)
    for j in range(lookups.count):
        direction = heading(w, j, touch if lookups.event[j] else blur) if w.train.reads[j] else 0
        if direction:
            mesh.rough[n] = 1
            reach_impulse(w, j, direction, w.train.speed[j])
            done_with(w, j)
    for j in range(lookups.count):
        if meets_jump(w, j):
            find_hidden(w, n, j)


def done_with(w: Work, j: int) -> None:
    """Note that lookup j has crossed, in case it is the one that the last step found."""
    if j == w.crossing.lookup:
        cancel_crossing(w)


def measure_speeds(w: Work, n: int) -> None:
    """Find each α_j, and its speed just before the start of step n."""
    lookups = w.lookups
    for j in range(lookups.count):
        w.train.time[j] = w.mesh.time - lookups.lag[j]
        w.train.speed[j] = 0.0 if lookups.varying[j] else 1.0
    if not lookups.any_varying:
        return
    hold(w, n)
    probe(w, n, 0.0)
    w.field.evaluate(SCRATCH_SLOT, w.mesh.time, w.step.z, 1.0, w.step.spare, 0)
    nudge = lean(w, n, 1.0, w.step.spare, 0)
    for back in range(len(BACKWARD)):
        if back:
            probe(w, n, -1.0 * back)
        for j in range(lookups.count):
            if lookups.varying[j]:
                s = lookups.at[SCRATCH_SLOT, j]
                w.train.time[j] = w.train.time[j] if back else s
                w.train.speed[j] += BACKWARD[back] * (s - w.train.time[j]) / nudge
    if w.crossing.lookup != NO_LOOKUP:
        w.train.speed[w.crossing.lookup] = w.crossing.speed


def heading(w: Work, j: int, within: float) -> int:
    """1 or -1 if lookup j leaves its segment that way now, or `within` a time if it varies."""
    if j == w.crossing.lookup:
        return w.crossing.direction
    low, high = edges(w, j)
    if not w.lookups.varying[j]:
        return int(high + w.lookups.lag[j] <= w.mesh.time + w.mesh.resolution)
    if is_resting(w, j) and w.mesh.time > w.mesh.start:  # it may have no speed; see `rest`
        return 0
    speed = w.train.speed[j]
    soon = w.train.time[j] + speed * within
    return int(speed > 0 and soon > high) - int(speed < 0 and soon < low)


def sets_dose(w: Work, n: int, j: int, direction: int) -> bool:
    """Whether that step of the staircase j changes the time at which some doses are read."""
    move(w, j, direction)
    hold(w, n)
    probe(w, n, 0.0)
    move(w, j, -direction)
    for other in range(w.lookups.count):
        dosing = w.train.reads[other] and w.lookups.varying[other] and not w.lookups.event[other]
        if dosing and w.lookups.at[SCRATCH_SLOT, other] != w.train.time[other]:
            return True
    return False


def meets_jump(w: Work, j: int) -> bool:
    """Whether lookup j is about to move up across a jump in the state."""
    crossing = j == w.crossing.lookup or not w.lookups.varying[j]
    if not (crossing and reads_state(w, j)) or w.lookups.neutral[j]:
        return False
    return heading(w, j, 0.0) > 0 and level_ahead(w, j, 1) == 0


def find_hidden(w: Work, n: int, j: int) -> None:
    """Set off the events whose g is up only between two rounds of the jump that lookup j meets.

    A neuron that a pulse carries past its threshold is reset at once, but it has still fired.
    """
    jumps = w.jumps
    crossed = w.lookups.segment[j] + 1
    piece = w.breaks.piece[crossed]
    first = w.breaks.jump[crossed]
    k = first
    while first != NO_JUMP and k + 1 < jumps.count and jumps.piece[k + 1] == piece:
        k += 1
        if jumps.first[k] != k or jumps.impulse[k] == NO_IMPULSE:
            continue
        hold(w, n)
        probe(w, n, 0.0)
        for event in range(j + 1, w.lookups.count):
            if not (w.lookups.event[event] and w.lookups.varying[event]):
                continue
            threshold = edges(w, event)[1]
            between = time_with(w, event, j, jumps.before, k)
            if time_with(w, event, j, w.mesh.coef[piece], 0) <= threshold < between:
                move(w, event, 1)
                w.train.clock[event] = j
                w.train.parent[event] = lifter(w, event, j, k, threshold)


def lifter(w: Work, event: int, j: int, k: int, threshold: float) -> int:
    """The impulse that had carried the event's g past its threshold by jump k; else k itself."""
    for earlier in range(k - 1, instant_of(w, k)[0] - 1, -1):
        pulse = w.jumps.impulse[earlier] != NO_IMPULSE
        if pulse and time_with(w, event, j, w.jumps.before, earlier) <= threshold:
            return earlier
    return k


def time_with(w: Work, event: int, j: int, states: Bank, r: int) -> float:
    """The event's g, if lookup j read states[r]."""
    w.rows.put(w.step.z, 1 + j, 1.0, states, r)
    return w.field.when(SCRATCH_SLOT, event, w.mesh.time, w.step.z)


def overtake(w: Work, n: int, end: float, limit: float) -> float:
    """Where step n must end to hold the crossing that it was cut for, if it has fallen short.

    That crossing was placed on a longer step, whose polynomial had another error.
    """
    crossing = w.crossing
    if crossing.lookup == NO_LOOKUP or not crossing.direction * crossing.speed > 0:
        return end
    probe(w, n, 1.0)
    low, high = edges(w, crossing.lookup)
    gap = (high if crossing.direction > 0 else low) - w.lookups.at[SCRATCH_SLOT, crossing.lookup]
    short = gap / crossing.speed
    if not short > w.mesh.resolution:
        return end
    later = end + OVERTAKING * short
    return later if later < limit - w.mesh.resolution else limit
