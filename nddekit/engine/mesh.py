"""The past, stored as polynomials.

Everything that can be looked up is one list of *pieces*, each a polynomial in the fraction
u = (s - left) / width. First come the measured inputs, then the history, then one piece for each
step. Each input is a *source*, and the history and the steps together are the last source.

Breakpoints cut a source into smooth runs of pieces, its *segments*. The *level* of a breakpoint
is the lowest derivative that jumps there.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .primitives import Bank, Floats, Ints, Weights, inline, sized

if TYPE_CHECKING:
    from .work import Work

TERMS = 5  # of a piece, so its degree is four at most
OPENING = -1  # the level given to a source's first piece
IMPULSE = -2  # the level of a dose or an event; see `impulses`
SMOOTH = 99  # the level of a piece that does not start on a breakpoint
NO_PIECE = 2**62
NO_JUMP = -1
EXTRAPOLATION = 10.0  # how many of its own widths a piece may be continued

# Times are the same if they differ by less than these fractions of the span, or of their own size.
SPAN_RESOLUTION = 1e-13
TIME_RESOLUTION = 2e-15
# A stiff solve can cover many decades of time. If a step or a delay is under NEAR resolutions, each
# time is resolved as if the span ended there, or after the fraction EARLY of it.
NEAR = 100.0
EARLY = 1e-9

# The columns of a table of given pieces; see `nddekit.models.pieces.tabulate`.
LEFT, WIDTH, LEVEL, DETAIL, EARLIEST, LATEST, COLUMNS = range(7)
MOVING = 1e300  # the DETAIL of a piece with no length, which marks a history's jump that moves
SHIFT = TERMS - 1  # the term of that piece which stands for a change in the jump's time


class Mesh:
    """The pieces."""

    start: float
    end: float
    last: float  # where the steps stop: the end, or just after it to take in an impulse there
    time: float  # how far the steps have come
    resolution: float  # times closer than this are the same time
    zoomed: int  # whether that grows with the time; see NEAR

    history: int  # the first piece of the history
    first: int  # the piece of the first step
    count: int  # one past the last piece
    room: int  # for steps
    marches: int  # how often the steps have been begun afresh

    left: Floats = sized("pieces")
    width: Floats = sized("pieces")
    coef: Bank = sized("pieces", "terms", "row")  # of 1, u, ..., u⁴
    detail: Floats = sized("pieces")  # the time in which the source can change shape here
    rough: Ints = sized("pieces")  # whether the step starts on a breakpoint
    overlaps: Ints = sized("pieces")  # whether the step looks into itself
    implicit: Ints = sized("pieces")  # whether it is an implicit step; see `stiffness`


class Breaks:
    """The sources and their breakpoints. Segment k runs from time[k] to time[k + 1]."""

    sources: int
    opening: Ints = sized("sources")  # the source's first segment
    earliest: Floats = sized("sources")  # the range in which the source may be read
    latest: Floats = sized("sources")

    count: int
    given: int  # how many came with the inputs and the history
    time: Floats = sized("pieces")
    piece: Ints = sized("pieces")  # the segment's first piece
    level: Ints = sized("pieces")
    jump: Ints = sized("pieces")  # the one of `jumps` that it moves with, or NO_JUMP


def lay_out(w: Work, table: Floats) -> None:
    """Append given pieces. The history comes last, and its last row stands for the first step."""
    mesh = w.mesh
    for row in table:
        n = mesh.count
        mesh.left[n] = row[LEFT]
        mesh.width[n] = row[WIDTH]
        mesh.detail[n] = row[DETAIL]
        mesh.count += 1
        level = int(row[LEVEL])
        if level == OPENING:
            open_source(w, n, row[EARLIEST], row[LATEST])
        elif level == IMPULSE:
            w.jumps.lasting = 1
            append_break(w, row[LEFT], n, level)
        elif w.options.tracking and level < max(w.method.order, 2):
            append_break(w, row[LEFT], n, level)
    mesh.first = mesh.count - 1
    w.breaks.given = w.breaks.count


def open_source(w: Work, piece: int, earliest: float, latest: float) -> None:
    """Close the source before, and begin a new one whose first segment has no left end."""
    breaks = w.breaks
    if breaks.sources > 0:
        append_break(w, math.inf, piece, SMOOTH)
    breaks.opening[breaks.sources] = breaks.count
    breaks.earliest[breaks.sources] = earliest
    breaks.latest[breaks.sources] = latest
    breaks.sources += 1
    w.mesh.history = piece
    append_break(w, -math.inf, piece, SMOOTH)


def append_break(w: Work, t: float, piece: int, level: int) -> None:
    """Open a new segment."""
    breaks = w.breaks
    breaks.time[breaks.count] = t
    breaks.piece[breaks.count] = piece
    breaks.level[breaks.count] = level
    breaks.jump[breaks.count] = NO_JUMP
    keep_breaks(w, breaks.count + 1)


def keep_breaks(w: Work, count: int) -> None:
    """Keep this many segments. The last one runs to infinity."""
    w.breaks.count = count
    w.breaks.time[count] = math.inf
    w.breaks.piece[count] = NO_PIECE


@inline
def position(mesh: Mesh, piece: int, s: float) -> float:
    """u for the time s."""
    return min(max((s - mesh.left[piece]) / mesh.width[piece], -EXTRAPOLATION), EXTRAPOLATION)


@inline
def powers(u: float) -> Weights:
    """The weights that turn a piece's coefficients into its value."""
    square = u * u
    return (1.0, u, square, square * u, square * square)


@inline
def rates(mesh: Mesh, piece: int, u: float) -> Weights:
    """The weights that turn a piece's coefficients into its derivative in time."""
    rate = 1.0 / mesh.width[piece]
    return (0.0, rate, 2 * rate * u, 3 * rate * u * u, 4 * rate * u * u * u)


@inline
def bends(mesh: Mesh, piece: int, u: float) -> Weights:
    """The same for its second derivative, which only a neutral term needs."""
    square = 1.0 / (mesh.width[piece] * mesh.width[piece])
    return (0.0, 0.0, 2 * square, 6 * square * u, 12 * square * u * u)


@inline
def locate(mesh: Mesh, s: float, low: int, high: int, hint: int) -> int:
    """The piece from low to high that holds s, or the nearest. It is often the hint or its next."""
    guess = min(max(hint, low), high)
    if guess == low or mesh.left[guess] <= s:
        if guess == high or s < mesh.left[guess + 1]:
            return guess
        low = guess + 1
        if low == high or s < mesh.left[low + 1]:
            return low
    elif mesh.left[guess - 1] <= s:
        return guess - 1
    while low < high:
        middle = (low + high + 1) // 2
        if mesh.left[middle] <= s:
            low = middle
        else:
            high = middle - 1
    return low


def resolution_at(mesh: Mesh, t: float) -> float:
    """The resolution at the time t."""
    end = max(t, mesh.start + EARLY * (mesh.end - mesh.start)) if mesh.zoomed else mesh.end
    latest = max(abs(mesh.start), abs(end))
    return max(SPAN_RESOLUTION * (end - mesh.start), TIME_RESOLUTION * latest)


@inline
def resolve(mesh: Mesh, length: float) -> None:
    """Let the resolution follow the time from now on, if it is too coarse for this length."""
    if mesh.zoomed or 0 < length < NEAR * mesh.resolution:
        mesh.zoomed = 1
        mesh.resolution = resolution_at(mesh, mesh.time)


@inline
def step_at(mesh: Mesh, t: float, hint: int) -> int:
    """The step that holds t. A time that only rounding keeps from a breakpoint is after it."""
    n = locate(mesh, t, mesh.first, mesh.count - 1, hint)
    before_break = n + 1 < mesh.count and mesh.rough[n + 1]
    return n + 1 if before_break and mesh.left[n + 1] <= t + resolution_at(mesh, t) else n


def sample(w: Work, times: Floats, out: Bank, sloping: bool) -> None:
    """out[i] = x(times[i]), or if `sloping` x'(times[i]). At a jump, it is the value after."""
    mesh = w.mesh
    piece = mesh.first
    for i in range(len(times)):
        piece = step_at(mesh, times[i], piece)
        u = position(mesh, piece, times[i])
        weights = rates(mesh, piece, u) if sloping else powers(u)
        w.rows.mix(out, i, weights, mesh.coef[piece], TERMS)


def unsample(w: Work, times: Floats, lam: Bank) -> None:
    """Transpose `sample`: pass each lam[i] to the piece that holds times[i]."""
    mesh = w.mesh
    piece = mesh.first
    for i in range(len(times)):
        piece = step_at(mesh, times[i], piece)
        u = position(mesh, piece, times[i])
        w.rows.unmix(w.sweep.advanced[piece], TERMS, powers(u), lam, i)
