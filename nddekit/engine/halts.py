"""States that a switch halts at its threshold, as x > 0 halts a stock that has run empty.

A crossing is placed with a small error. If the switch's argument g moves on, that hardly matters.
But a halted g would stay just short of its threshold, and x(t - τ) > 0 would be true for ever. So
the state is given what it would have gained, had the switch been thrown a time δ later:

    x += (f⁻ - f⁺) δ.

If a switch halts a single state, that state lands exactly on the threshold. A g that is made of
several would drift to and fro by rounding, and so it is put a little beyond.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .impulses import lean
from .lookups import edges, hold, probe
from .primitives import SCRATCH_SLOT

if TYPE_CHECKING:
    from .work import Work

HALTED = 1e-3  # of what it was: a speed or a state that has fallen below this counts as zero
BEYOND = 4.0  # times the resolution: for so long a g that must pass its threshold runs on
NEWTON_STEPS = 4
REACH = 2.0  # times δ


def land(w: Work, n: int, k: int, direction: int, speed: float) -> None:
    """Mend the state if jump k, which has just been closed, halts the switch that made it."""
    j = w.jumps.lookup[k]
    w.rows.put(w.step.error, 0, 1.0, w.jumps.size, k)
    w.rows.put(w.step.new, 0, -1.0, w.step.spare, 0)
    hold(w, n)
    nudge = lean(w, n, 1.0, w.step.new, 0)
    g = argument(w, n, j, 0.0)
    if not abs(argument(w, n, j, 1.0) - g) < HALTED * abs(speed) * nudge:
        return

    w.crossing.halted = n
    low, high = edges(w, j)
    threshold = low if direction > 0 else high
    late = (threshold - g) / speed
    may_rest = direction == w.lookups.eager[j]  # x >= 0 may not, as it is still on at x = 0
    if not (may_rest and lands_exactly(w, n, j, threshold, late, speed)):
        run_on(w, n, late + BEYOND * w.mesh.resolution, False)
    if argument(w, n, j, 0.0) != g:
        keep_landing(w, n, late + BEYOND * w.mesh.resolution)


def lands_exactly(w: Work, n: int, j: int, threshold: float, late: float, speed: float) -> bool:
    """Whether Newton's method in δ puts switch j just on its threshold, by the states that halt."""
    for _ in range(NEWTON_STEPS):
        if not run_on(w, n, late, True):
            return False
        gap = threshold - argument(w, n, j, 0.0)
        if gap == 0:
            return True
        late += gap / speed
    return False


def argument(w: Work, n: int, j: int, u: float) -> float:
    """The g of switch j, at a fraction u of piece n."""
    probe(w, n, u)
    return w.lookups.at[SCRATCH_SLOT, j]


def run_on(w: Work, n: int, late: float, exactly: bool) -> bool:
    """Hold piece n at the state that a later throw would give, and say if any entry took part.

    step.error is f⁻ - f⁺, and step.new is f⁺. Entries that were at rest stay where they are. To
    land `exactly`, so do all but those that halt.
    """
    hold(w, n)
    moved = False
    for i in w.rows.entries():
        size = w.step.error[0, i]
        after = w.step.new[0, i]
        halting = abs(after) < HALTED * abs(size)
        moving = halting if exactly else size + after != 0
        change = late * size * moving
        x = w.step.k[0, i] + change
        w.mesh.coef[n][0, i] = x * (abs(x) >= HALTED * abs(change) * exactly)
        moved |= w.rows.worst(moving) != 0
    return moved


def keep_landing(w: Work, n: int, late: float) -> None:
    """Go on from the state that piece n holds. The last steps are shifted, to end there too.

    They reach back well before the crossing, which must not fall in the gap that the shift opens.
    """
    mesh = w.mesh
    first = n
    while first > mesh.first and mesh.time - mesh.left[first] <= REACH * abs(late):
        first -= 1
    for i in w.rows.entries():
        x = mesh.coef[n][0, i]
        for piece in range(first, n):
            coef = mesh.coef[piece]
            coef[0, i] = coef[0, i] + (x - w.step.k[0, i])
        w.step.k[0, i] = x
