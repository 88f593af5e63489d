"""The global search: many starts descend together while the fitted stretch of data grows.

On a short stretch the loss has few, wide minima, and on a long one many narrow ones. So a
population is fitted to the opening of the record, then thinned, topped up with fresh draws and
fitted to more of it. The best of each range of delays always survives, which keeps rivals in view.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.optimize import least_squares

from nddekit.progress import progress

from .box import Box
from .problem import Problem
from .residuals import View

BANDS = 12  # ranges of the delay
CHUNK = 1_000_000  # numbers in the solutions and Jacobians that are worked on at once


class Pool(NamedTuple):
    """B candidates for Q parameters, and their losses."""

    z: np.ndarray
    loss: np.ndarray

    def best(self, count: int | None = None) -> "Pool":
        """Those that could be solved, best first."""
        order = np.argsort(self.loss)[: np.isfinite(self.loss).sum()][:count]
        return Pool(self.z[order], self.loss[order])


def total(r: np.ndarray) -> np.ndarray:
    """Sums of squares, infinite where a trial blew up."""
    loss = np.einsum("bm,bm->b", r, r)
    return np.where(loss < 1e100, loss, np.inf)


def _quadratic(
    view: View, box: Box, z: np.ndarray, tangents: bool, shift: np.ndarray | None
) -> tuple[np.ndarray, ...]:
    """Each member's loss, half its gradient, and JᵀJ. A few go at a time, to bound the memory."""
    parts, count = [], CHUNK // (view.numbers * (1 + z.shape[1])) + 2
    for i in range(0, max(len(z), 1), count):
        some = slice(i, i + count)
        r, J = view(z[some], tangents, None if shift is None else shift[some])
        J *= np.hypot(z[some], box.unit)[:, : J.shape[1], None]
        H = J @ J.mT
        loss = np.where(np.isfinite(H).all(axis=(1, 2)), total(r), np.inf)
        parts.append((loss, np.einsum("bqm,bm->bq", J, r), H))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


@np.errstate(all="ignore")  # trials may blow up
def descend(
    view: View,
    box: Box,
    z: np.ndarray,
    steps: int,
    tolerance: float = 1e-2,
    pinned: int | list[int] | None = None,
    shift: np.ndarray | None = None,
) -> Pool:
    """Levenberg-Marquardt steps for a whole batch at once, which SciPy does not offer.

    Steps are taken in the coordinates of `Box.squash`. A member stops when its next step promises
    less than `tolerance` of its loss. `pinned` parameters stay put; `shift` goes to the view.
    """
    movable = np.ones(z.shape[1], bool)
    movable[[] if pinned is None else pinned] = False
    z, trial, damping = z.copy(), z, np.full(len(z), 1e-2)
    loss, live = np.full(len(z), np.inf), np.arange(len(z))
    slope, curvature = np.zeros(z.shape), np.zeros((*z.shape, z.shape[1]))
    for step in range(steps + 1):
        found, g, H = _quadratic(
            view, box, trial, step < steps, None if shift is None else shift[live]
        )
        better = found < loss[live]
        moved = live[better]
        z[moved], loss[moved] = trial[better], found[better]
        if step == steps:
            break
        slope[moved], curvature[moved] = g[better], H[better]
        damping[live] = np.where(better, damping[live] / 8, np.maximum(damping[live] * 10, 1e-5))

        here, g = z[live], slope[live]
        free = movable & ~((here <= box.low) & (g > 0) | (here >= box.high) & (g < 0))
        H, g = curvature[live] * free[:, None] * free[:, :, None], g * free
        diagonal = np.einsum("bqq->bq", H)  # a writable view
        diagonal += damping[live, None] * (diagonal + 100 * loss[live, None]) + 1e-12 * diagonal
        diagonal += 1e-100
        move = -np.linalg.solve(H, g[..., None])[..., 0]
        promise = -np.einsum("bq,bq->b", move, g)
        move /= np.maximum(1, np.abs(move).max(axis=1, keepdims=True))
        going = promise > tolerance * loss[live]
        trial = np.where(movable, box.unsquash(box.squash(here) + move), here)[going]
        if not len(live := live[going]):
            break
    return Pool(z, loss)


def thin(pool: Pool, box: Box, count: int, rng: Generator) -> Pool:
    """Keep `count` distinct members: the best overall, and the best in each range of a delay."""
    z, loss = pool.best()
    cells = np.round(box.squash(z) * 30) @ rng.random(z.shape[1])
    distinct = np.sort(np.unique(cells, return_index=True)[1])
    z, loss = z[distinct], loss[distinct]
    priority = np.arange(len(z), dtype=float)
    if len(box.delays):
        band = box.band(z, rng.choice(box.delays), BANDS)
        place = np.cumsum(band[:, None] == np.arange(BANDS), axis=0)[np.arange(len(z)), band]
        priority = np.minimum(priority, (place - 0.7) * BANDS + priority / max(len(z), 1))
    keep = np.sort(np.argsort(priority)[:count])
    return Pool(z[keep], loss[keep])


def explore(problem: Problem, box: Box, z: np.ndarray, effort: int, rng: Generator) -> Pool:
    """One round of the search from the starts z and fresh draws. Its cost grows with `effort`."""
    size, starts = (12 + 4 * z.shape[1]) * effort, z
    for fraction in problem.horizons():
        view = View(problem, fraction, effort)
        # Far into a long record no fresh draw stays in step with the data.
        share = min(1.0, 60 * problem.pace / (fraction * problem.span))
        if share > 0.3 or z is starts:
            fresh = box.draw(rng, 4 * size, effort)
            fresh = thin(Pool(fresh, total(view(fresh, False)[0])), box, size // 2, rng).z
            z = np.concatenate([z, fresh, starts])
        pool = thin(descend(view, box, z, 4), box, max(int(size * share) // 2, 4), rng)
        z = pool.z if len(pool.z) else starts
    return thin(descend(view, box, z, 12, 1e-3), box, size, rng)


def polish(view: View, box: Box, z: np.ndarray) -> Pool:
    """Converge from one start with SciPy's trust-region method."""
    latest: dict[str, np.ndarray] = {}

    def residuals(u: np.ndarray) -> np.ndarray:
        z = box.unsquash(u)
        r, J = view(z[None])
        latest["J"] = J[0].T * np.hypot(z, box.unit)
        return r[0] if np.isfinite(J).all() else r[0] * np.nan

    limits = box.squash(box.low), box.squash(box.high)
    try:
        found = least_squares(
            residuals, box.squash(z), lambda _: latest["J"], limits, gtol=1e-14, max_nfev=100
        )
    except ValueError:  # SciPy's word for a start that cannot be solved
        return Pool(z[None], np.array([np.inf]))
    return Pool(box.unsquash(found.x)[None], np.array([2 * found.cost]))


def profile(
    problem: Problem, box: Box, known: np.ndarray, q: int, values: np.ndarray, rng: Generator
) -> Pool:
    """The best fit with parameter q pinned at each of `values`, given some `known` minima."""
    rough, n = View(problem, effort=2), len(values)

    def best_of(*starts: np.ndarray) -> np.ndarray:
        z = np.concatenate(starts)
        z[:, q] = np.tile(values, len(starts))
        z, loss = descend(rough, box, z, 8, 1e-3, pinned=q)
        return z.reshape(len(starts), n, -1)[loss.reshape(-1, n).argmin(axis=0), np.arange(n)]

    nearest = known[np.abs(values[:, None] - known[:, q]).argmin(axis=1)]
    z = best_of(nearest, box.draw(rng, n, 1), box.draw(rng, n, 1))
    for _ in progress(range(3), "profile"):  # a good fit spreads to its neighbours
        z = best_of(z, np.roll(z, 1, axis=0), np.roll(z, -1, axis=0))
    return descend(View(problem), box, z, 5, 1e-5, pinned=q)
