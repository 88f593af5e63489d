"""Where is the noise? The contest between least squares and the filter."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from nddekit.checks import require_known
from nddekit.errors import SolveError

from ..counts import CountNoise
from ..distributions import clipped
from ..likelihood import Likelihood, Note
from ..measurement import MeasurementNoise
from ..normal import NormalNoise
from ..search import Pool, converge
from ..segments import LONG_RECORD, PERHAPS_CHAOTIC, divergence, try_segments
from ..strategy import EXACT, MOSTLY_NOISE, Found, estimate
from ..wording import digits
from . import tuning
from .filtered import FilteredNoise
from .posing import obstacle, pose_filter, positive_states
from .ridges import steadied
from .telling import WHITE_LEVEL, patternless
from .tuning import EVIDENCE, PLAINLY_AMISS, Fitted

# Shorter records cannot tell one noise from another.
LEAST_SERIES = 15  # samples in the longest series
LEAST_SPARE = 25  # measurements beyond the number of parameters
MOST_REPEATS = 0.1  # the share of the rows that may be copies
LEAST_COUNT = 5  # the mean count at which a normal curve will do for Poisson's
GOOD_FIT = 0.03  # least squares that leave less of the variance have found the right valley
# Residuals that remember this many samples and this share of the record may be a drift. A fit
# absorbs the slowest part of a drift, so their own errors would be too small.
LONG_MEMORY, LONG_SHARE = 10, 1 / 25
# The lead in deviance that the filter needs, by the share of the variance in correlated residuals.
# The larger they are, the less a meter can be to blame, and the worse it is to miss process noise.
SHARES = (0.03, 0.1, 0.3)
LEADS = (EVIDENCE, 0, -10)
# Process noise in a driven plant looks just like a meter whose memory is the plant's own lag. That
# would be a coincidence, so a tie goes to the filter.
TIE = -5.0
NEW_VALLEY = 0.9  # a later round must get below this share of the loss to reopen the contest
IMPROVED = 0.99  # least squares are judged again if the filter leads them below this share
WIDE_RANGE = 0.6  # a standard deviation over the mean, at which values differ many times over
CHAOS_MARGIN = 1e-3  # the least process noise in one pace, over the variance of an innovation
# Chance in the events that are counted looks just like chance in counting them.
ALL_IN_DYNAMICS = (
    "All scatter beyond Poisson's was put down to the dynamics. If the counting itself is erratic, "
    "give likelihood='negative_binomial'."
)
ALL_IN_COUNTING = (
    "All scatter beyond Poisson's was put down to the counting. If the events themselves are "
    "erratic, as infections are, these intervals are too narrow: give likelihood='poisson'."
)
SHARED_SCATTER = (
    "The scatter beyond Poisson's was shared between the counting and steady noise in the "
    "dynamics. If that noise comes and goes, as in an outbreak, these intervals are too narrow: "
    "give likelihood='poisson'."
)


class Choice(NamedTuple):
    """A fit, remarks on its likelihood, and whether that can be trusted to give intervals."""

    found: Found
    remarks: list[Note]
    trusted: bool = True


class Plain(NamedTuple):
    """How well one solution and measurement noise, with or without a memory, explain a record."""

    deviance: float
    remembers: bool  # whether a fading memory explains the residuals better than white noise
    amiss: bool  # whether they have any pattern, as when they ring, or exceed Poisson's scatter
    slow: bool

    @property
    def doubtful(self) -> bool:
        return self.remembers or self.amiss


def estimate_with_noise(
    likelihood: MeasurementNoise,
    process_noise: bool | str | Iterable[str],
    rng: Generator,
    local: bool,
) -> Choice:
    """The fit under the likelihood that `process_noise` asks for."""
    setup = likelihood.setup
    states = setup.equation.states
    if isinstance(process_noise, str) and process_noise == "auto":
        return _automatic(likelihood, rng, local)
    if isinstance(process_noise, bool | np.bool_):
        names = list(states) if process_noise else []
    elif isinstance(process_noise, Iterable) and not isinstance(process_noise, dict):
        names = [process_noise] if isinstance(process_noise, str) else list(process_noise)
    else:
        raise TypeError(
            f"process_noise is {process_noise!r:.60}, but must be 'auto', True, False or names of "
            f"states, such as [{states[0]!r}]. The noise's size is fitted"
        )
    for name in names:
        require_known(name, states, "state for process_noise")
    if not names:
        return Choice(estimate(likelihood, rng, local, try_segments), [])
    if setup.segment is not None:
        raise ValueError("segment= is for least squares; leave it out, or set process_noise=False")
    if term := obstacle(setup):
        raise ValueError(
            f"process_noise needs a Kalman filter, which cannot take {term}; set "
            "process_noise=False, with segment= if the record drifts out of step"
        )

    contest = Contest(likelihood, sorted({states.index(name) for name in names}), local)
    found = contest.filtered(setup.box.start[None], rng)
    if not len(found.pool.z):
        raise SolveError(
            "no trial could be filtered: each blew up, or was not positive on a log scale. "
            "Check that nk.solve works at the starting values, and give bounds"
        )
    return _filtered(estimate(likelihood, rng, local, contest, Found(*found)), likelihood)


def _filtered(found: Found, plain: MeasurementNoise) -> Choice:
    """A filter's fit, with what it assumes of any counts."""
    found, remarks = steadied(found)
    if isinstance(plain, CountNoise):
        shared = Note(SHARED_SCATTER, "more of the scatter may be in the dynamics")
        remarks.append(shared if plain.overdispersed else Note(ALL_IN_DYNAMICS))
    return Choice(found, remarks)


def _automatic(likelihood: MeasurementNoise, rng: Generator, local: bool) -> Choice:
    setup = likelihood.setup
    if setup.segment is not None:
        return Choice(estimate(likelihood, rng, local), [])
    if _has_copies(likelihood):
        text = "Process noise was not looked for, as many rows are exact copies of others."
        return Choice(estimate(likelihood, rng, local, try_segments), [Note(text)])
    if reason := _untestable(likelihood):
        return _untested(estimate(likelihood, rng, local, try_segments), reason)

    contest = Contest(likelihood, list(range(len(setup.equation.states))), local)
    found = estimate(likelihood, rng, local, contest)
    if contest.judged == np.inf:  # the search was local, or a quick look saw only white noise
        advice = contest(found.likelihood, found.pool, False, 1, rng)
        if isinstance(advice, Found):
            found = estimate(likelihood, rng, local, contest, advice)
    if isinstance(found.likelihood, FilteredNoise):
        return _filtered(found, likelihood)
    if isinstance(found.likelihood, CountNoise) and found.likelihood.overdispersed:
        return Choice(found, [Note(ALL_IN_COUNTING, "the extra scatter may be in the dynamics")])
    if contest.failed:
        return _untested(found, "the Kalman filter could not follow this equation")
    text = "No process noise was found, so the fit follows one solution."
    if contest.judged < np.inf and _is_correlated(found):
        text = (
            "The data cannot tell process noise from measurement noise with a memory. The fit "
            "takes it for the second, and follows one solution; process_noise=True takes the first."
        )
    if isinstance(found.likelihood, NormalNoise) and not setup.absolute:
        sizes = found.likelihood.noise(found.pool.z[0]).items()
        listed = ", ".join(f"{name} = {digits(size, 2)}" for name, size in sizes)
        text += f" The measurement noise has {listed}."
    return Choice(found, [Note(text)])


def _untested(found: Found, reason: str) -> Choice:
    """A least-squares fit that no filter could challenge. Its intervals need white residuals."""
    likelihood, z = found.likelihood, found.pool.z[0]
    assert isinstance(likelihood, MeasurementNoise)
    if patternless(likelihood, z) > PLAINLY_AMISS or likelihood.misfit(z)[0] < EXACT:
        doubt = "the dynamics may be noisy, which was not tested" if _is_correlated(found) else ""
        return Choice(found, [Note(f"Process noise was not looked for, as {reason}.", doubt)])
    text = (
        "No intervals are given. The residuals are correlated, as noise in the dynamics would make "
        f"them, and that could not be fitted: {reason}. It can put the estimates and the bands far "
        "off. If only the measurements are noisy, process_noise=False gives the intervals."
    )
    clause = "there is no interval, as the dynamics may be noisy and the fit cannot allow for that"
    return Choice(found, [Note(text, clause)], trusted=False)


def _is_correlated(found: Found) -> bool:
    """Whether a least-squares fit leaves residuals with a memory."""
    likelihood, pool = found
    return isinstance(likelihood, MeasurementNoise) and likelihood.scatter(pool.z[0])[0].share > 0


def _has_copies(likelihood: MeasurementNoise) -> bool:
    """Whether many rows are repeated, which would say that there is no measurement noise."""
    records = likelihood.setup.records
    repeats = sum(np.sum((np.diff(r.t) == 0) & (np.diff(r.y, axis=0) == 0).any(1)) for r in records)
    return bool(repeats > MOST_REPEATS * likelihood.exact.count)


def _untestable(likelihood: MeasurementNoise) -> str | None:
    """Why process noise cannot be looked for, if it cannot."""
    setup = likelihood.setup
    counts = np.array([np.count_nonzero(record.weights, axis=0) for record in setup.records])
    if counts.max() < LEAST_SERIES or counts.sum() - len(setup.box.low) < LEAST_SPARE:
        return "the record is too short to show it"
    if term := obstacle(setup):
        return f"the Kalman filter cannot take {term}"
    if isinstance(likelihood, CountNoise) and likelihood.exact.measured.mean() < LEAST_COUNT:
        return "the counts are too small for the Kalman filter"
    return None


@dataclass
class Contest:
    """Looks at the early rounds of a least-squares search, and takes over if a filter is better."""

    plain: MeasurementNoise
    driven: list[int]
    local: bool
    judged: float = np.inf  # the least-squares loss at which the contest was last held
    searched: bool = False
    failed: bool = False  # whether no trial at all could be filtered

    def __call__(
        self, likelihood: Likelihood, pool: Pool, white: bool, effort: int, rng: Generator
    ) -> Found | np.ndarray:
        if not isinstance(likelihood, MeasurementNoise):  # the filter, within wider bounds
            return Found(likelihood, pool)
        nothing = pool.z[:0]
        left = pool.loss[0] / likelihood.exact.count
        if white or left < EXACT or self.searched or pool.loss[0] > NEW_VALLEY * self.judged:
            return nothing
        self.plain = likelihood
        self.judged = pool.loss[0]
        plain = self.judge(pool.z[0])
        if not plain.doubtful:
            return nothing

        starts = pool.z[:2]
        if left < GOOD_FIT and not plain.slow:  # a cheap look nearby may settle it
            near = self.nearby(replace(self.pose(next(self.logged())), pilot=0), starts[:1])
            needed = min(self.lead(plain, left), 0)
            if len(near.pool.z) and plain.deviance - self.deviance(near) < needed:
                return nothing
        self.searched = True
        found = self.filtered(np.vstack([starts, likelihood.setup.box.start]), rng)
        if not len(found.pool.z):
            self.failed = True
            return nothing

        # The filter's search may have found a valley that least squares had missed.
        leads = found.pool.z[:1, : starts.shape[1]]
        mended = converge(likelihood.exact, likelihood.setup.box, leads, steps=8)
        left = min(left, mended.loss[0] / likelihood.exact.count)
        if mended.loss[0] < IMPROVED * pool.loss[0]:
            plain = min(plain, self.judge(mended.z[0]), key=lambda rival: rival.deviance)
        if plain.doubtful and plain.deviance - self.deviance(found) > self.lead(plain, left):
            return Found(*found)
        return mended.z

    def lead(self, plain: Plain, left: float) -> float:
        """What the filter needs to win, if least squares have `left` this share of the variance."""
        if isinstance(self.plain, CountNoise) and plain.doubtful:
            return -np.inf  # a count's own scatter has no memory, and is of a known size
        if not plain.remembers:
            return EVIDENCE
        if left > MOSTLY_NOISE:
            return -np.inf
        lead = LEADS[-1] if plain.slow else float(np.interp(left, SHARES, LEADS))
        return min(lead, TIE) if self.plain.setup.equation.inputs else lead

    @property
    def robust(self) -> bool:
        return isinstance(self.plain, NormalNoise) and self.plain.distribution.robust

    @property
    def ranges_widely(self) -> bool:
        """Whether noise that multiplies would be very unlike noise that adds, for these data."""
        y = np.ma.masked_invalid(np.concatenate([record.y for record in self.plain.setup.records]))
        return bool(np.ma.any(y.std(axis=0) > WIDE_RANGE * y.mean(axis=0)))

    def judge(self, z: np.ndarray) -> Plain:
        """The best that measurement noise can do at the least-squares fit z."""
        likelihood = self.plain.retuned(z) or self.plain
        found, weights = likelihood.scatter(z)
        gaps = likelihood.exact.gaps
        gap = np.median(gaps[np.isfinite(gaps)])
        slow = found.memory > max(LONG_MEMORY * gap, LONG_SHARE * likelihood.setup.span)
        deviance = found.deviance - 2 * np.log(weights).sum() + likelihood.hidden
        amiss = patternless(likelihood, z) < WHITE_LEVEL
        if isinstance(likelihood, CountNoise):
            amiss |= likelihood.beyond_poisson(z)[1] < PLAINLY_AMISS
        return Plain(deviance, found.share > 0, amiss, bool(slow))

    def deviance(self, found: Fitted) -> float:
        """Σ (e² / S + log S) of a filter's best fit, to set against `judge`."""
        _, innovations, variances = found.likelihood.exact.outputs(found.pool.z[:1])[0]
        shocks = innovations / np.sqrt(variances)
        if not self.robust:
            return float(np.sum(shocks**2 + np.log(variances)))
        return float(np.sum(1 + np.log(variances * np.mean(clipped(shocks) ** 2))))

    def logged(self) -> Iterator[np.ndarray]:
        """The ways in which the noise may act: added to the states, or multiplying them.

        The likelier comes first, going by the scale that the user chose.
        """
        setup = self.plain.setup
        added = np.zeros(len(setup.equation.states), bool)
        multiplies = setup.scale.name != "linear" or isinstance(self.plain, CountNoise)
        if not multiplies:
            yield added
            if any(np.any(record.y < 0) for record in setup.records):
                return
        positive = positive_states(setup)
        if positive.any():
            yield positive
        if multiplies:
            yield added

    def pose(self, logged: np.ndarray) -> FilteredNoise:
        counts = None
        if isinstance(self.plain, CountNoise):
            counts = "negative_binomial" if self.plain.overdispersed else "poisson"
        return pose_filter(self.plain.setup, self.driven, logged, self.robust, counts)

    def with_margin(self, found: Fitted) -> Fitted:
        """With a little process noise at the least, if the system is chaotic.

        Without any, the filter would trust its linearisation and its steps far past their accuracy.
        """
        setup = self.plain.setup
        if setup.span < LONG_RECORD * setup.pace:
            return found
        rate = divergence(self.plain, found.best[: len(setup.box.low)])
        if not rate * setup.span > PERHAPS_CHAOTIC:
            return found
        share = found.pool.loss[0] / found.likelihood.exact.count
        floored = found.likelihood.with_least_process(CHAOS_MARGIN * share)
        tried = tuning.settle(floored, found.pool.z)
        return tried if len(tried.pool.z) else found

    def nearby(self, likelihood: FilteredNoise, z: np.ndarray) -> Fitted:
        """The filter's minima downhill from some trials of the model's own parameters."""
        starts = tuning.to_scale(likelihood, tuning.with_first_noise(likelihood, z))
        return tuning.settle(likelihood, starts)

    def filtered(self, starts: np.ndarray, rng: Generator) -> Fitted:
        """The best filter, with whatever kinds of noise the record calls for."""
        first, *others = self.logged()
        own = starts.shape[1]
        if self.local:
            found = self.nearby(self.pose(first), starts)
        else:
            found = tuning.search(self.pose(first), starts, rng)
        if not len(found.pool.z):
            return found
        for logged in others:
            leads = np.vstack([found.pool.z[:1, :own], starts[:1]])
            tried = self.nearby(self.pose(logged), leads)
            if logged.any() and self.ranges_widely and not self.local:
                afresh = tuning.search(tried.likelihood, leads, rng, efforts=(1,))
                tried = tried.joined(afresh.pool)
            found = tried if tried.gain(found) > EVIDENCE else found
        found = tuning.with_drifts(tuning.with_moving_past(found))
        found = found if self.local else tuning.swept(found)
        return tuning.on_whole_record(tuning.refined(self.with_margin(found)))
