"""A gamma kernel as power series, and its integrals against polynomials.

With the shape k and y = lag / mean, the kernel is κ = (y exp(1 - y))^k / lag. Its constant factor
is left out, as an average is divided by the kernel's own integral. Each result comes in three
parts: its value, and its derivatives in the shape and in the mean.
"""

import math

import numpy as np

from nddekit.engine.mesh import TERMS
from nddekit.engine.primitives import Floats

from ..jit import inlined, shared
from .records import BY_MEAN, BY_SHAPE, LEAP, ORDER, VALUE, GammaKernel
from .routines import FINEST, spread_of, tolerance_of

INVERSE = 1 / np.arange(1, ORDER + TERMS + 1)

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
def weigh(kernel: GammaKernel, near: float, far: float, origin: float, width: float) -> float:
    """Fill `weights` with the integrals of κ times the powers of u = (origin - lag) / width.

    They run from the lag `near` towards `far`. Return the lag that one series could reach.
    """
    weights = kernel.weights
    for part in range(kernel.parts):
        for term in range(LEAP + 1):
            weights[part, term] = 0.0
    stop = min(far, kernel.convergence * SLOPE_RANGE * kernel.mean / kernel.shape)
    if 2 * near < stop:
        weigh_from_pole(kernel, stop, 1.0)
        if near > 0:
            weigh_from_pole(kernel, near, -1.0)
        centre = 0.0
        unit = -kernel.mean
    else:
        share = kernel.convergence / math.sqrt(strain(kernel, near))
        unit = min(near * share / (1 - share), (far - near) / 2)
        while unit > 0 and not converges(kernel, near + unit, unit):
            unit *= SHRINKAGE
        stop = far if 2 * unit == far - near else near + 2 * unit
        unit = (stop - near) / 2
        centre = near + unit
        expand(kernel, centre, unit)
        for part in range(kernel.parts):
            for term in range(TERMS):
                weights[part, term] = 2 * unit * series_moment(kernel, part, term)
    for part in range(kernel.parts):
        move_moments(weights[part], TERMS, unit / width, (origin - centre) / width)
    return stop


@shared
def weigh_from_pole(kernel: GammaKernel, lag: float, sign: float) -> None:
    """Add the integrals of κ times the powers of y, from 0 to a lag.

    That of yⁿ is the height there times yⁿ Sₙ, where Sₙ = (1 + k y Sₙ₊₁) / (k + n).
    """
    weights = kernel.weights
    sums = kernel.series
    k = kernel.shape
    y = lag / kernel.mean
    total = 0.0
    by_shape = 0.0
    for n in range(ORDER - 1, -1, -1):
        inverse = 1 / (k + n)
        following = total
        total = inverse + inverse * k * y * total
        by_shape = inverse * (y * following - total) + inverse * k * y * by_shape
        sums[VALUE, n] = total
        sums[BY_SHAPE, n] = by_shape
    hump = log_hump(y)
    factor = sign * math.exp(k * hump)
    for n in range(TERMS):
        weights[VALUE, n] += factor * sums[VALUE, n]
        weights[BY_SHAPE, n] += factor * (sums[BY_SHAPE, n] + hump * sums[VALUE, n])
        weights[BY_MEAN, n] += factor * k / kernel.mean * (y * sums[VALUE, n + 1] - sums[VALUE, n])
        factor *= y
