"""The primitives of `Work` over tensors, for the engine run as ordinary Python."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import numba
import numpy as np
import torch
from torch import Tensor

from . import compiled
from .past import lay_out
from .settings import Settings
from .tableaus import METHODS, TERMS
from .work import JIT, STRICT, Bank, Floats, Ints, Work

# Up to this many numbers in a state, a CPU's time goes on calls and not on arithmetic. Banks are
# then NumPy arrays, and the two busiest primitives are the compiled engine's own.
SMALL = 4096
_HINTS = get_type_hints(Work, include_extras=True)
_SCALARS = {name: 0 for name, hint in _HINTS.items() if hint in (int, float)}
_LISTS = [name for name, hint in _HINTS.items() if hint in (Floats, Ints)]


@functools.cache
def _on_arrays() -> dict[str, Callable[..., None]]:
    """`mix` and `unmix`. Their signatures come in one order, so processes agree on the cache."""
    signatures = [
        (numba.none, real[:, ::1], numba.int64, weights, real[:, ::1], numba.int64)
        for real in (numba.float32, numba.float64)
        for weights in (real[::1], numba.types.UniTuple(numba.float64, TERMS))
    ]
    jit = numba.njit(signatures, cache=True, **JIT)
    return {f.__name__: functools.partial(jit(f), None) for f in (compiled.mix, compiled.unmix)}


def _padded(terms: np.ndarray) -> np.ndarray:
    return np.concatenate([terms, np.zeros((TERMS - len(terms), terms.shape[1]), terms.dtype)])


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
        self.dtype, self.device = start.dtype, start.device
        self.tiny = 1e8 * torch.finfo(start.dtype).tiny
        self.xp, self.zeros, self.array = self.library(start)
        tableau = METHODS[settings.method]
        self.stages, self.order, self.c = len(tableau.c), tableau.order, tableau.c.tolist()
        dense = tableau.dense
        if self.xp is np:
            vars(self).update(_on_arrays())
            dense = _padded(dense)
        self.a = list(self.array(tableau.a))
        self.dense, self.dense_t = self.array(dense), self.array(dense.T.copy())
        bank, terms, length = self.banks(), len(dense), self.length
        sizes = 1 + self.stages, 1 + lookups, 2, 1
        self.k, self.z, self.ahead, self.spare = (bank(rows, length) for rows in sizes)
        self.coef = _Made(lambda _: bank(terms, length))
        self.kick, self.trace, self.initial = {}, {}, [self.row(start)]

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
        self.coef.update(enumerate(map(_padded, coef) if self.xp is np else coef, start=self.count))
        lay_out(self, table.tolist())

    def _weights(self, weights: Any, bank: Bank, n: int) -> Tensor:
        chosen = weights[: min(n, len(bank))]
        return self.array(chosen) if type(chosen) is tuple else chosen

    def mix(self, out: Bank, i: int, weights: Any, bank: Bank, n: int) -> None:
        weights = self._weights(weights, bank, n)
        torch.mm(weights[None], bank[: len(weights)], out=out[i : i + 1])

    def unmix(self, bank: Bank, n: int, weights: Any, rows: Bank, i: int) -> None:
        weights = self._weights(weights, bank, n)
        bank[: len(weights)].addcmul_(weights[:, None], rows[i])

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
        floor = self.atol + self.noise * self.peak
        if self.strict:
            positive = self.xp.minimum(self.k[0], self.ahead[0]) > 0
            floor = self.xp.where(positive, (STRICT * self.rtol * size).clip(max=floor), floor)
        return (abs(bank[i]) / (floor + self.rtol * size + self.tiny)).max().item()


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
        self.bar = _Made(lambda piece: zeros((len(coef[piece]), length)))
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
