"""The reverse sweep: the forward loop transposed, with an estimate of its own error.

The cotangent of a step's state is -λ of Stephany et al. Their advanced term λ(t + τ) appears
here as what later steps have added to bar[n] by looking up piece n.

A mesh that resolves x need not resolve its derivatives. So a second lane differentiates the sum
of the steps' error estimates, each weighted by the step's cotangent. That estimates the error of
every entry of the gradient. Where it is too large, the mesh is refined and the solve repeated.
"""

import math
from typing import Any

from .forward import first_slot, integrate, reuses, take_stages
from .past import powers, unlook, unsample
from .tableaus import TERMS
from .work import IMPLICIT, INTERRUPTED, LAG_SLOT, OK, UNRESOLVED, Bank, Work, shared

LOOSER = 30.0  # the estimate is of the fourth-order solution's gradient; the fifth's is better
ROUNDS = 16


@shared
def untake_stages(w: Work, n: int) -> None:
    """Transpose `take_stages`: pass kbar to the step's state, the past and the parameters."""
    slot, reused = first_slot(w, n), reuses(w, n)
    for i in range(w.stages - 1, 0 if reused else -1, -1):
        w.unfield(slot + i, w.width[n], 1 + i)
        unlook(w, slot + i)
        w.unmix(w.kbar, 1 + i, w.a[i], w.zbar, 0)
    w.add(w.costate, 0, 1.0, w.kbar, 0)
    if reused:
        w.add(w.costate, 1, w.width[n] / w.width[n - 1], w.kbar, 1)


@shared
def unstep(w: Work, n: int) -> bool:
    """Carry the costate from the end of step n to its start. Return whether that converged.

    A step that looked into itself adds to its own bar, which is passed on until little is left.
    """
    if w.forgetful:
        w.put(w.k, 0, 1.0, w.coef[n], 0)
        w.put(w.k, 1, 1.0, w.coef[n], 1)
        w.replaying = 1
        take_stages(w, n, n)
        w.replaying = 0
    w.unmix(w.bar[n], TERMS, powers(1.0), w.costate, 0)
    little = w.rtol * w.largest(w.bar[n], TERMS) if w.implicit[n] else 0.0
    for passes in range(200 if w.dt else 30):
        w.product(w.kbar, w.dense_t, w.bar[n])
        if passes == 0:
            if w.dt == 0:
                w.add(w.kbar, w.stages, 1.0, w.costate, 1)
                w.inject(n)
            w.clear(w.costate)
        w.forget(n)
        untake_stages(w, n)
        if not w.implicit[n] or not w.largest(w.bar[n], TERMS) > little:
            return True
    return False


@shared
def excess(w: Work, step: int) -> float:
    """The gradient's error over its tolerance. A step, if given, is blamed for its share."""
    w.measure()
    costate = 0.0
    for g in range(w.groups):
        w.summit[g] = max(w.summit[g], w.size[g])
        if g >= w.state_group:
            costate = max(costate, w.summit[g])
    worst = blame = 0.0
    for g in range(w.groups):
        # An entry is judged by its largest value so far, as it cancels to 0 at a minimum.
        floor = w.unit[g] * (w.peak if w.peak > 0 else 1.0) if g < w.state_group else 1.0
        allowed = LOOSER * max(w.rtol, 1e-12) * (w.summit[g] + 1e-3 * floor * costate) + 1e-300
        if not math.isfinite(w.slip[g] + w.size[g]):
            worst = math.inf
        worst = max(worst, w.slip[g] / allowed)
        if g < w.state_group:
            blame = max(blame, abs(w.slip[g] - w.slipped[g]) / allowed)
        w.slipped[g] = w.slip[g]
    if step >= 0:
        w.blame[step] = blame
    return worst


@shared
def sweep(w: Work, times: Any, cotangents: Bank) -> float:
    """Sweep from the end to the start. Return the gradient's error over its tolerance.

    The gradient for x(start) is left in costate[0], and that for the given pieces in bar.
    """
    w.restart()
    w.clear(w.costate)
    for n in range(w.count):
        w.forget(n)
    for g in range(w.groups):
        w.summit[g] = w.slipped[g] = 0.0
    unsample(w, times, cotangents)
    kick, error, converged = w.kicks - 1, 0.0, True
    for n in range(w.count - 1, w.first - 1, -1):
        if w.halt:
            w.status = INTERRUPTED
            return 0.0
        converged = unstep(w, n) and converged
        while kick >= 0 and w.kick_piece[kick] == n:
            j, slot = w.kick_lookup[kick], first_slot(w, n)
            if w.varying[j]:
                w.clear(w.zbar)
                w.undrift(slot, j, w.costate, 0, w.kick, kick)
                unlook(w, slot)
                w.add(w.costate, 0, 1.0, w.zbar, 0)
                w.add(w.costate, 0, 1.0, w.bar[n], 0)
                w.forget(n)
            elif w.learning:
                w.undrift(LAG_SLOT, j, w.costate, 0, w.kick, kick)
            kick -= 1
        if w.tracing:
            w.put(w.trace, n, 1.0, w.costate, 0)
        if w.dt == 0:
            error = excess(w, n)
    if w.dt:
        w.status = OK if converged else IMPLICIT
        return 0.0
    # The history's gradient is checked by the response to shifting all of it at once.
    w.put(w.costate, 1, 1.0, w.costate, 0)
    for n in range(w.history, w.first):
        w.add(w.costate, 0, 1.0, w.bar[n], 0)
    error = max(error, excess(w, -1))
    w.put(w.costate, 0, 1.0, w.costate, 1)
    return error if converged else math.inf


@shared
def refine(w: Work, error: float, stuck: bool) -> None:
    """Plan stops that split the steps to blame for the error, or all if none stands out."""
    steps, blamed = w.count - w.first, 0.0
    for n in range(w.first, w.count):
        blamed += w.blame[n]
    everywhere = 2.0 if stuck else 1.0
    if not (math.isfinite(error) and blamed > error / 2):
        everywhere = 1.2 * error**0.25
    w.stops = 0
    for n in range(w.first, w.count):
        local = 1.2 * (w.blame[n] * steps) ** 0.25 if w.blame[n] * steps > 0.5 else 1.0
        parts = math.ceil(min(max(everywhere, local), 8.0))
        for part in range(w.rough[n], parts):  # breakpoints will be found again
            if w.stops < w.room:
                w.stop[w.stops] = w.left[n] + w.width[n] * part / parts
                w.stops += 1


@shared
def differentiate(w: Work, times: Any, cotangents: Bank) -> None:
    """The gradient of Σ <cotangents[i], x(times[i])> after `integrate`, to the tolerance."""
    before = math.inf
    for rounds in range(ROUNDS + 1):
        error = sweep(w, times, cotangents)
        if error <= 1 or w.status != OK:
            return
        if rounds == ROUNDS or w.count - w.first > w.max_steps // (8 if error < math.inf else 200):
            w.status = UNRESOLVED
            return
        refine(w, error, error > before / 2)
        before = error
        integrate(w)
        if w.status != OK:
            return
