"""Arguments that leave rest on an edge with no speed, as the end of a chain of compartments does.

A step's polynomial cannot follow t⁴ or a higher power, and may dip before it rises. The crossing
that ends the dip has a speed, but one that says nothing of how the true crossing moves. It is told
from a real one by how much faster the argument moves soon afterwards.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .locating import Trial
from .reading import Key, numbers

SOON = 10  # times as long after the crossing as that came after the rest, and at least one step
SURGE = 30  # times its speed at the crossing: an argument that averages more had no true speed


class Departure(NamedTuple):
    """An entry's first crossing since it was at rest."""

    key: Key
    entry: int
    time: float
    argument: float
    speed: float
    until: float  # when to stop watching it


class Rests:
    """The entries that have rested on an edge in this march, and those that have just left."""

    def __init__(self) -> None:
        self.last_seen: dict[Key, np.ndarray] = {}  # when each entry was at rest, or NaN
        self.departures: list[Departure] = []

    def note(self, trial: Trial, keys: Iterable[Key], time: float, resumed: bool) -> None:
        """Take in the step from `time`. If it has `resumed` a solve, a rest may just have ended."""
        for key in keys:
            switch = trial(0.0).switches.get(key)
            if switch is None or switch.clock:
                continue
            g = numbers(switch.form.argument)
            low, high = switch.form.cells(numbers(switch.level))
            on_edge = (g == low) | (g == high)
            later = trial(1.0).switches.get(key) if on_edge.any() else None
            if later is None or later.level.shape != switch.level.shape:
                continue
            if len(self.last_seen.get(key, ())) != len(g):
                self.last_seen[key] = np.full(len(g), np.nan)
            seen = self.last_seen[key]
            resting = resumed | np.isfinite(seen) | (numbers(later.form.argument) == g)
            seen[on_edge & resting] = time

    def cross(self, key: Key, entry: int, time: float, argument: float, speed: float) -> None:
        """Take in a crossing at which f jumps."""
        seen = self.last_seen.get(key, np.empty(0))
        if entry < len(seen) and np.isfinite(seen[entry]):
            until = time + SOON * (time - seen[entry])
            self.departures.append(Departure(key, entry, time, argument, abs(speed), until))
            seen[entry] = np.nan

    def false_start(self, trial: Trial, end: float) -> Departure | None:
        """A departure that the step up to `end` shows to have had no true speed."""
        for left in self.departures:
            switch = trial(1.0).switches.get(left.key)
            if switch and left.entry < switch.level.numel():
                moved = abs(numbers(switch.form.argument)[left.entry] - left.argument)
                if moved > SURGE * left.speed * (end - left.time):
                    return left
        self.departures = [left for left in self.departures if end < left.until]
        return None
