"""What the two methods share: their tolerance, and how they are compiled and talk to the solve."""

from collections.abc import Callable
from typing import Any

import numba
from numba import types

from nddekit.engine.outcome import OUTSIDE, fail
from nddekit.engine.primitives import FIRST_SLOT

from ..jit import JIT, inlined, shared
from ..kernel import compiling
from ..memory import CompiledWork
from . import gamma_spread

FIXED_STEP_RTOL = 1e-7  # since fixed steps have none
RTOL_SHARE = 0.1  # that an integral may take
FINEST = 1e-14  # of the tolerances
COARSEST = 1e-4
LONGER_TAIL = 1.5  # a kernel's range grows by this factor while the past makes up for its tail
SOFT_SHAPE = 2.0  # below this, a gamma kernel needs `softened_power`
SOFT_DEGREE = 3

shared(gamma_spread)


@inlined
def rtol_of(w: CompiledWork) -> float:
    """The solve's tolerance, or what stands in for it."""
    return w.options.rtol if w.method.adaptive else FIXED_STEP_RTOL


@inlined
def tolerance_of(rtol: float, shape: float) -> float:
    """An integral's. The derivative in a large shape is far smaller than the terms that make it."""
    return min(max(RTOL_SHARE * rtol / max(shape, 1.0), FINEST), COARSEST)


@inlined
def spread_of(rtol: float, shape: float) -> float:
    """`gamma_spread` for that tolerance."""
    return gamma_spread(shape, tolerance_of(rtol, shape) / RTOL_SHARE)


@inlined
def is_stage(w: CompiledWork, slot: int) -> bool:
    """Whether an evaluation belongs to a step."""
    return FIRST_SLOT <= slot < w.jumps.first_slot


@shared
def report_reach(w: CompiledWork, j: int, lag: float) -> None:
    """Tell the solve that integral j needs the history as far back as this lag, and lacks it."""
    w.lookups.lag[j] = lag
    if w.lookups.any_varying:  # it may be the fault of a step that is yet to be rejected
        w.lookups.outside = j
    else:
        fail(w, OUTSIDE, j)


def compile_routine(routine: Callable[..., None], what: str) -> Any:
    """A method as the C function that `Field.integrate` calls, compiled or loaded from disk."""
    signature = types.void(*[types.int64] * 5, types.float64, types.float64)
    with compiling(routine, what):
        return numba.cfunc(signature, cache=True, **JIT)(routine)


@inlined
def meets_pole(w: CompiledWork, shape: float, n: int, slot: int) -> bool:
    """Whether an evaluation is in a step on which a jump may enter a gamma kernel abruptly."""
    return shape < SOFT_SHAPE and w.mesh.rough[n] != 0 and is_stage(w, slot)


@shared
def softened_power(w: CompiledWork, shape: float, u: float) -> float:
    """What stands for u^(shape - 1), at a fraction u of the step on which a jump enters a kernel.

    The derivative in the jump's time is a multiple of that power, which no step can integrate. This
    polynomial has the same first moments, and the same end, as the next step may reuse that stage.
    """
    degree = min(max(w.method.order - 2, 1), SOFT_DEGREE)
    z = 2 * u - 1
    legendre = 1.0
    legendre_before = 0.0
    moment = 1 / shape
    total = 0.0
    at_end = 0.0
    for n in range(degree):
        total += (2 * n + 1) * moment * legendre
        at_end += (2 * n + 1) * moment
        moment *= (shape - 1 - n) / (shape + 1 + n)
        following = ((2 * n + 1) * z * legendre - n * legendre_before) / (n + 1)
        legendre, legendre_before = following, legendre
    return total + (1 - at_end) * legendre
