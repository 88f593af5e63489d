"""Where a history function may have a spike that is too narrow for any scan to meet.

A spike is put in its place by an expression that is zero there: s - c in exp(-((s - c) / w)²), or
the difference of the two sides of a comparison. So the function is called on tensors at two times,
each result along the way is noted, and a line through its two values gives its zero, a *landmark*.
Those behind a remainder, as in s % 24 < 1, come again with its period.
"""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .sampling import MAX_PIECES, Function

COMPARISONS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"}
REMAINDERS = {"remainder", "mod", "fmod"}
TURNS = "turns"  # the name under which a remainder's quotient is noted
MOST_ENTRIES = 256  # of a result that is noted
MOST_BRANCHES = 16  # of Python's `if`, that are looked into
# These are fractions of the whole stretch.
APART = 1e-3  # the two times
BESIDE = 10.0 ** -np.arange(4, 10)  # a landmark, where the function is sampled
AROUND = np.concatenate([-BESIDE, [0], BESIDE])


class _Notes(TorchFunctionMode):
    """The results of one call's operations, in order, each with the operation's name."""

    def __init__(self, at: Function, time: float) -> None:
        self.results: list[tuple[str, list[float]]] = []
        s = torch.tensor(time, dtype=torch.float64)
        with self:
            at(s)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = noted = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if name in REMAINDERS and len(args) == 2:
            self.results.append((TURNS, (args[0] / args[1]).flatten()[:MOST_ENTRIES].tolist()))
        if name in COMPARISONS and len(args) == 2:
            noted = args[0] - args[1]
        if (
            isinstance(noted, Tensor)
            and noted.is_floating_point()
            and noted.numel() <= MOST_ENTRIES
        ):
            self.results.append((name, noted.flatten().tolist()))
        return result


def _zeros(at: Function, first: float, last: float) -> tuple[list[float], set[float]]:
    """The landmarks that show from the middle of a stretch, and the periods of its remainders."""
    step = APART * (last - first)
    close = BESIDE[-1] * (last - first)
    zeros: dict[int, float] = {}  # by their place, in units of `close`
    periods = set()
    starts = [(first + last) / 2]
    for start in itertools.islice(starts, MOST_BRANCHES):
        calls = _Notes(at, start).results, _Notes(at, start + step).results
        for (name, here), (other, there) in zip(*calls, strict=False):
            if name != other:
                break
            for a, b in zip(here, there, strict=False):
                zero = start + step * a / (a - b) if a != b else np.inf
                if name == TURNS and a != b:
                    periods.add(float(f"{step / abs(b - a):.11g}"))
                elif first <= zero <= last and (place := round(zero / close)) not in zeros:
                    zeros[place] = zero
                    if name in COMPARISONS:
                        starts += zero - close - step, zero + close
    return [*zeros.values()], periods


@torch.no_grad()
def near_landmarks(at: Function, first: float, last: float) -> np.ndarray:
    """Times at and beside the landmarks of a function of one time, in order from first to last."""
    length = last - first
    zeros, periods = _zeros(at, first, last)
    if not (zeros or periods):
        return np.empty(0)
    usable = sorted(period for period in periods if length / MAX_PIECES < period < length)
    for period in usable[:MOST_BRANCHES]:
        turns = period * np.arange(-2, length / period + 1)
        # Two periods hold the whole turn that their middle lies in, which may be just on its edge.
        for start in first - period / 3, first - period / 7:
            found, _ = _zeros(at, start, start + 2 * period)
            zeros += np.add.outer(found, turns).ravel().tolist()
    times = np.add.outer(zeros, length * AROUND).ravel()
    _, distinct = np.unique(
        np.round((times - first) / (BESIDE[-1] * length / 2)), return_index=True
    )
    times = times[distinct]
    return times[(first < times) & (times < last)]
