"""An earlier solution's steps, which are already quartics, as the history of a later solve.

Steps that resolve x need not resolve its derivatives: at an equilibrium any step will do for x.
So if gradients are wanted, they are cut wherever the error control of one sweep would cut them.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.backends.compiled.driver import Steps
from nddekit.backends.tensor.torch_internals import bare_apply
from nddekit.engine.mesh import DETAIL, EARLIEST, LEFT, LEVEL, OPENING, SMOOTH, TERMS, WIDTH
from nddekit.models.pieces import QUARTIC, SPREAD, Past, evaluate, quartics

from .run import Run
from .sampling import MARGIN, MAX_PIECES, scattered

FIRST_PROBES = 32  # times at which that sweep's loss reads the solution
SAME_KNOT = 1e-6  # of a step
POWERS = np.arange(TERMS)


def handed_over(run: Run, steps: Steps, far: float, t0: float, slack: float, stop: bool) -> Past:
    """The steps from the one at `far` up to t0, without any that begin within `slack` of t0.

    If `stop`, the later steps will stop on their knots where the gradient needs that.
    """
    lefts = steps.table[1:-1, LEFT]
    last = lefts.searchsorted(t0 - slack)
    first = min(lefts.searchsorted(far, "right"), last)
    table = steps.table[first : last + 2].copy()
    table[0, LEVEL] = OPENING
    table[0, EARLIEST] = far - 2 * MARGIN * (t0 - far) - slack
    table[-1, : DETAIL + 1] = t0, 1, 1, np.inf
    u = (t0 - table.item(-2, LEFT)) / table.item(-2, WIDTH)
    past = Past(table, steps.coef[first : last + 1], (u**POWERS).dot(steps.coef[last]))
    if not (run.inputs and torch.is_grad_enabled()):
        return past
    if not run.settings.options.dt:
        knots = _resolving(run, far, t0, len(past.start))
        refined = len(knots) > len(past.coef) - 1
        if refined:
            past = _split(past, knots)
        if stop:
            _mark_stops(past.table, refined)
    return Past(past.table, *_with_gradient(run, past, t0 - slack, *run.inputs))


def _resolving(run: Run, far: float, t0: float, states: int) -> np.ndarray:
    """Knots between far and t0 that resolve the gradient of a random sum of values there."""
    count = FIRST_PROBES
    while True:
        steps = run.swept(far + (t0 - far) * scattered(count), _weights(count, states))
        lefts = steps.table[:-1, LEFT]
        knots = lefts[lefts.searchsorted(far, "right") : lefts.searchsorted(t0)]
        if len(knots) <= count or count >= MAX_PIECES:
            return knots
        count = 2 ** len(knots).bit_length()


def _split(past: Past, knots: np.ndarray) -> Past:
    """The same polynomials, cut at these knots too. A sweep's own may stray, if x is chaotic."""
    old = past.table[:, LEFT]
    after = old.searchsorted(knots)
    room = np.minimum(knots - old[after - 1], old[after] - knots)
    knots = np.union1d(old, knots[room > SAME_KNOT * (old[after] - old[after - 1])])
    table = past.table[old.searchsorted(knots, "right") - 1]
    table[table[:, LEFT] != knots, LEVEL] = SMOOTH
    table[:, LEFT] = knots
    table[:-1, WIDTH] = np.diff(knots)
    values = evaluate(past.table, past.coef, table[:-1, :2].dot(SPREAD))
    return Past(table, quartics(values), past.start)


def _mark_stops(table: np.ndarray, refined: bool) -> None:
    """Step control cannot see the derivatives, so make later steps stop on the knots.

    If the derivatives were rougher than x, that goes for the knots' echoes too. If not, every other
    knot between needlessly short steps is let go, or a chain of solves would gather ever more.
    """
    levels = np.minimum(table[:, LEVEL], 1 if refined else TERMS - 1)
    if not refined:
        before, after = table[:-2:2], table[1:-1:2]
        spare = before[:, WIDTH] + after[:, WIDTH] < before[:, DETAIL]
        np.copyto(levels[1:-1:2], after[:, LEVEL], where=spare)
    table[:, LEVEL] = levels


@functools.lru_cache(maxsize=4)
def _weights(count: int, states: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(count, 1, states))


class _Pieces(torch.autograd.Function):
    """A past's coefficients and start. A quartic has the gradient of its values at five points."""

    @staticmethod
    def forward(
        ctx: Any, run: Run, past: Past, end: float, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.run = run
        ctx.pieces = past.table[:-1]
        ctx.end = end  # just before t0, as a switch that is thrown there is left to the later solve
        return torch.from_numpy(past.coef), torch.from_numpy(past.start)

    @staticmethod
    def backward(ctx: Any, by_coef: Tensor, by_start: Tensor) -> tuple[Tensor | None, ...]:
        times = np.concatenate([ctx.pieces[:, :2].dot(SPREAD).ravel(), [ctx.end]])
        at_points = (QUARTIC.T @ by_coef.numpy(force=True)).reshape(len(times) - 1, -1)
        by_values = torch.from_numpy(np.concatenate([at_points, by_start.numpy(force=True)[None]]))
        return None, None, None, *ctx.run.pull(times, by_values, by_coef, by_start)


_with_gradient = bare_apply(_Pieces)
