"""A model at many sets of parameter values, evaluated at constant solutions."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from nddekit.backends.compiled.integrals import gamma_spread
from nddekit.checks import require_known
from nddekit.models.lowering import EVENT
from nddekit.models.model import EquationModel

from .characteristic import Linearisation
from .derivatives import formulas_of
from .kernels import POINTS, TO_SERIES, Kernels

MAX_POINTS = 1_000_000  # of a scan
ROUNDING = 16 * np.finfo(float).eps  # the error of a formula, relative to the size of its terms
SIDES = 16  # directions in which an equilibrium is pushed, to see whether a switch flips
PUSH = 1e-9  # the size of that push relative to the state: more than the equilibrium's error
PUSH_AT_ZERO = 1e-14  # and its size for a state that is 0
STEEPENING = 1.5
LAST_TERMS = 4  # of a kernel's Legendre series, which must be less than
SERIES_ERROR = 1e-6  # this share of its largest


class HasModel(Protocol):
    """The result of `nk.fit`."""

    @property
    def model(self) -> EquationModel:
        """The model at the estimates."""


Model = EquationModel | HasModel


class Family:
    """The methods take B constant solutions x (B, d), and parameter sets θ (B, P) or (1, P)."""

    def __init__(self, model: Model) -> None:
        model = model if isinstance(model, EquationModel) else getattr(model, "model", model)
        if not isinstance(model, EquationModel):
            raise TypeError(
                f"The model is a {type(model).__name__}, but stability needs an nk.equation called "
                "with its values, as in logistic(tau=2.0), or the result of nk.fit."
            )
        self.equation = model.equation
        for lookup in self.equation.lowered.lookups:
            if lookup.source == EVENT:
                raise ValueError(
                    f"nk.stability cannot take the term {lookup.text} of {self.equation.name}. "
                    "An event does not fire near an equilibrium off its threshold, so for the "
                    "roots leave the term out. For the long run, see nk.solve(...).events."
                )
        if self.equation.inputs:
            raise ValueError(
                f"{self.equation.name} has the inputs {self.equation.inputs}. For stability, "
                "write the equation with a constant parameter in place of each."
            )
        self.d = len(self.equation.states)
        self.values = model.numbers()
        self.formulas = formulas_of(self.equation)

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

    def f(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """The right-hand side, (B, d). It is 0 at an equilibrium."""
        return self.formulas.f(self._point(self._constant(x), theta))

    def noise(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """A bound on the rounding error of f."""
        magnitude = self.formulas.magnitude(self._point(self._constant(x), theta))
        return np.where(np.isfinite(magnitude), ROUNDING * magnitude, 0)

    def A(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """The Jacobians of f with respect to the present and to each past state, (B, K, d, d)."""
        return self._jacobians(x, theta)[:, : self.formulas.terms]

    def C(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray | None:
        """The same with respect to each past slope, if the equation is neutral."""
        formulas = self.formulas
        return self._jacobians(x, theta)[:, formulas.terms :] if formulas.neutral else None

    def linearise(self, x: np.ndarray, theta: np.ndarray) -> Linearisation:
        """The equation of small disturbances. A lag that depends on the state is frozen at x.

        That is exact to first order, since a constant solution is the same whenever it is read.
        """
        lags, kernels = self._timing(x, theta)
        A = self.A(x, theta)
        C = self.C(x, theta)
        if kernels is None:
            return Linearisation(A, lags, C)
        for terms in [A] if C is None else [A, C]:
            for samples in self.formulas.samples:
                terms[:, samples] = self._series(terms[:, samples], samples.start)
            terms[(kernels.width < 0) & (kernels.order % 2 == 1)] *= -1  # a window read backwards
        near = lags + np.minimum(kernels.width, 0)
        return Linearisation(A, near, C, kernels._replace(width=abs(kernels.width)))

    def lags(self, x: np.ndarray, theta: np.ndarray, tail: float = 0.0) -> np.ndarray:
        """The nearest and the farthest lag of each term, shape (2, B, K).

        A gamma kernel is taken to end at its mean, or else where it leaves the share `tail`.
        """
        lags, kernels = self._timing(x, theta)
        if kernels is None:
            return np.array([lags, lags])
        stretch = 1 + gamma_spread(kernels.shape, tail) if tail else 1
        return np.sort([lags, lags + kernels.width + kernels.mean * stretch], axis=0)

    def require_valid(self, x: np.ndarray, theta: np.ndarray) -> None:
        """Refuse lags that look into the future."""
        least = np.fmin.reduce(self.lags(x, theta)[0], axis=0)
        for lag, value in zip(self.formulas.names, least, strict=True):
            if value < 0:
                raise ValueError(f"The delay {lag} would be {value:g}, but must be at least 0.")

    @np.errstate(all="ignore")
    def kinks(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Which switches make f jump or turn a corner right at x, shape (B, S)."""
        kinks = np.zeros((len(x), len(self.formulas.switch_names)), dtype=bool)
        if not kinks.size:
            return kinks
        states = self._constant(x)
        switches = self._switches(states, theta)
        noise = self.noise(x, theta)
        f = self.f(x, theta)
        A = self._jacobians(x, theta)
        slack = 100 * PUSH * abs(A)
        push = np.where(states == 0, PUSH_AT_ZERO, PUSH * abs(states))
        directions = np.random.default_rng(0).normal(size=(SIDES // 2, *states.shape[1:]))
        for direction in (*directions, *-directions):
            side = self._switches(states + push * direction, theta)
            point = self.formulas.point(states, side, theta)
            jumps = abs(self.formulas.f(point) - f) > 100 * noise
            turns = abs(self.formulas.A(point) - A) > slack
            # A slope that grows as the push shrinks is infinite, as that of a square root is.
            near, far = (self._point(states + k * push * direction, theta) for k in (1, 100))
            turns |= abs(self.formulas.A(near)) > STEEPENING * abs(self.formulas.A(far))
            differs = jumps.any(axis=1) | turns.any(axis=(1, 2, 3))
            kinks |= differs[:, None] & (side != switches)
        return kinks

    def keeps_positive(self, size: np.ndarray, theta: np.ndarray) -> bool:
        """Whether no state can fall through 0 from a positive past, as in a population.

        It is tried on random pasts around `size`, each of which ends with one state at 0.
        """
        trials = np.arange(32 * self.d)
        emptied = trials % self.d
        shape = (len(trials), self.formulas.rows, self.d)
        states = size * np.random.default_rng(0).lognormal(sigma=2, size=shape)
        states[trials, 0, emptied] = 0
        point = self._point(states, theta)
        f = self.formulas.f(point)
        noise = ROUNDING * self.formulas.magnitude(point)
        return not (f < -noise)[trials, emptied].any()

    def describe(self, x: np.ndarray) -> str:
        """One state (d,) in words."""
        return describe(self.equation.states, x)

    def _constant(self, x: np.ndarray) -> np.ndarray:
        states = x[:, None].repeat(self.formulas.rows, axis=1)
        states[:, self.formulas.terms :] = 0  # the slopes
        return states

    def _jacobians(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        A = self.formulas.A(self._point(self._constant(x), theta))
        A[np.isnan(x).any(axis=1)] = np.nan
        return A

    def _timing(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, Kernels | None]:
        point = self._point(self._constant(x), theta)
        lags = self.formulas.lags(point)
        if self.formulas.kernels is None:
            return lags, None
        width, order, mean, shape = self.formulas.kernels(point).reshape(*lags.shape, 4).T.mT
        for member, k in np.argwhere(shape <= 0):
            raise ValueError(
                f"The shape {self.formulas.names[k]} would be {shape[member, k]:g}, but must be "
                "positive."
            )
        return lags, Kernels(width, order.astype(int), mean, shape)

    def _series(self, samples: np.ndarray, first: int) -> np.ndarray:
        """From the Jacobians at the points of a range to their Legendre series."""
        series = np.einsum("nk,bkpq->bnpq", TO_SERIES, samples)
        largest = abs(series).max(axis=1, keepdims=True)
        if (abs(series[:, -LAST_TERMS:]) > SERIES_ERROR * largest).any():
            raise ValueError(
                f"The kernel {self.formulas.names[first]} is too uneven for nk.stability, which "
                f"follows it by {POINTS} points. Split the integral at its jumps, corners and "
                "peaks, and end it where it is negligible."
            )
        return np.where(abs(series) < POINTS**2 * ROUNDING * largest, 0, series)

    def _point(self, states: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return self.formulas.point(states, self._switches(states, theta), theta)

    def _switches(self, states: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Each switch's side. One may read another, so they are set until none changes."""
        switches = np.zeros((len(states), len(self.formulas.switch_names)))
        for _ in self.formulas.switch_names:
            previous = switches
            switches = self.formulas.switches(self.formulas.point(states, previous, theta))
            if (switches == previous).all():
                break
        return switches


def describe(names: tuple[str, ...], x: np.ndarray, most: int = 6) -> str:
    """The first few states with their values.

    >>> describe(("prey", "predator"), np.array([1.25, 0.5]))
    'prey = 1.25, predator = 0.5'
    """
    pairs = [f"{name} = {value:.6g}" for name, value in zip(names, x, strict=True)]
    return ", ".join(pairs[:most]) + ", ..." * (len(pairs) > most)
