"""What the instrument sees: some of the states, or a function of them."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import sympy

from nddekit.checks import require_known
from nddekit.models.equation import Equation


def keyword_defaults(function: Callable) -> dict[str, float]:
    """The arguments of a plain function that default to a number. These are fitted."""
    if not inspect.isfunction(function):
        return {}
    found = inspect.signature(function).parameters.values()
    return {p.name: float(p.default) for p in found if isinstance(p.default, int | float)}


@lru_cache(maxsize=32)
def _compiled(symbols: tuple, expression: sympy.Expr) -> Callable:
    slopes = [expression.diff(symbol) for symbol in symbols]
    return sympy.lambdify(symbols, [expression, *slopes], dummify=True)


class Observer:
    """One expression in the states and parameters for each of the k columns of data."""

    def __init__(self, equation: Equation, observe: Any, labels: list[str], k: int) -> None:
        self.states = states = equation.states
        self.parameters = keyword_defaults(observe)
        if callable(observe):
            wanted = list(inspect.signature(observe).parameters)
            known = [*states, *equation.parameters, *self.parameters]
        else:
            known, lower = list(states), {state.lower(): state for state in states}
            named = [label if label in states else lower.get(label.lower()) for label in labels]
            default: Any = named if named and all(named) else states
            wanted = np.atleast_1d(default if observe is None else observe).tolist()
        for name in wanted:
            require_known(name, known, "thing to observe")
        symbols = {name: sympy.Symbol(name, real=True) for name in wanted}
        seen = observe(**symbols) if callable(observe) else [symbols[name] for name in wanted]
        self.symbols = tuple(symbols.values())
        self.seen = [sympy.sympify(e) for e in (seen if isinstance(seen, list | tuple) else [seen])]
        self.labels = [str(e) for e in self.seen]
        # The state that each column shows as it is, if any.
        self.direct: Any = [
            states.index(label) if label in states else None for label in self.labels
        ]
        if len(self.seen) != k:
            raise ValueError(
                f"data has {k} column(s), but needs one for each of {', '.join(self.labels)}; say "
                f"what was measured with observe=, such as observe={states[0]!r}, or fill "
                "the columns of unobserved states with NaN"
            )
        self.labels = labels if len(labels) == k else self.labels

    def __call__(self, x: np.ndarray, values: np.ndarray, index: dict[str, int]) -> np.ndarray:
        """(B, n, lanes, k) from states (B, n, lanes, d) and parameters (B, lanes, N).

        Lane 0 holds values, and the others their derivatives.
        """
        if None not in self.direct:
            return x if self.direct == list(range(x.shape[-1])) else x[..., self.direct]
        lanes = [
            x[..., self.states.index(s.name)]
            if s.name in self.states
            else values[:, None, :, index[s.name]]
            for s in self.symbols
        ]
        out = np.zeros((*x.shape[:3], len(self.seen)))
        for k, expression in enumerate(self.seen):
            value, *slopes = _compiled(self.symbols, expression)(*(a[..., :1] for a in lanes))
            out[..., :1, k] = value
            out[..., 1:, k] = sum(s * a[..., 1:] for s, a in zip(slopes, lanes, strict=True))
        return out
