"""The primitives of `Work` over tensors, for the engine run as ordinary Python."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from .past import lay_out
from .settings import Settings
from .tableaus import METHODS
from .work import Bank, Floats, Ints, Work

SMALL = 4096  # up to this many numbers on a CPU, NumPy's lower cost for a call pays
_HINTS = get_type_hints(Work, include_extras=True)
_SCALARS = {name: 0 for name, hint in _HINTS.items() if hint in (int, float)}
_LISTS = [name for name, hint in _HINTS.items() if hint in (Floats, Ints)]


class _Made(dict):
    """Banks that are made when they are first used."""

    def __init__(self, make: Callable[[int], Bank]) -> None:
        self.make = make

    def __missing__(self, piece: int) -> Bank:
        bank = self[piece] = self.make(piece)
        return bank


class TensorWork(Work):
    """Rows are flat, with the dtype and device of `start`. Subclasses supply the model."""

    def __init__(self, settings: Settings, span: Sequence[float], start: Tensor, lookups: int):
        vars(self).update(_SCALARS, **{name: defaultdict(int) for name in _LISTS})
        settings.apply(self)
        self.start, self.end = span
        self.room, self.lookups = self.max_steps, lookups
        self.shape, self.length = tuple(start.shape), start.numel()
        self.dtype, self.device, self.tiny = (
            start.dtype,
            start.device,
            torch.finfo(start.dtype).tiny,
        )
        self.xp, self.zeros, self.array = self.library(start)
        tableau = METHODS[settings.method]
        self.stages, self.order, self.c = len(tableau.c), tableau.order, tableau.c.tolist()
        self.a, self.dense = self.array(tableau.a), self.array(tableau.dense)
        self.dense_t = self.array(tableau.dense.T.copy())
        bank, terms, length = self.banks(), len(tableau.dense), self.length
        self.k, self.ahead, self.spare = (bank(n, length) for n in (1 + self.stages, 2, 1))
        self.coef = _Made(lambda _: bank(terms, length))
        self.z, self.kick, self.trace = [None] * (1 + lookups), {}, {}
        self.initial = [self.row(start)]

    def library(self, like: Tensor) -> tuple[Any, Any, Any]:
        """The array library for the engine's own arithmetic, and its makers of zeros and arrays."""
        if like.is_cpu and like.numel() <= SMALL:
            kind = like.detach().numpy().dtype
            return np, lambda shape: np.zeros(shape, kind), lambda values: np.array(values, kind)
        where: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
        return torch, lambda shape: torch.zeros(shape, **where), lambda v: torch.tensor(v, **where)

    def banks(self) -> Callable[[int, int], Bank]:
        """The maker of banks of zeros."""
        zeros = self.zeros
        return lambda rows, length: zeros((rows, length))

    def row(self, tensor: Tensor) -> Any:
        """A state as a row."""
        return (tensor.numpy(force=True) if self.xp is np else tensor.detach()).ravel()

    def state(self, row: Any) -> Tensor:
        """A row as a state, sharing its memory."""
        return torch.from_numpy(row.reshape(self.shape)) if self.xp is np else row.view(self.shape)

    def give(self, table: np.ndarray, coef: Sequence[Bank]) -> None:
        """Append given pieces."""
        self.coef.update(enumerate(coef, start=self.count))
        lay_out(self, table.tolist())

    def mix(self, out: Bank, i: int, weights: Any, bank: Bank, n: int) -> None:
        if n > len(bank):
            n = len(bank)
        weights = self.array(weights[:n]) if type(weights) is tuple else weights[:n]
        out[i] = weights.dot(bank[:n]) if self.xp is np else weights @ bank[:n]

    def unmix(self, bank: Bank, n: int, weights: Any, rows: Bank, i: int) -> None:
        if n > len(bank):
            n = len(bank)
        weights = self.array(weights[:n]) if type(weights) is tuple else weights[:n]
        if self.xp is np:
            bank[:n] += weights[:, None] * rows[i]
        else:
            bank[:n].addcmul_(weights[:, None], rows[i])

    def product(self, out: Bank, matrix: Bank, bank: Bank) -> None:
        self.xp.matmul(matrix, bank, out=out)

    def put(self, out: Bank, i: int, factor: float, bank: Bank, r: int) -> None:
        out[i] = factor * bank[r]

    def add(self, out: Bank, i: int, factor: float, bank: Bank, r: int) -> None:
        out[i] = out[i] + factor * bank[r]

    def clear(self, bank: Bank) -> None:
        bank[:] = 0.0

    def forget(self, piece: int) -> None:
        self.bar.pop(piece, None)

    def largest(self, bank: Bank, n: int) -> float:
        return float(abs(bank[:n, : self.length]).max())

    def norm(self, bank: Bank, i: int) -> float:
        size = self.xp.maximum(abs(self.k[0]), abs(self.ahead[0]))
        floor = self.atol + self.noise * self.peak + self.tiny
        return (abs(bank[i]) / (floor + self.rtol * size)).max().item()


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
        self.graphs: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self.keeps = math.inf  # graphs, after which the work turns forgetful
        self.lanes, self.one = 1 if self.dt else 2, torch.ones_like(start)
        self.columns = [slice(q * self.length, (q + 1) * self.length) for q in range(self.lanes)]

    def key(self, slot: int) -> int:
        """Where a slot's graph is kept. A forgetful sweep holds one step's graphs at a time."""
        return slot % self.stages if self.forgetful else slot

    def when(self, slot: int, j: int, t: float) -> float:
        return t - self.lags[j]

    def field(self, slot: int, t: float, h: float, out: Bank, i: int) -> None:
        z = [self.state(row) for row in self.z]
        if self.taped:
            for argument in z:
                argument.requires_grad = True
        value = self.call(torch.scalar_tensor(t, dtype=torch.float64, device=self.device), *z)
        if slot > self.keeps and not self.forgetful:
            self.forgetful, self.graphs = 1, {}
        if self.taped and self.forgetful == self.replaying:
            self.graphs[self.key(slot)] = value, z
        out[i] = h * self.row(value)

    def restart(self) -> None:
        zeros, coef, length = self.zeros, self.coef, self.lanes * self.length
        self.bar = _Made(lambda piece: zeros((len(coef[piece]), length)))
        self.kbar, self.zbar = zeros((1 + self.stages, length)), zeros((len(self.z), length))
        self.costate = zeros((2, length))
        self.gradient = [[torch.zeros_like(p) for p in self.leaves] for _ in range(self.lanes)]
        self.lag_gradient = zeros((self.lookups, self.lanes))
        self.state_group = len(self.leaves) + self.lookups
        self.groups = self.state_group + 1
        if not self.dt:
            sizes = _magnitudes([p.detach() for p in self.leaves]) + list(self.lags)
            self.unit = [1 / max(size, 1.0) for size in sizes]

    def unfield(self, slot: int, h: float, i: int) -> None:
        value, z = self.graphs[self.key(slot)]
        self.zbar[:] = 0.0
        if not value.requires_grad:
            return
        cotangents, inputs, m = h * self.kbar[i], (*z, *self.leaves), len(z)
        scalar = self.length == 1  # then one pull gives the whole Jacobian, which serves both lanes
        if scalar:
            parts = _pull(value, self.one, inputs)
            self.zbar += (
                self.array([[0.0 if p is None else p.item()] for p in parts[:m]]) * cotangents
            )
        for lane, columns in enumerate(self.columns):
            if not scalar:
                parts = _pull(value, self.state(cotangents[columns]), inputs)
                for r in range(m):
                    if parts[r] is not None:
                        self.zbar[r, columns] = self.row(parts[r])
            _accumulate(self.gradient[lane], parts[m:], float(cotangents[lane]) if scalar else 1)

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
    return _engine_run_backward((value,), (cotangent,), True, False, inputs, True, False)


def _accumulate(totals: list[Tensor], parts: Sequence[Tensor], factor: float) -> None:
    used = [i for i, part in enumerate(parts) if part is not None]
    if len(used) < len(parts):
        totals, parts = [totals[i] for i in used], [parts[i] for i in used]
    if used:
        torch._foreach_add_(totals, tuple(parts), alpha=factor)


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
        z = [self.state(self.zero if row is None else row) for row in self.z]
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
