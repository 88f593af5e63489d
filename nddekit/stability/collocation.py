"""A delay equation as a matrix, whose eigenvalues approach its characteristic roots.

The history is replaced by the polynomial through its values at a few points (Breda, Maset and
Vermiglio, 2005). The present value follows the equation, and the others that polynomial's slope.
A gamma kernel reaches further back than any polynomial, and gets compartments of its own.
"""

import functools

import numpy as np
from scipy.special import eval_legendre, roots_legendre

from .characteristic import Linearisation
from .kernels import compartments

TRUSTED = 1.5  # n points say nothing of frequencies above this many times n
EXTRA_POINTS = 40  # beyond n, in the rule that integrates the polynomial over a window
CLEAR_OF_TAIL = 0.5  # compartments are tuned no further left than this share of their own decay


def rows_needed(system: Linearisation, n: int) -> int:
    """The size of the matrix for n points."""
    return system.d + n * (len(_held(system)) + sum(map(len, _fed(system).values())))


def approximate_roots(system: Linearisation, shift: np.ndarray, n: int) -> np.ndarray:
    """Roots from n points, for lags of at most 1. They are best near the real number `shift` (B,).

    That is because the history that is held is that of u(t) exp(-shift t).
    """
    d = system.d
    held = _held(system)
    fed = _fed(system)
    nodes, weights = _nodes(n)

    # The polynomial's slope at each node, and what each term reads of it, from its values there.
    slope = weights / weights[:, None] / (nodes[:, None] - nodes + np.eye(n + 1))
    slope -= np.diag(slope.sum(axis=1))
    values = _readings(system, shift, n)

    def rows_of(terms: list[int]) -> np.ndarray:
        """The sum of some terms, as rows of the matrix."""
        rows = np.einsum("bkj,bkpq->bpjq", values[:, terms], system.A[:, terms])
        if system.C is not None:
            rates = values @ slope + shift[:, None, None] * values
            rows += np.einsum("bkj,bkpq->bpjq", rates[:, terms], system.C[:, terms])
        return np.concatenate([rows[:, :, 0], rows[:, :, 1:, held].reshape(len(rows), d, -1)], 2)

    size = rows_needed(system, n)
    history = slice(d, d + n * len(held))
    known = slice(history.stop)
    matrix = np.zeros((len(system), size, size))
    matrix[:, :d, known] = rows_of([k for k in range(values.shape[1]) if k not in fed])
    matrix[:, :d, :d] -= shift[:, None, None] * np.eye(d)
    matrix[:, history, :d] = np.kron(slope[1:, :1], np.eye(d)[held])
    matrix[:, history, history] = np.kron(slope[1:, 1:], np.eye(len(held)))
    block = history
    for k, states in fed.items():
        assert system.kernels
        mean = system.kernels.mean[:, k]
        shape = system.kernels.shape[:, k]
        centre = np.maximum(shift, -CLEAR_OF_TAIL * shape / mean)
        stretch = 1 + centre * mean / shape
        G = compartments(mean / stretch, shape, n)
        block = slice(block.stop, block.stop + n * len(states))
        feed = np.einsum("bi,bpc->bipc", G[:, :, 0], rows_of([k])[:, states])
        matrix[:, block, known] = feed.reshape(len(G), n * len(states), -1)
        own = (centre - shift)[:, None, None] * np.eye(n) - G
        matrix[:, block, block] = np.kron(own, np.eye(len(states)))
        matrix[:, states, block.start + np.arange(len(states))] = (stretch**-shape)[:, None]
    roots = np.linalg.eigvals(matrix) + 0j
    return np.where((abs(roots.imag) < TRUSTED * n) | bool(fed), roots, np.nan) + shift[:, None]


def _held(system: Linearisation) -> np.ndarray:
    """The states that need a history. A gamma kernel that starts at the present needs none."""
    if system.kernels is None or system.C is not None:
        return system.remembered()
    return system.only(system.lags + system.kernels.width > 0).remembered()


def _fed(system: Linearisation) -> dict[int, np.ndarray]:
    """For each term with a gamma kernel, the states whose rates it enters."""
    if system.kernels is None:
        return {}
    terms = np.flatnonzero(system.kernels.mean.any(axis=0))
    return {int(k): np.flatnonzero(system.coupling[:, k].any(axis=(0, 2))) for k in terms}


def _readings(system: Linearisation, shift: np.ndarray, n: int) -> np.ndarray:
    """The weights (B, K, n + 1) with which each term reads the nodes, before any gamma kernel."""
    nodes, weights = _nodes(n)

    def at(lags: np.ndarray) -> np.ndarray:
        gap = -lags[..., None] - nodes
        lookup = weights / np.where(gap == 0, 1e-300, gap)
        return lookup * (np.exp(-shift[:, None] * lags) / lookup.sum(axis=2))[..., None]

    kernels = system.kernels
    if not (kernels and kernels.width.any()):
        return at(system.lags)
    # The terms of a series share their window, which is read once for them all.
    points, rule = roots_legendre(n + EXTRA_POINTS)
    firsts = np.flatnonzero(kernels.order[0] == 0)
    parts = []
    for k, orders in zip(firsts, np.split(kernels.order[0], firsts[1:]), strict=True):
        lags = system.lags[:, k, None] + np.outer(kernels.width[:, k], (1 + points) / 2)
        parts.append(rule / 2 * eval_legendre(orders[:, None], points) @ at(lags))
    return np.concatenate(parts, axis=1)


@functools.cache
def _nodes(n: int) -> tuple[np.ndarray, np.ndarray]:
    """The time 0 and n Gauss points between -1 and 0, with their barycentric weights."""
    gauss, quadrature = roots_legendre(n)
    weights = (-1) ** np.arange(n) * np.sqrt(quadrature * (1 + gauss) / (1 - gauss))
    return np.append(0, gauss - 1) / 2, np.append(-weights.sum(), weights)
