"""Noise in the dynamics: dx = f dt + size × dW, where W is a Wiener process.

W is drawn at closely spaced knots and joined by straight lines, so that dW / dt is an input that
is held between knots. The ordinary solver does the rest, with every kind of term and with
gradients. As the knots close up, this converges to the stochastic equation (Wong and Zakai, 1965).
At the knots, variances are off by about (rate × gap)² / 12.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy
import torch
from numpy.random import Generator
from torch import Tensor

from nddekit.arrays import as_array, as_tensor
from nddekit.checks import require_known
from nddekit.models.equation import Equation, EquationModel
from nddekit.models.impulses import Impulses
from nddekit.models.series import Series
from nddekit.models.shapes import entries, names_in

from .solution import Solution

FIRST_PIECES = 64  # of the span
RATE_TIMES_GAP = 0.25  # at which a variance is off by half a per cent
MOST_DRAWS = 20_000_000  # each takes about a hundred bytes

# `solve`, with all but the model, the times and the inputs filled in.
Solve = Callable[..., Solution]


def solve_noisy(
    solve: Solve,
    model: object,
    times: np.ndarray,
    inputs: Mapping[str, Series | Impulses],
    noise: Mapping[str, Any],
    seed: int | None,
    gap: float | None,
) -> Solution:
    """One path for each member of the batch. With no `gap`, knots are added until they suffice."""
    if not isinstance(model, EquationModel):
        raise TypeError(
            "noise needs an nk.equation that was called with its parameters, but got "
            f"{type(model).__name__}."
        )
    if gap is not None and not 0 < gap < np.inf:
        raise ValueError(f"dt is {gap}, but must be positive and finite.")
    sizes = _checked(model, noise)
    if not any(size.any() or size.requires_grad or size.ndim for size in sizes.values()):
        return solve(model, t=times, inputs=inputs)
    driven = tuple(sizes)
    noisy = _with_noise(model.equation, driven)(**model.values())
    with torch.no_grad():  # a short solve checks the other arguments, and shows their batch
        opening = times[0] + np.array([0, 1e-6 * (times[1] - times[0])])
        opening[1] = max(opening[1], np.nextafter(times[0], np.inf))
        batch = solve(model, t=opening, inputs=inputs).x.shape[1:-1]
    try:
        batch = torch.broadcast_shapes(batch, *(size.shape for size in sizes.values()))
    except RuntimeError:
        shapes = ", ".join(f"{name} {tuple(size.shape)}" for name, size in sizes.items())
        raise ValueError(
            f"The noise ({shapes}) must broadcast with the batch {tuple(batch)}."
        ) from None
    size = torch.stack([size.expand(batch) for size in sizes.values()], -1)
    columns = [model.equation.states.index(name) for name in driven]

    path = _Path(times, size.shape, np.random.default_rng(seed))
    path.refine(gap or (times[-1] - times[0]) / FIRST_PIECES)
    while True:
        rates = size * size.new_tensor(path.rates())
        kicks = {
            _input_name(name): Series(path.knots, rates[..., i], kind="previous")
            for i, name in enumerate(driven)
        }
        # Solving at the knots costs no more steps than solving at the requested times.
        solution = solve(noisy, t=path.knots, inputs={**inputs, **kicks})
        gaps = np.diff(path.knots)
        coarseness = (
            0.0 if gap else _coarseness(gaps, as_array(solution.x)[..., columns], as_array(rates))
        )
        if not coarseness > RATE_TIMES_GAP:
            return solution.thinned(np.searchsorted(path.knots, times))
        path.refine(gaps.max() * max(RATE_TIMES_GAP / coarseness, 1 / 8))


def _checked(model: EquationModel, noise: Mapping[str, Any]) -> dict[str, Tensor]:
    """The size of the noise in each driven state, in the equation's order."""
    states = model.equation.states
    if not isinstance(noise, Mapping):
        raise TypeError(
            f"noise is {noise!r:.60}. Give a size for each state that it drives, by name, as in "
            f"noise={{{states[0]!r}: 0.1}}."
        )
    shapes = model.equation.shapes
    arrays = [name for name in shapes if names_in(name, shapes[name]).flat[0] in states]
    sizes: dict[str, Tensor] = {}
    for name in noise:
        require_known(name, dict.fromkeys([*arrays, *states]), "state for noise")
        size = as_tensor(noise[name], f"The noise in {name}").double()
        if not (size.isfinite() & (size >= 0)).all():
            raise ValueError(f"The noise in {name} is {noise[name]}, but must be finite and ≥ 0.")
        shape = shapes.get(name, ())
        if size.ndim and shape and size.shape[-len(shape) :] != shape:
            raise ValueError(
                f"The noise in {name} has the shape {tuple(size.shape)}. Give one number, or an "
                f"array that ends in the state's shape, {shape}."
            )
        size = size if size.ndim else size.expand(shape)
        flat = size.reshape(*size.shape[: size.ndim - len(shape)], -1)
        sizes.update(zip(entries([name], {name: shape}), flat.unbind(-1), strict=True))
    return {name: sizes[name] for name in states if name in sizes}


def _input_name(state: str) -> str:
    return f"the noise in {state}"  # no argument of an equation can have this name


@functools.lru_cache(maxsize=32)
def _with_noise(equation: Equation, driven: tuple[str, ...]) -> Equation:
    """The same equation, with one more input in the rate of each driven state."""
    traced = equation.lowered.traced
    rhs = [
        rate + sympy.Function(_input_name(state), real=True)(traced.t) if state in driven else rate
        for state, rate in zip(traced.states, traced.rhs, strict=True)
    ]
    added = dict.fromkeys(map(_input_name, driven), ())
    inputs = (*traced.inputs, *added)
    return Equation(traced._replace(inputs=inputs, shapes=traced.shapes | added, rhs=tuple(rhs)))


class _Path:
    """Wiener processes at some knots. Adding knots keeps the values at the old ones."""

    def __init__(self, knots: np.ndarray, shape: tuple[int, ...], rng: Generator) -> None:
        self.knots = knots
        self.shape = tuple(shape)
        self.rng = rng
        self._require_room(len(knots))
        self.values = np.cumsum(self._draw(np.diff(knots, prepend=knots[0])), axis=0)

    def _require_room(self, knots: float) -> None:
        if knots * np.prod(self.shape) > MOST_DRAWS:
            raise ValueError(
                f"The noise needs {knots:,.0f} random numbers for each of {np.prod(self.shape):,} "
                f"paths and states, which passes the limit of {MOST_DRAWS:,} in all. Solve fewer "
                "paths at once, with a new seed each time, or set a longer dt."
            )

    def _draw(self, variances: np.ndarray) -> np.ndarray:
        return (self.rng.standard_normal((len(variances), *self.shape)).T * np.sqrt(variances)).T

    def refine(self, gap: float) -> None:
        """Halve every longer gap. The value at a middle is that of a Brownian bridge."""
        self._require_room((self.knots[-1] - self.knots[0]) / gap)
        while len(long := np.flatnonzero(np.diff(self.knots) > gap * (1 + 1e-9))):
            self._require_room(len(self.knots) + len(long))
            width = self.knots[long + 1] - self.knots[long]
            middle = (self.values[long] + self.values[long + 1]) / 2 + self._draw(width / 4)
            self.knots = np.insert(self.knots, long + 1, self.knots[long] + width / 2)
            self.values = np.insert(self.values, long + 1, middle, axis=0)

    def rates(self) -> np.ndarray:
        """dW / dt from each knot on. The last, which nothing follows, repeats the one before."""
        rates = (np.diff(self.values, axis=0).T / np.diff(self.knots)).T
        return np.concatenate([rates, rates[-1:]])


def _coarseness(gaps: np.ndarray, x: np.ndarray, noise_rates: np.ndarray) -> float:
    """About the longest gap times the rate at which the equation answers the noise.

    That is how much f changes from one gap to the next, relative to how fast x moves. Medians
    keep the jumps of a dose or a switch out of it.
    """
    moves = (np.diff(x, axis=0).T / gaps).T
    f = moves - noise_rates[:-1]
    long = np.flatnonzero(gaps > gaps.max() / 2)
    neighbour = np.where(long + 1 < len(gaps), long + 1, long - 1)
    speed = np.median(abs(moves[long]), axis=0)
    change = np.median(abs(f[neighbour] - f[long]), axis=0)
    judged = (speed > 0) & (noise_rates[0] != 0)  # which leaves out members that failed
    # The members' medians scatter by chance, so the fastest twentieth of them is taken.
    return float(np.quantile(change[judged] / speed[judged], 0.95)) if judged.any() else 0.0
