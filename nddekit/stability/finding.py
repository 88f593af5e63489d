"""Finding all the equilibria at one set of parameter values, θ of shape (1, P)."""

from collections.abc import Callable

import numpy as np

from .family import Family
from .newton import AT_REST, at_rest, newton

MAX_EQUILIBRIA = 1000
SAME = 1e-9  # equilibria that agree to this fraction in every state are one
# One state: f is sampled at these sizes, 6% apart, and at these fractions beside each root.
SIZES = np.geomspace(1e-30, 1e30, 2401)
BESIDE = np.geomspace(1e-8, 0.5, 160)
CROWD = 25  # more roots than this share those samples, or endless roots would take minutes
PARTS = 32  # a bracket is cut into so many, which narrows it to its last bit in
CUTS = 10
# Several states: the number of random starts in a round. Large systems get fewer.
STARTS = 300
MAX_ROUNDS = 6
NEIGHBOURS = 2  # further starts for each state of each equilibrium, up to this many over d²
MOST_NEIGHBOURS = 200_000
IDLE_ROUNDS = 3  # that find no more, after which that search ends


def search(family: Family, theta: np.ndarray, hint: np.ndarray | None = None) -> np.ndarray:
    """The equilibria (n, d), in ascending order of the sum of their states.

    A straight line of them counts as one. The search stops once it has over `MAX_EQUILIBRIA`.
    It looks closely around the state `hint`.
    """
    hints = np.zeros((0, family.d)) if hint is None else hint[None]
    with np.errstate(all="ignore"):
        found = (_bracket if family.d == 1 else _shoot)(family, theta, hints)
    return _in_order(found)


def _bracket(family: Family, theta: np.ndarray, hints: np.ndarray) -> np.ndarray:
    """With one state, f has at most one root between two of its turning points."""

    def f(x: np.ndarray) -> np.ndarray:
        return family.f(x[:, None], theta)[:, 0]

    def slope(x: np.ndarray) -> np.ndarray:
        return family.A(x[:, None], theta).sum(axis=(1, 2, 3))

    grid = np.r_[-SIZES, 0, SIZES]
    found = hints
    for round_ in range(MAX_ROUNDS):
        beside = BESIDE[:: -1 - len(found) // CROWD]
        grid = np.union1d(grid, found * np.r_[1 - beside, 1 + beside])
        turns = _sign_changes(slope, grid)
        grid = np.union1d(grid, turns)
        candidates = np.unique(np.r_[0, turns, _sign_changes(f, grid), grid[f(grid) == 0]])[:, None]
        x = candidates[at_rest(family, candidates, theta)]
        apart = ~_joined(family, x[:-1], x[1:], theta)
        group = np.cumsum(np.r_[0, apart])[: len(x)]
        # Within the blur around a double root, the exact place is 0 or else the turning point.
        order = np.lexsort((abs(x[:, 0]), ~np.isin(x[:, 0], np.r_[0, turns]), group))
        known = len(found)
        found = x[order][np.unique(group[order], return_index=True)[1]]
        settled = len(found) == known if round_ else not found.any()  # 0 has no sizes beside it
        if settled or len(found) > MAX_EQUILIBRIA:
            break
    return found + 0.0


def _sign_changes(function: Callable[[np.ndarray], np.ndarray], grid: np.ndarray) -> np.ndarray:
    """The points at which the function changes its sign, or its domain ends."""

    def sign(x: np.ndarray) -> np.ndarray:
        values = function(x)
        return np.where(np.isnan(values), 2, np.sign(values))

    signs = sign(grid)
    # A point of the grid at which the function is 0 is a root already.
    at = np.flatnonzero((signs[:-1] != signs[1:]) & (signs[:-1] != 0) & (signs[1:] != 0))
    low = grid[at]
    high = grid[at + 1]
    if not len(at):
        return low
    brackets = np.arange(len(at))
    for _ in range(CUTS):
        points = low[:, None] + (high - low)[:, None] * np.arange(PARTS + 1) / PARTS
        points[:, -1] = high
        first = (sign(points.ravel()).reshape(points.shape) != signs[at, None]).argmax(axis=1)
        low = points[brackets, first - 1]
        high = points[brackets, first]
    return np.where((abs(function(low)) < abs(function(high))) | (sign(high) == 2), low, high)


def _shoot(family: Family, theta: np.ndarray, hints: np.ndarray) -> np.ndarray:
    """Newton's method from starts of every size, and then from among what it has found."""
    rng = np.random.default_rng(0)
    shape = (max(min(STARTS, 1200 // family.d), 8), family.d)
    diagonal = np.geomspace(1e-12, 1e12, 25)[:, None] * np.ones(family.d)
    # The states may have units of their own, or share them.
    spread = rng.choice([1, 1, 6], (shape[0], 1))
    sizes = 10 ** (rng.uniform(-6, 9, (shape[0], 1)) + spread * rng.normal(size=shape))
    signs = [-1, 0, 1, 1, 1]  # equilibria often lie on a face, where a state is 0
    scattered = rng.choice(signs, shape) * sizes
    starts = np.vstack([np.zeros(family.d), hints, diagonal, -diagonal, scattered])
    found = np.zeros((0, family.d))
    for round_ in range(MAX_ROUNDS):
        known = len(found)
        found = _distinct(family, np.vstack([found, newton(family, starts, theta)]), theta)
        if len(found) > MAX_EQUILIBRIA or (round_ and len(found) == known):
            break
        # Give each state the size that it has in some equilibrium, or go between two of them.
        pool = np.vstack([found, hints]) if len(found) else np.ones((1, family.d))
        largest = abs(pool).max(axis=0)
        picked = abs(np.take_along_axis(pool, rng.integers(len(pool), size=shape), axis=0))
        picked = np.where(picked > 0, picked, np.where(largest > 0, largest, sizes))
        scattered = rng.choice(signs, shape) * picked * rng.lognormal(size=shape)
        pairs = rng.choice(pool, (2, min(len(pool) ** 2, shape[0])))
        starts = np.vstack([scattered, pairs.mean(axis=0)])
    return found


@np.errstate(all="ignore")
def with_neighbours(family: Family, found: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Those equilibria, and any others that are reached by changing one state at a time.

    Weakly coupled parts have one for every combination of their own: too many for random starts.
    """
    rng = np.random.default_rng(0)
    idle = 0
    while idle < IDLE_ROUNDS and 1 < len(found) <= MAX_EQUILIBRIA and family.d > 1:
        known = len(found)
        count = min(NEIGHBOURS * family.d * known, MOST_NEIGHBOURS // family.d**2 + 1)
        starts = found[np.arange(count) % known]
        changed = rng.integers(family.d, size=count)
        starts[np.arange(count), changed] = found[rng.integers(known, size=count), changed]
        landed = [newton(family, starts, theta, per_head=way) for way in (False, True)]
        found = _distinct(family, np.vstack([found, *landed]), theta)
        idle = 0 if len(found) > known else idle + 1
    return _in_order(found)


def _in_order(x: np.ndarray) -> np.ndarray:
    return x[np.argsort(x.sum(axis=1), kind="stable")]


def _distinct(family: Family, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """The finite rows, once each. Of those that are one, the smallest stands for all."""
    rest = x[np.isfinite(x).all(axis=1)]
    rest = rest[np.argsort(abs(rest).sum(axis=1), kind="stable")]
    # Most are repeats, and those are quicker to drop by their digits.
    fraction, power = np.frexp(rest)
    digits = np.c_[np.round(fraction / SAME), power]
    rest = rest[np.sort(np.unique(digits, axis=0, return_index=True)[1])]
    kept: list[np.ndarray] = []
    while len(rest) and len(kept) <= MAX_EQUILIBRIA:
        kept.append(rest[0])
        rest = rest[~_joined(family, rest[:1], rest, theta)]
    return np.array(kept).reshape(-1, family.d)


def _joined(family: Family, a: np.ndarray, b: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Whether two equilibria are one: they agree, or f is only rounding between them."""
    flat = np.ones(len(b), dtype=bool)
    for fraction in (1 / np.e, 1 / np.sqrt(2)):  # irrational, to fall on no third equilibrium
        between = a + fraction * (b - a)
        rounding = 2 * AT_REST * family.noise(between, theta)
        flat &= (abs(family.f(between, theta)) <= rounding).all(axis=1)
    return flat | (abs(a - b) <= SAME * abs(a)).all(axis=1)
