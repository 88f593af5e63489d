"""Histories and inputs in the form that the engine reads: piecewise polynomials."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nddekit.arrays import as_array
from nddekit.engine.work import OPENING

LEFT, WIDTH, LEVEL, EARLIEST, LATEST = range(5)
# Chebyshev points, drawn in a little so that a jump at a knot is seen from each piece's own side.
# Every other one defines a quartic, and those between can test it.
POINTS = 0.5 - 0.499995 * np.cos(np.linspace(0, np.pi, 9))
QUARTIC = np.linalg.inv(np.vander(POINTS[::2], increasing=True))  # from values to coefficients


def tabulate(
    left: Any, width: Any, level: Any, earliest: float = -math.inf, latest: float = math.inf
) -> np.ndarray:
    """One source's rows. `level` is the lowest derivative that jumps at each piece's left end.

    The first piece continues to the left, and a lookup outside [earliest, latest] is an error.
    """
    table = np.empty((len(left), 5))
    table[:, LEFT], table[:, WIDTH], table[:, LEVEL] = left, width, level
    table[:, EARLIEST], table[:, LATEST] = earliest, latest
    table[0, LEVEL] = OPENING
    return table


def evaluate(table: np.ndarray, coef: Tensor, s: Tensor) -> Tensor:
    """The pieces at the times s, as (*s.shape, *shape). Before their start they are constant."""
    piece = np.searchsorted(table[1 : len(coef), LEFT], as_array(s), side="right")
    left, width = s.new_tensor(table[piece, LEFT]), s.new_tensor(table[piece, WIDTH])
    theta = ((s - left) / width).clamp(min=0).to(coef).reshape(s.shape + (1,) * (coef.ndim - 2))
    *terms, value = coef[torch.as_tensor(piece)].unbind(s.ndim)
    for term in reversed(terms):
        value = value * theta + term
    return value


class Past(NamedTuple):
    """A history and the value at the initial time, as tensors or as NumPy arrays.

    Attributes
    ----------
    table : (pieces + 1, 5)
        See `tabulate`. The last row stands for the first step, at the initial time.
    coef : (pieces, terms, *shape)
        The coefficients of 1, θ, ..., θ⁴, or of the first few, where θ = (s - left) / width.
    start : shape
    """

    table: np.ndarray
    coef: Any
    start: Any

    @classmethod
    def constant(cls, value: Any, t0: float) -> "Past":
        """The history that has one value throughout."""
        rows = [(t0 - 1, 1.0, OPENING, -math.inf, math.inf), (t0, 1.0, 1.0, 0.0, 0.0)]
        return cls(np.array(rows), value[None, None], value)

    @classmethod
    def between(cls, knots: Any, coef: Any, start: Any, level: Any) -> "Past":
        """Pieces between knots that end at the initial time, with a level for each knot."""
        return cls(tabulate(knots, np.append(np.diff(knots), 1.0), level), coef, start)

    def jumping_to(self, start: Any) -> "Past":
        """The same history, followed by a jump to `start` at the initial time."""
        table = self.table.copy()
        table[-1, LEVEL] = 0
        return Past(table, self.coef, start)
