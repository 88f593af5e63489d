"""From residuals to error bars that survive correlated noise.

Least squares gives the covariance (JᵀJ)⁻¹ JᵀΣJ (JᵀJ)⁻¹, where Σ is that of the noise. We model
the noise as a white part plus a part whose correlation decays as exp(-Δt / memory). A short record
says little about the memory, and a fit makes it look shorter than it is, because the parameters
absorb slow errors. So each candidate Σ on a grid is weighted by its restricted likelihood, which
allows for that, and the disagreement between the candidates lowers the degrees of freedom.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.linalg.lapack import dptsv
from scipy.special import softmax

from .likelihood import RESOLUTION, Errors, decompose

# Prior weight of each share of the variance that has memory. The rest goes to white noise.
SHARES = {1.0: 0.2, 0.8: 0.02, 0.5: 0.01, 0.2: 0.005}
MEMORIES = 14  # candidates, from half a sampling step to a sixth of the record
# Fewer spare measurements than this cannot show the noise's form, and get the textbook F test.
LEAST_TO_JUDGE = 12
GROWING_SHARES = np.array([0, 0.3, 0.6, 0.8, 0.9, 0.97, 0.99])  # of the variance
GROWTH_EVIDENCE = 8  # the fall in deviance at which noise is taken to grow with the signal


@dataclass(frozen=True)
class Assessment:
    """The noise of m weighted residuals, and what it does to the estimates."""

    errors: Errors
    sd: np.ndarray  # (m,), of each measurement
    shocks: np.ndarray | None = None  # what was new in each residual, standardised; None if normal
    share: float = 0.0  # of the variance, in the part that has memory
    memory: float = 0.0
    links: np.ndarray | tuple[()] = ()  # (m - 1,), correlation of successive values of that part
    # Σ (e² / S + log S) under the likeliest noise. Process noise must do better to be believed.
    deviance: float = np.nan

    @classmethod
    def of_known_noise(cls, J: np.ndarray, sd: float, freedom: float) -> "Assessment":
        """For independent noise of one size."""
        return cls(Errors.of_independent_noise(J, sd**2, freedom), np.full(len(J), sd))

    def draw(self, rng: Generator, count: int) -> np.ndarray:
        """Noise of the same kind, of shape (count, m)."""
        shape = (2, len(self.sd), count)
        slow, white = (
            rng.normal(size=shape) if self.shocks is None else rng.choice(self.shocks, shape)
        )
        for i, link in enumerate(self.links):
            slow[i + 1] = link * slow[i] + np.sqrt(1 - link**2) * slow[i + 1]
        return self.sd * (np.sqrt(self.share) * slow + np.sqrt(1 - self.share) * white).T


class _Candidate(NamedTuple):
    """One correlation matrix R of the noise, as far as the estimate depends on it."""

    share: float
    memory: float
    prior: float
    gram: np.ndarray  # Xᵀ R⁻¹ X, where X holds the parameters' directions and then the residuals
    middle: np.ndarray  # Uᵀ R U, the middle of the sandwich
    log_determinant: float


def assess(
    r: np.ndarray, J: np.ndarray, gaps: np.ndarray, size: np.ndarray, spent: int
) -> Assessment:
    """Estimate the noise and the covariance of the parameters.

    Parameters
    ----------
    r, J : (m,) and (m, Q)
        Residuals and their Jacobian, series after series, each in order of time.
    gaps : (m - 1,)
        Time from each residual to the next, infinite between series.
    size : (m,)
        Size of the fitted signal, in case the noise grows with it.
    spent : int
        Further values that were fitted, beyond the Q parameters.
    """
    U, inverse, blind = decompose(J)
    rank = U.shape[1]
    spare = len(r) - rank - spent
    if spare < LEAST_TO_JUDGE:
        spare = len(r) - J.shape[1] - spent
        sd = max(np.sqrt(r @ r / max(spare, 1)), RESOLUTION)
        return Assessment.of_known_noise(J, sd, spare)

    shape = _growth(r, size)
    X = np.column_stack([np.linalg.qr(U / shape[:, None])[0], r / shape])
    apart = gaps[np.isfinite(gaps) & (gaps > 0)]
    step = np.median(apart) if len(apart) else 1.0
    gaps = np.maximum(gaps, 1e-3 * step)  # repeated times would make R singular
    memories = step * np.geomspace(0.5, max(len(apart) / 6, 1), MEMORIES)
    candidates = list(_candidates(X, U * shape[:, None], gaps, memories))

    # Restricted likelihood: what is left of the residuals once the parameters have taken theirs.
    grams = np.array([candidate.gram for candidate in candidates])
    information, overlap = grams[:, :-1, :-1], grams[:, :-1, -1:]
    absorbed = (overlap.mT @ np.linalg.solve(information, overlap))[:, 0, 0]
    variances = np.maximum((grams[:, -1, -1] - absorbed) / spare, RESOLUTION**2)
    deviance = (len(r) - rank) * np.log(variances) + np.linalg.slogdet(information)[1]
    deviance += [candidate.log_determinant for candidate in candidates]
    weights = softmax(np.log([candidate.prior for candidate in candidates]) - deviance / 2)

    middles = np.array([candidate.middle for candidate in candidates])
    sandwiches = inverse @ (variances[:, None, None] * middles) @ inverse.T
    covariance, disagreement = _average(sandwiches, weights)
    best = 0 if weights[0] > 0.5 else 1 + int(np.argmax(weights[1:]))
    # The logarithm of a variance with f degrees of freedom has the variance 2 / f. The candidates'
    # disagreement adds to that, which is the same as having fewer degrees of freedom.
    freedom = 2 / (2 / spare + disagreement)
    errors = Errors(covariance, inverse @ inverse.T, blind, freedom, variances[best])

    share, memory = candidates[best].share, candidates[best].memory
    links = np.exp(-gaps / (memory or step))
    shocks = _shocks(X[:, -1], share * links)
    sd = np.sqrt(variances[best]) * shape
    fits = len(r) * (1 + np.log(variances * spare / len(r))) + 2 * np.log(shape).sum()
    least = float(np.min(fits + [candidate.log_determinant for candidate in candidates]))
    return Assessment(errors, sd, shocks, share, memory, links if share else (), least)


def _candidates(
    X: np.ndarray, U: np.ndarray, gaps: np.ndarray, memories: np.ndarray
) -> Iterator[_Candidate]:
    """White noise first. A slow part's correlation has a tridiagonal inverse, so all is O(m)."""
    white = U.T @ U
    yield _Candidate(0.0, 0.0, 1 - sum(SHARES.values()), X.T @ X, white, 0.0)
    priors = memories**-0.5 / np.sum(memories**-0.5)  # close to Jeffreys' prior
    for memory, prior in zip(memories, priors, strict=True):
        link = np.exp(-gaps / memory)
        off = -link / (1 - link**2)
        diagonal = 1 - np.append(link * off, 0) - np.append(0, link * off)
        PX = diagonal[:, None] * X  # P is that inverse
        PX[1:] += off[:, None] * X[:-1]
        PX[:-1] += off[:, None] * X[1:]
        slow = U.T @ dptsv(diagonal, off, U)[2]
        slow_determinant = np.log1p(-(link**2)).sum()
        for share, weight in SHARES.items():
            # R = share P⁻¹ + (1 - share) I, and so R⁻¹ = (share I + (1 - share) P)⁻¹ P.
            pivots, _, solved, _ = dptsv(share + (1 - share) * diagonal, (1 - share) * off, PX)
            middle = share * slow + (1 - share) * white
            log_determinant = slow_determinant + np.log(pivots).sum()
            yield _Candidate(share, memory, weight * prior, X.T @ solved, middle, log_determinant)


def _average(covariances: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A covariance with the geometric mean of each variance, and the variance of its logarithm."""
    logs = np.log(np.diagonal(covariances, axis1=1, axis2=2) + 1e-300)
    centre = weights @ logs
    mean = np.tensordot(weights, covariances, 1)
    shrink = np.sqrt(np.exp(centre) / (np.diag(mean) + 1e-300))
    return mean * np.outer(shrink, shrink), weights @ (logs - centre) ** 2


def _shocks(r: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """The part of each residual that the one before does not predict, standardised."""
    carried = np.append(0, correlation)
    shocks = (r - carried * np.roll(r, 1)) / np.sqrt(1 - carried**2)
    return (shocks - shocks.mean()) / (shocks.std() or 1)


def _growth(r: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Relative noise level of each residual: even, unless it clearly grows with the signal."""
    shares = GROWING_SHARES[:, None]
    variances = 1 - shares + shares * size**2 / (np.mean(size**2) + 1e-300)
    level = np.mean(r**2 / variances, axis=1) + RESOLUTION**2
    deviance = len(r) * np.log(level) + np.log(variances).sum(axis=1)
    return np.sqrt(variances[np.argmin(deviance + GROWTH_EVIDENCE * (GROWING_SHARES > 0))])
