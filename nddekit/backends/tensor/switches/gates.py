"""Corners behind which f may jump.

A *gate* is a corner on the way to a switch or an equality. It can hide a narrow window, as in
`abs(y - 1) < c`, or be the true place of the jump, as in `relu(g) > 0`.
Ramps that may add up to a window, as in `relu(w - abs(y - c))`, count as gates too.
Once it is held, what comes after it is smooth within a step, and its own argument times the jump.
"""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from torch import Tensor

from . import operations as ops

K = TypeVar("K", bound=Hashable)


class Gates(Generic[K]):
    """The corners that one call's tensors have come through. The caller keeps the tensors alive.

    Attributes
    ----------
    before : dict
        For each operation that may jump, the corners on the way to it.
    feeders : dict
        For each switch, the other switches on the way to it, as the wrap is in `y % 3 < 1`.
    corner_feeders : dict
        The same for each corner.
    """

    def __init__(self) -> None:
        self.before: dict[K, frozenset[K]] = {}
        self.feeders: dict[K, frozenset[K]] = {}
        self.corner_feeders: dict[K, frozenset[K]] = {}
        self._passed: dict[int, frozenset[K]] = {}  # both kinds, for each tensor

    def note(
        self, key: K, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], switch: bool
    ) -> None:
        """Take in one operation."""
        passed: frozenset[K] = frozenset().union(*(self._passed.get(id(x), ()) for x in inputs))
        if switch or name in ops.EQUALITIES:
            if corners := passed.difference(self.feeders):
                self.before[key] = corners
            if switch:
                self.feeders[key] = passed - corners
        elif name in ops.CORNERS:
            self.corner_feeders[key] = passed.intersection(self.feeders)
        if switch or name in ops.CORNERS:
            passed |= {key}
        for x in outputs:
            self._passed[id(x)] = passed
