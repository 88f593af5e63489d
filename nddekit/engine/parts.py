"""A breakpoint that several jumps have made, each with a shift of its own.

Two doses at one instant have two lags to learn, so what reads them a delay later cannot take one
shift for both. It passes such a breakpoint in *parts*, one entry of the state after another. A part
has the mean of the jumps' shifts, weighted by what each added to that entry. If those cancel, the
entry has two parts: the rise, and then the fall.

That is exact wherever the derivative exists. One part for each jump would be too, but with a
neutral term their number would multiply at every delay.

Throughout, `jump` is any jump of that instant, and `neutral` says whether it is x' that is read.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .causes import instant_of
from .impulses import NO_IMPULSE
from .mesh import NO_JUMP
from .primitives import Bank

if TYPE_CHECKING:
    from .work import Work

HALVES = 2  # the parts that an entry may have. Part p is in the entry p // HALVES
NO_PART = -1
CANCELLED = 1e-6  # of the leaps' sizes: a smaller sum counts as zero


def has_parts(w: Work, jump: int, neutral: int) -> bool:
    """Whether more than one jump has a hand in the breakpoint."""
    if jump == NO_JUMP or not w.jumps.lasting:
        return False
    first, end = instant_of(w, jump)
    makers = 0
    for k in range(first, end):
        makers += is_maker(w, k, neutral)
    return makers > 1


def is_maker(w: Work, k: int, neutral: int) -> bool:
    """Whether jump k is one in x, or for a neutral term in x'."""
    return w.jumps.abrupt[k] != 0 if neutral else w.jumps.impulse[k] != NO_IMPULSE


def leap_of(w: Work, k: int, neutral: int, i: int) -> float:
    """What such a jump adds to entry i."""
    jumps = w.jumps
    if not neutral:
        return w.rows.worst(jumps.leap[k][i])
    trend = 0.0 if jumps.impulse[k] == NO_IMPULSE else w.rows.worst(jumps.trend[k][i])
    return trend - w.rows.worst(jumps.size[k][i])


def weigh(w: Work, jump: int, neutral: int, part: int) -> float:
    """Return the size of a part, and put each jump's share of that in `Jumps.share`."""
    jumps = w.jumps
    first, end = instant_of(w, jump)
    i = part // HALVES
    net = 0.0
    gross = 0.0
    for k in range(first, end):
        jumps.share[k] = leap_of(w, k, neutral, i) if is_maker(w, k, neutral) else 0.0
        net += jumps.share[k]
        gross += abs(jumps.share[k])

    cancels = abs(net) < CANCELLED * gross
    size = 0.0
    for k in range(first, end):
        half = int(cancels and jumps.share[k] < 0)
        if half != part % HALVES:
            jumps.share[k] = 0.0
        size += jumps.share[k]
    return size


def sum_parts(w: Work, jump: int, neutral: int, start: int, end: int, out: Bank) -> None:
    """out[0] = the sum of a range of parts."""
    w.rows.clear(out)
    for part in range(start, end):
        i = part // HALVES
        out[0, i] = out[0, i] + weigh(w, jump, neutral, part)
