"""How well a simple law can explain the samples, if the curve through them is free to obey it.

A regression takes the smoothed curve as it is, and its noise biases the delays. A forecast may blow
up from a slight error in its history. Here Gauss and Newton's method moves the curve x, the law's
weights and the delays together, to minimise

    Σ (x(t) - sample)² + memory² Σ (x' - law)² + ridge |weights|².

The *memory* is the time for which the curve is held to the law. A short one lets the delays move
easily, and a long one judges the law more strictly.
"""

import math

import numpy as np
import torch
from scipy import sparse
from scipy.linalg import cholesky_banded
from scipy.linalg.lapack import dtbtrs
from torch import Tensor

from nddekit.engine.primitives import TINY

from .curve import Curve, third_differences
from .laws import Features

RIDGE = 0.1  # times the variance of the noise
LEAST_NOISE = 1e-5
DAMPING = 1e-6
PINNED = 1e20  # the damping of a delay that presses on its bound
REACH = 0.4  # how far a delay may move in one step, and grow in all
DIFFERENCE = 1e-6
HALVINGS = 3
SETTLED = 3e-4  # the share by which a step must lower the sum, to be worth another


class Match:
    """One law near one set of delays. The curve must have one sample at each knot."""

    def __init__(self, curve: Curve, features: Features, delays: np.ndarray, box: np.ndarray):
        self.curve = curve
        self.features = features
        self.box = np.minimum(box, delays.max() + REACH)
        reach = self.box.max()
        s = np.arange(0.5, len(curve.grid) - 1) * curve.spacing
        self.s = s[curve.covers(s, reach)]
        self.samples = curve.stencil(curve.t).matrix()
        self.slopes = curve.stencil(self.s, sloping=True)
        misfit = curve.misfit()
        self.ridge = RIDGE * max(misfit, LEAST_NOISE)

        # No law binds the curve before the first defect, so it is smoothed there as it was.
        bends = third_differences(int(reach / curve.spacing) + 1, len(curve.grid))
        self.bends = curve.width**3 * sparse.kron(bends, np.eye(curve.data.shape[1]), "csr")
        self.bending = self.bends.T @ self.bends
        leverage = 1 - math.sqrt(misfit / max(curve.error, misfit, TINY))

        H = self._basis(curve(self._times(delays)))
        normal = H.T @ H + self.ridge * np.eye(H.shape[1])
        weights = np.linalg.solve(normal, H.T @ self.slopes.read(curve.values))
        self.values = curve.values
        self.weights = weights
        self.delays = delays
        self.stiffness = 0.0  # the square of the memory
        self.total = math.inf
        self.freedom = weights.size + leverage * curve.seen[curve.t < reach].sum()

    @property
    def variance(self) -> float:
        """The noise that the law leaves, by generalised cross-validation."""
        count = self.curve.seen.sum()
        return (
            self.total * count / (count - self.freedom) ** 2 if count > self.freedom else math.inf
        )

    @property
    def cost(self) -> float:
        """Its logarithm, and a little more for each weight, so that the simpler law wins a tie."""
        return math.log(self.variance) + self.weights.size / self.curve.seen.sum()

    def field(self, t: Tensor, *states: Tensor) -> Tensor:
        """The law, for the solver."""
        weights = torch.from_numpy(self.weights)
        return self.features(*states) @ weights[:-1] + weights[-1]

    def _times(self, delays: np.ndarray) -> np.ndarray:
        return self.s - np.append(0, delays)[:, None]

    def _basis(self, z: np.ndarray) -> np.ndarray:
        """The features and a constant, from the states (x and delays, ..., d)."""
        H = self.features(*torch.from_numpy(z)).numpy()
        return np.concatenate([H, np.ones_like(H[..., :1])], -1)

    def _miss(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.curve.seen, self.samples @ values - self.curve.data, 0)

    def _total(self, values: np.ndarray, weights: np.ndarray, delays: np.ndarray) -> float:
        z = self.curve.stencil(self._times(delays)).read(values)
        defect = self.slopes.read(values) - self._basis(z) @ weights
        parts = [(1.0, self._miss(values)), (1.0, self.bends @ values.ravel())]
        parts += [(self.stiffness, defect), (self.ridge, weights)]
        return sum(factor * float(np.vdot(x, x)) for factor, x in parts)

    def improve(self, steps: int, memory: float) -> None:
        """Take up to so many steps."""
        self.stiffness = memory**2
        self.total = self._total(self.values, self.weights, self.delays)
        for _ in range(steps):
            values, weights, delays = self._step()
            share = min(1, REACH / max(abs(delays).max(), REACH))
            before = self.total
            for part in share / 2 ** np.arange(1 + HALVINGS):
                moved = np.clip(self.delays + part * delays, *self.box.T)
                trial = self.values + part * values, self.weights + part * weights, moved
                if (total := self._total(*trial)) < before:
                    self.values, self.weights, self.delays = trial
                    self.total = total
                    break
            if self.total > (1 - SETTLED) * before:
                break

    def _linearised(self) -> tuple[np.ndarray, sparse.csr_array, np.ndarray]:
        """The defects x' - law, and their Jacobians: in the curve, and in the other unknowns."""
        times = self._times(self.delays)
        lookups = self.curve.stencil(times)
        z = lookups.read(self.values)
        rows, count, d = z.shape
        H = self._basis(z)
        law = H @ self.weights
        nudges = DIFFERENCE * np.eye(rows * d).reshape(rows, d, -1).swapaxes(1, 2)
        nudged = self._basis(z[:, None] + nudges[:, :, None]) @ self.weights
        by_z = ((nudged - law) / DIFFERENCE).reshape(rows, d, count, d)  # row, input, time, output

        entries = -np.einsum("krn,rino->norki", lookups.weights, by_z)
        entries[:, :, 0] += np.einsum("kn,oi->noki", self.slopes.weights, np.eye(d))
        columns = d * lookups.knots.T[:, None, :, :, None] + np.arange(d)
        starts = np.arange(0, entries.size + 1, entries[0, 0].size)
        listed = entries.ravel(), np.broadcast_to(columns, entries.shape).ravel(), starts
        by_curve = sparse.csr_array(listed, shape=(count * d, self.values.size))

        past_slopes = self.curve.stencil(times[1:], sloping=True).read(self.values)
        by_delays = np.einsum("rino,rni->nor", by_z[1:], past_slopes).reshape(count * d, -1)
        by_others = np.hstack([-np.kron(H, np.eye(d)), by_delays])
        return (self.slopes.read(self.values) - law).ravel(), by_curve, by_others

    def _step(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Solve the normal equations. The curve's block is banded, and is eliminated first."""
        defect, by_curve, by_others = self._linearised()
        gram = sparse.tril(self.stiffness * (by_curve.T @ by_curve) + self.bending)
        band = np.zeros((1 + (gram.row - gram.col).max(), self.values.size))
        band[gram.row - gram.col, gram.col] = gram.data
        band[0] += DAMPING + (self.samples.T @ self.curve.seen).ravel()
        root = cholesky_banded(band, lower=True, check_finite=False)

        both = np.column_stack([by_others, defect])
        coupling = self.stiffness * (by_curve.T @ both)
        coupling[:, -1] += (self.samples.T @ self._miss(self.values)).ravel()
        coupling[:, -1] += self.bending @ self.values.ravel()
        half, _ = dtbtrs(root, coupling, uplo="L")
        reduced = self.stiffness * by_others.T @ both - half[:, :-1].T @ half
        count = self.weights.size
        reduced[:count, -1] += self.ridge * self.weights.ravel()
        diagonal = np.repeat([self.ridge, DAMPING], [count, len(self.delays)])
        others = -np.linalg.solve(reduced[:, :-1] + np.diag(diagonal), reduced[:, -1])
        blocked = np.where(others[count:] < 0, *self.box.T) == self.delays
        if blocked.any():  # the rest must not move as if that delay had
            diagonal[count:][blocked] = PINNED
            others = -np.linalg.solve(reduced[:, :-1] + np.diag(diagonal), reduced[:, -1])
        values, _ = dtbtrs(root, -half @ np.append(others, 1), uplo="L", trans="T")
        weights, delays = np.split(others, [count])
        return values.reshape(self.values.shape), weights.reshape(self.weights.shape), delays
