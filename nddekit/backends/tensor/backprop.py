"""Rows and a field inside autograd's graph, which then takes the place of the sweep."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nddekit.engine.primitives import Bank, Weights

from .banks import TensorRows
from .switches.field import FollowedField

# The derivative of a fixed point must converge too, even where x itself starts there.
LEAST_PASSES = 8


class GraphBank(list[Tensor]):
    """Rows that are replaced and never written to, so that autograd can follow the steps."""

    def __getitem__(self, index: Any) -> Any:
        if type(index) is tuple:  # entries, whose derivatives are never wanted
            return super().__getitem__(index[0]).detach()[index[1]]
        return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(index) is tuple:  # entries, which get new values and keep the graph
            index, entries = index
            values = self[index].detach().clone()
            values[entries] = value
            value = values + (self[index] - self[index].detach())
        super().__setitem__(index, value)


class GraphRows(TensorRows):
    """Rows that keep their graphs."""

    def __init__(self, state: Tensor) -> None:
        super().__init__(state)
        self.zero = self.zeros(self.states)

    def bank(self, rows: int, columns: int) -> Any:
        return GraphBank([self.zero] * rows)

    def array(self, values: Any) -> Any:
        return values.tolist() if isinstance(values, np.ndarray) else super().array(values)

    def piece(self, terms: Any) -> Any:
        return GraphBank(terms) if isinstance(terms, Tensor) else terms

    def row(self, state: Tensor) -> Tensor:
        return state.reshape(-1)

    def mix(self, out: Bank, i: int, weights: Weights, bank: Bank, n: int) -> None:
        total = self.zero
        for weight, row in zip(weights[:n], bank, strict=False):
            if weight:
                total = total.add(row, alpha=weight)
        out[i] = total

    def product(self, out: Bank, matrix: np.ndarray, bank: Bank) -> None:
        for i, weights in enumerate(matrix):
            self.mix(out, i, weights, bank, len(bank))

    def clear(self, bank: Bank) -> None:
        bank[:] = [self.zero] * len(bank)

    def largest(self, bank: Any, n: int) -> float:
        return torch.stack(bank[:n]).abs().max().item()


class GraphField(FollowedField):
    """`function(t, *z)` is f, and `times[j](t, *z)` is α_j."""

    lanes = 1

    def __init__(
        self,
        rows: GraphRows,
        function: Callable[..., Tensor],
        times: Sequence[Callable[..., Tensor]],
        carrying: bool,
    ) -> None:
        self.rows = rows
        self.function = function
        self.times = times
        self.carrying = carrying
        self.alphas: dict[tuple[int, int], Tensor] = {}
        self.shifts: dict[int, Tensor] = {}

    def evaluate(self, slot: int, t: float, z: Bank, h: float, out: Bank, i: int) -> None:
        if self.follower:
            self.follower.slot = slot
        out[i] = h * self.rows.row(self.function(self.rows.time(t), *map(self.rows.state, z)))

    def when(self, slot: int, j: int, t: float, z: Bank) -> float:
        time = torch.scalar_tensor(t, dtype=torch.float64, device="cpu")
        alpha = self.alphas[slot, j] = self.times[j](time, *map(self.rows.state, z))
        return alpha.item()

    def drift(self, slot: int, j: int, z: Bank, out: Bank, i: int, slope: Bank, r: int) -> None:
        alpha = self.alphas[slot, j]
        if alpha.requires_grad:
            shift = (alpha - alpha.detach()).to(self.rows.zero)
            out[i] = out[i] + slope[r].detach() * shift

    def mark(self, k: int, slot: int, j: int, by_time: float, z: Bank) -> None:
        alpha = self.alphas[slot, j]
        self.shifts[k] = by_time * (alpha - alpha.detach())

    def inherit(self, k: int, parent: int, factor: float) -> None:
        self.shifts[k] = self.shifts[k] + factor * self.shifts[parent]

    def displace(self, k: int, out: Bank, i: int, slope: Bank, r: int) -> None:
        out[i] = out[i] + slope[r].detach() * self.shifts[k]
