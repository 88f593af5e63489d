"""Crossings that rounding has put between the end of one step and the start of the next.

That happens on a breakpoint, where a delayed state comes to rest just beyond its threshold. No
search within a step would ever find it.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .locating import Trial
from .reading import Key, Reading, numbers
from .throw import Due


class Ending(NamedTuple):
    """The field at the end of a step, and the segment that each lookup read."""

    reading: Reading
    segments: Mapping[int, int]
    earlier: bool = False  # whether that step was an earlier solve's, and only its levels are known


def overdue(ending: Ending, trial: Trial, keys: list[Key], time: float) -> Due | None:
    """The throw of those held switches that have slipped, if any have."""
    entries = slipped(ending, trial, keys)
    start = trial(0.0)
    due = Due(time, entries, ending.reading, start, start.arguments, ending.segments)
    return due if entries else None


def slipped(ending: Ending, trial: Trial, keys: list[Key]) -> dict[Key, np.ndarray]:
    """The entries of the state's switches that have left their cells since then, and stay out."""
    found = {}
    for key in keys:
        old = ending.reading.switches.get(key)
        new = trial(0.0).switches.get(key)
        if not (old and new) or old.clock or old.form.corner or old.level.shape != new.level.shape:
            continue
        level = numbers(old.level)
        was_inside = ending.earlier | (numbers(old.form.level) == level)
        out = was_inside & (numbers(new.form.level) != level)
        if new.level is not new.form.level:  # it is held, and may have been thrown in time
            out &= numbers(new.level) == level
        later = trial(0.5).switches.get(key, new) if out.any() else None
        if later and later.level.shape == new.level.shape:
            out &= numbers(later.form.level) != level
            if out.any():
                found[key] = np.flatnonzero(out)
    return found
