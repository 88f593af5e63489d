"""Turning every kind of history into piecewise polynomials that gradients flow back through."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.arrays import as_array, as_tensor
from nddekit.engine.tableaus import TERMS
from nddekit.engine.work import SMOOTH
from nddekit.models.pieces import EARLIEST, LEVEL, Past
from nddekit.models.series import Series

from .sampling import find_knots, fit_quartics, follow_gradient
from .solution import Solution


def as_past(
    history: Any, t0: float, reach: float, rtol: float, device: Any = "cpu", adaptive: bool = True
) -> Past:
    """The history on [t0 - reach, t0] at least. A function is sampled to the tolerance."""
    if isinstance(history, Series):
        return history.past(t0, reach)
    if isinstance(history, Solution):
        return _continue(history, t0, reach, rtol, adaptive)
    if not callable(history):
        return Past.constant(as_tensor(history, "history"), t0)

    weights = history.parameters() if isinstance(history, torch.nn.Module) else ()
    like = max(weights, key=Tensor.numel, default=device)

    def function(s: Tensor) -> Tensor:
        values = as_tensor(history(s.to(like)), "The history's result")
        if values.shape[:1] != s.shape:
            raise ValueError(
                f"The history gave the shape {tuple(values.shape)} for {len(s)} times. It must "
                "map n times to (n, *batch, *state), as in `lambda s: torch.sin(s)[:, None]`."
            )
        return values

    start = function(torch.tensor([t0], dtype=torch.float64))[0]
    if not reach > 1e-9 * abs(t0):
        reach = 1e-8 * abs(t0) + 1e-300
    knots = find_knots(function, t0 - reach, t0, 0.01 * rtol)
    knots, level = follow_gradient(function, knots, rtol)
    past = fit_quartics(function, knots, level if adaptive else SMOOTH, rtol)
    past.table[0, EARLIEST] = t0 - reach * (1 + 1e-9)
    return past.jumping_to(start)


def plain_past(history: Any, d: int, t0: float, reach: float, rtol: float) -> Past:
    """One history of an equation with d states, as NumPy arrays for a `Simulator`."""
    with torch.no_grad():
        table, coef, start = as_past(history, t0, reach, rtol)
    if callable(history) or start.shape not in ((), (1,)):  # one number serves every state
        require_states(start.shape, d)
    coef = as_array(coef).reshape(*coef.shape[:2], -1)
    return Past(table, coef * np.ones(d), as_array(start).ravel() * np.ones(d))


def require_states(shape: Sequence[int], d: int) -> None:
    """Refuse a history that does not give one value for each of d states."""
    if tuple(shape) != (d,) and (len(shape) or d > 1):
        raise ValueError(
            f"The history has the shape {tuple(shape)} at each time, but needs ({d},): one value "
            "for each state."
        )


def require_finite(past: Past) -> Past:
    """The same past, if it is finite."""
    if not (past.start.isfinite().all() and past.coef.isfinite().all()):
        raise ValueError("The history and x0 must be finite, but they hold NaN or infinity.")
    return past


def _continue(earlier: Solution, t0: float, reach: float, rtol: float, adaptive: bool) -> Past:
    """An earlier solution as a history, with its own history before it."""
    run = earlier.run
    begin, rtol = run.span[0], max(rtol, run.settings.rtol)
    run.require(np.array([t0]))
    far = max(t0 - max(reach, 1e-6 * (t0 - begin)), begin)
    past = None
    if t0 > begin:
        mesh, rough = run.mesh() if run.one_mesh else (np.linspace(far, t0, 9), np.zeros(9, bool))
        inside = (mesh > far + 1e-9 * (t0 - far)) & (mesh < t0 - 1e-9 * (t0 - far))
        knots = np.concatenate([[far], mesh[inside], [t0]])
        if not run.one_mesh:
            knots = find_knots(earlier, far, t0, 0.1 * rtol)
        knots, level = (knots, SMOOTH) if run.settings.dt else follow_gradient(earlier, knots, rtol)
        past = fit_quartics(earlier, knots, level if adaptive else SMOOTH, math.inf)
        past.table[1:][np.isin(knots[1:], mesh[rough]), LEVEL] = min(level, 2)
        past.table[-1, LEVEL] = 1
        if t0 - reach > begin:
            past.table[0, EARLIEST] = far - 1e-9 * reach
            return past
    before = run.past(max(reach - (t0 - begin), 0.0))
    if past is None:
        return before
    past.table[0, LEVEL] = before.table[-1, LEVEL]
    start = past.start
    old = before.coef.to(start)
    old = torch.cat([old, old.new_zeros(len(old), TERMS - old.shape[1], *old.shape[2:])], 1)
    old = old.reshape(len(old), TERMS, *[1] * (start.ndim + 2 - old.ndim), *old.shape[2:])
    coef = torch.cat([old.expand(-1, -1, *start.shape), past.coef])
    return Past(np.vstack([before.table[:-1], past.table]), coef, start)
