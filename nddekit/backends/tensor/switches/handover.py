"""Switches that fall on the very end of a solve, and so are thrown by the one that continues it.

The new solve may start with such a switch already on its far side, and would see no jump.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .evidence import ROUNDING_UNITS, with_entries
from .reading import Key, Levels, Reading, numbers
from .throw import Due

SAME = 1e-10  # arguments this near are the same, since a crossing is located only so closely


class Unthrown(NamedTuple):
    """Some entries of a switch that were about to leave their cells."""

    time: float
    entries: np.ndarray
    argument: np.ndarray  # of those entries
    level: Tensor  # of all entries


Handover = Mapping[Key, Unthrown]


def left_over(due: Due | None) -> Handover:
    """What is still due when a solve has ended."""
    if due is None:
        return {}
    return {
        key: Unthrown(due.time, entries, numbers(s.form.argument)[entries], s.level)
        for key, entries in due.entries.items()
        if (s := due.inside.switches.get(key))
    }


def taken_over(handover: Handover, start: Reading, time: float) -> Levels:
    """The earlier levels of those switches that the new solve finds just as they were left."""
    levels = {}
    for key, old in handover.items():
        switch = start.switches.get(key)
        if switch and old.time == time and switch.level.shape == old.level.shape:
            g = switch.form.argument
            rounding = max(ROUNDING_UNITS * torch.finfo(g.dtype).eps, SAME)
            if np.allclose(numbers(g)[old.entries], old.argument, rounding, rounding):
                levels[key] = with_entries(switch.level, old.level, old.entries)
    return levels
