"""Many solves of one equation on NumPy arrays, for fits and scans."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nddekit.arrays import as_array
from nddekit.engine.kernel import SOLVE
from nddekit.engine.settings import settings
from nddekit.models.equation import Equation
from nddekit.models.pieces import Past
from nddekit.models.series import Series

from .native import EPS, MAX_STEPS, NO_TIMES, Arrays, Batch, input_pieces


class Simulator:
    """Solutions and their exact forward sensitivities, without the cost of PyTorch.

    A member that fails is NaN from the time that it reached.

    Parameters
    ----------
    t : (n,)
        The initial time, then output times in any order.
    tangent_rtol
        The tolerance of the sensitivities: ten times `rtol` by default, and none if infinite.
    """

    def __init__(
        self,
        equation: Equation,
        t: Any,
        *,
        inputs: Mapping[str, Series] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        tangent_rtol: float | None = None,
        max_steps: int = MAX_STEPS,
    ) -> None:
        self.equation, self.t = equation, np.array(t, dtype=np.float64)
        self.options = settings(EPS, max_steps, rtol=rtol, atol=atol)
        self.tangent_rtol = min(tangent_rtol or 10 * self.options.rtol, 1e100)
        table, coef = input_pieces(equation, inputs)
        self.inputs = table, as_array(coef).reshape(*coef.shape[:2], math.prod(coef.shape[2:]), 1)

    def values(self, params: Any, past: Past) -> np.ndarray:
        """x as (batch, len(t), d), for params (batch, P) and a past of shape (batch, d) or (d,)."""
        return self._run(params, past, 1, None)[:, :, 0]

    def tangents(self, params: Any, past: Past, seeds: Any) -> np.ndarray:
        """x and its derivatives as (batch, len(t), 1 + Q, d), along the seeds (Q, P).

        The past has the shape (batch, 1 + Q, d) or (1 + Q, d): its value, then its derivatives.
        """
        seeds = np.array(seeds, dtype=np.float64)
        if seeds.shape[1:] != (len(self.equation.parameters),):
            raise ValueError(f"Seeds of shape {seeds.shape} need a column for each parameter.")
        return self._run(params, past, 1 + len(seeds), seeds)

    def _run(self, params: Any, past: Past, lanes: int, seeds: np.ndarray | None) -> np.ndarray:
        d = len(self.equation.states)
        params = np.atleast_2d(np.ascontiguousarray(params, dtype=np.float64))
        coef = as_array(past.coef).reshape(*past.coef.shape[:2], -1, lanes * d)
        start = as_array(past.start).reshape(-1, lanes * d)
        (size,) = np.broadcast_shapes(
            len(params), coef.shape[2], len(start), self.inputs[1].shape[2]
        )
        if params.shape[1] != len(self.equation.parameters) or len(coef) != len(past.table) - 1:
            raise ValueError("The parameters or the past do not have the equation's shape.")
        arrays = Arrays(params, *self.inputs, past.table, coef, start, NO_TIMES)
        span = self.t[0], self.t.max()
        options = self.options.watchful(span) if self.equation.lowered.pulsed else self.options
        batch = Batch(self.equation, options, span, arrays)
        batch.seeds, batch.tangent_rtol = seeds, self.tangent_rtol
        values = np.empty((len(self.t), size, lanes * d))
        batch.run(SOLVE, self.t, values)
        return values.reshape(len(self.t), size, lanes, d).swapaxes(0, 1)
