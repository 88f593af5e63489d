"""The quantities that show how fast an equation changes with time, or with its state.

Error control sees f only at a step's stages, so a pulse between two stages would go unnoticed.
But each elementary function has a scale of its own: sin(u) can hide nothing while u moves by a
radian or so. So the engine watches the argument of every function of time, and shortens a step
in which one of them moves too far. `nddekit.engine.resolution` has the rules.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import sympy

from nddekit.engine.resolution import BUMP, PHASE, RATIO, TRANSITION

from .lowering import Lowered, T, reaches_edge
from .rewriting import Larger, Power, Select, UnitStep
from .tracing import symbols_in

KINDS = {
    **dict.fromkeys(["sin", "cos", "tan", "Sinc"], PHASE),
    **dict.fromkeys(["exp", "expm1", "sinh", "cosh", "tanh", "asinh"], TRANSITION),
    **dict.fromkeys(["atan", "erf", "erfc"], TRANSITION),
    "log": RATIO,
}
LEVELLING = {"exp", "expm1", "sinh", "cosh", "tanh", "erf", "erfc"}  # too fast to show from afar


class Gauge(NamedTuple):
    """The argument of a function, and which kind of scale that function has."""

    argument: sympy.Expr
    kind: int


def find_gauges(lowered: Lowered) -> list[Gauge]:
    """The gauges of all that depends on time in f, and of all that a lookup's time depends on."""
    clocks = _clocks(lowered)
    moving = {T} | {place for place, (row, _) in lowered.places.items() if row >= 0}
    arguments = [e for part in lowered.integrands.values() for e in lowered.arguments_of(part)]
    watched = [*lowered.rhs, *arguments, *lowered.forcings]
    found = [gauge for e in watched for gauge in _inside(e, clocks)]
    found += [gauge for lookup in lowered.lookups for gauge in _inside(lookup.time, moving)]
    return list(dict.fromkeys(found))


def bump_gauges(lowered: Lowered) -> list[Gauge]:
    """The gauges of the functions that can make a narrow bump in a state."""
    clocks = _clocks(lowered)
    states = {place for place, (row, _) in lowered.places.items() if row >= 0} - clocks
    found = []
    for e in _moving_parts(lowered.rhs, states):
        flat_topped = e.is_Pow and e.exp.is_negative and _has_shifted_power(e.base, states)
        if flat_topped or type(e).__name__ in LEVELLING:
            found.append(e.args[0])
    return [Gauge(e, BUMP) for e in dict.fromkeys(found) if clocks.isdisjoint(symbols_in(e))]


def _has_shifted_power(e: sympy.Expr, states: set[sympy.Symbol]) -> bool:
    """Whether e is like 1 + ((y - c) / w)⁸."""
    powers = (part for part in _moving_parts([e], states) if _is_power(part))
    return any(part.args[0].has(sympy.Add) and part.args[1] != 2 for part in powers)


def _is_power(e: sympy.Expr) -> bool:
    return e.is_Pow or isinstance(e, Power)


def _moving_parts(wholes: Iterable[sympy.Expr], moving: set[sympy.Symbol]) -> Iterator[sympy.Expr]:
    """Each part of the expressions that holds a moving symbol, once."""
    pending = list(wholes)
    seen = set()
    while pending:
        e = pending.pop()
        if e not in seen and not moving.isdisjoint(symbols_in(e)):
            seen.add(e)
            pending += e.args
            yield e


def root_gauges(lowered: Lowered) -> list[Gauge]:
    """The bases of the roots of states, which only derivatives need.

    Where a state leaves 0, such a root's slope is infinite. Steps must close in on that time, since
    the estimate of the gradient's error does not notice it.
    """
    moving = {place for place, (row, _) in lowered.places.items() if row >= 0}
    found = []
    for e in _moving_parts(lowered.rhs, moving):
        if _is_power(e) and not moving.isdisjoint(symbols_in(e.args[0])):
            base, n = e.args
            if not n.is_number:
                found.append(Gauge(Select(UnitStep(n * (1 - n)), base, 1), RATIO))
            elif 0 < n < 1:
                found.append(Gauge(base, RATIO))
    return found


def _clocks(lowered: Lowered) -> set[sympy.Symbol]:
    """Time, the measured inputs, and the states that only count time, as c' = 1 does."""
    clocks = {T}
    for place, (row, column) in lowered.places.items():
        if row == 0 and column < len(lowered.rhs):  # a fit's meter has a row for each column
            drivers = symbols_in(lowered.rhs[column]) - {T}
            if all(lowered.places[driver][0] < 0 for driver in drivers):
                clocks.add(place)
        elif row > 0 and lowered.lookups[row - 1].source in lowered.traced.inputs:
            clocks.add(place)
    return clocks


def _inside(e: sympy.Expr, moving: set[sympy.Symbol]) -> Iterator[Gauge]:
    """The gauges of the functions in e whose arguments hold a moving symbol."""
    if moving.isdisjoint(symbols_in(e)):
        return
    if isinstance(e, Select) and not isinstance(e, Larger):
        yield from _in_branches(e, moving)
    elif _is_power(e):
        yield from _in_power(e.args[0], e.args[1], moving)
        if reaches_edge(e) and e.base != T:
            yield Gauge(e.base, RATIO)
    else:
        for part in e.args:
            yield from _inside(part, moving)
        if type(e).__name__ in KINDS and (e.args[0] != T or KINDS[type(e).__name__] != RATIO):
            yield Gauge(e.args[0], KINDS[type(e).__name__])


def _in_branches(e: Select, moving: set[sympy.Symbol]) -> Iterator[Gauge]:
    """A branch's gauges stand still while the other branch is taken."""
    switch, taken, otherwise = e.args
    for argument, kind in _inside(taken, moving):
        yield Gauge(Select(switch, argument, 1), kind)
    for argument, kind in _inside(otherwise, moving):
        yield Gauge(Select(switch, 1, argument), kind)


def _in_power(base: sympy.Expr, n: sympy.Expr, moving: set[sympy.Symbol]) -> Iterator[Gauge]:
    yield from _inside(n, moving)
    if not moving.isdisjoint(n.free_symbols):
        yield Gauge(n * sympy.log(base), TRANSITION)
    # The peaks of cos(u)ⁿ are about √n times as narrow as those of cos(u).
    sharpness = (1 + n**2) ** 0.25 if moving.isdisjoint(n.free_symbols) else 1
    for argument, kind in _inside(base, moving):
        yield Gauge(argument * sharpness if kind == PHASE else argument, kind)
    if base != T and not n.is_positive and not moving.isdisjoint(base.free_symbols):
        yield Gauge(base if n.is_number else Select(UnitStep(-n), base, 1), RATIO)
