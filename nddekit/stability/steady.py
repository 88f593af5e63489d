"""An equation with constant delays near a constant solution: its equilibria and their Jacobians."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import sympy
from sympy.simplify.cse_main import tree_cse

from nddekit.arrays import as_array
from nddekit.checks import require_known
from nddekit.models.equation import Equation, EquationModel
from nddekit.progress import progress

MAX_EQUILIBRIA = 30
MAX_POINTS = 1_000_000
SEARCHES = 12  # parameter sets of a scan at which equilibria are sought from scratch


def _vectorised(variables: list, entries: Any) -> Callable[[np.ndarray], np.ndarray]:
    """An array of expressions as a function from (B, variables) to (B, *entries.shape)."""
    entries = np.array(entries, dtype=object)
    used = np.flatnonzero(entries != 0)
    shared = functools.partial(tree_cse, symbols=sympy.numbered_symbols("c"), order="none")
    function = sympy.lambdify(variables, list(entries.flat[used]), ["scipy", "numpy"], cse=shared)

    @np.errstate(all="ignore")
    def evaluate(points: np.ndarray) -> np.ndarray:
        out = np.zeros((len(points), entries.size))
        for i, value in zip(used, function(*points.T), strict=True):
            out[:, i] = value
        return out.reshape(len(points), *entries.shape)

    return evaluate


@functools.lru_cache(maxsize=64)
def _functions(equation: Equation) -> tuple[Callable, Callable, Callable, set]:
    """f and each A_k at a constant solution, of (x, θ); the lags, of θ; and the symbols in f."""
    rhs, now, delayed = equation.autonomous_form()
    x = sympy.symbols(f"state:{len(now)}", real=True)
    theta = [sympy.Symbol(f"theta{i}", real=True) for i in range(len(equation.symbols))]
    steady = {y: same for row in (now, *delayed) for y, same in zip(row, x, strict=True)}
    steady |= dict(zip(equation.symbols.values(), theta, strict=True)) | {equation.t: sympy.S.Zero}

    @functools.cache
    def gradient(e: sympy.Expr) -> dict:
        """By the chain rule, since `diff` would go through a long sum once for each symbol."""
        if e.is_Add:
            partials = [sympy.S.One] * len(e.args)
        elif e.is_Mul:
            partials = [sympy.Mul(*e.args[:i], *e.args[i + 1 :]) for i in range(len(e.args))]
        elif e.is_Function and len(e.args) == 1:
            partials = [_slope(e.func(x[0]), x[0]).xreplace({x[0]: e.args[0]})]
        else:
            return {y: _slope(e, y).xreplace(steady) for y in e.free_symbols}
        total: dict = {}
        for partial, arg in zip(partials, e.args, strict=True):
            factor = partial.xreplace(steady)
            for y, slope in gradient(arg).items():
                total[y] = total.get(y, 0) + factor * slope
        return total

    A = [[[gradient(f).get(y, 0) for y in row] for f in rhs] for row in (now, *delayed)]
    return (
        _vectorised([*x, *theta], [f.xreplace(steady) for f in rhs]),
        _vectorised([*x, *theta], A),
        _vectorised(theta, [0, *(lag.xreplace(steady) for lag in equation.lags)]),
        sympy.Tuple(*rhs).free_symbols,
    )


def _slope(e: sympy.Expr, y: sympy.Symbol) -> sympy.Expr:
    """The derivative away from any jump."""
    return e.diff(y).replace(sympy.DiracDelta, lambda *_: sympy.S.Zero)


class Family:
    """A model, or a fit's model, at any number of parameter sets θ of shape (B, P)."""

    def __init__(self, model: Any, near: Any = None) -> None:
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
        self.values = model.numbers()
        self.f, self.A, self._lags, self._symbols = _functions(self.equation)
        # Equilibria and Jacobians depend on these parameters, and not on a mere delay.
        self.coefficients = [k for k, s in self.equation.symbols.items() if s in self._symbols]
        self._searched: dict[tuple, np.ndarray] = {}  # equilibria, by the coefficients' values
        self.near = near = None if near is None else as_array(near, "near").ravel()
        if near is not None and (len(near) not in (1, self.d) or not np.isfinite(near).all()):
            raise ValueError(f"near is {near}, but must be {self.d} finite number(s).")

    def theta(self, changes: Mapping[str, np.ndarray]) -> np.ndarray:
        """The model's parameters, with the named ones replaced by columns of values."""
        for name in changes:
            require_known(name, self.values, "parameter")
        theta = np.empty((max(map(len, changes.values()), default=1), len(self.values)))
        for column, (name, value) in zip(theta.T, self.values.items(), strict=True):
            column[:] = changes.get(name, value)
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

    def equilibria(self, theta: np.ndarray) -> np.ndarray:
        """Those of one parameter set (P,), in ascending order; with `near`, only the nearest."""
        if self.equation.t in self._symbols:
            raise ValueError(f"{self.equation.name} depends on t itself, so it has no equilibria.")
        sizes = np.geomspace(1e-12, 1e12, 73)[:, None] * np.ones(self.d)
        starts = [np.zeros((1, self.d)), sizes, -sizes]
        if self.d > 1:  # also off the diagonal, and on the faces where a state is 0
            rng, shape = np.random.default_rng(0), (min(400, 2000 // self.d), self.d)
            size = rng.uniform(-3, 6, (shape[0], 1)) + rng.normal(size=shape)
            starts.append(rng.choice([-1, 0, 1, 1, 1], shape) * 10**size)
        if self.near is not None:
            x = self._newton(np.vstack([*starts, self.near * np.ones(self.d)]), theta[None])
            return _distinct(self._choose(x))
        x = _distinct(self._newton(np.vstack(starts), theta[None])[0])
        between = (x[:, None] + x).reshape(-1, self.d)[: MAX_EQUILIBRIA**2] / 2
        x = _distinct(np.vstack([x, self._newton(between, theta[None])[0]]))
        if len(x) > MAX_EQUILIBRIA:
            raise ValueError(
                f"{self.equation.name} has more than {MAX_EQUILIBRIA} equilibria, perhaps a whole "
                "line of them. Choose one with near=."
            )
        return x

    def linearise(self, theta: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A and the lags at each set's chosen equilibrium, in parts; A is NaN if there is none."""
        lags, acting = self.lags(theta), [name in self.coefficients for name in self.values]
        # Search widely at a few sets, and from what that finds at all of them.
        found = [np.zeros((1, self.d))]
        for row in np.random.default_rng(0).permutation(theta)[:SEARCHES]:
            if (key := tuple(row[acting])) not in self._searched:
                self._searched[key] = self.equilibria(row)
            found.append(self._searched[key])
        starts, size = _distinct(np.vstack(found), np.inf), 4000 // self.d**2 + 1
        for first in progress(range(0, len(theta), size), "roots"):
            part = slice(first, first + size)
            x = self._choose(self._newton(starts, theta[part]))
            A = self.A(np.hstack([x, theta[part]]))
            A[np.isnan(x[:, 0])] = np.nan
            yield A, lags[part]

    def _choose(self, x: np.ndarray) -> np.ndarray:
        """From each set's equilibria (B, S, d), the largest or the nearest."""
        cost = -x.sum(axis=2) if self.near is None else np.linalg.norm(x - self.near, axis=2)
        return x[np.arange(len(x)), np.nan_to_num(cost, nan=np.inf).argmin(axis=1)]

    @np.errstate(all="ignore")
    def _newton(self, starts: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Where each of the starts (S, d) leads for each set: (B, S, d), NaN if nowhere."""
        points = np.hstack([np.tile(starts, (len(theta), 1)), theta.repeat(len(starts), axis=0)])
        x, good, live = points[:, : self.d], np.zeros(len(points), bool), np.arange(len(points))
        for _ in range(60):
            f, A = self.f(points[live]), self.A(points[live])
            J, strength = A.sum(axis=1), abs(A).sum(axis=1)
            size = abs(x[live]).max(axis=1)
            scale = np.einsum("bpq,bq->bp", strength, abs(x[live]) + 1e-9 * size[:, None])
            # Far out, x exp(-x) underflows to 0 without being an equilibrium.
            at_rest = (abs(f) <= 1e-9 * scale).all(axis=1) & (scale.any(axis=1) | (size == 0))
            rows = strength.max(axis=2) + 1e-300
            J, f = J / rows[..., None], f / rows
            # The damping only matters where J is singular, as on a line of equilibria.
            normal, diagonal = J.mT @ J, np.arange(self.d)
            normal[:, diagonal, diagonal] = (1 + 1e-14) * normal[:, diagonal, diagonal] + 1e-300
            step = np.linalg.solve(normal, J.mT @ f[..., None])[..., 0]
            step[~f.any(axis=1)] = 0
            moved = abs(step).max(axis=1)
            good[live] = at_rest & (moved <= 1e-7 * size)
            x[live] -= step
            x[live] *= abs(x[live]) > 1e-15 * size[:, None] + 1e-30  # rounding errors become 0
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
