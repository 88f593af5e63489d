"""Fitting a filter: find its minima, add the noises that the record asks for, refine its grid."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from nddekit.progress import progress

from ..search import Pool, descend, search_round, thin
from . import telling
from .filtered import FilteredNoise
from .givens import SPARE_NODES
from .posing import MOST_CUTS, MOST_PAST, measured_columns
from .sources import BASELINE, MEASUREMENT, MEMORY, OPENING, PROCESS, PUSH

EFFORTS = (1, 1, 2, 4)
FINALISTS = 5  # rough minima that are tried on the exact loss
# These are changes of the deviance, -2 log L. A 95% interval ends where it has risen by about 4.
CONTENDING = 25  # on the rough loss: such a minimum may yet turn out to be the best
RIVALLING = 15  # on the exact loss: such a minimum is kept
SETTLED = 0.02  # not worth another step
EVIDENCE = 6  # for a further kind of noise
MEMORY_EVIDENCE = 12  # more, as a fit makes a random walk look as if it forgot
SHIFTED = 0.1  # the estimate has moved by a third of a standard error
MOST_HALVINGS = 4
SIMPLE_RANGE = 10  # paces: one round of the search covers a delay whose bounds are this close
VALLEY = 0.1  # in the search coordinates: trials this close will descend to the same minimum
# Where a drift starts, as a share of an innovation's variance in each sample.
LASTING_START, FADING_START = 0.01, 1.0
DOUBTFUL = 0.1  # a p-value of the innovations' whiteness at which fading drifts are worth a try
NO_NOISE = 0.01  # measurement noise below this share of an innovation's variance counts as none
SHORT_DELAY = 1 / 3  # paces: a twentieth of a period
SEEN_SHARE = 0.1  # about its own mean, a random walk varies as it would in this share of its length
HEADROOM = 1.25  # the ring holds a delay this much longer than the estimate, for its interval
# A noisy past is rough, and nodes that are closer than this many standard errors of the delay
# pass that roughness on to the likelihood. Its intervals would then be too short.
ERRORS_PER_NODE = 3
FAST_RECORD = 10  # paces: a record that swings so often is not mostly drift
LARGEST_BASELINE = 0.3  # the share of such a record's variance that a baseline may account for
PUSHED_STATES = 3  # with more driven states than this, no drift is tried in their rates


class Fitted(NamedTuple):
    """A filter and its minima, the best first."""

    likelihood: FilteredNoise
    pool: Pool

    @property
    def best(self) -> np.ndarray:
        return self.pool.z[0]

    def gain(self, other: "Fitted") -> float:
        """How much lower the deviance is than in another fit."""
        losses = (fit.pool.loss.min(initial=np.inf) for fit in (other, self))
        with np.errstate(invalid="ignore"):
            return float(self.likelihood.exact.count * np.subtract(*map(np.log, losses)))


def settle(likelihood: FilteredNoise, z: np.ndarray, steps: int = 30) -> Fitted:
    """Descend from trials that may lack the last parameters, and keep the best and its rivals."""
    box, count = likelihood.setup.box, likelihood.exact.count
    z = np.hstack([z, np.tile(box.start[z.shape[1] :], (len(z), 1))])
    pool = descend(likelihood.exact, box, box.clip(z), steps, SETTLED / count).best()
    close = pool.loss <= pool.loss.min(initial=np.inf) * np.exp(RIVALLING / count)
    return Fitted(likelihood, pool.take(close))


def to_scale(likelihood: FilteredNoise, z: np.ndarray) -> np.ndarray:
    """The trials, with all variances multiplied so that the innovations have their stated size."""
    if likelihood.setup.absolute or likelihood.counts or not len(z):
        return z
    with np.errstate(all="ignore"):
        _, innovations, variances = likelihood.exact.outputs(z).swapaxes(0, 1)
        factor = np.nan_to_num(np.mean(innovations**2 / variances, axis=1), nan=1.0)
    symbols = {made.symbol for made in likelihood.sources if made.kind != MEMORY}
    variance = np.array([p.symbol in symbols for p in likelihood.setup.parameters.free])
    return np.where(variance, z * factor[:, None], z)


def with_first_noise(likelihood: FilteredNoise, z: np.ndarray) -> np.ndarray:
    """Trials of the model's own parameters, followed by the noise that a search starts from."""
    box = likelihood.setup.box
    own = sum(not p.nuisance for p in box.parameters)
    return box.clip(np.hstack([z[:, :own], np.tile(box.start[own:], (len(z), 1))]))


def search(
    likelihood: FilteredNoise,
    starts: np.ndarray,
    rng: Generator,
    efforts: tuple[int, ...] = EFFORTS,
) -> Fitted:
    """The global search. One round is enough for a simple model that leaves white innovations."""
    setup, box = likelihood.setup, likelihood.setup.box
    measured = np.array([p.measured for p in box.parameters])
    starts = np.where(measured, box.start, with_first_noise(likelihood, starts))
    held = np.flatnonzero([p.nuisance or p.measured for p in box.parameters])
    searched = box.holding(held, box.start[held])
    lag_range = np.sum((box.high - box.low)[box.delays]) / setup.pace
    simple = setup.fully_measured and len(box.delays) <= 1 and lag_range < SIMPLE_RANGE

    found = Fitted(likelihood, Pool(starts[:0], np.zeros(0)))
    for effort in progress(efforts, "searching"):
        rough = search_round(likelihood, searched, starts, effort, rng)
        rows = likelihood.objective(effort=effort).count
        close = rough.loss < rough.loss.min(initial=np.inf) * np.exp(CONTENDING / rows)
        z = _apart(likelihood, rough.z[close], found.pool.z)[:FINALISTS]
        before = found
        pool = found.pool.joined(settle(likelihood, to_scale(likelihood, z)).pool)
        found = Fitted(likelihood, pool.best())
        if not len(pool.z):
            continue
        if (simple and likelihood.misfit(found.best)[1]) or found.gain(before) < 1:
            break
    return Fitted(likelihood, thin(found.pool, box, FINALISTS))


def searched_again(found: Fitted, rng: Generator) -> Fitted:
    """With one more round of the search, under the noise that has now been found."""
    likelihood = found.likelihood.centred(found.best)
    more = search(likelihood, found.pool.z[:1], rng, efforts=(2,))
    return Fitted(likelihood, found.pool.joined(more.pool).best())


def _apart(likelihood: FilteredNoise, z: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Those trials that do not lie in the same valley as a better or a known one."""
    box = likelihood.setup.box
    own = [not (p.nuisance or p.measured) for p in box.parameters]
    kept = list(known)
    for trial in z:
        if all(
            abs(box.squash(trial) - box.squash(other))[own].max(initial=0) > VALLEY
            for other in kept
        ):
            kept.append(trial)
    return np.reshape(kept[len(known) :], (-1, z.shape[1]))


def with_moving_past(found: Fitted) -> Fitted:
    """With an unseen past that is like the record, unless the system clearly began at rest.

    A constant in its place costs a long delay more than a short one, and so favours short ones.
    """
    likelihood = found.likelihood
    if all(made.kind != OPENING for made in likelihood.sources):
        return found
    moving = replace(likelihood, scales=replace(likelihood.scales, moving=True))
    tried = settle(moving, found.pool.z)
    return tried if tried.gain(found) > -EVIDENCE else found


def with_drifts(found: Fitted) -> Fitted:
    """With random walks in the rates and the baselines, if the record calls for them."""
    for baselines in [False] if found.likelihood.counts else [True, False]:
        tried = _drifting(found, baselines)
        if _baselines_are_modest(tried):
            return _with_rivals(tried, found) if tried is not found else found
    return found


def _drifting(found: Fitted, baselines: bool) -> Fitted:
    """The best of no drifts, drifts that last, and drifts that forget."""
    likelihood = found.likelihood
    setup, samples_per_pace = likelihood.setup, likelihood.setup.pace / likelihood.scales.gap
    driven = [made.which for made in likelihood.sources if made.kind == PROCESS]

    def adding_drifts(strength: float) -> FilteredNoise:
        """Each starts at this share of an innovation's variance in each sample."""
        start = strength * samples_per_pace * found.pool.loss[0] / likelihood.exact.count
        drifting = likelihood
        for state in driven if len(driven) <= PUSHED_STATES else ():
            drifting = drifting.adding(PUSH, state, start)
        for column in measured_columns(setup) if baselines else ():
            drifting = drifting.adding(BASELINE, column, start)
        return drifting

    lasting = settle(adding_drifts(LASTING_START), found.pool.z[:1])
    evident = lasting.gain(found) > EVIDENCE
    # A drift can pass for the slow answer to an input, so there it is never ruled out.
    best = lasting if evident or (setup.equation.inputs and len(lasting.pool.z)) else found
    smooth = _is_smooth(found)
    if evident or smooth or telling.whiteness(best.likelihood.shocks(best.best)) < DOUBTFUL:
        forgetting = adding_drifts(FADING_START).adding(MEMORY, 0, samples_per_pace / 2)
        starts = found.pool.z[:1]
        if smooth:  # a short delay may be standing in for that smoothness, so try longer ones too
            starts = np.vstack([starts, _with_longer_delays(found)])
        fading = settle(forgetting, starts)
        needed = EVIDENCE if best is found else MEMORY_EVIDENCE
        best = fading if fading.gain(best) > needed else best
    return best


def _is_smooth(found: Fitted) -> bool:
    """Whether white process noise is too rough for the record, as it is for monthly means.

    The fit then finds no measurement noise, which could only make it rougher, or else a delay
    that is far shorter than the record's swings, whose only effect is to smooth it.
    """
    symbols = {made.symbol for made in found.likelihood.sources if made.kind == MEASUREMENT}
    setup = found.likelihood.setup
    own = [p.symbol in symbols for p in setup.parameters.free]
    share = found.pool.loss[0] / found.likelihood.exact.count
    short = (
        bool(setup.equation.lowered.lags)
        and setup.farthest(found.pool.z[:1]) < SHORT_DELAY * setup.pace
    )
    return short or bool(np.any(found.best[own] < NO_NOISE * share))


def _with_longer_delays(found: Fitted) -> np.ndarray:
    """The rivals, and the best fit with its delays a pace longer."""
    setup = found.likelihood.setup
    longer = found.best + setup.pace * np.array([p.lag for p in setup.parameters.free])
    return np.vstack([found.pool.z[1:3], longer])


def _baselines_are_modest(found: Fitted) -> bool:
    """A baseline as lively as the record has taken the equation's place, and is no drift."""
    likelihood, setup = found.likelihood, found.likelihood.setup
    if setup.span < FAST_RECORD * setup.pace:
        return True
    sizes = likelihood.noise(found.best)
    # The time over which its variance builds up, as seen within the record.
    time = min(sizes.get(MEMORY, np.inf) / 2, SEEN_SHARE * setup.span)
    return all(
        sizes[made.name] ** 2 * time < LARGEST_BASELINE * made.unit * setup.pace
        for made in likelihood.sources
        if made.kind == BASELINE
    )


def _with_rivals(better: Fitted, before: Fitted) -> Fitted:
    """A fit under a richer filter, with the earlier fit's other minima carried over."""
    rivals = settle(better.likelihood, before.pool.z[1:]).pool
    return Fitted(better.likelihood, better.pool.joined(rivals).best())


def refined(found: Fitted) -> Fitted:
    """With the step and the nodes' spacing halved until that no longer moves the estimate."""
    for _ in range(MOST_HALVINGS):
        likelihood, z = found.likelihood, found.best
        setup, grid = likelihood.setup, likelihood.grid
        errors = likelihood.errors(z).stderr
        lags = [q for q, p in enumerate(setup.parameters.free) if p.lag]
        nodes = MOST_PAST // len(setup.equation.states)
        reach = HEADROOM * setup.farthest(z[None])
        # A delay that is clearly there must span a few nodes, however loosely it is known.
        clear = z[lags] > ERRORS_PER_NODE * errors[lags]
        resolved = np.where(clear, z[lags] / 4, np.inf)
        closest = max(
            min(np.minimum(ERRORS_PER_NODE * errors[lags], resolved), default=0),
            reach / (nodes - SPARE_NODES),
        )
        spacing = grid.spacing / 2 if grid.spacing / 2 >= closest else grid.spacing
        step = grid.step / 2
        needed = int(reach / spacing) + SPARE_NODES
        grid = grid._replace(
            step=step,
            least_step=step / MOST_CUTS,
            spacing=spacing,
            most_nodes=max(grid.most_nodes, min(needed, nodes)),
        )
        finer = replace(likelihood, grid=grid)
        if not _shift(finer, z) > SHIFTED:
            break
        tried = settle(finer, found.pool.z)
        if not len(tried.pool.z):
            break
        found = tried
    return found


def _shift(likelihood: FilteredNoise, z: np.ndarray) -> float:
    """The fall in deviance that one step from z promises, in the model's own parameters."""
    box = likelihood.setup.box
    own = np.array([not p.nuisance for p in box.parameters]) & ~box.touched(z).any(axis=0)
    loss, slope, curvature = (part[0] for part in likelihood.exact(z[None]))
    if not np.isfinite(loss):
        return np.nan
    stride = box.stride(z)[own]
    slope = slope[own] * stride
    curvature = curvature[own][:, own] * np.outer(stride, stride)
    # A direction that the data hardly see counts for nothing, however far it would move.
    move = np.linalg.solve(curvature + loss / likelihood.exact.count * np.eye(len(slope)), slope)
    return float(slope @ move * likelihood.exact.count / loss)
