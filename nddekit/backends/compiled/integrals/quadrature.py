"""An integral over the past, by adaptive Gauss-Kronrod panels, and its transpose.

The panels march along v as steps march along t. Each ends where a lookup meets a breakpoint, so
the integrand is smooth within it, and is halved until its error is small and nothing can hide
between its nodes. The nodes are not lookups of the solve, and so make no breakpoints of their own.

`panels` takes one panel, and `crossings` passes from one segment to the next.

Throughout, `w` is the solve's work and `q` is the integrand's.
"""

import math

from nddekit.engine.lookups import (
    AT_START,
)
from nddekit.engine.outcome import NO_LOOKUP

from ..field import _pull, _push, _run
from ..jit import inlined, shared
from ..memory import CompiledWork
from ..numba_internals import reader_of, work_at
from . import gamma_spread
from .crossings import bracket, cross, lean, narrowest, switch_lean
from .panels import SLOT, evaluate, settle_at, strays, take_panel, try_panel
from .records import NOTES, IntegralWork
from .routines import FINEST, LONGER_TAIL, RTOL_SHARE, is_stage, report_reach, rtol_of

FIRST_WIDTH = 5.0
STRETCH = 1.2  # a panel may be this much wider than planned, if it then reaches the end
ROOMY = 0.7  # a panel with less crowding than this is followed by one twice as wide
MOST_PANELS = 200_000  # tries, after which the integral is NaN
MOST_LENGTHENINGS = 20

integral_at = reader_of(IntegralWork)


@shared
def march(w: CompiledWork, q: IntegralWork, v: float, end: float) -> bool:
    """Take the panels from v to `end`, which may be the lesser. Say if they got there."""
    quadrature = q.quadrature
    for j in range(q.lookups.count):
        q.lookups.segment[j] = q.breaks.opening[q.lookups.source[j]]
    settle_at(q, v)
    stop = plan(v, math.copysign(FIRST_WIDTH, end), end)
    for _ in range(MOST_PANELS):
        width = stop - v
        beyond = stop
        if strays(q, stop) != NO_LOOKUP:
            stop, beyond = bracket(q, v, stop)
        quadrature.stray = math.nan
        crowding = try_panel(q, v, stop) if stop != v else 0.0
        if crowding > 1 and abs(stop - v) > narrowest(v):
            stop = (v + stop) / 2 if math.isnan(quadrature.stray) else quadrature.stray
            continue
        if stop != v:
            take_panel(w, q, v, stop)
        if beyond != stop:
            cross(w, q, stop, beyond)
        elif crowding < ROOMY:
            width *= 2
        v = beyond
        if v == end:
            note_reach(q, v)
            return True
        stop = plan(v, width, end)
    return False


@inlined
def plan(v: float, width: float, end: float) -> float:
    """Where the next panel stops."""
    return end if abs(end - v) < STRETCH * abs(width) else v + width


@shared
def note_reach(q: IntegralWork, v: float) -> None:
    """Note how far back the end of the range reads, if that is before the sampled history."""
    if q.lookups.outside == NO_LOOKUP:
        return
    strays(q, v)
    for j in range(q.lookups.count):
        s = q.lookups.at[SLOT, j]
        if s < q.breaks.earliest[q.lookups.source[j]]:
            q.quadrature.oldest = min(q.quadrature.oldest, s)


@shared
def cover(w: CompiledWork, q: IntegralWork) -> bool:
    """Take all the panels. A gamma kernel's run outwards from its bulk, which sets their scale."""
    quadrature = q.quadrature
    rtol = rtol_of(w)
    quadrature.tolerance = max(RTOL_SHARE * rtol, FINEST)
    quadrature.oldest = math.inf
    q.mesh.resolution = w.mesh.resolution
    q.lookups.outside = NO_LOOKUP
    q.field.linearising = q.field.carrying | quadrature.backward
    q.step.overlaps = 0
    for i in range(q.rows.states):
        quadrature.gathered[i] = 0.0
        quadrature.scale[i] = 0.0
    if not quadrature.endless:
        return march(w, q, 0.0, 1.0)
    spread = gamma_spread(q.field.params[0], rtol)
    v = math.log1p(spread)
    if not (0 < spread < math.inf and march(w, q, 0.0, v) and march(w, q, 0.0, -spread)):
        return False
    for _ in range(MOST_LENGTHENINGS):
        if not tail_matters(q, v):
            return True
        spread *= LONGER_TAIL
        if not march(w, q, v, math.log1p(spread)):
            return False
        v = math.log1p(spread)
    return False


@shared
def tail_matters(q: IntegralWork, v: float) -> bool:
    """Whether the integrand is still large at v, as where x was far larger in the past."""
    quadrature = q.quadrature
    settle_at(q, v)
    evaluate(q, v)
    for i in range(q.rows.states):
        height = max(quadrature.gathered[i], quadrature.scale[i]) * math.sqrt(q.field.params[0])
        if quadrature.tolerance * height < abs(quadrature.node[0, i]) < math.inf:
            return True
    return False


@shared
def begin(w: CompiledWork, q: IntegralWork, slot: int, t: float) -> None:
    """Work out the integrand's parameters, and keep what the sweep will need."""
    field = w.field
    quadrature = q.quadrature
    count = q.field.groups
    _run(field, quadrature.job, slot, t, w.step.z, q.field.params)
    for lane in range(1, field.lanes):
        for p in range(count):
            q.field.seeds[lane - 1, p] = 0.0
        for entry in range(field.job_start[quadrature.job], field.job_start[quadrature.job + 1]):
            tangent = _push(field, slot, entry, lane, w.step.z)
            q.field.seeds[lane - 1, field.entries[entry, 0]] += tangent
    kept = quadrature.kept[slot]
    kept[0] = quadrature.n
    kept[1] = quadrature.newest
    kept[2] = quadrature.side
    kept[3] = quadrature.opening
    for p in range(count):
        kept[NOTES + p] = q.field.params[p]


@shared
def resume(q: IntegralWork, slot: int) -> None:
    """Take up what `begin` kept."""
    quadrature = q.quadrature
    kept = quadrature.kept[slot]
    quadrature.n = int(kept[0])
    quadrature.newest = int(kept[1])
    quadrature.side = kept[2]
    quadrature.opening = kept[3]
    for p in range(q.field.groups):
        q.field.params[p] = kept[NOTES + p]
        q.field.gradient[0, p] = 0.0
        q.field.gradient[1, p] = 0.0


@shared
def unbegin(w: CompiledWork, q: IntegralWork, slot: int) -> None:
    """Transpose `begin`: pass the λ of the integrand's parameters to what they were made of."""
    field = w.field
    job = q.quadrature.job
    for entry in range(field.job_start[job], field.job_start[job + 1]):
        for lane in range(2):
            lam = -q.field.gradient[lane, field.entries[entry, 0]]
            _pull(field, slot, entry, lane, lam, w.sweep.lam_z)


@shared
def report(w: CompiledWork, q: IntegralWork, t: float) -> None:
    """Tell the solve if the integral looked into the present step, or beyond the history."""
    if q.step.overlaps:
        w.step.overlaps = 1
    if q.quadrature.oldest < math.inf:
        report_reach(w, q.quadrature.lookup, t - q.quadrature.oldest)


def run(address: int, backward: int, slot: int, n: int, newest: int, t: float, side: float) -> None:
    """`Field.integrate`, or its transpose, for the integrand whose work is at the address."""
    q = integral_at(address)
    quadrature = q.quadrature
    w = work_at(quadrature.solve)
    quadrature.backward = backward
    if backward:
        resume(q, slot)
    else:
        quadrature.n = n
        quadrature.newest = newest
        quadrature.side = side * lean(w, n, slot)
        h = w.mesh.width[n] if is_stage(w, slot) else 0.0
        quadrature.opening = h if side == AT_START else 0.0
        begin(w, q, slot, t + side * h * switch_lean(w, q))
    covered = cover(w, q)
    if backward:
        unbegin(w, q, slot)
    elif covered:
        report(w, q, t)
    else:
        w.rows.put(w.step.z, 1 + quadrature.lookup, math.nan, quadrature.node, 0)
