"""Explicit Runge-Kutta methods with dense output."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

TERMS = 5  # the past is stored as polynomials of degree four at most


@dataclass(frozen=True)
class Tableau:
    """A method as weights on the rows (x, h k_1, ..., h k_s) of one step.

    Row i of `a` makes the state of stage i, and its last two rows make the new state and the
    error estimate. Row r of `dense` makes the coefficient of θ^r in x(t + θh).
    """

    order: int
    c: np.ndarray
    a: np.ndarray
    dense: np.ndarray

    @property
    def adaptive(self) -> bool:
        """Whether the method estimates its own error."""
        return bool(self.a[-1].any())


def _tableau(
    order: int,
    a: Sequence[Sequence[float]],
    dense: Sequence[Sequence[float]] | np.ndarray,
    error: Sequence[float] | float = 0.0,
) -> Tableau:
    stages = len(a) + 1
    polynomial = np.zeros((len(dense) + 1, stages + 1))
    polynomial[0, 0] = 1.0
    polynomial[1:, 1:] = dense
    weights = np.zeros((stages + 2, stages + 1))
    weights[:stages, 0] = 1.0
    for i, row in enumerate(a, start=1):
        weights[i, 1 : 1 + i] = row
    weights[-2] = polynomial.sum(axis=0)
    weights[-1, 1:] = error
    return Tableau(order, weights[:stages, 1:].sum(axis=1).round(15), weights, polynomial)


def _dormand_prince() -> Tableau:
    """The 5(4) pair, whose last stage is the next step's first, with Shampine's quartic."""
    a = [
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
    ]
    error = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]
    bulge = [
        -12715105075 / 11282082432,
        0,
        87487479700 / 32700410799,
        -10690763975 / 1880347072,
        701980252875 / 199316789632,
        -1453857185 / 822651844,
        69997945 / 29380423,
    ]
    b, first, last = np.append(a[-1], 0), np.eye(7)[0], np.eye(7)[6]
    # The cubic through both ends' values and slopes, plus a multiple of θ²(1 - θ)².
    cubic = np.array([first, 3 * b - 2 * first - last, first + last - 2 * b, 0 * b])
    return _tableau(5, a, cubic + np.outer([0, 1, -2, 1], bulge), error)


METHODS = {
    "dopri5": _dormand_prince(),
    "euler": _tableau(1, [], [[1]]),
    "heun": _tableau(2, [[1]], [[1, 0], [-1 / 2, 1 / 2]]),
    "rk4": _tableau(
        4,
        [[1 / 2], [0, 1 / 2], [0, 0, 1]],
        [[1, 0, 0, 0], [-3 / 2, 1, 1, -1 / 2], [2 / 3, -2 / 3, -2 / 3, 2 / 3]],
    ),
}
