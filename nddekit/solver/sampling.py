"""Following a function of time with quartics, so that the engine can read it as a history."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.arrays import all_finite, as_array
from nddekit.backends.compiled.driver import NO_TIMES
from nddekit.backends.tensor.capture import Watcher
from nddekit.backends.tensor.switches.pulses import GOLDEN
from nddekit.engine.mesh import DETAIL, SMOOTH, TERMS, WIDTH
from nddekit.models.pieces import POINTS, QUARTIC, Past, polynomial, quartics

Function = Callable[[Tensor], Tensor]  # from n times to (n, *shape)

MAX_PIECES = 8192
FIRST_PIECES = 8
# A function is first scanned at this many times, so that a narrow bump is noticed. One with a
# large state is scanned more coarsely, to keep to SCAN_NUMBERS in all.
SCAN_POINTS = 4096
SCAN_NUMBERS = 1_000_000
LEAST_POINTS = 64
FINER = 4  # a scan is made, if it has only glimpsed some pulse
STANDS_OUT = 10  # times the changes beside it, such a point does
FLOAT32_TOLERANCE = 1e-5  # the best that a function can do if it works in float32 inside
ROUNDING_UNITS = 20  # how far rounding alone may put a quartic from the function
JUMP_UNITS = 100  # and how far two quartics must be apart to make a jump
MARGIN = 1e-9  # of a history's reach, for the rounding of times
SLIVER = 1e-11  # of the whole stretch: how closely a jump is located
CORNER = 1e-7  # of it: a piece this narrow has been split for the sake of a corner
MARGIN_SHARE = 1e-3  # of its range on a piece: more than a quartic can move in the margin
TIME_ROUNDING = 1e-15  # of a time
NEGLIGIBLE = 1e-3  # of the largest derivative in a parameter: a smaller one needs no more digits
GRADIENT_SLACK = 100  # the tolerance of the derivatives in the parameters, over rtol

_TOO_ROUGH = (
    f"The history is too rough to follow with {MAX_PIECES} polynomials, or has pulses too brief to "
    "find, between t = {:.6g} and {:.6g}. It must draw no random numbers. Give samples or pulses "
    "as an nk.Series. If a gamma kernel reads that far back, let the history level off."
)

# From the values at all the points to the quartic's error at those that test it.
MISFIT = np.eye(len(POINTS))[1::2].copy()
MISFIT[:, ::2] -= np.vander(POINTS[1::2], TERMS, increasing=True) @ QUARTIC


def find_knots(
    function: Function,
    first: float,
    last: float,
    tolerance: float,
    hints: np.ndarray = NO_TIMES,
    sloped: bool = False,
) -> np.ndarray:
    """Knots from first to last, between which quartics match the function to the tolerance.

    There is a knot at each jump, and at each end of a stretch where the function is undefined.
    `hints` are further times to scan, in order.
    If `sloped`, the quartics match its slope too where that can be done, and corners get a knot.
    """
    scan = _Scan(function, first, last, hints)
    tries = [(tolerance, False), (max(tolerance, FLOAT32_TOLERANCE), False)]
    if sloped:
        tries.insert(0, (tolerance, True))
    for bound, with_slope in tries:
        scan.sloped = with_slope
        knots = _bisect(scan, np.linspace(first, last, FIRST_PIECES + 1), bound)
        while len(knots) <= MAX_PIECES and len(missed := scan.missed_by(knots, bound)):
            knots = _bisect(scan, np.union1d(knots, missed), bound)
        if len(knots) <= MAX_PIECES:
            return knots
    raise ValueError(_TOO_ROUGH.format(first, last))


def fit_quartics(function: Function, knots: np.ndarray, level: int, rtol: float) -> Past:
    """Quartics between the knots, with the function's gradients. Each knot gets the `level`.

    Neighbours that do not meet to within rtol make a jump. A piece on which the function is
    undefined is NaN, which matters only if the equation reads it.
    """
    values = _values(function, knots[:-1], knots[1:], POINTS[::2])
    shape = values.shape[2:]
    values = values.reshape(len(values), TERMS, -1)
    if not all_finite(values):
        values = _around_gaps(function, knots, values)
    if values.requires_grad or values.dtype is not torch.float64 or not values.is_cpu:
        coef = _Quartics.apply(values)
    else:
        coef = torch.from_numpy(quartics(values.numpy()))  # which is far quicker

    levels = np.full(len(knots), level)
    terms = as_array(coef)
    defined = np.isfinite(terms[:, 0])
    levels[1:-1][(defined[1:] != defined[:-1]).any(1)] = 1
    if rtol < math.inf:
        gap = abs(terms[:-1].sum(1) - terms[1:, 0])
        sizes = abs(terms).sum(1)
        size = np.maximum(sizes[:-1], sizes[1:])
        least = max(rtol, JUMP_UNITS * torch.finfo(coef.dtype).eps)
        levels[1:-1][(gap > least * size).any(1)] = 0
    coef = coef.reshape(len(coef), TERMS, *shape)
    past = Past.between(knots, coef, coef[-1].sum(0), levels)
    past.table[:-1, DETAIL] = past.table[:-1, WIDTH]
    return past


class _Quartics(torch.autograd.Function):
    """From values (pieces, points, numbers) to coefficients.

    It saves no tensor, so its graph outlasts a backward pass and can serve any number of solves.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return quartics(values)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return cotangent.new_tensor(QUARTIC.T) @ cotangent


def _around_gaps(function: Function, knots: np.ndarray, values: Tensor) -> Tensor:
    """The values (pieces, points, numbers) of a function that is not everywhere finite.

    A sliver that holds the edge of its domain is constant. The pieces that it is defined on are
    sampled again by themselves, or else a NaN would reach the gradient.
    """
    finite = values.isfinite()
    values = values.detach().where(finite, math.nan).nanmean(1, keepdim=True).expand_as(values)
    whole = finite.all(1)
    sound = (whole.any(1) & (whole == finite.any(1)).all(1)).cpu().numpy()
    values = values.clone()
    if sound.any():
        again = _values(function, knots[:-1][sound], knots[1:][sound], POINTS[::2])
        values[sound] = again.reshape(len(again), TERMS, -1)
    return values.where(values.isfinite(), math.nan)


def follow_gradient(function: Function, knots: np.ndarray, rtol: float) -> tuple[np.ndarray, int]:
    """Halve the pieces until they also follow the function's derivatives in its parameters.

    Those can be far rougher than the function: take b sin(ws) at b = 0. Step control cannot
    see them, so this also returns a level for the knots that makes steps stop on them.
    """
    watcher = Watcher(function)
    level = SMOOTH
    while torch.is_grad_enabled() and len(knots) <= MAX_PIECES // 2:
        left, right = knots[:-1], knots[1:]
        values = _values(watcher, left, right, POINTS)
        defined = _defined(values)
        if not (values.requires_grad and defined.any()):
            break
        if not defined.all():
            values = _values(watcher, left[defined], right[defined], POINTS)
        level = min(level, TERMS - 1)
        if _follows_gradient(values, (right - left)[defined], watcher, rtol):
            break
        knots = np.union1d(knots, (left + right) / 2)
        level = 1
    return knots, level


def _follows_gradient(values: Tensor, width: np.ndarray, watcher: Watcher, rtol: float) -> bool:
    """Whether a random sum of the quartics' errors has a gradient that is small enough."""
    values = values.reshape(len(values), len(POINTS), -1)
    misfit = values.new_tensor(MISFIT) @ values
    random = np.random.default_rng(0).normal(size=misfit.shape)
    weights = values.new_tensor(random * width[:, None, None])
    leaves = watcher.leaves
    with watcher.gathering():
        errors = torch.autograd.grad(misfit, leaves, weights, retain_graph=True)
        sizes = torch.autograd.grad(values[:, 1::2], leaves, weights, retain_graph=True)
    bound = GRADIENT_SLACK * max(rtol, 10 * torch.finfo(values.dtype).eps)
    floor = NEGLIGIBLE * max(size.norm().item() for size in sizes)
    pairs = zip(errors, sizes, strict=True)
    return not any(error.norm() > bound * (size.norm() + floor) for error, size in pairs)


def _values(function: Function, left: np.ndarray, right: np.ndarray, points: np.ndarray) -> Tensor:
    """The function at the points of each piece, as (pieces, points, *shape)."""
    times = left[:, None] + (right - left)[:, None] * points
    # Even a sliver is not read on its very ends, where a root may have an infinite slope.
    times[:, 0] = np.maximum(times[:, 0], np.nextafter(left, right))
    times[:, -1] = np.minimum(times[:, -1], np.nextafter(right, left))
    values = function(torch.from_numpy(times.ravel()))
    return values.reshape(*times.shape, *values.shape[1:])


def _defined(values: Tensor) -> np.ndarray:
    """Whether all of each piece's values are finite."""
    return np.isfinite(values.numpy(force=True)).reshape(len(values), -1).all(1)


@functools.lru_cache(maxsize=4)
def scattered(count: int) -> np.ndarray:
    """A point in each of `count` parts of [0, 1], placed so that no period keeps time with them."""
    parts = np.arange(count)
    return (parts + (parts + 1) * GOLDEN % 1) / count


class _Scan:
    """A function's values on a fine grid. They set its scale, and they find its bumps."""

    sloped = False  # whether a tolerance is a share of what a piece changes by, and not of its size

    @torch.no_grad()
    def __init__(self, function: Function, first: float, last: float, hints: np.ndarray) -> None:
        self.function = function
        probe = function(torch.tensor([last], dtype=torch.float64))
        self.eps = torch.finfo(probe.dtype).eps
        most = max(SCAN_NUMBERS // max(probe.numel(), 1), LEAST_POINTS)
        hints = hints[:: 1 + len(hints) // most]
        count = min(most, SCAN_POINTS)
        self._take(first, last, count, hints)
        while (glimpses := self._glimpses(hints)) and count < most:
            count *= FINER
            self._take(first, last, count, hints)
        if glimpses > 1 and count >= SCAN_NUMBERS:
            raise ValueError(_TOO_ROUGH.format(first, last))
        sizes = np.where(np.isfinite(self.values), abs(self.values), 0)
        self.scale = (self.times[1:] - self.times[:-1]) @ sizes[1:] / (last - first)
        self.length = last - first
        self.corner = CORNER * (last - first)
        # A piece this narrow is not split. If a quartic still misses, the function jumps in it.
        self.sliver = max(SLIVER * (last - first), 10 * TIME_ROUNDING * max(abs(first), abs(last)))

    @functools.cached_property
    def slope(self) -> np.ndarray:
        """The mean size of each number's slope."""
        changes = np.nan_to_num(abs(np.diff(self.values, axis=0)), posinf=0)
        return changes.sum(0) / self.length

    def _take(self, first: float, last: float, count: int, hints: np.ndarray) -> None:
        self.times = first + (last - first) * scattered(count)
        if len(hints):
            self.times = np.sort(np.append(self.times, hints), kind="stable")
        values = self.function(torch.from_numpy(self.times))
        self.values = as_array(values).reshape(len(self.times), -1)

    @np.errstate(all="ignore")
    def _glimpses(self, hints: np.ndarray) -> int:
        """How many pulses just one point has met. Others like them may have been missed."""
        rises = self.values[1:] - self.values[:-1]
        point, column = np.nonzero(rises[1:-2] * rises[2:-1] < 0)
        before, up, down, after = abs(rises[point + np.arange(4)[:, None], column])
        noise = FLOAT32_TOLERANCE * abs(self.values[point + 2, column])
        lone = np.minimum(up, down) > STANDS_OUT * np.maximum(before, after) + noise
        if not lone.any():
            return 0
        points = np.unique(point[lone])
        hinted = hints.searchsorted(self.times[np.stack([points, points + 4])])
        return int((hinted[0] == hinted[1]).sum())

    @torch.no_grad()
    def on_pieces(self, left: np.ndarray, right: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The function's values as (pieces, points, numbers)."""
        values = as_array(_values(self.function, left, right, points))
        return values.reshape(len(left), points.shape[-1], -1)

    def allowed(
        self, values: np.ndarray, left: np.ndarray, right: np.ndarray, tolerance: float
    ) -> np.ndarray:
        """How far each piece's quartic may be from the function, as (pieces, numbers)."""
        size = np.maximum(self.scale, abs(values).max(1))
        rounding = ROUNDING_UNITS * self.eps * size
        steepness = np.ptp(values, axis=1) / (right - left)[:, None]
        rounded_times = TIME_ROUNDING * abs(left)[:, None] * steepness
        if self.sloped:
            size = np.minimum(size, np.maximum(steepness, self.slope) * (right - left)[:, None])
        return tolerance * size + rounding + rounded_times

    @np.errstate(all="ignore")
    def missed_by(self, knots: np.ndarray, tolerance: float) -> np.ndarray:
        """Where each quartic that misses the scan is furthest from it, and the times beside."""
        left, right = knots[:-1], knots[1:]
        values = self.on_pieces(left, right, POINTS[::2])
        bounds = self.times.searchsorted(knots)
        bounds[[0, -1]] = 0, len(self.times)
        counts = bounds[1:] - bounds[:-1]  # of the scan's times in each piece
        theta = (self.times - left.repeat(counts)) / (right - left).repeat(counts)
        terms = quartics(values).swapaxes(0, 1).repeat(counts, 1)
        # Between its test points a quartic may be a few times worse with nothing amiss.
        allowed = (10 * self.allowed(values, left, right, tolerance)).repeat(counts, 0)
        excess = np.fmax.reduce(abs(polynomial(terms, theta[:, None]) - self.values) - allowed, 1)
        if not (excess > 0).any():
            return NO_TIMES
        piece = np.arange(len(left)).repeat(counts)
        inside = np.minimum(self.times - left[piece], right[piece] - self.times) > self.sliver
        missed = np.flatnonzero((excess > 0) & inside)
        missed = missed[np.argsort(-excess[missed])]
        _, furthest = np.unique(piece[missed], return_index=True)
        around = np.add.outer(missed[furthest], np.arange(-1, 2))
        return np.setdiff1d(self.times.take(around, mode="clip"), knots)


def _bisect(scan: _Scan, knots: np.ndarray, tolerance: float) -> np.ndarray:
    """Split the pieces that miss the function. A jump costs one knot, and not a run of slivers."""
    finer, jumps = _split(scan, knots, tolerance)
    if len(jumps):
        finer, _ = _split(scan, np.union1d(knots, jumps), tolerance)
    return finer


@np.errstate(all="ignore")
def _split(scan: _Scan, knots: np.ndarray, tolerance: float) -> tuple[np.ndarray, list[float]]:
    left, right = knots[:-1], knots[1:]
    jumps: list[float] = []
    halved = 0  # how many pieces the present ones are the halves of
    while 0 < len(left) <= MAX_PIECES:
        # The points stop short of a piece's ends. Two more look for a jump in those margins.
        edge = np.minimum(scan.sliver / (right - left), POINTS[0])[:, None]
        wider = scan.on_pieces(left, right, np.concatenate([edge, POINTS + 0 * edge, 1 - edge], 1))
        values = wider[:, 1:-1]
        finite = np.isfinite(values)
        on_edge = (finite.any(1) & ~finite.all(1)).any(1)
        misfit = abs(MISFIT @ (values - values[:, :1])).max(1)  # exact for a constant
        in_margins = abs(wider[:, :: len(POINTS) + 1] - values[:, :: len(POINTS) - 1]).max(1)
        misfit = np.fmax(misfit, in_margins - MARGIN_SHARE * np.ptp(values, axis=1))
        bad = (misfit > scan.allowed(values, left, right, tolerance)).any(1) | on_edge
        if not (bad.any() or scan.sloped):
            break
        middle = (left + right) / 2
        narrow = right - left < scan.sliver
        jumps.extend(middle[bad & narrow & ~on_edge])
        jumps.extend([*left[narrow & on_edge], *right[narrow & on_edge]])
        if scan.sloped and halved:  # halving stops on a corner only when rounding hides it
            hidden = ~(bad[:halved] | bad[halved:]) & (right - left < scan.corner)[:halved]
            jumps.extend(right[:halved][hidden])
        split = bad & ~narrow
        halved = split.sum()
        knots = np.append(knots, middle[split])
        left, right = np.append(left[split], middle[split]), np.append(middle[split], right[split])
    return np.sort(knots), jumps
