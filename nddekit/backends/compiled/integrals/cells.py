"""The past of a convolution's body g, summed up in moments.

A *cell* is a run of 1, 2, 4, ... pieces that starts at a multiple of its size, so each is made of
two smaller ones. Its moments are ∫ g zⁿ ds, where z runs from -1 to 1 across it. Against a kernel
that is a power series in z, they stand for all its pieces. A cell is named by its size and by the
piece after it, its `end`.

Throughout, `w` is the solve's work.
"""

from nddekit.engine.primitives import TINY

from ..jit import inlined, shared
from ..memory import CompiledWork
from .bodies import (
    NO_BREAK,
    PLACES,
    SHARES,
    break_at,
    read_leap,
    read_stretch,
    unread_leap,
    unread_node,
)
from .gamma import move_moments, unmove_moments
from .records import NODES, ORDER, Body, Cells


@inlined
def index_of(cells: Cells, end: int, size: int) -> int:
    """Where a cell is stored."""
    return 2 * (end - cells.first) - size - 1


@inlined
def largest_size(cells: Cells, end: int) -> int:
    """Of the cells with this end."""
    return (end - cells.first) & (cells.first - end)


@shared
def extend(w: CompiledWork, cells: Cells, body: Body, end: int) -> None:
    """Make the cells of the pieces before `end`, which will not change in this march."""
    if cells.march != w.mesh.marches:
        cells.march = w.mesh.marches
        cells.first = w.breaks.piece[w.breaks.opening[body.source]]
        cells.count = 0
    for piece in range(cells.first + cells.count, end):
        cells.count += 1
        w.rows.clear(cells.moments[index_of(cells, piece + 1, 1)])
        for i in range(body.columns):
            cells.peak[piece, i] = cells.peak[piece - 1, i] if piece > cells.first else 0.0
        sum_up(w, cells, body, piece, False)
        size = 2
        while size <= largest_size(cells, piece + 1):
            join(w, cells, piece + 1, size)
            size *= 2


@shared
def sum_up(w: CompiledWork, cells: Cells, body: Body, piece: int, backward: bool) -> None:
    """Make the cell of one piece, stretch by stretch, or do the transpose of that."""
    length = w.mesh.left[piece + 1] - w.mesh.left[piece]
    extent = length / (w.mesh.width[piece] + TINY)  # its polynomial may be made for another length
    cell = index_of(cells, piece + 1, 1)
    done = 0.0
    share = 1.0
    while done < 1:
        if not read_stretch(w, body, piece, extent * (done + share / 2), extent * share / 2):
            share /= 2
            continue
        for node in range(NODES):
            along = done + share * (1 + PLACES[node]) / 2
            weight = length * share * SHARES[node]
            if backward:
                unadd_point(cells, body, cell, 2 * along - 1)
                unread_node(w, body, piece, extent * along, weight)
                continue
            add_point(cells, body, cell, 2 * along - 1, node, weight)
            for i in range(body.columns):
                cells.peak[piece, i] = max(cells.peak[piece, i], abs(body.values[node, i]))
        done += share
        share = min(2 * share, 1 - done)

    crossed = break_at(w, body, piece) if w.field.differentiating else NO_BREAK
    if crossed != NO_BREAK and backward:
        unadd_point(cells, body, cell, -1.0)
        unread_leap(w, body, piece, crossed, 1.0)
    elif crossed != NO_BREAK:
        read_leap(w, body, piece, crossed)
        add_point(cells, body, cell, -1.0, 0, 1.0)


@inlined
def add_point(cells: Cells, body: Body, cell: int, z: float, node: int, weight: float) -> None:
    """Add to a cell's moments a node's values, times a weight, at z."""
    for entry in range(body.values.shape[1]):
        term = weight * body.values[node, entry]
        for n in range(ORDER):
            cells.moments[cell, entry, n] += term
            term *= z


@inlined
def unadd_point(cells: Cells, body: Body, cell: int, z: float) -> None:
    """Transpose `add_point`, but for the weight, into `Body.lam`."""
    for entry in range(len(body.lam)):
        total = 0.0
        for n in range(ORDER - 1, -1, -1):
            total = total * z + cells.lam[cell, entry, n]
        body.lam[entry] = total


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
                cells.spare[n] = half[entry, n]
            move_moments(cells.spare, ORDER, scale, shift)
            for n in range(ORDER):
                whole[entry, n] += cells.spare[n]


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
                cells.spare[n] = whole[entry, n]
            unmove_moments(cells.spare, ORDER, scale, shift)
            for n in range(ORDER):
                cells.lam[half, entry, n] += cells.spare[n]


@shared
def unextend(w: CompiledWork, cells: Cells, body: Body, n: int) -> None:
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
                    sum_up(w, cells, body, end - 1, True)
                cells.pending[cell] = 0
                w.rows.clear(cells.lam[cell])
            size //= 2
