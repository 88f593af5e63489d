"""The history of a fit: known, or with unknowns whose derivatives the solver carries along.

Each kind turns parameters (B, lanes, N) into a `Past` of the shape (B, lanes, d).
"""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Mapping

import cloudpickle
import numpy as np
import sympy
import torch

from nddekit.models.pieces import Past, evaluate
from nddekit.solver.history import plain_past

from .formula import Formula


def values_before(past: Past, times: np.ndarray) -> np.ndarray:
    """(len(times), *shape), at times before the initial one."""
    coef = torch.from_numpy(np.ascontiguousarray(past.coef))
    return evaluate(past.table, coef, torch.from_numpy(times)).numpy()


class HistoryRule(ABC):
    """The states up to the initial time."""

    sampled = True  # whether it must know how far back it will be read
    guessed = False  # whether it is a constant that stands in for a history nobody gave
    unnamed: frozenset[str] = frozenset()  # levels that we named; each experiment has its own

    @abstractmethod
    def past(
        self, values: np.ndarray, index: Mapping[str, int], t0: float, reach: float, rtol: float
    ) -> Past:
        """On [t0 - reach, t0]. `index` gives each parameter's place in `values`."""

    @property
    def defaults(self) -> dict[str, float]:
        """The starting values of the parameters that it brings."""
        return {}

    def must_go_alone(self, past: Past) -> bool:
        """Whether the trials of this past cannot share their pieces, and need one each."""
        return False

    def levels(self, states: tuple[str, ...]) -> list[tuple[str, sympy.Expr]]:
        """(state, expression) for each constant value that it gives to a state."""
        return []


def _evaluated(formula: Formula, values: np.ndarray, index: Mapping[str, int]) -> np.ndarray:
    return formula({name: values[:, :, index[name]] for name in formula.names}, values.shape[:2])


class ConstantHistory(HistoryRule):
    """For each state a number, or an expression in the parameters."""

    sampled = False

    def __init__(self, entries: list[sympy.Expr], guessed: bool, unnamed: frozenset[str]) -> None:
        self.formula = Formula(entries, "history")
        self.guessed = guessed
        self.unnamed = unnamed

    def past(
        self, values: np.ndarray, index: Mapping[str, int], t0: float, reach: float, rtol: float
    ) -> Past:
        return Past.constant(_evaluated(self.formula, values, index), t0)

    def levels(self, states: tuple[str, ...]) -> list[tuple[str, sympy.Expr]]:
        return list(zip(states, self.formula.expressions, strict=True))


class KnownHistory(HistoryRule):
    """A series, a solution or a function with nothing to fit. Its samples are kept."""

    def __init__(self, history: object, d: int, sloped: bool = False) -> None:
        self.history = Portable(history)
        self.sloped = sloped
        self.d = d
        self.samples: dict[tuple[float, float, float], Past] = {}

    def past(
        self, values: np.ndarray, index: Mapping[str, int], t0: float, reach: float, rtol: float
    ) -> Past:
        key = t0, reach, rtol
        if key not in self.samples:
            self.samples[key] = plain_past(self.history.value, self.d, t0, reach, rtol, self.sloped)
        table, coef, start = self.samples[key]
        value_lane = np.eye(values.shape[1], 1)[None]
        return Past(table, coef[:, :, None, None] * value_lane, start * value_lane)


class JumpingHistory(HistoryRule):
    """Another history, after which some states jump to new values at the initial time."""

    def __init__(self, before: HistoryRule, jumps: dict[int, sympy.Expr]) -> None:
        self.before = before
        self.jumping = list(jumps)
        self.formula = Formula(list(jumps.values()), "x0")
        self.sampled = before.sampled
        self.guessed = before.guessed
        self.unnamed = before.unnamed

    def past(
        self, values: np.ndarray, index: Mapping[str, int], t0: float, reach: float, rtol: float
    ) -> Past:
        past = self.before.past(values, index, t0, reach, rtol)
        start = past.start * np.ones((*values.shape[:2], 1))
        start[..., self.jumping] = _evaluated(self.formula, values, index)
        return past.jumping_to(start)

    @property
    def defaults(self) -> dict[str, float]:
        return self.before.defaults

    def must_go_alone(self, past: Past) -> bool:
        return self.before.must_go_alone(past)

    def levels(self, states: tuple[str, ...]) -> list[tuple[str, sympy.Expr]]:
        after = zip([states[k] for k in self.jumping], self.formula.expressions, strict=True)
        return [*after, *self.before.levels(states)]


class Portable:
    """Holds a user's object so that it can be pickled, even if it is a lambda."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __deepcopy__(self, _: object) -> "Portable":
        return self

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self.value)

    def __setstate__(self, state: bytes) -> None:
        self.value = pickle.loads(state)
