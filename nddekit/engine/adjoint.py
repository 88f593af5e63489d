"""The reverse sweep: the forward loop transposed, with an estimate of its own error.

The cotangent of a step's state is -λ of Stephany et al. Their advanced term λ(t + τ) appears
here as what later steps have added to bar[n] by looking up piece n.

A mesh that resolves x need not resolve its derivatives. So a second lane differentiates the sum
of the steps' error estimates, each weighted by the step's cotangent. That estimates the error of
every entry of the gradient. Where it is too large, the mesh is refined and the solve repeated.
"""

import math
from typing import Any

from .forward import first_slot, reuses, take_stages
from .past import powers, unlook, unsample
from .tableaus import TERMS
from .work import IMPLICIT, INTERRUPTED, LAG_SLOT, OK, UNRESOLVED, Bank, Work, shared

# The gradient's tolerance over rtol. The estimate is several times too high where f is smooth, as
# it is of the fourth-order solution. At a corner of f it is too low: up to ten times on the coarse
# mesh of a loose tolerance, and a hundred times on a fine one.
SMOOTH_SLACK, COARSE_CORNER_SLACK, FINE_CORNER_SLACK = 200.0, 20.0, 10.0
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
def take_stock(w: Work, n: int) -> None:
    """Note the gradient's size and error, as they stand when the sweep has reached piece n."""
    w.measure()
    for g in range(w.groups):
        w.summit[g] = max(w.summit[g], w.size[g])
        w.slipped[n * w.groups + g] = w.slip[g]


@shared
def excess(w: Work) -> float:
    """The gradient's error over its tolerance.

    An entry is judged by its largest value during the sweep, as it cancels to 0 at a minimum.
    """
    if w.rounds == 0:  # errors add up over a long solve, in the solution as in its gradient
        w.slack = SMOOTH_SLACK * math.sqrt(max((w.count - w.first) / 300, 1.0))
    tolerance = max(w.rtol, 1e-13) * w.slack
    if w.cornered:
        slack = COARSE_CORNER_SLACK if w.rtol > 1e-6 else FINE_CORNER_SLACK
        tolerance = min(tolerance, max(w.rtol, 1e-8) * slack)
    costate = worst = 0.0
    for g in range(w.state_group, w.groups):
        costate = max(costate, w.summit[g])
    for g in range(w.groups):
        unit = w.unit[g] * (w.peak if w.peak > 0 else 1.0) if g < w.state_group else 1.0
        w.allowed[g] = tolerance * (w.summit[g] + 1e-3 * unit * costate) + 1e-300
        finite = math.isfinite(w.slip[g] + w.size[g])
        worst = max(worst, w.slip[g] / w.allowed[g] if finite else math.inf)
    return worst


@shared
def blame(w: Work, n: int) -> float:
    """How much step n added to the error of the parameters' gradient, over its tolerance."""
    most = 0.0
    for g in range(w.state_group):
        later = w.slipped[(n + 1) * w.groups + g] if n + 1 < w.count else 0.0
        most = max(most, abs(w.slipped[n * w.groups + g] - later) / w.allowed[g])
    return most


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
        w.summit[g] = 0.0
    unsample(w, times, cotangents)
    kick, converged = w.kicks - 1, True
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
            take_stock(w, n)
    if w.dt:
        w.status = OK if converged else IMPLICIT
        return 0.0
    error = excess(w)
    # The history's gradient is checked by the response to shifting all of it at once.
    w.put(w.costate, 1, 1.0, w.costate, 0)
    for n in range(w.history, w.first):
        w.add(w.costate, 0, 1.0, w.bar[n], 0)
    take_stock(w, w.history)
    error = max(error, excess(w))
    w.put(w.costate, 0, 1.0, w.costate, 1)
    return error if converged else math.inf


@shared
def refine(w: Work, error: float) -> bool:
    """After a sweep with this error, say whether to solve and sweep again, and plan the stops.

    They split the steps that are to blame, or all steps if none stands out. The old nodes keep
    their states, since the cotangents belong to that solution: if a long oscillation were free to
    drift out of phase with them, the finer gradient would be the worse one.
    """
    steps, blamed = w.count - w.first, 0.0
    if error <= 1 or w.status != OK:
        return False
    if w.rounds == ROUNDS or steps > w.max_steps // (8 if error < math.inf else 200):
        w.status = UNRESOLVED
        return False
    for n in range(w.first, w.count):
        blamed += blame(w, n)
    # Delayed terms put noise in the blame. Where most of it cancels, try all steps first.
    noisy = blamed > 10 * error and w.rounds == 0 and not w.cornered
    local = math.isfinite(error) and blamed > error / 2 and not noisy
    least = 2 if w.rounds and error > w.last_error / 2 else 1
    w.stops, w.rounds, w.last_error = 0, w.rounds + 1, error
    for n in range(w.first, w.count):
        share = error * blame(w, n) * steps / blamed if local else error
        parts = max(math.ceil(min((2 * share) ** 0.25, 8.0)), least)
        for part in range(w.rough[n], parts):  # breakpoints will be found again
            if w.stops < w.room:
                w.stop[w.stops] = w.left[n] + w.width[n] * part / parts
                w.pinned[w.stops] = part == 0
                if part == 0:
                    w.put(w.pin, w.stops, 1.0, w.coef[n], 0)
                w.stops += 1
    return True
