"""How one measurement scatters around its predicted mean.

Each distribution turns means into residuals whose squares add up to -2 log L, apart from a
constant. So one least-squares search serves them all.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from .data import Scale

MAD_TO_SD = 1.4826  # a normal distribution's standard deviation, over its median absolute value
# Each robust loss's cutoff, in standard deviations, that keeps 95% of the efficiency of least
# squares on normal noise.
CUTOFFS = {"huber": 1.345, "cauchy": 2.385}
LEAST_MEAN = 1e-6  # of a count. A smaller mean is raised smoothly, so that its logarithm exists


class Deviation(NamedTuple):
    """Residuals, and their derivatives in the means."""

    r: np.ndarray
    slope: np.ndarray


@dataclass(frozen=True)
class Normal:
    """Normal noise on some scale, or with a robust `loss` a kind that has heavier tails."""

    scale: Scale
    loss: str = "squares"
    cutoff: float = 0.5  # of the weighted residuals, past which a robust loss trusts them less

    @property
    def robust(self) -> bool:
        """Whether it resists outliers."""
        return self.loss != "squares"

    def plain(self, mean: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Deviation:
        """The weighted difference, before any robust loss."""
        difference = self.scale.forward(mean) - self.scale.forward(y)
        slope = weight if self.scale.name == "linear" else weight * self.scale.slope(mean)
        return Deviation(weight * difference, slope)

    def deviation(self, mean: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Deviation:
        """The residuals whose squares add up to the loss."""
        r, slope = self.plain(mean, y, weight)
        if not self.robust:
            return Deviation(r, slope)
        squares = (r / self.cutoff) ** 2 + 1e-30
        shrink = np.sqrt(self._penalty(squares) / squares)
        return Deviation(r * shrink, slope * self.trust(r) / shrink)

    def _penalty(self, squares: np.ndarray) -> np.ndarray:
        if self.loss == "huber":
            return np.where(squares < 1, squares, 2 * np.sqrt(squares) - 1)
        return np.log1p(squares)

    def trust(self, r: np.ndarray) -> np.ndarray:
        """The weight that the loss gives each residual: 1, or less for an outlier."""
        squares = (r / self.cutoff) ** 2
        if self.loss == "huber":
            return np.maximum(squares, 1) ** -0.5
        return 1 / (1 + squares) if self.robust else np.ones_like(r)

    def scatter(self, r: np.ndarray) -> float:
        """The standard deviation of some residuals, or of their bulk if the loss is robust."""
        return float(MAD_TO_SD * np.median(abs(r)) if self.robust else np.sqrt(np.mean(r**2)))

    def log_density(self, u: np.ndarray) -> np.ndarray:
        """Of residuals that have been divided by their scatter."""
        if not self.robust:
            return -(u**2 + np.log(2 * np.pi)) / 2
        c = CUTOFFS[self.loss]
        if self.loss == "cauchy":
            return -np.log1p((u / c) ** 2) - np.log(np.pi * c)
        middle = np.sqrt(2 * np.pi) * special.erf(c / np.sqrt(2))
        tails = 2 * np.exp(-(c**2) / 2) / c
        return -special.huber(c, u) - np.log(middle + tails)


@np.errstate(all="ignore")
def positive(mean: np.ndarray) -> Deviation:
    """A mean count that is above zero, and its slope. A solver's zero may be slightly negative."""
    root = np.hypot(mean, 2 * LEAST_MEAN)
    raised = np.where(mean > 0, (root + mean) / 2, 2 * LEAST_MEAN**2 / (root - mean))
    return Deviation(raised, raised / root)


@np.errstate(all="ignore")
def count_deviation(mean: np.ndarray, y: np.ndarray, dispersion: np.ndarray) -> Deviation:
    """Deviance residuals of counts with the variance μ + μ² / dispersion, which may be infinite."""
    mu, lift = positive(mean)
    excess = 1 / dispersion
    # The second term of the deviance is (y + k) log((y + k) / (μ + k)), which tends to y - μ.
    gap = (y - mu) / (1 + excess * mu)
    second = np.where(excess > 0, (y + dispersion) * np.log1p(excess * gap), gap)
    r = np.sign(mu - y) * np.sqrt(np.maximum(2 * (special.xlogy(y, y / mu) - second), 0))
    variance = count_variance(mu, dispersion)
    near = abs(mu - y) < 1e-3 * np.sqrt(variance)  # where the deviance is lost in rounding
    r = np.where(near, (mu - y) / np.sqrt(variance), r)
    slope = np.where(near, 1 / np.sqrt(variance), (mu - y) / (variance * r))
    return Deviation(r, slope * lift)


def count_variance(mean: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    """μ + μ² / k, for the mean μ and the dispersion k."""
    return mean + mean**2 / dispersion


def clipped(r: np.ndarray) -> np.ndarray:
    """With outliers brought in to three standard deviations, as judged by the median."""
    most = 3 * 1.4826 * np.median(abs(r))
    return np.clip(r, -most, most)
