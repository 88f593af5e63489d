"""The rightmost characteristic roots of a batch of linear delay equations.

Collocation gives approximate roots, and Newton's method makes them exact. Points are added until
they resolve every frequency at which a root further right could lie.
Below `rightmost`, time is counted in units of each member's longest lag.
"""

import math

import numpy as np

from .characteristic import Linearisation
from .collocation import approximate_roots
from .feedback import reach

MAX_SIZE = 3000  # rows of the collocation matrix
CHUNK = 2_000_000  # matrix entries worked on at once
SAME = 1e-7  # roots this close are one, as a double root is only determined to about 1e-8
ON_AXIS = 1e-13  # a real part that is less than this fraction of the root is rounding
# n points resolve z to about 1e-7 within n - spare of the shift, and best at the longest lag.
SPARE_FOR_ONE_LAG = 3
SPARE_FOR_SEVERAL = 6
OUTRUN = 1e-3  # a guess this far left of the roots in hand cannot beat them: its error is far less
SPREAD = 6  # this far right of the last root wanted, the delays hardly act
# When more points bring no more roots, the search moves left, and at last gives up.
STUCK_AT = 12
STRIDE = 15
GIVE_UP_AT = 96
MAX_SHIFT = 600  # exp of more would overflow
# A loop whose lag is short, and which turns more radians than FAST in the longest, is found apart.
SHORT = 0.05
FAST = 30
NEWTON_STEPS = 30


@np.errstate(all="ignore")
def rightmost(system: Linearisation, count: int) -> np.ndarray:
    """The `count` rightmost distinct roots with Im z ≥ 0, shape (B, count); NaN if there are fewer.

    A root that is on the imaginary axis but for rounding is put exactly on it.

    >>> system = Linearisation(np.array([[[[0.0]], [[-1.0]]]]), np.array([[0.0, 1.0]]))
    >>> rightmost(system, 1).round(6)
    array([[-0.318132+1.337236j]])
    """
    roots = np.full((len(system), count), np.nan + 0j)
    finite = system.finite
    if finite.any():
        scaled, unit = _in_longest_lags(system[finite])
        roots[finite] = _search(scaled, count) / unit
    return roots


def poles_of(system: Linearisation, inner: np.ndarray, count: int) -> np.ndarray:
    """Roots of the `inner` terms alone: all of them if those have no delay, or else `count`."""
    inside = system.only(inner)
    delayed = np.asarray(inside.lags.any(axis=1))
    poles = np.full((len(system), max(system.d, count if delayed.any() else 0)), np.nan + 0j)
    poles[~delayed, : system.d] = np.linalg.eigvals(inside.A[~delayed].sum(axis=1))
    if delayed.any():
        poles[delayed, :count] = rightmost(inside[delayed], count)
    return poles


def _in_longest_lags(system: Linearisation) -> tuple[Linearisation, np.ndarray]:
    """The system with that unit of time and its undelayed terms gathered, and the unit (B, 1)."""
    lags = system.lags * system.A.any(axis=(2, 3))
    longest = lags.max(axis=1, keepdims=True)
    unit = np.where(longest > 0, longest, 1.0)
    A = system.A * unit[..., None, None]
    A[:, 0] = np.einsum("bk,bkpq->bpq", lags == 0, A)
    A[:, 1:][lags[:, 1:] == 0] = 0
    return Linearisation(A, lags / unit), unit


def _search(system: Linearisation, count: int) -> np.ndarray:
    """Collocate with more and more points, until no root can have been missed."""
    delayed = np.asarray(system.lags.any(axis=1))
    rates = abs(np.linalg.eigvals(abs(system.A))).max(axis=2)  # of each term, in any state's units
    # Roots too fast for the points lie beside the poles, so those serve as guesses.
    fast = (system.lags < SHORT) & (rates > FAST) & delayed[:, None]
    inner = (system.lags == 0) | fast
    poles = poles_of(system, inner, count + 2)
    found = _leaders(np.where(delayed[:, None], np.nan, poles), rates, count)

    spare = np.where((system.lags % 1).any(axis=1), SPARE_FOR_SEVERAL, SPARE_FOR_ONE_LAG)
    shift = np.zeros(len(system))
    held = len(system.remembered())
    n = 2 + 10 // max(held, 1)  # with many states, a few points are tried first
    todo = np.flatnonzero(delayed)
    while len(todo):
        size = system.d + n * held
        if size > MAX_SIZE:
            raise ValueError(
                f"These roots need a matrix of {size} rows, and the limit is {MAX_SIZE}. "
                "Ask for fewer roots, or use shorter delays or fewer delayed states."
            )
        known = np.isfinite(found[todo]).sum(axis=1)
        for i in np.array_split(todo, min(len(todo), len(todo) * size**2 // CHUNK + 1)):
            seen = approximate_roots(system[i], shift[i], n)
            beyond = abs(poles[i] - shift[i, None]) > n - spare[i, None]
            unseen = np.where(beyond, poles[i], np.nan)
            found[i] = _improve(system[i], rates[i], found[i], seen, unseen)

        # Could a root that was not resolved lie right of the last one found?
        edge = np.fmin.reduce(found[todo].real, axis=1)
        full = np.isfinite(found[todo, -1])
        frequency = np.full(len(todo), np.inf)
        i = todo[full]
        frequency[full] = reach(system[i], inner[i], poles[i], edge[full], least=1.0)
        spread = np.minimum(found[todo, 0].real - edge, SPREAD)
        resolved = np.hypot(frequency, spread + abs(edge - shift[todo])) < n - spare[todo]
        needed = spare[todo] + np.hypot(frequency, spread).clip(min=1)  # once shifted to the edge

        # There may be fewer roots than asked for, as a delay outside every loop adds none.
        stuck = ~full & (np.isfinite(found[todo]).sum(axis=1) == known) & (n >= STUCK_AT)
        done = resolved | (stuck & (n >= GIVE_UP_AT))
        moved = np.where(stuck, shift[todo] - STRIDE, np.nan_to_num(edge))
        shift[todo] = moved.clip(-MAX_SHIFT, MAX_SHIFT)
        todo = todo[~done]
        n = math.ceil(np.fmin(needed[~done], max(2 * n, 8)).max(initial=n + 1))
    return _onto_axis(system, rates, found)


def _improve(
    system: Linearisation,
    rates: np.ndarray,
    found: np.ndarray,
    seen: np.ndarray,
    unseen: np.ndarray,
) -> np.ndarray:
    """The rightmost of the roots `found`, and of those that two sets of guesses lead to."""
    count = found.shape[1]
    seen = _leaders(seen, rates, 2 * count + 2)
    unseen = _leaders(unseen, rates, 2 * count + 6)
    # The best guesses go first, since they usually outrun the rest.
    for guesses in (seen[:, :count], np.hstack([seen[:, count:], unseen])):
        outrun = guesses.real < found[:, -1:].real - OUTRUN
        exact = _refine(system, rates, np.where(outrun, np.nan, guesses))
        found = _leaders(np.hstack([found, exact]), rates, count)
    return found


def _onto_axis(system: Linearisation, rates: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Remove the rounding errors whose sign would otherwise decide a verdict."""
    roots.real[abs(roots.real) <= ON_AXIS * abs(roots)] = 0
    distance = np.where(np.isnan(roots), np.inf, abs(roots))
    least = distance == distance.min(axis=1, keepdims=True)
    roots[least & (distance <= SAME * _size(roots, rates)) & system.has_zero_root()[:, None]] = 0
    return roots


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


def _refine(system: Linearisation, rates: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """The root to which Newton's method takes each guess (B, n), or NaN."""
    step = np.full(roots.shape, np.inf + 0j)
    for _ in range(NEWTON_STEPS):
        b, j = np.nonzero(abs(step) > 1e-13 * _size(roots, rates))
        if not len(b):
            break
        step[b, j] = _newton_step(system[b], roots[b, j])
        roots[b, j] -= step[b, j]
    converged = abs(step) <= SAME * _size(roots, rates)
    # Far to the left the terms of Δ are so large that rounding alone can make a root.
    largest = (rates[:, None] * np.exp(-roots.real[..., None] * system.lags[:, None])).max(axis=2)
    sound = largest <= 1e6 * (abs(roots) + rates.max(axis=1)[:, None])
    return np.where(converged & sound, roots, np.nan)


def _newton_step(system: Linearisation, z: np.ndarray) -> np.ndarray:
    """The least step that makes Δ(z) - step · Δ'(z) singular, or NaN."""
    slope = system.slope(z)
    slope[~np.isfinite(np.linalg.slogdet(slope).logabsdet)] = np.eye(system.d)
    ratio = np.linalg.solve(slope, system.matrix(z))
    lost = ~np.isfinite(ratio.sum(axis=(1, 2)))
    steps = np.linalg.eigvals(np.where(lost[:, None, None], 0, ratio))
    return np.where(lost, np.nan, steps[np.arange(len(z)), abs(steps).argmin(axis=1)])
