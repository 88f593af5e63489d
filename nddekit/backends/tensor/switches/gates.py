"""Corners behind which f may jump.

A *gate* is a corner on the way to a switch, an equality or a divisor. It can hide a narrow window,
as in `abs(y - 1) < c`, or be the true place of the jump, as in `relu(g) > 0` and `g / abs(g)`.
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
    signed : bool
        Whether there is a quotient such as g / sqrt(g²), which may jump with no corner at all.
    """

    def __init__(self) -> None:
        self.before: dict[K, frozenset[K]] = {}
        self.signed = False
        self._corners: dict[int, frozenset[K]] = {}
        self._makers: dict[int, str] = {}

    def note(
        self, key: K, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], switch: bool
    ) -> None:
        """Take in one operation."""
        corners: frozenset[K] = frozenset().union(*(self._corners.get(id(x), ()) for x in inputs))
        last_maker = self._makers.get(id(inputs[-1])) if inputs else None
        by_magnitude = name in ops.DIVISIONS and len(inputs) == 2 and last_maker in ops.MAGNITUDES
        self.signed |= by_magnitude or name == "normalize"
        if corners and (switch or by_magnitude or name in ops.EQUALITIES):
            self.before[key] = corners
        if name in ops.CORNERS:
            corners |= {key}
        padded = name == "sqrt" and last_maker in ("add", "radd")  # as in sqrt(variance + 1e-5)
        for x in outputs:
            self._corners[id(x)] = corners
            self._makers[id(x)] = "" if padded else name
