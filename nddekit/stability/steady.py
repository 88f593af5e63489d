"""An equation with constant delays near a constant solution: its equilibria and their Jacobians."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy

from nddekit.arrays import as_array, as_tensor
from nddekit.checks import require_known
from nddekit.models.equation import Equation, EquationModel

from .spectrum import CHUNK

MAX_EQUILIBRIA = 30
MAX_POINTS = 1_000_000


def grid(over: Mapping[str, Any], most: int) -> dict[str, np.ndarray]:
    """The values of up to `most` parameters to go over, checked."""
    axes = {name: as_array(as_tensor(values, name)) for name, values in over.items()}
    shapes = {name: axis.shape for name, axis in axes.items()}
    if not 1 <= len(axes) <= most or any(a.ndim != 1 or not a.size for a in axes.values()):
        raise ValueError(f"over has the shapes {shapes}. Give up to {most} names, with 1-D values.")
    if math.prod(map(len, axes.values())) > MAX_POINTS:
        raise ValueError(f"over has the shapes {shapes}; the limit is {MAX_POINTS:,} points.")
    return axes


def _vectorised(variables: list, entries: Any) -> Callable[[np.ndarray], np.ndarray]:
    """An array of expressions as a function from (B, variables) to (B, *entries.shape)."""
    entries = np.array(entries, dtype=object)
    used = np.flatnonzero(entries != 0)
    smooth = sympy.Tuple(*entries.flat[used]).replace(sympy.DiracDelta, lambda *_: 0).args
    function = sympy.lambdify(variables, list(smooth), ["scipy", "numpy"], dummify=True)

    def evaluate(points: np.ndarray) -> np.ndarray:
        out = np.zeros((entries.size, len(points)))
        with np.errstate(all="ignore"):
            for i, value in zip(used, function(*points.T), strict=True):
                out[i] = value
        return out.T.reshape(len(points), *entries.shape)

    return evaluate


@functools.lru_cache(maxsize=64)
def _functions(equation: Equation) -> tuple[Callable, Callable, Callable, bool]:
    """f and each A_k at a constant solution, of (x, θ); the lags, of θ; whether f depends on t."""
    rhs, x, delayed = equation.autonomous_form()
    theta = [equation.symbols[name] for name in equation.parameters]
    steady = {y: now for row in delayed for y, now in zip(row, x, strict=True)}
    steady[equation.t] = sympy.S.Zero
    uses = [f.free_symbols for f in rhs]
    A = [
        [
            [f.diff(y).xreplace(steady) if y in its else 0 for y in row]
            for f, its in zip(rhs, uses, strict=True)
        ]
        for row in (x, *delayed)
    ]
    return (
        _vectorised([*x, *theta], [f.xreplace(steady) for f in rhs]),
        _vectorised([*x, *theta], A),
        _vectorised(theta, [0, *equation.lags]),
        any(equation.t in its for its in uses),
    )


class Family:
    """A model, or a fit's model, at any number of parameter sets θ of shape (B, P)."""

    def __init__(self, model: Any) -> None:
        model = model if isinstance(model, EquationModel) else getattr(model, "model", model)
        if not isinstance(model, EquationModel):
            raise TypeError(
                f"The model is a {type(model).__name__}, but stability needs an nk.equation called "
                "with its values, as in logistic(tau=2.0), or the result of nk.fit."
            )
        self.model, self.equation, self.d = model, model.equation, len(model.equation.states)
        if self.equation.inputs:
            raise ValueError(
                f"{self.equation.name} has the inputs {self.equation.inputs}. For stability, "
                "write the equation with a constant parameter in place of each."
            )
        self.values = model.values()
        for name, value in self.values.items():
            if value.numel() != 1:
                raise ValueError(f"{name} is a batch {tuple(value.shape)}. Give it one value.")
        self.f, self.A, self._lags, self.forced = _functions(self.equation)

    def theta(self, changes: Mapping[str, np.ndarray]) -> np.ndarray:
        """The model's parameters, with the named ones replaced by columns of values."""
        for name in changes:
            require_known(name, self.values, "parameter")
        theta = np.empty((max(map(len, changes.values()), default=1), len(self.values)))
        for column, (name, value) in zip(theta.T, self.values.items(), strict=True):
            column[:] = changes.get(name, value.item())
            if not np.isfinite(column).all():
                raise ValueError(f"{name} takes the value NaN or infinity. Give finite values.")
        return theta

    def lags(self, theta: np.ndarray) -> np.ndarray:
        """Shape (B, K), the first being 0."""
        lags = self._lags(theta)
        for lag, least in zip(self.equation.lags, lags.min(axis=0)[1:], strict=True):
            if not least >= 0:
                raise ValueError(f"The delay {lag} would be {least:g}, but must be at least 0.")
        return lags

    def equilibria(self, theta: np.ndarray, near: Any) -> np.ndarray:
        """Those of one parameter set (P,), in ascending order; with `near`, only the nearest."""
        if self.forced:
            raise ValueError(f"{self.equation.name} depends on t itself, so it has no equilibria.")
        sizes = np.geomspace(1e-12, 1e12, 73)[:, None] * np.ones(self.d)
        starts = [np.zeros((1, self.d)), sizes, -sizes]
        if self.d > 1:  # also off the diagonal, and on the faces where a state is 0
            rng, shape = np.random.default_rng(0), (min(400, 2000 // self.d), self.d)
            size = rng.uniform(-3, 6, (shape[0], 1)) + rng.normal(size=shape)
            starts.append(rng.choice([-1, 0, 1, 1, 1], shape) * 10**size)
        if near is not None:
            near = np.ravel(np.asarray(near, float))
            if len(near) not in (1, self.d) or not np.isfinite(near).all():
                raise ValueError(f"near is {near}, but must be {self.d} finite number(s).")
            starts.append(near * np.ones((1, self.d)))
        x = self._newton(np.vstack(starts), theta[None])[0]
        if near is not None:
            return x[np.argsort(np.linalg.norm(x - near, axis=1))[:1]][: int(np.isfinite(x).any())]
        x = _distinct(x)
        between = (x[:, None] + x).reshape(-1, self.d)[: MAX_EQUILIBRIA**2] / 2
        x = _distinct(np.vstack([x, self._newton(between, theta[None])[0]]))
        if len(x) > MAX_EQUILIBRIA:
            raise ValueError(
                f"{self.equation.name} has more than {MAX_EQUILIBRIA} equilibria, perhaps a whole "
                "line of them. Choose one with near=."
            )
        return x

    def linearise(self, theta: np.ndarray, near: Any) -> tuple[np.ndarray, np.ndarray]:
        """A and the lags at each set's largest equilibrium, or nearest one; A is NaN with none."""
        lags = self.lags(theta)
        # Search widely at a few sets, and from what that finds at all of them.
        few = theta[np.random.default_rng(0).permutation(len(theta))[:12]]
        found = [np.zeros((1, self.d)), *(self.equilibria(row, near) for row in few)]
        starts, chosen = _distinct(np.vstack(found), np.inf), []
        for part in np.array_split(theta, len(theta) * starts.size * self.d // CHUNK + 1):
            x = self._newton(starts, part)
            cost = -x.sum(axis=2) if near is None else np.linalg.norm(x - np.ravel(near), axis=2)
            chosen.append(x[np.arange(len(x)), np.nan_to_num(cost, nan=np.inf).argmin(axis=1)])
        x = np.vstack(chosen)
        A = self.A(np.hstack([x, theta]))
        A[np.isnan(x[:, 0])] = np.nan
        return A, lags

    def _newton(self, starts: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Where each of the starts (S, d) leads for each set: (B, S, d), NaN if nowhere."""
        points = np.hstack([np.tile(starts, (len(theta), 1)), theta.repeat(len(starts), axis=0)])
        x, good, live = points[:, : self.d], np.zeros(len(points), bool), np.arange(len(points))
        with np.errstate(all="ignore"):
            for _ in range(60):
                f, A = self.f(points[live]), self.A(points[live])
                size = abs(x[live]).max(axis=1)
                scale = np.einsum("bkpq,bq->bp", abs(A), abs(x[live]) + 1e-9 * size[:, None])
                # Far out, x exp(-x) underflows to 0 without being an equilibrium.
                good[live] = (abs(f) <= 1e-9 * scale).all(axis=1) & (
                    scale.any(axis=1) | (size == 0)
                )
                J = A.sum(axis=1)
                rows = abs(A).max(axis=(1, 3)) + 1e-300
                J, f = J / rows[..., None], f / rows
                # The damping only matters where J is singular, as on a line of equilibria.
                normal = J.mT @ J
                normal += np.eye(self.d) * (1e-14 * normal + 1e-300)
                step = np.linalg.solve(normal, J.mT @ f[..., None])[..., 0]
                step[~f.any(axis=1)] = 0
                moved = abs(step).max(axis=1)
                good[live] &= moved <= 1e-7 * size
                x[live] -= step
                x[live] *= abs(x[live]) > 1e-15 * size[:, None] + 1e-30
                if not len(live := live[moved > 1e-12 * size]):
                    break
        return np.where(good[:, None], x + 0.0, np.nan).reshape(len(theta), len(starts), self.d)


def _distinct(x: np.ndarray, most: float = MAX_EQUILIBRIA) -> np.ndarray:
    """The finite rows in ascending order of their sums, once each; at most one more than `most`."""
    rest = x[np.isfinite(x).all(axis=1)]
    kept: list[np.ndarray] = []
    while len(rest) and len(kept) <= most:
        kept.append(rest[0])
        rest = rest[~np.isclose(rest, rest[0], 1e-6, 1e-12 * abs(rest[0]).max()).all(axis=1)]
    return np.array(sorted(kept, key=sum)).reshape(-1, x.shape[1])
