"""When an entry of a switch's argument first leaves its cell, in a trial step."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import polynomial

from .reading import Key, Reading, numbers

Trial = Callable[[float], Reading]  # the field at a fraction θ of the step

QUARTERS = np.linspace(0, 1, 5)
QUARTIC = np.linalg.inv(np.vander(QUARTERS, increasing=True))  # from values to coefficients
SCAN = np.linspace(0, 1, 33)  # between which that quartic's turning points are looked for
HALVINGS = 40  # which take such a point to rounding
NEAR_TURN = 0.05  # of an entry's movement: the quartic may put a turning point this far wrong
STRAIGHT = 1e-9  # of its movement: an entry that bends by less has no turning point
LOCATION_UNITS = 4  # of rounding, to which θ is located
LOCATION_LIMIT = 1e-12
PATIENCE = 3  # secant steps that may fail to halve the bracket, before it is bisected


def sliver(eps: float) -> float:
    """A fraction of a step that is tiny, though far more than a rounding unit eps."""
    return 3 * math.sqrt(eps)


class Exit(NamedTuple):
    """Some entries are in their cells at the fraction `low` of the step, and out at `high`."""

    low: float
    high: float
    entries: dict[Key, np.ndarray]


class Search:
    """A search among the entries of some switches, or in one entry of one of them."""

    def __init__(self, trial: Trial, keys: Sequence[Key], entry: int | None = None) -> None:
        self.trial = trial
        self.switches = {key: trial(0.0).switches[key] for key in keys}
        self.chosen = slice(None) if entry is None else slice(entry, entry + 1)
        levels = [numbers(switch.level) for switch in self.switches.values()]
        forms = [switch.form for switch in self.switches.values()]
        cells = [form.cells(level) for form, level in zip(forms, levels, strict=True)]
        self.sizes = [len(level) for level in levels]
        self.level = self._join(levels)
        self.low = self._join([low for low, _ in cells])
        self.high = self._join([high for _, high in cells])
        units = [torch.finfo(form.argument.dtype).eps for form in forms]
        self.eps = np.repeat(units, self.sizes)[self.chosen]

        self.seen: dict[float, tuple[np.ndarray, np.ndarray]] = {}
        # An entry may start just outside, where the last crossing left it.
        g, natural = self._read(0.0)
        self.fence = np.where(natural != self.level, self._beyond(g), -np.inf)
        # One that is exactly on a corner has not yet turned it, and keeps the slope of its side.
        corner = np.repeat([form.corner for form in forms], self.sizes)[self.chosen]
        self.fence[corner] = np.maximum(self.fence[corner], 0)

    def _join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts)[self.chosen]

    def _read(self, theta: float) -> tuple[np.ndarray, np.ndarray]:
        """The arguments, and the levels that they would have if none were held."""
        if theta not in self.seen:
            arguments = []
            levels = []
            for key, first in self.switches.items():
                form = self.trial(theta).switches.get(key, first).form
                if form.level.shape != first.level.shape:  # so it is not the same switch
                    form = first.form
                arguments.append(numbers(form.argument))
                levels.append(numbers(form.level))
            self.seen[theta] = self._join(arguments), self._join(levels)
        return self.seen[theta]

    def _beyond(self, g: np.ndarray) -> np.ndarray:
        """How far outside its cell each entry is. Inside, that is negative."""
        return np.maximum(self.low - g, g - self.high)

    def _out(self, theta: float) -> np.ndarray:
        g, natural = self._read(theta)
        return (natural != self.level) & (self._beyond(g) > self.fence)

    def first(self, suggested: Sequence[float] = ()) -> Exit | None:
        """The first crossing, if there is one. It is also sought at the suggested fractions."""
        course = np.stack([self._read(theta)[0] for theta in (0.0, 0.5, 1.0)])
        moved = np.ptp(course, axis=0)
        near = self._beyond(course).max(0) + moved >= 0
        bent = abs(course[0] - 2 * course[1] + course[2]) > STRAIGHT * moved
        probes = {0.5, 1.0, *suggested}
        if (near & bent).any():
            probes |= {0.25, 0.75, *self._turns(near & bent)}
        # Rounding could put an entry that starts on its edge on either side for a moment.
        moment = sliver(self.eps.max())
        on_edge = self._beyond(course[0]) >= -moment * moved
        if on_edge.any() and any(map(np.any, map(self._out, sorted(probes)))):
            probes.add(moment)
        low = 0.0
        for high in sorted(probes):
            out = self._out(high)
            if out.any():
                return self._locate(low, high, out | ~on_edge | (low > 0))
            low = high
        return None

    def _turns(self, entries: np.ndarray) -> list[float]:
        """Where these entries turn back at an edge, as one may leave and return between probes."""
        course = np.stack([self._read(theta)[0][entries] for theta in QUARTERS.tolist()])
        quartics = QUARTIC @ course
        slopes = polynomial.polyder(quartics)
        rising = polynomial.polyval(SCAN, slopes) > 0
        which, interval = np.nonzero(rising[:, 1:] != rising[:, :-1])
        if not len(which):
            return []
        theta = SCAN[interval]
        for halving in range(1, HALVINGS):
            middle = theta + SCAN[1] / 2**halving
            same = (polynomial.polyval(middle, slopes[:, which], False) > 0) == rising[
                which, interval
            ]
            theta = np.where(same, middle, theta)
        g = polynomial.polyval(theta, quartics[:, which], False)
        beyond = np.maximum(self.low[entries][which] - g, g - self.high[entries][which])
        close = beyond > -NEAR_TURN * np.ptp(course, axis=0)[which]
        return theta[close & (theta > sliver(self.eps.max()))].tolist()

    def _locate(self, low: float, high: float, counted: np.ndarray) -> Exit:
        """Narrow the bracket by the secant method, for the soonest of the counted entries."""
        older = low
        newer = high
        widths = [math.inf] * PATIENCE
        while True:
            out = self._out(high) & counted
            tolerance = max(LOCATION_UNITS * self.eps[out].min(), LOCATION_LIMIT)
            if high - low <= tolerance:
                return Exit(low, high, self._by_switch(out))
            edge = np.where(self._read(high)[0] >= self.high, self.high, self.low)[out]
            a = self._read(older)[0][out] - edge
            b = self._read(newer)[0][out] - edge
            theta = float(np.fmin.reduce(newer - b * (newer - older) / (b - a)))
            if high - low > widths[-PATIENCE] / 2 or not low - tolerance < theta < high + tolerance:
                theta = (low + high) / 2
            theta = min(max(theta, low + tolerance / 2), high - tolerance / 2)
            widths.append(high - low)
            older = newer
            newer = theta
            if (self._out(theta) & counted).any():
                high = theta
            else:
                low = theta

    def _by_switch(self, out: np.ndarray) -> dict[Key, np.ndarray]:
        marked = np.zeros(sum(self.sizes), bool)
        marked[self.chosen] = out
        parts = zip(self.switches, np.split(marked, np.cumsum(self.sizes)[:-1]), strict=True)
        return {key: np.flatnonzero(part) for key, part in parts if part.any()}
