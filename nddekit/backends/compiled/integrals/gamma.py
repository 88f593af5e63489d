"""A gamma kernel as power series, and its integrals against polynomials.

With the shape k and y = lag / mean, the kernel is κ = (y exp(1 - y))^k / lag. Its constant factor
is left out, as an average is divided by the kernel's own integral. Each result comes in three
parts: its value, and its derivatives in the shape and in the mean.
"""

import math

import numpy as np

from nddekit.engine.primitives import Floats

from ..jit import inlined, shared
from .bodies import PLACES
from .records import BY_MEAN, BY_SHAPE, NODES, ORDER, VALUE, GammaKernel
from .routines import FINEST, spread_of, tolerance_of

INVERSE = 1 / np.arange(1, ORDER + NODES + 1)
TO_NODES = np.linalg.inv(np.vander(PLACES, increasing=True)).T.copy()  # weights, from moments in z

# Three things limit the range of a series: the pole at the lag 0, and the slope and the bend of
# log κ. The last terms of these three series are as large as each other:
#     1 / (1 - z),  exp(SLOPE_RANGE z),  exp((BEND_RANGE z)² / 2)
SLOPE_RANGE = math.factorial(ORDER) ** (1 / ORDER)
BEND_RANGE = math.sqrt(2) * math.factorial(ORDER // 2) ** (1 / ORDER)
NARROW = 3.0  # a kernel with less spread than this has no weight within reach of its pole
LONGEST = 1e290
# When a dose comes later, so does the decay that follows it. In a fast state those two derivatives
# are huge and nearly cancel, so a series is then held to this share of the tolerance.
JUMP_SHARE = 1e-5
SHRINKAGE = 0.85  # of a range that is too wide


@inlined
def set_kernel(kernel: GammaKernel, shape: float, mean: float, rtol: float, jumpy: int) -> None:
    """Take on a shape and a mean."""
    if shape != kernel.shape or rtol != kernel.rtol or jumpy != kernel.jumpy:
        kernel.tolerance = tolerance_of(rtol, shape)
        kernel.spread = spread_of(rtol, shape)
        truncation = max(JUMP_SHARE * kernel.tolerance, FINEST) if jumpy else kernel.tolerance
        kernel.convergence = truncation ** (1 / ORDER)
    kernel.shape = shape
    kernel.mean = mean
    kernel.rtol = rtol
    kernel.jumpy = jumpy
    narrow = kernel.spread < NARROW
    kernel.nearest = mean * math.exp(-kernel.spread) if narrow else 0.0


@inlined
def is_proper(kernel: GammaKernel) -> bool:
    """Whether it is a kernel at all, and its lags are within a double's range."""
    return kernel.shape > 0 and kernel.mean >= 0 and kernel.mean * (1 + kernel.spread) < LONGEST


@inlined
def log_hump(y: float) -> float:
    """The logarithm of y exp(1 - y)."""
    return math.log(y) - (y - 1)


@inlined
def height(kernel: GammaKernel, lag: float) -> float:
    """κ times the lag."""
    return math.exp(kernel.shape * log_hump(lag / kernel.mean))


@inlined
def strain(kernel: GammaKernel, lag: float) -> float:
    """The square of the factor by which a series about this lag falls short of the pole."""
    slope = kernel.shape * (1 - lag / kernel.mean) - 1
    return 1 + slope * slope * SLOPE_RANGE**-2 + kernel.shape * BEND_RANGE**-2


@inlined
def converges(kernel: GammaKernel, lag: float, radius: float) -> bool:
    """Whether the series about a lag is accurate within this radius."""
    return radius < lag and (radius / lag) ** 2 * strain(kernel, lag) <= kernel.convergence**2


@shared
def expand(kernel: GammaKernel, lag: float, radius: float) -> None:
    """Fill `series` with the coefficients in z of κ(lag - radius z).

    They follow from the equation lag κ' = (k - 1 - k y) κ, and from its derivative in k.
    """
    series = kernel.series
    k = kernel.shape
    y = lag / kernel.mean
    dy = -radius / kernel.mean
    ratio = -radius / lag
    hump = log_hump(y)
    slope = k * (1 - y) - 1
    term = math.exp(k * hump) / lag
    before = 0.0
    if kernel.parts == 1:
        for n in range(ORDER):
            series[VALUE, n] = term
            factor = ratio * INVERSE[n]
            term, before = factor * (slope - n) * term - factor * k * dy * before, term
        return
    by_shape = hump * term
    by_shape_before = 0.0
    for n in range(ORDER):
        excess = (y - 1) * term + dy * before  # the coefficient of (y - 1) κ
        series[VALUE, n] = term
        series[BY_SHAPE, n] = by_shape
        series[BY_MEAN, n] = k / kernel.mean * excess
        factor = ratio * INVERSE[n]
        now = factor * (slope - n)
        then = factor * k * dy
        following = now * by_shape - (then * by_shape_before + factor * excess)
        by_shape, by_shape_before = following, by_shape
        term, before = now * term - then * before, term


@inlined
def series_moment(kernel: GammaKernel, part: int, power: int) -> float:
    """The mean of the series times a power of z, from -1 to 1."""
    total = 0.0
    for n in range(power % 2, ORDER, 2):
        total += kernel.series[part, n] * INVERSE[n + power]
    return total


@inlined
def move_moments(moments: Floats, count: int, scale: float, shift: float) -> None:
    """Turn the moments in z into those in scale z + shift."""
    power = 1.0
    for n in range(count):
        moments[n] *= power
        power *= scale
    for row in range(1, count):  # of Pascal's triangle
        for n in range(count - 1, row - 1, -1):
            moments[n] += shift * moments[n - 1]


@inlined
def unmove_moments(lam: Floats, count: int, scale: float, shift: float) -> None:
    """Transpose `move_moments`."""
    for row in range(count - 1, 0, -1):
        for n in range(row, count):
            lam[n - 1] += shift * lam[n]
    power = 1.0
    for n in range(count):
        lam[n] *= power
        power *= scale


@shared
def weigh(kernel: GammaKernel, near: float, far: float) -> None:
    """Fill `weights` with those of the nodes of a stretch between two lags."""
    clear_moments(kernel)
    radius = (far - near) / 2
    middle = near + radius
    stop = min(far, kernel.convergence * SLOPE_RANGE * kernel.mean / kernel.shape)
    if 2 * near < stop:  # then the difference of two ranges from the pole loses few digits
        add_from_pole(kernel, stop, middle, radius, 1.0)
        if near > 0:
            add_from_pole(kernel, near, middle, radius, -1.0)
        near = stop
    while near < far:
        stop = reach(kernel, near, far)
        half = (stop - near) / 2
        expand(kernel, near + half, half)
        for part in range(kernel.parts):
            for power in range(NODES):
                kernel.spare[power] = 2 * half * series_moment(kernel, part, power)
            add_moments(kernel, part, half / radius, (middle - (near + half)) / radius)
        near = stop
    weigh_nodes(kernel)


@inlined
def reach(kernel: GammaKernel, near: float, far: float) -> float:
    """How far one series can go from the lag `near`, towards `far`."""
    share = kernel.convergence / math.sqrt(strain(kernel, near))
    radius = min(near * share / (1 - share), (far - near) / 2)
    while radius > 0 and not converges(kernel, near + radius, radius):
        radius *= SHRINKAGE
    return near + 2 * radius if 0 < 2 * radius < far - near else far


@inlined
def clear_moments(kernel: GammaKernel) -> None:
    """Begin a stretch."""
    for entry in range(kernel.moments.size):
        kernel.moments.flat[entry] = 0.0


@shared
def add_moments(kernel: GammaKernel, part: int, scale: float, shift: float) -> None:
    """Add the moments in `spare`, which are in z, to those in scale z + shift."""
    move_moments(kernel.spare, NODES, scale, shift)
    for power in range(NODES):
        kernel.moments[part, power] += kernel.spare[power]


@shared
def weigh_point(kernel: GammaKernel, radius: float) -> None:
    """`weigh` for a kernel whose mean is 0, and a stretch that has the lag 0 in its middle."""
    clear_moments(kernel)
    kernel.moments[VALUE, 0] = 1.0
    kernel.moments[BY_MEAN, 1] = -1 / radius
    weigh_nodes(kernel)


@inlined
def weigh_nodes(kernel: GammaKernel) -> None:
    """Fill `weights` from `moments`."""
    for part in range(kernel.parts):
        for node in range(NODES):
            total = 0.0
            for power in range(NODES):
                total += TO_NODES[node, power] * kernel.moments[part, power]
            kernel.weights[part, node] = total


@shared
def add_from_pole(
    kernel: GammaKernel, lag: float, middle: float, radius: float, sign: float
) -> None:
    """Add to `moments` those from 0 to a lag, for the stretch with this middle and radius.

    The integral of κ (s / lag)ⁿ is the height at the lag times Sₙ = (1 + k y Sₙ₊₁) / (k + n).
    """
    sums = kernel.series
    k = kernel.shape
    y = lag / kernel.mean
    hump = log_hump(y)
    factor = sign * math.exp(k * hump)
    total = 0.0
    by_shape = 0.0
    for n in range(ORDER - 1, -1, -1):
        inverse = 1 / (k + n)
        following = total
        total = inverse + inverse * k * y * total
        by_shape = inverse * (y * following - total) + inverse * k * y * by_shape
        sums[VALUE, n] = total
        sums[BY_SHAPE, n] = by_shape + hump * total
        sums[BY_MEAN, n] = k / kernel.mean * (y * following - total)
    for part in range(kernel.parts):
        for power in range(NODES):
            kernel.spare[power] = factor * sums[part, power]
        add_moments(kernel, part, -lag / radius, middle / radius)
