"""How hard to search, when to widen the bounds, and which of the minima is the estimate."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from nddekit.errors import SolveError
from nddekit.progress import progress

from .bounds import roomier, widened
from .box import Box
from .change_points import change_points, scanned
from .likelihood import NEGLIGIBLE, RESOLUTION, Likelihood, LossFunction
from .search import CONVERGED, Pool, converge, polish, search_round, thin
from .shots import ROUGH_ROWS
from .spline import Spline

EFFORTS = (1, 2, 4, 8, 16)
KEPT = 24  # minima, from one round to the next
MOST_WIDENINGS = 3
MOST_RETUNINGS = 8
MOST_EXCHANGES = 6
ALIKE = 0.1  # parameters whose typical sizes differ by less than this share are of one kind
PLAUSIBLE = 6  # a rise of the loss, in variances of one measurement, that data seldom reject
EXACT = 1e-7  # a share of the data's variance that leaves nothing to explain
MOSTLY_NOISE = 0.5  # past this share, one solution is no account of the record at all
STALLED = 0.99  # a round that leaves this share of the loss has found nothing new
UNCHANGED = 0.999  # and wider bounds that leave this share have not helped
# A rough minimum is converged if its loss is within this factor of the best. The factor grows by
# FEW_DATA / (spare measurements), since few data reject little.
CONTENDING = 1.3
FEW_DATA = 20
MOST_CONTENDERS = 10
ROUGH_ERROR = 1e-3  # what the rough solver may add to the loss, for each measurement that it sees
UNSOLVED = (
    "no trial could be solved and compared with the data: each blew up, looked into the future, "
    "had no finite derivatives, or was not positive on a log scale. Check that nk.solve and its "
    "gradient work at the starting values, and give bounds around them"
)


class Found(NamedTuple):
    """The likelihood as it was finally posed, and its good minima with the best first."""

    likelihood: Likelihood
    pool: Pool


# Looks at the early rounds of a search: at the pool, whether its best fit leaves white noise, and
# the effort. It returns a finished fit under another likelihood, or more starts (S, Q).
Reconsider = Callable[[Likelihood, Pool, bool, int, Generator], Found | np.ndarray]


def estimate(
    likelihood: Likelihood,
    rng: Generator,
    local: bool,
    reconsider: Reconsider | None = None,
    first: Found | None = None,
) -> Found:
    """Search within the bounds, and again within wider ones if the estimate sits on ours.

    `first` takes the place of the first search, if that has been made.
    """
    starts = likelihood.setup.box.start[None]
    before = np.inf
    for attempt in range(1 + MOST_WIDENINGS):
        if first and not attempt:
            likelihood, pool = first
        elif local:
            pool = converge(likelihood.exact, likelihood.setup.box, starts[:1], steps=200).best()
        else:
            likelihood, pool = minima(likelihood, starts, rng, reconsider)
        if not len(pool.z):
            raise SolveError(UNSOLVED)
        improved = pool.loss[0] < UNCHANGED * before
        wider = widened(likelihood.setup, _plausible(likelihood, pool))
        if wider is None or not improved or attempt == MOST_WIDENINGS:
            break
        likelihood = likelihood.on(wider.reaching())
        starts = pool.z[:4]
        before = pool.loss[0]
    return conclude(likelihood, pool)


def minima(
    likelihood: Likelihood,
    starts: np.ndarray,
    rng: Generator,
    reconsider: Reconsider | None = None,
    efforts: tuple[int, ...] = EFFORTS,
    box: Box | None = None,
) -> Found:
    """Search with doubling effort, until only white noise is left or more effort finds no more."""
    box = box or likelihood.setup.box
    pool = Pool(starts[:0], np.zeros(0))
    for effort in progress(efforts, "searching"):
        before = pool.loss.min(initial=np.inf)
        rough = search_round(likelihood, box, starts, effort, rng)
        if not len(rough.z):
            continue
        fine = likelihood.accurate_near(rough.z[0])
        if effort == 1 and reconsider and _leaves_most(likelihood, rough.loss[0]):
            found = converge(fine, box, rough.z[:2], steps=5)  # it will hardly be the estimate
        else:
            found = converge(fine, box, contenders(likelihood, rough))
        pool = thin(pool.joined(found), box, KEPT)
        if not len(pool.z):
            continue
        subjects = any(p.experiment is not None and not p.measured for p in box.parameters)
        if subjects and (effort <= 2 or pool.loss[0] < STALLED * before):
            found = converge(fine, box, one_by_one(likelihood, box, pool.z[0], rng))
            pool = thin(pool.joined(found), box, KEPT)
        for q in change_points(likelihood.setup):
            found = converge(fine, box, scanned(fine, box, pool.z[0], q).z)
            pool = thin(pool.joined(found), box, KEPT)

        left, white = likelihood.misfit(pool.z[0])
        if reconsider and effort <= 2:
            advice = reconsider(likelihood, pool, white, effort, rng)
            if isinstance(advice, Found):
                return advice
            starts = np.concatenate([advice, starts])
        enough = _least_effort(left, white)
        stalled = pool.loss[0] > STALLED * before
        if left < EXACT or enough == 1 or (effort >= enough and stalled):
            break
    return Found(likelihood, pool)


def _leaves_most(likelihood: Likelihood, loss: float) -> bool:
    """Whether a rough loss is most of the variance. It covers at least the rows of one stretch."""
    if loss < MOSTLY_NOISE * min(likelihood.exact.count, ROUGH_ROWS):
        return False
    return loss > MOSTLY_NOISE * likelihood.objective(effort=1).count


def _least_effort(left: float, white: bool) -> int:
    """The effort after which to believe a fit that leaves this share of the data's variance."""
    if white and left < 0.03:
        return 1
    if white and left < 0.3:  # strong noise can hide a misfit, so it calls for a second look
        return 2
    return 4 if left < 0.1 else 8


def contenders(likelihood: Likelihood, rough: Pool) -> np.ndarray:
    """Those rough minima that might turn out to be the best, or its rivals."""
    count = likelihood.exact.count
    slack = CONTENDING + FEW_DATA / max(count - rough.z.shape[1], 1)
    if any(isinstance(stretch.history, Spline) for stretch in likelihood.setup.stretches):
        slack *= 2  # the rough loss took the noisy data for the history
    solver_error = ROUGH_ERROR * min(count, ROUGH_ROWS)
    close = rough.loss < slack * rough.loss[0] + solver_error
    return rough.z[close][:MOST_CONTENDERS]


def one_by_one(likelihood: Likelihood, box: Box, z: np.ndarray, rng: Generator) -> np.ndarray:
    """A start (1, Q) from a search of each experiment alone, with the shared parameters held at z.

    A joint search would need every subject to be lucky in the same draw.
    """
    free = likelihood.setup.parameters.free
    for experiment in sorted({p.experiment for p in free if p.experiment is not None}):
        own = np.array([p.experiment == experiment for p in free])
        alone = likelihood.on(replace(likelihood.setup, only=experiment))
        held = box.holding(np.flatnonzero(~own), z[~own])
        found = search_round(alone, held, z[None], 1, rng)
        z = found.z[0] if len(found.z) else z
    return z[None]


def conclude(likelihood: Likelihood, pool: Pool) -> Found:
    """Tune the noise to the best fit, choose the estimate, and converge on it."""
    for _ in range(MOST_RETUNINGS):
        tuned = likelihood.retuned(pool.z[0])
        if tuned is None:
            break
        likelihood = tuned
        pool = _descend_again(likelihood, pool)

    pool = _upright(likelihood, pool)
    pool = pool.joined(_exchanged(likelihood, pool)).best()
    roomy = roomier(likelihood.setup, _plausible(likelihood, pool))
    if roomy is not None:
        likelihood = likelihood.on(roomy.reaching())
        pool = _descend_again(likelihood, pool)

    pool = _estimate_first(likelihood.exact, likelihood.setup.box, pool)
    return Found(likelihood, pool.joined(_at_longest_delays(likelihood, pool)))


def _upright(likelihood: Likelihood, pool: Pool) -> Pool:
    """With the ends of each window in order. The other order is the same model, and no rival."""
    setup = likelihood.setup
    free = setup.parameters.free
    z = pool.z.copy()
    for q, r in permutations(range(len(free)) if setup.equation.window_ends else [], 2):
        ends = (free[q].symbol, free[r].symbol) in setup.equation.window_ends
        if ends and free[q].experiment == free[r].experiment:
            ordered = z.copy()
            ordered[:, [q, r]] = np.sort(z[:, [q, r]])
            z = np.where((setup.box.clip(ordered) == ordered).all(axis=1)[:, None], ordered, z)
    return Pool(z, pool.loss)


def _at_longest_delays(likelihood: Likelihood, pool: Pool) -> Pool:
    """The loss is flat in a delay that outlasts the record. See whether its bound fits as well."""
    box = likelihood.setup.box
    positions = np.arange(len(box.high))
    z = np.vstack(
        [pool.z[0], *(np.where(positions == q, box.high, pool.z[:3]) for q in box.delays)]
    )
    # A long delay often gives a wild solution, which only the rough solver soon gives up.
    z = contenders(likelihood, Pool(z, likelihood.objective(effort=2)(z, False).loss))[1:]
    if not len(z):
        return pool.best(0)
    return Pool(z, np.maximum(likelihood.exact(z, False).loss, pool.loss[0]))


def _exchanged(likelihood: Likelihood, pool: Pool) -> Pool:
    """The minima where two like parameters have changed places. They may lie beyond our bounds.

    When a state is hidden, the data often cannot tell which of two rates is the faster.
    """
    setup, best = likelihood.setup, pool.z[0]
    free = setup.parameters.free
    own = [q for q, p in enumerate(free) if not (p.nuisance or p.delay or p.measured)]
    pairs = [
        [q, r]
        for q, r in combinations([] if setup.fully_measured else own, 2)
        if free[q].experiment == free[r].experiment
        and np.isclose(free[q].typical, free[r].typical, rtol=ALIKE, atol=0)
    ]
    found = pool.best(0)
    for pair in pairs[:MOST_EXCHANGES]:
        z = best.copy()
        z[pair] = best[pair[::-1]]
        wide = likelihood.on(roomier(setup, z[None]) or setup)
        box = wide.setup.box
        if np.array_equal(box.clip(z), z):
            fine = wide.accurate_near(best)
            held = np.append(pair, box.delays)  # while the others make up for the exchange
            z = converge(fine, box.holding(held, z[held]), z[None], steps=40).z
            found = found.joined(converge(fine, box, z, steps=8))
    return found.take(found.loss <= _plausible_loss(likelihood, pool))


def _plausible_loss(likelihood: Likelihood, pool: Pool) -> float:
    spare = max(likelihood.exact.count - pool.z.shape[1], 1)
    return float(pool.loss[0] * (1 + PLAUSIBLE / spare))


def _plausible(likelihood: Likelihood, pool: Pool) -> np.ndarray:
    """The minima that the data are unlikely to reject."""
    return pool.z[pool.loss <= _plausible_loss(likelihood, pool)]


def _descend_again(likelihood: Likelihood, pool: Pool) -> Pool:
    fine = likelihood.accurate_near(pool.z[0])
    found = converge(fine, likelihood.setup.box, pool.z, steps=15).best()
    if not len(found.z):
        raise SolveError(UNSOLVED)
    return found


def _estimate_first(exact: LossFunction, box: Box, pool: Pool) -> Pool:
    """Among equals, as when the model has a symmetry, take the one nearest the user's start."""
    floor = exact.count * RESOLUTION**2
    tied = pool.loss <= pool.loss[0] * (1 + 3 * NEGLIGIBLE / exact.count) + floor
    distance = np.linalg.norm(box.squash(pool.z) - box.squash(box.start), axis=1)
    nearest = [i for i in np.argsort(distance).tolist() if tied[i]]
    finalists = list(dict.fromkeys([*nearest[:2], 0]))
    polished = polish(exact, box, pool.z[finalists])
    equal = polished.loss <= polished.loss.min() * (1 + 3 * CONVERGED / exact.count) + floor
    others = pool.take(np.delete(np.arange(len(pool.z)), finalists))
    return polished.take(np.argsort(~equal, kind="stable")).joined(others)
