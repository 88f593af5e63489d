"""Rightmost roots of det(z I - Σ A_k exp(-z τ_k)) = 0, for a batch of linear delay equations.

Collocating the history turns the equation into a matrix whose eigenvalues approach the roots
(Breda, Maset and Vermiglio, 2005). Newton's method then makes them exact. Points are added until
they resolve every frequency at which a root further right could lie.

Throughout, `A` is (B, K, d, d) and `lags` is (B, K), with a first lag of 0 for the present state.
"""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import roots_legendre

MAX_SIZE = 3000  # rows of the collocation matrix
CHUNK = 2_000_000  # matrix entries worked on at once
RUNG = 1.2  # the ratio of one trial frequency to the next
SAME = 1e-7  # roots this close are one, as a double root is only determined to about 1e-8


@np.errstate(all="ignore")
def rightmost(A: np.ndarray, lags: np.ndarray, count: int) -> np.ndarray:
    """The `count` rightmost distinct roots with Im z ≥ 0, shape (B, count); NaN if there are fewer.

    >>> rightmost(np.array([[[[0.0]], [[-1.0]]]]), np.array([[0.0, 1.0]]), 1).round(6)
    array([[-0.318132+1.337236j]])
    """
    lags = lags * A.any(axis=(2, 3))
    delayed = lags.any(axis=1, keepdims=True)
    unit = np.where(delayed, lags.max(axis=1, keepdims=True), 1.0)  # time in longest lags
    A, lags = A * unit[..., None, None], lags / unit
    A[:, 0] = np.einsum("bk,bkpq->bpq", lags == 0, A)
    A[:, 1:][lags[:, 1:] == 0] = 0
    poles = np.linalg.eigvals(A[:, 0]) + 0j  # the roots without the delayed terms
    rates = abs(np.linalg.eigvals(abs(A))).max(axis=2)  # of each term, whatever the states' units
    found = _leaders(np.where(delayed, np.nan, poles), rates, count)
    # n points resolve z to about 1e-7 within n - spare of the shift, best at the longest lag.
    spare = np.where((lags % 1).any(axis=1), 6, 3)
    shift, todo, held = np.zeros(len(A)), np.flatnonzero(delayed), len(_remembered(A))
    n = 2 + 10 // max(held, 1)  # with many states, the first round only scouts
    while len(todo):
        if (size := A.shape[-1] + n * held) > MAX_SIZE:
            raise ValueError(
                f"These roots need a matrix of {size} rows, and the limit is {MAX_SIZE}. "
                "Ask for fewer roots, or use shorter delays or fewer delayed states."
            )
        known = np.isfinite(found[todo]).sum(axis=1)
        for i in np.array_split(todo, min(len(todo), len(todo) * size**2 // CHUNK + 1)):
            seen = _leaders(_collocate(A[i], lags[i], shift[i], n), rates[i], 2 * count + 2)
            beyond = abs(poles[i] - shift[i, None]) > n - spare[i, None]
            unseen = _leaders(np.where(beyond, poles[i], np.nan), rates[i], 2 * count + 6)
            for guesses in (seen[:, :count], np.hstack([seen[:, count:], unseen])):
                outrun = guesses.real < found[i, -1:].real - 1e-3  # by far more than their error
                exact = _refine(A[i], lags[i], rates[i], np.where(outrun, np.nan, guesses))
                found[i] = _leaders(np.hstack([found[i], exact]), rates[i], count)
        edge, full = np.fmin.reduce(found[todo].real, axis=1), np.isfinite(found[todo, -1])
        frequency = np.full(len(todo), np.inf)
        frequency[full] = reach(A[todo[full]], lags[todo[full]], edge[full], least=1.0)
        spread = np.minimum(found[todo, 0].real - edge, 6)  # further right, delays hardly act
        needed = spare[todo] + np.hypot(frequency, spread).clip(min=1)  # once shifted to the edge
        resolved = np.hypot(frequency, spread + abs(edge - shift[todo])) < n - spare[todo]
        # With nothing new, look further left. A delay outside every loop adds no roots at all.
        stuck = ~full & (np.isfinite(found[todo]).sum(axis=1) == known) & (n >= 12)
        done = resolved | (stuck & (n >= 96))
        shift[todo] = np.where(stuck, shift[todo] - 15, np.nan_to_num(edge)).clip(-600, 600)
        todo = todo[~done]
        n = math.ceil(np.fmin(needed[~done], max(2 * n, 8)).max(initial=n + 1))
    return found / unit


def reach(A: np.ndarray, lags: np.ndarray, edge: np.ndarray, least: float = 0.0) -> np.ndarray:
    """A bound (B,) on the frequency of roots with Re z ≥ edge, or 0 if that is below `least`.

    At a root, the gain (z I - A_0)⁻¹ Σ A_k exp(-z τ_k) around the delayed loop has the eigenvalue
    1. Its size is largest on the line Re z = edge, which is searched from the top down.
    """
    edge = edge - 1e-9 * abs(edge)  # off the poles
    held, fading = _remembered(A), np.exp(-edge[:, None] * lags[:, 1:])
    top = np.linalg.matrix_norm(A[:, 0] - A[:, 0].mT, ord=2) / 2  # only the skew part rotates
    top += (np.linalg.matrix_norm(A[:, 1:], ord=2) * fading).sum(axis=1)
    bound, members = np.zeros(len(A)), np.flatnonzero((top > least) & np.isfinite(top))
    if not (len(members) and len(held)):
        return bound
    bottom = least or 1e-8 * top[members]
    rungs = 2 + int(math.log((top[members] / bottom).max(), RUNG))
    resonances = np.linalg.eigvals(A[members, 0]).imag.T * (1 + 1e-9)
    ladder = np.vstack([np.geomspace(bottom, top[members], rungs), resonances])
    for omega in np.sort(ladder, axis=0)[::-1]:
        if not (undecided := (bound[members] == 0) & (omega >= bottom)).any():
            break
        i, omega = members[undecided], omega[undecided]
        present = (edge[i] + 1j * omega)[:, None, None] * np.eye(A.shape[-1]) - A[i, 0]
        past = A[i, 1:][..., held] * fading[i, :, None, None]
        gains = np.linalg.inv(present)[:, None, held] @ past
        gain = (gains if past.shape[1] == 1 else abs(gains)).sum(axis=1)  # phases are unknown
        echo = np.linalg.norm(np.linalg.matrix_power(gain, 64), axis=(1, 2))
        loud: np.ndarray = ~(echo < 1)  # a cheap test that spares most eigenproblems
        loud[loud] = abs(np.linalg.eigvals(np.nan_to_num(gain[loud]))).max(axis=1) >= 1
        bound[i] = loud * np.minimum(RUNG * omega, top[i])
    return bound


def first_crossing(A: np.ndarray, lags: np.ndarray, rates: np.ndarray, top: float) -> float:
    """The least τ at which one equation with the lags `lags + rates τ` has a root iω, for ω < top.

    Where the gain around the growing delay has an eigenvalue of size 1, τ must undo its phase.
    That needs the lags that grow to share one rate. Otherwise, or with no such ω, it is infinite.
    """
    grows = rates != 0
    if not 0 < rates.max() <= (1 + 1e-9) * rates[grows].min():
        return math.inf

    def gains(omega: float) -> np.ndarray:
        terms = A * np.exp(-1j * omega * lags)[:, None, None]
        present = 1j * omega * np.eye(A.shape[-1]) - terms[~grows].sum(axis=0)
        values = np.linalg.eigvals(np.linalg.solve(present, terms[grows].sum(axis=0)))
        return values[np.argsort(-abs(values))]

    def excess(omega: float, k: int) -> float:
        return abs(gains(omega)[k]) - 1 - 1e-12  # a conserved quantity has the gain 1 at ω = 0

    ladder, delays = np.geomspace(1e-7 * top, top, 300), [math.inf]
    loud = np.array([abs(gains(omega)) - 1 > 1e-12 for omega in ladder])
    for i, k in np.argwhere(np.diff(loud, axis=0)):
        omega = brentq(excess, ladder[i], ladder[i + 1], (k,), xtol=1e-14 * ladder[i])
        if (phase := np.angle(gains(omega)[k]) % (2 * math.pi)) > 1e-4:
            delays.append(phase / (omega * rates.max()))
    return float(min(delays))


def _remembered(A: np.ndarray) -> np.ndarray:
    """The states whose past is read. Only these need a history."""
    return np.flatnonzero(A[:, 1:].any(axis=(0, 1, 2)))


def _collocate(A: np.ndarray, lags: np.ndarray, shift: np.ndarray, n: int) -> np.ndarray:
    """Eigenvalues, with the history of x exp(-shift t) held at 0 and at n Gauss points."""
    (size, _, d, _), held = A.shape, _remembered(A)
    gauss, quadrature = roots_legendre(n)
    nodes = np.append(0, gauss - 1) / 2  # between 0 and -1
    weights = (-1) ** np.arange(n) * np.sqrt(quadrature * (1 + gauss) / (1 - gauss))
    weights = np.append(-weights.sum(), weights)  # barycentric, so they sum to 0
    slope = weights / weights[:, None] / (nodes[:, None] - nodes + np.eye(n + 1))
    slope -= np.diag(slope.sum(axis=1))
    gap = -lags[..., None] - nodes
    lookup = weights / np.where(gap == 0, 1e-300, gap)  # interpolation at each lag
    lookup *= (np.exp(-shift[:, None] * lags) / lookup.sum(axis=2))[..., None]
    rows = np.einsum("bkj,bkpq->bpjq", lookup, A)
    matrix = np.empty((size, d + n * len(held), d + n * len(held)))
    matrix[:, :d, :d] = rows[:, :, 0] - shift[:, None, None] * np.eye(d)
    matrix[:, :d, d:] = rows[:, :, 1:, held].reshape(size, d, -1)
    matrix[:, d:, :d] = np.kron(slope[1:, :1], np.eye(d)[held])
    matrix[:, d:, d:] = np.kron(slope[1:, 1:], np.eye(len(held)))
    values = np.linalg.eigvals(matrix) + 0j
    return np.where(abs(values.imag) < 1.5 * n, values, np.nan) + shift[:, None]


def _size(roots: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """That against which each root's error is judged, even for a root at 0."""
    rate = rates.max(axis=1, keepdims=True)
    return abs(roots) + rate.clip(max=1) + 1e-5 * rate


def _leaders(roots: np.ndarray, rates: np.ndarray, count: int) -> np.ndarray:
    """The `count` rightmost distinct ones, mirrored into the upper half-plane; then NaN."""
    close = SAME * _size(roots, rates)
    rest = roots.real + 1j * np.where(abs(roots.imag) > close, abs(roots.imag), 0)
    leaders = np.full((len(roots), count), np.nan + 0j)
    for leader in leaders.T[: roots.shape[1]]:
        leader[:] = np.fmax.reduce(rest, axis=1)
        rest[abs(rest - leader[:, None]) <= close] = np.nan
    return leaders


def _refine(A: np.ndarray, lags: np.ndarray, rates: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """The root to which Newton's method takes each guess (B, n), or NaN."""
    step, eye = np.full(roots.shape, np.inf + 0j), np.eye(A.shape[-1])
    for _ in range(30):
        b, j = np.nonzero(abs(step) > 1e-13 * _size(roots, rates))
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
    largest = (rates[:, None] * np.exp(-roots.real[..., None] * lags[:, None])).max(axis=2)
    sound = largest <= 1e6 * (abs(roots) + rates.max(axis=1)[:, None])  # else rounding decides
    return np.where(sound & (abs(step) <= SAME * _size(roots, rates)), roots, np.nan)
