"""When to cut a record into segments that each restart from the data (multiple shooting).

A short segment cannot drift out of step, so its loss has few minima. That lets a chaotic record be
fitted at all, and makes the segments' best fit a good start for any long record.
"""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from .likelihood import Likelihood, Query
from .search import Pool, search_round
from .strategy import Found, minima

LONG_RECORD = 30  # paces: anything shorter can be followed in one go
TRIAL_SEGMENT = 10  # paces
LONGEST_SEGMENT = 15  # paces
# How many times over an error must grow by the factor e, in the whole record, to call it chaotic.
SURELY_CHAOTIC, PERHAPS_CHAOTIC = 10, 5


def try_segments(
    likelihood: Likelihood, pool: Pool, white: bool, effort: int, rng: Generator
) -> Found | np.ndarray:
    """The fit in segments if the record is too chaotic to follow in one go, or else new starts."""
    setup = likelihood.setup
    pace = setup.pace
    z = pool.z[:1]
    if setup.segment is not None or setup.span < LONG_RECORD * pace or not setup.fully_measured:
        return z[:0]
    if not white:
        reach = min(setup.reach, 12 * pace * effort, setup.span / 5)
        trial = likelihood.on(replace(setup, reach=reach, segment=TRIAL_SEGMENT * pace))
        z = search_round(trial, setup.box, z, effort, rng).z[:3]
    if not len(z):
        return z
    rate = divergence(likelihood, z[0])
    if rate * setup.span < (SURELY_CHAOTIC if white else PERHAPS_CHAOTIC):
        return z

    reach = 1.25 * setup.farthest(z[:1])
    segment = max(min(1 / rate, LONGEST_SEGMENT * pace), reach)
    cut = likelihood.on(replace(setup, reach=reach, segment=segment))
    left = cut.misfit(z[0])[0] / likelihood.misfit(pool.z[0])[0]
    worthwhile = left < (0.8 if rate * setup.span > SURELY_CHAOTIC else 0.3)
    return minima(cut, z, rng) if white or worthwhile else z


def divergence(likelihood: Likelihood, z: np.ndarray) -> float:
    """The rate at which the solution's sensitivity to z grows, relative to the solution."""
    records = likelihood.setup.records
    longest = int(np.argmax([record.span for record in records]))
    record = records[longest]
    window = min(record.span, 500 * likelihood.setup.pace)
    times = np.linspace(record.t0, min(record.t0 + window, record.t[-1]), 1000)
    x, slopes, _ = likelihood.predict(z, Query(times, longest, True, record, None, False))
    peak = np.maximum.accumulate(np.abs(slopes * z[:, None]).max(axis=(1, 2)))
    peak /= np.maximum.accumulate(np.abs(x).max(axis=1)) + 1e-300
    # A limit cycle drifts in phase, which alone doubles the sensitivity when the time doubles.
    growth = peak[-1] / (2 * peak[len(peak) // 2] + 1e-300)
    return float(np.log(growth) / (window / 2)) if growth > 1 else 0.0
