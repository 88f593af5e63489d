"""A PyTorch field with constant delays, whose transpose comes from autograd."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nddekit.engine.primitives import Bank, Floats

from .banks import TensorRows
from .switches.field import FollowedField
from .switches.follower import Follower
from .torch_internals import pull


class Call(NamedTuple):
    """One evaluation, with its graph."""

    value: Tensor
    z: list[Tensor]


class AutogradField(FollowedField):
    """`function(t, *z)` is f, and `leaves` lists the tensors that it has been seen to use."""

    function: Callable[..., Tensor]
    follower: Follower
    lanes = 1
    carrying = False

    def __init__(self, rows: TensorRows, lags: Sequence[float], sweep_lanes: int) -> None:
        self.rows = rows
        self.lags = lags
        self.sweep_lanes = sweep_lanes
        self.leaves: list[Tensor] = []
        self.taped = False
        self.calls: dict[int, Call] = {}  # by slot
        self.kicks: dict[int, Call] = {}  # by their negative slots; these are never dropped
        self.keeps = math.inf  # calls; if there would be more, the sweep must repeat them
        self.forgetful = False
        self.repeating = False

    def when(self, slot: int, j: int, t: float, z: Bank) -> float:
        return t - self.lags[j]

    def evaluate(self, slot: int, t: float, z: Bank, h: float, out: Bank, i: int) -> None:
        rows = self.rows
        time, *states = rows.arguments(t, z)
        if self.taped:
            for state in states:
                state.requires_grad = True
        self.follower.slot = slot
        value = self.function(time, *states)
        if self.taped:
            self._keep(slot, Call(value, states))
        out[i] = h * rows.row(value)

    def _keep(self, slot: int, call: Call) -> None:
        if slot < 0:
            self.kicks[slot] = call
            return
        if len(self.calls) > self.keeps and not self.forgetful:
            self.forgetful = True
            self.calls.clear()
        if self.repeating or not self.forgetful:
            self.calls[slot] = call

    def repeat(self, begin: bool) -> None:
        if begin:
            self.calls.clear()
        self.repeating = begin

    def restart(self, unit: Floats) -> None:
        lanes = range(self.sweep_lanes)
        self.gradient = [[torch.zeros_like(leaf) for leaf in self.leaves] for _ in lanes]
        self.lag_gradient = self.rows.zeros(len(self.lags), self.sweep_lanes)
        self.groups = len(self.leaves) + len(self.lags)
        length = self.rows.states
        self._lam = self.rows.zeros(self.sweep_lanes * length)
        self._columns = [slice(lane * length, (lane + 1) * length) for lane in lanes]
        self._lams = [self.rows.state(self._lam[columns]) for columns in self._columns]
        self._one = torch.ones_like(self._lams[0])
        if self.sweep_lanes > 1:
            sizes = _magnitudes([leaf.detach() for leaf in self.leaves])
            for g, size in enumerate([*sizes, *self.lags]):
                unit[g] = 1 / max(size, 1.0)

    def pull(self, slot: int, h: float, lam: Bank, i: int, lam_z: Bank) -> None:
        value, z = self.kicks[slot] if slot < 0 else self.calls[slot]
        rows = self.rows
        if not value.requires_grad:
            rows.clear(lam_z)
            return
        rows.xp.multiply(lam[i], h, out=self._lam)
        inputs = (*z, *self.leaves)
        if rows.states == 1:
            self._pull_scalar(value, inputs, lam_z)
            return
        for totals, columns, lane in zip(self.gradient, self._columns, self._lams, strict=True):
            parts = pull(value, lane, inputs)
            for r, part in enumerate(parts[: len(z)]):
                lam_z[r, columns] = 0.0 if part is None else rows.row(part)
            _accumulate(totals, parts[len(z) :], -1)

    def _pull_scalar(self, value: Tensor, inputs: tuple[Tensor, ...], lam_z: Bank) -> None:
        """With one number in the state, one pull gives the whole Jacobian and serves both lanes."""
        parts = pull(value, self._one, inputs)
        slopes = [[0.0 if part is None else part.item()] for part in parts[: len(lam_z)]]
        self.rows.xp.multiply(self.rows.array(slopes), self._lam, out=lam_z)
        for totals, lam in zip(self.gradient, self._lam.tolist(), strict=True):
            _accumulate(totals, parts[len(lam_z) :], -lam)

    def undrift(
        self, slot: int, j: int, lam: Bank, i: int, slope: Bank, r: int, lam_z: Bank
    ) -> None:
        self.lag_gradient[j] += lam[i].reshape(self.sweep_lanes, -1) @ slope[r]

    def seed_shift(self, k: int, lam: float) -> None:
        """Its jumps come straight from the history, so none is another's parent."""

    def undisplace(self, k: int, lam: Bank, i: int, slope: Bank, r: int) -> None:
        self.lam_shift = lam[i].reshape(self.sweep_lanes, -1) @ slope[r]

    def unmark(self, k: int, slot: int, j: int, by_time: float, lam_z: Bank) -> None:
        self.lag_gradient[j] += by_time * self.lam_shift

    def measure(self, size: Any, error: Any) -> None:
        lags = abs(self.lag_gradient).T.tolist()
        for lane, out in enumerate((size, error)):
            out.update(enumerate(_magnitudes(self.gradient[lane]) + lags[lane]))


def _accumulate(totals: list[Tensor], parts: Sequence[Tensor | None], factor: float) -> None:
    """totals += factor parts."""
    for total, part in zip(totals, parts, strict=True):
        if part is not None:
            total.add_(part, alpha=factor)


def _magnitudes(tensors: Sequence[Tensor]) -> list[float]:
    """The largest magnitude in each tensor."""
    sizes = (x if x.numel() == 1 else torch.linalg.vector_norm(x, math.inf) for x in tensors)
    return [abs(size.item()) for size in sizes]
