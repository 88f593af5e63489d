"""An integral over the past, by adaptive Gauss-Kronrod panels, and its transpose.

The panels march along v as steps march along t. Each ends where a lookup meets a breakpoint, so
the integrand is smooth within it, and is halved until its error is small and nothing can hide
between its nodes. The nodes are not lookups of the solve, and so make no breakpoints of their own.

`panels` takes one panel, and `crossings` passes from one segment to the next.

Throughout, `w` is the solve's work and `q` is the integrand's.
"""

import math

from nddekit.engine.outcome import NO_LOOKUP

from ..field import _pull, _push, _run
from ..jit import inlined, shared
from ..memory import CompiledWork
from ..numba_internals import reader_of, work_at
from .crossings import bracket, cross, narrowest, switch_lean
from .panels import SLOT, evaluate, settle_at, strays, take_panel, try_panel
from .records import NOTES, IntegralWork
from .routines import (
    LONGER_TAIL,
    SOFT_SHAPE,
    is_stage,
    meets_pole,
    report_reach,
    rtol_of,
    spread_of,
    tolerance_of,
)

TYPICAL = 0.37  # a v in the bulk of the range, in units of a gamma kernel's width
GUESS_SHARE = 0.01
FIRST_WIDTH = 5.0
STRETCH = 1.2  # a panel may be this much wider than planned, if it then reaches the end
ROOMY = 0.7  # a panel with less crowding than this is followed by one twice as wide
MOST_PANELS = 200_000  # tries, after which the integral is NaN
MOST_LENGTHENINGS = 20
POLE_DEPTH = 50.0

integral_at = reader_of(IntegralWork)


@shared
def march(w: CompiledWork, q: IntegralWork, v: float, end: float) -> bool:
    """Take the panels from v to `end`, which may be the lesser. Say if they got there."""
    quadrature = q.quadrature
    rewind(q, v)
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


@shared
def rewind(q: IntegralWork, v: float) -> None:
    """Put the lookups at v, as the segments that they were in may be gone."""
    for j in range(q.lookups.count):
        q.lookups.segment[j] = q.breaks.opening[q.lookups.source[j]]
    settle_at(q, v)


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
    quadrature.tolerance = tolerance_of(rtol, 1.0)
    quadrature.oldest = math.inf
    q.mesh.resolution = w.mesh.resolution
    q.lookups.outside = NO_LOOKUP
    q.field.linearising = q.field.carrying | quadrature.backward
    q.step.overlaps = 0
    guess_scale(q)
    if not quadrature.endless:
        return march(w, q, 0.0, 1.0)
    spread = spread_of(rtol, q.field.params[0])
    depth = spread
    if quadrature.at_pole:  # a jump that is just entering lies within the resolution of the lag 0
        depth = max(depth, POLE_DEPTH)
    v = math.log1p(spread)
    if not (0 < spread < math.inf and march(w, q, 0.0, v) and march(w, q, 0.0, -depth)):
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
def guess_scale(q: IntegralWork) -> None:
    """Begin the sums. The first panel may be a sliver, in which the integrand is mere rounding."""
    quadrature = q.quadrature
    v = TYPICAL / math.sqrt(max(q.field.params[0], 1.0)) if quadrature.endless else TYPICAL
    rewind(q, v)
    evaluate(q, v)
    for i in range(q.rows.states):
        guess = GUESS_SHARE * v * abs(quadrature.node[0, i])
        quadrature.scale[i] = guess if guess < math.inf else 0.0
        quadrature.gathered[i] = 0.0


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
    kept[2] = quadrature.fraction
    kept[3] = quadrature.lean
    for p in range(count):
        kept[NOTES + p] = q.field.params[p]


@shared
def resume(q: IntegralWork, slot: int) -> None:
    """Take up what `begin` kept."""
    quadrature = q.quadrature
    kept = quadrature.kept[slot]
    quadrature.n = int(kept[0])
    quadrature.newest = int(kept[1])
    quadrature.fraction = kept[2]
    quadrature.lean = kept[3]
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


def run(address: int, backward: int, slot: int, n: int, newest: int, t: float, u: float) -> None:
    """`Field.integrate`, or its transpose, for the integrand whose work is at the address."""
    q = integral_at(address)
    quadrature = q.quadrature
    w = work_at(quadrature.solve)
    quadrature.backward = backward
    quadrature.probing = not is_stage(w, slot)
    if backward:
        resume(q, slot)
    else:
        quadrature.n = n
        quadrature.newest = newest
        quadrature.fraction = u
        quadrature.lean = switch_lean(w, q, slot)
        begin(w, q, slot, t + quadrature.lean)
    steep = quadrature.endless and q.field.params[0] < SOFT_SHAPE
    if steep and not is_stage(w, slot):  # f just after a jump must not take in any of that jump
        quadrature.fraction = 1.0
    quadrature.at_pole = quadrature.endless and meets_pole(w, q.field.params[0], quadrature.n, slot)
    covered = cover(w, q)
    if backward:
        if not covered:
            w.sweep.lam_z[0, 0] = math.nan
        unbegin(w, q, slot)
    elif covered:
        report(w, q, t)
    else:
        w.rows.put(w.step.z, 1 + quadrature.lookup, math.nan, quadrature.node, 0)
