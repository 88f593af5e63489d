"""One Runge-Kutta step, which leaves a polynomial for later steps to read, and its transpose."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .lookups import look_up, unlook
from .mesh import TERMS, powers
from .outcome import NO_LOOKUP
from .primitives import FIRST_SLOT, Bank, inline, sized
from .resolution import reset_gauges, watch_gauges
from .tolerance import scaled_size

if TYPE_CHECKING:
    from .work import Work

# A step that looks into itself is repeated until a pass changes it by no more than the tolerance.
# An adaptive step must do better, and may give up early, since a shorter one converges sooner.
MOST_PASSES = 200
ADAPTIVE_CHANGE = 0.1
SLOW_CONTRACTION = 0.6
SLOW_NEUTRAL_CONTRACTION = 0.95  # a neutral term converges no sooner on a shorter step
FEW_PASSES = 30  # after which the sweep of an adaptive step gives up, and asks for a finer mesh


class Step:
    """The step that is being taken."""

    initial: Bank = sized(1, "row")  # x at the start of the solve
    k: Bank = sized("x and stages", "row")  # x, then h times each stage's slope
    z: Bank = sized("x and lookups", "row")  # the arguments of f: x, then each looked-up value
    new: Bank = sized(1, "row")  # the state at the step's end
    last_slope: Bank = sized(1, "row")  # f at the end of the step before
    error: Bank = sized(1, "row")  # the estimate of the step's error
    misfit: float  # the size of that estimate, in units of the tolerance
    spare: Bank = sized(1, "row")

    overlaps: int  # whether the last pass looked into the step itself
    least_passes: int


def take_stages(w: Work, n: int, newest: int) -> None:
    """k_i = f(t + c_i h, x + h Σ a_ij k_j, the looked-up past), for each stage of step n."""
    method = w.method
    step = w.step
    h = w.mesh.width[n]
    slot = first_slot(w, n)
    for i in range(first_stage(w, n), method.stages):
        t = w.mesh.left[n] + method.c[i] * h
        w.rows.mix(step.z, 0, method.a[i], step.k, 1 + i)
        look_up(w, n, newest, slot + i, t, method.c[i])
        w.field.evaluate(slot + i, t, step.z, h, step.k, 1 + i)
        w.outcome.evaluations += 1
        if w.field.gauges:
            watch_gauges(w, t)


def untake_stages(w: Work, n: int) -> None:
    """Transpose `take_stages`: pass each stage's λ to the state, the past and the parameters."""
    method = w.method
    sweep = w.sweep
    h = w.mesh.width[n]
    slot = first_slot(w, n)
    for i in range(method.stages - 1, first_stage(w, n) - 1, -1):
        # Row 0 of lam_z becomes h f_xᵀ λ, the other rows h f_yᵀ λ, and ∇_θ J gains -h f_θᵀ λ.
        w.field.pull(slot + i, h, sweep.lam_k, 1 + i, sweep.lam_z)
        unlook(w, slot + i)
        w.rows.unmix(sweep.lam_k, 1 + i, method.a[i], sweep.lam_z, 0)
    w.rows.add(sweep.lam, 0, 1.0, sweep.lam_k, 0)
    if first_stage(w, n):
        w.rows.add(sweep.lam_reused, 0, h / w.mesh.width[n - 1], sweep.lam_k, 1)


@inline
def take_step(w: Work, n: int, h: float) -> bool:
    """Fill piece n with a step of length h, and `step.new` with its end. Say if that converged.

    A delay shorter than the step makes the step look into itself. The first pass then continues
    the piece before, and each further pass reads the polynomial that the last one made.
    """
    method = w.method
    step = w.step
    w.mesh.width[n] = h
    if first_stage(w, n):
        w.rows.put(step.k, 1, h, step.last_slope, 0)
    slow = SLOW_NEUTRAL_CONTRACTION if w.lookups.any_neutral else SLOW_CONTRACTION
    change = math.inf
    for passes in range(MOST_PASSES):
        step.overlaps = 0
        w.lookups.outside = NO_LOOKUP
        reset_gauges(w)
        take_stages(w, n, n if passes else n - 1)
        w.rows.product(w.mesh.coef[n], method.dense, step.k)
        if passes:
            w.rows.put(step.spare, 0, -1.0, step.new, 0)
        w.rows.mix(step.new, 0, method.b, step.k, 1 + method.stages)
        w.mesh.overlaps[n] = step.overlaps
        if not step.overlaps:
            return True
        if passes:
            w.rows.add(step.spare, 0, 1.0, step.new, 0)
            last_change = change
            change = scaled_size(w, step.spare)
            if change <= (ADAPTIVE_CHANGE if method.adaptive else 1.0):
                if passes >= step.least_passes:
                    return True
            elif method.adaptive and passes > 2 and not change < slow * last_change:
                return False
    return False


def untake_step(w: Work, n: int) -> bool:
    """Transpose `take_step`: carry λ from the end of step n to its start. Say if that converged."""
    method = w.method
    sweep = w.sweep
    if w.field.forgetful:
        retake_stages(w, n)

    # The step's end is its piece at u = 1. So λ there joins the advanced term and the loss, which
    # are waiting with that piece. `untake_stages` then builds the λ of the step's start from zero.
    w.rows.unmix(sweep.advanced[n], TERMS, powers(1.0), sweep.lam, 0)
    w.rows.clear(sweep.lam)
    negligible = 0.0
    if w.mesh.overlaps[n]:
        negligible = w.options.rtol * w.rows.largest(sweep.advanced[n], TERMS)

    # From the piece's coefficients to the stages that made them
    w.rows.product(sweep.lam_k, method.dense_t, sweep.advanced[n])
    if method.reuses:
        w.rows.add(sweep.lam_k, method.stages, 1.0, sweep.lam_reused, 0)
        w.rows.clear(sweep.lam_reused)
    # The step's error estimate enters the second lane; see `accuracy`. No mesh mends an onset's.
    if method.adaptive and w.onsets.lookup[n] == NO_LOOKUP:
        w.rows.seed(sweep.lam_k, method.e, sweep.advanced[n])

    # One pass is enough, unless the step looked into itself and so adds to its own advanced term.
    may_give_up = method.adaptive and not w.lookups.any_neutral
    for passes in range(FEW_PASSES if may_give_up else MOST_PASSES):
        w.rows.discard(sweep.advanced, n)
        untake_stages(w, n)
        if not w.mesh.overlaps[n]:
            return True
        if has_settled(w, n, passes, negligible):
            # Over many short steps such remainders add up. Most of one belongs to the step's start.
            w.rows.add(sweep.lam, 0, 1.0, sweep.advanced[n], 0)
            w.rows.discard(sweep.advanced, n)
            return True
        w.rows.product(sweep.lam_k, method.dense_t, sweep.advanced[n])
    return False


@inline
def has_settled(w: Work, n: int, passes: int, negligible: float) -> bool:
    """Whether the λ that a pass has left with piece n may be dropped.

    An average leaves a little in every short step, which a dose into a fast state would magnify.
    """
    if w.lookups.any_integral and passes == 0:
        return False
    return not w.rows.largest(w.sweep.advanced[n], TERMS) > negligible


def retake_stages(w: Work, n: int) -> None:
    """Evaluate step n's stages again, for a field that did not keep their records."""
    w.rows.put(w.step.k, 0, 1.0, w.mesh.coef[n], 0)
    w.rows.put(w.step.k, 1, 1.0, w.mesh.coef[n], 1)  # a piece starts with the first stage's slope
    w.lookups.replaying = 1
    w.field.repeat(True)
    take_stages(w, n, n)
    w.field.repeat(False)
    w.lookups.replaying = 0


@inline
def first_slot(w: Work, n: int) -> int:
    """The slot of step n's first stage. With no sweep to come, all steps share their slots."""
    earlier_steps = n - w.mesh.first if w.sweep.taped else 0
    return FIRST_SLOT + earlier_steps * w.method.stages


@inline
def first_stage(w: Work, n: int) -> int:
    """1 if step n takes its first stage from the end of the step before, and else 0."""
    smooth = n > w.mesh.first and not w.mesh.rough[n] and not w.mesh.implicit[n - 1]
    smooth = smooth and w.onsets.lookup[n - 1] == NO_LOOKUP
    return 1 if w.method.reuses and smooth and not w.lookups.any_varying else 0
