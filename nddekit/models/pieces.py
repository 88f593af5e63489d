"""Histories and inputs in the form that the engine reads: piecewise polynomials."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nddekit.arrays import as_array, as_tensor
from nddekit.engine.mesh import (
    COLUMNS,
    DETAIL,
    EARLIEST,
    LATEST,
    LEFT,
    LEVEL,
    OPENING,
    TERMS,
    WIDTH,
)
from nddekit.engine.problem import Array

# Chebyshev points, drawn in a little so that a jump at a knot is seen from each piece's own side.
# Every other one defines a quartic, and those between can test it.
POINTS = 0.5 - 0.499995 * np.cos(np.linspace(0, np.pi, 9))
QUARTIC = np.linalg.inv(np.vander(POINTS[::2], increasing=True))  # from values to coefficients
SPREAD = np.stack([np.ones(TERMS), POINTS[::2]])  # from a piece's left and width to their times


def tabulate(
    left: ArrayLike,
    width: ArrayLike,
    level: ArrayLike,
    earliest: float = -math.inf,
    latest: float = math.inf,
) -> np.ndarray:
    """One source's rows. `level` is the lowest derivative that jumps at each piece's left end.

    The first piece continues to the left, and a lookup outside [earliest, latest] is an error.
    """
    table = np.empty((np.size(left), COLUMNS))
    table[:, LEFT] = left
    table[:, WIDTH] = width
    table[:, LEVEL] = level
    table[:, DETAIL] = math.inf
    table[:, EARLIEST] = earliest
    table[:, LATEST] = latest
    table[0, LEVEL] = OPENING
    return table


def evaluate(table: np.ndarray, coef: Array, s: Array, sloping: bool = False) -> Array:
    """The pieces at the times s, or their slopes, as (*s.shape, *shape).

    `coef` and `s` are both arrays or both tensors. Before their start the pieces are constant.
    """
    times = as_array(s) if isinstance(s, Tensor) else s
    piece = table[1 : len(coef), LEFT].searchsorted(times, side="right")
    left = table[piece, LEFT]
    width = table[piece, WIDTH]
    spread = (*s.shape, *[1] * (coef.ndim - 2))
    if isinstance(s, Tensor):
        width = s.new_tensor(width)
        u = ((s - s.new_tensor(left)) / width).clamp(min=0).to(coef).reshape(spread)
        terms = list(coef[torch.as_tensor(piece)].unbind(s.ndim))
        width = width.to(coef)
    else:
        u = np.maximum((s - left) / width, 0).reshape(spread)
        terms = list(coef.swapaxes(0, 1)[:, piece])
    if sloping:
        terms = [power * term / width.reshape(spread) for power, term in enumerate(terms)][1:]
    return polynomial(terms, u)


def quartics(values: Array) -> Array:
    """From values at every other point, (pieces, points, numbers), to coefficients."""
    matrix: Any = values.new_tensor(QUARTIC) if isinstance(values, Tensor) else QUARTIC
    coef = matrix @ (values - values[:, :1])  # exact for a constant
    coef[:, 0] += values[:, 0]
    return coef


def polynomial(terms: Sequence[Array], u: Array) -> Array:
    """terms[0] + terms[1] u + terms[2] u² + ..."""
    value = terms[-1]
    for term in reversed(terms[:-1]):
        value = value * u + term
    return value


_CONSTANT = tabulate([-1.0, 0.0], 1.0, [OPENING, 1])


class Past(NamedTuple):
    """A history and the value at the initial time, as tensors or as NumPy arrays.

    Attributes
    ----------
    table : (pieces + 1, columns)
        See `tabulate`. The last row stands for the first step, at the initial time.
    coef : (pieces, terms, *shape)
        The coefficients of 1, u, ..., u⁴, or of the first few, where u = (s - left) / width.
    start : shape
    """

    table: np.ndarray
    coef: Array
    start: Array

    @classmethod
    def constant(cls, value: Array, t0: float) -> "Past":
        """The history that has one value throughout."""
        table = _CONSTANT.copy()
        table[0, LEFT] = t0 - 1
        table[1, LEFT] = t0
        return cls(table, value[None, None], value)

    @classmethod
    def between(cls, knots: np.ndarray, coef: Array, start: Array, level: ArrayLike) -> "Past":
        """Pieces between knots that end at the initial time, with a level for each knot."""
        table = tabulate(knots, 1.0, level)
        table[:-1, WIDTH] = knots[1:] - knots[:-1]
        return cls(table, coef, start)

    def jumping_to(self, start: Array) -> "Past":
        """The same history, followed by a jump to `start` at the initial time."""
        table = self.table.copy()
        table[-1, LEVEL] = 0
        return Past(table, self.coef, start)

    def since(self, time: float) -> "Past":
        """The same past, without the pieces that end before this time."""
        first = int(self.table[:-1, LEFT].searchsorted(time)) - 1
        if first <= 0:
            return self
        table = self.table[first:].copy()
        table[0, LEVEL] = OPENING
        table[0, EARLIEST] = table[0, LEFT]
        return Past(table, self.coef[first:], self.start)

    def tensors(self) -> "Past":
        """The same past as tensors."""
        if isinstance(self.start, Tensor) and isinstance(self.coef, Tensor):
            return self
        return Past(self.table, as_tensor(self.coef, "coef"), as_tensor(self.start, "start"))

    def detached(self) -> "Past":
        """A copy as tensors, outside autograd's graph."""
        table, coef, start = self.tensors()
        return Past(table, coef.detach().clone(), start.detach().clone())

    def spread_to(self, shape: tuple[int, ...]) -> "Past":
        """The same past of tensors, broadcast to states of this shape."""
        own = self.coef.shape[2:]
        coef = self.coef.reshape(*self.coef.shape[:2], *[1] * (len(shape) - len(own)), *own)
        return Past(self.table, coef.expand(-1, -1, *shape), self.start.expand(shape))

    def then(self, later: "Past") -> "Past":
        """This past, followed by one that begins where it ends."""
        table = np.concatenate([self.table[:-1], later.table])
        count, terms, *shape = self.coef.shape
        table[count, LEVEL] = self.table[-1, LEVEL]
        coef: Any
        if type(self.coef) is type(later.coef) is np.ndarray and (*shape,) == later.start.shape:
            coef = np.zeros((len(table) - 1, TERMS, *shape))
            coef[:count, :terms] = self.coef
            coef[count:] = later.coef
            return Past(table, coef, later.start)
        later = later.tensors()
        earlier = self.tensors().spread_to(later.start.shape).coef.to(later.coef)
        if terms < TERMS:
            missing = earlier.new_zeros(count, TERMS - terms, *earlier.shape[2:])
            earlier = torch.cat([earlier, missing], 1)
        return Past(table, torch.cat([earlier, later.coef]), later.start)
