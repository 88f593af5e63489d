"""The primitives of `Work` over tensors, for the engine run as ordinary Python."""

import functools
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
from .work import STRICT, Bank, Floats, Ints, Work, cached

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
    functions = compiled.mix, compiled.unmix
    return {f.__name__: functools.partial(cached(f, signatures), None) for f in functions}


def _padded(terms: np.ndarray) -> np.ndarray:
    return np.concatenate([terms, np.zeros((TERMS - len(terms), terms.shape[1]), terms.dtype)])


class Made(dict):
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
        self.coef = Made(lambda _: bank(terms, length))
        self.kick, self.trace, self.pin, self.initial = {}, {}, {}, [self.row(start)]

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
