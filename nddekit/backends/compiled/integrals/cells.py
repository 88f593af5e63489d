"""A source's past, summed up in moments.

A *cell* is a run of 1, 2, 4, ... pieces that starts at a multiple of its size, so each is made of
two smaller ones. Its moments are ∫ x zⁿ ds, where z runs from -1 to 1 across it. Against a kernel
that is a power series in z, they stand for all its pieces. A cell is named by its size and by the
piece after it, its `end`.

Throughout, `w` is the solve's work.
"""

import numpy as np

from nddekit.engine.mesh import NO_JUMP, TERMS, position, powers
from nddekit.engine.outcome import NO_LOOKUP
from nddekit.engine.primitives import LAG_SLOT, TINY

from ..jit import inlined, shared
from ..memory import CompiledWork
from .gamma import move_moments, unmove_moments
from .records import LEAP, ORDER, Cells

NO_BREAK = -1

_Z, _WEIGHTS = np.polynomial.legendre.leggauss(ORDER)
# The mean of uᵐ zⁿ over a piece, with u = (1 + z) / 2
MIXED = (_WEIGHTS / 2 * np.vander((1 + _Z) / 2, TERMS, True).T) @ np.vander(_Z, ORDER, True)


@inlined
def index_of(cells: Cells, end: int, size: int) -> int:
    """Where a cell is stored."""
    return 2 * (end - cells.first) - size - 1


@inlined
def largest_size(cells: Cells, end: int) -> int:
    """Of the cells with this end."""
    return (end - cells.first) & (cells.first - end)


@shared
def break_at(w: CompiledWork, cells: Cells, piece: int) -> int:
    """The breakpoint at the start of a piece, if the source jumps there, and else NO_BREAK."""
    breaks = w.breaks
    if piece > w.mesh.first and not w.mesh.rough[piece]:
        return NO_BREAK
    low = breaks.opening[cells.source]
    high = breaks.count
    while high - low > 1:
        middle = (low + high) // 2
        if breaks.piece[middle] <= piece:
            low = middle
        else:
            high = middle
    return low if breaks.piece[low] == piece and breaks.level[low] <= 0 else NO_BREAK


@shared
def measure_leap(w: CompiledWork, cells: Cells, piece: int, sign: float) -> None:
    """spare = sign times the source's jump at the start of a piece."""
    mesh = w.mesh
    u = position(mesh, piece - 1, mesh.left[piece])
    w.rows.mix(cells.spare, 0, powers(u), mesh.coef[piece - 1], TERMS)
    w.rows.add(cells.spare, 0, -1.0, mesh.coef[piece], 0)
    w.rows.put(cells.spare, 0, -sign, cells.spare, 0)


@shared
def read_piece(w: CompiledWork, cells: Cells, piece: int) -> None:
    """Fill `polynomial` with a piece, whose tangents allow for a dead time and a jump that move."""
    coef = w.mesh.coef[piece]
    polynomial = cells.polynomial
    for entry in range(cells.moments.shape[1]):
        column = cells.place[entry]
        for term in range(TERMS):
            polynomial[term, column] = coef[term, column]
        polynomial[LEAP, column] = 0.0
    if not w.field.carrying:
        return
    crossed = break_at(w, cells, piece)
    if cells.landmark != NO_LOOKUP:
        for term in range(1, TERMS):
            w.rows.put(cells.spare, 0, term / w.mesh.width[piece], coef, term)
            w.field.drift(LAG_SLOT, cells.landmark, w.step.z, polynomial, term - 1, cells.spare, 0)
        if crossed != NO_BREAK:
            measure_leap(w, cells, piece, 1.0)
            w.field.drift(LAG_SLOT, cells.landmark, w.step.z, polynomial, LEAP, cells.spare, 0)
    if crossed != NO_BREAK and w.breaks.jump[crossed] != NO_JUMP:
        measure_leap(w, cells, piece, -1.0)
        w.field.displace(w.breaks.jump[crossed], polynomial, LEAP, cells.spare, 0)


@shared
def unread_piece(w: CompiledWork, cells: Cells, piece: int) -> None:
    """Transpose `read_piece`."""
    lam = cells.lam_polynomial
    lam_z = w.sweep.lam_z
    for entry in range(2 * cells.columns):
        for term in range(TERMS):
            w.sweep.advanced[piece, term, cells.place[entry]] += lam[term, cells.place[entry]]
    crossed = break_at(w, cells, piece)
    if cells.landmark != NO_LOOKUP:
        for term in range(1, TERMS):
            w.rows.put(cells.spare, 0, term / w.mesh.width[piece], w.mesh.coef[piece], term)
            w.field.undrift(LAG_SLOT, cells.landmark, lam, term - 1, cells.spare, 0, lam_z)
        if crossed != NO_BREAK:
            measure_leap(w, cells, piece, 1.0)
            w.field.undrift(LAG_SLOT, cells.landmark, lam, LEAP, cells.spare, 0, lam_z)
    if crossed != NO_BREAK and w.breaks.jump[crossed] != NO_JUMP:
        measure_leap(w, cells, piece, -1.0)
        w.field.undisplace(w.breaks.jump[crossed], lam, LEAP, cells.spare, 0)


@shared
def peak_of(w: CompiledWork, cells: Cells, piece: int, i: int) -> float:
    """A bound on column i, in a piece and in all before it."""
    total = 0.0
    for term in range(TERMS):
        total += abs(w.mesh.coef[piece, term, cells.place[i]])
    return max(total, cells.peak[piece - 1, i]) if piece > cells.first else total


@shared
def extend(w: CompiledWork, cells: Cells, end: int) -> None:
    """Make the cells of the pieces before `end`, which will not change in this march."""
    if cells.march != w.mesh.marches:
        cells.march = w.mesh.marches
        cells.first = w.breaks.piece[w.breaks.opening[cells.source]]
        cells.count = 0
    for piece in range(cells.first + cells.count, end):
        cells.count += 1
        for i in range(cells.columns):
            cells.peak[piece, i] = peak_of(w, cells, piece, i)
        sum_up_piece(w, cells, piece)
        size = 2
        while size <= largest_size(cells, piece + 1):
            join(w, cells, piece + 1, size)
            size *= 2


@shared
def sum_up_piece(w: CompiledWork, cells: Cells, piece: int) -> None:
    """Make the cell of one piece. Its polynomial may have been made for another width."""
    read_piece(w, cells, piece)
    moments = cells.moments[index_of(cells, piece + 1, 1)]
    length = w.mesh.left[piece + 1] - w.mesh.left[piece]
    for entry in range(len(moments)):
        column = cells.polynomial[:, cells.place[entry]]
        for n in range(ORDER):
            moments[entry, n] = -column[LEAP] if n % 2 else column[LEAP]
        scale = length
        for term in range(TERMS):
            factor = scale * column[term]
            for n in range(ORDER):
                moments[entry, n] += factor * MIXED[term, n]
            scale *= length / (w.mesh.width[piece] + TINY)


@shared
def unsum_up_piece(w: CompiledWork, cells: Cells, piece: int) -> None:
    """Transpose `sum_up_piece`."""
    lam = cells.lam[index_of(cells, piece + 1, 1)]
    length = w.mesh.left[piece + 1] - w.mesh.left[piece]
    for entry in range(len(lam)):
        column = cells.lam_polynomial[:, cells.place[entry]]
        total = 0.0
        for n in range(ORDER):
            total += -lam[entry, n] if n % 2 else lam[entry, n]
        column[LEAP] = total
        scale = length
        for term in range(TERMS):
            total = 0.0
            for n in range(ORDER):
                total += lam[entry, n] * MIXED[term, n]
            column[term] = scale * total
            scale *= length / (w.mesh.width[piece] + TINY)
    unread_piece(w, cells, piece)


@inlined
def half_of(w: CompiledWork, end: int, size: int, later: int) -> tuple[int, float, float]:
    """The end of half a cell, and the scale and the shift that turn its z into the cell's."""
    left = w.mesh.left
    half_end = end if later else end - size // 2
    scale = (left[half_end] - left[half_end - size // 2]) / (left[end] - left[end - size] + TINY)
    return half_end, scale, 1 - scale if later else scale - 1


@shared
def join(w: CompiledWork, cells: Cells, end: int, size: int) -> None:
    """Make a cell from its halves."""
    whole = cells.moments[index_of(cells, end, size)]
    w.rows.clear(whole)
    for later in range(2):
        half_end, scale, shift = half_of(w, end, size, later)
        half = cells.moments[index_of(cells, half_end, size // 2)]
        for entry in range(len(whole)):
            for n in range(ORDER):
                cells.shifted[n] = half[entry, n]
            move_moments(cells.shifted, ORDER, scale, shift)
            for n in range(ORDER):
                whole[entry, n] += cells.shifted[n]


@shared
def unjoin(w: CompiledWork, cells: Cells, end: int, size: int) -> None:
    """Transpose `join`."""
    whole = cells.lam[index_of(cells, end, size)]
    for later in range(2):
        half_end, scale, shift = half_of(w, end, size, later)
        half = index_of(cells, half_end, size // 2)
        cells.pending[half] = 1
        for entry in range(len(whole)):
            for n in range(ORDER):
                cells.shifted[n] = whole[entry, n]
            unmove_moments(cells.shifted, ORDER, scale, shift)
            for n in range(ORDER):
                cells.lam[half, entry, n] += cells.shifted[n]


@shared
def unextend(w: CompiledWork, cells: Cells, n: int) -> None:
    """Transpose `extend`, for the piece that the sweep will come to after step n.

    In the first step, that is all the given pieces.
    """
    oldest = n - 1 if n > w.mesh.first else cells.first
    for end in range(min(cells.first + cells.count, n), oldest, -1):
        size = largest_size(cells, end)
        while size:
            cell = index_of(cells, end, size)
            if cells.pending[cell]:
                if size > 1:
                    unjoin(w, cells, end, size)
                else:
                    unsum_up_piece(w, cells, end - 1)
                cells.pending[cell] = 0
                w.rows.clear(cells.lam[cell])
            size //= 2
