"""Training a network, its delays and the curve through the data together, by L-BFGS.

The loss on slopes needs no solver, and is taken a thousand times. So its gradient is written out
in NumPy, where a call costs a tenth of what autograd's does.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse

from nddekit.errors import SolveError
from nddekit.models.series import Series

from .curve import Curve, Stencil
from .flows import NeuralDDE
from .windows import Batch

KNOTS = 2  # of the curve's correction, in each unit of time
WEIGHT_DECAY = 1e-2
MEMORY = 15  # steps, from which L-BFGS judges the curvature
WALL = 100.0  # the loss of a failed solve, from which a line search backs away

Loss = Callable[[], float]  # which also adds to the trainer's gradient


class Trainer:
    """Changes a layer's tanh `MLP` and its delays in place. The curve as it stands is `values`.

    `vector` holds the network's parameters, the delays and a smooth correction to the curve.
    """

    def __init__(self, layer: NeuralDDE, curve: Curve) -> None:
        self.layer = layer
        self.curve = curve
        self.parameters = list(layer.field.parameters())  # type: ignore[attr-defined]
        size, states = curve.values.shape
        knots = max(4, min(size, round(KNOTS * curve.span)))
        # The root gives the correction a gradient of the same size as the weights have.
        self.spread = knots**0.5 * Stencil.at(np.linspace(0, knots - 1, size), knots).matrix()
        self.gather = self.spread.T
        self.samples = curve.stencil(curve.t).matrix()
        self.unsample = self.samples.T

        arrays = [p.detach().numpy() for p in (*self.parameters, layer.delays)]
        arrays.append(np.zeros((knots, states)))
        self.vector = np.concatenate(arrays, axis=None)
        self.gradient = np.zeros_like(self.vector)
        ends = np.cumsum([array.size for array in arrays])
        self.weight_count = ends[-3]

        def parts(flat: np.ndarray) -> list[np.ndarray]:
            pieces = zip(np.split(flat, ends[:-1]), arrays, strict=True)
            return [piece.reshape(array.shape) for piece, array in pieces]

        *self.weights, self.delays, self.correction = parts(self.vector)
        *self.by_weights, self.by_delays, self.by_correction = parts(self.gradient)
        for tensor, array in zip([*self.parameters, layer.start], parts(self.vector), strict=False):
            tensor.data = torch.from_numpy(array)
        self.values = curve.values
        self.by_values = np.zeros_like(self.values)

    def objective(self, vector: np.ndarray, loss: Loss, share: float) -> tuple[float, np.ndarray]:
        """The logarithm of the loss plus a `share` of the curve's misfit, and its gradient.

        Beside a logarithm, weight decay weakens as the data grow cleaner.
        """
        self._move_to(vector)
        self.gradient[:] = 0
        self.by_values[:] = 0
        try:
            total = loss() + (self._misfit(share) if share else 0)
        except SolveError:
            return WALL, np.zeros_like(vector)
        self.by_correction += self.gather @ self.by_values
        gradient = self.gradient[: len(vector)] / total
        weights = vector[: self.weight_count]
        decay = 1 + WEIGHT_DECAY * weights @ weights
        gradient[: self.weight_count] += 2 * WEIGHT_DECAY / decay * weights
        return math.log(total * decay), gradient

    def minimise(
        self, loss: Loss, share: float, steps: int, box: np.ndarray, tick: Callable[[], object]
    ) -> None:
        """Minimise `objective`, with the delays in the box. With no share the curve stays put."""
        from scipy.optimize import Bounds, minimize  # slow to import, and the layers do without it

        free = self.vector.size - (0 if share else self.correction.size)
        limits = np.full((2, free), [[-np.inf], [np.inf]])
        limits[:, self.weight_count :][:, : len(box)] = box.T
        found = minimize(
            self.objective,
            self.vector[:free].copy(),
            args=(loss, share),
            method="L-BFGS-B",
            jac=True,
            bounds=Bounds(*limits),
            callback=lambda _: tick(),
            options={"maxfun": steps, "maxcor": MEMORY},
        )
        self._move_to(found.x)

    def _move_to(self, vector: np.ndarray) -> None:
        self.vector[: len(vector)] = vector
        self.values = self.curve.values + self.spread @ self.correction

    def _misfit(self, share: float) -> float:
        miss = np.where(self.curve.seen, self.samples @ self.values - self.curve.data, 0)
        factor = share / np.count_nonzero(self.curve.seen)
        self.by_values += self.unsample @ (2 * factor * miss)
        return float(factor * np.vdot(miss, miss))

    def on_slopes(self, s: np.ndarray) -> Loss:
        """The mean squared difference between the network and the curve's slope at the times s."""
        curve = self.curve
        present = sparse.vstack([curve.stencil(s, sloping).matrix() for sloping in (False, True)])
        unpresent = present.T

        def loss() -> float:
            x, slope = (present @ self.values).reshape(2, len(s), -1)
            earlier = s - self.delays[:, None]
            past = curve.stencil(earlier)
            units = self._forward(np.concatenate([x, *past.read(self.values)], 1))
            miss = units.pop() - slope
            by_output = 2 / miss.size * miss
            by_z = self._backward(units, by_output).reshape(len(s), -1, x.shape[1]).swapaxes(0, 1)
            self.by_values += unpresent @ np.concatenate([by_z[0], -by_output])
            self.by_values += past.unread(by_z[1:])
            past_slopes = curve.stencil(earlier, sloping=True).read(self.values)
            self.by_delays -= np.einsum("jnd,jnd->j", by_z[1:], past_slopes)
            return float(np.vdot(miss, miss) / miss.size)

        return loss

    def _forward(self, z: np.ndarray) -> list[np.ndarray]:
        """The input of each linear layer, and last the output."""
        units = [z]
        for i in range(0, len(self.weights), 2):
            total = units[-1] @ self.weights[i].T + self.weights[i + 1]
            units.append(np.tanh(total) if i + 2 < len(self.weights) else total)
        return units

    def _backward(self, units: list[np.ndarray], by_total: np.ndarray) -> np.ndarray:
        """Transpose `_forward`."""
        ones = np.ones(len(by_total))
        for layer in reversed(range(len(units))):
            self.by_weights[2 * layer] += by_total.T @ units[layer]
            self.by_weights[2 * layer + 1] += ones @ by_total
            by_total = by_total @ self.weights[2 * layer]
            if layer:
                by_total *= 1 - units[layer] ** 2
        return by_total

    def on_forecasts(self, batch: Batch) -> Loss:
        """The mean squared error of a batch of windows, whose histories come from the curve."""
        assert self.layer.shift is not None
        tensors = [*self.parameters, self.layer.shift]
        stencil = batch.past()

        def loss() -> float:
            past = torch.from_numpy(stencil.read(self.values)).requires_grad_()
            error = batch.loss(self.layer, Series(batch.before, past, "cubic"))
            *by_weights, by_shift, by_past = torch.autograd.grad(error, [*tensors, past])
            for total, part in zip(self.by_weights, by_weights, strict=True):
                total += part.numpy()
            self.by_delays += by_shift.numpy() / self.delays  # as the shift is of their logarithm
            self.by_values += stencil.unread(by_past.numpy())
            return error.item()

        return loss
