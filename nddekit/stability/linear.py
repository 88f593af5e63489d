"""Whether small disturbances of an equilibrium grow, and from which delay on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import brentq

from nddekit.checks import grid
from nddekit.progress import progress

from .spectrum import first_crossing, reach, rightmost
from .steady import MAX_POINTS, Family

MAX_ROOTS = 200
PHASES = np.r_[0:0.3:10j, np.geomspace(0.31, 80, 190)]  # delays to try, times a root's frequency
MAX_STRIDE = 8  # of those, the most that are passed over at once


def equilibria(model: Any, *, near: Any = None) -> np.ndarray:
    """The constant solutions, shape (n, d), in ascending order of the sum of their states.

    With many states some may be missed. With `near`, a state, only the nearest is returned.

    >>> import nddekit as nk
    >>> equilibria(nk.systems.logistic(a=0.5))
    array([[0.],
           [2.]])
    """
    family = Family(model, near)
    return family.equilibria(family.theta({})[0])


def roots(model: Any, count: int = 6, *, near: Any = None) -> np.ndarray:
    """The `count` rightmost distinct z for which a disturbance can go like exp(z t).

    They solve det(z I - A_0 - Σ A_k exp(-z τ_k)) = 0 at the largest equilibrium, or the one nearest
    to `near`, which is stable if all have Re z < 0. A conjugate pair is never split, so there may
    be one more; and without delayed feedback there are at most d.

    >>> import nddekit as nk
    >>> roots(nk.systems.logistic(r=1.0, tau=1.0), 2).round(6)
    array([-0.318132+1.337236j, -0.318132-1.337236j])
    """
    if count not in range(1, MAX_ROOTS + 1):
        raise ValueError(f"count is {count!r}, but must be a whole number from 1 to {MAX_ROOTS}.")
    A, lags = _linearised(Family(model, near), {})
    for asked in (int(count) // 2 + 1, int(count)):  # the first is enough unless many are real
        found: list[complex] = []
        for root in rightmost(A, lags, asked)[0]:
            if len(found) < count and np.isfinite(root):
                found += [root, root.conjugate()] if root.imag else [root]
        if len(found) >= count:
            break
    return np.array(found)


def critical_delay(model: Any, name: str | None = None, *, near: Any = None) -> float:
    """The least value of the delay parameter `name` at which the equilibrium is unstable.

    It is 0 if the equilibrium is unstable without delay, and infinity if no delay makes it so.
    The equilibrium is chosen as in `roots`, anew for each delay. `name` may be left out if only
    one parameter sets a delay. It is sought in steps of about 3%, and can miss a narrower window.

    >>> import nddekit as nk
    >>> round(critical_delay(nk.systems.logistic(r=1.0)), 6)
    1.570796
    """
    family = Family(model, near)
    names = list(family.equation.delay_parameters)
    name = names[0] if name is None and len(names) == 1 else name
    if name is None or name not in names:
        raise ValueError(f"name is {name!r}, but must be a parameter that sets a delay: {names}.")
    own = family.values[name]
    A, lags = _linearised(family, {name: np.array([0.0, own, own + 1])})
    louder = np.concatenate([A[:2, :1], 1.02 * A[:2, 1:]], 1)  # or a narrow peak could be missed
    # Roots can cross the axis only below this frequency, and do so within one turn of its phase.
    crossing = reach(louder, lags[:2], np.zeros(2)).max()
    pace = crossing or abs(np.linalg.eigvals(A[:2])).max() or 1.0
    rates = lags[2] - lags[1]  # at which the lags grow with the parameter
    values = PHASES / pace / (abs(rates).max() or 1)
    rounding = 1e-7 * pace  # a conserved quantity keeps one root at 0
    mere_delay = name not in family.coefficients
    if mere_delay and not crossing:  # then every delay is as stable as none
        values = values[:1]

    def excess(value: float, level: float) -> float:
        return _leading(family, {name: np.array([value])})[0].real - level

    low, level, resume, size = None, rounding, 0, 32 // family.d + 1
    for i in progress(range(len(values)), "critical delay"):
        if i < resume:
            continue
        part = values[i : i + size]
        for value, rate in zip(part, _leading(family, {name: part}).real, strict=True):
            if rate > rounding and low is None:  # unstable for as long as it has existed
                return float(value)
            if rate > rounding:
                return brentq(excess, low, value, (level,), xtol=1e-14 * value)
            if math.isnan(rate):
                low, level = None, rounding
            elif rate < -1e-6 * rounding:
                low, level = value, 0.0
            elif level:  # so far a root has always stood at 0
                low = value
        # Near the axis a root moves by about 3% of the pace in a step, or less. Allow twice that.
        stride = min(-rate / (0.06 * pace), MAX_STRIDE) if mere_delay and rate < 0 else 0
        resume = i + size + int(stride)
    # The pace may have been that of a fast loop with another delay, and the scan too short.
    if mere_delay and crossing and np.allclose(lags[0] + own * rates, lags[1]):
        return first_crossing(A[0], lags[0], rates, crossing)
    return math.inf


@dataclass(repr=False)
class Chart:
    """The rightmost root on a grid, one axis for each item of `axes`; NaN if no equilibrium."""

    axes: dict[str, np.ndarray]
    root: np.ndarray

    @property
    def stable(self) -> np.ndarray:
        """Where small disturbances die out."""
        return self.root.real < 0

    def __repr__(self) -> str:
        return f"Chart over {' and '.join(self.axes)}, stable at {self.stable.mean():.0%} of points"


def chart(model: Any, over: Mapping[str, Any], *, near: Any = None) -> Chart:
    """The first of `roots` at each point of a grid: one or two parameters, as name: values.

    >>> import nddekit as nk
    >>> chart(nk.systems.logistic(), {"tau": [1.0, 2.0], "r": [0.5, 1.0]}).stable
    array([[ True,  True],
           [ True, False]])
    """
    axes = grid(over, 2, MAX_POINTS)
    mesh = np.meshgrid(*axes.values(), indexing="ij")
    changes = {name: values.ravel() for name, values in zip(axes, mesh, strict=True)}
    return Chart(axes, _leading(Family(model, near), changes).reshape(mesh[0].shape))


def _linearised(family: Family, changes: dict) -> tuple[np.ndarray, np.ndarray]:
    A, lags = map(np.concatenate, zip(*family.linearise(family.theta(changes)), strict=True))
    if not np.isfinite(A[0]).all():
        raise ValueError(
            f"Found no equilibrium of {family.equation.name} at which it has a derivative. "
            "If there is one, give a guess as near=."
        )
    return np.where(np.isfinite(A), A, A[0]), lags


def _leading(family: Family, changes: dict) -> np.ndarray:
    """The rightmost root for each parameter set."""
    parts = []
    for A, lags in family.linearise(family.theta(changes)):
        root, good = np.full(len(A), np.nan + 0j), np.isfinite(A).all(axis=(1, 2, 3))
        root[good] = rightmost(A[good], lags[good], 1)[:, 0]
        parts.append(root)
    return np.concatenate(parts)
