"""An implicit step, which stays stable however stiff the equation is, and its transpose.

The step's polynomial p starts at x, and must satisfy the equation at four nodes:

    defect_i = h f(t_i, p(t_i), the past) - h p'(t_i) = 0.

With Radau's nodes this is the method Radau IIA of order 7. Its polynomial is a quartic, as good as
an explicit step's, so the rest of the engine need not know which kind of step made a piece.

Newton's iteration finds the coefficients of u to u⁴; see `newton` for its matrix M. Rows 1 to 4 of
`Step.k` hold the four defects, and after a solve with M the changes to those coefficients.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .lookups import look_up, probe_into, unlook
from .mesh import TERMS, powers, rates
from .methods import CHECK, CHECK_WEIGHT, NODES, POINTS, START_WEIGHT
from .newton import factor_matrix, solve_matrix
from .outcome import NO_LOOKUP
from .primitives import TINY
from .resolution import reset_gauges, watch_gauges
from .step import first_slot, has_settled
from .tolerance import scaled_size

if TYPE_CHECKING:
    from .work import Work

# The error is found from the defect between the nodes. A slow state gathers a sixth of that defect,
# and a fast one follows it at once. Solving with M gives both, if the defect is shared among the
# nodes like u⁵.
SHARES = tuple(u**5 for u in NODES)
CHANGE_AT_END = (0.0, 1.0, 1.0, 1.0, 1.0)
# Row r turns a piece's coefficients into that of (u - 1)^r.
BINOMIALS = tuple(tuple(float(math.comb(m, r)) for m in range(TERMS)) for r in range(TERMS))

# Newton's iteration, with its changes in units of the tolerance
MOST_PASSES = 8
LAST_CHANGE = 10.0  # at most
LEFT_OVER = 0.01  # the change that would come next
AGEING = 1.5  # at each step, of a second change that is remembered
LEAST_SECOND_CHANGE = 1e-4
SLOW_CONTRACTION = 0.95
RESTLESS = 0.1  # a change that may remain, where rounding keeps the iteration from settling
MOST_SWEEP_PASSES = 200


def take_defect(w: Work, n: int, i: int, row: int) -> None:
    """k[row] = the defect of piece n at point i."""
    step = w.step
    coef = w.mesh.coef[n]
    h = w.mesh.width[n]
    u = POINTS[i]
    t = w.mesh.left[n] + u * h
    slot = first_slot(w, n) + i
    w.rows.mix(step.z, 0, powers(u), coef, TERMS)
    look_up(w, n, n, slot, t, u)
    w.field.evaluate(slot, t, step.z, h, step.k, row)
    w.rows.mix(step.spare, 0, rates(w.mesh, n, u), coef, TERMS)
    w.rows.add(step.k, row, -h, step.spare, 0)
    w.outcome.evaluations += 1
    if w.field.gauges:
        watch_gauges(w, t)


def untake_defect(w: Work, n: int, i: int, row: int) -> None:
    """Transpose `take_defect`."""
    sweep = w.sweep
    h = w.mesh.width[n]
    u = POINTS[i]
    slot = first_slot(w, n) + i
    w.field.pull(slot, h, sweep.lam_k, row, sweep.lam_z)
    unlook(w, slot)
    w.rows.unmix(sweep.advanced[n], TERMS, powers(u), sweep.lam_z, 0)
    w.rows.put(sweep.lam_z, 0, -h, sweep.lam_k, row)
    w.rows.unmix(sweep.advanced[n], TERMS, rates(w.mesh, n, u), sweep.lam_z, 0)


def take_implicit_step(w: Work, n: int, h: float) -> None:
    """Fill piece n with a step of length h, `step.new` with its end, and `step.error`."""
    guess_piece(w, n, h)
    if iterate(w, n):
        estimate_error(w, n)
    else:
        w.rows.put(w.step.error, 0, 1 / RESTLESS, w.step.spare, 0)
    if w.lookups.any_varying:  # then `crossings` looks for α_j in every stage's slot
        for i in range(CHECK + 1, w.method.stages):
            probe_into(w, first_slot(w, n) + i, n, 1.0)


def iterate(w: Work, n: int) -> bool:
    """Improve piece n by Newton's iteration. Say if its last change, in `step.spare`, was small."""
    step = w.step
    coef = w.mesh.coef[n]
    change = 0.0
    for passes in range(MOST_PASSES):
        step.overlaps = 0
        w.lookups.outside = NO_LOOKUP
        reset_gauges(w)
        w.field.linearise(passes == 0)
        for i in range(1, TERMS):
            take_defect(w, n, i, i)
        w.field.linearise(False)
        w.mesh.overlaps[n] = step.overlaps
        if passes == 0:
            factor_matrix(w, n, first_slot(w, n), False)
        solve_matrix(w, step.k)
        for i in range(1, TERMS):
            w.rows.add(coef, i, 1.0, step.k, i)
        w.rows.mix(step.new, 0, powers(1.0), coef, TERMS)
        w.rows.mix(step.spare, 0, CHANGE_AT_END, step.k, TERMS)
        last_change = change
        change = scaled_size(w, step.spare)
        if passes == 0:
            if one_pass_will_do(w, change):
                return True
            continue
        if passes == 1:
            w.newton.first_change = last_change
            w.newton.second_change = change
        nearly = change <= min(LAST_CHANGE, math.sqrt(LEFT_OVER * last_change))
        # A sweep uses the Jacobians from before the last change, so that must be small itself.
        if change <= LEFT_OVER or (nearly and not w.sweep.taped):
            return True
        if not change < SLOW_CONTRACTION * last_change:
            break
    return change <= RESTLESS


def one_pass_will_do(w: Work, change: float) -> bool:
    """Whether a second change would be negligible, to judge by the last step that had one."""
    newton = w.newton
    if w.sweep.taped or w.field.carrying or w.lookups.any_varying or w.mesh.rough[w.mesh.count]:
        return False
    ratio = change / (newton.first_change + TINY)
    newton.second_change = AGEING * newton.second_change + LEAST_SECOND_CHANGE
    return change <= LAST_CHANGE and newton.second_change * ratio * max(ratio, 1.0) <= LEFT_OVER


def untake_implicit_step(w: Work, n: int) -> bool:
    """Transpose `take_implicit_step`, and say if that converged.

    The defects get whatever λ cancels the λ of the four unknown coefficients. What is then left
    with the constant term is the λ of the step's start.
    """
    sweep = w.sweep
    advanced = sweep.advanced[n]
    w.rows.unmix(advanced, TERMS, powers(1.0), sweep.lam, 0)
    w.rows.clear(sweep.lam)
    negligible = w.options.rtol * w.rows.largest(advanced, TERMS) + TINY
    factor_matrix(w, n, first_slot(w, n), True)
    unestimate_error(w, n)

    # One pass is enough, unless M has left something out.
    converged = False
    for passes in range(MOST_SWEEP_PASSES):
        for i in range(1, TERMS):
            w.rows.put(sweep.lam_k, i, 1.0, advanced, i)
        solve_matrix(w, sweep.lam_k)
        for i in range(1, TERMS):
            untake_defect(w, n, i, i)
        w.rows.add(sweep.lam, 0, 1.0, advanced, 0)
        w.rows.put(advanced, 0, 0.0, advanced, 0)
        converged = has_settled(w, n, passes, negligible)
        if converged:
            break
    w.rows.discard(sweep.advanced, n)
    return converged


def estimate_error(w: Work, n: int) -> None:
    """step.error = the largest error of piece n."""
    step = w.step
    last = TERMS - 1  # whose share is 1
    take_defect(w, n, 0, 1)
    take_defect(w, n, CHECK, 2)
    w.rows.put(step.k, last, START_WEIGHT, step.k, 1)
    w.rows.add(step.k, last, CHECK_WEIGHT, step.k, 2)
    for i in range(1, last):
        w.rows.put(step.k, i, SHARES[i], step.k, last)
    solve_matrix(w, step.k)
    w.rows.mix(step.error, 0, CHANGE_AT_END, step.k, TERMS)


def unestimate_error(w: Work, n: int) -> None:
    """Transpose `estimate_error`, into the second lane; see `accuracy`."""
    sweep = w.sweep
    w.rows.clear(sweep.lam_k)
    w.rows.seed(sweep.lam_k, CHANGE_AT_END, sweep.advanced[n])
    solve_matrix(w, sweep.lam_k)
    w.rows.mix(sweep.lam_k, 0, SHARES, sweep.lam_k, TERMS)
    w.rows.put(sweep.lam_k, 1, START_WEIGHT, sweep.lam_k, 0)
    w.rows.put(sweep.lam_k, 2, CHECK_WEIGHT, sweep.lam_k, 0)
    untake_defect(w, n, 0, 1)
    untake_defect(w, n, CHECK, 2)


def guess_piece(w: Work, n: int, h: float) -> None:
    """Start piece n as the continuation of the one before, or after a breakpoint as a constant."""
    mesh = w.mesh
    mesh.width[n] = h
    w.rows.clear(mesh.coef[n])
    w.rows.put(mesh.coef[n], 0, 1.0, w.step.k, 0)
    if w.lookups.any_varying:  # α_j is wanted at every point, even if the iteration fails
        probe_into(w, first_slot(w, n), n, 0.0)
        probe_into(w, first_slot(w, n) + CHECK, n, POINTS[CHECK])
    if mesh.rough[n]:
        return
    for term in range(1, TERMS):
        w.rows.mix(w.step.spare, 0, BINOMIALS[term], mesh.coef[n - 1], TERMS)
        w.rows.put(mesh.coef[n], term, (h / mesh.width[n - 1]) ** term, w.step.spare, 0)
