"""From the arguments `history` and `x0` to the kind of history that the user means."""

from collections.abc import Collection

import numpy as np
import sympy

from nddekit.arrays import as_array
from nddekit.models.equation import Equation
from nddekit.models.series import Series
from nddekit.models.tracing import symbol
from nddekit.solver.history import in_order_of

from .formula import read_expression
from .pasts import ConstantHistory, HistoryRule, JumpingHistory, KnownHistory
from .shaped import ShapedHistory, parameters_of


def interpret(
    history: object, x0: object, equation: Equation, taken: Collection[str], delayed: set[str]
) -> HistoryRule | None:
    """The history, or None if the data are to be their own.

    `taken` has the names of the model's parameters, and `delayed` the states whose past is read.
    """
    states = equation.states
    history, x0 = in_order_of(states, history), in_order_of(states, x0)
    jumps = {k: e for k, e in enumerate(_entries(x0, "x0", equation)) if e is not None}
    if isinstance(history, str) and history == "data":
        if jumps:
            raise ValueError("history='data' also gives the initial state, so leave out x0")
        return None

    made: HistoryRule
    if isinstance(history, Series):
        copy = Series(history.times, as_array(history.values), history.kind)
        made = KnownHistory(copy, len(states))
    elif callable(history):
        kind = ShapedHistory if parameters_of(history) else KnownHistory
        made = kind(history, len(states), equation.neutral)
    else:
        levels = []
        unnamed = set()
        for k, level in enumerate(_entries(history, "history", equation)):
            if level is None and k in jumps and states[k] not in delayed:
                level = jumps[k]  # nothing reads this past, so there is nothing to fit
            elif level is None:
                level = _fitted_level(states[k], taken, jumping=k in jumps)
                unnamed.add(level.name)
            levels.append(level)
        made = ConstantHistory(levels, history is None and not jumps, frozenset(unnamed))
    return JumpingHistory(made, jumps) if jumps else made


def _fitted_level(state: str, taken: Collection[str], jumping: bool) -> sympy.Symbol:
    """x0 for the state x, or x0_history where x0 means something else."""
    stem, bracket, rest = state.partition("[")
    name = f"{stem}0{bracket}{rest}"
    return symbol(f"{stem}0_history{bracket}{rest}" if jumping or name in taken else name)


def _entries(given: object, name: str, equation: Equation) -> list[sympy.Expr | None]:
    """For each state an expression, or None."""
    states = equation.states
    listed = isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0
    entries = list(given) if listed else [given] * len(states)  # type: ignore[call-overload]
    if len(entries) != len(states):
        raise ValueError(
            f"{name} has {len(entries)} entries, but needs one for each of {', '.join(states)}. "
            "For samples over time, give history=nk.Series(times, values)"
        )
    return [
        None if entry is None else _expression(entry, f"the {name} of {state}", equation)
        for state, entry in zip(states, entries, strict=True)
    ]


def _expression(entry: object, where: str, equation: Equation) -> sympy.Expr:
    if isinstance(entry, str):
        e = symbol(entry) if entry in equation.parameters else read_expression(entry)
        if not e.is_Symbol and "pi" not in equation.parameters:
            e = e.xreplace({symbol("pi"): sympy.Float(np.pi, 17)})
    elif isinstance(entry, sympy.Expr):
        e = entry.xreplace({s: symbol(s.name) for s in entry.free_symbols})
    else:
        number = as_array(entry, where).item()
        if not np.isfinite(number):
            raise ValueError(f"{where} is {number}; give a number, or None to fit")
        return sympy.Float(number, 17)
    varying = [equation.t.name, *equation.states, *equation.inputs]
    for name in sorted(s.name for s in e.free_symbols if s.name in varying):
        raise ValueError(
            f"{where} is {entry!r}, but {name} is not a parameter. Name a constant, as in "
            f"'{name}0', or for a history that changes give a function of time"
        )
    return e
