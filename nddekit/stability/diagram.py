"""The bifurcation diagram: what solutions do in the long run, as one parameter changes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nddekit.checks import check_output, grid, require_known
from nddekit.progress import progress
from nddekit.solver.simulator import Simulator

from .family import MAX_POINTS, Family, Model
from .orbits import RTOL, TRANSIENT, History, Orbits, check_times

SPAN = 50  # time scales that are watched by default
SAMPLES = (40, 1000)  # the fewest and the most in a time scale; between them, four to 1 / rate
CHUNK = 2_000_000  # samples that are held at once
DRIFT = 2e-4  # a steady change over the span by more than this part of the state is a transient
TREND = 4  # peaks that must all rise, or all fall, to show such a change
PATIENCE = (1, 5, 25, 125)  # the default transient is stretched by these until the drift has gone


@dataclass(repr=False, eq=False)
class Diagram:
    """Each peak or trough of `state` is one entry of `extrema`, at that entry of `values`.

    `failed` lists the values of the parameter `name` at which the solve failed, as by blowing up.
    `unsettled` lists those at which the solution was still drifting while it was watched.
    """

    name: str
    state: str
    values: np.ndarray
    extrema: np.ndarray
    failed: np.ndarray
    unsettled: np.ndarray

    def __repr__(self) -> str:
        drifting = f", and {len(self.unsettled)} had not settled" if len(self.unsettled) else ""
        return (
            f"Diagram of {self.state} over {self.name}; {len(self.failed)} solves failed{drifting}"
        )


def bifurcation(
    model: Model,
    history: History,
    over: Mapping[str, ArrayLike],
    *,
    state: str | None = None,
    transient: float | None = None,
    span: float | None = None,
) -> Diagram:
    """The peaks and troughs that remain in the long run, for each value of one parameter.

    Parameters
    ----------
    history
        As for `nk.solve`, from time 0.
    over
        The parameter's name, with its values.
    state
        The state to watch, by default the first.
    transient, span
        The time that is left out, and the time then watched. By default 100 and 50 times the
        longest delay, or the equation's own time scale if that is longer. A solution that is
        still drifting after the default transient is given a longer one.

    Examples
    --------
    >>> import nddekit as nk
    >>> diagram = bifurcation(nk.systems.logistic(), 0.5, {"tau": [1.0, 2.0]})
    >>> np.unique(diagram.extrema[diagram.values == 2].round(2))
    array([0.07, 2.9 ])
    """
    family = Family(model)
    axes = grid(over, 1, MAX_POINTS)
    ((name, values),) = axes.items()
    states = family.equation.states
    state = state or states[0]
    require_known(state, states, "state")
    check_times(transient, span)
    orbits = Orbits(family, history, axes)
    span = span or SPAN * orbits.unit
    samples = 3 + int(span / orbits.unit * np.clip(4 * orbits.rate * orbits.unit, *SAMPLES))
    check_output(10 * samples * family.d)
    waits = [transient] if transient else [TRANSIENT * orbits.unit * k for k in PATIENCE]

    column = states.index(state)
    heights = [np.zeros(0)] * len(values)
    drifting = np.ones(len(values), dtype=bool)
    todo = np.arange(len(values))
    for wait in waits:
        t = np.append(0, np.linspace(wait, wait + span, samples))
        simulator = Simulator(family.equation, t, rtol=RTOL)
        size = CHUNK // (samples * family.d) + 2
        solved = np.zeros(len(values), dtype=bool)
        for first in progress(range(0, len(todo), size), "bifurcation"):
            members = todo[first : first + size]
            x = simulator.values(orbits.theta[members], orbits.past)[:, :, column]
            for member, solution in zip(members, np.ascontiguousarray(x), strict=True):
                if np.isfinite(solution[-1]):
                    solved[member] = True
                    heights[member] = _extrema(solution[1:])
                    drifting[member] = _drifts(solution, heights[member])
        todo = np.flatnonzero(solved & drifting)

    counts = np.array([len(found) for found in heights])
    failed = counts == 0
    unsettled = values[drifting & ~failed]
    extrema = np.concatenate(heights)
    return Diagram(name, state, values.repeat(counts), extrema, values[failed], unsettled)


def _extrema(x: np.ndarray) -> np.ndarray:
    """The peaks and troughs of even samples, or the last sample if there is none."""
    rise = x[1:] - x[:-1]
    way = np.sign(rise)
    turns = np.flatnonzero((way[:-1] != 0) & (way[1:] != way[:-1]))
    if not len(turns):
        return x[-1:].copy()
    # Each is the tip of the parabola through three samples.
    before = rise[turns]
    after = rise[turns + 1]
    return x[turns + 1] - (before + after) ** 2 / (8 * (after - before))


def _drifts(solution: np.ndarray, extrema: np.ndarray) -> bool:
    """Whether a solution, which starts with its initial value, is still on its way somewhere."""
    peaks = extrema[::2] if len(extrema) > 1 else solution[[1, -1]]
    size = max(abs(solution[0]), abs(extrema).max())
    if abs(peaks[-1] - peaks[0]) <= DRIFT * size:
        return False
    changes = np.diff(peaks)
    steady = (changes > 0).all() or (changes < 0).all()
    return bool(steady and (len(extrema) == 1 or len(peaks) >= TREND))
