"""One packed initial-value problem, the same for every backend and every caller."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .settings import Settings

Array = Any  # a NumPy array for the compiled backend, and a tensor for the tensor backend


class Wiring(NamedTuple):
    """What each lookup reads. See `lookups.Lookups`, whose arrays of the same names these fill."""

    source: Sequence[int]
    varying: Sequence[bool]
    causal: Sequence[bool]
    staircase: Sequence[bool]
    neutral: Sequence[bool]
    event: Sequence[bool]
    once: Sequence[bool]
    integral: Sequence[bool]
    blur: Sequence[int]
    eager: Sequence[int]
    feeders: Sequence[int]
    first_entry: Sequence[int]
    end_entry: Sequence[int]

    @classmethod
    def of_delays(cls, count: int) -> "Wiring":
        """Constant delays of the state, and nothing else."""
        no = [False] * count
        zero = [0] * count
        return cls(zero, no, [True] * count, no, no, no, no, no, zero, zero, zero, zero, zero)


class Problem(NamedTuple):
    """A batch of problems with one span. An axis of members that has length 1 serves them all.

    A table has a row for each piece; see `mesh`. A column is an entry of a row, lanes included.
    """

    settings: Settings
    start: float
    end: float
    stops: np.ndarray  # further times to stop on
    params: Array  # (member, parameter)
    input_table: np.ndarray
    input_coef: Array  # (piece, term, member, 1)
    history_table: np.ndarray  # with a last row for the first step
    history_coef: Array  # (piece, term, member, column)
    initial: Array  # (member, column)
