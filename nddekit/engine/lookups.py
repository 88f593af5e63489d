"""Reading the past, and the transpose of doing so.

Lookup j reads one source at the time α_j. For the delayed state y = x(t - τ), α is t - τ.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .mesh import IMPULSE, TERMS, bends, locate, position, powers, rates
from .outcome import NO_LOOKUP
from .primitives import LAG_SLOT, SCRATCH_SLOT, Bank, Floats, Ints, Weights, inline, sized

if TYPE_CHECKING:
    from .work import Work

ROUNDING = 3e-16  # of the times that a lookup's own is made from


class Lookups:
    """What each lookup reads, and where it has got to."""

    count: int
    source: Ints = sized("lookups")
    varying: Ints = sized("lookups")  # whether α_j is anything but t less a constant
    causal: Ints = sized("lookups")  # whether it is an error for α_j to be later than t
    staircase: Ints = sized("lookups")  # whether it reads floor(α_j), from a source that is 1
    neutral: Ints = sized("lookups")  # whether it reads the slope of its source
    event: Ints = sized("lookups")  # whether it is an `nk.crossing`
    once: Ints = sized("lookups")  # whether α_j may fall back and pass a dose with no second jump
    integral: Ints = sized("lookups")  # whether it is a distributed delay; see `Field.integrate`
    blur: Ints = sized("lookups")  # the levels by which such a delay smooths what this one meets
    eager: Ints = sized("lookups")  # the way (1, -1 or 0) in which to reach an edge is to cross it
    feeders: Ints = sized("lookups")  # a bit for each lookup that moves this one; see `causes`
    first_entry: Ints = sized("lookups")  # the equation uses no entry of its row before this one,
    end_entry: Ints = sized("lookups")  # and none from this one on
    lag: Floats = sized("lookups")  # t - α_j, where that is constant
    any_varying: int
    any_switch: int  # or event, whose α_j varies
    any_neutral: int
    any_integral: int
    shortest: float  # of the state's constant lags

    segment: Ints = sized("lookups")
    stair: Floats = sized("lookups")  # what a staircase has in place of a segment
    cursor: Ints = sized("lookups")  # the piece that was read last, where the next search starts
    at: Floats = sized("slots", "lookups")  # α_j in each evaluation
    read: Ints = sized("slots", "lookups")  # and the piece that it read

    settling: int  # whether a varying lookup may move to whichever segment holds its time
    replaying: int  # whether to read the pieces that the slot read before
    outside: int  # a varying lookup that read beyond its source, or NO_LOOKUP

    partway: int  # the row of z whose lookup is partway across a breakpoint, or 0; see `parts`
    heading: int  # which way it is going
    withheld: Bank = sized(1, "row")  # the sum of the parts that it has yet to pass


@inline
def look_up(w: Work, n: int, newest: int, slot: int, t: float, c: float) -> None:
    """Fill z[1:] at the time t, a fraction c into step n, reading no piece after `newest`.

    A lookup never leaves its segment, so f is smooth throughout a step, and a stage on a
    breakpoint sees the step's own side. Between other pieces, it leans to the step's middle.
    """
    lookups = w.lookups
    mesh = w.mesh
    z = w.step.z
    for j in range(lookups.count):
        s = varying_time(w, slot, j, t) if lookups.varying[j] else t - lookups.lag[j]
        if not lookups.replaying:
            piece = piece_at(w, j, s + (0.5 - c) * mesh.resolution, n)
            lookups.cursor[j] = piece
            if piece == n:
                w.step.overlaps = 1
                piece = newest
            # Rounding must not move a state that is just leaving 0, as it may be under a root.
            starting = c == 0 and not lookups.varying[j]
            if starting and abs(s - mesh.left[piece]) < ROUNDING * (abs(t) + abs(s)):
                s = mesh.left[piece]
            lookups.at[slot, j] = s
            lookups.read[slot, j] = piece
        piece = lookups.read[slot, j]
        u = position(mesh, piece, s)
        w.rows.mix(z, 1 + j, reading(w, j, piece, u), mesh.coef[piece], TERMS)
        if lookups.partway == 1 + j:
            w.rows.add(z, 1 + j, -1.0 * lookups.heading, lookups.withheld, 0)
        elif lookups.staircase[j]:
            w.rows.put(z, 1 + j, lookups.stair[j], z, 1 + j)
        elif lookups.integral[j]:
            w.field.integrate(j, slot, n, newest, t, c)
        elif w.field.carrying:
            slope = w.step.spare
            w.rows.mix(slope, 0, reading_rate(w, j, piece, u), mesh.coef[piece], TERMS)
            w.field.drift(time_slot(w, slot, j), j, z, z, 1 + j, slope, 0)


def unlook(w: Work, slot: int) -> None:
    """Transpose `look_up`. Row 1 + j of lam_z holds f_yᵀ λ, for the y that lookup j read."""
    lookups = w.lookups
    mesh = w.mesh
    lam_z = w.sweep.lam_z
    for j in range(lookups.count - 1, -1, -1):
        if lookups.integral[j]:
            w.field.unintegrate(j, slot)
            continue
        piece = lookups.read[slot, j]
        u = position(mesh, piece, lookups.at[slot, j])

        # The advanced term: f_yᵀ λ is left with the piece at t - τ, until the sweep gets there.
        w.rows.unmix(w.sweep.advanced[piece], TERMS, reading(w, j, piece, u), lam_z, 1 + j)

        if w.field.learning:
            slope = w.step.spare  # x'(t - τ)
            w.rows.mix(slope, 0, reading_rate(w, j, piece, u), mesh.coef[piece], TERMS)
            # ∂J/∂τ += <f_yᵀ λ, x'(t - τ)>. The field keeps that sum, as it knows what τ is made of.
            w.field.undrift(time_slot(w, slot, j), j, lam_z, 1 + j, slope, 0, lam_z)


@inline
def reading(w: Work, j: int, piece: int, u: float) -> Weights:
    """The weights that turn a piece's coefficients into the value of lookup j."""
    return rates(w.mesh, piece, u) if w.lookups.neutral[j] else powers(u)


@inline
def reading_rate(w: Work, j: int, piece: int, u: float) -> Weights:
    """The same for that value's derivative in α_j."""
    return bends(w.mesh, piece, u) if w.lookups.neutral[j] else rates(w.mesh, piece, u)


@inline
def time_slot(w: Work, slot: int, j: int) -> int:
    """Where α_j was recorded, for an evaluation in this slot."""
    return slot if w.lookups.varying[j] else LAG_SLOT


@inline
def piece_at(w: Work, j: int, s: float, n: int) -> int:
    """The piece of lookup j's segment that holds s, or the nearest, during step n."""
    segment = w.lookups.segment[j]
    last = min(w.breaks.piece[segment + 1] - 1, n)
    return locate(w.mesh, s, w.breaks.piece[segment], last, w.lookups.cursor[j])


def varying_time(w: Work, slot: int, j: int, t: float) -> float:
    """α_j, for a lookup whose time the field computes from t and from earlier rows of z."""
    lookups = w.lookups
    s = w.field.when(slot, j, t, w.step.z)
    if lookups.settling and s != lookups.at[slot, j]:
        settle(w, j, s)
    source = lookups.source[j]
    overshoot = w.mesh.last - w.mesh.end + w.mesh.resolution
    inside = w.breaks.earliest[source] <= s <= w.breaks.latest[source] + overshoot
    if not inside and lookups.outside == NO_LOOKUP:
        lookups.outside = j
    return s


def settle(w: Work, j: int, s: float) -> None:
    """Put lookup j in the segment that holds s. On a breakpoint, that is the earlier one."""
    segment = w.breaks.opening[w.lookups.source[j]]
    while w.breaks.time[segment + 1] < s:
        segment += 1
    w.lookups.segment[j] = segment
    if w.lookups.staircase[j]:
        w.lookups.stair[j] = s // 1


def edges(w: Work, j: int) -> tuple[float, float]:
    """The ends of lookup j's segment."""
    if w.lookups.staircase[j]:
        return w.lookups.stair[j], w.lookups.stair[j] + 1
    segment = w.lookups.segment[j]
    return w.breaks.time[segment], w.breaks.time[segment + 1]


def level_ahead(w: Work, j: int, direction: int) -> int:
    """The level of the breakpoint that lookup j meets next, if it moves up (1) or down (-1)."""
    if w.lookups.staircase[j]:
        return 0
    level = w.breaks.level[w.lookups.segment[j] + (direction > 0)]
    return level if level == IMPULSE else max(level - w.lookups.neutral[j], 0) + w.lookups.blur[j]


def move(w: Work, j: int, direction: int) -> None:
    """Put lookup j in the segment above (1) or below (-1)."""
    if w.lookups.staircase[j]:
        w.lookups.stair[j] += direction
    else:
        w.lookups.segment[j] += direction


def probe(w: Work, n: int, u: float) -> None:
    """Fill z at a fraction u of piece n, outside of any stage."""
    probe_into(w, SCRATCH_SLOT, n, u)


def probe_into(w: Work, slot: int, n: int, u: float) -> None:
    """The same, recorded in a slot."""
    mesh = w.mesh
    outside = w.lookups.outside  # only the stages count as reading beyond a source
    w.rows.mix(w.step.z, 0, powers(u), mesh.coef[n], TERMS)
    look_up(w, n, n, slot, mesh.left[n] + u * mesh.width[n], u)
    w.lookups.outside = outside


def unprobe(w: Work, slot: int, n: int) -> None:
    """Pass lam_z, for a probe of the held piece n, to the state and the past."""
    sweep = w.sweep
    unlook(w, slot)
    w.rows.add(sweep.lam, 0, 1.0, sweep.lam_z, 0)
    w.rows.add(sweep.lam, 0, 1.0, sweep.advanced[n], 0)
    w.rows.discard(sweep.advanced, n)


def hold(w: Work, n: int) -> None:
    """Make piece n constant, so that it can be probed before step n is taken."""
    w.mesh.width[n] = 1.0
    w.rows.clear(w.mesh.coef[n])
    w.rows.put(w.mesh.coef[n], 0, 1.0, w.step.k, 0)
