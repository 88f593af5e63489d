"""The history of a fit: known, or with unknowns whose derivatives the engine carries along.

Each kind turns parameters (B, lanes, N) into a `Past` of shape (B, lanes, d).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nddekit.arrays import as_array
from nddekit.engine.work import SMOOTH
from nddekit.models.pieces import POINTS, QUARTIC, Past, evaluate
from nddekit.solver.history import plain_past, require_states

from .data import Record
from .observe import keyword_defaults

PIECES = 48  # of a function whose parameters are fitted
B_SPLINE = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


def at(past: Past, times: np.ndarray) -> np.ndarray:
    """(len(times), *shape), at times before the initial one."""
    return evaluate(past.table, torch.from_numpy(past.coef), torch.from_numpy(times)).numpy()


def _smooth(knots: np.ndarray, coef: np.ndarray) -> Past:
    return Past.between(knots, coef, coef[-1].sum(0), [SMOOTH] * len(coef) + [1])


class Constant:
    """For each state a number, or the name of a parameter."""

    def __init__(self, entries: list[float | str], guessed: bool) -> None:
        self.entries, self.guessed = entries, guessed

    def past(self, values: np.ndarray, index: dict[str, int], t0: float, reach: float) -> Past:
        level = np.zeros((*values.shape[:2], len(self.entries)))
        for k, entry in enumerate(self.entries):
            if isinstance(entry, str):
                level[:, :, k] = values[:, :, index[entry]]
            else:
                level[:, 0, k] = entry
        return Past.constant(level, t0)


class Known:
    """A series, a solution or a function with nothing to fit."""

    def __init__(self, history: Any, d: int) -> None:
        self.history, self.d = history, d
        self.sampled: dict[tuple[float, float], Past] = {}

    def past(self, values: np.ndarray, index: dict[str, int], t0: float, reach: float) -> Past:
        if (t0, reach) not in self.sampled:
            self.sampled[t0, reach] = plain_past(self.history, self.d, t0, reach, 1e-8)
        table, coef, start = self.sampled[t0, reach]
        first = np.eye(values.shape[1], 1)[None]
        return Past(table, coef[:, :, None, None] * first, start * first)


class Function:
    """A smooth PyTorch function of time, whose keyword defaults are parameters."""

    def __init__(self, function: Callable, d: int) -> None:
        self.function, self.d, self.defaults = function, d, keyword_defaults(function)

    def past(self, values: np.ndarray, index: dict[str, int], t0: float, reach: float) -> Past:
        knots = np.linspace(t0 - reach, t0, PIECES + 1)
        s = torch.from_numpy((knots[:-1, None] + reach / PIECES * POINTS[::2]).ravel())
        own = values[:, :, [index[name] for name in self.defaults]]
        # Central differences, as users' functions need not suit forward-mode autograd.
        step = 1e-5 * (np.abs(own[:, 0]) + 0.01 * np.abs([v or 1 for v in self.defaults.values()]))
        K = own.shape[2] * (own.shape[1] > 1)
        nudges = np.eye(own.shape[2])[:K] * step[:, None]
        points = np.concatenate([own[:, :1], own[:, :1] + nudges, own[:, :1] - nudges], axis=1)
        flat = torch.from_numpy(points.reshape(-1, own.shape[2]))
        call = torch.vmap(lambda p: self.function(s, **dict(zip(self.defaults, p, strict=True))))
        x = as_array(call(flat))
        require_states(x.shape[2:], self.d)
        x = x.reshape(len(own), 1 + 2 * K, -1)
        slopes = (x[:, 1 : 1 + K] - x[:, 1 + K :]) / (2 * step[:, :K, None])
        lanes = np.concatenate([x[:, :1], own[:, 1:, :K] @ slopes], axis=1)
        coef = QUARTIC @ lanes.reshape(*own.shape[:2], PIECES, -1, self.d)
        return _smooth(knots, coef.transpose(2, 3, 0, 1, 4))


class Spline:
    """A cubic spline through the data up to t0, whose K coefficients are fitted with the rest.

    Treating noisy data as an exact history would bias the estimates and shrink their errors.
    """

    def __init__(self, record: Record, direct: list, states: tuple[str, ...], pace: float) -> None:
        begin, length = record.t[0], record.t0 - record.t[0]
        most = np.sum(record.t <= record.t0) // 2
        pieces = int(np.clip(min(np.ceil(2 * length / pace), most), 1, 60))
        self.knots = np.linspace(begin, record.t0, pieces + 1)
        self.basis = np.zeros((pieces + 1, 4, pieces + 3))
        for i in range(pieces):
            self.basis[1 + i, :, i : i + 4] = B_SPLINE
        self.basis[0, 0] = self.basis[1, 0]  # before the data, the first value holds
        self.knots = np.append(begin - length, self.knots)
        fine = np.linspace(begin, record.t0, 20 * pieces)
        design, guesses, sizes = at(_smooth(self.knots, self.basis), fine), [], []
        for k, state in enumerate(states):
            y = record.y[:, direct.index(k)] if k in direct else record.t * np.nan
            if not (seen := ~np.isnan(y)).any():
                raise ValueError(
                    f"to start from the data, every state must be measured, but {state} is not "
                    f"near t = {begin:g}; give another kind of history, and no segment"
                )
            guesses.append(np.linalg.lstsq(design, np.interp(fine, record.t[seen], y[seen]))[0])
            sizes.append(np.full(pieces + 3, np.std(y[seen]) or abs(y[seen][0]) or 1.0))
        self.guess, self.sizes = np.concatenate(guesses), np.concatenate(sizes)

    def shaped(self, own: np.ndarray | None, lanes: int) -> Past:
        """From coefficients (B, K), whose derivatives are the last K lanes, or from the guess."""
        coefficients = np.zeros((1 if own is None else len(own), lanes, len(self.guess)))
        coefficients[:, 0] = self.guess if own is None else own
        if own is not None:
            coefficients[:, -len(self.guess) :] = np.eye(len(self.guess))
        by_state = coefficients.reshape(len(coefficients), lanes, -1, self.basis.shape[2])
        return _smooth(self.knots, np.tensordot(self.basis, by_state, (2, 3)))


History = Constant | Known | Function | Spline


def interpret(history: Any, states: tuple[str, ...], values: dict, suffix: str) -> History | None:
    """The kind of history that the user means, or None for the data. Adds to `values`."""
    if isinstance(history, str) and history == "data":
        return None
    if callable(history):
        for name, value in keyword_defaults(history).items():
            values.setdefault(name, value)
        return (Function if keyword_defaults(history) else Known)(history, len(states))
    listed = isinstance(history, list | tuple) or getattr(history, "ndim", 0) > 0
    given = list(history) if listed else [history] * len(states)
    if len(given) != len(states):
        raise ValueError(
            f"history has {len(given)} entries, but needs one for each of {', '.join(states)}. "
            "For samples over time, give nk.Series(times, values)"
        )
    entries: list[float | str] = []
    for state, entry in zip(states, given, strict=True):
        if entry is None:
            entry = f"{state}0{'_history' * (f'{state}0' in values)}{suffix}"
        elif not isinstance(entry, str):
            entry = as_array(entry, "history").item()
            if not np.isfinite(entry):
                raise ValueError(
                    f"the history of {state} is {entry}; give a number, or None to fit"
                )
        entries.append(entry)
    return Constant(entries, guessed=history is None)
