"""Corners whose two sides stay equal but for rounding, as in max(S + I + R, 1) with a total of 1.

The argument g is then mere noise, which would cross zero for ever. It is found by nudging the
states, and a g that is smaller than what the nudge makes of it is neither followed nor crossed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .lookups import probe
from .primitives import SCRATCH_SLOT, inline

if TYPE_CHECKING:
    from .work import Work

NUDGE = 1e-12  # of each value; rounding errors add up to less
GOLDEN = 0.618034  # gives each its own share of that, or a difference of two would not change


@inline
def is_corner(w: Work, j: int) -> bool:
    """Whether lookup j has a time that varies, and is no switch, event or delay."""
    lookups = w.lookups
    held = lookups.eager[j] or lookups.event[j] or lookups.causal[j]
    return lookups.varying[j] != 0 and not held


@inline
def is_suspect(w: Work, j: int) -> bool:
    """Whether α_j has moved, but perhaps only by noise."""
    return w.gauges.tied[j] != 0 and w.gauges.travel[j] > 0


def measure_noise(w: Work, n: int) -> None:
    """Test the suspects at the start of step n, which is held."""
    gauges = w.gauges
    suspects = 0
    for j in range(w.lookups.count):
        suspects += is_suspect(w, j)
    if not suspects:
        return
    probe(w, n, 0.0)
    nudge(w)
    for j in range(w.lookups.count):
        if is_suspect(w, j):
            g = w.lookups.at[SCRATCH_SLOT, j]
            change = abs(w.field.when(SCRATCH_SLOT, j, w.mesh.time, w.step.z) - g)
            noise = max(change, gauges.noise[j])
            gauges.tied[j] = gauges.travel[j] < noise
            gauges.noise[j] = noise if gauges.tied[j] else 0.0


@inline
def nudge(w: Work) -> None:
    """Change each of the field's arguments by a little more than rounding would."""
    z = w.step.z
    share = 0.0
    for row in range(1 + w.lookups.count):
        for i in w.rows.entries():
            share = (share + GOLDEN) % 1
            z[row, i] = z[row, i] * (1 + NUDGE * share)
