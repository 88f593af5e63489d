"""How hard to search, when to widen the bounds, and when to cut a record into segments."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from nddekit.errors import SolveError
from nddekit.progress import progress

from .box import Box
from .history import Spline
from .noise import RESOLUTION
from .problem import LOSSES, Problem
from .residuals import View
from .search import Pool, descend, explore, polish, thin, total


def estimate(problem: Problem, box: Box, rng: Generator, local: bool) -> tuple[Problem, Pool]:
    """The problem as it was finally posed, and its good minima with the estimate first."""
    starts, before = box.start[None], np.inf
    for attempt in range(4):
        if problem.reach == 0 or problem.segment is None:
            problem = replace(problem, reach=problem.farthest(box.low, box.high))
        if local:
            pool = polish(View(problem), box, starts[0]).best()
        else:
            problem, pool = minima(problem, box, starts, rng, may_cut=True)
        if not len(pool.z):
            raise SolveError(
                "no trial could be solved and compared with the data: each blew up, was too stiff, "
                "looked into the future, or was not positive on a log scale. Check that nk.solve "
                "works at the starting values, and give bounds around them"
            )
        if attempt == 3 or pool.loss[0] > 0.999 * before or not box.widen(pool.z[0]):
            break
        starts, before = pool.z[:4], pool.loss[0]
    for _ in range(2 if problem.gains.size > 1 or problem.loss in LOSSES else 0):
        problem = reweigh(problem, pool.z[0])
        pool = descend(View(problem), box, pool.z, 15, 1e-6).best()

    # Among equals, as when the model has a symmetry, take the one nearest the user's start.
    view = View(problem)
    equal = pool.loss <= pool.loss[0] * (1 + 1e-5) + view.ends[-1] * RESOLUTION**2
    distance = np.linalg.norm(box.squash(pool.z) - box.squash(box.start), axis=1)
    first = np.argmin(np.where(equal, distance, np.inf))
    order = np.append(first, np.delete(np.arange(len(pool.z)), first))
    pool, best = Pool(pool.z[order], pool.loss[order]), polish(view, box, pool.z[first])
    if best.loss[0] <= pool.loss[0]:
        pool.z[0], pool.loss[0] = best.z[0], best.loss[0]
    # The loss is flat in a delay that outlasts the record. See whether the bound fits as well.
    edges = np.tile(pool.z[:3], (len(box.delays), 1, 1))
    edges[np.arange(len(box.delays)), :, box.delays] = box.high[box.delays, None]
    if len(edges := edges.reshape(-1, len(box.low))):
        loss = np.maximum(total(view(edges, False)[0]), pool.loss[0])
        pool = Pool(np.concatenate([pool.z, edges]), np.append(pool.loss, loss))
    return problem, pool


def minima(
    problem: Problem,
    box: Box,
    starts: np.ndarray,
    rng: Generator,
    may_cut: bool = False,
    efforts: tuple[int, ...] = (1, 2, 4, 8, 16),
) -> tuple[Problem, Pool]:
    """Search with doubling effort, until only white noise is left or more effort finds no more."""
    view, pool = View(problem), Pool(starts[:0], np.zeros(0))
    for effort in progress(efforts, "searching"):
        before = pool.loss.min(initial=np.inf)
        found = finish(view, box, explore(problem, box, starts, effort, rng))
        parts = [pool, found]
        if len(pool.z):  # corners of an input, and misfit, put small dents in a valley's floor
            nearby = box.squash(pool.z[0]) + rng.normal(0, 0.03, (4, len(box.low)))
            parts.append(descend(view, box, box.unsquash(nearby), 10, 1e-6))
        pool = thin(Pool(*map(np.concatenate, zip(*parts, strict=True))), box, 24, rng)
        if not len(pool.z):
            continue
        left, white = verdict(view, pool.z[0])
        if may_cut and problem.segment is None and effort <= 2:
            cut, z = segmented(problem, box, pool, white, effort, rng)
            if cut is not None:
                return minima(cut, box, z, rng)
            starts = np.concatenate([z, starts])
        # Strong noise can hide a misfit, and so calls for a second look even if it is white.
        enough = (1 if left < 0.03 else 2) if white and left < 0.3 else (4 if left < 0.1 else 8)
        if left < 1e-7 or (effort >= enough and (enough == 1 or pool.loss[0] > 0.99 * before)):
            break
    return problem, pool


def finish(view: View, box: Box, rough: Pool) -> Pool:
    """Converge on the exact loss from those rough minima that might be the best, or its rivals."""
    if not len(rough.z):
        return rough
    m = view.ends[-1]
    slack = 1.3 + 20 / max(m - rough.z.shape[1], 1)
    if any(isinstance(shot.history, Spline) for shot in view.shots):
        slack *= 2  # the rough loss took the noisy data for the history
    close = rough.loss < slack * rough.loss[0] + 1e-3 * min(m, 400)
    return descend(view, box, rough.z[close][:10], 25, 1e-6)


def verdict(view: View, z: np.ndarray) -> tuple[float, bool]:
    """The share of the data's variance that z leaves unexplained, and whether that looks white."""
    r = view(z[None], False)[0][0]
    if view.problem.loss in LOSSES:
        r = np.clip(r, *np.median(abs(r)) * np.array([-4, 4]))
    linked = np.isfinite(view.gaps)
    white = len(r) >= 30 and r[1:] @ (linked * r[:-1]) < 2 * (r @ r) / np.sqrt(len(r))
    return float(np.mean(r**2)), bool(white)


def segmented(
    problem: Problem, box: Box, pool: Pool, white: bool, effort: int, rng: Generator
) -> tuple[Problem | None, np.ndarray]:
    """The problem in segments if the record is too chaotic to follow in one go, and new starts.

    A short segment that starts from the data cannot drift out of step, so its loss has few
    minima. That makes its best fit a good start for any long record.
    """
    pace, view, z = problem.pace, View(problem), pool.z[:1]
    states = range(len(problem.equation.states))
    if problem.span < 30 * pace or not all(i in problem.observer.direct for i in states):
        return None, z[:0]
    if any(np.isnan(record.y).all(axis=0).any() for record in problem.records):
        return None, z[:0]
    if not white:
        reach = min(problem.reach, 12 * pace * effort, problem.span / 5)
        z = explore(replace(problem, reach=reach, segment=10 * pace), box, z, effort, rng).z[:3]
    if not len(z) or (rate := divergence(view, z[0])) * problem.span < (10 if white else 5):
        return None, z
    reach = 1.25 * problem.farthest(z[0])
    cut = replace(problem, reach=reach, segment=max(min(1 / rate, 15 * pace), reach))
    gain = verdict(View(cut), z[0])[0] / verdict(view, pool.z[0])[0]
    return (cut if white or gain < (0.8 if rate * problem.span > 10 else 0.3) else None), z


def divergence(view: View, z: np.ndarray) -> float:
    """The rate at which the solution's sensitivity to z grows, relative to the solution."""
    shot = max(view.shots, key=lambda shot: shot.record.t[-1] - shot.record.t0)
    t0, pace = shot.record.t0, view.problem.pace
    window = min(shot.record.t[-1] - t0, 500 * pace)
    x, dx, _ = shot.trace(z, t0 + np.linspace(0, window, 1000), True)
    peak = np.maximum.accumulate(np.abs(dx * z[:, None]).max(axis=(1, 2)))
    peak /= np.maximum.accumulate(np.abs(x).max(axis=1)) + 1e-300
    # A limit cycle drifts in phase, which alone doubles the sensitivity when the time doubles.
    growth = peak[-1] / (2 * peak[500] + 1e-300)
    return float(np.log(growth) / (window / 2)) if growth > 1 else 0.0


def reweigh(problem: Problem, z: np.ndarray) -> Problem:
    """Weigh each series by its own scatter about the fit, and set a robust loss's cutoff."""
    view = View(problem)
    r, gains = view.raw(z[None], False)[0, 0], problem.gains.copy()

    def scatter(r: np.ndarray) -> float:
        robust = problem.loss in LOSSES
        return max(1.4826 * np.median(abs(r)) if robust else np.sqrt(np.mean(r**2)), RESOLUTION)

    common = scatter(r)
    for series in np.unique(view.series) if problem.balance else ():
        if (members := view.series == series).sum() >= 8 + len(z):
            gain = np.clip(common / scatter(r[members]), 1e-2, 1e2)
            gains.flat[series] *= gain
            r[members] *= gain
    cutoff = LOSSES[problem.loss][2] * scatter(r) if problem.loss in LOSSES else problem.cutoff
    return replace(problem, gains=gains, cutoff=cutoff)
