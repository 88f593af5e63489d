"""What a convolution averages: functions g of a source's value, read at the nodes of a stretch.

A *stretch* is a part of one piece. In it z runs from -1 to 1, and u is middle + half z. A job of
the model's function gives g, from a z of its own in which only the source's row is filled.

Throughout, `w` is the solve's work.
"""

import numpy as np
from numpy.polynomial.legendre import Legendre, legvander

from nddekit.engine.mesh import NO_JUMP, TERMS, position, powers, rates
from nddekit.engine.outcome import NO_LOOKUP
from nddekit.engine.parts import HALVES, has_parts, sum_parts, weigh
from nddekit.engine.primitives import LAG_SLOT, SCRATCH_SLOT, Bank

from ..field import _pull, _push, _run
from ..jit import inlined, shared
from ..memory import CompiledWork
from .records import NODES, Body
from .routines import rtol_of, tolerance_of
from .shifts import move_with, move_with_part

NO_BREAK = -1
SERIES_SLACK = 10.0  # as the terms that are left out are smaller, and mostly integrate to 0
SMALL_SHARE = 0.01  # of a piece
ROUNDING = 1e-14  # of u
NARROWEST = 1e-9  # of a piece: a stretch that is taken as it is

# Lobatto's nodes, so that no step of g hides at an end. They are drawn in, as g may have a pole.
PLACES = (1 - 1e-9) * np.array([-1, *Legendre.basis(NODES - 1).deriv().roots(), 1])
_TO_SERIES = np.linalg.inv(legvander(PLACES, NODES - 1))  # in Legendre's polynomials
SHARES = _TO_SERIES[0].copy()  # of the nodes in a mean
ROUGHNESS = _TO_SERIES[NODES - 2 :].copy()


@inlined
def read_slope(w: CompiledWork, body: Body, piece: int, u: float) -> None:
    """spare = the source's slope."""
    w.rows.mix(body.spare, 0, rates(w.mesh, piece, u), w.mesh.coef[piece], TERMS)


@shared
def read_node(w: CompiledWork, body: Body, piece: int, u: float, node: int) -> None:
    """values[node] = g at a fraction u of a piece."""
    field = w.field
    row = 1 + body.landmark
    if abs(u) < ROUNDING:  # which must not move a state that is just leaving 0, under a root
        u = 0.0
    w.rows.mix(body.z, row, powers(u), w.mesh.coef[piece], TERMS)
    _run(field, body.job, SCRATCH_SLOT, 0.0, body.z, body.values[node])
    if not field.carrying:
        return
    if body.landmark != NO_LOOKUP:
        read_slope(w, body, piece, u)
        field.drift(LAG_SLOT, body.landmark, body.z, body.z, row, body.spare, 0)
    for lane in range(1, field.lanes):
        tangents = body.values[node, lane * body.columns :]
        for i in range(body.columns):
            tangents[i] = 0.0
        for entry in range(field.job_start[body.job], field.job_start[body.job + 1]):
            tangents[field.entries[entry, 0]] += _push(field, SCRATCH_SLOT, entry, lane, body.z)


@shared
def unread_node(w: CompiledWork, body: Body, piece: int, u: float, weight: float) -> None:
    """Transpose `read_node`, where the values' λ is `lam` times the weight."""
    field = w.field
    row = 1 + body.landmark
    read_node(w, body, piece, u, 0)
    w.rows.clear(body.lam_z[row])
    for lane in range(2):
        for entry in range(field.job_start[body.job], field.job_start[body.job + 1]):
            lam = weight * body.lam[lane * body.columns + field.entries[entry, 0]]
            _pull(field, SCRATCH_SLOT, entry, lane, lam, body.lam_z)
    w.rows.unmix(w.sweep.advanced[piece], TERMS, powers(u), body.lam_z, row)
    if body.landmark != NO_LOOKUP:
        read_slope(w, body, piece, u)
        field.undrift(LAG_SLOT, body.landmark, body.lam_z, row, body.spare, 0, body.lam_z)


@shared
def read_stretch(w: CompiledWork, body: Body, piece: int, middle: float, half: float) -> bool:
    """Fill `values`. Say if the polynomial through them will do for g.

    It need be no more accurate than the source's own tolerance can make g.
    """
    for node in range(NODES):
        read_node(w, body, piece, middle + half * PLACES[node], node)
    w.rows.clear(body.response)
    if body.linear or abs(half) < NARROWEST or is_smooth(w, body, half):
        return True
    field = w.field
    linearising = field.linearising
    field.linearising = 1
    _run(field, body.job, SCRATCH_SLOT, 0.0, body.z, field.values)
    field.linearising = linearising
    for entry in range(field.job_start[body.job], field.job_start[body.job + 1]):
        row = field.entries[entry, 1]
        if row >= 0:
            change = field.tape[SCRATCH_SLOT, entry] * body.z[row, field.entries[entry, 2]]
            body.response[field.entries[entry, 0]] += abs(change)
    return is_smooth(w, body, half)


@shared
def is_smooth(w: CompiledWork, body: Body, half: float) -> bool:
    """Whether the values' series dies away. A stretch that is a small share may be rougher."""
    tolerance = SERIES_SLACK * tolerance_of(rtol_of(w), 1.0) * max(SMALL_SHARE / abs(half), 1.0)
    for i in range(body.columns):
        size = body.response[i]
        last = 0.0
        last_but_one = 0.0
        for node in range(NODES):
            size = max(size, abs(body.values[node, i]))
            last += ROUGHNESS[1, node] * body.values[node, i]
            last_but_one += ROUGHNESS[0, node] * body.values[node, i]
        if abs(last) + abs(last_but_one) > tolerance * size:
            return False
    return True


@shared
def break_at(w: CompiledWork, body: Body, piece: int) -> int:
    """The breakpoint at the start of a piece, if the source jumps there, and else NO_BREAK."""
    breaks = w.breaks
    if piece > w.mesh.first and not w.mesh.rough[piece]:
        return NO_BREAK
    low = breaks.opening[body.source]
    high = breaks.count
    while high - low > 1:
        middle = (low + high) // 2
        if breaks.piece[middle] <= piece:
            low = middle
        else:
            high = middle
    return low if breaks.piece[low] == piece and breaks.level[low] <= 0 else NO_BREAK


@shared
def measure_leap(w: CompiledWork, body: Body, piece: int) -> None:
    """spare = the jump of g at the start of a piece."""
    read_node(w, body, piece - 1, position(w.mesh, piece - 1, w.mesh.left[piece]), 0)
    read_node(w, body, piece, 0.0, 1)
    for i in range(body.columns):
        body.spare[0, i] = body.values[1, i] - body.values[0, i]


@shared
def read_leap(w: CompiledWork, body: Body, piece: int, crossed: int) -> None:
    """values[0] = what ∫ g ds gains as that jump moves, by itself and with the dead time."""
    measure_leap(w, body, piece)
    w.rows.clear(body.leap)
    if body.landmark != NO_LOOKUP:
        w.field.drift(LAG_SLOT, body.landmark, body.z, body.leap, 0, body.spare, 0)
    move_leap(w, body, piece, w.breaks.jump[crossed], body.leap, 0)
    for entry in range(body.values.shape[1]):
        body.values[0, entry] = body.leap[0, body.place[entry]]


@shared
def unread_leap(w: CompiledWork, body: Body, piece: int, crossed: int, weight: float) -> None:
    """Transpose `read_leap`, where the result's λ is `lam` times the weight."""
    measure_leap(w, body, piece)
    for entry in range(len(body.lam)):
        body.lam_leap[0, body.place[entry]] = weight * body.lam[entry]
    if body.landmark != NO_LOOKUP:
        w.field.undrift(LAG_SLOT, body.landmark, body.lam_leap, 0, body.spare, 0, body.lam_z)
    move_leap(w, body, piece, w.breaks.jump[crossed], body.lam_leap, 1)


@shared
def move_leap(w: CompiledWork, body: Body, piece: int, jump: int, out: Bank, backward: int) -> None:
    """Take from `out` the leap that has been measured, times its shift. Or do the transpose."""
    if not has_parts(w, jump, 0):
        if jump != NO_JUMP:
            move_with(w, jump, -1.0, body.spare, out, 0, backward)
        return
    for part in range(HALVES * w.rows.states):
        if weigh(w, jump, 0, part) != 0:
            read_partway(w, body, piece, jump, part, 0)
            read_partway(w, body, piece, jump, part + 1, 1)
            for i in range(body.columns):
                body.spare[0, i] = body.values[0, i] - body.values[1, i]
            move_with_part(w, jump, weigh(w, jump, 0, part), body.spare, out, 0, backward)


@shared
def read_partway(w: CompiledWork, body: Body, piece: int, jump: int, part: int, node: int) -> None:
    """values[node] = g just before one part of the jump at the start of a piece."""
    row = 1 + body.landmark
    sum_parts(w, jump, 0, part, HALVES * w.rows.states, body.withheld)
    w.rows.put(body.z, row, 1.0, w.mesh.coef[piece], 0)
    w.rows.add(body.z, row, -1.0, body.withheld, 0)
    _run(w.field, body.job, SCRATCH_SLOT, 0.0, body.z, body.values[node])
