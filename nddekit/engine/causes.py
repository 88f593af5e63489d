"""Which jump a later one moves with, where several share an instant, as round numbers make them.

A breakpoint names the roughest of its jumps. But that one may be in a part of the equation that a
lookup does not see. So each lookup knows its *feeders*: those that reach it with no further delay.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .mesh import NO_JUMP
from .primitives import inline

if TYPE_CHECKING:
    from .work import Work

FEEDER_BITS = 62  # with more lookups than this, the roughest jump is always taken


def cause_for(w: Work, j: int, roughest: int) -> int:
    """That jump, unless only another one of its instant is from a feeder of lookup j."""
    if roughest == NO_JUMP or feeds(w, roughest, j):
        return roughest
    first, end = instant_of(w, roughest)
    for k in range(first, end):
        if feeds(w, k, j):
            return k
    return roughest


def instant_of(w: Work, k: int) -> tuple[int, int]:
    """The range of the jumps that share an instant with jump k."""
    jumps = w.jumps
    first = k
    while first > 0 and jumps.piece[first - 1] == jumps.piece[k]:
        first -= 1
    end = k + 1
    while end < jumps.count and jumps.piece[end] == jumps.piece[k]:
        end += 1
    return first, end


@inline
def feeds(w: Work, k: int, j: int) -> bool:
    """Whether jump k is from a feeder of lookup j."""
    return w.lookups.feeders[j] & (1 << min(w.jumps.lookup[k], FEEDER_BITS)) != 0


def last_cause(w: Work, j: int) -> int:
    """The jump at the last breakpoint that has set switch j going, or NO_JUMP."""
    last = w.jumps.count - 1
    if last < 0:
        return NO_JUMP
    roughest = w.breaks.jump[w.breaks.count - 1]
    recorded = roughest != NO_JUMP and w.jumps.piece[roughest] == w.jumps.piece[last]
    return cause_for(w, j, roughest if recorded else last)
