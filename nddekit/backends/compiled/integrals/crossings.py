"""Where an integrand meets a breakpoint or a switch, and what that adds to a derivative."""

import math

from nddekit.engine.crossings import CROOKED
from nddekit.engine.lookups import level_ahead, unlook
from nddekit.engine.mesh import NEAR, NO_JUMP
from nddekit.engine.outcome import NO_LOOKUP
from nddekit.engine.parts import HALVES, has_parts, sum_parts, weigh
from nddekit.engine.primitives import Bank

from ..jit import inlined, shared
from ..memory import CompiledWork
from .panels import SLOT, evaluate, settle_at, strays, take_node, tilt
from .records import IntegralWork
from .routines import SOFT_SHAPE, is_stage, softened_power
from .shifts import move_with, move_with_part

NARROWEST = 1e-12  # of v, or else
NARROWEST_AT_ZERO = 1e-100
SPEED_SHIFT = 1e-5  # in v, for the difference that gives dα/dv
WIDE_SHIFT = 0.01  # where that difference would be lost in
SPEED_ROUNDING = 1e-10  # this fraction of α
SHIFT_FLOOR = 0.1  # means, that are added to a gamma kernel's lag before it is shifted
MOST_SHIFT = 0.4  # of that lag, towards 0
SWITCH_LEAN = 20.0  # resolutions, or else
SWITCH_LEAN_SHARE = 1e-7  # of the step
SAME_LAG = 1e-5  # of the step


@shared
def bracket(q: IntegralWork, inside: float, outside: float) -> tuple[float, float]:
    """Close in on the v at which a lookup leaves its segment.

    For a derivative that must be exact, as x' may be huge beside a breakpoint. So it must for the
    differences that give the speed of a switch on the integral.
    """
    share = 0.0 if q.field.linearising or q.quadrature.probing else q.quadrature.tolerance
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
    take_node(w, q, outside, abs(outside - inside))
    j = leaper(q) if q.field.carrying or quadrature.backward else NO_LOOKUP
    if j == NO_LOOKUP:
        return
    q.rows.add(leap, 0, 1.0, quadrature.node, 0)
    first = first_to_pass(q)
    jump = jump_passed(q, j)
    first_jump = jump_passed(q, first)

    v, way = moving_side(q, j, inside, outside)
    speed = speed_of(q, j, v, way)
    if first != j and is_gentle(q, j, v, way, speed):
        j = first
        jump = first_jump
        speed = speed_of(q, j, v, way)
    share = pole_share(w, q, j, v, way)
    if abs(speed) > 0:
        factor = math.copysign(1.0, outside - inside) * share / speed
        q.rows.put(leap, 0, factor, leap, 0)
        move_leap(w, q, j)
        out = w.sweep.lam_z if quadrature.backward else w.step.z
        if has_parts(w, jump, q.lookups.neutral[j]):
            move_parts(w, q, j, jump, outside, factor, out)
        elif jump != NO_JUMP:
            move_with(w, jump, -1.0, leap, out, 1 + quadrature.lookup, quadrature.backward)
    settle_at(q, outside)


@inlined
def moving_side(q: IntegralWork, j: int, inside: float, outside: float) -> tuple[float, float]:
    """Which side of a crossing to measure α_j on, and the way (1 or -1) that leads away from it.

    x may have a corner there, so α and its speed share one side. A switch may rest on the other.
    """
    leaving = (place_of(q, j) - q.quadrature.passed[j]) * q.lookups.eager[j]
    if leaving == 0:
        return max(inside, outside), 1.0
    onwards = math.copysign(1.0, outside - inside)
    return (outside, onwards) if leaving < 0 else (inside, -onwards)


@shared
def is_gentle(q: IntegralWork, j: int, v: float, way: float, speed: float) -> bool:
    """As in `engine.rest`. The leap then moves with the breakpoint that it falls on."""
    before = q.lookups.at[SLOT, j]
    shift = way * shift_at(q, v, way, SPEED_SHIFT)
    settle_at(q, shifted(q, v, shift))
    change = q.lookups.at[SLOT, j] - before
    settle_at(q, v)
    return not abs(speed * shift - change) < CROOKED * abs(change)


@inlined
def first_to_pass(q: IntegralWork) -> int:
    """The first lookup that has just passed any breakpoint."""
    j = 0
    while place_of(q, j) == q.quadrature.passed[j]:
        j += 1
    return j


@inlined
def jump_passed(q: IntegralWork, j: int) -> int:
    """The one of the solve's jumps that lookup j has just passed, or NO_JUMP."""
    crossed = q.lookups.segment[j] + (place_of(q, j) < q.quadrature.passed[j])
    return NO_JUMP if q.lookups.staircase[j] else q.breaks.jump[crossed]


@shared
def move_leap(w: CompiledWork, q: IntegralWork, j: int) -> None:
    """Add `leap` times δα_j to the integral, or in a sweep do the transpose of that."""
    quadrature = q.quadrature
    leap = quadrature.leap
    row = 1 + quadrature.lookup
    if quadrature.backward:
        q.rows.clear(q.sweep.lam_z)
        q.field.undrift(SLOT, j, w.sweep.lam_z, row, leap, 0, q.sweep.lam_z)
        unlook(q, SLOT)
    else:
        q.field.drift(SLOT, j, q.step.z, w.step.z, row, leap, 0)


@shared
def move_parts(
    w: CompiledWork, q: IntegralWork, j: int, jump: int, outside: float, factor: float, out: Bank
) -> None:
    """Take from the integral each part of the leap, times the factor and its own δT."""
    quadrature = q.quadrature
    lookups = q.lookups
    neutral = lookups.neutral[j]
    end = HALVES * lookups.end_entry[j]
    settle_at(q, outside)
    lookups.heading = 1 if place_of(q, j) > quadrature.passed[j] else -1
    lookups.partway = 1 + j
    for part in range(HALVES * lookups.first_entry[j], end):
        if weigh(w, jump, neutral, part) != 0:
            q.rows.clear(quadrature.leap)
            for passed in range(2):
                sum_parts(w, jump, neutral, part + passed, end, lookups.withheld)
                settle_at(q, outside)
                evaluate(q, outside)
                q.rows.add(quadrature.leap, 0, factor * (1 - 2 * passed), quadrature.node, 0)
            size = weigh(w, jump, neutral, part)
            row = 1 + quadrature.lookup
            move_with_part(w, jump, size, quadrature.leap, out, row, quadrature.backward)
    lookups.partway = 0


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
def speed_of(q: IntegralWork, j: int, v: float, way: float) -> float:
    """dα_j/dv, on one side of v. For a gamma kernel it is found in the lag, which may be tiny.

    Its rounding is that of the first lookup's time, on which a switch stands.
    """
    at = q.lookups.at
    speed = 0.0
    for size in (SPEED_SHIFT, WIDE_SHIFT):
        shift = way * shift_at(q, v, way, size)
        settle_at(q, shifted(q, v, 2 * shift))
        far = at[SLOT, j]
        time = at[SLOT, 0]
        settle_at(q, shifted(q, v, shift))
        near = at[SLOT, j]
        settle_at(q, v)
        speed = (4 * (near - at[SLOT, j]) - (far - at[SLOT, j])) / (2 * shift)
        if abs(time - at[SLOT, 0]) > SPEED_ROUNDING * abs(time):
            break
    return speed


@inlined
def shift_at(q: IntegralWork, v: float, way: float, size: float) -> float:
    """The length of that difference. For a gamma kernel it is a fraction of the lag."""
    if not q.quadrature.endless:
        return size
    shift = size * (1 + SHIFT_FLOOR * math.exp(-v))
    return shift if way > 0 else min(shift, MOST_SHIFT)


@inlined
def shifted(q: IntegralWork, v: float, shift: float) -> float:
    """v, moved by such a length."""
    return v + (math.log1p(shift) if q.quadrature.endless else shift)


@shared
def pole_share(w: CompiledWork, q: IntegralWork, j: int, v: float, way: float) -> float:
    """The factor on a leap near a gamma kernel's pole, where it is a power of the jump's age.

    It undoes the stage's lean, and softens that power on the step that the jump enters with.
    """
    quadrature = q.quadrature
    shape = q.field.params[0]
    if not (quadrature.endless and shape < SOFT_SHAPE):
        return 1.0
    h = w.mesh.width[quadrature.n]
    seen = abs(speed_of(q, j if q.lookups.causal[j] else 0, v, way))
    age = seen - quadrature.lean - q.lookups.causal[j] * tilt(q)
    before_step = abs(age - quadrature.fraction * h)
    if quadrature.at_pole and before_step < SAME_LAG * h + NEAR * q.mesh.resolution:
        return softened_power(w, shape, quadrature.fraction) * (h / seen) ** (shape - 1)
    return (age / seen) ** (shape - 1) if age > 0 and seen > 0 else 1.0


@inlined
def switch_lean(w: CompiledWork, q: IntegralWork, slot: int) -> float:
    """How far to move a stage's time towards the middle of its step.

    It then sees its own side of a switch that is crossed at an end of the step.
    """
    quadrature = q.quadrature
    if not (quadrature.switching and is_stage(w, slot)):
        return 0.0
    h = w.mesh.width[quadrature.n]
    reach = min(max(SWITCH_LEAN * w.mesh.resolution, SWITCH_LEAN_SHARE * h), h)
    return (0.5 - quadrature.fraction) * reach
