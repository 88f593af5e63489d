"""Turning every kind of history into piecewise polynomials that gradients flow back through."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.arrays import as_array, as_tensor
from nddekit.engine.tableaus import TERMS
from nddekit.engine.work import SMOOTH
from nddekit.models.pieces import EARLIEST, LEVEL, POINTS, QUARTIC, Past
from nddekit.models.series import Series

from .capture import Watcher
from .solution import Solution

MAX_PIECES = 8192
# From the values at all the points to the quartic's error at those that test it.
_MISFIT = np.eye(len(POINTS))[1::2].copy()
_MISFIT[:, ::2] -= np.vander(POINTS[1::2], TERMS, increasing=True) @ QUARTIC

Function = Callable[[Tensor], Tensor]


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
    knots = _resolve(function, np.linspace(t0 - reach, t0, 9), 0.01 * rtol)
    knots, level = _resolve_gradient(function, knots, rtol)
    past = _fit(function, knots, level if adaptive else SMOOTH, start.shape, rtol)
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
            knots = _resolve(earlier, knots, 0.1 * rtol)
        knots, level = (
            (knots, SMOOTH) if run.settings.dt else _resolve_gradient(earlier, knots, rtol)
        )
        past = _fit(earlier, knots, level if adaptive else SMOOTH, earlier.x.shape[1:], math.inf)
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


def _sample(function: Function, left: np.ndarray, right: np.ndarray, points: np.ndarray) -> Tensor:
    """The function at the points of each piece, as (pieces, points, numbers)."""
    times = left[:, None] + (right - left)[:, None] * points
    return function(torch.from_numpy(times.ravel())).reshape(*times.shape, -1)


def _fit(function: Function, knots: np.ndarray, level: int, shape: torch.Size, rtol: float) -> Past:
    """Quartics between the knots. Neighbours that do not meet make a breakpoint."""
    values = _sample(function, knots[:-1], knots[1:], POINTS[::2])
    coef = values.new_tensor(QUARTIC) @ (values - values[:, :1])
    coef = torch.cat([coef[:, :1] + values[:, :1], coef[:, 1:]], 1)
    levels = np.full(len(knots), level)
    if rtol < math.inf:
        terms = as_array(coef)
        gap = abs(terms[:-1].sum(1) - terms[1:, 0])
        least = max(rtol, 100 * torch.finfo(coef.dtype).eps) * abs(terms[:, 0]).max(0)
        levels[1:-1][(gap > least).any(1)] = 0
    coef = coef.reshape(len(coef), TERMS, *shape)
    return Past.between(knots, coef, coef[-1].sum(0), levels)


def _resolve(function: Function, knots: np.ndarray, tolerance: float) -> np.ndarray:
    """Add knots until quartics match the function, with one at each of its jumps."""
    for bound in (tolerance, max(tolerance, 1e-5)):  # the second, for float32 work inside it
        finer, jumps = _bisect(function, knots, bound)
        if len(jumps):
            finer, _ = _bisect(function, np.union1d(knots, jumps), bound)
        if len(finer) <= MAX_PIECES:
            return finer
    raise ValueError(
        f"The history is too rough to follow with {MAX_PIECES} polynomials. It must be a smooth "
        "function of time that draws no random numbers. Give samples as an nk.Series."
    )


@torch.no_grad()
def _bisect(function: Function, knots: np.ndarray, tolerance: float) -> tuple[np.ndarray, Any]:
    left, right, scale, jumps = knots[:-1], knots[1:], 0.0, []
    sliver = max(1e-11 * (knots[-1] - knots[0]), 1e-14 * abs(knots).max())
    while len(left) and len(knots) <= MAX_PIECES:
        samples = _sample(function, left, right, POINTS)
        values, eps = as_array(samples), torch.finfo(samples.dtype).eps
        if not np.isfinite(values).all():
            where = left[np.argmin(np.isfinite(values).all((1, 2)))]
            raise ValueError(f"The history is NaN or infinite near t = {where:g}.")
        scale = np.maximum(scale, abs(values).max((0, 1)))
        rounding = 20 * eps * np.max(scale)
        steepness = np.ptp(values, axis=1) / (right - left)[:, None]  # times are rounded too
        allowed = tolerance * scale + rounding + 1e-15 * abs(left)[:, None] * steepness
        bad = (abs(_MISFIT @ values).max(1) > allowed).any(1)
        middle, narrow = (left + right) / 2, right - left < sliver
        jumps.extend(middle[bad & narrow])
        split = bad & ~narrow
        knots = np.append(knots, middle[split])
        left, right = np.append(left[split], middle[split]), np.append(middle[split], right[split])
    return np.sort(knots), jumps


def _resolve_gradient(function: Function, knots: np.ndarray, rtol: float) -> tuple[np.ndarray, int]:
    """Halve the pieces until they also follow the function's derivatives in its parameters.

    Those can be far rougher than the function: take b sin(ws) at b = 0. Step control cannot
    see them, so the knots get a level that makes steps stop on them.
    """
    watcher, level = Watcher(function), SMOOTH
    while torch.is_grad_enabled() and len(knots) <= MAX_PIECES // 2:
        values = _sample(watcher, knots[:-1], knots[1:], POINTS)
        if not values.requires_grad:
            break
        level = min(level, 4)
        misfit = values.new_tensor(_MISFIT) @ values
        weights = np.random.default_rng(0).normal(size=misfit.shape) * np.diff(knots)[:, None, None]
        errors, sizes = (
            torch.autograd.grad(part, watcher.leaves, values.new_tensor(weights), retain_graph=True)
            for part in (misfit, values[:, 1::2])
        )
        bound = 100 * max(rtol, 10 * torch.finfo(values.dtype).eps)
        floor = 1e-3 * max(size.norm().item() for size in sizes)
        if not any(
            e.norm() > bound * (s.norm() + floor) for e, s in zip(errors, sizes, strict=True)
        ):
            break
        knots, level = np.union1d(knots, (knots[:-1] + knots[1:]) / 2), 1
    return knots, level
