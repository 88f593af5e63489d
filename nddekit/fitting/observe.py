"""What the instrument sees: some of the states, or a function of them, now or a while ago."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from nddekit.arrays import as_array
from nddekit.checks import require_known
from nddekit.models.delays import find_delays
from nddekit.models.distributed import Distributed
from nddekit.models.elementwise import as_number
from nddekit.models.equation import Equation
from nddekit.models.impulses import Impulses
from nddekit.models.prying import without_prying
from nddekit.models.series import Series
from nddekit.models.shapes import names_in
from nddekit.models.symbolic import SymbolicArray, build, each, elements_of
from nddekit.models.tracing import Signal, call_symbolically, parts_of, symbol

from .formula import Formula

# Trials with different delays are read at different times, and those that are solved together pay
# for each other's. So they go in groups that have about this many times in all.
SHARED_TIMES = 2000
RATE_STEP = 1e-7  # of the data's pace, for the rate at which a delayed state changes

Observe = str | Sequence[str] | Callable[..., object] | None
# The states (B, n, lanes, d) of some of the trials, at n increasing times.
Solve = Callable[[slice, np.ndarray], np.ndarray]


def keyword_defaults(function: object) -> dict[str, float]:
    """The arguments of a plain function that default to a number. These are fitted."""
    if not inspect.isfunction(function):
        return {}
    arguments = inspect.signature(function).parameters.values()
    numeric = [a for a in arguments if isinstance(a.default, int | float)]
    return {a.name: float(a.default) for a in numeric if not isinstance(a.default, bool)}


class _Signal(sympy.Symbol):
    """A state or input in `observe`: x is its present value, and x(t - lag) an earlier one."""

    def __call__(self, time: sympy.Expr) -> sympy.Expr:
        return Signal(self.name)(time)


class _Signals(SymbolicArray):
    """The same for an array."""

    def __init__(self, names: np.ndarray) -> None:
        super().__init__(each(functools.partial(_Signal, real=True), names).elements)
        self.names = names

    def __call__(self, time: sympy.Expr) -> SymbolicArray:
        return Signal(self.names)(time)


class Observer:
    """One expression for each of the k columns of data.

    Attributes
    ----------
    seen
        The expressions, in the equation's t, parameters and calls such as x(t - lag).
    labels
        The columns' names.
    direct
        For each column, the state that it shows as it is, or None.
    defaults
        The starting values of the instrument's own parameters.
    delays
        Those of the expressions.
    """

    def __init__(self, equation: Equation, observe: Observe, labels: list[str], k: int) -> None:
        self.time = equation.t
        self.signals = [*equation.states, *equation.inputs]
        self.inputs = equation.inputs
        self.defaults = keyword_defaults(observe)
        if callable(observe):
            self.seen = self._trace(observe, equation)
        else:
            names = _state_names(observe, labels, equation.states)
            self.seen = [_Signal(name, real=True)(self.time) for name in names]

        now = {_Signal(name, real=True)(self.time): symbol(name) for name in self.signals}
        texts = [str(e.xreplace(now)) for e in self.seen]
        if len(self.seen) != k:
            raise ValueError(
                f"data has {k} column(s), but needs one for each of {', '.join(texts)}; say "
                f"what was measured with observe=, such as observe={equation.states[0]!r}, or "
                "fill the columns of unobserved states with NaN"
            )
        self.labels = labels if len(labels) == k else texts
        self.direct = [
            equation.states.index(text) if text in equation.states else None for text in texts
        ]
        symbols = equation.symbols | {name: symbol(name) for name in self.defaults}
        for term in parts_of(self.seen, Distributed) | parts_of(self.seen, sympy.Integral):
            raise ValueError(
                f"observe cannot take the term {term}; give the equation a state m that follows "
                "it closely, as in m' = 1000 (that term - m), and observe m"
            )
        self.delays = find_delays(self.seen, self.time, symbols)
        for lookback in self.delays.lookbacks:
            if lookback.has(AppliedUndef):
                raise ValueError(
                    f"observe has the delay {lookback}, but there a delay may depend only on t "
                    "and on parameters; make the delayed quantity a state of the equation"
                )
        self.formula = Formula(self.seen, "observe")
        self.calls = [v for v in self.formula.variables if isinstance(v, AppliedUndef)]
        self.moments = Formula([call.args[0] for call in self.calls], "observe")

    def _trace(self, observe: Callable[..., object], equation: Equation) -> list[sympy.Expr]:
        for name in self.defaults:
            if name in [*self.signals, self.time.name]:
                raise ValueError(f"{name} is not a parameter, so give it no default in observe")
        signals = {name: _Signal(name, real=True) for name in self.signals}
        known = {"t": self.time, self.time.name: self.time}
        known |= {name: symbol(name) for name in self.defaults}
        for name, shape in equation.shapes.items():
            names = names_in(name, shape)
            if name in equation.defaults:
                known[name] = each(symbol, names)
            else:
                known[name] = _Signals(names) if shape else signals[name]
        given = {}
        for argument in inspect.signature(observe).parameters.values():
            if argument.name in known or argument.default is argument.empty:
                require_known(argument.name, known, "thing to observe")
                given[argument.name] = known[argument.name]
        with without_prying("observe"):
            result = call_symbolically("observe", observe, **given)
        parts = result if isinstance(result, list | tuple) else [result]
        now = {signal: signal(self.time) for signal in signals.values()}
        columns = build(column for part in parts for column in elements_of(part).flat)
        seen = [as_number(column).xreplace(now) for column in columns]
        if parts_of(seen, sympy.Derivative):
            raise ValueError(
                "observe takes a derivative, but can read only values; to observe a state's rate, "
                "write out its right-hand side, as in observe=lambda t, x, k, tau: -k * x(t - tau)"
            )
        return seen

    def __call__(
        self,
        solve: Solve,
        times: np.ndarray,
        values: np.ndarray,
        index: Mapping[str, int],
        inputs: Mapping[str, Series | Impulses],
        pace: float,
    ) -> np.ndarray:
        """The columns (B, n, lanes, k) at n times, for the parameters `values` (B, lanes, N)."""
        states = [state for state in self.direct if state is not None]
        if len(states) == len(self.direct):
            x = solve(slice(None), times)
            return x if states == list(range(x.shape[-1])) else x[..., states]

        def read(members: slice, when: np.ndarray) -> np.ndarray:
            return self._with_inputs(solve(members, when), when, inputs)

        shape = (len(values), len(times), values.shape[1])
        lanes = {name: values[:, None, :, slot] for name, slot in index.items()}
        lanes[self.time.name] = times[:, None] * np.eye(1, values.shape[1])
        sources = [self.signals.index(call.name) for call in self.calls]
        if self.delays.lookbacks:
            found = _read_delayed(read, self.moments(lanes, shape), sources, pace)
        else:
            found = read(slice(None), times)[..., sources]
        lanes |= {str(call): found[..., j] for j, call in enumerate(self.calls)}
        return self.formula(lanes, shape)

    def _with_inputs(
        self, x: np.ndarray, times: np.ndarray, inputs: Mapping[str, Series | Impulses]
    ) -> np.ndarray:
        """The states (B, n, lanes, d), followed by the inputs if any of them is observed."""
        used = {call.name for call in self.calls}
        if used.isdisjoint(self.inputs):
            return x
        u = np.zeros((*x.shape[:3], len(self.inputs)))
        for k, name in enumerate(self.inputs):
            if name in used:
                u[:, :, 0, k] = as_array(inputs[name](times)).ravel()
        return np.concatenate([x, u], axis=3)


def _state_names(observe: Observe, labels: list[str], states: tuple[str, ...]) -> list[str]:
    """The states that are asked for, or else those that the columns are named after, or all.

    Columns that are named after the states keep their own order.
    """
    if observe is None:
        lower = {state.lower(): state for state in states}
        named = [label if label in states else lower.get(label.lower(), "") for label in labels]
        return named if named and all(named) else list(states)
    meanings = {state: [state] for state in states}
    for state in states:
        if "[" in state:  # an array's name stands for all its entries
            meanings.setdefault(state.partition("[")[0], []).append(state)
    names = np.atleast_1d(np.asarray(observe)).tolist()
    for name in names:
        require_known(name, meanings, "thing to observe")
    asked = [state for name in names for state in meanings[name]]
    return labels if sorted(labels) == sorted(asked) else asked


def _read_delayed(read: Solve, moments: np.ndarray, sources: list[int], pace: float) -> np.ndarray:
    """Each of C calls at its own times, (B, n, lanes, C), from `moments` of the same shape.

    A parameter that moves the time α adds x'(α) times its derivative of α.
    """
    when, moves = moments[:, :, 0], moments[:, :, 1:]
    samples = when[None]
    if moves.any():
        step = np.maximum(RATE_STEP * pace, 100 * np.spacing(abs(when)))
        samples = np.array([when, when - step])
    alike = np.all(when == when[0])
    group = len(when) if alike else max(SHARED_TIMES // samples[:, 0].size, 1)

    found = np.empty(moments.shape)
    for first in range(0, len(when), group):
        members = slice(first, first + group)
        own = samples[:, members]
        grid, place = np.unique(own, return_inverse=True)
        x = read(members, grid)
        member = np.arange(len(x))[:, None, None]
        picked = x[member, place.reshape(own.shape), :, sources].swapaxes(-1, -2)
        found[members] = picked[0]
        if len(own) == 2:
            rate = (picked[0, :, :, 0] - picked[1, :, :, 0]) / (own[0] - own[1])
            found[members, :, 1:] += rate[:, :, None] * moves[members]
    return found
