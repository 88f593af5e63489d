"""A user's history function, however it is written, as a function from n times to (n, *shape)."""

import contextlib
import functools
import math
import operator
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nddekit.arrays import as_array, as_tensor

from .sampling import Function

PROBES = (1, 3)  # two numbers of times, since a state may have as many entries as one of them
SPOTS = 6  # of many times given at once, that are also given singly
MANY_TIMES = 1000  # that is done in the first such call, and in each with this many
AGREEMENT = 1e-5  # of the largest value, as either call may work in float32
UNDEFINED = (ValueError, ArithmeticError)  # as math.sqrt and interpolants raise off their domain
NAME = "The history's result"
_FILTERING = threading.RLock()  # two threads in `catch_warnings` would leave its filter behind


@dataclass
class OverTimes:
    """A history as a function of a float64 tensor of times. It is NaN where it is undefined.

    Attributes
    ----------
    watchable
        Gives the history one time as a tensor, only so that its operations can be watched. What
        was written for NumPy may refuse that part of the way through, which does no harm.
    """

    way: Function
    watchable: Function
    t0: float
    example: Tensor  # the result for the initial time
    together: bool  # whether it takes many times at once
    singly: tuple[Function, ...] = ()  # if so, the ways to give it one time, the truest first
    checked: bool = False

    def __call__(self, s: Tensor) -> Tensor:
        try:
            values = self.way(s)
        except UNDEFINED:
            if len(s) == 1:
                return torch.full_like(self.example, math.nan)
            return torch.cat([self(time) for time in s.split(1)])
        if self.singly and len(s) >= (MANY_TIMES if self.checked else SPOTS):
            self.checked = True
            spots = np.linspace(0, len(s) - 1, SPOTS).astype(int)
            if not self.agrees(s[spots], values[spots]):
                return self(s)
        return values

    @torch.no_grad()
    def agrees(self, s: Tensor, values: Tensor) -> bool:
        """Whether single times give these values. If not, it gets single times from now on.

        What was written for one time may take many, and then sum over them, or treat them as
        arrays do: there `x = s; x += 1` changes s, and True + True is True.
        """
        for way in self.singly:
            try:
                with _FILTERING, warnings.catch_warnings(action="ignore"):
                    truth = as_array(way(s))
            except Exception:
                continue
            if truth.shape != values.shape:
                continue
            found = as_array(values)
            finite = np.isfinite(truth)
            bound = AGREEMENT * abs(truth).max(0, where=finite, initial=0)
            if (abs(np.where(finite, truth, 0) - found) <= bound).all(where=finite):
                return True
            if not np.array_equal(truth, as_array(way(s)), equal_nan=True):
                return True  # it is random, which a scan of many times at once refuses soonest
            self.way = way
            self.singly = ()
            with torch.enable_grad() if self.example.requires_grad else torch.no_grad():
                self.example = self(torch.tensor([self.t0], dtype=torch.float64))
            return False
        return True


def over_times(history: Callable[..., Any], t0: float, device: Tensor | str) -> OverTimes:
    """It may be written in PyTorch or NumPy, and take many times at once or just one."""
    if isinstance(history, np.vectorize) and not (history.otypes or history.signature):
        history = history.pyfunc  # or else its first result would set the dtype of all
    like = largest_weight(history)
    where = device if like is None else like

    def together(s: Tensor) -> Tensor:
        return as_tensor(history(s.to(where, copy=True)), NAME)

    def together_in_numpy(s: Tensor) -> Tensor:
        return as_tensor(history(s.numpy().copy()), NAME)

    def number_by_number(s: Tensor) -> Tensor:
        rows = [*map(_snapshot, map(history, s.tolist()))]
        if type(rows[0]) in (list, tuple) and _alike(rows):  # one long row is read sooner
            flat = _as_row(functools.reduce(operator.iadd, rows, []))
            return flat.reshape(len(rows), len(rows[0]), *flat.shape[1:])
        return _as_row(rows)

    def tensor_by_tensor(s: Tensor) -> Tensor:
        return as_tensor([_snapshot(history(time.clone())) for time in s.to(where)], NAME)

    def row_by_row(s: Tensor) -> Tensor:
        return torch.cat([way(time).clone() for time in s.split(1)])

    def watchable(s: Tensor) -> Tensor:
        given = s[None] if way in (together, together_in_numpy) else s
        with _FILTERING, warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
            history(given.to(where, copy=True))
        return s

    errors = []
    for way in (together, together_in_numpy, number_by_number, tensor_by_tensor):
        try:
            # NumPy's functions take tensors, but under protest.
            with _FILTERING, warnings.catch_warnings(action="error", category=DeprecationWarning):
                results = [way(torch.full((n,), t0, dtype=torch.float64)) for n in PROBES]
        except DeprecationWarning:
            continue
        except Exception as error:
            errors.append(error)
            continue
        first, second = results
        if (first.shape[:1], second.shape) == ((1,), (PROBES[1], *first.shape[1:])):
            at_once = way in (together, together_in_numpy)
            singly = (number_by_number, row_by_row) if at_once else ()
            return OverTimes(way, watchable, t0, first, at_once, singly)
    raise (
        errors[0]
        if errors
        else ValueError(
            "The history must map one time to a state, or n times to (n, *batch, *state), as in "
            "`lambda s: torch.sin(s)[:, None]`."
        )
    )


def _snapshot(result: Any) -> Any:
    """A function may fill and return the same buffer at each call."""
    if type(result) is float:
        return result
    if isinstance(result, (list, np.ndarray)):
        return result.copy()
    return result.clone() if isinstance(result, Tensor) else result


def _alike(rows: list[Any]) -> bool:
    return len({*map(type, rows)}) == 1 and len({*map(len, rows)}) == 1


def _as_row(entries: list[Any]) -> Tensor:
    """`as_tensor`. Only real numbers have a float for their sum, which is the quickest check."""
    if entries and isinstance(entries[0], float):
        with contextlib.suppress(TypeError):
            if isinstance(sum(entries), float):
                return torch.from_numpy(np.fromiter(entries, float, len(entries)))
    return as_tensor(entries, NAME)


def largest_weight(function: object) -> Tensor | None:
    """The parameter that sets a module's dtype and device, if the function is a module."""
    owner = getattr(function, "__self__", function)
    weights = owner.parameters() if isinstance(owner, nn.Module) else ()
    return max(weights, key=Tensor.numel, default=None)
