"""The primitives of `Work` inside autograd's graph, which takes the place of the sweep."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .settings import Settings
from .tensors import TensorWork
from .work import Bank


class BackpropWork(TensorWork):
    """Banks are lists of tensors that are never written to, so that autograd follows the steps.

    `call(t, *z)` is the field, and `times[j](t, *z)` is α_j.
    """

    call: Callable[..., Tensor]
    times: Sequence[Callable[..., Tensor]]

    def __init__(self, settings: Settings, span: Sequence[float], start: Tensor, lookups: int):
        super().__init__(settings, span, start, lookups)
        self.carrying = 1
        self.min_passes = 8  # the derivative of a fixed point converges even where x starts there
        self.alphas: dict[tuple[int, int], Tensor] = {}
        self.zero = start.new_zeros(self.length)

    def library(self, like: Tensor) -> tuple[Any, Any, Any]:
        return torch, like.new_zeros, np.ndarray.tolist

    def banks(self) -> Callable[[int, int], Bank]:
        zero = self.zeros(self.length)
        return lambda rows, _: [zero] * rows

    def row(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1)

    def mix(self, out: Bank, i: int, weights: Any, bank: Bank, n: int) -> None:
        total = self.zero
        for weight, row in zip(weights[:n], bank, strict=False):
            if weight:
                total = total.add(row, alpha=weight)
        out[i] = total

    def product(self, out: Bank, matrix: Bank, bank: Bank) -> None:
        for i, weights in enumerate(matrix):
            self.mix(out, i, weights, bank, len(bank))

    def clear(self, bank: Bank) -> None:
        bank[:] = [self.zero] * len(bank)

    def largest(self, bank: Bank, n: int) -> float:
        return torch.stack(bank[:n]).abs().max().item()

    def arguments(self, t: float) -> list[Tensor]:
        """t, then z as states."""
        z = [self.state(row) for row in self.z]
        return [torch.scalar_tensor(t, dtype=torch.float64, device=self.device), *z]

    def when(self, slot: int, j: int, t: float) -> float:
        alpha = self.alphas[slot, j] = self.times[j](*self.arguments(t))
        return alpha.item()

    def field(self, slot: int, t: float, h: float, out: Bank, i: int) -> None:
        out[i] = h * self.row(self.call(*self.arguments(t)))

    def drift(self, slot: int, j: int, out: Bank, i: int, bank: Bank, r: int) -> None:
        alpha = self.alphas[slot, j]
        if alpha.requires_grad:
            out[i] = out[i] + bank[r].detach() * (alpha - alpha.detach()).to(self.zero)
