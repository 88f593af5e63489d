"""What solutions do in the long run: the bifurcation diagram and the largest Lyapunov exponent."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nddekit.checks import check_output, grid, require_known
from nddekit.engine.work import SMOOTH
from nddekit.errors import SolveError
from nddekit.models.pieces import Past
from nddekit.progress import progress
from nddekit.solver.history import plain_past
from nddekit.solver.simulator import Simulator

from .spectrum import CHUNK
from .steady import MAX_POINTS, Family

RTOL = 1e-6
SIZE = 1e140  # of a fresh disturbance: the equation for it is linear, so it may shrink or grow


@dataclass(repr=False)
class Diagram:
    """Each peak or trough of `state` is one entry of `extrema`, at that entry of `values`.

    `failed` lists the values of the parameter `name` at which the solution blew up.
    """

    name: str
    state: str
    values: np.ndarray
    extrema: np.ndarray
    failed: np.ndarray

    def __repr__(self) -> str:
        return f"Diagram of {self.state} over {self.name}; {len(self.failed)} solves failed"


class _Orbits:
    """Solutions from one history at time 0, and the time scales that set the defaults."""

    def __init__(self, family: Family, history: Any, over: dict, *times: float | None) -> None:
        if not all(time is None or 0 < time < math.inf for time in times):
            raise ValueError(f"transient and span are {times}, but must be positive and finite.")
        self.equation, self.theta = family.equation, family.theta(over)
        lag = family.lags(self.theta).max()
        self.past = plain_past(history, family.d, 0.0, lag, RTOL)
        A = family.A(np.array([[*k * self.past.start, *self.theta[-1]] for k in (0.5, 1, 2)]))
        self.rate = abs(np.linalg.eigvals(np.where(np.isfinite(A), A, 0))).max()
        self.unit = max(lag, 1 / self.rate if self.rate else 0) or 1.0


def bifurcation(
    model: Any,
    history: Any,
    over: Mapping[str, Any],
    *,
    state: str | None = None,
    transient: float | None = None,
    span: float | None = None,
) -> Diagram:
    """The peaks and troughs that remain in the long run, for each value of one parameter.

    Parameters
    ----------
    history, over, state
        As for `nk.solve`, from time 0; name: values; and the state to watch, by default the first.
    transient, span
        The time that is left out, and the time then watched. By default 100 and 50 times the
        longest delay, or the equation's own time scale if that is longer.

    Examples
    --------
    >>> import nddekit as nk
    >>> diagram = bifurcation(nk.systems.logistic(), 0.5, {"tau": [1.0, 2.0]})
    >>> np.unique(diagram.extrema[diagram.values == 2].round(2))
    array([0.07, 2.9 ])
    """
    family, axes = Family(model), grid(over, 1, MAX_POINTS)
    ((name, values),), states = axes.items(), family.equation.states
    require_known(state := state or states[0], states, "state")
    orbits = _Orbits(family, history, axes, transient, span)
    transient, span = transient or 100 * orbits.unit, span or 50 * orbits.unit
    samples = 3 + int(span / orbits.unit * np.clip(4 * orbits.rate * orbits.unit, 40, 1000))
    check_output(10 * samples * family.d)
    t = np.append(0, np.linspace(transient, transient + span, samples))
    simulator, size = Simulator(family.equation, t, rtol=RTOL), CHUNK // (samples * family.d) + 2
    members, heights = [], []
    for first in progress(range(0, len(values), size), "bifurcation"):
        x = simulator.values(orbits.theta[first : first + size], orbits.past)
        x = np.ascontiguousarray(x[:, 1:, states.index(state)])
        rise = np.diff(x)
        way = np.sign(rise)
        b, i = np.nonzero((way[:, :-1] != 0) & (way[:, 1:] != way[:, :-1]) & np.isfinite(x[:, -1:]))
        before, after = rise[b, i], rise[b, i + 1]
        tips = x[b, i + 1] - (before + after) ** 2 / (8 * (after - before))  # of a parabola
        still = np.setdiff1d(np.arange(len(x)), b)  # these count with their last value
        members += [first + b, first + still]
        heights += [tips, x[still, -1]]
    at, extrema = values[np.concatenate(members)], np.concatenate(heights)
    good = np.isfinite(extrema)
    return Diagram(name, state, at[good], extrema[good], at[~good])


def lyapunov(
    model: Any,
    history: Any,
    over: Mapping[str, Any] | None = None,
    *,
    transient: float | None = None,
    span: float | None = None,
) -> Any:
    """The mean growth rate of a small disturbance: positive for chaos, 0 on a cycle.

    The arguments are those of `bifurcation`, but the default span is 5,000 delays. In chaos the
    result is an average, whose error falls like 1 / √span. With `over` it is an array, with NaN
    where the solution blew up.

    >>> import nddekit as nk
    >>> round(lyapunov(nk.systems.logistic(r=1.0, tau=1.0), 0.5), 3)
    -0.318
    """
    family = Family(model)
    if not over:
        return _exponent(_Orbits(family, history, {}, transient, span), transient, span)
    ((name, values),) = grid(over, 1, MAX_POINTS).items()
    exponents = np.full(len(values), np.nan)
    for i in progress(range(len(values)), "Lyapunov exponents"):
        with contextlib.suppress(SolveError):
            orbit = _Orbits(family, history, {name: values[i : i + 1]}, transient, span)
            exponents[i] = _exponent(orbit, transient, span)
    return exponents


def _exponent(orbit: _Orbits, transient: float | None, span: float | None) -> float:
    """Carry a disturbance along the solution in stretches, and scale it back after each."""
    past, theta, unit = orbit.past, orbit.theta, orbit.unit
    transient, span = transient or 100 * unit, span or 5000 * unit
    nudge = np.zeros_like(past.coef)
    nudge[:, 0] = SIZE * np.random.default_rng(0).uniform(0.5, 1, len(past.start))
    past = Past(past.table, np.stack([past.coef, nudge], 2), np.stack([past.start, nudge[0, 0]]))
    simulator = Simulator(orbit.equation, [0], rtol=RTOL, tangent_rtol=RTOL)
    now, stretch, growth, counted, window = 0.0, unit, 0.0, 0.0, np.linspace(-unit, 0, 257)
    # Once the growth passes exp(±2000), the disturbance's own swings matter less than 0.1%.
    while counted < span * (1 - 1e-9) and abs(growth) < 2000:
        warming = now < transient * (1 - 1e-9)
        stretch = max(min(stretch, transient - now if warming else span - counted), unit)
        knots = np.maximum(now + stretch + window, now)
        simulator.t = np.append(now, knots)
        z = simulator.tangents(theta, past, np.zeros_like(theta))[0, 1:]
        # The state of a delay equation is a whole window: it is measured, and is the next history.
        gain = abs(z[:, 1]).mean() / SIZE
        if not 0 < gain < math.inf:
            raise SolveError(f"The solve failed after t = {now:g}. nk.solve will say why.", now)
        z[:, 1] /= gain
        past = Past.between(knots, np.stack([z[:-1], np.diff(z, axis=0)], 1), z[-1], SMOOTH)
        now, rise = now + stretch, math.log(gain)
        if not warming:
            growth, counted = growth + rise, counted + stretch
        # Growth need only stay in range, but a fading disturbance slips out of error control.
        stretch = min(stretch / max(rise / 100, -rise / 4, 0.25), 500 * unit)
    return float(growth / counted)
