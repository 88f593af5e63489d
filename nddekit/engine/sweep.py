"""The adjoint λ, carried from the end of the solve to its start.

This is equations 3 and 4 of `nddekit.textbook`, taken as the exact transpose of the steps:

    λ(T) = -∇g, and ∇ℓ         the loss's derivatives, left with their pieces     `sweep`
    f_xᵀ λ(t)                  within each step                                   `untake_stages`
    f_yᵀ λ(t + τ)              the advanced term, left with the piece at t        `unlook`
    ∇_θ J  = -∫ f_θᵀ λ dt      at each stage                                      `untake_stages`
    ∂J/∂τ  = ∫ <f_yᵀ λ, x'> dt     at each lookup                                 `unlook`
    ∇_x0 J = -λ(0) - ∫ f_yᵀ λ dt   `lam`, and what is left with the history       `sweep`

Each transpose stands beside its forward: `untake_stages` in step.py, and `unlook` in lookups.py.

The textbook solver reads λ(t + τ) when it stands at t. Here it is the other way round. Standing at
t + τ, the sweep adds f_yᵀ λ to `advanced[n]`, where n is the piece that was read. When the sweep
reaches that piece, its advanced term is waiting. So a delay may vary, and steps may be uneven.
The loss reads the pieces too, so `advanced[n]` also gathers its derivatives.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .accuracy import begin_stocktaking, take_stock
from .forward import march
from .implicit import untake_implicit_step
from .jumps import seed_shifts, unjump
from .mesh import unsample
from .onsets import untake_onset
from .outcome import INTERRUPTED, NO_LOOKUP, OK, UNSETTLED, fail
from .primitives import Bank, Floats, sized
from .refinement import refine
from .step import untake_step

if TYPE_CHECKING:
    from .work import Work


class Sweep:
    """The adjoint. Every value of the forward loop has a λ: minus the loss's derivative in it.

    Each row has a second lane, in which `accuracy` estimates the gradient's error.
    """

    lam: Bank = sized(1, "sweep row")  # λ, at the time that the sweep has reached
    advanced: Bank = sized("swept pieces", "terms", "sweep row")  # see above
    lam_k: Bank = sized("x and stages", "sweep row")  # the λ of each row of `Step.k`
    lam_z: Bank = sized("x and lookups", "sweep row")  # the λ of each row of `Step.z`
    lam_reused: Bank = sized(1, "sweep row")  # the λ of a last stage that the next step reused

    taped: int  # whether a sweep is to come, so that each step needs slots of its own
    tracing: int  # whether to keep λ at the start of each step
    trace: Bank = sized("swept pieces", "states")


def sweep(w: Work, times: Floats, pushes: Bank) -> bool:
    """Carry λ from the end to the start, and gather the gradients. Say if every step converged.

    pushes[i] is minus the loss's derivative in x(times[i]). Afterwards the gradient in the initial
    state is -lam, and that in the coefficients of a given piece n is -advanced[n].
    """
    begin_sweep(w)
    unsample(w, times, pushes)
    converged = True
    for n in range(w.mesh.count - 1, w.mesh.first - 1, -1):
        if w.outcome.halt:
            fail(w, INTERRUPTED, NO_LOOKUP)
            break
        if w.onsets.lookup[n] != NO_LOOKUP:
            untake_onset(w, n)
        elif not (untake_implicit_step(w, n) if w.mesh.implicit[n] else untake_step(w, n)):
            converged = False

        # The paper's case needs none of the rest. These two are for jumps in f or in x.
        w.field.unswitch(n)
        unjump(w, n)
        if w.sweep.tracing:
            w.rows.put(w.sweep.trace, n, 1.0, w.sweep.lam, 0)
        if w.method.adaptive:
            take_stock(w, n)
    return converged


def begin_sweep(w: Work) -> None:
    """λ is zero after the end, and so is every gradient before the sweep."""
    w.rows.clear(w.sweep.lam)
    w.rows.clear(w.sweep.lam_reused)
    for n in range(w.mesh.count):
        w.rows.discard(w.sweep.advanced, n)
    seed_shifts(w)
    begin_stocktaking(w)


def differentiate(w: Work, times: Floats, pushes: Bank) -> None:
    """Sweep a finished solve. While the gradient is not accurate enough, refine it and repeat."""
    w.accuracy.rounds = 0
    while w.outcome.status == OK:
        converged = sweep(w, times, pushes)
        if not (converged or w.method.adaptive):
            fail(w, UNSETTLED, NO_LOOKUP)
        if w.outcome.status != OK or not w.method.adaptive or not refine(w, converged):
            break
        march(w)
