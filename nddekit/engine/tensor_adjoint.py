"""The transpose of a PyTorch field, from autograd, for the sweep over tensors."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .settings import Settings
from .tensors import Made, TensorWork
from .work import Bank


class AdjointWork(TensorWork):
    """A PyTorch field with constant delays, whose transpose comes from autograd.

    `call(t, *z)` is the field, and `leaves` lists the tensors that it has been seen to use.
    """

    call: Callable[..., Tensor]

    def __init__(
        self, settings: Settings, span: Sequence[float], start: Tensor, lags: Sequence[float]
    ) -> None:
        super().__init__(settings, span, start, len(lags))
        self.lags = lags
        self.causal.update(dict.fromkeys(range(len(lags)), 1))
        self.leaves: list[Tensor] = []
        self.graphs: dict[int, tuple[Tensor, Tensor, list[Tensor]]] = {}  # f, t and z
        self.deferred: list[tuple[Tensor, ...]] | None = None  # see `settle_up`
        self.states = [row.reshape(self.shape) for row in self.z]  # views
        self.keeps = math.inf  # graphs, after which the work turns forgetful
        self.lanes, self.one = 1 if self.dt else 2, torch.ones_like(start)
        self.columns = [slice(q * self.length, (q + 1) * self.length) for q in range(self.lanes)]

    def key(self, slot: int) -> int:
        """Where a slot's graph is kept. A forgetful sweep holds one step's graphs at a time."""
        return slot % self.stages if self.forgetful else slot

    def when(self, slot: int, j: int, t: float) -> float:
        return t - self.lags[j]

    def field(self, slot: int, t: float, h: float, out: Bank, i: int) -> None:
        if self.xp is np:
            z = [torch.from_numpy(row.copy()) for row in self.states]
            time = torch.from_numpy(np.array(t))
        else:
            z = [row.clone() for row in self.states]
            time = torch.scalar_tensor(t, dtype=torch.float64, device=self.device)
        if self.taped:
            for argument in z:
                argument.requires_grad = True
        value = self.call(time, *z)
        if slot > self.keeps and not self.forgetful:
            self.forgetful, self.graphs = 1, {}
        if self.taped and self.forgetful == self.replaying:
            self.graphs[self.key(slot)] = value, time, z
        out[i] = h * self.row(value)

    def restart(self) -> None:
        zeros, coef, length = self.zeros, self.coef, self.lanes * self.length
        self.bar = Made(lambda piece: zeros((len(coef[piece]), length)))
        self.kbar, self.zbar = zeros((1 + self.stages, length)), zeros((len(self.z), length))
        self.cotangents = zeros(length)
        self.views = [
            (
                self.state(self.cotangents[columns]),
                [row[columns].reshape(self.shape) for row in self.zbar],
            )
            for columns in self.columns
        ]
        self.costate = zeros((2, length))
        self.gradient = [[torch.zeros_like(p) for p in self.leaves] for _ in range(self.lanes)]
        self.lag_gradient = zeros((self.lookups, self.lanes))
        self.state_group = len(self.leaves) + self.lookups
        self.groups = self.state_group + 1
        if not self.dt:
            sizes = _magnitudes([p.detach() for p in self.leaves]) + list(self.lags)
            self.unit = [1 / max(size, 1.0) for size in sizes]

    def unfield(self, slot: int, h: float, i: int) -> None:
        value, time, z = self.graphs[self.key(slot)]
        if not value.requires_grad:
            return self.clear(self.zbar)
        inputs, m = (*z, *self.leaves), len(z)
        self.xp.multiply(self.kbar[i], h, out=self.cotangents)
        if self.deferred is not None:
            inputs = tuple(z)
            self.deferred.append((value, self.views[0][0].clone(), time, *z))
        if self.length == 1:  # one pull gives the whole Jacobian, which serves both lanes
            parts = _pull(value, self.one, inputs)
            slopes = self.array([[0.0 if part is None else part.item()] for part in parts[:m]])
            self.xp.multiply(slopes, self.cotangents, out=self.zbar)
            for totals, factor in zip(self.gradient, self.cotangents.tolist(), strict=True):
                _accumulate(totals, parts[m:], factor)
            return None
        for totals, (cotangent, rows) in zip(self.gradient, self.views, strict=True):
            parts = _pull(value, cotangent, inputs)
            for row, part in zip(rows, parts, strict=False):
                row[...] = 0.0 if part is None else part.numpy() if self.xp is np else part
            _accumulate(totals, parts[m:], 1)
        return None

    def settle_up(self, field: Callable[..., Tensor], calls: Sequence[tuple[Tensor, ...]]) -> None:
        """Add the leaves' gradient from deferred calls, as one batch if the field allows.

        For a small field that is much quicker than a call at a time.
        """
        values, cotangents, *arguments = zip(*calls, strict=True)
        with torch.no_grad():
            known, together, *stacks = map(torch.stack, (values, cotangents, *arguments))
        try:
            with warnings.catch_warnings(action="error"):
                batch = torch.vmap(field)(*stacks)
            rounding = 100 * torch.finfo(self.dtype).eps * known.abs().max()
            if batch.requires_grad and (batch - known).abs().max() <= rounding:
                values, cotangents = (batch,), (together,)
        except Exception:  # it branches on t, say, so its own graphs must serve
            pass
        parts = torch.autograd.grad(values, self.leaves, cotangents, True, allow_unused=True)
        _accumulate(self.gradient[0], parts, 1)

    def undrift(self, slot: int, j: int, rows: Bank, i: int, bank: Bank, r: int) -> None:
        self.lag_gradient[j] -= rows[i].reshape(self.lanes, -1) @ bank[r]

    def inject(self, n: int) -> None:
        self.kbar[:, self.length :] += self.a[-1][:, None] * self.bar[n][0, : self.length]

    def measure(self) -> None:
        lags = abs(self.lag_gradient).T.tolist()
        state = abs(self.costate[0]).reshape(2, -1)
        self.size, self.slip = (
            [*_magnitudes(self.gradient[lane]), *lags[lane], float(state[lane].max())]
            for lane in range(2)
        )


def _magnitudes(tensors: list[Tensor]) -> list[float]:
    return [size.item() for size in torch._foreach_norm(tensors, math.inf)] if tensors else []


def _pull(value: Tensor, cotangent: Tensor, inputs: tuple[Tensor, ...]) -> Sequence[Tensor]:
    """`torch.autograd.grad`, keeping the graph, without argument checks that double its time."""
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward((value,), (cotangent,), True, False, inputs, True, False)


def _accumulate(totals: list[Tensor], parts: Any, factor: float) -> None:
    if any(part is None for part in parts):
        pairs = [pair for pair in zip(totals, parts, strict=True) if pair[1] is not None]
        totals, parts = [total for total, _ in pairs], tuple(part for _, part in pairs)
    if parts:
        torch._foreach_add_(totals, parts, alpha=factor)
