"""A smooth curve through noisy, uneven samples, held as values on an even grid."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.linalg import solveh_banded
from torch import Tensor

from nddekit import checks
from nddekit.arrays import as_times

MOST_VALUES = 30_000_000
FEWEST = 10  # samples of each state
GAP = 10  # median spacings without a sample, across which the curve is not trusted
WIDTHS = np.geomspace(1 / 8, 16, 29)  # of the smoothers that are tried, in knots
FOLDS = 5  # of the cross-validation
PLENTY = 5000  # samples, of which one fold is enough
FEWEST_KNOTS = 100  # a grid is not thinned below this
# Row k holds the coefficients of u^k in the four cubics that are 1 at one of u = 0, 1, 2, 3.
_LAGRANGE = torch.tensor(np.linalg.inv(np.vander(np.arange(4.0), increasing=True)))


def stencil(position: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Indices and weights, each ``(*position.shape, 4)``, of cubic interpolation on range(size).

    A spline, as in `Series`, ties each value to every knot. These four weights are the rows of a
    banded least-squares problem, and let training move the knots at no cost of a solve.
    """
    position = position.clamp(0, size - 1)
    first = (position.detach().floor() - 1).clamp(0, size - 4)
    u = (position - first)[..., None]
    a, b, c, d = _LAGRANGE
    return first.long()[..., None] + torch.arange(4), a + u * (b + u * (c + u * d))


def interpolate(values: Tensor, position: Tensor, column: Tensor | None = None) -> Tensor:
    """Values ``(size, d)`` at fractional positions, as ``(*position.shape, d)``.

    With `column`, the values are ``(size, columns, d)``, and each position reads its own column.
    """
    index, weight = stencil(position, len(values))
    near = values[index] if column is None else values[index, column[..., None]]
    return (near * weight.to(values)[..., None]).sum(-2)


def smooth(position: Tensor, samples: Tensor, size: int) -> tuple[Tensor, float]:
    """The grid values z that minimise mean (z(position) - samples)² + width⁶ mean (Δ³z)².

    Also the width: the largest that predicts held-out samples best, or to about five digits.
    """
    index, weight = stencil(position, size)
    rows = np.arange(0, index.numel() + 1, 4)
    A = sparse.csr_array((weight.ravel(), index.ravel(), rows), shape=(len(index), size))
    y = (samples - samples.mean()).numpy()

    def gram(M: sparse.csr_array) -> np.ndarray:
        square = M.T @ M / M.shape[0]
        return np.stack([np.pad(square.diagonal(k), (0, k)) for k in range(4)])

    bend = gram(sparse.diags_array([-1.0, 3, -3, 1], offsets=range(4), shape=(size - 3, size)))
    # A slight pull towards straight lines between the samples, or a long gap would be singular.
    pull = 1e-13 / size
    bend[0] += pull
    lines = pull * np.interp(np.arange(size), position.numpy(), y)

    def fits(use: np.ndarray, widths: np.ndarray) -> list[np.ndarray]:
        normal = gram(A[use])
        right = A[use].T @ y[use] / use.sum()
        return [solveh_banded(normal + k * bend, right + k * lines, lower=True) for k in widths**6]

    folds = [np.arange(len(y)) % FOLDS == k for k in range(FOLDS if len(y) < PLENTY else 1)]
    misses = [np.square(A[out] @ np.transpose(fits(~out, WIDTHS)) - y[out, None]) for out in folds]
    miss = np.vstack(misses).mean(0)
    best = WIDTHS[miss <= miss.min() + 1e-9 * y.var()][-1:]
    return torch.from_numpy(fits(np.full(len(y), True), best)[0]) + samples.mean(), best.item()


class Curve:
    """Checked samples about `step` apart, and their smoothed `values`. The clock starts at 0.

    The knots of the `grid` are `spacing` apart: as far as the smoothness of the signal allows.
    """

    def __init__(self, t: ArrayLike, data: ArrayLike) -> None:
        times, values = checks.samples(as_times(t, "t", 2), data)
        if values.size > MOST_VALUES:
            raise ValueError(f"data may hold up to {MOST_VALUES:,} values, not {values.size:,}")
        self.ends = times[[0, -1]]
        self.t = torch.from_numpy(times - times[0])
        self.span = float(self.t[-1])
        self.data = torch.from_numpy(values).reshape(len(times), -1)
        self.seen = ~self.data.isnan()
        counts = self.seen.sum(0)
        if counts.min() < FEWEST:
            raise ValueError(f"every state needs at least {FEWEST} samples, not {counts.tolist()}")
        states = [(self.t[seen], x[seen]) for x, seen in zip(self.data.T, self.seen.T, strict=True)]

        size = min(round(self.span / float(self.t.diff().median())) + 1, 8 * len(times))
        self.step = self.span / (size - 1)
        while True:
            self.spacing = self.span / (size - 1)
            smoothed = [smooth(s / self.spacing, x, size) for s, x in states]
            width = min(width for _, width in smoothed)
            if width < 3 or size <= FEWEST_KNOTS:
                break
            size = max(round(1.5 * size / width), FEWEST_KNOTS)  # a smoother 1.5 knots wide
        self.values = torch.stack([curve for curve, _ in smoothed], 1)
        self.grid = torch.linspace(0, self.span, size, dtype=torch.float64)

        lost = torch.zeros(size, dtype=torch.bool)
        for s, _ in states:
            gaps = s.diff(prepend=self.t[:1], append=self.t[-1:])
            lost |= gaps[torch.searchsorted(s, self.grid)] > GAP * gaps.median()
        self._lost = lost.cumsum(0)  # how many knots up to here lie in a long gap

    def __call__(self, s: Tensor) -> Tensor:
        """The curve at the times `s`, as ``(*s.shape, d)``."""
        return interpolate(self.values, s / self.spacing)

    def slope(self, s: Tensor) -> Tensor:
        """Its derivative there."""
        h = self.spacing / 100
        return (self(s + h) - self(s - h)) / (2 * h)

    def misfit(self) -> Tensor:
        """The mean squared distance from the curve to the samples."""
        return (self(self.t) - self.data)[self.seen].square().mean()

    def covers(self, s: Tensor, reach: float) -> Tensor:
        """Whether there are samples all along [s - reach, s]."""
        first, last = (torch.searchsorted(self.grid[:-1], end) for end in (s - reach, s))
        return (s >= reach) & (self._lost[first] == self._lost[last])

    def pooled(self) -> tuple[Tensor, Tensor]:
        """One sample at each knot: the curve, plus the mean of the residuals nearest to it.

        Also each state's variance about those means, which pooling takes out of any error.
        """
        knot = (self.t / self.spacing).round().long()
        zeros = torch.zeros_like(self.values)
        residuals = self.data - self(self.t)
        total = zeros.index_add(0, knot, residuals.nan_to_num())
        means = total / zeros.index_add(0, knot, self.seen.double())
        return self.values + means, (residuals - means[knot]).square().nanmean(0)
