"""One Gauss-Kronrod panel of an integral: its value, its error, and its transpose."""

import math

import numpy as np

from nddekit.engine.lookups import (
    ROUNDING,
    edges,
    look_up,
    settle,
    unlook,
)
from nddekit.engine.newton import slope_read
from nddekit.engine.outcome import NO_LOOKUP
from nddekit.engine.primitives import SCRATCH_SLOT, TINY
from nddekit.engine.resolution import TRANSITION, gauge_crowding, reset_gauges, watch_gauges

from ..jit import inlined, shared
from ..memory import CompiledWork
from .records import IntegralWork

# Kronrod's 15 nodes in [-1, 1], from the outermost to the middle. Each has its weight, and its
# weight in Gauss's rule of 7.
_HALF = np.array(
    [
        [0.991455371120812639, 0.022935322010529225, 0.0],
        [0.949107912342758525, 0.063092092629978553, 0.129484966168869693],
        [0.864864423359769073, 0.104790010322250184, 0.0],
        [0.741531185599394440, 0.140653259715525919, 0.279705391489276668],
        [0.586087235467691130, 0.169004726639267903, 0.0],
        [0.405845151377397167, 0.190350578064785410, 0.381830050505118945],
        [0.207784955007898468, 0.204432940075298892, 0.0],
        [0.0, 0.209482141084727828, 0.417959183673469388],
    ]
)
NODES = np.append(1 - _HALF[:, 0], 1 + _HALF[-2::-1, 0]) / 2  # in [0, 1]
KRONROD = np.append(_HALF[:, 1], _HALF[-2::-1, 1]) / 2
GAUSS = np.append(_HALF[:, 2], _HALF[-2::-1, 2]) / 2

# The two rules differ by Gauss's error. Kronrod's is about that to this power, as in QUADPACK.
SHARPER = 1.5
CAUTION = 10.0
ORDER = 12  # at which an error is taken to grow with the panel's width
SLOPE_SLACK = 100.0  # times the integral's tolerance, for its derivatives
PIECES_PER_GAP = 3  # that a lookup may pass from one node to the next
GAUGE_PER_PANEL = 3.0  # times what a gauge may move in a step
TILT = 1.5  # resolutions, as a step starts up to one of them before a breakpoint that it has passed

SLOT = SCRATCH_SLOT  # each node is transposed as soon as it has been evaluated


@inlined
def read(q: IntegralWork, v: float) -> int:
    """Fill the integrand's z at v. Return the first lookup that is outside its segment, if any."""
    quadrature = q.quadrature
    look_up(q, quadrature.n, quadrature.newest, SLOT, v, quadrature.fraction)
    for j in range(q.lookups.count):
        s = time_of(q, j)
        low, high = edges(q, j)
        inside = low <= s < high if q.lookups.staircase[j] else low < s <= high
        if not inside and math.isfinite(s):
            return j
    return NO_LOOKUP


@inlined
def time_of(q: IntegralWork, j: int) -> float:
    """α_j, moved a little so that a stage on a breakpoint sees its own step's side."""
    return q.lookups.at[SLOT, j] + q.lookups.causal[j] * tilt(q)


@inlined
def tilt(q: IntegralWork) -> float:
    """By how much."""
    return (1 - 2 * q.quadrature.fraction) * TILT * q.mesh.resolution


@shared
def strays(q: IntegralWork, v: float) -> int:
    """`read`, for the callers that are not worth a copy of it."""
    return read(q, v)


@shared
def evaluate(q: IntegralWork, v: float) -> None:
    """Put the integrand in `node`, for the z that has been read."""
    q.field.evaluate(SLOT, v, q.step.z, 1.0, q.quadrature.node, 0)


@shared
def settle_at(q: IntegralWork, v: float) -> None:
    """Put each lookup in the segment that it reads at v. One may depend on those before it."""
    for _ in range(q.lookups.count + 1):
        j = strays(q, v)
        if j == NO_LOOKUP:
            break
        settle(q, j, time_of(q, j))


@shared
def try_panel(q: IntegralWork, start: float, stop: float) -> float:
    """Integrate over one panel. Return its crowding: its width over the most that it may have."""
    quadrature = q.quadrature
    q.rows.clear(quadrature.panel)
    for i in range(q.rows.states):
        quadrature.misfit[i] = 0.0
        quadrature.magnitude[i] = 0.0
        quadrature.slope_misfit[i] = 0.0
        quadrature.slope_magnitude[i] = 0.0
    reset_gauges(q)
    width = abs(stop - start)
    strays(q, start)
    pieces_passed(q)
    passed = 0
    for k in range(len(NODES)):
        v = start + NODES[k] * (stop - start)
        if read(q, v) != NO_LOOKUP:
            quadrature.stray = v
            return math.inf
        passed = max(passed, pieces_passed(q))
        if passed > PIECES_PER_GAP:
            return math.inf
        q.field.evaluate(SLOT, v, q.step.z, width, quadrature.node, 0)
        q.rows.add(quadrature.panel, 0, KRONROD[k], quadrature.node, 0)
        for i in range(q.rows.states):
            quadrature.misfit[i] += (KRONROD[k] - GAUSS[k]) * quadrature.node[0, i]
            quadrature.magnitude[i] += KRONROD[k] * abs(quadrature.node[0, i])
        if q.field.linearising:
            watch_slope(q, k, width)
        if q.field.gauges:
            watch_gauges(q, v)

    strays(q, stop)  # a transient that follows a breakpoint may lie beyond the last node
    crowding = max(passed, pieces_passed(q)) / PIECES_PER_GAP
    for g in range(q.field.gauges):  # a narrow peak of the kernel shows in its exponent
        if q.gauges.kind[g] == TRANSITION:
            moved = gauge_crowding(TRANSITION, q.gauges.low[g], q.gauges.high[g])
            crowding = max(crowding, moved / GAUGE_PER_PANEL)
    if crowding > 1:
        return crowding
    if panel_error(q) > 1:
        allow_for_the_past(q, (start + stop) / 2, width)
    return max(crowding, panel_error(q) ** (1 / ORDER))


@inlined
def pieces_passed(q: IntegralWork) -> int:
    """The most that a lookup has passed since this was last asked."""
    most = 0
    for j in range(q.lookups.count):
        most = max(most, abs(q.lookups.cursor[j] - q.quadrature.passed[j]))
        q.quadrature.passed[j] = q.lookups.cursor[j]
    return most


@shared
def watch_slope(q: IntegralWork, k: int, width: float) -> None:
    """Add node k to the rules' sums for the change in g as each lag is stretched.

    Derivatives in a lag are integrals of x'. A brief transient adds little to the integral of x,
    but as much to that of x' as a jump would.
    """
    quadrature = q.quadrature
    field = q.field
    now = q.mesh.left[quadrature.n]
    for i in range(q.rows.states):
        quadrature.slope[i] = 0.0
    for entry in range(field.job_start[1]):
        j = field.entries[entry, 1] - 1
        if j >= 0 and q.lookups.causal[j]:
            rate = slope_read(q, SLOT, j, field.entries[entry, 2])
            lag = now - q.lookups.at[SLOT, j]
            quadrature.slope[field.entries[entry, 0]] += field.tape[SLOT, entry] * rate * lag
    for i in range(q.rows.states):
        quadrature.slope_misfit[i] += (KRONROD[k] - GAUSS[k]) * width * quadrature.slope[i]
        quadrature.slope_magnitude[i] += KRONROD[k] * width * abs(quadrature.slope[i])


@inlined
def kronrod_error(misfit: float, magnitude: float) -> float:
    """From the difference between the two rules."""
    return min(CAUTION * abs(misfit) / magnitude, 1.0) ** SHARPER * magnitude


@shared
def panel_error(q: IntegralWork) -> float:
    """The last panel's error, in units of the tolerance."""
    quadrature = q.quadrature
    worst = 0.0
    for i in range(q.rows.states):
        magnitude = quadrature.magnitude[i]
        if 0 < magnitude < math.inf:
            quadrature.scale[i] = max(quadrature.scale[i], quadrature.gathered[i] + magnitude)
            allowed = quadrature.tolerance * quadrature.scale[i] + TINY
            worst = max(worst, kronrod_error(quadrature.misfit[i], magnitude) / allowed)
        magnitude = quadrature.slope_magnitude[i]
        if 0 < magnitude < math.inf:
            allowed = (
                SLOPE_SLACK * quadrature.tolerance * max(quadrature.scale[i], magnitude) + TINY
            )
            worst = max(worst, kronrod_error(quadrature.slope_misfit[i], magnitude) / allowed)
    return worst


@shared
def allow_for_the_past(q: IntegralWork, v: float, width: float) -> None:
    """Ask no more of the integral than the past can give, as where x(t - s) - x(t) is rounding.

    So is a state that has only just left zero, since the time at which it is read is rounded.
    """
    field = q.field
    field.linearising = 1
    strays(q, v)
    evaluate(q, v)
    field.linearising = field.carrying | q.quadrature.backward
    for entry in range(field.job_start[1]):
        i = field.entries[entry, 0]
        row = field.entries[entry, 1]
        if row > 0:
            column = field.entries[entry, 2]
            slope = slope_read(q, SLOT, row - 1, column)
            blur = ROUNDING * abs(q.lookups.at[SLOT, row - 1] * slope)
            size = abs(q.step.z[row, column]) + blur / q.quadrature.tolerance
            response = width * abs(field.tape[SLOT, entry]) * size
            if q.quadrature.scale[i] < response < math.inf:
                q.quadrature.scale[i] = response


@shared
def take_node(w: CompiledWork, q: IntegralWork, v: float, weight: float) -> None:
    """Add weight g(v) to the integral, or in a sweep do the transpose of that."""
    row = 1 + q.quadrature.lookup
    q.field.linearising = w.field.linearising
    strays(q, v)
    evaluate(q, v)
    if q.quadrature.backward:
        q.field.pull(SLOT, weight, w.sweep.lam_z, row, q.sweep.lam_z)
        unlook(q, SLOT)
    else:
        w.rows.add(w.step.z, row, weight, q.quadrature.node, 0)
    q.field.linearising = q.field.carrying | q.quadrature.backward


@shared
def take_panel(w: CompiledWork, q: IntegralWork, start: float, stop: float) -> None:
    """The same for the panel that was tried last."""
    quadrature = q.quadrature
    for i in range(q.rows.states):
        quadrature.gathered[i] += quadrature.magnitude[i]
    if not quadrature.backward:
        w.rows.add(w.step.z, 1 + quadrature.lookup, 1.0, quadrature.panel, 0)
        return
    for k in range(len(NODES)):
        take_node(w, q, start + NODES[k] * (stop - start), KRONROD[k] * abs(stop - start))
