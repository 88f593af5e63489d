"""Looking up the past, and the transpose of doing so."""

import math
from typing import Any

from .tableaus import TERMS
from .work import LAG_SLOT, OPENING, SMOOTH, Bank, Work, inlined, shared

NO_PIECE = 2**62
EXTRAPOLATION = 10.0  # how many of its own widths a piece may be continued


@shared
def lay_out(w: Work, table: Any) -> None:
    """Append pieces given as rows (left, width, level, earliest, latest); see `pieces.Past`."""
    for row in range(len(table)):
        left, level, n = table[row][0], int(table[row][2]), w.count
        w.left[n], w.width[n] = left, table[row][1]
        w.count += 1
        if level == OPENING:
            if w.sources > 0:
                append_break(w, math.inf, n, SMOOTH)
            w.opening[w.sources], w.history = w.breaks, n
            w.earliest[w.sources], w.latest[w.sources] = table[row][3], table[row][4]
            w.sources += 1
            append_break(w, -math.inf, n, SMOOTH)
        elif w.tracking and level < max(w.order, 2):
            append_break(w, left, n, level)
    w.first, w.given_breaks = w.count - 1, w.breaks  # the history's last row is the first step


@shared
def append_break(w: Work, t: float, piece: int, level: int) -> None:
    """Open a new segment. The last segment always runs to infinity."""
    k = w.breaks
    w.break_time[k], w.break_piece[k], w.break_level[k] = t, piece, level
    w.break_time[k + 1], w.break_piece[k + 1] = math.inf, NO_PIECE
    w.breaks = k + 1


@inlined
def powers(theta: float) -> tuple[float, ...]:
    """The weights that turn a piece's coefficients into its value."""
    square = theta * theta
    return (1.0, theta, square, square * theta, square * square)


@inlined
def position(w: Work, piece: int, s: float) -> float:
    """θ for the time s."""
    return min(max((s - w.left[piece]) / w.width[piece], -EXTRAPOLATION), EXTRAPOLATION)


@inlined
def rates(w: Work, piece: int, theta: float) -> tuple[float, ...]:
    """The weights that give the piece's time derivative."""
    rate = 1.0 / w.width[piece]
    return (0.0, rate, 2 * rate * theta, 3 * rate * theta * theta, 4 * rate * theta * theta * theta)


@inlined
def locate(w: Work, s: float, low: int, high: int, hint: int) -> int:
    """The piece from low to high that holds s, or the nearest."""
    guess = min(max(hint, low), high)
    if guess == low or w.left[guess] <= s:
        if guess == high or s < w.left[guess + 1]:
            return guess
        low = guess + 1
        if low == high or s < w.left[low + 1]:
            return low
    elif w.left[guess - 1] <= s:
        return guess - 1
    while low < high:
        middle = (low + high + 1) // 2
        if w.left[middle] <= s:
            low = middle
        else:
            high = middle - 1
    return low


@shared
def settle(w: Work, j: int, s: float) -> None:
    """Put lookup j in the segment that holds s. On a breakpoint, that is the earlier one."""
    k = w.opening[w.source[j]]
    while w.break_time[k + 1] < s:
        k += 1
    w.segment[j] = k


@inlined
def look_up(w: Work, n: int, newest: int, slot: int, t: float, side: float) -> None:
    """Fill z[1:] for a stage of step n at the time t, reading no piece after `newest`.

    A lookup never leaves its segment, so f is smooth throughout a step, and a stage on a
    breakpoint sees the step's own side. Between other pieces, the sign of `side` breaks a tie.
    """
    for j in range(w.lookups):
        record = slot * w.lookups + j
        if w.varying[j]:
            s = w.when(slot, j, t)
            if w.settling and s != w.at[record]:
                settle(w, j, s)
            if s < w.lowest[j] or s > w.highest[j]:
                w.strayed, w.heading = j, 1 if s > w.highest[j] else -1
            if not w.earliest[w.source[j]] <= s <= w.latest[w.source[j]] + w.resolution:
                w.outside = j
        else:
            s = t - w.lag[j]
        if w.replaying:
            piece = w.read[record]
        else:
            k = w.segment[j]
            high = min(w.break_piece[k + 1] - 1, n)
            piece = locate(w, s + side * w.resolution, w.break_piece[k], high, w.cursor[j])
            w.cursor[j] = piece
            if piece == n:
                w.overlaps = 1
                piece = newest
            w.at[record], w.read[record] = s, piece
        theta = position(w, piece, s)
        w.mix(w.z, 1 + j, powers(theta), w.coef[piece], TERMS)
        if w.carrying:
            w.mix(w.spare, 0, rates(w, piece, theta), w.coef[piece], TERMS)
            w.drift(slot if w.varying[j] else LAG_SLOT, j, w.z, 1 + j, w.spare, 0)


@shared
def unlook(w: Work, slot: int) -> None:
    """Transpose `look_up`: pass zbar[1:] to the pieces that were read, and to the delays."""
    for j in range(w.lookups - 1, -1, -1):
        piece = w.read[slot * w.lookups + j]
        theta = position(w, piece, w.at[slot * w.lookups + j])
        w.unmix(w.bar[piece], TERMS, powers(theta), w.zbar, 1 + j)
        if w.learning:
            w.mix(w.spare, 0, rates(w, piece, theta), w.coef[piece], TERMS)
            w.undrift(slot if w.varying[j] else LAG_SLOT, j, w.zbar, 1 + j, w.spare, 0)


@shared
def sample(w: Work, times: Any, out: Bank) -> None:
    """out[i] = x(times[i])."""
    piece = w.first
    for i in range(len(times)):
        piece = locate(w, times[i], w.first, w.count - 1, piece)
        theta = position(w, piece, times[i])
        w.mix(out, i, rates(w, piece, theta) if w.sloping else powers(theta), w.coef[piece], TERMS)


@shared
def unsample(w: Work, times: Any, cotangents: Bank) -> None:
    """Transpose `sample`. This is how the loss enters the sweep, with no extra steps."""
    piece = w.first
    for i in range(len(times)):
        piece = locate(w, times[i], w.first, w.count - 1, piece)
        w.unmix(w.bar[piece], TERMS, powers(position(w, piece, times[i])), cotangents, i)
