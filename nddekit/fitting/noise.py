"""From residuals to error bars that survive correlated noise.

Least squares gives the covariance (JᵀJ)⁻¹ JᵀΣJ (JᵀJ)⁻¹, where Σ is that of the noise. We model
the noise as a white part plus a part whose correlation decays as exp(-Δt / memory). A short record
says little about the memory, and a fit makes it look shorter than it is, because the parameters
absorb slow errors. So each candidate Σ on a grid is weighted by its restricted likelihood, which
allows for that, and the disagreement between the candidates lowers the degrees of freedom.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dptsv
from scipy.special import softmax, stdtrit

# Prior weight of each share of the variance that has memory. The rest goes to white noise.
SHARES = {1.0: 0.2, 0.8: 0.02, 0.5: 0.01, 0.2: 0.005}
RESOLUTION = 1e-6  # no noise is taken to be smaller than this, relative to the data's spread


@dataclass(frozen=True)
class Noise:
    """The noise that the residuals suggest, and what it does to Q estimates."""

    covariance: np.ndarray  # (Q, Q), leaving out directions that the data do not see
    blind: np.ndarray  # (Q,), whether a parameter moves along such a direction
    freedom: np.ndarray  # (Q,), degrees of freedom of each variance
    rise: np.ndarray  # (Q,), growth of the sum of squares at one standard error
    sd: np.ndarray  # (m,), of each measurement
    links: np.ndarray  # (m - 1,), correlation of successive values of the part with memory
    shocks: np.ndarray  # what was new in each residual, standardised
    share: float  # of the variance, in that part
    memory: float

    def quantile(self, level: float) -> np.ndarray:
        """How many standard errors an interval reaches to each side, for each parameter."""
        if not 0 < level < 1:
            raise ValueError(f"level is {level}, but must lie between 0 and 1, such as 0.95")
        return stdtrit(self.freedom, (1 + level) / 2)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Noise of the same kind, from resampled shocks, of shape (count, m)."""
        slow, white = rng.choice(self.shocks, (2, len(self.sd), count))
        for i, link in enumerate(self.links if self.share else ()):
            slow[i + 1] = link * slow[i] + np.sqrt(1 - link**2) * slow[i + 1]
        return self.sd * (np.sqrt(self.share) * slow + np.sqrt(1 - self.share) * white).T


def assess(r: np.ndarray, J: np.ndarray, gaps: np.ndarray, size: np.ndarray, spent: int) -> Noise:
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
    norms = np.linalg.norm(J, axis=0)
    norms[norms == 0] = 1
    U, S, Vt = np.linalg.svd(J / norms, full_matrices=False)
    seen = S[0] * 1e-7 < S
    U, inverse = U[:, seen], Vt[seen].T / S[seen] / norms[:, None]
    spare = len(r) - U.shape[1] - spent
    freedom = max(spare, 1)
    shape = _growth(r, size)
    X = np.column_stack([np.linalg.qr(U / shape[:, None])[0], r / shape])
    U = U * shape[:, None]

    apart = gaps[np.isfinite(gaps) & (gaps > 0)]
    step = np.median(apart) if len(apart) else 1.0
    gaps = np.maximum(gaps, 1e-3 * step)
    memories = np.geomspace(0.5, max(len(apart) / 6, 1), 14)
    priors = memories**-0.5 / np.sum(memories**-0.5)  # close to Jeffreys' prior
    kinds = [(0.0, 0.0, 1 - sum(SHARES.values()))]
    grams, meats, logdets = [X.T @ X], [U.T @ U], [0.0]
    for memory, prior in zip(memories * step, priors, strict=True) if freedom > 3 else ():
        # The inverse P of the correlation matrix is tridiagonal, so all of this costs O(m).
        link = np.exp(-gaps / memory)
        off = -link / (1 - link**2)
        diagonal = 1 - np.append(link * off, 0) - np.append(0, link * off)
        PX = diagonal[:, None] * X
        PX[1:] += off[:, None] * X[:-1]
        PX[:-1] += off[:, None] * X[1:]
        slow, logdet = U.T @ dptsv(diagonal, off, U)[2], np.log1p(-(link**2)).sum()
        for share, weight in SHARES.items():
            pivots, _, solved, _ = dptsv(share + (1 - share) * diagonal, (1 - share) * off, PX)
            kinds.append((share, memory, weight * prior))
            grams.append(X.T @ solved)
            meats.append(share * slow + (1 - share) * meats[0])
            logdets.append(logdet + np.log(pivots).sum())

    G = np.array(grams)
    absorbed = G[:, -1:, :-1] @ np.linalg.solve(G[:, :-1, :-1], G[:, :-1, -1:])
    variances = np.maximum((G[:, -1, -1] - absorbed[:, 0, 0]) / freedom, RESOLUTION**2)
    deviance = (len(r) - U.shape[1]) * np.log(variances) + logdets
    deviance += np.linalg.slogdet(G[:, :-1, :-1])[1]
    weights = softmax(np.log([kind[2] for kind in kinds]) - deviance / 2)
    candidates = inverse @ (variances[:, None, None] * np.array(meats)) @ inverse.T
    covariance = np.tensordot(weights, candidates, 1)
    logs = np.log(np.diagonal(candidates, axis1=1, axis2=2) + 1e-300)
    doubt = weights @ (logs - weights @ logs) ** 2
    shrink = np.sqrt(np.exp(weights @ logs) / (np.diag(covariance) + 1e-300))
    covariance *= np.outer(shrink, shrink)  # to the geometric mean, which doubt is centred on
    blind = (np.linalg.norm(Vt[~seen], axis=0) > 1e-3) | (spare < 1)  # or no noise is left to see
    rise = np.diag(covariance) / (np.sum(inverse**2, axis=1) + 1e-300)
    best = 0 if weights[0] > 0.5 else 1 + int(np.argmax(weights[1:]))
    share, memory, _ = kinds[best]
    links = np.exp(-gaps / (memory or step))
    shocks = X[:, -1] - np.append(0, share * links * X[:-1, -1])
    shocks /= np.sqrt(1 - np.append(0, share * links) ** 2)
    return Noise(
        covariance,
        blind,
        freedom=2 / (2 / freedom + doubt),
        rise=np.where(blind, variances[best] if spare > 0 else np.inf, rise),
        sd=np.sqrt(variances[best]) * shape,
        links=links,
        shocks=(shocks - shocks.mean()) / (shocks.std() or 1),
        share=share,
        memory=memory,
    )


def _growth(r: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Relative noise level of each residual: even, unless it clearly grows with the signal."""
    parts = np.array([0, 0.3, 0.6, 0.8, 0.9, 0.97, 0.99])[:, None]
    variances = 1 - parts + parts * size**2 / (np.mean(size**2) + 1e-300)
    total = np.mean(r**2 / variances, axis=1) + RESOLUTION**2
    deviance = len(r) * np.log(total) + np.log(variances).sum(axis=1) + 8 * (parts[:, 0] > 0)
    return np.sqrt(variances[np.argmin(deviance)])
