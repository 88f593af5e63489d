"""Rightmost roots of det(z I - Σ A_k exp(-z τ_k)) = 0, for a batch of linear delay equations.

Collocating the history at Chebyshev points turns the equation into a matrix whose eigenvalues
approach the roots (Breda, Maset and Vermiglio, 2005). Newton's method then makes them exact. The
points are doubled until they resolve every frequency at which a root further right could lie.

Throughout, `A` is (B, K, d, d) and `lags` is (B, K), with a first lag of 0 for the present state.
"""

import numpy as np

MAX_SIZE = 3000  # rows of the collocation matrix
CHUNK = 2_000_000  # matrix entries worked on at once


def rightmost(A: np.ndarray, lags: np.ndarray, count: int) -> np.ndarray:
    """The `count` rightmost distinct roots with Im z ≥ 0, shape (B, count); NaN if there are fewer.

    >>> rightmost(np.array([[[[0.0]], [[-1.0]]]]), np.array([[0.0, 1.0]]), 1).round(6)
    array([[-0.318132+1.337236j]])
    """
    lags = lags * A.any(axis=(2, 3))
    delayed = lags.max(axis=1) > 0
    unit = np.where(delayed, lags.max(axis=1), 1.0)[:, None]  # time in units of the longest lag
    A, lags = A * unit[..., None, None], lags / unit
    seeds = np.hstack([np.linalg.eigvals(A.sum(axis=1)), np.linalg.eigvals(A[:, 0])]) + 0j
    remembered = np.flatnonzero(A[:, 1:].any(axis=(0, 1, 2)))  # only these states need a history
    with np.errstate(all="ignore"):
        found = _best(A, lags, _sorted(seeds)[:, : 2 * count + 6], count)
        shift, todo, n = np.zeros(len(A)), np.flatnonzero(delayed), 12
        while len(todo):
            size = A.shape[-1] + n * len(remembered)
            if size > MAX_SIZE:
                raise ValueError(
                    f"These roots need a matrix of {size} rows, and the limit is {MAX_SIZE}. "
                    "Ask for fewer roots, or use shorter delays or fewer delayed states."
                )
            known = np.isfinite(found[todo]).sum(axis=1)
            for i in np.array_split(todo, min(len(todo), len(todo) * size**2 // CHUNK + 1)):
                guesses = _collocate(A[i], lags[i], shift[i], remembered, n)[:, : 2 * count + 2]
                found[i] = _best(A[i], lags[i], np.hstack([found[i], guesses]), count)
            edge, full = np.fmin.reduce(found[todo].real, axis=1), np.isfinite(found[todo, -1])
            # Collocation sees roots whose real part is near the shift, up to a frequency near n.
            done = full & (edge > shift[todo] - 8)
            i = todo[done]
            done[done] = reach(A[i], lags[i], edge[done], n - 6) == 0
            # With nothing new, look further left. A delay outside every loop adds no roots at all.
            stuck = ~full & (np.isfinite(found[todo]).sum(axis=1) == known)
            done |= stuck & (n >= 96)
            shift[todo] = np.where(stuck, shift[todo] - 15, edge).clip(-600, 600)
            todo, n = todo[~done], 2 * n
    return found / unit


def reach(A: np.ndarray, lags: np.ndarray, edge: np.ndarray, above: float = 0.0) -> np.ndarray:
    """A bound (B,) on the frequency of roots with Re z ≥ edge, or 0 if it is not `above` that.

    At a root, the gain (z I - A_0)⁻¹ Σ A_k exp(-z τ_k) around the delayed loop has the eigenvalue
    1. Its size is largest on the line Re z = edge, which is searched from the top down.
    """
    edge = edge - 1e-9 * abs(edge)  # off the poles
    past = A[:, 1:] * np.exp(-edge[:, None] * lags[:, 1:])[..., None, None]
    top = abs(A[:, 0]).sum(axis=2).max(axis=1) + abs(past).sum(axis=(1, 3)).max(axis=1)
    bound = np.zeros(len(A))
    if len(i := np.flatnonzero((top > above) & np.isfinite(top))):
        ladder = np.geomspace(above or 1e-8 * top[i], top[i], 24 if above else 80)
        poles = abs(np.linalg.eigvals(A[i, 0]).imag).T * (1 + 1e-9)
        for omega in np.maximum(np.vstack([ladder, poles]), ladder[0]):
            present = (edge[i] + 1j * omega)[:, None, None] * np.eye(A.shape[-1]) - A[i, 0]
            gains = np.linalg.solve(present[:, None], past[i])
            gain = (gains if past.shape[1] == 1 else abs(gains)).sum(axis=1)  # phases are unknown
            loud = abs(np.linalg.eigvals(np.nan_to_num(gain))).max(axis=1) >= 1
            bound[i] = np.maximum(bound[i], omega * loud)
    return bound


def _collocate(
    A: np.ndarray, lags: np.ndarray, shift: np.ndarray, remembered: np.ndarray, n: int
) -> np.ndarray:
    """Eigenvalues, rightmost first, with the history of x exp(-shift t) held at n + 1 points."""
    size, _, d, _ = A.shape
    j = np.arange(n + 1)
    nodes = (np.cos(np.pi * j / n) - 1) / 2  # from 0 back to -1
    weights = (-1.0) ** j / np.where(j % n, 1, 2)
    slope = weights / weights[:, None] / (nodes[:, None] - nodes + np.eye(n + 1))
    slope -= np.diag(slope.sum(axis=1))
    gap = -lags[..., None] - nodes
    lookup = weights / np.where(gap == 0, 1e-300, gap)  # barycentric interpolation at each lag
    lookup *= (np.exp(-shift[:, None] * lags) / lookup.sum(axis=2))[..., None]
    rows = np.einsum("bkj,bkpq->bpjq", lookup, A)
    pick = np.eye(d)[remembered]
    matrix = np.empty((size, d + n * len(pick), d + n * len(pick)))
    matrix[:, :d, :d] = rows[:, :, 0] - shift[:, None, None] * np.eye(d)
    matrix[:, :d, d:] = rows[:, :, 1:, remembered].reshape(size, d, -1)
    matrix[:, d:, :d] = np.kron(slope[1:, :1], pick)
    matrix[:, d:, d:] = np.kron(slope[1:, 1:], np.eye(len(pick)))
    values = np.linalg.eigvals(matrix) + 0j
    return _sorted(np.where(abs(values.imag) < 1.5 * n, values, np.nan)) + shift[:, None]


def _sorted(values: np.ndarray) -> np.ndarray:
    """The values in the upper half-plane from right to left, then NaN."""
    return -np.sort(-np.where(values.imag >= 0, values, np.nan), axis=1)


def _best(A: np.ndarray, lags: np.ndarray, guesses: np.ndarray, count: int) -> np.ndarray:
    """Refine the guesses (B, n), and keep the `count` rightmost distinct roots."""
    roots, step = guesses.copy(), np.full(guesses.shape, np.inf + 0j)
    eye = np.eye(A.shape[-1])
    rates = abs(np.linalg.eigvals(abs(A))).max(axis=2)
    rate = rates.max(axis=1, keepdims=True)
    floor = rate.clip(max=1) + 1e-5 * rate  # the size against which a root at 0 is judged
    for _ in range(30):
        b, j = np.nonzero(abs(step) > 1e-13 * (abs(roots) + floor))
        if not len(b):
            break
        terms = A[b] * np.exp(-roots[b, j, None] * lags[b])[..., None, None]
        value = roots[b, j, None, None] * eye - terms.sum(axis=1)
        slope = eye + np.einsum("bk,bkpq->bpq", lags[b], terms)
        slope[~np.isfinite(np.linalg.slogdet(slope).logabsdet)] = eye
        # Newton's method for a matrix: the least step that makes value - step · slope singular.
        ratio = np.linalg.solve(slope, value)
        lost = ~np.isfinite(ratio.sum(axis=(1, 2)))
        steps = np.linalg.eigvals(np.where(lost[:, None, None], 0, ratio))
        step[b, j] = np.where(lost, np.nan, steps[np.arange(len(b)), abs(steps).argmin(axis=1)])
        roots[b, j] -= step[b, j]
    close = 1e-7 * (abs(roots) + floor)  # a double root is only determined to about 1e-8
    roots = roots.real + 1j * np.where(abs(roots.imag) > close, abs(roots.imag), 0)
    largest = (rates[:, None] * np.exp(-roots.real[..., None] * lags[:, None])).max(axis=2)
    sound = largest <= 1e6 * (abs(roots) + rate)  # else huge terms cancel, and rounding decides
    roots = _sorted(np.where(sound & (abs(step) <= close), roots, np.nan))
    same = abs(roots[..., None] - roots[:, None]) <= 1e-7 * (abs(roots) + floor)[..., None]
    roots[np.tril(same, -1).any(axis=2)] = np.nan
    return _sorted(np.hstack([roots, np.full((len(A), count), np.nan)]))[:, :count]
