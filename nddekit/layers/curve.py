"""A smooth curve through noisy, uneven samples, held as values on an even grid."""

import numpy as np
import torch
from scipy import sparse
from scipy.linalg import solveh_banded
from torch import Tensor

# Row k holds the coefficients of u^k in the four cubics that are 1 at one of u = 0, 1, 2, 3.
_LAGRANGE = torch.tensor(np.linalg.inv(np.vander(np.arange(4.0), increasing=True)))


def stencil(position: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Indices and weights, each ``(*position.shape, 4)``, of cubic interpolation on range(size)."""
    position = position.clamp(0, size - 1)
    first = (position.detach().floor() - 1).clamp(0, size - 4)
    u = (position - first)[..., None]
    a, b, c, d = _LAGRANGE.to(u)
    return first.long()[..., None] + torch.arange(4, device=u.device), a + u * (b + u * (c + u * d))


def interpolate(values: Tensor, position: Tensor, column: Tensor | None = None) -> Tensor:
    """Values ``(size, d)`` at fractional positions, as ``(*position.shape, d)``.

    With `column`, the values are ``(size, columns, d)``, and each position reads its own column.
    """
    index, weight = stencil(position, len(values))
    near = values[index] if column is None else values[index, column[..., None]]
    return (near * weight.to(values)[..., None]).sum(-2)


def smooth(position: Tensor, samples: Tensor, size: int, folds: int = 5) -> Tensor:
    """The grid values z that minimise |z(position) - samples|² + penalty |z''|².

    The penalty is the one that best predicts held-out samples, so clean data are interpolated.
    """
    index, weight = stencil(position, size)
    rows = np.arange(0, index.numel() + 1, 4)
    A = sparse.csr_array((weight.ravel(), index.ravel(), rows), shape=(len(index), size))
    y = (samples - samples.mean()).numpy()

    def gram(M: sparse.csr_array) -> np.ndarray:
        square = M.T @ M
        return np.stack([np.pad(square.diagonal(k), (0, k)) for k in range(4)])

    bend = gram(sparse.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(size - 2, size)))

    def fits(use: np.ndarray, penalties: np.ndarray) -> list[np.ndarray]:
        normal, right = gram(A[use]), A[use].T @ y[use]
        return [solveh_banded(normal + each * bend, right, lower=True) for each in penalties]

    penalties = np.logspace(-5, 11, 33)
    misses = np.zeros_like(penalties)
    for fold in range(folds):
        held = np.arange(len(y)) % folds == fold
        misses += np.square(A[held] @ np.transpose(fits(~held, penalties)) - y[held, None]).sum(0)
    best = fits(np.full(len(y), True), penalties[[misses.argmin()]])[0]
    return torch.from_numpy(best) + samples.mean()
