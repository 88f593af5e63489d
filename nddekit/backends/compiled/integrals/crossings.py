"""Where an integrand meets a breakpoint or a switch, and what that adds to a derivative."""

import math

from nddekit.engine.lookups import (
    level_ahead,
    unlook,
)
from nddekit.engine.mesh import NO_JUMP
from nddekit.engine.outcome import NO_LOOKUP

from ..jit import inlined, shared
from ..memory import CompiledWork
from .panels import SLOT, evaluate, settle_at, strays, take_node
from .records import IntegralWork
from .routines import is_stage, rtol_of

NARROWEST = 1e-12  # of v, or else
NARROWEST_AT_ZERO = 1e-100
SPEED_SHIFT = 1e-5  # in v, for the difference that gives dα/dv
WIDE_SHIFT = 0.01  # where that difference would be lost in
SPEED_ROUNDING = 1e-10  # this fraction of α
# A gamma kernel's panels never reach the lag 0. So near it, a stage sees each breakpoint moved
# towards its own side by this fraction of the step, and a jump that is just entering is counted.
LEAN = 1e-6
LEAN_RTOL = 10.0  # times rtol, if that is less
JUST_ENTERING = 4.0  # times that distance
# A switch is crossed at a time that is known only to about rtol. For one, the stage's time itself
# leans, and further. The leans of a step's stages cancel in its result.
SWITCH_LEAN = 1e-3
SWITCH_LEAN_RTOL = 1e3


@shared
def bracket(q: IntegralWork, inside: float, outside: float) -> tuple[float, float]:
    """Close in on the v at which a lookup leaves its segment.

    For a derivative that must be exact, as x' may be huge beside a breakpoint.
    """
    share = 0.0 if q.field.linearising else q.quadrature.tolerance
    precision = max(share * abs(outside - inside), narrowest(outside))
    while abs(outside - inside) > precision:
        middle = (inside + outside) / 2
        if strays(q, middle) == NO_LOOKUP:
            inside = middle
        else:
            outside = middle
    return inside, outside


@inlined
def narrowest(v: float) -> float:
    """The width below which a panel is not halved."""
    return NARROWEST * abs(v) + NARROWEST_AT_ZERO


@shared
def cross(w: CompiledWork, q: IntegralWork, inside: float, outside: float) -> None:
    """Take a lookup into its next segment, between two close values of v.

    If g jumps there, the place of the jump moves with α, and with the breakpoint's own shift δT.
    The integral then gains (g after - g before) (δα - δT) / (the speed of α along the march).
    """
    quadrature = q.quadrature
    leap = quadrature.leap
    strays(q, inside)
    evaluate(q, inside)
    q.rows.put(leap, 0, -1.0, quadrature.node, 0)
    for j in range(q.lookups.count):
        quadrature.passed[j] = place_of(q, j)
    settle_at(q, outside)
    j = leaper(q) if q.field.carrying or quadrature.backward else NO_LOOKUP
    speed = 0.0 if j == NO_LOOKUP else speed_of(q, j, outside, outside - inside)
    share = 1.0 if j == NO_LOOKUP else pole_share(w, q, outside)
    take_node(w, q, outside, abs(outside - inside))
    if not abs(speed) > 0:
        return

    row = 1 + quadrature.lookup
    q.rows.add(leap, 0, 1.0, quadrature.node, 0)
    q.rows.put(leap, 0, math.copysign(share, outside - inside) / speed, leap, 0)
    crossed = q.lookups.segment[j] + (place_of(q, j) < quadrature.passed[j])
    jump = NO_JUMP if q.lookups.staircase[j] else q.breaks.jump[crossed]
    if quadrature.backward:
        q.rows.clear(q.sweep.lam_z)
        q.field.undrift(SLOT, j, w.sweep.lam_z, row, leap, 0, q.sweep.lam_z)
        unlook(q, SLOT)
    else:
        q.field.drift(SLOT, j, q.step.z, w.step.z, row, leap, 0)
    if jump == NO_JUMP:
        return
    q.rows.put(leap, 0, -1.0, leap, 0)
    if quadrature.backward:
        w.field.undisplace(jump, w.sweep.lam_z, row, leap, 0)
    else:
        w.field.displace(jump, w.step.z, row, leap, 0)


@inlined
def place_of(q: IntegralWork, j: int) -> int:
    """The segment or the stair that lookup j is in."""
    return int(q.lookups.stair[j]) if q.lookups.staircase[j] else q.lookups.segment[j]


@shared
def leaper(q: IntegralWork) -> int:
    """The first lookup that has just passed a jump, if any.

    Several may move at once: steps end where x crosses a threshold, so x has a breakpoint there.
    """
    for j in range(q.lookups.count):
        back = q.quadrature.passed[j] - place_of(q, j)
        if back and level_ahead(q, j, back) == 0:
            return j
    return NO_LOOKUP


@shared
def speed_of(q: IntegralWork, j: int, v: float, onward: float) -> float:
    """dα_j/dv, on the side of v that `onward` gives, as x may have a corner at v.

    Its rounding is that of the first lookup's time, on which a switch stands.
    """
    at = q.lookups.at
    speed = 0.0
    for size in (SPEED_SHIFT, WIDE_SHIFT):
        shift = math.copysign(size, onward)
        settle_at(q, v + 2 * shift)
        far = at[SLOT, j]
        time = at[SLOT, 0]
        settle_at(q, v + shift)
        near = at[SLOT, j]
        settle_at(q, v)
        speed = (4 * (near - at[SLOT, j]) - (far - at[SLOT, j])) / (2 * shift)
        if abs(time - at[SLOT, 0]) > SPEED_ROUNDING * abs(time):
            break
    return speed


@shared
def pole_share(w: CompiledWork, q: IntegralWork, v: float) -> float:
    """The factor on a leap, which is 1 unless a jump is just entering a kernel at its pole.

    With a shape k below 1, the leap then goes like u^(k - 1) along the step. The first stage, at
    u = 0, is given the value with which the method integrates that power exactly.
    """
    quadrature = q.quadrature
    method = w.method
    shape = q.field.params[0]
    if not (quadrature.opening and quadrature.endless and shape < 1 and method.b[1] > 0):
        return 1.0
    lag = abs(speed_of(q, 0, v, 1.0))
    leaned = quadrature.side * q.mesh.resolution + quadrature.opening * switch_lean(w, q) / 2
    if lag > JUST_ENTERING * leaned:
        return 1.0
    missing = 1 / shape
    for i in range(1, method.stages):
        missing -= method.b[1 + i] * method.c[i] ** (shape - 1)
    return missing / method.b[1] * (lag / quadrature.opening) ** (1 - shape)


@shared
def lean(w: CompiledWork, n: int, slot: int) -> float:
    """How far an evaluation leans to its side, in units of the resolution."""
    if not is_stage(w, slot):  # then its step has no length
        return 1.0
    return max(min(LEAN, LEAN_RTOL * w.options.rtol) * w.mesh.width[n] / w.mesh.resolution, 1.0)


@inlined
def switch_lean(w: CompiledWork, q: IntegralWork) -> float:
    """How far a stage's time leans, as a fraction of the step."""
    rtol = rtol_of(w)
    if not w.lookups.any_varying:  # then the switch is crossed at a time that is known exactly
        return q.quadrature.switching * min(LEAN, rtol)
    return q.quadrature.switching * min(SWITCH_LEAN, SWITCH_LEAN_RTOL * rtol)
