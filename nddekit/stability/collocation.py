"""A delay equation as a matrix, whose eigenvalues approach its characteristic roots.

The history is replaced by the polynomial through its values at a few points (Breda, Maset and
Vermiglio, 2005). The present value follows the equation, and the others that polynomial's slope.
"""

import numpy as np
from scipy.special import roots_legendre

from .characteristic import Linearisation

TRUSTED = 1.5  # n points say nothing of frequencies above this many times n


def approximate_roots(system: Linearisation, shift: np.ndarray, n: int) -> np.ndarray:
    """Roots from n points, for lags of at most 1. They are best near the real number `shift` (B,).

    That is because the history that is held is that of u(t) exp(-shift t).
    """
    d = system.d
    held = system.remembered()
    nodes, weights = _nodes(n)

    # The polynomial's slope at each node, and its value at each lag, from its values at the nodes.
    slope = weights / weights[:, None] / (nodes[:, None] - nodes + np.eye(n + 1))
    slope -= np.diag(slope.sum(axis=1))
    gap = -system.lags[..., None] - nodes
    lookup = weights / np.where(gap == 0, 1e-300, gap)
    lookup /= lookup.sum(axis=2, keepdims=True)

    equation = np.einsum("bkj,bkpq->bpjq", lookup, system.terms(shift))
    size = d + n * len(held)
    matrix = np.empty((len(system), size, size))
    matrix[:, :d, :d] = equation[:, :, 0] - shift[:, None, None] * np.eye(d)
    matrix[:, :d, d:] = equation[:, :, 1:, held].reshape(len(system), d, -1)
    matrix[:, d:, :d] = np.kron(slope[1:, :1], np.eye(d)[held])
    matrix[:, d:, d:] = np.kron(slope[1:, 1:], np.eye(len(held)))
    values = np.linalg.eigvals(matrix) + 0j
    return np.where(abs(values.imag) < TRUSTED * n, values, np.nan) + shift[:, None]


def _nodes(n: int) -> tuple[np.ndarray, np.ndarray]:
    """The time 0 and n Gauss points between -1 and 0, with their barycentric weights."""
    gauss, quadrature = roots_legendre(n)
    weights = (-1) ** np.arange(n) * np.sqrt(quadrature * (1 + gauss) / (1 - gauss))
    return np.append(0, gauss - 1) / 2, np.append(-weights.sum(), weights)
